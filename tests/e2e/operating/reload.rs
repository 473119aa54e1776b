use std::os::unix::fs::symlink;

use testkit::Signal;

use super::{Admin, entry, get, wait_status};
use crate::support::{app, configmaps, data, watcher};

#[tokio::test]
async fn an_edit_starts_and_stops_watchers_and_replays_nothing() {
    let (kept, other) = (configmaps().await, configmaps().await);
    kept.create("kept", data(1)).await;
    other.create("other", data(1)).await;
    let app = app(watcher(&kept, "name: kept")).await;
    let run = app.run();
    run.wait_for("added", "kept").await;

    app.write("watchers.yaml", watcher(&kept, "name: kept") + &entry(&other, "name: other"));
    run.wait_for("added", "other").await;
    app.set_config(watcher(&kept, "name: kept, changes: [data]"));
    run.wait_logs("reloaded", 2).await;
    other.patch("other", data(2)).await;
    kept.patch("kept", data(2)).await;
    run.wait_for("updated", "kept").await;
    assert_eq!(run.terminate().await, 0);
    assert_eq!(run.summary(), ["added kept", "added other", "updated kept"]);
}

#[tokio::test]
async fn a_mounted_configmaps_swap_and_sighup_reload() {
    let maps = configmaps().await;
    maps.create("a", data(1)).await;
    let app = app("").await;
    let mount = |version: &str| {
        app.write(format!("..{version}/watchers.yaml"), watcher(&maps, &format!("name: {version}")));
        symlink(format!("..{version}"), app.path("..data_tmp")).unwrap();
        std::fs::rename(app.path("..data_tmp"), app.path("..data")).unwrap();
    };
    mount("one");
    std::fs::remove_file(app.path("watchers.yaml")).unwrap();
    symlink("..data/watchers.yaml", app.path("watchers.yaml")).unwrap();
    let run = app.run();
    run.wait_event(|event| event["watcher"] == "one").await;
    mount("two");
    run.wait_event(|event| event["watcher"] == "two").await;
    wait_status(&app, "\ntwo ").await;

    run.signal(Signal::SIGHUP);
    assert!(run.wait_logs("reloaded", 2).await[1].contains("changed=0"));
    assert_eq!((run.terminate().await, run.line_count()), (0, 2));
}

#[tokio::test]
async fn a_bad_file_leaves_the_old_one_running_and_says_why() {
    let (maps, admin) = (configmaps().await, Admin::new());
    let good = admin.yaml() + &watcher(&maps, "name: maps");
    let app = app(&good).await;
    let run = app.run();
    run.wait_synced().await;
    for (bad, cause) in [
        (admin.yaml() + &watcher(&maps, "resink: 1m"), "did you mean `resync`"),
        ("watchers: [".to_owned(), "invalid YAML"),
        (watcher(&maps, "name: maps"), "a change to `admin` needs a restart"),
    ] {
        app.set_config(bad);
        run.wait_log(cause).await;
        wait_status(&app, cause).await;
    }
    admin.wait_metric("crwatcher_config_last_reload_successful 0").await;
    assert_eq!(get(&admin.listen, "/readyz").await.0, 200);
    maps.create("a", data(1)).await;
    assert_eq!(run.wait_for("added", "a").await["watcher"], "maps");

    app.set_config(good);
    admin.wait_metric("crwatcher_config_last_reload_successful 1").await;
    assert_eq!(run.line_count(), 1);
}

use testkit::{ControlPlane, Fault, Gate, Proxy, Request};

use super::{Admin, entry, get, json, wait_status};
use crate::support::{BINARY, Terminal, app, configmaps, data, watcher};

#[tokio::test]
async fn controllers_picks_the_watchers() {
    let maps = configmaps().await;
    maps.create("a", data(1)).await;
    let entries = ["name: node", "name: route", "name: extra, enabled: false"].map(|keys| entry(&maps, keys));
    let app = app(format!("watchers:\n{}", entries.concat())).await;
    for (list, expected) in
        [("*", "node route"), ("*,-route", "node"), ("-route", ""), ("route,-route", "route"), ("extra", "extra")]
    {
        let run = app.run_with(&["--once", &format!("--controllers={list}")]);
        assert_eq!(run.wait_exit().await, 0);
        let mut ran: Vec<_> = run.events().iter().map(|event| event["watcher"].as_str().unwrap().to_owned()).collect();
        ran.sort();
        assert_eq!(ran.join(" "), expected, "{list}");
    }
    let output = app.run_with(&["--controllers=rout"]).output().await;
    assert!(output.code == 2 && output.stderr.contains("did you mean `route`?"), "{output:?}");
}

#[tokio::test]
async fn start_up_waits_for_the_api_server_alive_and_unready() {
    let (maps, admin, proxy) = (configmaps().await, Admin::new(), Proxy::start(ControlPlane::shared().await).await);
    maps.create("a", data(1)).await;
    proxy.partition();
    let app = app(admin.yaml() + &watcher(&maps, "")).await.kubeconfig(proxy.kubeconfig());
    let run = app.run();
    run.wait_log("waiting for the API server").await;
    assert_eq!(get(&admin.listen, "/healthz").await.0, 200);
    assert!(admin.wait("/readyz", 500).await.contains("[-]startup failed"));
    wait_status(&app, "waiting for the API server").await;
    proxy.heal();
    run.wait_for("added", "a").await;
    admin.wait("/readyz", 200).await;
}

#[tokio::test]
async fn an_entry_acts_as_its_own_service_account() {
    let (cluster, maps) = (ControlPlane::shared().await, configmaps().await);
    let namespace = maps.namespace.clone().unwrap();
    maps.create("a", data(1)).await;
    cluster.service_account(&namespace, "reader").await;
    let own = entry(&maps, &format!("name: own, serviceAccount: {namespace}/reader"));
    let run = app(watcher(&maps, "name: shared") + &own).await.run();
    run.wait_log(&format!("system:serviceaccount:{namespace}:reader")).await;
    assert_eq!(run.wait_events(1).await.iter().map(|event| &event["watcher"]).collect::<Vec<_>>(), ["shared"]);
    cluster.grant(&namespace, "reader", &["list", "watch"], &maps).await;
    run.wait_event(|event| event["watcher"] == "own").await;
}

#[tokio::test]
async fn json_logs_are_one_object_a_line_to_the_last() {
    let app = app(watcher(&configmaps().await, "name: maps")).await.env("CRWATCHER_LOG_FORMAT", "json");
    let log = app.run_with(&["--once"]).output().await.stderr;
    let lines: Vec<_> = log.lines().map(json).collect();
    let synced = lines.iter().find(|line| line["message"] == "first sync complete").unwrap();
    assert!(synced["level"] == "INFO" && synced["watcher"] == "maps" && synced["timestamp"].is_string(), "{synced}");
    app.set_config("watchers: [");
    assert_eq!(json(&app.run().output().await.stderr)["level"], "ERROR");
}

#[tokio::test]
async fn a_long_first_sync_shows_progress_on_a_terminal() {
    let (maps, proxy, gate) = (configmaps().await, Proxy::start(ControlPlane::shared().await).await, Gate::new());
    proxy.inject(|request: &Request| request.is_list(), Fault::HoldRequest(gate.clone()));
    let app = app(watcher(&maps, "name: maps")).await.kubeconfig(proxy.kubeconfig());
    let (piped, coloured, plain) = (app.run(), Terminal::open(), Terminal::open());
    let runs = [(&coloured, ""), (&plain, "1")].map(|(terminal, no_color)| {
        let mut command = app.command("sh");
        command.args(["-c", r#"exec "$0" run 2>"$1""#, BINARY]).arg(terminal.path()).env("NO_COLOR", no_color);
        testkit::Process::spawn(&mut command)
    });
    for (run, terminal) in runs.iter().zip([&coloured, &plain]) {
        run.wait_until("progress", || terminal.text().contains("syncing: 0 objects so far")).await;
    }
    gate.open();
    piped.wait_synced().await;
    assert!(coloured.text().contains('\x1b') && !plain.text().contains('\x1b'));
    assert!(!piped.log().contains("syncing") && !piped.log().contains('\x1b'));
}

use std::os::unix::fs::symlink;

use serde_json::json;
use testkit::ControlPlane;

use super::{config, once, out, tree, wait_out, writing};
use crate::support::{self, configmaps};

#[tokio::test]
async fn h7_old_files_go_and_those_of_others_stay() {
    let maps = configmaps().await;
    for name in ["a", "b", "c"] {
        maps.create(name, json!({"data": {"old": name}})).await;
    }
    let app = writing(&maps, json!({"path": "${object.metadata.name}/${key}"})).await;
    app.write("out/a/theirs", "1");
    std::fs::create_dir(app.path("out/empty")).unwrap();
    let run = app.run();
    wait_out(&run, &app, json!({"a/old": "a", "a/theirs": "1", "b/old": "b", "c/old": "c", "empty/": ""})).await;
    maps.patch("a", json!({"data": {"old": null, "new": "a"}})).await;
    wait_out(&run, &app, json!({"a/new": "a", "a/theirs": "1", "b/old": "b", "c/old": "c", "empty/": ""})).await;
    run.kill().await;

    app.write("out/b/theirs", "2");
    maps.delete("b").await;
    maps.delete("c").await;
    maps.patch("a", json!({"data": {"new": null, "newer": "a"}})).await;
    once(&app, 0).await;
    assert_eq!(out(&app), json!({"a/newer": "a", "a/theirs": "1", "b/theirs": "2", "empty/": ""}));
}

#[tokio::test]
async fn nothing_is_pruned_without_a_list_or_against_the_events_setting() {
    let (cluster, maps) = (ControlPlane::shared().await, configmaps().await);
    maps.create("a", json!({"data": {"x": "1"}})).await;
    let app = writing(&maps, json!({})).await;
    once(&app, 0).await;
    maps.delete("a").await;

    let token = cluster.service_account(maps.namespace.as_deref().unwrap(), "nobody").await;
    let forbidden = app.clone().kubeconfig(cluster.kubeconfig_as(testkit::Credential::Token(&token))).run();
    forbidden.wait_log("forbidden").await;
    forbidden.terminate().await;
    app.set_config(config(&maps, json!({"events": ["added", "updated"]})));
    once(&app, 0).await;
    assert_eq!(out(&app), json!({"x": "1"}));
}

#[tokio::test]
async fn of_two_objects_the_first_keeps_a_path_until_it_lets_go() {
    let maps = configmaps().await;
    maps.create("a", json!({"data": {"shared": "a"}})).await;
    let app = writing(&maps, json!({})).await;
    let run = app.run();
    wait_out(&run, &app, json!({"shared": "a"})).await;
    maps.create("b", json!({"data": {"shared": "b", "own": "b"}})).await;
    let line = run.wait_log("collision at out/shared").await;
    assert!(line.contains(&format!("belongs to configmaps {}/a", maps.namespace.as_deref().unwrap())), "{line}");
    assert_eq!(out(&app), json!({"shared": "a", "own": "b"}));
    maps.delete("a").await;
    wait_out(&run, &app, json!({"shared": "b", "own": "b"})).await;
    run.kill().await;

    // A holder that went while crwatcher was down is in nobody's way.
    maps.delete("b").await;
    maps.create("c", json!({"data": {"shared": "c"}})).await;
    assert!(!once(&app, 0).await.stderr.contains("collision"));
    assert_eq!(out(&app), json!({"shared": "c"}));
}

#[tokio::test]
async fn a_file_of_others_is_taken_only_with_overwrite() {
    let maps = configmaps().await;
    maps.create("a", json!({"data": {"equal": "1", "other": "1"}})).await;
    let app = writing(&maps, json!({})).await;
    app.write("out/equal", "1");
    app.write("out/other", "2");
    assert!(once(&app, 1).await.stderr.contains("crwatcher did not write it"));
    maps.delete("a").await;
    once(&app, 0).await;
    assert_eq!(out(&app), json!({"equal": "1", "other": "2"}));

    maps.create("a", json!({"data": {"other": "1"}})).await;
    app.set_config(config(&maps, json!({"overwrite": true})));
    once(&app, 0).await;
    assert_eq!(out(&app), json!({"equal": "1", "other": "1"}));
}

#[tokio::test]
async fn handlers_share_a_directory_and_keep_their_files_when_renamed() {
    let maps = configmaps().await;
    let secrets = ControlPlane::shared().await.secrets(maps.namespace.as_deref().unwrap());
    maps.create("a", json!({"data": {"map": "1"}})).await;
    secrets.create("a", json!({"stringData": {"secret": "one"}})).await;
    let both = |name: &str| {
        let handlers = format!("handlers: [{{type: file, name: {name}, dir: out, path: '${{key}}'}}]");
        format!("watchers: [{{ {}, {handlers} }}, {{ {}, {handlers} }}]", maps.yaml(), secrets.yaml())
    };
    let app = support::app(both("before")).await;
    once(&app, 0).await;
    maps.patch("a", json!({"data": {"map": "2"}})).await;
    app.set_config(both("after"));
    let run = app.run();
    wait_out(&run, &app, json!({"map": "2", "secret": "one"})).await;
    secrets.patch("a", json!({"stringData": {"map": "two"}})).await;
    run.wait_log("collision at out/map").await;
    maps.delete("a").await;
    wait_out(&run, &app, json!({"map": "two", "secret": "one"})).await;
}

#[tokio::test]
async fn no_link_and_no_annotation_leads_out_of_the_directory() {
    let maps = configmaps().await;
    let map = |folder: &str| json!({"metadata": {"annotations": {"folder": folder}}, "data": {"x": "ours"}});
    maps.create("swapped", map("swapped")).await;
    let app =
        writing(&maps, json!({"folder": "${object.metadata.annotations.folder.split('/')}", "overwrite": true})).await;
    once(&app, 0).await;

    let outside = app.write("outside/x", "theirs");
    std::fs::remove_dir_all(app.path("out/swapped")).unwrap();
    for (name, target) in [("swapped", app.path("outside")), ("linked", app.path("outside")), ("x", outside)] {
        symlink(target, app.path("out").join(name)).unwrap();
    }
    maps.delete("swapped").await;
    for (name, folder) in [("linked", "linked"), ("top", ""), ("climbs", "../outside")] {
        maps.create(name, map(folder)).await;
    }
    let log = once(&app, 1).await.stderr;
    assert!(log.contains("a file or a link stands for") && log.contains("cannot be `.` or `..`"), "{log}");
    assert_eq!((json!(tree(&app.path("outside"))), &out(&app)["x"]), (json!({"x": "theirs"}), &json!("ours")));
}

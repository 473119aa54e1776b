use std::os::unix::fs::MetadataExt as _;

use serde_json::{Value, json};
use testkit::{ControlPlane, Crd, Crwatcher};

use super::{MANIFEST, once, out, wait_out, writing};
use crate::support::{self, configmaps};

fn mode(app: &Crwatcher, path: &str) -> u32 {
    std::fs::metadata(app.path(path)).unwrap().mode() & 0o7777
}

#[tokio::test]
async fn by_default_each_key_is_a_file_under_namespace_and_name() {
    let maps = configmaps().await;
    let namespace = maps.namespace.clone().unwrap();
    let app = support::app(support::watcher(&maps, "handlers: [{type: file, dir: out}]")).await;
    maps.create("a", json!({"data": {"app.conf": "é\r\n", "empty": ""}, "binaryData": {"logo": "AP8K"}})).await;
    let run = app.run();
    let path = |key: &str| format!("{namespace}/a/{key}");
    wait_out(&run, &app, json!({path("app.conf"): "é\r\n", path("empty"): "", path("logo"): "\0\u{fffd}\n"})).await;
    assert_eq!(std::fs::read(app.path("out").join(path("logo"))).unwrap(), [0, 255, 10]);
    assert_eq!(mode(&app, &format!("out/{}", path("logo"))), 0o644);

    maps.patch("a", json!({"data": {"app.conf": "2", "empty": null}, "binaryData": null})).await;
    wait_out(&run, &app, json!({path("app.conf"): "2"})).await;
    maps.delete("a").await;
    wait_out(&run, &app, json!({})).await;
}

#[tokio::test]
async fn a_secret_is_private_and_its_value_is_nowhere_else() {
    let cluster = ControlPlane::shared().await;
    let secrets = cluster.secrets(&cluster.namespace().await);
    secrets.create("a", json!({"stringData": {"password": "hunter2", "empty": ""}})).await;
    let app = writing(&secrets, json!({})).await.with_state().env("CRWATCHER_LOG", "trace");
    let plan = app.output(&["plan"]).await;
    assert!(plan.stdout.contains("+ create file out/password"), "{plan:?}");
    let first = once(&app, 0).await;
    assert_eq!((out(&app), mode(&app, "out/password")), (json!({"password": "hunter2", "empty": ""}), 0o600));

    // State holds only a digest, which must not end up in the file.
    app.set_config(support::watcher(
        &secrets,
        "name: things, handlers: [{type: file, dir: out, path: '${key}', mode: 0440}]",
    ));
    let second = once(&app, 0).await;
    assert_eq!((&out(&app)["password"], mode(&app, "out/password")), (&json!("hunter2"), 0o440));
    let manifest = std::fs::read_to_string(app.path("out").join(MANIFEST)).unwrap();
    for text in [plan.stdout, first.stderr, second.stderr, manifest] {
        assert!(!text.contains("hunter2") && !text.contains("aHVudGVyMg"), "{text}");
    }
}

#[tokio::test]
async fn any_object_goes_through_a_template_and_keeps_its_file_when_that_fails() {
    let things = ControlPlane::shared().await.install(&Crd::unique().cluster_scoped()).await;
    things.create("a", json!({"spec": {"host": "db\", \"admin\": \"yes", "port": 5432}})).await;
    let handlers = json!([
        {"type": "file", "dir": "out", "content": "port = ${object.spec.port}\n"},
        {"type": "file", "name": "json", "dir": "json", "path": "${object.metadata.name}.json",
         "content": {"host": "${object.spec.host}", "port": "${object.spec.port}"}},
    ]);
    let app = support::app(support::watcher(&things, &format!("handlers: {handlers}"))).await;
    once(&app, 0).await;
    let written: Value = std::fs::read_to_string(app.path("json/a.json")).unwrap().parse().unwrap();
    assert_eq!((out(&app), written), (json!({"a": "port = 5432\n"}), things.get("a").await["spec"].take()));

    things.patch("a", json!({"spec": {"port": null}})).await;
    assert!(once(&app, 1).await.stderr.contains("no such key: port"));
    assert_eq!(out(&app), json!({"a": "port = 5432\n"}));
}

#[tokio::test]
async fn a_restart_rewrites_only_what_differs() {
    let maps = configmaps().await;
    maps.create("a", json!({"data": {"same": "1", "edited": "2", "removed": "3"}})).await;
    let app = writing(&maps, json!({})).await.with_state();
    let identities = || {
        let found = ["same", MANIFEST].map(|name| std::fs::metadata(app.path("out").join(name)).unwrap());
        found.map(|file| (file.ino(), file.modified().unwrap()))
    };
    once(&app, 0).await;
    let before = identities();
    app.write("out/edited", "x");
    std::fs::remove_file(app.path("out/removed")).unwrap();
    once(&app, 0).await;
    assert_eq!((out(&app), identities()), (json!({"same": "1", "edited": "2", "removed": "3"}), before));
}

#[tokio::test]
async fn a_plan_shows_what_a_run_then_does_and_changes_nothing() {
    let maps = configmaps().await;
    maps.create("a", json!({"data": {"same": "1", "changed": "1", "dropped": "1"}})).await;
    maps.create("gone", json!({"data": {"moved": "1", "left": "1"}})).await;
    let app = writing(&maps, json!({})).await;
    assert!(app.output(&["plan"]).await.stdout.ends_with("Plan: 5 to create.\n") && !app.path("out").exists());
    once(&app, 0).await;
    assert_eq!(app.output(&["plan"]).await.stdout, "No changes.\n");

    maps.patch("a", json!({"data": {"changed": "2", "dropped": null, "moved": "2", "theirs": "2"}})).await;
    maps.delete("gone").await;
    app.write("out/theirs", "mine");
    let before = out(&app);
    let plan: Vec<Value> = serde_json::from_str(&app.output(&["plan", "-o", "json"]).await.stdout).unwrap();
    let mut lines: Vec<_> =
        plan.iter().map(|line| format!("{} {}", line["action"], line["target"]).replace('"', "")).collect();
    lines.sort();
    let expected =
        ["conflict theirs", "create moved", "delete dropped", "delete left", "delete moved", "update changed"];
    assert_eq!((lines, out(&app)), (expected.map(|line| line.replace(' ', " file out/")).into(), before));
    once(&app, 1).await;
    assert_eq!(out(&app), json!({"same": "1", "changed": "2", "moved": "2", "theirs": "mine"}));
}

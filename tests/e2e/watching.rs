//! What is watched, and which events come of it.

use serde_json::{Value, json};
use testkit::{ControlPlane, Crd, Proxy, Request};

use crate::support::{app, configmaps, data, story, watcher};

/// Any list but the look at the server's version that follows a slow start of a watch.
fn reads_objects(request: &Request) -> bool {
    request.is_list() && request.param("limit").as_deref() != Some("1")
}

#[tokio::test]
async fn adds_updates_and_deletes_arrive_in_the_documented_form() {
    let maps = configmaps().await;
    let mut listed = maps.create("a", data(1)).await;
    let run = app(watcher(&maps, "name: maps")).await.run();
    run.wait_synced().await;
    let mut patched = maps.patch("a", data(2)).await;
    maps.delete("a").await;

    let events = run.wait_events(3).await;
    assert_eq!(story(&events), ["added a list", "updated a watch", "deleted a watch"]);
    for object in [&mut listed, &mut patched] {
        object["metadata"].as_object_mut().unwrap().remove("managedFields").unwrap();
    }
    let id = &events[1]["id"];
    let expected =
        json!({"id": id, "type": "updated", "cause": "watch", "watcher": "maps", "object": patched, "old": listed});
    assert_eq!((&events[0]["object"], &events[1]), (&listed, &expected));
    assert!(events[0].get("old").is_none() && events[2].get("old").is_none());
    assert_eq!(run.terminate().await, 0);
}

#[tokio::test]
async fn a_handler_that_keeps_up_sees_every_change() {
    let maps = configmaps().await;
    let run = app(watcher(&maps, "")).await.run();
    run.wait_synced().await;
    maps.create("a", data(0)).await;
    for n in 1..=60 {
        maps.patch("a", data(n)).await;
    }
    run.wait_event(|event| event["object"]["data"]["n"] == "60").await;
    let seen: Vec<_> = run.events().iter().map(|event| event["object"]["data"]["n"].clone()).collect();
    assert_eq!(seen, (0..=60).map(|n| Value::from(n.to_string())).collect::<Vec<_>>());
}

#[tokio::test]
async fn the_annotation_filter_follows_the_case_table() {
    let maps = configmaps().await;
    let key = |value: Value| json!({"metadata": {"annotations": {"example.com/sync": value}}});
    let run = app(watcher(&maps, "filter: example.com/sync")).await.run();
    run.wait_synced().await;
    maps.create("outside", data(1)).await;
    maps.patch("outside", data(2)).await;
    maps.delete("outside").await;
    maps.create("a", data(1)).await;
    maps.patch("a", key("false".into())).await;
    maps.patch("a", data(2)).await;
    maps.patch("a", key(Value::Null)).await;
    maps.delete("a").await;
    maps.create("end", key("".into())).await;

    run.wait_for("added", "end").await;
    run.terminate().await;
    let mut events = run.events();
    events.sort_by_key(|event| event["object"]["metadata"]["name"] == "end");
    assert_eq!(story(&events), ["added a filter", "updated a watch", "deleted a filter", "added end watch"]);
    assert_eq!(events[2]["object"], events[1]["object"], "a filter exit carries the last state within the filter");
}

#[tokio::test]
async fn w9_leaving_a_server_side_selector_is_no_real_delete() {
    let maps = configmaps().await;
    let label = |value: Value| json!({"metadata": {"labels": {"app": value}}});
    for name in ["left", "gone", "skip"] {
        maps.create(name, label("web".into())).await;
    }
    let run = app(watcher(&maps, "filter: {labels: app=web, fields: 'metadata.name!=skip'}")).await.run();
    run.wait_events(2).await;
    maps.patch("left", label(Value::Null)).await;
    run.wait_events(3).await;
    maps.delete("gone").await;
    let expected = ["added gone list", "added left list", "deleted left filter", "deleted gone watch"];
    assert_eq!(story(&run.wait_events(4).await), expected);
}

#[tokio::test]
async fn a_failing_expression_leaves_the_standing_alone_and_is_logged_once() {
    let maps = configmaps().await;
    maps.create("in", json!({"data": {"mode": "live"}})).await;
    maps.create("new", data(1)).await;
    let run = app(watcher(&maps, "filter: {expr: 'object.data.mode == \"live\"'}")).await.run();
    run.wait_synced().await;
    maps.patch("new", data(2)).await;
    maps.patch("in", json!({"data": {"mode": null, "n": "1"}})).await;
    maps.patch("in", json!({"data": {"mode": "off"}})).await;

    assert_eq!(story(&run.wait_events(3).await), ["added in list", "updated in watch", "deleted in filter"]);
    run.terminate().await;
    assert_eq!(run.log().matches("no such key: mode").count(), 2, "once for each object: {}", run.log());
}

#[tokio::test]
async fn changes_events_and_when_skip_events_which_count_as_accepted() {
    let maps = configmaps().await;
    let handler = "{type: stdout, events: [updated], when: 'object.data.n != \"2\"'}";
    let run = app(watcher(&maps, &format!("changes: [data], handlers: [{handler}]"))).await.run();
    run.wait_synced().await;
    maps.create("a", data(1)).await;
    maps.patch("a", data(2)).await;
    maps.patch("a", json!({"metadata": {"labels": {"x": "y"}}})).await;
    maps.patch("a", data(3)).await;

    let event = &run.wait_events(1).await[0];
    assert_eq!([&event["old"]["data"]["n"], &event["object"]["data"]["n"]], ["2", "3"]);
    assert_eq!(event["old"]["metadata"]["labels"]["x"], "y");
}

#[tokio::test]
async fn resync_comes_from_memory_with_fresh_ids_and_bypasses_changes() {
    let maps = configmaps().await;
    maps.create("a", data(1)).await;
    let proxy = Proxy::start(ControlPlane::shared().await).await;
    let run = app(watcher(&maps, "resync: 200ms, changes: [data]")).await.kubeconfig(proxy.kubeconfig()).run();

    let events = run.wait_events(3).await;
    assert_eq!(story(&events[..3]), ["added a list", "updated a resync", "updated a resync"]);
    assert_eq!(events[1]["old"], events[1]["object"]);
    assert_ne!(events[1]["id"], events[2]["id"]);
    assert_eq!(proxy.count(reads_objects), 1);
}

#[tokio::test]
async fn equal_queries_share_a_watch_and_each_entry_keeps_its_own_shape() {
    let maps = configmaps().await;
    let proxy = Proxy::start(ControlPlane::shared().await).await;
    let namespace = maps.namespace.as_deref().unwrap();
    let entries = [
        "name: whole, version: v1",
        "name: kept, keep: [data.n]",
        "name: managed, managedFields: true",
        "name: meta, metadataOnly: true",
    ];
    let entries = entries.map(|keys| format!("- {{plural: configmaps, namespace: {namespace}, {keys}}}\n"));
    let run = app(format!("watchers:\n{}", entries.concat())).await.kubeconfig(proxy.kubeconfig()).run();
    run.wait_logs("first sync complete", 4).await;
    maps.create("a", json!({"data": {"n": "1", "other": "2"}})).await;

    let events = run.wait_events(4).await;
    let object = |watcher: &str| &events.iter().find(|event| event["watcher"] == watcher).unwrap()["object"];
    assert_eq!(object("whole")["data"], json!({"n": "1", "other": "2"}));
    assert_eq!((&object("kept")["data"], &object("kept")["metadata"]["name"]), (&json!({"n": "1"}), &json!("a")));
    assert!(
        object("managed")["metadata"]["managedFields"].is_array()
            && object("whole")["metadata"]["managedFields"].is_null()
    );
    assert_eq!((&object("meta")["data"], &object("meta")["kind"]), (&Value::Null, &json!("ConfigMap")));
    let first_watches = proxy.matching(Request::is_watch);
    let kinds: std::collections::HashSet<_> =
        first_watches.iter().map(|watch| watch.header("accept").map(str::to_owned)).collect();
    assert_eq!((proxy.count(reads_objects), kinds.len()), (2, 2), "one watch for whole objects, and one for metadata");
}

#[tokio::test]
async fn a_list_of_namespaces_and_a_cluster_scoped_resource() {
    let cluster = ControlPlane::shared().await;
    let (one, two, other) = (configmaps().await, configmaps().await, configmaps().await);
    let global = cluster.install(&Crd::unique().cluster_scoped()).await;
    for (resource, name) in [(&one, "one"), (&two, "two"), (&other, "other"), (&global, "global")] {
        resource.create(name, json!({})).await;
    }
    let names = [&one, &two].map(|maps| maps.namespace.clone().unwrap()).join(", ");
    let config = format!("{}- {{plural: configmaps, namespaces: [{names}]}}", watcher(&global, ""));
    let run = app(config).await.run_with(&["--once"]);
    assert_eq!(run.wait_exit().await, 0);
    let mut seen = run.summary();
    seen.sort();
    assert_eq!(seen, ["added global", "added one", "added two"]);
}

#[tokio::test]
async fn a_namespace_selector_is_followed_live() {
    let (maps, team) = (configmaps().await, testkit::unique("team"));
    let namespaces = ControlPlane::shared().await.namespaces();
    let label = async |value: Value| {
        namespaces.patch(maps.namespace.as_deref().unwrap(), json!({"metadata": {"labels": {"team": value}}})).await
    };
    maps.create("a", data(1)).await;
    let run = app(format!("watchers: [{{plural: configmaps, namespaceSelector: team={team}}}]")).await.run();
    run.wait_synced().await;
    for (count, value) in [(1, team.as_str().into()), (2, Value::Null), (3, team.as_str().into())] {
        label(value).await;
        run.wait_events(count).await;
    }
    let events = run.events();
    assert_eq!(story(&events), ["added a filter", "deleted a filter", "added a filter"]);
    assert_ne!(events[0]["id"], events[2]["id"], "a receiver that deduplicates must see the return");
}

#[tokio::test]
async fn w13_a_deeply_nested_object_is_delivered_with_the_rest() {
    let things = ControlPlane::shared().await.crd().await;
    let deep = (0..200).fold(json!(1), |inner, _| json!({"a": inner}));
    for (name, spec) in [("a", json!({})), ("deep", deep.clone()), ("z", json!({}))] {
        things.create(name, json!({"spec": spec})).await;
    }
    let run = app(watcher(&things, "filter: {expr: 'size(object.spec) < 9'}")).await.run();
    assert_eq!(run.wait_events(3).await[1]["object"]["spec"], deep);
    things.patch("deep", json!({"spec": {"b": 1}})).await;
    run.wait_for("updated", "deep").await;
}

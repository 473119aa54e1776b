use serde_json::{Value, json};
use testkit::{ControlPlane, Receiver, Reply, Resource, eventually};

use crate::support::{app, configmaps, data, events_about, under_generated_rbac, watcher};

fn is_held(object: &Value) -> bool {
    object["metadata"]["finalizers"] == json!(["crwatcher.io/maps.hold-deletion"])
}

async fn wait_reason(maps: &Resource, reason: &str) -> Value {
    eventually(reason, async || events_about(maps, "a").await.into_iter().find(|event| event["reason"] == reason)).await
}

#[tokio::test]
async fn a_gate_holds_a_deletion_across_a_restart_and_says_why() {
    let maps = configmaps().await;
    let gate = json!({"type": "gate", "expr": "object.data.n == 'drained'", "message": "${object.data.n} left"});
    let keys = format!("name: maps, handlers: [{{type: hold-deletion, responder: {gate}}}]");
    let app = under_generated_rbac(ControlPlane::shared().await, app(watcher(&maps, &keys)).await).await;
    let first = app.run();
    maps.create("a", data(3)).await;
    maps.wait("a", is_held).await;
    first.kill().await;
    maps.delete("a").await;

    let _second = app.run();
    assert_eq!(wait_reason(&maps, "DeletionHeld").await["message"], "3 left");
    assert!(is_held(&maps.get("a").await));
    maps.patch("a", data("drained")).await;
    maps.wait_gone("a").await;
}

#[tokio::test]
async fn a_responder_that_fails_holds_it_too_and_is_asked_only_about_deletions() {
    let (maps, receiver) = (configmaps().await, Receiver::start().await);
    receiver.respond(|_| Reply::status(500));
    let handler = json!({"type": "hold-deletion", "responder": {"type": "webhook", "url": receiver.url()}});
    let _run = app(watcher(&maps, &format!("name: maps, handlers: [{handler}]"))).await.run();
    maps.create("a", data(1)).await;
    maps.wait("a", is_held).await;
    maps.delete("a").await;
    assert_eq!(wait_reason(&maps, "DeletionGateFailed").await["type"], "Warning");
    assert!(is_held(&maps.get("a").await));
    assert!(receiver.requests()[0].json()["object"]["metadata"]["deletionTimestamp"].is_string());
    receiver.respond(|_| Reply::ok());
    maps.wait_gone("a").await;
}

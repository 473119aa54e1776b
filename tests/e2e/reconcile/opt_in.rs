//! Finalizers, status and requeues for a webhook or a hook.

use testkit::{Crwatcher, Gate, Receiver, Reply};

use super::*;

const OURS: &str = "crwatcher.io/things.webhook";

struct Hooked {
    things: Resource,
    receiver: Receiver,
    proxy: Proxy,
    app: Crwatcher,
}

/// A webhook with a finalizer and status. `keys` go into the watcher's entry.
async fn hooked(crd: Crd, keys: &str) -> Hooked {
    let plane = ControlPlane::shared().await;
    let (things, receiver, proxy) = (plane.install(&crd).await, Receiver::start().await, Proxy::start(plane).await);
    let handler = json!({"type": "webhook", "url": receiver.url(), "finalizer": true, "status": true});
    let app = support::app(support::watcher(&things, &format!("name: things, {keys} handlers: [{handler}]"))).await;
    Hooked { app: app.kubeconfig(proxy.kubeconfig()), things, receiver, proxy }
}

fn is_deleting(request: &Request) -> bool {
    request.json()["object"]["metadata"]["deletionTimestamp"].is_string()
}

#[tokio::test]
async fn c1_a_status_is_written_once_with_or_without_a_subresource() {
    for crd in [Crd::unique(), Crd::unique().with_status()] {
        let Hooked { things, receiver, proxy, app } = hooked(crd, "").await;
        receiver.respond(|request| {
            let seen = &request.json()["object"]["metadata"]["generation"];
            let ready = json!({"type": "Ready", "status": "True", "observedGeneration": seen});
            let status = json!({"observedGeneration": seen, "conditions": [ready]});
            Reply::ok().json(&json!({"status": status, "requeueAfterSeconds": 0.05}))
        });
        let _run = app.run();
        things.create("a", json!({"spec": {}})).await;
        receiver.wait_requests(5, |request| request.json()["cause"] == "resync").await;
        let object = things.get("a").await;
        assert_eq!(object["status"]["observedGeneration"], object["metadata"]["generation"]);
        assert_eq!(support::condition(&object, "Ready")["observedGeneration"], object["metadata"]["generation"]);
        assert_eq!(proxy.count(Request::is_write), 2, "the finalizer and the status");
        assert_eq!(receiver.requests().iter().filter(|request| request.json()["cause"] != "resync").count(), 1);
    }
}

#[tokio::test]
async fn c3_a_finalizer_that_another_removes_meanwhile_is_not_put_back() {
    let (Hooked { things, receiver, app, proxy: _proxy }, gate) =
        (hooked(Crd::unique(), "changes: [spec.x],").await, Gate::new());
    let _run = app.run();
    things.create("a", with_finalizers(json!(["example.com/early", "example.com/late"]))).await;
    receiver.wait_request(|request| request.status.is_some()).await;
    let held = gate.clone();
    receiver.respond_async(move |_| {
        let held = held.clone();
        async move {
            held.pass().await;
            Reply::ok()
        }
    });
    things.delete("a").await;
    gate.wait_arrivals(1).await;
    things.patch("a", with_finalizers(json!(["example.com/late", OURS]))).await;
    gate.open();
    things.wait("a", |object| *finalizers(object) == json!(["example.com/late"])).await;
}

#[tokio::test]
async fn c3_a_write_never_lands_on_a_later_object_of_the_same_name() {
    let (Hooked { things, receiver, proxy, app }, gate) = (hooked(Crd::unique().with_status(), "").await, Gate::new());
    receiver.respond_in_turn([Reply::ok().json(&json!({"status": {"of": "first"}})), Reply::ok()]);
    proxy.inject(|request| request.path.ends_with("/status"), Fault::HoldRequest(gate.clone()));
    let _run = app.run();
    things.create("a", json!({})).await;
    gate.wait_arrivals(1).await;
    things.patch("a", with_finalizers(Value::Null)).await;
    things.delete("a").await;
    let uid = things.create("a", json!({})).await["metadata"]["uid"].take();
    gate.open();
    receiver.wait_request(|request| request.json()["object"]["metadata"]["uid"] == uid).await;
    assert_eq!(things.get("a").await["status"], Value::Null);
    assert!(proxy.matching(Request::is_write).iter().all(|write| write.json()["metadata"]["uid"].is_string()));
}

#[tokio::test]
async fn a_deletion_waits_for_the_webhook_through_failures_requeues_and_a_restart() {
    let Hooked { things, receiver, app, proxy: _proxy } = hooked(Crd::unique(), "").await;
    let run = app.run();
    things.create("a", json!({})).await;
    things.wait("a", |object| *finalizers(object) == json!([OURS])).await;
    run.kill().await;
    things.delete("a").await;

    receiver.respond_in_turn([Reply::status(500), Reply::ok().json(&json!({"requeueAfterSeconds": 0.05}))]);
    let _run = app.run();
    receiver.wait_requests(4, is_deleting).await;
    assert_eq!(*finalizers(&things.get("a").await), json!([OURS]));
    receiver.respond(|_| Reply::ok());
    things.wait_gone("a").await;
}

#[tokio::test]
async fn a_hook_holds_a_named_finalizer_sets_status_and_is_called_again() {
    let things = ControlPlane::shared().await.install(&Crd::unique().with_status()).await;
    let handler = json!({"type": "exec", "command": ["./hook"], "finalizer": "example.com/hook", "status": true});
    let app = support::app(support::watcher(&things, &format!("handlers: [{handler}]"))).await;
    let script = r#"
if grep -q deletionTimestamp; then touch cleaned
elif [ "$CRWATCHER_EVENT_CAUSE" = resync ]; then echo '{"status": {"phase": "Ready"}}'
else echo '{"status": {"phase": "Creating", "since": "now"}, "requeueAfterSeconds": 0.1}'
fi"#;
    app.script("hook", script);
    let _run = app.run();
    things.create("a", json!({})).await;
    let object = things.wait("a", |object| object["status"] == json!({"phase": "Ready", "since": "now"})).await;
    assert_eq!(*finalizers(&object), json!(["example.com/hook"]));
    things.delete("a").await;
    things.wait_gone("a").await;
    assert!(app.path("cleaned").exists());
}

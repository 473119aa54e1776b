//! What many test modules need.

mod process;
mod rbac;
mod terminal;

use serde_json::{Value, json};
use testkit::{ControlPlane, Crwatcher, Resource};

pub use self::process::children;
pub use self::rbac::{under_generated_rbac, wait_for_roles};
pub use self::terminal::Terminal;

pub const BINARY: &str = env!("CARGO_BIN_EXE_crwatcher");

/// crwatcher as an administrator of the shared cluster, with this watchers.yaml.
pub async fn app(config: impl AsRef<[u8]>) -> Crwatcher {
    Crwatcher::new(BINARY).kubeconfig(ControlPlane::shared().await.kubeconfig()).config(config)
}

/// A file with one watcher for `resource`. `keys` go into its entry, in flow style.
pub fn watcher(resource: &Resource, keys: &str) -> String {
    format!("watchers:\n- {{ {}, {keys} }}\n", resource.yaml())
}

/// The ConfigMaps of a new namespace in the shared cluster.
pub async fn configmaps() -> Resource {
    let cluster = ControlPlane::shared().await;
    cluster.configmaps(&cluster.namespace().await)
}

/// The fields of a ConfigMap whose `data.n` is `n`.
pub fn data(n: impl ToString) -> Value {
    json!({"data": {"n": n.to_string()}})
}

/// Each event as `TYPE NAME CAUSE`.
pub fn story(events: &[Value]) -> Vec<String> {
    let text = |value: &Value| value.as_str().unwrap_or_default().to_owned();
    events
        .iter()
        .map(|event| [&event["type"], &event["object"]["metadata"]["name"], &event["cause"]].map(text).join(" "))
        .collect()
}

/// The [`story`] of each name, in order of name: only the events of one name have an order.
pub fn sorted_story(mut events: Vec<Value>) -> Vec<String> {
    events.sort_by_key(|event| event["object"]["metadata"]["name"].as_str().map(str::to_owned));
    story(&events)
}

/// The events of a `run --once` that succeeds.
pub async fn once(app: &Crwatcher) -> Vec<Value> {
    let run = app.run_with(&["--once"]);
    assert_eq!(run.wait_exit().await, 0);
    run.events()
}

/// The object's condition of this type, or `null`.
pub fn condition<'a>(object: &'a Value, kind: &str) -> &'a Value {
    let mut all = object["status"]["conditions"].as_array().into_iter().flatten();
    all.find(|condition| condition["type"] == kind).unwrap_or(&Value::Null)
}

/// The Kubernetes Events about one object.
pub async fn events_about(resource: &Resource, name: &str) -> Vec<Value> {
    let namespace = resource.namespace.as_deref().unwrap_or("default");
    let path = format!("/api/v1/namespaces/{namespace}/events?fieldSelector=involvedObject.name={name}");
    ControlPlane::shared().await.list(&path).await
}

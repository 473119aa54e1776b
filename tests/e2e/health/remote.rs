//! Checks through a kubeconfig Secret. The remote cluster is the shared one, behind a proxy of its own.

use serde_json::{Value, json};
use testkit::{Proxy, Request};

use super::{configure, wait, workload};
use crate::{apply::Scene, support::under_generated_rbac};

fn secret(remote: &Proxy, user: Value) -> Value {
    use base64::Engine as _;
    let ca = base64::engine::general_purpose::STANDARD.encode(std::fs::read(remote.endpoint().ca_file()).unwrap());
    let kubeconfig = json!({
        "clusters": [{"name": "c", "cluster": {"server": remote.url(), "certificate-authority-data": ca}}],
        "users": [{"name": "u", "user": user}],
        "contexts": [{"name": "x", "context": {"cluster": "c", "user": "u"}}],
        "current-context": "x",
    });
    json!({"stringData": {"value": kubeconfig.to_string()}})
}

#[tokio::test]
async fn checks_read_a_remote_cluster_with_the_secrets_current_credentials() {
    let scene = Scene::new().await;
    let (remote, far) = (Proxy::start(scene.cluster).await, scene.cluster.namespace().await);
    let (objects, secrets) = (&scene.parents, scene.cluster.secrets(&scene.namespace));
    let checks = [
        format!("{{condition: Set, kubeconfig: far, namespace: {far}, daemonSet: a}}"),
        format!(
            "{{condition: Home, kubeconfig: far, expr: {{other: {{plural: namespaces, name: {far}}}, healthy: has(other.spec)}}}}"
        ),
        "{condition: Api, kubeconfig: {secret: far, key: value}, http: {path: /version}}".into(),
    ];
    let app = configure(&scene, &format!("every: 200ms, checks: [{}]", checks.join(", ")));
    objects.create("a", json!({})).await;
    let _run = under_generated_rbac(scene.cluster, app.clone()).await.run();
    wait(objects, "Set", "Unknown", "far: it does not exist").await;
    secrets.create("far", secret(&remote, json!({"token": "wrong"}))).await;
    wait(objects, "Set", "Unknown", "the remote API server answered 401").await;
    wait(objects, "Api", "False", "/version answered 401").await;

    secrets.patch("far", secret(&remote, json!({"token": remote.endpoint().admin_token()}))).await;
    wait(objects, "Set", "False", &format!(r#"DaemonSet "a" in namespace "{far}" not found"#)).await;
    let sets = scene.cluster.resource("apps/v1", "DaemonSet", "daemonsets").within(&far);
    sets.create("a", workload()).await;
    sets.patch_status("a", json!({"status": {"observedGeneration": 1}})).await;
    for kind in ["Set", "Home", "Api"] {
        wait(objects, kind, "True", "").await;
    }
    assert_eq!(remote.count(Request::is_watch), 0);
}

#[tokio::test]
async fn a_kubeconfig_cannot_run_a_program_or_read_a_file_and_is_never_quoted() {
    let scene = Scene::new().await;
    let (remote, secrets) = (Proxy::start(scene.cluster).await, scene.cluster.secrets(&scene.namespace));
    let (plugin, token) = (scene.app.script("plugin.sh", "touch ran"), scene.app.write("token", "marker"));
    scene.parents.create("a", json!({})).await;
    secrets.create("far", json!({"stringData": {"value": "users: {marker: [unclosed"}})).await;
    let app = configure(&scene, "every: 100ms, checks: [{condition: Up, kubeconfig: far, deployment: a}]");
    let run = app.clone().env("CRWATCHER_LOG", "trace").run();
    assert!(!wait(&scene.parents, "Up", "Unknown", "it is not a kubeconfig").await.to_string().contains("marker"));
    for (field, value) in [
        ("exec", json!({"apiVersion": "client.authentication.k8s.io/v1", "command": plugin})),
        ("auth-provider", json!({"name": "gcp", "config": {"cmd-path": plugin}})),
        ("tokenFile", json!(token)),
        ("client-certificate", json!(token)),
        ("client-key", json!(token)),
    ] {
        secrets.patch("far", secret(&remote, json!({field: value}))).await;
        wait(&scene.parents, "Up", "Unknown", &format!("it has `{field}`")).await;
    }
    let with_ca =
        json!({"clusters": [{"name": "c", "cluster": {"server": remote.url(), "certificate-authority": token}}]});
    secrets.patch("far", json!({"stringData": {"value": with_ca.to_string()}})).await;
    wait(&scene.parents, "Up", "Unknown", "it has `certificate-authority`").await;
    assert!(remote.requests().is_empty() && !app.path("ran").exists() && !run.log().contains("marker"));
}

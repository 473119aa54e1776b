//! The shipped examples, under the RBAC that is generated for them.

use serde_json::{Value, json};
use testkit::{ControlPlane, ControllerManager, Crwatcher, Process};

use crate::support::{BINARY, under_generated_rbac};

const EXAMPLES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/examples");

async fn run(cluster: &ControlPlane, example: &str) -> Process {
    let config = std::fs::read(format!("{EXAMPLES}/{example}/watchers.yaml")).unwrap();
    under_generated_rbac(cluster, Crwatcher::new(BINARY).config(config)).await.run()
}

#[tokio::test]
async fn an_app_becomes_a_deployment_and_a_service_that_the_garbage_collector_takes() {
    let cluster = ControlPlane::start_with(&["--enable-admission-plugins=OwnerReferencesPermissionEnforcement"]).await;
    let apps = cluster.resource("operator.example.com/v1", "App", "apps").within("default");
    let deployments = cluster.resource("apps/v1", "Deployment", "deployments").within("default");
    let services = cluster.resource("v1", "Service", "services").within("default");
    cluster.apply_file(format!("{EXAMPLES}/app-operator/crd.yaml")).await;
    cluster.wait_served(&apps).await;
    let _collector = ControllerManager::start(&cluster, &["--controllers=garbagecollector"]).await;
    cluster.apply_file(format!("{EXAMPLES}/app-operator/app.yaml")).await;
    let run = run(&cluster, "app-operator").await;

    let is = |app: &Value, available: &str| app["status"]["conditions"][0]["status"] == available;
    let app = apps.wait("shop", |app| app["status"]["readyReplicas"] == 0 && is(app, "False")).await;
    assert_eq!(app["status"]["address"], services.get("shop").await["spec"]["clusterIP"]);
    assert_eq!(deployments.get("shop").await["spec"]["replicas"], 2);
    let conditions = json!([{"type": "Available", "status": "True"}]);
    let status = json!({"observedGeneration": 1, "replicas": 2, "readyReplicas": 2, "conditions": conditions});
    deployments.patch_status("shop", json!({"status": status})).await;
    apps.wait("shop", |app| app["status"]["readyReplicas"] == 2 && is(app, "True")).await;

    cluster.kubectl(&["scale", "deployment/shop", "--replicas=7"]).await;
    deployments.wait("shop", |deployment| deployment["spec"]["replicas"] == 2).await;
    services.patch("shop", json!({"spec": {"selector": {"extra": "x"}}})).await;
    services.wait("shop", |service| service["spec"]["selector"] == json!({"app": "shop"})).await;
    apps.patch("shop", json!({"spec": {"port": null}})).await;
    services.wait_gone("shop").await;
    apps.wait("shop", |app| app["status"]["address"].is_null()).await;

    for cascade in ["orphan", "foreground", "background"] {
        apps.create(cascade, json!({"spec": {"image": "app", "port": 80}})).await;
        services.wait(cascade, |_| true).await;
        cluster.kubectl(&["delete", "apps.operator.example.com", cascade, &format!("--cascade={cascade}")]).await;
    }
    for children in [&deployments, &services] {
        children.wait_gone("foreground").await;
        children.wait_gone("background").await;
        assert!(children.get("orphan").await["metadata"]["ownerReferences"].is_null());
    }
    assert!(!run.log().contains("forbidden"), "{}", run.log());
}

#[tokio::test]
async fn a_secret_follows_labelled_namespaces_and_takes_its_copies_with_it() {
    let cluster = ControlPlane::shared().await;
    let label = |value: Option<&str>| json!({"metadata": {"labels": {"example.com/shared-secrets": value}}});
    cluster.namespaces().create("shared-secrets", label(Some("true"))).await;
    let [first, second, third] = [cluster.namespace().await, cluster.namespace().await, cluster.namespace().await];
    cluster.namespaces().patch(&first, label(Some("true"))).await;
    let originals = cluster.secrets("shared-secrets");
    let original = json!({"metadata": {"labels": {"example.com/copy": "true"}}, "data": {"a": "b25l", "b": "b25l"}});
    originals.create("registry", original.clone()).await;
    let run = run(cluster, "copy-secret").await;
    cluster.secrets(&first).wait("registry", |copy| copy["data"] == original["data"]).await;

    for namespace in [&second, &third] {
        cluster.namespaces().patch(namespace, label(Some("true"))).await;
        cluster.secrets(namespace).wait("registry", |_| true).await;
    }
    originals.patch("registry", json!({"data": {"a": "dHdv"}})).await;
    cluster.secrets(&second).wait("registry", |copy| copy["data"]["a"] == "dHdv").await;
    originals.patch("registry", json!({"data": {"b": null}})).await;
    cluster.secrets(&second).wait("registry", |copy| copy["data"] == json!({"a": "dHdv"})).await;
    cluster.namespaces().patch(&first, label(None)).await;
    cluster.secrets(&first).wait_gone("registry").await;
    cluster.namespaces().delete(&third).await;
    cluster.secrets(&third).wait_gone("registry").await;

    originals.patch("registry", json!({"metadata": {"labels": null}})).await;
    originals.wait("registry", |original| original["metadata"]["finalizers"].is_null()).await;
    let kept = cluster.secrets(&second).get("registry").await;
    originals.patch("registry", json!({"metadata": original["metadata"]})).await;
    originals.wait("registry", |original| original["metadata"]["finalizers"].is_array()).await;
    assert_eq!(cluster.secrets(&second).get("registry").await, kept);

    originals.delete("registry").await;
    originals.wait_gone("registry").await;
    assert_eq!(cluster.secrets(&second).try_get("registry").await, None);
    assert!(!run.log().contains("forbidden"), "{}", run.log());
}

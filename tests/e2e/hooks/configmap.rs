use serde_json::json;
use testkit::{ControlPlane, Resource};

use super::{Extension, assert_fails, verdict};

const OLD_NAME: &str = "prod-test-extension-hookresponses";
const NEW_NAME: &str = "prod-mine-test-extension-hookresponses";
const CREATE: &str = "BeforeClusterCreate";
const INITIALIZED: &str = "AfterControlPlaneInitialized";
const UPGRADE: &str = "BeforeClusterUpgrade";

async fn start() -> (Extension, Resource) {
    let hooks = [("create", CREATE), ("initialized", INITIALIZED), ("upgrade", UPGRADE)];
    let hooks = hooks.map(|(name, hook)| json!({"name": name, "hook": hook, "responder": {"type": "configmap"}}));
    let extension = Extension::start(hooks.into()).await;
    let maps = ControlPlane::shared().await.configmaps(&extension.namespace);
    (extension, maps)
}

#[tokio::test]
async fn as_in_v1_3_it_creates_blocking_answers_and_records_what_it_gave() {
    let (extension, maps) = start().await;
    let create = async || extension.call(CREATE, "create", json!({})).await;
    assert_eq!(verdict(&create().await), ("Success", 5, ""));
    assert_eq!(verdict(&extension.call(INITIALIZED, "initialized", json!({})).await), ("Success", -1, ""));
    let data = maps.get(OLD_NAME).await["data"].take();
    assert_eq!(data.as_object().unwrap().keys().filter(|key| key.ends_with("-preloadedResponse")).count(), 6);
    assert_eq!(data["BeforeClusterCreate-preloadedResponse"], r#"{"Status": "Success", "RetryAfterSeconds": 5}"#);
    assert_eq!(data["BeforeClusterCreate-actualResponseStatus"], "Status: Success, RetryAfterSeconds: 5");
    assert_eq!(data["AfterControlPlaneInitialized-actualResponseStatus"], "Success");

    let preload = async |text: Option<&str>| {
        maps.patch(OLD_NAME, json!({"data": {"BeforeClusterCreate-preloadedResponse": text}})).await
    };
    preload(Some("STATUS: Success\r\nretryafterseconds: 7 # soon\r\nMessage: wait\r\n")).await;
    assert_eq!(verdict(&create().await), ("Success", 7, "wait"));
    let broken = preload(Some("{Status: [")).await;
    assert_fails(&create().await, OLD_NAME);
    assert_eq!(maps.get(OLD_NAME).await, broken);
    preload(None).await;
    assert_eq!(verdict(&create().await), ("", 0, ""));
}

#[tokio::test]
async fn with_the_configs_name_it_follows_v1_14() {
    let (extension, maps) = start().await;
    let settings = json!({"extensionConfigName": "mine"});
    assert_eq!(verdict(&extension.call(CREATE, "create", json!({"settings": settings})).await), ("Success", 0, ""));
    let recorded = json!({"BeforeClusterCreate-actualResponseStatus": "Status: Success, RetryAfterSeconds: 0"});
    assert_eq!(maps.get(NEW_NAME).await["data"], recorded);

    let mut request =
        json!({"settings": settings, "fromKubernetesVersion": "v1.33.0", "toKubernetesVersion": "v1.34.0+k3s"});
    request["settings"]["defaultAllHandlersToBlocking"] = "true".into();
    assert_eq!(verdict(&extension.call(UPGRADE, "upgrade", request.clone()).await), ("Success", 5, ""));
    let key = "BeforeClusterUpgrade-v1.33.0-v1.34.0_k3s-preloadedResponse";
    maps.patch(NEW_NAME, json!({"data": {key: r#"{"status": "Success"}"#}})).await;
    assert_eq!(verdict(&extension.call(UPGRADE, "upgrade", request).await), ("Success", 0, ""));
}

#[tokio::test]
async fn a_clusters_name_cannot_lead_to_another_path() {
    let (extension, maps) = start().await;
    let cluster = json!({"metadata": {"name": "../secrets/x", "namespace": extension.namespace}});
    assert_fails(&extension.call(CREATE, "create", json!({"cluster": cluster})).await, "is not a name");
    assert_eq!(maps.list().await.len(), 0);
}

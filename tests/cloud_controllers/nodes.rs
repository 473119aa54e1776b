//! `cloud-node`.

use serde_json::{Value, json};
use testkit::FakeHetzner;

use crate::scene::{Scene, UNINITIALIZED, has_taint, ready};

fn addresses(node: &Value) -> Vec<&str> {
    let all = node["status"]["addresses"].as_array().into_iter().flatten();
    all.map(|address| address["address"].as_str().unwrap()).collect()
}

fn provided(ip: &str) -> Value {
    json!({"metadata": {"annotations": {"alpha.kubernetes.io/provided-node-ip": ip}}})
}

#[tokio::test]
async fn only_a_tainted_node_is_initialised_and_legacy_labels_win() {
    let scene = Scene::new(&[]).await;
    scene.new_node("new", json!({})).await;
    scene.new_node("untainted", json!({"spec": null})).await;
    scene.new_node("foreign", json!({"spec": {"providerID": "other://1"}})).await;
    let labels = json!({"failure-domain.beta.kubernetes.io/zone": "old", "topology.kubernetes.io/zone": "new"});
    scene.node("labelled", json!({"metadata": {"labels": labels}})).await;
    scene.once("cloud-node").await;

    let node = scene.nodes.get("new").await;
    assert!(!has_taint(&node, UNINITIALIZED));
    assert_eq!(node["spec"]["providerID"], "hcloud://1");
    let labels = json!({
        "node.kubernetes.io/instance-type": "cx23", "beta.kubernetes.io/instance-type": "cx23",
        "topology.kubernetes.io/region": "fsn1", "failure-domain.beta.kubernetes.io/region": "fsn1",
    });
    assert_eq!(node["metadata"]["labels"], labels);
    assert_eq!(addresses(&node), ["10.1.0.1", "198.18.0.1", "new"]);
    assert_eq!(scene.events(&node).await, ["Normal Synced"]);

    let untainted = scene.nodes.get("untainted").await;
    assert_eq!([&untainted["spec"]["providerID"], &untainted["metadata"]["labels"]], [&Value::Null; 2]);
    assert!(has_taint(&scene.nodes.get("foreign").await, UNINITIALIZED));
    assert_eq!(scene.nodes.get("labelled").await["metadata"]["labels"]["topology.kubernetes.io/zone"], "old");

    let before = scene.nodes.list().await;
    scene.once("cloud-node").await;
    assert_eq!(scene.nodes.list().await, before, "a second run writes nothing");
}

#[tokio::test]
async fn a_provided_ip_goes_first_or_keeps_the_taint() {
    let scene = Scene::new(&[]).await;
    let id = scene.new_node("chosen", provided("10.1.1.1")).await;
    let networks = ["10.2.2.2", "10.1.1.1"].map(|ip| json!({"network": 4711, "ip": ip}));
    scene.cloud.project().servers.get_mut(&id).unwrap()["private_net"] = json!(networks);
    scene.new_node("invalid", provided("ten")).await;
    scene.new_node("absent", provided("10.9.9.9")).await;
    let run = scene.run("cloud-node");

    let node = scene.nodes.wait("chosen", |node| !addresses(node).is_empty()).await;
    assert_eq!(addresses(&node), ["10.1.1.1", "198.18.0.1", "chosen"]);
    for (name, why) in [("invalid", "is not one IP address"), ("absent", "the instance does not have")] {
        run.wait_log(why).await;
        assert!(has_taint(&scene.nodes.get(name).await, UNINITIALIZED));
    }
}

#[tokio::test]
async fn an_error_keeps_the_taint_and_a_heartbeat_costs_no_call() {
    let scene = Scene::new(&[]).await;
    scene.cloud.inject(|_| Some(FakeHetzner::error(500, "server_error")));
    scene.new_node("a", json!({})).await;
    let _run = scene.run("cloud-node");
    scene.wait_calls("GET /v1/servers", 2).await;
    assert!(has_taint(&scene.nodes.get("a").await, UNINITIALIZED));
    scene.cloud.inject(|_| None);
    scene.wait_event(&scene.nodes.get("a").await, "Normal Synced").await;

    let calls = scene.cloud.calls("");
    scene.nodes.patch_status("a", ready("True")).await;
    scene.nodes.patch("a", json!({"metadata": {"labels": {"beta.kubernetes.io/instance-type": "x"}}})).await;
    scene.nodes.wait("a", |node| node["metadata"]["labels"]["node.kubernetes.io/instance-type"] == "x").await;
    assert_eq!(scene.cloud.calls(""), calls);
}

#[tokio::test]
async fn addresses_are_refreshed() {
    let scene = Scene::new(&[("every: 5m", "every: 100ms")]).await;
    let id = scene.node("a", json!({})).await;
    let _run = scene.run("cloud-node");
    scene.nodes.wait("a", |node| addresses(node).len() == 3).await;
    scene.cloud.project().servers.get_mut(&id).unwrap()["public_net"]["ipv4"] = Value::Null;
    scene.nodes.wait("a", |node| addresses(node) == ["10.1.0.1", "a"]).await;
}

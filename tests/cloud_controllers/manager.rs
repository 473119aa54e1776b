//! The shipped file as a whole.

use serde_json::{Value, json};
use testkit::FakeHetzner;

use crate::scene::{Scene, UNINITIALIZED, has_taint, ingress, network, pod_cidr, ready};

/// Work for each of the four controllers.
async fn populate(scene: &Scene) {
    scene.node("routed", pod_cidr("10.244.1.0/24")).await;
    scene.new_node("new", json!({})).await;
    let excluded = json!({"metadata": {"labels": {"node.kubernetes.io/exclude-from-external-load-balancers": ""}}});
    let gone = scene.node("gone", excluded).await;
    scene.cloud.project().servers.remove(&gone);
    scene.service("web", json!({})).await;
}

/// The controllers that have done that work.
async fn done(scene: &Scene) -> Vec<&'static str> {
    let results = [
        ("node", !has_taint(&scene.nodes.get("new").await, UNINITIALIZED)),
        ("lifecycle", scene.nodes.try_get("gone").await.is_none()),
        ("service", ingress(&scene.services.get("web").await).is_array()),
        ("route", network(&scene.nodes.get("routed").await) == "False RouteCreated"),
    ];
    results.into_iter().filter(|(_, is_done)| *is_done).map(|(name, _)| name).collect()
}

#[tokio::test]
async fn controllers_are_chosen_by_upstreams_names_and_the_first_match_decides() {
    let scene = Scene::new(&[]).await;
    populate(&scene).await;
    scene.once("-route").await;
    assert_eq!((done(&scene).await, scene.cloud.calls("")), (vec![], 0));
    scene.once("*,-route").await;
    assert_eq!(done(&scene).await, ["node", "lifecycle", "service"]);
    scene.once("-node-route-controller,route,service-lb-controller,cloud-node-controller").await;
    assert_eq!(scene.cloud.calls("/networks"), 0);
    scene.once("route,-route,cloud-node-lifecycle-controller").await;
    assert_eq!(done(&scene).await, ["node", "lifecycle", "service", "route"]);
    assert_eq!(scene.app.output(&["run", "--controllers", "routes"]).await.code, 2);
}

#[tokio::test]
async fn a_controller_whose_capability_is_missing_is_skipped() {
    let file = FakeHetzner::FILE;
    let routes = &file[file.find("    routes:").unwrap()..file.find("    loadBalancers:").unwrap()];
    let scene = Scene::new(&[(routes, "")]).await;
    populate(&scene).await;
    assert!(scene.once("*").await.contains("skipped: the provider has no routes"));
    assert_eq!(done(&scene).await, ["node", "lifecycle", "service"]);
}

#[tokio::test]
async fn the_plan_covers_all_four_and_changes_nothing() {
    let scene = Scene::shipped().await;
    populate(&scene).await;
    scene.nodes.patch_status("routed", ready("True")).await;
    scene.cloud.project().routes.insert("10.244.9.0/24".into(), "10.1.9.9".into());
    let before = (scene.nodes.list().await, scene.services.list().await);
    let output = scene.app.output(&["plan", "-o", "json"]).await;
    assert_eq!(output.code, 0, "{}", output.stderr);
    let plan: Vec<Value> = serde_json::from_str(&output.stdout).unwrap();
    let line = |it: &Value| ["handler", "action", "target"].map(|key| it[key].as_str().unwrap()).join(" ");
    for expected in [
        "cloud-node update Node new",
        "cloud-node-lifecycle delete Node gone",
        "cloud-service create load balancer a",
        "cloud-route create route 10.244.1.0/24 via 10.1.0.1",
        "cloud-route delete route 10.244.9.0/24 via 10.1.9.9",
    ] {
        assert!(plan.iter().any(|it| line(it).starts_with(expected)), "no `{expected}` in {}", output.stdout);
    }
    assert_eq!(((scene.nodes.list().await, scene.services.list().await), scene.cloud.writes()), (before, 0));
}

#[tokio::test]
async fn mistakes_in_the_file_are_named() {
    let scene = Scene::new(&[]).await;
    for (old, new, expected) in [
        ("10.244.0.0/16", "10.244.0.0/16,10.245.0.0/16", "one of each IP family"),
        ("plural: services", "plural: pods", "`plural: services`"),
        ("aliases: [route]", "aliases: [service]", "duplicate name `service`"),
        ("kind: load-balancer", "kind: loadbalancer", "did you mean `load-balancer`?"),
    ] {
        scene.configure(&[(old, new)]);
        let output = scene.app.output(&["check"]).await;
        assert!(output.code == 2 && output.stderr.contains(expected), "{}", output.stderr);
    }
}

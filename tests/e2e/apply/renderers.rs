//! Children from a webhook or a command.

use serde_json::json;
use testkit::{Receiver, Reply};

use super::{Scene, names, size, wait_names};

const KINDS: &str = "kinds: [{apiVersion: v1, kind: ConfigMap}], retry: {initial: 10ms, max: 50ms}";

#[tokio::test]
async fn a_webhook_decides_and_only_a_whole_answer_prunes() {
    let (scene, receiver) = (Scene::new().await, Receiver::start().await);
    let answer = |names: &[&str]| {
        let objects: Vec<_> = names.iter().map(|name| scene.maps.object(name, json!({}))).collect();
        Reply::ok().json(&json!({"objects": objects, "status": {"count": names.len()}}))
    };
    receiver.respond_in_turn([answer(&["x", "y"])]);
    scene.parents.create("a", size(1)).await;
    let _run = scene.configure(&format!("{KINDS}, status: true, webhook: {{url: '{}'}}", receiver.url())).run();
    scene.parents.wait("a", |parent| parent["status"]["count"] == 2).await;
    let first = receiver.requests()[0].json();
    assert_eq!((&first["object"]["spec"]["size"], &first["children"]), (&json!(1), &json!([])));

    let steered = json!({"objects": [{"apiVersion": "v1", "kind": "Secret", "metadata": {"name": "x"}}]});
    let bodies = [json!({}), json!({"objects": null}), json!([]), steered].map(|body| Reply::ok().json(&body));
    let before = receiver.requests().len();
    receiver.respond_in_turn([Reply::status(500), Reply::ok()].into_iter().chain(bodies).chain([answer(&["x", "x"])]));
    scene.parents.patch("a", size(2)).await;
    let asked = receiver.wait_requests(before + 8, |_| true).await;
    assert_eq!(asked[before].json()["children"][1]["metadata"]["name"], "y");
    assert_eq!(names(&scene.maps).await, ["x", "y"]);

    receiver.respond_in_turn([answer(&["y"])]);
    wait_names(&scene.maps, &["y"]).await;
}

#[tokio::test]
async fn a_command_gets_the_event_and_prints_the_children() {
    let scene = Scene::new().await;
    let answer = json!({"objects": [scene.maps.object("made", json!({"data": {"a": "b"}}))]});
    scene.app.script("render.sh", &format!("cat > asked.json\necho '{answer}'"));
    scene.configure(&format!("{KINDS}, exec: {{command: [./render.sh]}}"));
    scene.parents.create("a", size(1)).await;
    scene.once().await;
    assert_eq!(scene.maps.get("made").await["data"]["a"], "b");
    scene.assert_restart_is_quiet().await;
    let asked = testkit::parse_json(&std::fs::read_to_string(scene.app.path("asked.json")).unwrap()).unwrap();
    assert_eq!((&asked["object"]["metadata"]["name"], &asked["children"][0]["data"]["a"]), (&json!("a"), &json!("b")));

    scene.configure(&format!("{KINDS}, exec: {{command: [echo, '{{\"objects\": []}}']}}"));
    scene.once().await;
    assert!(scene.plan().await.contains("? orphan ConfigMap"));
}

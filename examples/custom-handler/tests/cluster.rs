use serde_json::json;
use testkit::{ControlPlane, Crwatcher};

#[tokio::test]
async fn an_outside_handler_gets_the_whole_command_line() {
    let cluster = ControlPlane::shared().await;
    let things = cluster.crd().await;
    things.create("a", json!({"spec": {"size": 3}})).await;
    let config = |keys| format!("watchers: [{{{}, handlers: [{{type: greet, {keys}}}]}}]", things.yaml());
    let app = Crwatcher::new(env!("CARGO_BIN_EXE_custom-handler")).kubeconfig(cluster.kubeconfig());

    app.set_config(config("greeting: Hello"));
    let ran = app.output(&["run", "--once"]).await;
    assert_eq!((ran.code, ran.stdout.as_str()), (0, "Hello, added default/a of size 3\n"));
    assert!(app.output(&["schema"]).await.stdout.contains("Greets each object."));

    app.set_config(config("greeting: Hello, concurency: 2"));
    let checked = app.output(&["check"]).await;
    assert!(checked.code == 2 && checked.stderr.contains("did you mean `concurrency`?"), "{}", checked.stderr);
}

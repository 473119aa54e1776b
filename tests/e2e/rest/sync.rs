//! `cloud-sync` over the provider, against a real API server.

use serde_json::{Value, json};
use testkit::{ControlPlane, Crd, Crwatcher, Process, Reply, Resource, eventually};

use super::{
    NO_KEYS, example,
    fake::{Fake, TOKEN},
};
use crate::support;

struct Scene {
    fake: Fake,
    objects: Resource,
    app: Crwatcher,
}

impl Scene {
    async fn new(edits: &[(&str, &str)]) -> Self {
        let (fake, crd) = (Fake::start().await, Crd::unique().with_status());
        let objects = ControlPlane::shared().await.install(&crd).await;
        let group = format!("group: {}", crd.group);
        let ours = [("group: example.com", group.as_str()), ("plural: manageddatabases", "plural: widgets")];
        let app = support::app(example(&[edits, &ours].concat())).await;
        Self { app: app.env("DATABASES_URL", fake.url()).env("DATABASES_TOKEN", TOKEN), fake, objects }
    }

    async fn create(&self) {
        self.objects.create("a", json!({"spec": {"size": 1}})).await;
    }

    async fn wait(&self, kind: &str, reason: &str) -> Value {
        let is_it = |condition: &Value| condition["type"] == kind && condition["reason"] == reason;
        self.objects
            .wait("a", |it| it["status"]["conditions"].as_array().is_some_and(|all| all.iter().any(is_it)))
            .await
    }

    /// Kills crwatcher after the API has made the database, and before it answers or shows it.
    async fn kill_during_create(&self) {
        self.fake.state().hides = true;
        self.fake.state().lost_answer = Some(Reply::hang());
        let run = self.app.run();
        self.create().await;
        run.wait_until("the create", || self.fake.state().made == 1).await;
        run.kill().await;
    }

    async fn wait_for_two_looks(&self, run: &Process) {
        let looks = || self.fake.server.requests().iter().filter(|request| request.param("name").is_some()).count();
        let before = looks();
        run.wait_until("two looks", || looks() >= before + 2).await;
    }
}

#[tokio::test]
async fn the_example_creates_updates_and_deletes() {
    let cluster = ControlPlane::shared().await;
    cluster.apply_yaml(include_str!("../../../examples/rest-provider/crd.yaml")).await;
    let objects = cluster.resource("example.com/v1", "ManagedDatabase", "manageddatabases").within("default");
    cluster.wait_served(&objects).await;
    let fake = Fake::start().await;
    let app = support::app(example(&[])).await.env("DATABASES_URL", fake.url()).env("DATABASES_TOKEN", TOKEN);
    let scene = Scene { fake, objects, app: support::under_generated_rbac(cluster, app).await };
    let Scene { fake, objects, app } = &scene;
    fake.state().stalls = true;
    let _run = app.run();

    scene.create().await;
    scene.wait("Ready", "Pending").await;
    fake.state().stalls = false;
    let status = &scene.wait("Ready", "Available").await["status"];
    assert_eq!((&status["externalId"], &status["outputs"]), (&json!("1"), &json!({"host": "db1.example.com"})));

    fake.state().databases.get_mut(&1).unwrap()["labels"]["theirs"] = "x".into();
    objects.patch("a", json!({"spec": {"size": 2}})).await;
    eventually("the new size", async || fake.state().databases[&1]["size"] == 2).await;
    assert_eq!(fake.state().databases[&1]["labels"]["theirs"], "x", "labels are not managed yet");

    objects.patch("a", json!({"spec": {"labels": {"team": "db"}}})).await;
    eventually("the new labels", async || fake.state().databases[&1]["labels"]["team"] == "db").await;
    assert_eq!(fake.state().databases[&1]["labels"]["theirs"], Value::Null);

    objects.delete("a").await;
    objects.wait_gone("a").await;
    assert!(fake.state().databases.is_empty());
    assert_eq!(["POST", "PUT", "DELETE"].map(|method| fake.count(method)), [1, 2, 1]);
}

#[tokio::test]
async fn c6_a_kill_during_a_hidden_create_leaves_one_database() {
    for edits in [&[][..], &NO_KEYS] {
        let scene = Scene::new(edits).await;
        scene.kill_during_create().await;
        let run = scene.app.run();
        scene.wait_for_two_looks(&run).await;
        scene.fake.state().hides = false;
        assert_eq!(scene.wait("Ready", "Available").await["status"]["externalId"], "1");
        assert_eq!(scene.fake.state().made, 1);
    }
}

#[tokio::test]
async fn c6_a_create_that_failed_but_took_effect_leaves_one_database() {
    let scene = Scene::new(&NO_KEYS).await;
    scene.fake.state().hides = true;
    scene.fake.state().lost_answer = Some(Reply::status(504));
    let run = scene.app.run();
    scene.create().await;
    scene.wait("Ready", "Creating").await;
    scene.wait_for_two_looks(&run).await;
    scene.fake.state().hides = false;
    scene.wait("Ready", "Available").await;
    assert_eq!(scene.fake.count("POST"), 1);
}

#[tokio::test]
async fn a_kill_before_a_create_takes_effect_is_made_up_for() {
    let scene = Scene::new(&[NO_KEYS[0], NO_KEYS[1], ("settle: 30s", "settle: 300ms")]).await;
    scene.fake.state().refusal = Some(Reply::hang());
    let run = scene.app.run();
    scene.create().await;
    run.wait_until("the create", || scene.fake.count("POST") == 1).await;
    run.kill().await;
    let _run = scene.app.run();
    scene.wait("Ready", "Available").await;
    assert_eq!(scene.fake.state().made, 1);
}

#[tokio::test]
async fn a_delete_after_a_kill_during_create_leaks_nothing() {
    let scene = Scene::new(&NO_KEYS).await;
    scene.kill_during_create().await;
    scene.objects.delete("a").await;
    let run = scene.app.run();
    scene.wait_for_two_looks(&run).await;
    scene.fake.state().hides = false;
    scene.objects.wait_gone("a").await;
    assert!(scene.fake.state().databases.is_empty());
}

#[tokio::test]
async fn c7_a_database_of_someone_else_is_never_touched() {
    let scene = Scene::new(&[]).await;
    scene.fake.state().add(json!({"name": "default-a", "size": 9, "labels": {}}));
    let _run = scene.app.run();
    scene.create().await;
    scene.wait("Synced", "Conflict").await;
    scene.objects.delete("a").await;
    scene.objects.wait_gone("a").await;
    assert!(scene.fake.server.requests().iter().all(|request| !request.is_write()));
}

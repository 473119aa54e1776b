//! Only what is ours is changed or deleted.

use testkit::{Fault, Gate};

use super::*;

#[tokio::test]
async fn c7_what_someone_else_made_is_never_changed_or_deleted() {
    let world = World::new(json!({})).await;
    let (_run, theirs, other) = (world.start().await, world.foreign_bucket().await, unique("b"));
    world.add(&theirs, versioned()).await;
    assert!(world.reason(&theirs, "Conflict").await.contains("no owner mark"));
    world.event(&theirs, "Conflict").await;

    world.things.patch(&theirs, json!({"spec": {"name": other}})).await;
    world.in_step(&theirs).await;
    world.things.patch(&theirs, json!({"spec": {"name": theirs}})).await;
    world.reason(&theirs, "ExternalNameChanged").await;
    world.remove(&theirs).await;

    // The record on an object is its author's to edit, so it proves nothing.
    let object = world.add(&theirs, versioned()).await;
    world.reason(&theirs, "Conflict").await;
    let now = std::time::UNIX_EPOCH.elapsed().unwrap().as_secs();
    let record =
        json!({"uid": object["metadata"]["uid"], "kind": "s3-bucket", "stage": "created", "name": theirs, "at": now});
    let annotations = json!({"cloud.crwatcher.io/things.cloud-sync": record.to_string()});
    world.things.patch(&theirs, json!({"metadata": {"annotations": annotations}})).await;
    world.remove(&theirs).await;
    world.event(&theirs, "NotDeleted").await;

    assert!(world.moto.has_bucket(&theirs).await && !world.moto.has_bucket(&other).await);
    assert_eq!(world.cloud.count(|it| it.is_write() && it.path.contains(&theirs)), 0);
}

#[tokio::test]
async fn a_bucket_that_appears_just_before_our_create_is_a_conflict() {
    let (world, gate, name) = (World::new(json!({})).await, Gate::new(), unique("b"));
    world.cluster.inject(|it| it.text().contains("creating"), Fault::HoldResponse(gate.clone()));
    let _run = world.start().await;
    world.add(&name, versioned()).await;
    gate.wait_arrivals(1).await;
    world.moto.s3("PUT", &format!("/{name}"), "").await;
    gate.open();
    world.things.wait(&name, |it| support::condition(it, "Ready")["status"] == "False").await;
    world.reason(&name, "Conflict").await;
    world.remove(&name).await;
    assert_eq!(world.cloud_writes(), 0);
}

#[tokio::test]
async fn adoption_needs_the_file_has_one_owner_and_keeps_the_bucket() {
    let world = World::new(json!({"adopt": "object.metadata.name != 'barred'"})).await;
    let (run, theirs) = (world.start().await, world.foreign_bucket().await);
    let claim = async |name| world.things.create(name, json!({"spec": {"name": theirs, "desired": versioned()}})).await;
    claim("barred").await;
    world.reason("barred", "Conflict").await;
    claim("first").await;
    world.in_step("first").await;
    world.event("first", "Adopted").await;
    assert!(world.moto.is_versioned(&theirs).await);

    claim("second").await;
    assert!(world.reason("second", "Conflict").await.contains("/first"));
    world.remove("second").await;
    world.remove("first").await;
    assert!(world.moto.has_bucket(&theirs).await);

    run.kill().await;
    world.force_out("barred").await;
    world.configure("", json!({"adopt": true, "onDeleteAdopted": "delete"}));
    let _run = world.start().await;
    claim("heir").await;
    world.in_step("heir").await;
    world.remove("heir").await;
    assert!(!world.moto.has_bucket(&theirs).await);
}

#[tokio::test]
async fn leaving_the_filter_releases_the_object_and_keeps_the_bucket() {
    let world = World::with(Crd::unique().with_status(), "filter: {labels: '!off'},", json!({})).await;
    let run = world.start().await;
    let (live, down) = (world.bucket().await, world.bucket().await);
    let label = |value: Value| json!({"metadata": {"labels": {"off": value}}});
    let is_free = |it: &Value| it["metadata"]["finalizers"].is_null();
    world.things.patch(&live, label("yes".into())).await;
    world.things.wait(&live, is_free).await;
    assert!(world.tags(&live).await.contains("crwatcher.io/keep"));

    run.kill().await;
    world.things.patch(&down, label("yes".into())).await;
    let _run = world.start().await;
    world.things.wait(&down, is_free).await;
    world.remove(&down).await;
    assert!(world.moto.has_bucket(&down).await);

    world.things.patch(&live, label(Value::Null)).await;
    eventually("it is managed again", async || !world.tags(&live).await.contains("crwatcher.io/keep")).await;
    world.remove(&live).await;
    assert!(!world.moto.has_bucket(&live).await);
}

#[tokio::test]
async fn on_delete_keep_keeps() {
    let world = World::new(json!({"onDelete": "keep"})).await;
    let run = world.start().await;
    let name = world.bucket().await;
    world.remove(&name).await;
    assert!(run.wait_log(&format!("orphan s3-bucket {name}")).await.contains("it is kept"));
    assert!(world.moto.has_bucket(&name).await);
}

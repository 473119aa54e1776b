//! `crwatcher plan`, and a handler under a new name.

use super::*;

#[tokio::test]
async fn plan_shows_every_kind_of_step_and_writes_nothing() {
    let world = World::new(json!({})).await;
    let run = world.start().await;
    let (drifted, doomed, orphan, _same) = tokio::join!(world.bucket(), world.bucket(), world.bucket(), world.bucket());
    run.kill().await;
    assert_eq!(world.command(&["plan"]).await, "No changes.\n");

    let (new, theirs) = (unique("b"), world.foreign_bucket().await);
    world.moto.suspend_versioning(&drifted).await;
    world.things.delete(&doomed).await;
    world.force_out(&orphan).await;
    tokio::join!(world.add(&new, versioned()), world.add(&theirs, versioned()), world.add("x", json!({})));
    let writes = (world.cluster.count(Request::is_write), world.cloud_writes());

    let text = world.command(&["plan"]).await;
    for line in [
        format!("+ create s3-bucket {new} for "),
        "    versioning: (none) -> true\n".into(),
        format!("~ update s3-bucket {drifted} for "),
        "    versioning: false -> true\n".into(),
        format!("- delete s3-bucket {doomed} for "),
        format!("! conflict s3-bucket {theirs} for "),
        format!("? orphan s3-bucket {orphan} "),
        "a bucket's name is".into(),
        "Plan: 1 to create, 1 to update, 1 to delete, 2 in conflict, 1 orphaned.\n".into(),
    ] {
        assert!(text.contains(&line), "no {line:?} in\n{text}");
    }
    let lines: Vec<Value> = serde_json::from_str(&world.command(&["plan", "-o", "json"]).await).unwrap();
    let update = lines.iter().find(|line| line["action"] == "update").unwrap();
    assert_eq!((lines.len(), &update["target"]), (6, &json!(format!("s3-bucket {drifted}"))));
    assert_eq!(update["fields"], json!([{"path": "versioning", "old": "false", "new": "true"}]));
    assert_eq!((world.cluster.count(Request::is_write), world.cloud_writes()), writes);
}

#[tokio::test]
async fn c4_a_renamed_handler_carries_on_and_release_frees_the_old_finalizer() {
    let world = World::new(json!({})).await;
    let run = world.start().await;
    let name = world.bucket().await;
    run.kill().await;
    let writes = world.cloud_writes();
    world.configure("", json!({"name": "renamed"}));
    let _run = world.start().await;
    world.things.wait(&name, |it| it["metadata"]["annotations"]["cloud.crwatcher.io/things.renamed"].is_string()).await;
    assert_eq!(world.cloud_writes(), writes);

    world.things.delete(&name).await;
    world.things.wait(&name, |it| it["metadata"]["finalizers"] == json!([FINALIZER])).await;
    assert!(!world.moto.has_bucket(&name).await);
    world.command(&["release", "--stale"]).await;
    world.things.wait_gone(&name).await;
}

use std::collections::BTreeSet;

use serde_json::json;
use testkit::{ControlPlane, Crwatcher, Process, eventually};

use super::{LONG, Stage};
use crate::support::{app, under_generated_rbac};

const OBJECTS: usize = 40;

/// Every event of `runs`, once there are `count`, sorted.
async fn events(runs: &[Process], count: usize) -> Vec<String> {
    eventually("the shards' events", async || runs.iter().map(Process::line_count).sum::<usize>() >= count).await;
    let mut events: Vec<_> = runs.iter().flat_map(Process::summary).collect();
    events.sort();
    events
}

fn each(kind: &str, names: &BTreeSet<String>) -> Vec<String> {
    names.iter().map(|name| format!("{kind} {name}")).collect()
}

#[tokio::test]
async fn a_new_count_waits_for_the_old_and_moves_objects_without_deleting_them() {
    let stage = Stage::with(&[]).await;
    let mut names: BTreeSet<_> = (0..OBJECTS).map(|n| format!("object-{n}")).collect();
    for name in &names {
        stage.maps.create(name, json!({})).await;
    }
    let config = |count: usize| format!("sharding: {{count: {count}}}\n{}", stage.config(LONG, ""));
    let mut pods = Vec::new();
    for ordinal in 0..3 {
        pods.push(app(config(2)).await.with_state().env("HOSTNAME", format!("app-{ordinal}")));
    }
    let old = [pods[0].run(), pods[1].run()];
    assert_eq!(events(&old, OBJECTS).await, each("added", &names));
    for run in &old {
        assert!(run.wait_log("first sync complete").await.contains(&format!("objects={}", run.line_count())));
    }

    pods.iter().for_each(|pod| pod.set_config(config(3)));
    let third = under_generated_rbac(ControlPlane::shared().await, pods[2].clone()).await.run();
    let synced = third.wait_log("first sync complete").await;
    let moved: usize = synced.split("objects=").nth(1).unwrap().trim().parse().unwrap();
    third.wait_log("waiting for Lease crwatcher, which a shard of another count holds").await;
    old[0].terminate().await;
    third.wait_log("waiting for Lease crwatcher-shard-1").await;
    assert_eq!(third.line_count(), 0);
    old[1].terminate().await;
    third.wait_events(moved).await;

    let restarted = [pods[0].run(), pods[1].run()];
    for run in &restarted {
        run.wait_synced().await;
    }
    for name in &names {
        stage.maps.patch(name, json!({"data": {"n": "1"}})).await;
    }
    let [first, second] = restarted;
    let new = [first, second, third];
    let seen = events(&new, moved + OBJECTS).await;
    assert!(moved > 0 && seen[..moved].iter().all(|event| event.starts_with("added")), "{seen:?}");
    assert_eq!(seen[moved..], each("updated", &names));

    // While no shard runs, half of the objects go. Each delete comes from the shard that knew the object.
    for run in &new {
        run.terminate().await;
    }
    let gone = names.split_off("object-27");
    for name in &gone {
        stage.maps.delete(name).await;
    }
    pods.iter().for_each(|pod| pod.set_config(config(4)));
    assert_eq!(events(&pods.iter().map(Crwatcher::run).collect::<Vec<_>>(), gone.len()).await, each("deleted", &gone));
}

#[tokio::test]
async fn files_are_not_sharded() {
    let stage = Stage::with(&[]).await;
    for name in ["a", "b", "c", "d", "e", "f"] {
        stage.maps.create(name, json!({"data": {"key": name}})).await;
    }
    let config = |handlers: &str| format!("sharding: {{count: 8}}\n{}", stage.config(LONG, handlers));
    let app = app(config("handlers: [{type: file, dir: out}]")).await.env("CRWATCHER_ORDINAL", "5");
    assert_eq!(app.run_with(&["--once"]).wait_exit().await, 0);
    assert_eq!(app.path("out").join(stage.maps.namespace.as_deref().unwrap()).read_dir().unwrap().count(), 6);
    assert_eq!(stage.leases.list().await.len(), 0);

    app.set_config(config("handlers: [{type: file, dir: out}, {type: stdout}]"));
    let output = app.output(&["check"]).await;
    assert!(output.code == 2 && output.stderr.contains("a watcher of its own"), "{output:?}");
}

#[tokio::test]
async fn a_pod_with_no_ordinal_is_refused() {
    let app = app("sharding: {count: 2}\nwatchers: [{plural: pods}]").await.env("HOSTNAME", "app-5d8f-x7k2q");
    let output = app.run().output().await;
    assert!(output.code == 2 && output.stderr.contains("CRWATCHER_ORDINAL"), "{output:?}");
}

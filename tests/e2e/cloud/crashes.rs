//! `kill -9` after each write of a create and of a delete.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::SeqCst},
};

use futures::future::join_all;
use testkit::{Fault, Rule};

use super::{kinds::Kind, *};

fn is_step(request: &Request, name: &str) -> bool {
    let is_about = request.path.contains(name) || request.text().contains(name);
    is_about && Moto::is_write(request) && request.plural() != Some("events")
}

impl World {
    fn steps(&self, name: &str) -> usize {
        [&self.cluster, &self.cloud].iter().map(|proxy| proxy.count(|it| is_step(it, name))).sum()
    }

    /// Lets the write with this number take effect, and never answers it.
    fn freeze_at(&self, name: &str, step: usize) -> [Rule; 2] {
        let seen = Arc::new(AtomicUsize::new(0));
        [&self.cluster, &self.cloud].map(|proxy| {
            let (name, seen) = (name.to_owned(), seen.clone());
            proxy.inject(move |it| is_step(it, &name) && seen.fetch_add(1, SeqCst) == step, Fault::ForwardThenHang)
        })
    }

    async fn kill_when_frozen(&self, run: Process, rules: Vec<[Rule; 2]>) {
        let is_frozen = |pair: &[Rule; 2]| pair.iter().any(|rule| rule.hits() > 0);
        run.wait_until("every object is at its step", || rules.iter().all(is_frozen)).await;
        run.kill().await;
        rules.iter().flatten().for_each(Rule::remove);
    }
}

async fn nothing_leaks_and_nothing_is_made_twice(kind: Kind) {
    let world = World::new(kind.keys(json!({"concurrency": 32, "guard": {"enabled": false}}))).await;
    let (run, control) = (world.start().await, unique("r"));
    world.add(&control, kind.desired()).await;
    world.in_step(&control).await;
    let create_steps = world.steps(&control);
    world.remove(&control).await;
    let delete_steps = world.steps(&control) - create_steps;
    assert!(create_steps >= 5 && delete_steps >= 2, "{create_steps} and {delete_steps}");

    // At each step one object lives on, and another is deleted while crwatcher is down.
    let [stay, go] = [(); 2].map(|()| (0..create_steps).map(|_| unique("r")).collect::<Vec<_>>());
    let all = || stay.iter().enumerate().chain(go.iter().enumerate());
    let rules = all().map(|(step, name)| world.freeze_at(name, step)).collect();
    join_all(all().map(|(_, name)| world.add(name, kind.desired()))).await;
    world.kill_when_frozen(run, rules).await;
    join_all(go.iter().map(|name| world.things.delete(name))).await;
    let run = world.start().await;
    for (stays, goes) in stay.iter().zip(&go) {
        world.in_step(stays).await;
        world.things.wait_gone(goes).await;
        assert!(kind.exists(stays).await && !kind.exists(goes).await);
        assert_eq!(world.cloud.count(|it| is_step(it, stays) && kind.is_create(it)), 1);
    }

    let doomed = &stay[..delete_steps];
    let rules = doomed.iter().enumerate().map(|(step, name)| world.freeze_at(name, step)).collect();
    join_all(doomed.iter().map(|name| world.things.delete(name))).await;
    world.kill_when_frozen(run, rules).await;
    let _run = world.start().await;
    for name in doomed {
        world.things.wait_gone(name).await;
        assert!(!kind.exists(name).await);
    }
}

#[tokio::test]
async fn c6_buckets() {
    nothing_leaks_and_nothing_is_made_twice(Kind::Bucket).await;
}

#[tokio::test]
async fn c6_queues() {
    nothing_leaks_and_nothing_is_made_twice(Kind::Queue).await;
}

#[tokio::test]
async fn c6_records() {
    nothing_leaks_and_nothing_is_made_twice(Kind::record().await).await;
}

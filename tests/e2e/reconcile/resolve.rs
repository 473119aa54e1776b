//! Resolve-and-reconcile.

use std::{sync::Arc, time::Duration};

use anyhow::Context as _;
use crwatcher::{
    Cause, EventType, Object,
    reconcile::{Reconciler, Target},
};
use parking_lot::Mutex;
use tracing::field::Field;
use tracing_subscriber::{Layer, layer, prelude::*};

use super::*;

/// The `event` field of each log entry.
#[derive(Clone, Default)]
struct Steps(Arc<Mutex<Vec<String>>>);

impl<S: tracing::Subscriber> Layer<S> for Steps {
    fn on_event(&self, entry: &tracing::Event<'_>, _: layer::Context<'_, S>) {
        entry.record(&mut |field: &Field, value: &dyn std::fmt::Debug| {
            let step = format!("{value:?}");
            self.0.lock().extend(step.strip_prefix("Reconcile").filter(|_| field.name() == "event").map(Into::into));
        });
    }
}

struct Case<'a> {
    bench: &'a Bench,
    steps: &'a Steps,
    name: &'static str,
}

/// What came of one reconcile: the result, the steps logged, the Events recorded, and the errors counted.
type Story = (Result<Outcome, String>, String, String, u64);

impl Case<'_> {
    async fn run<F: Future<Output = anyhow::Result<Outcome>>>(&self, inner: impl FnOnce(Target) -> F) -> Story {
        let Bench { maps, context, .. } = self.bench;
        let stale = maps.object(self.name, json!({"metadata": {"namespace": maps.namespace}}));
        let event = Event::new(EventType::Added, Cause::Watch, "test", Object::from_value(&stale).unwrap());
        let reconciler = Reconciler::new(context);
        let result = reconciler.resolve_and_reconcile(&event, inner).await.map_err(|failure| failure.to_string());
        let events = support::events_about(maps, self.name).await;
        let describe =
            |it: &Value| format!("{}:{}", it["type"], it["reason"]).replace('"', "").replace("Reconcile", "");
        let mut events: Vec<_> = events.iter().map(describe).collect();
        events.sort();
        (result, std::mem::take(&mut *self.steps.0.lock()).join(" "), events.join(" "), reconciler.errors())
    }
}

async fn never(_: Target) -> anyhow::Result<Outcome> {
    panic!("the inner function must not be called")
}

#[tokio::test]
async fn each_way_to_end_is_logged_recorded_and_counted() {
    let (bench, steps) = (Bench::new().await, Steps::default());
    let _logging = tracing::subscriber::set_default(tracing_subscriber::registry().with(steps.clone()));
    let case = |name| Case { bench: &bench, steps: &steps, name };
    let story = |outcome, steps: &str, events: &str| (Ok(outcome), steps.to_owned(), events.to_owned(), 0);
    for name in ["fine", "unreachable", "dying", "raced", "broken"] {
        bench.maps.create(name, json!({"data": {"n": "live"}, "metadata": {"finalizers": ["example.com/x"]}})).await;
    }

    let again = Outcome::requeue(Duration::from_secs(9));
    let live = async |target: Target| {
        assert_eq!(target.object().get(&["data", "n"]), Some(r#""live""#));
        Ok(again.clone())
    };
    let recorded = "Normal:Complete Normal:Requeued Normal:Start";
    assert_eq!(case("fine").run(live).await, story(again, "RequestStart Start Requeued Complete", recorded));

    assert_eq!(case("missing").run(never).await, story(Outcome::done(), "RequestStart NotFound Complete", ""));

    bench.maps.delete("dying").await;
    let recorded = "Normal:Complete Normal:Skipped Normal:Start";
    assert_eq!(case("dying").run(never).await, story(Outcome::done(), "RequestStart Start Skipped Complete", recorded));

    let failed = |(result, steps, events, errors): Story, cause: &str| {
        assert!(result.as_ref().is_err_and(|message| message.contains(cause)), "{result:?}");
        format!("{steps}; {events}; {errors}")
    };
    bench.proxy.inject(|it| it.path.ends_with("/unreachable"), Fault::status(500));
    assert_eq!(failed(case("unreachable").run(never).await, "cannot get"), "RequestStart Error; ; 1");

    let conflict = async |_| {
        let api = bench.context.resource()?.api(bench.context.client()?, bench.maps.namespace.as_deref());
        let twin = serde_json::from_value(bench.maps.object("raced", json!({})))?;
        api.create(&Default::default(), &twin).await.context("wrapped").map(|_| Outcome::done())
    };
    assert_eq!(failed(case("raced").run(conflict).await, "wrapped"), "RequestStart Start Error; Normal:Start; 0");

    let broken = case("broken").run(async |_| anyhow::bail!("out of luck")).await;
    assert_eq!(failed(broken, "out of luck"), "RequestStart Start Error; Normal:Start Warning:Error; 1");
}

#[tokio::test]
async fn repeats_of_an_event_raise_one_count_and_are_limited() {
    let bench = Bench::new().await;
    let object = Object::from_value(&bench.maps.create("a", json!({})).await).unwrap();
    let recorder = crwatcher::reconcile::Recorder::new(&bench.context);
    for _ in 0..50 {
        recorder.warning(&object, "Broken", "again").await;
    }
    let events = support::events_about(&bench.maps, "a").await;
    assert_eq!((events.len(), &events[0]["count"], bench.writes()), (1, &json!(3), 3));
}

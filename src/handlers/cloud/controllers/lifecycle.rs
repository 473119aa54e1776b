//! `cloud-node-lifecycle`: deletes Nodes whose instances are gone, and taints those whose instances are stopped.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;

use super::{Cloud, IfCapable, gathering, node::INSTANCES, taints};
use crate::{
    Context, Event, EventType, Handler, HandlerConfig, HandlerResult, Object, Outcome, Profile,
    handler::{Action, Permission, Planned, Report, Setup},
    handlers::cloud::{Clearance, Guard, GuardConfig, Instances, Presence, ProviderError, ProviderRef, ProviderResult},
    reconcile::{Condition, Target, permissions},
    settings::{HumanDuration, Invalid},
};

/// Deletes Nodes whose instances are gone, and taints those whose instances are stopped.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "CloudNodeLifecycle")]
pub(super) struct Config {
    provider: ProviderRef,
    /// How often to ask about each Node that is not ready; 5s by default.
    every: Option<HumanDuration>,
    /// Holds back mass deletion until `crwatcher confirm`.
    #[serde(default)]
    guard: GuardConfig,
}

impl HandlerConfig for Config {
    type Handler = IfCapable<Lifecycle>;

    fn build(&self, context: Context) -> anyhow::Result<Self::Handler> {
        let (every, guard) = (self.every.unwrap_or(HumanDuration::secs(5)).0, Guard::new(&context, self.guard));
        INSTANCES.build(&self.provider, context, |cloud| Ok(Lifecycle { cloud, every, guard }))
    }

    fn validate(&self, setup: &Setup<'_>) -> Result<(), Invalid> {
        self.every.map_or(Ok(()), super::validate_period)?;
        self.guard.validate().map_err(|invalid| invalid.under("guard"))?;
        super::validate(&self.provider, setup, "nodes")
    }

    fn profile(&self) -> Profile {
        super::profile()
    }

    fn permissions(&self, setup: &Setup<'_>) -> Vec<Permission> {
        let needs = [permissions::to_edit(setup.watched), permissions::to_delete(setup.watched)];
        INSTANCES.permissions(&self.provider, setup, needs.concat())
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fate {
    Leave,
    Untaint,
    Taint,
    Delete,
}

/// `presence` is `None` for a Node that is ready: the cloud is not asked about those.
fn decide(presence: Option<&Presence>, is_tainted: bool) -> Fate {
    match presence {
        None if is_tainted => Fate::Untaint,
        Some(Presence::Absent) => Fate::Delete,
        Some(Presence::Found(instance)) if instance.stopped && !is_tainted => Fate::Taint,
        _ => Fate::Leave,
    }
}

fn is_ready(node: &Object) -> bool {
    Condition::of(node, "Ready").is_some_and(|ready| ready.status == "True")
}

pub(super) struct Lifecycle {
    cloud: Cloud<dyn Instances>,
    every: Duration,
    guard: Guard,
}

impl Lifecycle {
    async fn fate(&self, node: &Object) -> ProviderResult<Fate> {
        let Cloud { provider, capability, .. } = &self.cloud;
        let presence = if is_ready(node) { None } else { Some(provider.call(capability.observe(node)).await?) };
        Ok(decide(presence.as_ref(), taints::has(node, taints::SHUTDOWN)))
    }

    async fn delete(&self, mut target: Target) -> HandlerResult {
        let (Cloud { context, recorder, .. }, seen) = (&self.cloud, target.object().clone());
        let what = format!("delete Node {}", seen.key());
        match self.guard.ask(&mut target, &what, context.keys().await?.len()).await? {
            Clearance::Wait(pause) => return gathering(&self.guard, pause),
            Clearance::Held => return Ok(Outcome::requeue(self.every)),
            Clearance::Go => {}
        }
        // The answer may have taken a while, and was about the Node as it was then.
        let is_same = |live: &Object| live.get(&["spec", "providerID"]) == seen.get(&["spec", "providerID"]);
        if target.refresh().await?.is_some_and(|live| !is_ready(live) && is_same(live)) {
            let message = format!("Deleting node {} because it does not exist in the cloud provider", seen.name());
            recorder.normal(&seen, "DeletingNode", &message).await;
            target.delete().await?;
            tracing::info!("deleted Node {}: its instance does not exist", seen.key());
        }
        Ok(Outcome::done())
    }
}

impl Handler for Lifecycle {
    async fn handle(&self, event: &Event) -> HandlerResult {
        let node = &event.object;
        if event.kind == EventType::Deleted || node.is_deleting() {
            self.guard.forget(event.key());
            return Ok(Outcome::done());
        }
        let mut target = Target::watched(&self.cloud.context, node)?;
        match self.fate(node).await.map_err(ProviderError::into_failure)? {
            Fate::Delete => return self.delete(target).await,
            Fate::Taint => _ = target.edit(|node| taints::add(node, taints::SHUTDOWN)).await?,
            Fate::Untaint => _ = target.edit(|node| taints::remove(node, taints::SHUTDOWN)).await?,
            Fate::Leave => {}
        }
        self.guard.withdraw(&mut target).await?;
        Ok(if is_ready(node) { Outcome::done() } else { Outcome::requeue(self.every) })
    }

    async fn synced(&self) -> anyhow::Result<()> {
        self.guard.synced();
        Ok(())
    }

    async fn plan(&self, event: &Event) -> anyhow::Result<Vec<Planned>> {
        if event.kind == EventType::Deleted || event.object.is_deleting() {
            return Ok(Vec::new());
        }
        let (action, why) = match self.fate(&event.object).await? {
            Fate::Delete => (Action::Delete, "its instance does not exist"),
            Fate::Taint => (Action::Update, "its instance is stopped, so it gets the shutdown taint"),
            Fate::Untaint => (Action::Update, "it is ready, so it loses the shutdown taint"),
            Fate::Leave => return Ok(Vec::new()),
        };
        Ok(vec![Planned::new(action, format!("Node {}", event.key())).because(why)])
    }

    fn report(&self) -> Report {
        Report { held: self.guard.held(), ..Report::default() }
    }

    async fn confirm(&self) -> anyhow::Result<usize> {
        Ok(self.guard.confirm())
    }
}

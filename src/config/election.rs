//! `leaderElection` and `sharding`.

use std::{num::NonZeroU32, sync::Arc, time::Duration};

use schemars::JsonSchema;
use serde::Deserialize;

use super::WatcherSpec;
use crate::{
    handler::Permission,
    settings::{HumanDuration, Invalid},
    source::{is_dns_label, is_dns_name},
};

const MIN_RETRY_PERIOD: Duration = Duration::from_millis(10);
/// Finding an object's shard takes one hash for each.
const MAX_SHARDS: u32 = 256;
/// The name is also a label's value.
const MAX_NAME_LEN: usize = 63;

/// Only the replica that holds this Lease runs handlers.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase", default)]
pub(crate) struct LeaderElection {
    /// The Lease's namespace. The default is the pod's own, or the kubeconfig context's.
    pub namespace: Option<String>,
    /// The Lease's name. The default is `crwatcher`.
    pub name: String,
    /// How long the others wait for a renewal before they take over. The default is 15s.
    pub lease_duration: HumanDuration,
    /// How long the leader acts on one renewal. The default is 10s.
    pub renew_deadline: HumanDuration,
    /// The pause between attempts to take or renew the Lease. The default is 2s.
    pub retry_period: HumanDuration,
    pub migration: Option<Migration>,
}

impl Default for LeaderElection {
    fn default() -> Self {
        let [lease_duration, renew_deadline, retry_period] = [15, 10, 2].map(HumanDuration::secs);
        let name = "crwatcher".into();
        Self { namespace: None, name, lease_duration, renew_deadline, retry_period, migration: None }
    }
}

/// Moves watchers between two components under a second Lease, as a LeaderMigrationConfiguration does.
#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(crate) struct Migration {
    /// The second Lease, which both components share.
    pub leader_name: String,
    /// What `controllerLeaders` calls this program. The default is `crwatcher`.
    component: Option<String>,
    /// The watchers that are moving.
    pub controller_leaders: Vec<ControllerLeader>,
}

#[derive(Clone, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct ControllerLeader {
    /// A watcher's name.
    pub name: String,
    /// The component that runs it, or `*` for whichever holds the second Lease.
    component: String,
}

/// Spreads the objects over the replicas of a StatefulSet.
#[derive(Clone, Copy, Debug, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(crate) struct Sharding {
    /// The number of shards. A pod serves the shard of its ordinal modulo this.
    pub count: NonZeroU32,
}

/// The Lease that a watcher runs under.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Lock {
    Main,
    Migration,
}

impl LeaderElection {
    /// `None` for a watcher that another component runs.
    pub fn lock_of(&self, watcher: &str) -> Option<Lock> {
        let Some(migration) = &self.migration else { return Some(Lock::Main) };
        let ours = ["*", migration.component.as_deref().unwrap_or("crwatcher")];
        match migration.controller_leaders.iter().find(|leader| leader.name == watcher) {
            Some(leader) => ours.contains(&leader.component.as_str()).then_some(Lock::Migration),
            None => Some(Lock::Main),
        }
    }

    /// Shard 0 has the plain name, so one shard is the same as no sharding.
    pub fn lease_of_shard(&self, index: u32) -> String {
        if index == 0 { self.name.clone() } else { format!("{}-shard-{index}", self.name) }
    }

    pub(super) fn permissions(&self, sharding: Option<Sharding>, own_namespace: &str) -> Vec<Permission> {
        let leases = |verbs| {
            Permission::new("coordination.k8s.io", "leases", verbs)
                .in_namespace(self.namespace.as_deref().unwrap_or(own_namespace))
        };
        let shards = (0..sharding.map_or(1, |sharding| sharding.count.get())).map(|index| self.lease_of_shard(index));
        let names = shards.chain(self.migration.iter().map(|migration| migration.leader_name.clone()));
        let named = names.fold(leases(&["get", "update", "watch"]), |leases, name| leases.named(&name));
        // Shards look for those of another count, whose names they cannot know.
        vec![named, leases(if sharding.is_some() { &["create", "list"] } else { &["create"] })]
    }

    pub(super) fn validate(&self) -> Result<(), Invalid> {
        check_lease_name("name", &self.name)?;
        if let Some(namespace) = self.namespace.as_deref().filter(|name| !is_dns_label(name)) {
            return Err(Invalid::at("namespace", format!("`{namespace}` is not a namespace's name")));
        }
        let [lease, renew, retry] = [self.lease_duration.0, self.renew_deadline.0, self.retry_period.0];
        let [lease_text, renew_text, retry_text] = [lease, renew, retry].map(humantime::format_duration);
        if retry < MIN_RETRY_PERIOD {
            return Err(Invalid::at("retryPeriod", "the shortest period is 10ms"));
        } else if lease <= renew {
            let rule = format!("leaseDuration ({lease_text}) must be longer than renewDeadline ({renew_text})");
            return Err(Invalid::at("leaseDuration", rule));
        } else if renew * 5 <= retry * 6 {
            let rule = format!("renewDeadline ({renew_text}) must be longer than 1.2 times retryPeriod ({retry_text})");
            return Err(Invalid::at("renewDeadline", rule));
        }
        let migration = self.migration.as_ref().map_or(Ok(()), |migration| migration.validate(&self.name));
        migration.map_err(|invalid| invalid.under("migration"))
    }
}

impl Migration {
    fn validate(&self, main_lease: &str) -> Result<(), Invalid> {
        check_lease_name("leaderName", &self.leader_name)?;
        if self.leader_name == main_lease {
            return Err(Invalid::at("leaderName", "it must differ from the main Lease's name"));
        }
        for (index, leader) in self.controller_leaders.iter().enumerate() {
            let fault = if leader.name.is_empty() || leader.component.is_empty() {
                "`name` and `component` must not be empty".to_owned()
            } else if self.controller_leaders[..index].iter().any(|earlier| earlier.name == leader.name) {
                format!("`{}` is listed twice", leader.name)
            } else {
                continue;
            };
            return Err(Invalid::at(index, fault).under("controllerLeaders"));
        }
        Ok(())
    }
}

impl Sharding {
    pub(super) fn validate(self, election: &LeaderElection, watchers: &[Arc<WatcherSpec>]) -> Result<(), Invalid> {
        if self.count.get() > MAX_SHARDS {
            return Err(Invalid::at("count", format!("the limit is {MAX_SHARDS} shards")).under("sharding"));
        } else if election.migration.is_some() {
            return Err(Invalid::at("sharding", "it cannot be combined with leaderElection.migration"));
        }
        for (index, watcher) in watchers.iter().enumerate().filter(|(_, watcher)| watcher.needs_lease()) {
            if let Some(handler) = watcher.handlers.iter().find(|handler| handler.profile.every_replica) {
                let cause = format!(
                    "`{}` needs every object on every replica, and the other handlers are sharded; give it a watcher \
                     of its own",
                    handler.name
                );
                return Err(Invalid::at("handlers", cause).under(index).under("watchers"));
            }
        }
        Ok(())
    }
}

impl WatcherSpec {
    /// Whether any of its handlers runs on the leader alone.
    pub fn needs_lease(&self) -> bool {
        self.handlers.iter().any(|handler| !handler.profile.every_replica)
    }
}

fn check_lease_name(key: &str, name: &str) -> Result<(), Invalid> {
    if is_dns_name(name) && name.len() <= MAX_NAME_LEN {
        return Ok(());
    }
    Err(Invalid::at(key, format!("`{name}` is not a Lease's name: use up to 63 small letters, digits, `-` and `.`")))
}

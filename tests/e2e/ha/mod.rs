//! More than one process: elections, takeovers and shards.

mod chaos;
mod election;
mod sharding;
mod takeover;

use serde_json::{Value, json};
use testkit::{ControlPlane, Process, Resource};

use crate::support::{configmaps, watcher};

/// For tests that wait for the Lease to expire.
const SHORT: &str = "leaseDuration: 4s, renewDeadline: 3s, retryPeriod: 100ms";
/// Outlasts every wait, so only a release can hand the Lease on.
const LONG: &str = "leaseDuration: 10m, renewDeadline: 5m, retryPeriod: 100ms";
const LEASE: &str = "crwatcher";
const GAP: &str = "took over with a gap";

/// A namespace with ConfigMaps to watch, and the Leases of those who watch them.
struct Stage {
    maps: Resource,
    leases: Resource,
}

impl Stage {
    async fn with(names: &[&str]) -> Self {
        let maps = configmaps().await;
        for name in names {
            maps.create(name, json!({})).await;
        }
        let leases = ControlPlane::shared().await.leases(maps.namespace.as_deref().unwrap());
        Self { maps, leases }
    }

    /// `keys` go into `leaderElection`, in flow style.
    fn election(&self, keys: &str) -> String {
        format!("leaderElection: {{namespace: {}, {keys}}}\n", self.maps.namespace.as_deref().unwrap())
    }

    fn config(&self, election: &str, entry: &str) -> String {
        self.election(election) + &watcher(&self.maps, entry)
    }

    async fn spec(&self) -> Value {
        self.leases.get(LEASE).await["spec"].take()
    }

    async fn renewals(&self, count: usize) {
        for _ in 0..count {
            let last = self.spec().await;
            self.leases.wait(LEASE, |lease| lease["spec"] != last).await;
        }
    }

    /// Waits until `standby` has seen the leader say that it owes nothing.
    async fn warm(&self, standby: &Process) {
        standby.wait_synced().await;
        standby.wait_log("standing by").await;
        self.renewals(2).await;
        let is_idle = |marks: Vec<Value>| !marks.is_empty() && marks.iter().all(|mark| mark["world"].is_u64());
        self.leases.wait(LEASE, |lease| is_idle(testkit::marks(lease))).await;
    }
}

/// What a process has written, in no order, once a new object has shown that it is up to date.
async fn all_events(run: &Process, maps: &Resource) -> Vec<String> {
    let last = testkit::unique("last");
    maps.create(&last, json!({})).await;
    run.wait_for("added", &last).await;
    let mut events: Vec<_> = run.summary().into_iter().filter(|event| !event.contains("last-")).collect();
    events.sort();
    events
}

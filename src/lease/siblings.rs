//! Keeps shards of different counts from acting at once.
//!
//! Each writes its count on its Lease, and only then reads the others. So of two that start together, at least one
//! sees the other, and steps back.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use k8s_openapi::api::coordination::v1::Lease;
use kube::ResourceExt as _;

use super::{api::Leases, record::Sighting};
use crate::cluster::ApiError;

const ELECTION_LABEL: &str = "crwatcher.io/election";
const COUNT_LABEL: &str = "crwatcher.io/shards";

pub(super) struct Siblings {
    election: String,
    /// `None` without sharding: it counts as 1, and does not look at the others.
    count: Option<u32>,
    /// The Leases of other counts.
    sightings: HashMap<String, Sighting>,
}

impl Siblings {
    pub fn new(election: &str, count: Option<u32>) -> Self {
        Self { election: election.to_owned(), count, sightings: HashMap::new() }
    }

    pub fn label(&self, lease: &mut Lease) {
        let labels = [(ELECTION_LABEL, self.election.clone()), (COUNT_LABEL, self.count.unwrap_or(1).to_string())];
        lease.labels_mut().extend(labels.map(|(key, value)| (key.to_owned(), value)));
    }

    /// The name of a Lease that a shard of another count holds.
    pub async fn rival(&mut self, leases: &Leases, duration: Duration) -> Result<Option<String>, ApiError> {
        let Some(count) = self.count.map(|count| count.to_string()) else { return Ok(None) };
        let asked = Instant::now();
        let others = leases.labelled(ELECTION_LABEL, &self.election).await?;
        let mut earlier = std::mem::take(&mut self.sightings);
        for lease in others.into_iter().filter(|lease| lease.labels().get(COUNT_LABEL) != Some(&count)) {
            let (name, spec) = (lease.name_any(), lease.spec.unwrap_or_default());
            let sighting = Sighting::of(&spec, earlier.remove(&name), duration, Instant::now());
            self.sightings.insert(name, sighting);
        }
        Ok(self.sightings.iter().filter(|(_, sighting)| !sighting.is_free(asked)).map(|(name, _)| name).min().cloned())
    }
}

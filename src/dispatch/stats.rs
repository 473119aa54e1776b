//! One handler's figures.

use std::time::Instant;

use serde::{Deserialize, Serialize};

use super::Lane;
use crate::{event::EventType, object::Key};

/// Upper bounds, in seconds.
pub(crate) const LATENCY_BUCKETS: [f64; 11] = [0.001, 0.005, 0.01, 0.025, 0.1, 0.25, 1.0, 2.5, 10.0, 30.0, 60.0];
const MAX_STUCK_SHOWN: usize = 50;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct HandlerStats {
    pub accepted: u64,
    pub failed: u64,
    pub rejected: u64,
    /// Objects that came and went beyond `backlogLimit`, with no state to hold them.
    pub dropped: u64,
    /// Calls by the first of [`LATENCY_BUCKETS`] that holds them; the last is for longer ones.
    pub latency_counts: [u64; LATENCY_BUCKETS.len() + 1],
    pub latency_sum: f64,
    /// Events in memory that are not accepted yet.
    pub backlog: usize,
    /// Deleted objects whose events wait in the state file.
    pub overflow: usize,
    pub backlog_age_seconds: f64,
    pub in_flight: usize,
    pub failing: usize,
    pub parked: usize,
    /// Some of the failing and parked events, parked ones first.
    pub stuck: Vec<Stuck>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct Stuck {
    pub key: Key,
    #[serde(rename = "type")]
    pub kind: EventType,
    pub attempts: u32,
    pub parked: bool,
    pub error: String,
    /// The object's deletion waits for this handler's finalizer.
    pub holds_deletion: bool,
}

impl Lane {
    pub fn stats(&self, packer: &crate::object::Packer, now: Instant) -> HandlerStats {
        let queues = || self.backlog.owed.iter().map(|(key, owed)| (key, &owed.queue));
        let oldest = queues().filter_map(|(_, queue)| queue.steps.front()).map(|step| step.since).min();
        let mut troubled: Vec<_> = queues().filter(|(_, queue)| queue.failures() > 0).collect();
        troubled.sort_unstable_by_key(|(key, queue)| (!queue.is_parked(), *key));
        let parked = troubled.partition_point(|(_, queue)| queue.is_parked());
        let stuck = troubled.iter().take(MAX_STUCK_SHOWN).filter_map(|(key, queue)| {
            let (row, trouble) = (&queue.steps.front()?.row, queue.trouble.as_ref()?);
            Some(Stuck {
                key: (*key).clone(),
                kind: row.kind,
                attempts: trouble.failures,
                parked: trouble.parked,
                error: trouble.error.clone(),
                holds_deletion: self.spec.profile.finalizer
                    && !row.closes
                    && packer.unpack(key, &row.object).is_deleting(),
            })
        });
        HandlerStats {
            dropped: self.backlog.overflow.dropped,
            backlog: self.backlog.books.steps,
            overflow: self.backlog.overflow.rows,
            backlog_age_seconds: oldest.map_or(0.0, |since| now.saturating_duration_since(since).as_secs_f64()),
            in_flight: self.calls,
            failing: troubled.len() - parked,
            parked,
            stuck: stuck.collect(),
            ..self.counters.clone()
        }
    }

    /// The changes that are still owed, as `added default/a`.
    pub fn undelivered(&self) -> impl Iterator<Item = String> {
        let steps = self.backlog.owed.values().flat_map(|owed| &owed.queue.steps).filter(|step| !step.is_visit());
        let in_memory = steps.map(|step| format!("{} {}", step.row.kind.as_str(), step.row.key));
        let stored = Some(self.backlog.overflow.rows).filter(|rows| *rows > 0);
        in_memory.chain(stored.map(|rows| format!("{rows} deleted objects in the state file")))
    }
}

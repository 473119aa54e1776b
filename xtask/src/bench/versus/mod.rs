//! Scenes in which crwatcher and its peers do the same work.

pub mod latency;
pub mod live;
pub mod replayed;
pub mod webhook;

use super::table::Samples;

/// What one player cost in each run.
#[derive(Clone, Default)]
struct Costs {
    sync_cpu: Samples,
    sync_wall: Samples,
    /// In microseconds.
    update_cpu: Samples,
    updates_per_second: Samples,
    peak_mib: Samples,
}

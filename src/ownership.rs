//! Which objects this replica may act on, and until when.

use std::time::Instant;

use tokio::sync::watch;

use crate::object::Key;

/// The default owns everything, for ever. Cloning is cheap.
#[derive(Clone, Default)]
pub(crate) struct Ownership {
    /// `None` without leader election.
    pub term: Option<watch::Receiver<Term>>,
    pub shard: Option<Shard>,
}

/// This replica's standing on its Lease.
#[derive(Clone, Debug, Default)]
pub(crate) struct Term {
    /// It leads until this time on its own monotonic clock. A frozen process finds that passed when it wakes.
    pub until: Option<Instant>,
    /// What the leader last noted on the Lease; while leading, what the previous one left there.
    pub progress: Option<Progress>,
}

/// How far every handler has got: for each watcher and each namespace that it watches ("" for all), a
/// resourceVersion up to which all events were accepted.
pub(crate) type Progress = std::collections::BTreeMap<String, std::collections::BTreeMap<String, u64>>;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Shard {
    pub index: u32,
    pub count: u32,
}

impl Ownership {
    pub fn is_leader(&self) -> bool {
        self.term.as_ref().is_none_or(|term| term.borrow().until.is_some_and(|until| Instant::now() < until))
    }

    pub fn owns(&self, key: &Key) -> bool {
        self.shard.is_none_or(|shard| shard_of(key, shard.count) == shard.index)
    }
}

/// Rendezvous hashing: a change of `count` moves only the objects that must move. Releases must agree on it.
fn shard_of(key: &Key, count: u32) -> u32 {
    let weight = |index: &u32| xxhash_rust::xxh3::xxh3_64_with_seed(key.as_str().as_bytes(), (*index).into());
    (0..count).max_by_key(weight).unwrap_or(0)
}

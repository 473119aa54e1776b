//! Which objects this replica may act on, and until when.

use std::{sync::Arc, time::Instant};

use serde::{Deserialize, Serialize};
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
    /// What another leader last noted on the Lease. At a takeover it is what that leader left there.
    pub progress: Option<Arc<Progress>>,
    /// Counts the writes of other leaders that we have seen happen. One that was there before us does not count.
    pub notes: u64,
}

/// How far the leader has got, for each handler and each namespace that its watcher watches apart.
pub(crate) type Progress = std::collections::BTreeMap<String, Mark>;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase", default)]
pub(crate) struct Mark {
    /// Every event up to this resourceVersion has been accepted.
    pub version: u64,
    /// Nothing was owed, and the watch was healthy.
    pub caught_up: bool,
    /// Failing objects, of which the other fields say nothing.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub except: Vec<Key>,
}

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
        self.shard.is_none_or(|shard| shard.owns(key))
    }
}

impl Shard {
    pub fn owns(self, key: &Key) -> bool {
        shard_of(key, self.count) == self.index
    }
}

/// Rendezvous hashing: a change of `count` moves only the objects that must move. Releases must agree on it.
fn shard_of(key: &Key, count: u32) -> u32 {
    let weight = |index: &u32| xxhash_rust::xxh3::xxh3_64_with_seed(key.as_str().as_bytes(), (*index).into());
    (0..count).max_by_key(weight).unwrap_or(0)
}

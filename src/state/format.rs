//! What is stored. docs/state.md describes it; any change needs a new [`VERSION`] and a migration.

use std::collections::{BTreeMap, HashMap};

use serde::{Deserialize, Serialize};

use crate::{
    event::{Cause, EventType},
    object::{Key, Packed},
};

pub(super) const VERSION: u32 = 1;

/// What a watcher's other rows depend on.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Header {
    /// `plural.group`.
    pub resource: String,
    pub dictionary: Vec<u8>,
}

/// The last known state of one object.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct ObjectRow {
    pub object: Packed,
    /// Goes into event ids.
    pub salt: u32,
    /// [`handler_tag`]s of the handlers that have been told of the object, or are owed that.
    pub announced: Vec<u32>,
}

pub(crate) fn handler_tag(name: &str) -> u32 {
    xxhash_rust::xxh3::xxh3_64(name.as_bytes()) as u32
}

/// One event that a handler has not accepted yet.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct EventRow {
    pub key: Key,
    pub id: [u8; 16],
    pub kind: EventType,
    pub cause: Cause,
    pub object: Packed,
    pub old: Option<Packed>,
    pub finalizer_only: bool,
    /// No event of this incarnation follows.
    pub closes: bool,
}

/// The owed events of one deleted object, each with its sequence number.
pub(crate) type OverflowRow = Vec<(u64, EventRow)>;

pub(crate) fn name_tag(key: &Key) -> u64 {
    xxhash_rust::xxh3::xxh3_64(key.as_str().as_bytes())
}

/// All that one watcher knows.
#[derive(Clone, Debug, Default)]
pub(crate) struct Snapshot {
    pub header: Header,
    pub objects: Vec<(Key, ObjectRow)>,
    pub backlogs: BTreeMap<String, BacklogSnapshot>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct BacklogSnapshot {
    /// In order of sequence number.
    pub events: Vec<(u64, EventRow)>,
    /// How many overflow rows each [`name_tag`] has.
    pub overflow: HashMap<u64, u32>,
    /// Above every sequence number in use.
    pub next_seq: u64,
}

/// One watcher's changes, stored all or nothing.
#[derive(Clone, Debug, Default)]
pub(crate) struct Changes {
    /// Rows that are not listed are removed; overflow rows stay.
    pub complete: bool,
    pub header: Option<Header>,
    pub objects: Vec<(Key, Option<ObjectRow>)>,
    pub backlogs: Vec<BacklogChanges>,
}

#[derive(Clone, Debug, Default)]
pub(crate) struct BacklogChanges {
    pub handler: String,
    pub events: Vec<(u64, Option<EventRow>)>,
    pub spill: Vec<OverflowRow>,
    /// Moves up to this many of the oldest overflow rows back among the events.
    pub unspill: usize,
}

/// For each [`BacklogChanges`], the overflow rows that it took back.
pub(crate) type Unspilled = Vec<Vec<OverflowRow>>;

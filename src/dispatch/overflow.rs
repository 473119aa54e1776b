//! Bounds a backlog's memory.
//!
//! Merging already bounds what is owed for objects that exist. What can grow without end is the deleted ones, so
//! past the limit those go to the store, or are dropped if the handler never heard of them.

use std::collections::HashMap;

use super::queue::{Books, Queue, Step};
use crate::{
    event::EventType,
    object::Key,
    state::{OverflowRow, name_tag},
};

/// Each name on disk costs about 30 bytes of memory. Past this many, the store is treated as absent.
const MAX_NAMES: usize = 2_000_000;
const MAX_UNSPILL: usize = 1000;

pub(super) struct Overflow {
    limit: usize,
    /// How many rows each name has in the store, or on the way there.
    pub names: HashMap<u64, u32>,
    pub rows: usize,
    pub dropped: u64,
    /// The oldest place in the server's history that the rows may reach back to.
    pub after: u64,
    /// The ledger's count of incarnations when the limit was passed.
    full_since: Option<u64>,
    unstored: Vec<OverflowRow>,
    /// How many of `unstored` the commit in progress holds.
    storing: usize,
}

/// The object that has just gone.
#[derive(Clone, Copy)]
pub(super) struct Departed {
    pub birth: u64,
    /// The ledger's count of incarnations.
    pub births: u64,
    /// Whether the handler is told of adds.
    pub hears_adds: bool,
}

impl Overflow {
    pub fn new(limit: usize, names: HashMap<u64, u32>) -> Self {
        let rows = names.values().map(|rows| *rows as usize).sum();
        Self { limit, names, rows, dropped: 0, after: 0, full_since: None, unstored: Vec::new(), storing: 0 }
    }

    fn holds(&self, key: &Key) -> bool {
        !self.names.is_empty() && self.names.contains_key(&name_tag(key))
    }

    /// Whether the queue's first step must wait for earlier ones in the store.
    pub fn holds_earlier(&self, key: &Key, queue: &Queue) -> bool {
        self.holds(key) && queue.open_start() == 0
    }

    /// Applies the limit to the incarnation whose steps start at `start` and end the queue.
    pub fn admit(&mut self, key: &Key, queue: &mut Queue, start: usize, books: &mut Books, object: Departed) {
        let is_full = books.departed > self.limit;
        self.full_since = self.full_since.or(Some(object.births)).filter(|_| is_full);
        let must_follow = self.holds(key);
        if !(is_full || must_follow) || start >= queue.steps.len() || (queue.in_flight && start == 0) {
            return;
        }
        let can_store = books.journal.is_some() && self.names.len() < MAX_NAMES;
        let came_and_went = match object.hears_adds {
            true => queue.steps[start].row.kind == EventType::Added,
            false => self.full_since.is_some_and(|since| object.birth > since),
        };
        let stores = can_store || (must_follow && !(is_full && came_and_went));
        if !stores && !came_and_went {
            return;
        }
        let steps: Vec<_> = queue.steps.drain(start..).inspect(|step| books.erase(step)).collect();
        if start == 0 {
            queue.trouble = None;
        }
        let after = steps[0].span.after;
        // What comes back from the store is masked, and a reconciling handler has no use for a gone object's states.
        let is_kept = |step: &Step| !step.is_visit() && (!books.reconciles || step.row.kind == EventType::Deleted);
        let row: OverflowRow = steps.into_iter().filter(is_kept).map(|step| (step.seq, step.row)).collect();
        if !stores {
            self.dropped += 1;
        } else if !row.is_empty() {
            self.after = if self.rows == 0 { after } else { self.after.min(after) };
            self.rows += 1;
            *self.names.entry(name_tag(key)).or_default() += 1;
            self.unstored.push(row);
        }
    }

    /// How many rows there is room for again.
    pub fn wanted_back(&self, books: &Books) -> usize {
        if books.departed > self.limit / 2 { 0 } else { self.limit.div_ceil(2).min(self.rows).min(MAX_UNSPILL) }
    }

    pub fn returned(&mut self, key: &Key) {
        self.rows -= 1;
        uncount(&mut self.names, key);
    }

    pub fn unstored(&self) -> &[OverflowRow] {
        &self.unstored
    }

    pub fn has_unstored(&self) -> bool {
        self.unstored.len() > self.storing
    }

    pub fn start_storing(&mut self) -> Vec<OverflowRow> {
        self.storing = self.unstored.len();
        self.unstored.clone()
    }

    pub fn end_storing(&mut self, stored: bool) {
        self.unstored.drain(..if stored { self.storing } else { 0 });
        self.storing = 0;
    }
}

pub(super) fn uncount(names: &mut HashMap<u64, u32>, key: &Key) {
    if let std::collections::hash_map::Entry::Occupied(mut rows) = names.entry(name_tag(key)) {
        *rows.get_mut() -= 1;
        if *rows.get() == 0 {
            rows.remove();
        }
    }
    if names.is_empty() {
        names.shrink_to_fit();
    }
}

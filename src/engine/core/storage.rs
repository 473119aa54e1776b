//! The core's past: what it starts from, and what it asks to have stored.
//!
//! An event is stored before it is first sent, and removed after it is accepted. So whatever a handler may have seen
//! is on record, and a restart can only repeat the last events under their own ids.

use std::{sync::Arc, time::Instant};

use super::Core;
use crate::{
    config::WatcherSpec,
    dispatch::{Complaints, Lane},
    ledger::{Entry, Ledger, Marks, Span},
    object::Packer,
    ownership::Shard,
    state::{Changes, Header, ObjectRow, Snapshot, Unspilled, handler_tag},
};

#[derive(Default)]
pub(super) struct Storage {
    /// The number of the next commit.
    next: u64,
    /// The store may lack anything, so the next commit lists every row.
    is_behind: bool,
    /// The length of the dictionary that the store has, if it has a header.
    header: Option<usize>,
    tags: Vec<u32>,
}

impl Core {
    /// With `stored`, changes are kept for [`take_changes`](Self::take_changes), and events wait for their commit.
    pub fn new(
        spec: Arc<WatcherSpec>,
        past: Option<Snapshot>,
        stored: bool,
        shard: Option<Shard>,
        now: Instant,
    ) -> Self {
        let has_past = past.is_some();
        let Snapshot { header, objects, mut backlogs } = past.unwrap_or_default();
        let tags: Vec<_> = spec.handlers.iter().map(|handler| handler_tag(&handler.name)).collect();
        let mut ledger = Ledger::new(Packer::new(header.dictionary), stored);
        for (key, row) in objects {
            if row.announced.iter().any(|tag| !tags.contains(tag)) {
                ledger.touch(&key);
            }
            let unheard = tags.iter().enumerate().filter(|(_, tag)| !row.announced.contains(tag));
            let unannounced = unheard.fold(0, |mask, (lane, _)| mask | 1 << lane);
            ledger.restore(key, row.object, Marks { salt: row.salt, unannounced, ..Marks::default() });
        }
        let lanes = spec.handlers.iter().enumerate().map(|(index, handler)| {
            let backlog = backlogs.remove(&handler.name).unwrap_or_default();
            let mut lane = Lane::new(&spec, index, handler.clone(), backlog, now);
            if stored {
                lane.expect_commit(1);
            }
            lane.forget_stale_states(now);
            lane.forget_moved(|key| shard.is_some_and(|shard| !shard.owns(key)), now);
            lane
        });
        let mut core = Self {
            lanes: lanes.collect(),
            ledger,
            complaints: Complaints::default(),
            changes_seen: [0; 3],
            relists: 0,
            deleting: Default::default(),
            shard,
            parts: None,
            has_past,
            listed: false,
            synced: false,
            questions: Default::default(),
            resync: None,
            storage: Storage { next: 1, is_behind: false, header: None, tags },
            replica: Default::default(),
            spec,
        };
        if header.resource != core.spec.selection.resource.to_string() {
            // The name now stands for another resource, whose list says nothing about these.
            core.keys().iter().for_each(|key| core.settle(key, true, Span { after: 0, at: u64::MAX }, now));
        }
        core
    }

    /// Has the next commit list every row.
    pub fn distrust_store(&mut self) {
        self.storage.is_behind = true;
    }

    pub fn is_dirty(&self) -> bool {
        self.storage.is_behind
            || self.ledger.is_dirty()
            || self.lanes.iter().any(Lane::is_dirty)
            || self.awaits_commit()
    }

    /// Whether events wait for the next commit.
    pub fn awaits_commit(&self) -> bool {
        self.lanes.iter().any(Lane::awaits_commit)
    }

    /// Starts a commit. [`committed`](Self::committed) must end it before the next one starts.
    pub fn take_changes(&mut self) -> Changes {
        let complete = std::mem::take(&mut self.storage.is_behind);
        let dirty = self.ledger.take_dirty();
        let objects = match complete {
            true => self.ledger.entries().map(|(key, entry)| (key.clone(), Some(self.row(entry)))).collect(),
            false => dirty
                .into_iter()
                .map(|key| (key.clone(), self.ledger.entry(&key).map(|entry| self.row(entry))))
                .collect(),
        };
        let dictionary_len = Some(self.ledger.packer.dictionary().len());
        let is_new = std::mem::replace(&mut self.storage.header, dictionary_len) != dictionary_len;
        self.storage.next += 1;
        let backlogs = self.lanes.iter_mut().map(|lane| {
            let changes = lane.take_changes(complete);
            lane.expect_commit(self.storage.next);
            changes
        });
        let backlogs = backlogs.collect();
        Changes { complete, header: (complete || is_new).then(|| self.header()), objects, backlogs }
    }

    /// Ends the commit. After a failure (`None`) events flow unstored, and the next commit lists every row.
    pub fn committed(&mut self, result: Option<Unspilled>, now: Instant) {
        let (number, failed) = (self.storage.next - 1, result.is_none());
        let mut rows = result.map(Vec::into_iter);
        for lane in &mut self.lanes {
            lane.committed(number, rows.as_mut().and_then(Iterator::next), now);
        }
        if failed {
            self.storage.is_behind = true;
            self.storage.next += 1;
        }
    }

    /// All that a successor needs.
    pub fn snapshot(&self) -> Snapshot {
        Snapshot {
            header: self.header(),
            objects: self.ledger.entries().map(|(key, entry)| (key.clone(), self.row(entry))).collect(),
            backlogs: self.lanes.iter().map(|lane| (lane.spec.name.clone(), lane.snapshot())).collect(),
        }
    }

    fn header(&self) -> Header {
        Header {
            resource: self.spec.selection.resource.to_string(),
            dictionary: self.ledger.packer.dictionary().to_vec(),
        }
    }

    fn row(&self, entry: &Entry) -> ObjectRow {
        let announced =
            self.storage.tags.iter().enumerate().filter(|(lane, _)| entry.marks.unannounced >> lane & 1 == 0);
        ObjectRow {
            object: entry.object.clone(),
            salt: entry.marks.salt,
            announced: announced.map(|(_, tag)| *tag).collect(),
        }
    }
}

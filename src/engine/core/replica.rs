//! Leading and standing by.

use std::time::Instant;

use serde_json::json;

use super::Core;
use crate::{
    dispatch::Lane,
    ownership::{Progress, Term},
};

impl Core {
    pub fn stand_by(&mut self) {
        self.standby = true;
    }

    pub fn is_standby(&self) -> bool {
        self.standby
    }

    /// How far the handlers have got, for the Lease. Empty on a standby.
    pub fn progress(&self) -> Progress {
        let mut progress = Progress::new();
        let asking = self.questions.0.iter().chain(&self.questions.1).map(|question| question.after).min();
        for lane in self.lanes.iter().filter(|lane| !self.standby && !lane.spec.profile.every_replica) {
            let prefix = self.mark_prefix(lane);
            for (part, state) in self.parts.iter().flatten().filter(|(_, state)| state.first_list.is_some()) {
                let mut mark = lane.mark(part.as_deref(), state.position.min(asking.unwrap_or(u64::MAX)));
                mark.caught_up &= state.healthy && asking.is_none();
                progress.insert(format!("{prefix}{}", part.as_deref().unwrap_or_default()), mark);
            }
        }
        progress
    }

    /// A mark counts only for a replica that would deliver the same events, so its name has a digest of the settings.
    fn mark_prefix(&self, lane: &Lane) -> String {
        let watcher = ["group", "plural", "filter", "changes"].map(|key| &self.spec.source[key]);
        let when = lane.spec.when.as_ref().map(|when| when.source());
        let settings = json!([watcher, lane.spec.events, when, self.shard.map(|shard| shard.count)]).to_string();
        format!("{}/{}/{:08x}/", self.spec.name, lane.spec.name, xxhash_rust::xxh3::xxh3_64(settings.as_bytes()) as u32)
    }

    /// On a standby, forgets what the leader has delivered. Returns whether what is left is all that it still owes.
    pub fn follow(&mut self, term: &Term, now: Instant) -> bool {
        self.notes = term.notes;
        let mut is_whole = self.listed;
        for index in 0..self.lanes.len() {
            if self.is_active(index) {
                continue;
            }
            let prefix = self.mark_prefix(&self.lanes[index]);
            for (part, state) in self.parts.iter().flatten() {
                let name = format!("{prefix}{}", part.as_deref().unwrap_or_default());
                let mark = term.progress.as_ref().and_then(|progress| progress.get(&name));
                // A delete from before our first list is unknown to us, so the leader must have dealt with all those.
                let covers = mark.zip(state.first_list).is_some_and(|(mark, (version, notes))| {
                    mark.version >= version || (mark.caught_up && term.notes > notes)
                });
                if covers {
                    self.warm.insert(name.clone());
                }
                let mark = mark.filter(|_| self.warm.contains(&name));
                is_whole &= mark.is_some_and(|mark| self.lanes[index].follow(part.as_deref(), mark, now));
            }
        }
        is_whole
    }

    /// Starts leading. Returns whether deletes that the last leader had not delivered may be unknown here.
    pub fn take_over(&mut self, term: &Term, now: Instant) -> bool {
        let waiting: Vec<_> = (0..self.lanes.len()).filter(|lane| !self.is_active(*lane)).collect();
        let is_whole = self.follow(term, now);
        self.standby = false;
        for &lane in &waiting {
            if term.progress.is_some() {
                self.lanes[lane].take_over(now);
            }
            if self.lanes[lane].spec.profile.reconcile {
                self.keys().iter().for_each(|key| self.wake(lane, key, now));
            }
            self.lanes[lane].mark_sync();
        }
        !is_whole && !waiting.is_empty() && term.progress.is_some() && !self.has_past
    }
}

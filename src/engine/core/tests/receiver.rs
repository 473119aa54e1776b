//! A handler's view of the world, and the promises that it can check.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};

use super::{Server, is_inside};
use crate::{Cause, Event, EventId, EventType, HandlerResult, Key, Object};

#[derive(Default)]
pub(super) struct Receiver {
    /// It is shown everything again at start, and may skip states.
    reconciles: bool,
    world: BTreeMap<Key, Object>,
    versions: HashMap<Key, u64>,
    sent: HashMap<EventId, Event>,
    accepted: HashSet<EventId>,
    added: BTreeSet<String>,
    in_flight: HashSet<Key>,
    /// Names for which it has rejected an event, and so may have missed that one.
    rejected: HashSet<Key>,
    /// After a crash, what was accepted last may come again merged with what followed.
    has_repeats: bool,
}

impl Receiver {
    pub fn new(reconciles: bool) -> Self {
        Self { reconciles, ..Self::default() }
    }

    pub fn expect_repeats(&mut self) {
        self.has_repeats = true;
    }

    pub fn was_sent(&self, uid: &str) -> bool {
        self.sent.values().any(|event| event.object.uid() == uid)
    }

    pub fn begin(&mut self, event: &Event, server: &Server) {
        assert!(self.in_flight.insert(event.key().clone()), "calls overlap: {event:?}");
        assert!(!(event.is_real_delete() && server.has(&event.object.uid())), "a false delete: {event:?}");
        assert!(event.kind == EventType::Deleted || is_inside(&event.object), "outside the filter: {event:?}");
        let first = self.sent.entry(event.id).or_insert_with(|| event.clone());
        // A reconciling handler does not wait for commits, so after a crash a delete may carry an earlier state.
        let is_same = first.object == event.object || (self.reconciles && self.has_repeats && event.is_real_delete());
        assert!(first.kind == event.kind && is_same, "one id for {first:?} and {event:?}");
        assert!(self.has_repeats || first.old == event.old, "a retry has another `old`: {event:?}");
    }

    pub fn end(&mut self, event: &Event, result: &HandlerResult) {
        self.in_flight.remove(event.key());
        match result {
            Ok(_) if self.accepted.insert(event.id) || self.reconciles => self.apply(event),
            Ok(_) => assert!(self.has_repeats, "a duplicate with no crash: {event:?}"),
            Err(failure) => self.rejected.extend(failure.is_rejection().then(|| event.key().clone())),
        }
    }

    fn apply(&mut self, event: &Event) {
        let (key, held) = (event.key(), self.world.remove(event.key()));
        let is_same = held.as_ref().is_some_and(|held| held.uid() == event.object.uid());
        let follows = match event.kind {
            EventType::Added => held.is_none() || (is_same && self.has_repeats),
            EventType::Updated => is_same && (held == event.old || self.has_repeats || event.cause == Cause::Resync),
            EventType::Deleted => is_same,
        };
        assert!(follows || self.reconciles || self.rejected.contains(key), "{event:?} does not follow {held:?}");
        let last = self.versions.insert(key.clone(), event.object.stamp().version);
        let is_in_order = last <= Some(event.object.stamp().version);
        assert!(is_in_order || (self.reconciles && self.has_repeats), "out of order: {event:?} after {last:?}");
        if event.kind != EventType::Deleted {
            self.added.insert(event.object.uid().into_owned());
            self.world.insert(key.clone(), event.object.clone());
        }
    }

    /// At rest it has what the server has, and has heard of all that was `shown`, however briefly that existed.
    pub fn check_complete(&self, server: &Server, shown: &BTreeSet<String>) {
        let expected: Vec<_> = server.objects.values().filter(|object| is_inside(object)).collect();
        assert_eq!(self.world.values().collect::<Vec<_>>(), expected);
        if !self.reconciles && self.rejected.is_empty() {
            assert_eq!(shown.difference(&self.added).next(), None, "an object was merged away");
        }
    }
}

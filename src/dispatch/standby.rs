//! A backlog on two replicas: the leader notes how far it has got, and a standby keeps only what is newer.

use std::time::Instant;

use super::Lane;
use crate::{event::EventType, object::Key, ownership::Mark};

/// More failing names than this hold the mark back instead of being listed on the Lease.
const MAX_EXCEPTIONS: usize = 20;

impl Lane {
    /// How far the handler has got in `namespace` (`None` for all), whose watch has reached `position`.
    pub fn mark(&self, namespace: Option<&str>, position: u64) -> Mark {
        let mut mark = Mark { version: position, caught_up: true, except: Vec::new() };
        let hold = |mark: &mut Mark, after: u64| (mark.version, mark.caught_up) = (mark.version.min(after), false);
        for (key, owed) in self.backlog.owed.iter().filter(|(key, _)| is_within(key, namespace)) {
            let Some(first) = owed.queue.steps.iter().find(|step| !step.is_visit()) else { continue };
            if owed.queue.failures() > 0 && mark.except.len() < MAX_EXCEPTIONS {
                mark.except.push(key.clone());
            } else {
                hold(&mut mark, first.span.after);
            }
        }
        if self.backlog.overflow.rows > 0 {
            hold(&mut mark, self.backlog.overflow.after);
        }
        mark.except.sort();
        mark
    }

    /// Forgets what the leader has delivered. Returns whether it is left with everything that the leader still owes.
    pub fn follow(&mut self, namespace: Option<&str>, mark: &Mark, now: Instant) -> bool {
        let is_covered =
            |key: &Key, at: u64| at <= mark.version && is_within(key, namespace) && !mark.except.contains(key);
        let covered = self.backlog.owed.iter().filter(|(key, owed)| is_covered(key, owed.queue.steps[0].span.at));
        for key in covered.map(|(key, _)| key.clone()).collect::<Vec<_>>() {
            self.backlog.edit(&key, now, |queue, books, _| {
                while let Some(step) = queue.steps.pop_front_if(|step| step.span.at <= mark.version) {
                    books.erase(&step);
                }
            });
        }
        mark.except.iter().all(|key| self.backlog.queue(key).is_some())
    }

    /// Prepares a standby's backlog for delivery. The old leader may have sent any part of it, so each incarnation
    /// skips to its newest state: an older one could arrive after it, under an id that the receiver has not seen.
    pub fn take_over(&mut self, now: Instant) {
        for key in self.backlog.owed.keys().cloned().collect::<Vec<_>>() {
            self.backlog.edit(&key, now, |queue, books, _| {
                let mut position = 0;
                while let Some(step) = queue.steps.get(position) {
                    let (kind, is_open) = (step.row.kind, position >= queue.open_start());
                    if is_open || kind == EventType::Updated {
                        queue.absorb(position, books);
                    }
                    let is_overtaken = kind == EventType::Updated
                        && !queue.steps[position].row.closes
                        && queue.steps.get(position + 1).is_some_and(|next| next.row.kind == EventType::Deleted);
                    if is_overtaken { _ = queue.remove(position, books) } else { position += 1 }
                }
            });
        }
    }
}

fn is_within(key: &Key, namespace: Option<&str>) -> bool {
    namespace.is_none() || key.namespace() == namespace
}

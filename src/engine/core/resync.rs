//! Spreads one visit to every object evenly over each period.

use std::time::{Duration, Instant};

use crate::{ledger::Ledger, object::Key};

pub(super) struct Resync {
    period: Duration,
    started: Instant,
    /// This round's length: the period, and up to a tenth more, so that replicas and watchers drift apart.
    length: Duration,
    cursor: Option<Key>,
    visited: usize,
    wake: Instant,
}

impl Resync {
    pub fn new(period: Duration, now: Instant) -> Self {
        let length = period.mul_f64(1.0 + fastrand::f64() / 10.0);
        Self { period, started: now, length, cursor: None, visited: 0, wake: now }
    }

    pub fn next_wake(&self) -> Instant {
        self.wake
    }

    pub fn next_due(&mut self, ledger: &Ledger, now: Instant) -> Option<Key> {
        if now < self.wake {
            return None;
        }
        let end = self.started + self.length;
        let share = ((self.visited + 1) as f64 / ledger.len().max(1) as f64).min(1.0);
        let due = self.started + self.length.mul_f64(share);
        match ledger.key_after(self.cursor.as_ref()) {
            Some(key) if due <= now => {
                self.visited += 1;
                self.cursor = Some(key.clone());
                return self.cursor.clone();
            }
            // Objects go in small groups, to keep wake-ups rare.
            Some(_) => self.wake = due.max(now + (self.period / 20).min(Duration::from_secs(1))).min(end),
            None if now < end => self.wake = end,
            None => *self = Self::new(self.period, now),
        }
        None
    }
}

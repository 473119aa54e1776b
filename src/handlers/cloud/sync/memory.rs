//! What this process knows of its objects. Nothing here is needed after a restart.

use std::collections::{HashMap, HashSet};

use parking_lot::Mutex;
use tokio::time::Instant;

use super::record::Record;
use crate::Key;

#[derive(Default)]
pub(super) struct Memory(Mutex<State>);

#[derive(Default)]
struct State {
    objects: HashMap<Key, Known>,
    /// Which object each resource belongs to. Two objects that ask for one name at once are told apart here, before
    /// either has a mark.
    claims: HashMap<String, Key>,
}

#[derive(Default)]
pub(super) struct Known {
    /// Stands in for an annotation that was removed, as by `kubectl replace`.
    pub record: Option<Record>,
    pub claim: Option<String>,
    /// When the last create ended, or when this process learnt of it.
    pub create_ended: Option<Instant>,
    /// We have deleted the resource, so its absence is no delay in showing it.
    pub deleted: bool,
    /// How many times in a row the object has had to wait.
    pub waits: u32,
    /// The last lasting problem that an Event was recorded for.
    pub problem: Option<String>,
}

impl Memory {
    pub fn with<T>(&self, key: &Key, work: impl FnOnce(&mut Known) -> T) -> T {
        work(self.0.lock().objects.entry(key.clone()).or_default())
    }

    pub fn knows(&self, key: &Key) -> bool {
        self.0.lock().objects.contains_key(key)
    }

    /// Gives the name to `key`, unless another object has it and `key` has no mark to show.
    pub fn claim(&self, key: &Key, name: &str, by_mark: bool) -> Result<(), Key> {
        let mut state = self.0.lock();
        if let Some(other) = state.claims.get(name).filter(|other| *other != key && !by_mark) {
            return Err(other.clone());
        }
        state.release(key);
        state.claims.insert(name.to_owned(), key.clone());
        state.objects.entry(key.clone()).or_default().claim = Some(name.to_owned());
        Ok(())
    }

    pub fn release(&self, key: &Key) {
        self.0.lock().release(key);
    }

    pub fn forget(&self, key: &Key) -> Option<Known> {
        let mut state = self.0.lock();
        let claim = state.release(key);
        state.objects.remove(key).map(|known| Known { claim, ..known })
    }

    pub fn is_claimed(&self, name: &str) -> bool {
        self.0.lock().claims.contains_key(name)
    }

    pub fn claimed(&self) -> HashSet<String> {
        self.0.lock().claims.keys().cloned().collect()
    }

    /// How many resources the handler has.
    pub fn total(&self) -> usize {
        self.0.lock().claims.len()
    }
}

impl State {
    fn release(&mut self, key: &Key) -> Option<String> {
        let name = self.objects.get_mut(key)?.claim.take()?;
        if self.claims.get(&name) == Some(key) {
            self.claims.remove(&name);
        }
        Some(name)
    }
}

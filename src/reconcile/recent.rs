//! A map that forgets, so that memory does not grow with the objects that have ever been seen.

use std::{collections::HashMap, hash::Hash, time::Duration};

use tokio::time::Instant;

/// An entry lasts for at least `lifetime` after its last use, unless `capacity` others are used in that time.
pub(super) struct Recent<K, V> {
    young: HashMap<K, V>,
    old: HashMap<K, V>,
    turned: Instant,
    lifetime: Duration,
    capacity: usize,
}

impl<K: Eq + Hash, V: Default> Recent<K, V> {
    pub fn new(lifetime: Duration, capacity: usize) -> Self {
        Self { young: HashMap::new(), old: HashMap::new(), turned: Instant::now(), lifetime, capacity }
    }

    pub fn get(&self, key: &K) -> Option<&V> {
        self.young.get(key).or_else(|| self.old.get(key))
    }

    pub fn entry(&mut self, key: K) -> &mut V {
        if self.young.len() >= self.capacity || self.turned.elapsed() >= self.lifetime {
            (self.old, self.turned) = (std::mem::take(&mut self.young), Instant::now());
        }
        let known = self.old.remove(&key);
        self.young.entry(key).or_insert_with(|| known.unwrap_or_default())
    }
}

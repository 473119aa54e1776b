//! Shared watches on the local cluster, and which checked objects depend on what they show.

use std::{
    collections::{HashMap, HashSet},
    sync::{Arc, OnceLock},
};

use parking_lot::Mutex;

use super::reader::Reader;
use crate::{
    Context, Key,
    cluster::ResourceRef,
    source::{Mirror, Namespaces, Selection},
};

#[derive(Default)]
pub(super) struct Local {
    reader: OnceLock<Reader>,
    mirrors: Mutex<Vec<(Selection, Mirror)>>,
    interests: Arc<Mutex<Interests>>,
}

/// An object in the mirror at this position.
type Seen = (usize, Key);

#[derive(Default)]
struct Interests {
    readers: HashMap<Seen, HashSet<Key>>,
    reads: HashMap<Key, Vec<Seen>>,
}

impl Local {
    pub fn reader(&self, context: &Context) -> anyhow::Result<&Reader> {
        let cluster = context.cluster()?;
        Ok(self.reader.get_or_init(|| Reader::new(cluster.clone(), false)))
    }

    /// The mirror that has `read`. From now on, a change to that object wakes `checked`.
    pub fn watch(
        &self,
        context: &Context,
        resource: &ResourceRef,
        namespaces: Namespaces,
        read: &Key,
        checked: &Key,
    ) -> anyhow::Result<Mirror> {
        let (selection, mut mirrors) =
            (Selection { namespaces, ..Selection::new(resource.clone()) }, self.mirrors.lock());
        let at = mirrors.iter().position(|(known, _)| *known == selection).unwrap_or(mirrors.len());
        if at == mirrors.len() {
            let (interests, waker) = (self.interests.clone(), context.clone());
            let mirror = context.sources()?.mirror(selection.clone(), move |old, new| {
                let Some(changed) = new.or(old) else { return };
                let interests = interests.lock();
                interests
                    .readers
                    .get(&(at, changed.key().clone()))
                    .into_iter()
                    .flatten()
                    .for_each(|key| waker.wake(key));
            });
            mirrors.push((selection, mirror));
        }
        let mut interests = self.interests.lock();
        interests.readers.entry((at, read.clone())).or_default().insert(checked.clone());
        interests.reads.entry(checked.clone()).or_default().push((at, read.clone()));
        Ok(mirrors[at].1.clone())
    }

    /// Call before each run of an object's checks, and when it goes.
    pub fn forget(&self, checked: &Key) {
        let mut interests = self.interests.lock();
        for seen in interests.reads.remove(checked).unwrap_or_default() {
            if interests.readers.get_mut(&seen).is_some_and(|keys| keys.remove(checked) && keys.is_empty()) {
                interests.readers.remove(&seen);
            }
        }
    }
}

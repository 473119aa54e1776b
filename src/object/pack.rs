//! Objects at rest, compressed against one of their own kind.

use std::sync::Arc;

use lz4_flex::block;
use serde::{Deserialize, Serialize};

use super::{Key, Object, Stamp};

/// The dictionary is hashed anew for each object, so a longer one costs time on every event.
const MAX_DICTIONARY: usize = 8 * 1024;

/// A compressed object. Cloning is cheap.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Packed(Arc<Parts>);

#[derive(Debug, Serialize, Deserialize)]
struct Parts {
    stamp: Stamp,
    len: u32,
    text: Box<[u8]>,
    /// A Secret with its values, which is never stored.
    #[serde(skip)]
    revealed: Option<Box<Revealed>>,
}

struct Revealed(String);

impl std::fmt::Debug for Revealed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("***")
    }
}

impl Packed {
    pub fn stamp(&self) -> Stamp {
        self.0.stamp
    }

    /// The length of the JSON text.
    pub fn json_len(&self) -> usize {
        self.0.len as usize
    }

    pub fn is(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

/// Packs and unpacks the objects of one watcher. The first object becomes the dictionary.
#[derive(Default)]
pub(crate) struct Packer {
    dictionary: Vec<u8>,
    scratch: Vec<u8>,
}

impl Packer {
    pub fn new(dictionary: Vec<u8>) -> Self {
        Self { dictionary, scratch: Vec::new() }
    }

    pub fn dictionary(&self) -> &[u8] {
        &self.dictionary
    }

    pub fn pack(&mut self, object: &Object) -> Packed {
        let text = object.json().as_bytes();
        if self.dictionary.is_empty() {
            self.dictionary = text[..text.len().min(MAX_DICTIONARY)].to_vec();
        }
        self.scratch.resize(block::get_maximum_output_size(text.len()).max(self.scratch.len()), 0);
        let packed_len = block::compress_into_with_dict(text, &mut self.scratch, &self.dictionary)
            .expect("the buffer has the maximum output size");
        Packed(Arc::new(Parts {
            stamp: object.stamp(),
            len: text.len() as u32,
            text: self.scratch[..packed_len].into(),
            revealed: object.hidden().map(|revealed| Box::new(Revealed(revealed.json().to_owned()))),
        }))
    }

    /// `packed` must come from this packer, or from one with the same dictionary.
    pub fn unpack(&self, key: &Key, packed: &Packed) -> Object {
        let text = block::decompress_with_dict(&packed.0.text, packed.json_len(), &self.dictionary)
            .ok()
            .and_then(|text| String::from_utf8(text).ok())
            .expect("the text was packed with this dictionary");
        Object::new(text, key.clone(), packed.stamp(), packed.0.revealed.as_ref().map(|revealed| revealed.0.clone()))
    }
}

//! Kubernetes objects, held as JSON text until someone looks inside.

mod diff;
mod edits;
mod ingest;
mod key;
mod pack;
mod path;
pub(crate) mod scan;
mod secret;

use std::{borrow::Cow, fmt, sync::Arc};

use kube::api::DynamicObject;
use serde::{Serialize, de::DeserializeOwned, de::Error as _};
use serde_json::{Value, value::RawValue};

pub use self::{
    diff::{FieldChange, diff},
    key::Key,
    path::Path,
};
pub(crate) use self::{
    ingest::Ingest,
    pack::{Packed, Packer},
    path::{Segment, project},
    secret::{Masker, URL_TEXT},
};

/// Objects of any depth are delivered, but building a tree takes stack, so parsing stops here.
pub const MAX_PARSE_DEPTH: usize = 512;

/// One state of one Kubernetes object. Cloning is cheap.
///
/// A Secret's values are masked unless its handler asks for them.
#[derive(Clone)]
pub struct Object(Arc<Inner>);

struct Inner {
    text: String,
    key: Key,
    stamp: Stamp,
    secrecy: Secrecy,
}

/// Which incarnation and which version, as numbers that are cheap to keep and compare.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Stamp {
    /// A hash of the UID.
    pub uid: u64,
    /// The resourceVersion, or a hash where the server gives no number.
    pub version: u64,
}

impl Stamp {
    pub fn hash_uid(uid: &str) -> u64 {
        xxhash_rust::xxh3::xxh3_64(uid.as_bytes())
    }
}

enum Secrecy {
    Plain,
    /// The text is masked; this is the same object with its values.
    Hiding(Object),
    Revealed,
}

impl Object {
    /// Makes an object from JSON that has at least `metadata.name`, masking it if it is a Secret.
    pub fn from_value(value: &Value) -> anyhow::Result<Self> {
        Ingest::value(value, &Masker::random())
    }

    fn new(text: String, key: Key, stamp: Stamp, revealed: Option<String>) -> Self {
        let secrecy = revealed.map_or(Secrecy::Plain, |text| {
            Secrecy::Hiding(Self(Arc::new(Inner { text, key: key.clone(), stamp, secrecy: Secrecy::Revealed })))
        });
        Self(Arc::new(Inner { text, key, stamp, secrecy }))
    }

    /// The JSON text, on one line.
    pub fn json(&self) -> &str {
        &self.0.text
    }

    /// Parses the object as your own struct, a `k8s-openapi` type or a `serde_json::Value`.
    pub fn parse<T: DeserializeOwned>(&self) -> serde_json::Result<T> {
        parse(self.json())
    }

    pub fn dynamic(&self) -> serde_json::Result<DynamicObject> {
        self.parse()
    }

    /// The JSON text of one field, as in `object.get(&["spec", "size"])`.
    pub fn get(&self, path: &[&str]) -> Option<&str> {
        let Some((last, parents)) = path.split_last() else { return Some(self.json()) };
        scan::member(parents.iter().try_fold(self.json(), |text, name| scan::seek(text, name))?, last)
    }

    /// The content of one field that holds a string.
    pub fn get_str(&self, path: &[&str]) -> Option<Cow<'_, str>> {
        self.get(path).and_then(scan::string)
    }

    pub fn key(&self) -> &Key {
        &self.0.key
    }

    pub fn name(&self) -> &str {
        self.0.key.name()
    }

    pub fn namespace(&self) -> Option<&str> {
        self.0.key.namespace()
    }

    pub fn api_version(&self) -> Cow<'_, str> {
        self.get_str(&["apiVersion"]).unwrap_or_default()
    }

    pub fn kind(&self) -> Cow<'_, str> {
        self.get_str(&["kind"]).unwrap_or_default()
    }

    pub fn uid(&self) -> Cow<'_, str> {
        self.get_str(&["metadata", "uid"]).unwrap_or_default()
    }

    pub fn resource_version(&self) -> Cow<'_, str> {
        self.get_str(&["metadata", "resourceVersion"]).unwrap_or_default()
    }

    pub fn annotation(&self, key: &str) -> Option<Cow<'_, str>> {
        self.get_str(&["metadata", "annotations", key])
    }

    pub fn label(&self, key: &str) -> Option<Cow<'_, str>> {
        self.get_str(&["metadata", "labels", key])
    }

    /// Whether deletion has begun and waits for finalizers.
    pub fn is_deleting(&self) -> bool {
        // The search is much quicker than the walk, and nearly always settles it.
        self.json().contains("\"deletionTimestamp\"") && self.get_str(&["metadata", "deletionTimestamp"]).is_some()
    }

    pub fn finalizers(&self) -> impl Iterator<Item = Cow<'_, str>> {
        scan::items(self.get(&["metadata", "finalizers"]).unwrap_or_default()).filter_map(scan::string)
    }

    pub fn has_finalizer(&self, finalizer: &str) -> bool {
        self.finalizers().any(|name| name == finalizer)
    }

    /// Whether this is a Secret with its real values.
    pub fn is_revealed_secret(&self) -> bool {
        matches!(self.0.secrecy, Secrecy::Revealed)
    }

    /// `text` without this object's Secret values. Pass anything that may quote the object through here before
    /// it goes into a log, a status or a Kubernetes Event.
    pub fn redact<'a>(&self, text: &'a str) -> Cow<'a, str> {
        let revealed = self.revealed();
        if revealed.is_revealed_secret() { secret::redact(revealed.json(), text).into() } else { text.into() }
    }

    /// The object with its Secret values, where it has them.
    pub(crate) fn revealed(&self) -> &Self {
        self.hidden().unwrap_or(self)
    }

    fn hidden(&self) -> Option<&Self> {
        if let Secrecy::Hiding(revealed) = &self.0.secrecy { Some(revealed) } else { None }
    }

    pub(crate) fn stamp(&self) -> Stamp {
        self.0.stamp
    }

    /// The object cut down to `paths`.
    pub(crate) fn keep(&self, paths: &[Path]) -> Self {
        let cut = |object: &Self| project(object.json(), paths);
        Self::new(cut(self), self.key().clone(), self.stamp(), self.hidden().map(cut))
    }

    /// Whether the two differ at any of `paths`.
    pub(crate) fn differs_at(&self, other: &Self, paths: &[Path]) -> bool {
        paths.iter().any(|path| {
            let (ours, theirs) = (path.select(self.json()), path.select(other.json()));
            ours.len() != theirs.len() || ours.iter().zip(theirs).any(|(ours, theirs)| !same_json(ours, theirs))
        })
    }
}

impl PartialEq for Object {
    fn eq(&self, other: &Self) -> bool {
        same_json(self.json(), other.json())
    }
}

/// The server writes keys in a fixed order, but its encoders need not agree on what to escape.
fn same_json(a: &str, b: &str) -> bool {
    let same_tree = || matches!((parse::<Value>(a), parse::<Value>(b)), (Ok(a), Ok(b)) if a == b);
    a == b || (a.contains("\\u") != b.contains("\\u") && same_tree())
}

pub(crate) fn parse<T: DeserializeOwned>(text: &str) -> serde_json::Result<T> {
    // serde_json's own limit of 128 levels is below what the API server accepts.
    serde_json::from_str(text).or_else(|error| match scan::depth(text) {
        ..128 => Err(error),
        depth if depth > MAX_PARSE_DEPTH => {
            Err(serde_json::Error::custom(format!("nested {depth} levels deep; the limit is {MAX_PARSE_DEPTH}")))
        }
        _ => {
            let mut deserializer = serde_json::Deserializer::from_str(text);
            deserializer.disable_recursion_limit();
            T::deserialize(&mut deserializer)
        }
    })
}

/// For `serde_json` only.
impl Serialize for Object {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serde_json::from_str::<&RawValue>(self.json()).map_err(serde::ser::Error::custom)?.serialize(serializer)
    }
}

/// Shows the identity alone, so that a stray `{:?}` cannot log a Secret.
impl fmt::Debug for Object {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} {}@{}", self.kind(), self.key(), self.resource_version())
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn nested(depth: usize) -> Object {
        let text = format!(r#"{{"metadata":{{"name":"a"}},"spec":{}1{}}}"#, "[".repeat(depth), "]".repeat(depth));
        Ingest::new("x/v1", "X", Masker::random()).object(&text, false).unwrap().0
    }

    #[test]
    fn w13_deep_objects_parse_up_to_the_stated_limit() {
        assert_eq!(nested(500).dynamic().unwrap().metadata.name.as_deref(), Some("a"));
        let error = nested(9_000).dynamic().unwrap_err().to_string();
        assert!(error.contains("the limit is 512"), "{error}");
    }

    #[test]
    fn a_missing_parent_is_no_change_to_a_missing_child() {
        let object = |labels| Object::from_value(&json!({"metadata": {"name": "a", "labels": labels}})).unwrap();
        let paths = ["metadata.labels.app".parse().unwrap()];
        assert!(!object(json!(null)).differs_at(&object(json!({"other": "x"})), &paths));
        assert!(object(json!(null)).differs_at(&object(json!({"app": "x"})), &paths));
    }
}

use std::{borrow::Borrow, fmt, sync::Arc};

use serde::{Deserialize, Serialize};

/// An object's namespace and name. Events of one key are delivered in order.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Key(Arc<str>);

impl Key {
    /// The namespace is `None` or empty for a cluster-scoped object.
    pub fn new(namespace: Option<&str>, name: &str) -> Self {
        match namespace {
            None | Some("") => Self(name.into()),
            Some(namespace) => Self([namespace, "/", name].concat().into()),
        }
    }

    pub fn namespace(&self) -> Option<&str> {
        self.0.split_once('/').map(|(namespace, _)| namespace)
    }

    pub fn name(&self) -> &str {
        self.0.split_once('/').map_or(&self.0, |(_, name)| name)
    }

    /// `namespace/name`, or `name` alone.
    pub fn as_str(&self) -> &str {
        &self.0
    }

    /// The range of sorted keys that lie in `namespace`; all keys for `None`.
    pub(crate) fn range(namespace: Option<&str>) -> (std::ops::Bound<Self>, std::ops::Bound<Self>) {
        use std::ops::Bound::{Excluded, Included, Unbounded};
        // '0' is the character after '/'.
        namespace.map_or((Unbounded, Unbounded), |namespace| {
            (Included(format!("{namespace}/").as_str().into()), Excluded(format!("{namespace}0").as_str().into()))
        })
    }
}

impl From<&str> for Key {
    fn from(text: &str) -> Self {
        Self(text.into())
    }
}

impl Borrow<str> for Key {
    fn borrow(&self) -> &str {
        &self.0
    }
}

/// Escapes control characters: some kinds allow them in names, and keys are written to terminals.
impl fmt::Display for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.escape_debug().fmt(f)
    }
}

impl fmt::Debug for Key {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.fmt(f)
    }
}

//! Paths that stay within the handler's directory.

use std::{fmt, sync::Arc};

use serde::{Deserialize, Serialize};

/// What the names of the manifest and of the temporary file start with.
const RESERVED: &str = ".crwatcher";
const MAX_NAME_LEN: usize = 255;
const MAX_DEPTH: usize = 32;

/// One or more plain names, joined by `/`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub(super) struct RelativePath(Arc<str>);

impl RelativePath {
    pub fn name(&self) -> &str {
        self.0.rsplit('/').next().unwrap_or_default()
    }

    /// The directories above it, outermost first.
    pub fn ancestors(&self) -> impl DoubleEndedIterator<Item = Self> {
        self.0.match_indices('/').map(|(end, _)| Self(self.0[..end].into()))
    }

    pub fn as_str(&self) -> &str {
        &self.0
    }
}

/// Empty names are dropped, as is the namespace of a cluster-scoped object. The errors quote nothing.
impl TryFrom<String> for RelativePath {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let names: Vec<_> = text.split('/').filter(|name| !name.is_empty()).collect();
        for name in &names {
            if matches!(*name, "." | "..") {
                return Err("a name in a path cannot be `.` or `..`".into());
            } else if name.starts_with(RESERVED) {
                return Err(format!("names that start with `{RESERVED}` are crwatcher's own"));
            } else if name.contains(char::is_control) {
                return Err("a name in a path cannot hold a control character".into());
            } else if name.len() > MAX_NAME_LEN {
                return Err(format!("a name in a path may be {MAX_NAME_LEN} bytes long; one has {}", name.len()));
            }
        }
        match names.len() {
            0 => Err("the path is empty".into()),
            1..=MAX_DEPTH => Ok(Self(names.join("/").into())),
            depth => Err(format!("a path may be {MAX_DEPTH} names deep; this one has {depth}")),
        }
    }
}

impl fmt::Display for RelativePath {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Keeps an object's text from adding a directory.
pub(super) fn one_name(text: String) -> Result<String, String> {
    if text.contains('/') { Err("a value in a path cannot hold `/`".into()) } else { Ok(text) }
}

#[cfg(test)]
mod tests {
    use std::path::{Component, Path};

    use proptest::prelude::*;

    use super::*;
    use crate::object::scan::tests::seeded;

    proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn an_accepted_path_only_descends(text in r"[./a\\\x00]{0,10}") {
            if let Ok(path) = RelativePath::try_from(text) {
                let components: Vec<_> = Path::new(path.as_str()).components().collect();
                prop_assert!(components.iter().all(|component| matches!(component, Component::Normal(_))));
                prop_assert_eq!(components.len(), path.ancestors().count() + 1);
                prop_assert!(!path.as_str().contains('\0'));
            }
        }
    }
}

//! Field-by-field differences, for people to read.

use std::collections::BTreeMap;

use serde::Serialize;

use super::{Path, Segment, scan};

/// Below this depth a subtree counts as one value.
const MAX_DEPTH: usize = 32;

/// One changed field. The values are JSON text; `None` means that the field is absent.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct FieldChange {
    pub path: String,
    pub old: Option<String>,
    pub new: Option<String>,
}

/// The fields in which two JSON texts differ.
pub fn diff(old: &str, new: &str) -> Vec<FieldChange> {
    let mut changes = Vec::new();
    compare(&mut Path(Vec::new()), Some(old), Some(new), &mut changes);
    changes
}

fn compare(path: &mut Path, old: Option<&str>, new: Option<&str>, changes: &mut Vec<FieldChange>) {
    let both = |opening| [old, new].iter().all(|side| side.is_some_and(|text| text.starts_with(opening)));
    let children: Vec<(Segment, [Option<&str>; 2])> = match (old, new) {
        _ if old == new => return,
        (Some(old), Some(new)) if both('{') && path.0.len() < MAX_DEPTH => {
            let mut fields = BTreeMap::<_, [_; 2]>::new();
            for (side, text) in [old, new].into_iter().enumerate() {
                for member in scan::members(text) {
                    fields.entry(scan::string(member.key).unwrap_or_default()).or_default()[side] = Some(member.value);
                }
            }
            fields.into_iter().map(|(name, sides)| (Segment::Field(name.into_owned()), sides)).collect()
        }
        (Some(old), Some(new)) if both('[') && path.0.len() < MAX_DEPTH => {
            let (mut old, mut new) = (scan::items(old), scan::items(new));
            (0..)
                .map(|index| (Segment::Index(index), [old.next(), new.next()]))
                .take_while(|(_, sides)| *sides != [None, None])
                .collect()
        }
        _ => {
            let (old, new) = (old.map(str::to_owned), new.map(str::to_owned));
            return changes.push(FieldChange { path: path.to_string(), old, new });
        }
    };
    for (segment, [old, new]) in children {
        path.0.push(segment);
        compare(path, old, new, changes);
        path.0.pop();
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn names_each_changed_leaf() {
        let changes = super::diff(r#"{"a":{"b":1,"c.d":2},"e":[1]}"#, r#"{"a":{"b":3},"e":[1,2]}"#);
        let seen: Vec<_> = changes.iter().map(|c| (c.path.as_str(), c.old.as_deref(), c.new.as_deref())).collect();
        assert_eq!(seen, [("a.b", Some("1"), Some("3")), (r#"a["c.d"]"#, Some("2"), None), ("e[1]", None, Some("2"))]);
    }
}

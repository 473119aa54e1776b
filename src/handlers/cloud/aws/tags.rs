//! A resource's tags: the user's, the owner mark, and those of AWS itself.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize, de::Error as _};
use serde_json::{Value, json};

use crate::handlers::cloud::{Observed, Owner};

/// Of the 50 that a resource can have, the mark takes up to 5.
const MAX_TAGS: usize = 45;
const ALL: &str = "allTags";

pub(super) type Tags = BTreeMap<String, String>;

/// The tags that `desired.tags` stands for.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub(super) struct UserTags(pub Tags);

impl<'de> Deserialize<'de> for UserTags {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let given = BTreeMap::<String, Value>::deserialize(deserializer)?;
        if given.len() > MAX_TAGS {
            return Err(D::Error::custom(format!("at most {MAX_TAGS} tags fit beside the owner mark")));
        }
        let tag = |(key, value): (String, Value)| match value {
            _ if is_reserved(&key) => Err(D::Error::custom(format!("the tag `{key}` is reserved"))),
            Value::String(text) => Ok((key, text)),
            Value::Bool(_) | Value::Number(_) => Ok((key, value.to_string())),
            _ => Err(D::Error::custom(format!("the tag `{key}` must be text"))),
        };
        given.into_iter().filter(|(_, value)| !value.is_null()).map(tag).collect::<Result<_, _>>().map(Self)
    }
}

/// The fields of an observed state that hold these tags.
pub(super) fn state(all: &Tags) -> [(String, Value); 2] {
    [("tags".into(), json!(only(all, |key| !is_reserved(key)))), (ALL.into(), json!(all))]
}

/// The tags that [`state`] was given.
pub(super) fn observed(observed: &Observed) -> Tags {
    observed.state.get(ALL).and_then(|all| Tags::deserialize(all).ok()).unwrap_or_default()
}

/// All the tags that a resource with `actual` should have. With no `wanted`, the user's stay as they are.
pub(super) fn complete(actual: &Tags, wanted: Option<&UserTags>, owner: &Owner) -> Tags {
    let mut all = only(actual, |key| is_system(key) || (wanted.is_none() && !Owner::is_tag(key)));
    all.extend(wanted.into_iter().flat_map(|tags| tags.0.clone()).chain(owner.tags()));
    all
}

fn only(tags: &Tags, keep: impl Fn(&str) -> bool) -> Tags {
    tags.iter().filter(|(key, _)| keep(key)).map(|(key, value)| (key.clone(), value.clone())).collect()
}

fn is_system(key: &str) -> bool {
    key.starts_with("aws:")
}

fn is_reserved(key: &str) -> bool {
    is_system(key) || Owner::is_tag(key)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn system_tags_stay_and_an_old_mark_goes() {
        let actual = json!({"aws:stack": "s", "team": "a", "crwatcher.io/keep": "true", "crwatcher.io/uid": "old"});
        let (actual, owner) = (Tags::deserialize(actual).unwrap(), Owner { uid: "u".into(), ..Owner::default() });
        let keys = |wanted| complete(&actual, wanted, &owner).into_keys().collect::<Vec<_>>().join(" ");
        assert_eq!(keys(None), "aws:stack crwatcher.io/cluster crwatcher.io/uid team");
        let wanted = UserTags::deserialize(json!({"cost": 7})).unwrap();
        assert_eq!(keys(Some(&wanted)), "aws:stack cost crwatcher.io/cluster crwatcher.io/uid");
    }

    #[test]
    fn an_object_cannot_write_a_mark() {
        assert!(UserTags::deserialize(json!({"crwatcher.io/uid": "theirs"})).is_err());
    }
}

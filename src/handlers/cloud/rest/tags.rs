//! The owner mark in the forms that APIs store.

use serde_json::{Map, Value, json};

use crate::handlers::cloud::Owner;

/// The mark in a map of tags, a line of text, or a list of such lines.
pub(super) fn read(mark: &Value) -> Option<Owner> {
    match mark {
        Value::Object(tags) => Owner::from_tags(tags.iter().filter_map(|(key, value)| Some((key, value.as_str()?)))),
        Value::String(text) => Owner::from_text(text),
        Value::Array(items) => items.iter().find_map(read),
        _ => None,
    }
}

/// The tags in `tags` that are no part of a mark.
pub(super) fn others(tags: &Value) -> Map<String, Value> {
    let tags = tags.as_object().into_iter().flatten();
    tags.filter(|(key, _)| !Owner::is_tag(key)).map(|(key, value)| (key.clone(), value.clone())).collect()
}

/// The variable `owner`. Its maps also hold the other tags of `beside`, so that writing one back loses none.
pub(super) fn variable(owner: &Owner, beside: &Value) -> Value {
    let with_others = |owner: &Owner| -> Map<_, _> {
        others(beside).into_iter().chain(owner.tags().into_iter().map(|(key, value)| (key, value.into()))).collect()
    };
    json!({
        "cluster": owner.cluster,
        "uid": owner.uid,
        "text": owner.to_string(),
        "tags": with_others(owner),
        "labels": with_others(&Owner { origin: None, ..owner.clone() }),
    })
}

//! JSON of any depth.

use std::collections::BTreeMap;

use serde_json::value::RawValue;
use serde_json::{Result, Value};

/// Parses JSON, also past serde_json's limit of 128 levels, which the API server does not have.
pub fn parse_json(text: &str) -> Result<Value> {
    serde_json::from_str(text).or_else(|error| match text.trim_start().as_bytes().first() {
        // Skipping over a raw value has no limit, so peel off one level and try again.
        Some(b'{') => serde_json::from_str::<BTreeMap<String, &RawValue>>(text)?
            .into_iter()
            .map(|(key, value)| Ok((key, parse_json(value.get())?)))
            .collect(),
        Some(b'[') => serde_json::from_str::<Vec<&RawValue>>(text)?.iter().map(|item| parse_json(item.get())).collect(),
        _ => Err(error),
    })
}

#[test]
fn deep_documents_parse_and_broken_ones_do_not() {
    let text = format!("{}1{}", r#"{"a":["#.repeat(100), "]}".repeat(100));
    assert_eq!(parse_json(&text).unwrap().to_string(), text);
    assert!(parse_json(&text[..text.len() - 1]).is_err());
}

//! JSON merge patches (RFC 7386).

use serde_json::{Map, Value};

/// Applies `patch`: maps are merged, `null` removes a key, and anything else replaces what was there.
pub fn merge(value: &mut Value, patch: &Value) {
    let Value::Object(patch) = patch else { return value.clone_from(patch) };
    let mut map = if let Value::Object(map) = value.take() { map } else { Map::new() };
    for (key, patch) in patch {
        if patch.is_null() {
            map.remove(key);
        } else {
            merge(map.entry(key).or_insert(Value::Null), patch);
        }
    }
    *value = map.into();
}

/// The smallest patch that turns `old` into `new`, or `None` if they are the same. A key that holds `null` counts
/// as absent, and `1.0` as `1`, since that is how the API server stores them.
pub fn merge_patch(old: &Value, new: &Value) -> Option<Value> {
    let (Value::Object(old), Value::Object(new)) = (old, new) else {
        return (!same(old, new)).then(|| new.clone());
    };
    let removed = old.keys().filter(|key| !new.contains_key(*key)).map(|key| (key, &Value::Null));
    let change =
        |(key, new): (&String, _)| Some((key.clone(), merge_patch(old.get(key).unwrap_or(&Value::Null), new)?));
    let patch: Map<_, _> = new.iter().chain(removed).filter_map(change).collect();
    (!patch.is_empty()).then(|| patch.into())
}

pub(super) fn same(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Object(_), Value::Object(_)) => merge_patch(a, b).is_none(),
        (Value::Array(a), Value::Array(b)) => a.len() == b.len() && a.iter().zip(b).all(|(a, b)| same(a, b)),
        (Value::Number(a), Value::Number(b)) if a.is_f64() || b.is_f64() => a.as_f64() == b.as_f64(),
        _ => a == b,
    }
}

/// Removes the fields that are `null`, at any depth.
pub fn drop_nulls(value: &mut Value) {
    match value {
        Value::Object(map) => {
            map.retain(|_, value| !value.is_null());
            map.values_mut().for_each(drop_nulls);
        }
        Value::Array(items) => items.iter_mut().for_each(drop_nulls),
        _ => {}
    }
}

#[cfg(test)]
mod tests {
    use proptest::{prelude::*, test_runner::RngSeed};
    use serde_json::json;

    use super::*;

    fn value() -> impl Strategy<Value = Value> {
        (0..3).prop_map(Value::from).prop_recursive(3, 12, 3, |inner| {
            prop_oneof![
                prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
                prop::collection::btree_map("[a-c]", inner, 0..3).prop_map(Value::from_iter),
            ]
        })
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

        #[test]
        fn the_patch_between_two_values_leads_from_one_to_the_other(mut old in value(), new in value()) {
            let patch = merge_patch(&old, &new);
            prop_assert_eq!(patch.is_none(), old == new);
            patch.iter().for_each(|patch| merge(&mut old, patch));
            prop_assert_eq!(old, new);
        }
    }

    #[test]
    fn what_the_server_stores_alike_is_no_change() {
        assert_eq!(merge_patch(&json!({"a": [{"n": 1}]}), &json!({"a": [{"n": 1.0, "b": null}], "c": null})), None);
    }
}

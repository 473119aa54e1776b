//! Whether a child needs a write, with no request.
//!
//! Values cannot tell: the server fills in defaults, rewrites `0.5` as `500m`, and lets admission add to lists. Its
//! record of managers can, since whoever changes or removes a field takes it from us.

use serde_json::{Map, Value};

use super::{
    child::{Wanted, without_managed_fields},
    mark::{Mark, is_reserved, our_fields},
};
use crate::{Object, object::FieldChange, reconcile::merge_patch};

/// The fields that applying `wanted` would change. Secret values are among them.
pub(super) fn changes(wanted: &Wanted<'_>, live: &Object) -> anyhow::Result<Vec<FieldChange>> {
    let (owned, is_current) = (our_fields(live), Mark::is_current(live, &wanted.manifest));
    let (manifest, live) = (&wanted.manifest, without_managed_fields(live)?);
    // The digest in a Secret's mark leaves its values out.
    let mut walk = Walk { trusts_ownership: is_current && !wanted.id.is_secret(), changes: Vec::new() };
    walk.compare("", manifest, &live, owned.as_ref().map_or(Claim::Unknown, Claim::Parts));
    Ok(walk.changes)
}

/// Whether the change is to one of our own marks, which people need not see.
pub(super) fn is_bookkeeping(change: &FieldChange) -> bool {
    ["metadata.labels.", "metadata.annotations."]
        .iter()
        .any(|map| change.path.strip_prefix(map).is_some_and(is_reserved))
}

/// What the server's record says of a field.
#[derive(Clone, Copy)]
enum Claim<'a> {
    /// It is ours: whole if this is empty, and otherwise in the parts named.
    Parts(&'a Value),
    /// It lies within a value that is ours, or there is no record.
    Unknown,
    Lost,
}

struct Walk {
    /// Whether the manifest is the one that made the record.
    trusts_ownership: bool,
    changes: Vec<FieldChange>,
}

impl Walk {
    fn compare(&mut self, path: &str, wanted: &Value, live: &Value, claim: Claim<'_>) {
        let parts = if let Claim::Parts(Value::Object(parts)) = claim { Some(parts) } else { None };
        match (wanted, live, parts.filter(|parts| !parts.is_empty())) {
            (Value::Object(wanted), Value::Object(_) | Value::Null, Some(parts)) => {
                for (name, value) in wanted {
                    let claim = parts.get(&format!("f:{name}")).map_or(Claim::Lost, Claim::Parts);
                    self.compare(&join(path, name), value, &live[name], claim);
                }
                if !self.trusts_ownership {
                    let dropped = parts.keys().filter_map(|part| part.strip_prefix("f:"));
                    for name in dropped.filter(|name| !wanted.contains_key(*name) && !live[name].is_null()) {
                        self.note(&join(path, name), &Value::Null, &live[name]);
                    }
                }
            }
            (Value::Array(wanted), Value::Array(live), Some(parts)) => self.compare_items(path, wanted, live, parts),
            // An empty record of a map may be all that is left after its fields were taken.
            _ if parts.is_some() && self.trusts_ownership && !wanted.is_object() => {}
            _ if matches!(claim, Claim::Lost) && is_same(wanted, live) => {}
            _ if !matches!(claim, Claim::Lost) && is_within(wanted, live) => {}
            (Value::Object(wanted), Value::Object(_), _) if !is_within(&wanted.clone().into(), live) => {
                for (name, value) in wanted {
                    self.compare(&join(path, name), value, &live[name], Claim::Unknown);
                }
            }
            _ => self.note(path, wanted, live),
        }
    }

    /// For a list whose items the server tells apart by their keys, or by their whole values.
    fn compare_items(&mut self, path: &str, wanted: &[Value], live: &[Value], parts: &Map<String, Value>) {
        let key = |(part, claim): (&String, _)| Some((serde_json::from_str(part.strip_prefix("k:")?).ok()?, claim));
        let mut keys: Vec<(Map<String, Value>, &Value)> = parts.iter().filter_map(key).collect();
        let has_key = |item: &Value, key: &Map<_, _>| key.iter().all(|(name, value)| item[name] == *value);
        // A key's field may be left to its default, as a port's protocol is. Those that spell it out choose first.
        let mut claims = vec![None; wanted.len()];
        for is_exact in [true, false] {
            for (item, claim) in wanted.iter().zip(&mut claims).filter(|(_, claim)| claim.is_none()) {
                let fits = |(name, value): (&String, _)| item.get(name).map_or(!is_exact, |given| given == value);
                *claim = keys.iter().position(|(key, _)| key.iter().all(fits)).map(|at| keys.swap_remove(at));
            }
        }
        for (at, (item, claim)) in wanted.iter().zip(claims).enumerate() {
            let path = format!("{path}[{at}]");
            match claim.and_then(|(key, claim)| Some((live.iter().find(|live| has_key(live, &key))?, claim))) {
                Some((live, claim)) => self.compare(&path, item, live, Claim::Parts(claim)),
                None if live.iter().any(|live| is_within(item, live)) => {}
                None => self.note(&path, item, &Value::Null),
            }
        }
        for (at, item) in live.iter().enumerate().filter(|(_, item)| keys.iter().any(|(key, _)| has_key(item, key))) {
            if !self.trusts_ownership {
                self.note(&format!("{path}[{at}]"), &Value::Null, item);
            }
        }
    }

    fn note(&mut self, path: &str, wanted: &Value, live: &Value) {
        let [new, old] = [wanted, live].map(|value| (!value.is_null()).then(|| value.to_string()));
        self.changes.push(FieldChange { path: path.into(), old, new });
    }
}

fn join(path: &str, name: &str) -> String {
    if path.is_empty() { name.into() } else { format!("{path}.{name}") }
}

/// Built-in kinds do not store zero values.
fn is_same(wanted: &Value, live: &Value) -> bool {
    let is_zero = match wanted {
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
        other => *other == "" || *other == false || *other == 0,
    };
    (is_zero && live.is_null()) || merge_patch(live, wanted).is_none()
}

/// Whether `live` is `wanted` with more fields.
fn is_within(wanted: &Value, live: &Value) -> bool {
    match (wanted, live) {
        (Value::Object(wanted), Value::Object(_) | Value::Null) => {
            wanted.iter().all(|(name, value)| is_within(value, &live[name]))
        }
        (Value::Array(wanted), Value::Array(live)) => {
            wanted.len() == live.len() && wanted.iter().zip(live).all(|(wanted, live)| is_within(wanted, live))
        }
        _ => is_same(wanted, live),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn drift(wanted: Value, live: Value, owned: Value, trusts_ownership: bool) -> Vec<String> {
        let mut walk = Walk { trusts_ownership, changes: Vec::new() };
        walk.compare("", &wanted, &live, Claim::Parts(&owned));
        walk.changes.into_iter().map(|change| change.path).collect()
    }

    #[test]
    fn what_the_server_made_of_our_values_is_no_drift() {
        let (wanted, live) = (json!({"cpu": 0.5, "list": [1]}), json!({"cpu": "500m", "list": [1, 2], "more": 1}));
        assert!(drift(wanted.clone(), live.clone(), json!({"f:cpu": {}, "f:list": {}}), true).is_empty());
        assert_eq!(drift(wanted, live, json!({"f:cpu": {}}), true), ["list"]);
    }

    #[test]
    fn a_map_whose_fields_were_all_taken_has_drifted() {
        for owned in [json!({"f:spec": {}}), json!({"f:spec": {".": {}}}), json!({})] {
            assert_eq!(drift(json!({"spec": {"a": 1}}), json!({"spec": {"a": 2}}), owned, true), ["spec.a"]);
        }
    }

    #[test]
    fn an_addition_to_an_atomic_map_is_drift() {
        let live = json!({"a": 1, "selector": {"x": "1", "y": "2"}});
        assert_eq!(drift(json!({"a": 1, "selector": {"x": "1"}}), live, json!({"f:a": {}}), true), ["selector"]);
    }

    #[test]
    fn items_are_matched_by_key_even_with_defaults() {
        let wanted = json!({"ports": [{"port": 53, "name": "t"}, {"port": 53, "protocol": "UDP", "name": "u"}]});
        let live = json!({"ports": [
            {"port": 1, "protocol": "TCP"},
            {"port": 53, "protocol": "UDP", "name": "u"},
            {"port": 53, "protocol": "TCP", "name": "edited"},
        ]});
        let owned = json!({"f:ports": {
            r#"k:{"port":53,"protocol":"TCP"}"#: {".": {}, "f:port": {}},
            r#"k:{"port":53,"protocol":"UDP"}"#: {".": {}, "f:port": {}, "f:protocol": {}, "f:name": {}},
        }});
        assert_eq!(drift(wanted, live, owned, true), ["ports[0].name"]);
    }

    #[test]
    fn a_new_manifest_is_compared_by_value_and_may_drop_fields() {
        let (live, owned) = (json!({"a": 1, "b": 1, "theirs": 1}), json!({"f:a": {}, "f:b": {}}));
        assert_eq!(drift(json!({"a": 2}), live, owned, false), ["a", "b"]);
    }
}

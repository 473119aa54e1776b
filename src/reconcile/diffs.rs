//! Diff functions for [`create_or_update`](super::create_or_update).
//!
//! Order within lists counts. An empty list equals an absent one, since the server stores them alike.

use serde_json::Value;

use super::{Operation, merge::same};
use crate::object::{Path, Segment};

/// For a Role or ClusterRole: `rules` alone.
pub fn role(expected: &Value, live: &mut Value) -> anyhow::Result<Operation> {
    Ok(operation(copy(expected, live, &[field("rules")])))
}

/// For a RoleBinding or ClusterRoleBinding, or a custom kind that has the same under `spec`: `subjects` and
/// `roleRef` alone.
pub fn binding(expected: &Value, live: &mut Value) -> anyhow::Result<Operation> {
    const RBAC: &str = "rbac.authorization.k8s.io";
    let mut expected = expected.clone();
    // The server fills in this default, and it must not pass for a difference.
    let default_group = |reference: &mut Value| {
        let is_rbac = matches!(reference["kind"].as_str(), Some("User" | "Group" | "Role" | "ClusterRole"));
        if is_rbac && reference["apiGroup"].as_str().is_none_or(str::is_empty) {
            reference["apiGroup"] = RBAC.into();
        }
    };
    expected.get_mut("subjects").and_then(Value::as_array_mut).into_iter().flatten().for_each(default_group);
    expected.get_mut("roleRef").into_iter().for_each(default_group);
    let both_places = |name| [Path(vec![field(name)]), Path(vec![field("spec"), field(name)])];
    paths(&[both_places("subjects"), both_places("roleRef")].concat())(&expected, live)
}

/// For any kind: makes the live object equal to the expected one at each of `paths`.
pub fn paths(paths: &[Path]) -> impl Fn(&Value, &mut Value) -> anyhow::Result<Operation> + '_ {
    move |expected, live| Ok(operation(paths.iter().filter(|path| copy(expected, live, &path.0)).count() > 0))
}

fn field(name: &str) -> Segment {
    Segment::Field(name.into())
}

fn operation(changed: bool) -> Operation {
    if changed { Operation::Update } else { Operation::None }
}

/// Returns whether `live` changed.
fn copy(expected: &Value, live: &mut Value, path: &[Segment]) -> bool {
    let is_empty = |value: &Value| match value {
        Value::Array(items) => items.is_empty(),
        Value::Object(fields) => fields.is_empty(),
        other => other.is_null(),
    };
    match (path, expected, &mut *live) {
        ([Segment::Field(name), rest @ ..], Value::Object(_) | Value::Null, Value::Object(_) | Value::Null) => {
            let mut inner = live[name.as_str()].clone();
            let changed = copy(&expected[name], &mut inner, rest);
            if changed && inner.is_null() {
                live.as_object_mut().map(|fields| fields.remove(name));
            } else if changed {
                live[name] = inner;
            }
            changed
        }
        ([first, rest @ ..], Value::Array(expected), Value::Array(live)) if expected.len() == live.len() => {
            let rest = if matches!(first, Segment::Field(_)) { path } else { rest };
            let named = |at: &usize| !matches!(first, Segment::Index(index) if index != at);
            (0..live.len()).filter(named).filter(|at| copy(&expected[*at], &mut live[*at], rest)).count() > 0
        }
        ([Segment::Each, rest @ ..], Value::Object(wanted), Value::Object(fields)) => {
            let names: Vec<_> = wanted.keys().chain(fields.keys()).map(|name| field(name)).collect();
            names.into_iter().filter(|name| copy(expected, live, &[std::slice::from_ref(name), rest].concat())).count()
                > 0
        }
        (_, _, live) if same(expected, live) || (is_empty(expected) && is_empty(live)) => false,
        (_, _, live) => {
            live.clone_from(expected);
            true
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn paths_are_copied_and_all_else_stays() {
        let wanted = ["spec.ports[*].port", "data", "metadata.labels.app"].map(|path| path.parse().unwrap());
        let expected = json!({"metadata": {"labels": {"app": "a"}}, "spec": {"ports": [{"port": 2}]}});
        let mut live = json!({"data": {"a": "b"}, "spec": {"ip": "x", "ports": [{"port": 1, "nodePort": 9}]}});
        assert_eq!(paths(&wanted)(&expected, &mut live).unwrap(), Operation::Update);
        let spec = json!({"ip": "x", "ports": [{"port": 2, "nodePort": 9}]});
        assert_eq!(live, json!({"metadata": {"labels": {"app": "a"}}, "spec": spec}));
        assert_eq!(paths(&wanted)(&expected, &mut live).unwrap(), Operation::None);
    }

    #[test]
    fn a_custom_binding_is_compared_under_spec_and_in_order() {
        let expected = json!({"spec": {"subjects": [1, 2], "roleRef": {"name": "r"}, "other": 1}});
        let mut live = json!({"spec": {"subjects": [2, 1], "roleRef": {"name": "r"}}});
        assert_eq!(binding(&expected, &mut live).unwrap(), Operation::Update);
        assert_eq!(live, json!({"spec": {"subjects": [1, 2], "roleRef": {"name": "r"}}}));
    }
}

//! The taints of a Node.

use serde_json::{Value, json};

use crate::Object;

pub(super) const UNINITIALIZED: &str = "node.cloudprovider.kubernetes.io/uninitialized";
pub(super) const SHUTDOWN: &str = "node.cloudprovider.kubernetes.io/shutdown";
pub(super) const SCALING_DOWN: &str = "ToBeDeletedByClusterAutoscaler";

pub(super) fn has(node: &Object, key: &str) -> bool {
    let taints = node.get(&["spec", "taints"]).and_then(|text| serde_json::from_str::<Vec<Value>>(text).ok());
    taints.into_iter().flatten().any(|taint| taint["key"] == key)
}

/// Adds the taint with the effect `NoSchedule`, unless the Node has it.
pub(super) fn add(node: &mut Value, key: &str) {
    let mut taints = node["spec"]["taints"].as_array().cloned().unwrap_or_default();
    if taints.iter().all(|taint| taint["key"] != key) {
        taints.push(json!({"key": key, "effect": "NoSchedule"}));
        node["spec"]["taints"] = taints.into();
    }
}

pub(super) fn remove(node: &mut Value, key: &str) {
    if let Some(Value::Array(taints)) = node.pointer_mut("/spec/taints") {
        taints.retain(|taint| taint["key"] != key);
    }
}

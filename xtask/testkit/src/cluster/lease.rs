//! Leases, and the progress that crwatcher notes on them.

use serde_json::Value;

use super::{Api, Resource};

impl Api {
    /// The Leases of a namespace.
    pub fn leases(&self, namespace: &str) -> Resource {
        self.resource("coordination.k8s.io/v1", "Lease", "leases").within(namespace)
    }
}

/// The progress marks on a Lease, one for each handler.
pub fn marks(lease: &Value) -> Vec<Value> {
    let note = lease["metadata"]["annotations"]["crwatcher.io/progress"].as_str();
    let note: Value = serde_json::from_str(note.unwrap_or("null")).expect("progress is JSON");
    note["marks"].as_object().into_iter().flat_map(|marks| marks.values().cloned()).collect()
}

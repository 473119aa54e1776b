//! Objects of one kind.

use serde_json::Value;

use super::Api;

/// The objects of one kind in one namespace, or across the cluster.
#[derive(Clone)]
pub struct Resource {
    api: Api,
    /// Empty for the core group.
    pub group: String,
    /// Such as `v1`.
    pub version: String,
    /// Such as `ConfigMap`.
    pub kind: String,
    /// Such as `configmaps`.
    pub plural: String,
    /// `None` for a cluster-scoped kind, or to list across namespaces.
    pub namespace: Option<String>,
}

impl Api {
    /// Any kind, with no namespace: `resource("apps/v1", "Deployment", "deployments").within(&namespace)`.
    pub fn resource(&self, api_version: &str, kind: &str, plural: &str) -> Resource {
        let (group, version) = api_version.split_once('/').unwrap_or(("", api_version));
        let [group, version, kind, plural] = [group, version, kind, plural].map(str::to_owned);
        Resource { api: self.clone(), group, version, kind, plural, namespace: None }
    }

    /// The ConfigMaps of a namespace.
    pub fn configmaps(&self, namespace: &str) -> Resource {
        self.resource("v1", "ConfigMap", "configmaps").within(namespace)
    }

    /// The Secrets of a namespace.
    pub fn secrets(&self, namespace: &str) -> Resource {
        self.resource("v1", "Secret", "secrets").within(namespace)
    }

    /// The Namespaces.
    pub fn namespaces(&self) -> Resource {
        self.resource("v1", "Namespace", "namespaces")
    }
}

impl Resource {
    /// The same kind in this namespace.
    pub fn within(&self, namespace: &str) -> Self {
        Self { namespace: Some(namespace.to_owned()), ..self.clone() }
    }

    /// `group/version`, or the version alone in the core group.
    pub fn api_version(&self) -> String {
        if self.group.is_empty() { self.version.clone() } else { format!("{}/{}", self.group, self.version) }
    }

    /// `group: …, version: …, plural: …` and the namespace if any, to go between the braces of a watcher entry.
    pub fn yaml(&self) -> String {
        let namespace = self.namespace.as_ref().map(|name| format!(", namespace: {name}")).unwrap_or_default();
        format!("group: {:?}, version: {}, plural: {}{namespace}", self.group, self.version, self.plural)
    }

    /// The path of the collection.
    pub fn path(&self) -> String {
        let root = if self.group.is_empty() { "api" } else { "apis" };
        let namespace = self.namespace.as_ref().map(|name| format!("/namespaces/{name}")).unwrap_or_default();
        format!("/{root}/{}{namespace}/{}", self.api_version(), self.plural)
    }

    /// The path of one object.
    pub fn path_of(&self, name: &str) -> String {
        format!("{}/{name}", self.path())
    }

    /// `fields` with `apiVersion`, `kind` and `metadata.name` filled in.
    pub fn object(&self, name: &str, mut fields: Value) -> Value {
        fields["apiVersion"] = self.api_version().into();
        fields["kind"] = self.kind.as_str().into();
        fields["metadata"]["name"] = name.into();
        fields
    }

    /// Creates an [`object`](Self::object), and returns it as stored.
    pub async fn create(&self, name: &str, fields: Value) -> Value {
        self.api.create(&self.path(), self.object(name, fields)).await
    }

    /// Reads an object that must exist.
    pub async fn get(&self, name: &str) -> Value {
        self.api.get(&self.path_of(name)).await
    }

    /// Reads an object that may not exist.
    pub async fn try_get(&self, name: &str) -> Option<Value> {
        self.api.try_get(&self.path_of(name)).await
    }

    /// All objects.
    pub async fn list(&self) -> Vec<Value> {
        self.api.list(&self.path()).await
    }

    /// Applies a JSON merge patch, in which `null` removes a key.
    pub async fn patch(&self, name: &str, patch: Value) -> Value {
        self.api.merge_patch(&self.path_of(name), patch).await
    }

    /// Merge-patches the status subresource; `patch` is `{"status": …}`.
    pub async fn patch_status(&self, name: &str, patch: Value) -> Value {
        self.api.merge_patch(&format!("{}/status", self.path_of(name)), patch).await
    }

    /// Replaces an object. Custom resources need `metadata.resourceVersion`.
    pub async fn replace(&self, name: &str, fields: Value) -> Value {
        self.api.replace(&self.path_of(name), self.object(name, fields)).await
    }

    /// Asks for deletion, and does not wait for finalizers.
    pub async fn delete(&self, name: &str) -> Value {
        self.api.delete(&self.path_of(name)).await
    }

    /// Waits until the object exists and matches, and returns it.
    pub async fn wait(&self, name: &str, matches: impl Fn(&Value) -> bool) -> Value {
        let holds = |status, object: &Value| status == 200 && matches(object);
        self.api.wait_get(&self.path_of(name), "a matching object", holds).await
    }

    /// Waits until the object does not exist.
    pub async fn wait_gone(&self, name: &str) {
        self.api.wait_status(&self.path_of(name), 404).await;
    }
}

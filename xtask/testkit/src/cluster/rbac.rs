//! Service accounts and their permissions.

use serde_json::{Value, json};

use super::{Api, Resource};
use crate::unique;
use crate::wait::{DEADLINE, Patience};

const RBAC: &str = "rbac.authorization.k8s.io";

impl Api {
    /// Creates a service account with no permissions, and returns a token of it.
    pub async fn service_account(&self, namespace: &str, name: &str) -> String {
        self.resource("v1", "ServiceAccount", "serviceaccounts").within(namespace).create(name, json!({})).await;
        self.token(namespace, name).await
    }

    /// A new token of a service account. Deleting the account revokes it, once the server's 10 s cache has expired.
    pub async fn token(&self, namespace: &str, name: &str) -> String {
        let path = format!("/api/v1/namespaces/{namespace}/serviceaccounts/{name}/token");
        let answer = self.create(&path, json!({"spec": {"expirationSeconds": 86_400}})).await;
        answer["status"]["token"].as_str().expect("a token").to_owned()
    }

    /// Lets the service account `namespace/name` use `verbs` on a resource: in the resource's namespace if it has one,
    /// else everywhere. Waits until that holds, and returns the binding's path: delete it to revoke.
    pub async fn grant(&self, namespace: &str, name: &str, verbs: &[&str], resource: &Resource) -> String {
        let role = if resource.namespace.is_some() { "Role" } else { "ClusterRole" };
        let [roles, bindings] = [role.to_owned(), format!("{role}Binding")].map(|kind| {
            let mut objects = self.resource(&format!("{RBAC}/v1"), &kind, &format!("{}s", kind.to_lowercase()));
            objects.namespace.clone_from(&resource.namespace);
            objects
        });
        let grant = unique("grant");
        let rule = json!({"apiGroups": [resource.group], "resources": [resource.plural], "verbs": verbs});
        roles.create(&grant, json!({"rules": [rule]})).await;
        let binding = json!({
            "roleRef": {"apiGroup": RBAC, "kind": role, "name": grant},
            "subjects": [{"kind": "ServiceAccount", "namespace": namespace, "name": name}],
        });
        bindings.create(&grant, binding).await;

        let mut patience = Patience::new(DEADLINE);
        for verb in verbs {
            while !self.may(namespace, name, verb, resource).await {
                patience.pause(&format!("{name} to be allowed to {verb} {}", resource.plural), "").await;
            }
        }
        bindings.path_of(&grant)
    }

    /// Whether the service account `namespace/name` may use `verb` on a resource now.
    pub async fn may(&self, namespace: &str, name: &str, verb: &str, resource: &Resource) -> bool {
        let review = json!({"spec": {
            "user": format!("system:serviceaccount:{namespace}:{name}"),
            "resourceAttributes": {
                "verb": verb, "group": resource.group, "resource": resource.plural, "namespace": resource.namespace,
            },
        }});
        let answer = self.create("/apis/authorization.k8s.io/v1/subjectaccessreviews", review).await;
        answer["status"]["allowed"] == Value::Bool(true)
    }
}

//! The Cluster API runtime extension, called as Cluster API calls it, and gates on deletion.

mod configmap;
mod deletion;
mod protocol;
mod responders;

use serde_json::{Value, json};
use testkit::{Authority, ControlPlane, Crwatcher, Identity, Process, free_port};

use crate::support::{app, under_generated_rbac};

const API_VERSION: &str = "hooks.runtime.cluster.x-k8s.io/v1alpha1";

/// A running extension under exactly its generated RBAC, and a namespace for its Clusters.
struct Extension {
    authority: Authority,
    served: Identity,
    address: String,
    namespace: String,
    app: Crwatcher,
    run: Process,
}

impl Extension {
    async fn start(hooks: Value) -> Self {
        Self::start_with(hooks, |_, _| ()).await
    }

    /// `edit` gets the whole file, and the CA.
    async fn start_with(hooks: Value, edit: impl FnOnce(&mut Value, &Authority)) -> Self {
        let (cluster, authority) = (ControlPlane::shared().await, Authority::generate());
        let (served, address) = (authority.issue("extension"), format!("127.0.0.1:{}", free_port()));
        let tls = json!({"cert": served.cert_file, "key": served.key_file});
        let mut file = json!({"lifecycleHooks": {"listen": address, "tls": tls, "hooks": hooks}});
        edit(&mut file, &authority);
        let app = under_generated_rbac(cluster, app(file.to_string()).await).await;
        let run = app.run();
        run.wait_log("serving lifecycle hooks").await;
        Self { authority, served, address, namespace: cluster.namespace().await, app, run }
    }

    fn url(&self, path: &str) -> String {
        format!("https://{}/{API_VERSION}/{path}?timeout=10s", self.address)
    }

    /// With no Content-Type, as Cluster API sends none.
    async fn post(&self, path: &str, body: String) -> Value {
        let response = self.authority.client(None).post(self.url(path)).body(body).send().await.unwrap();
        assert_eq!(response.status(), 200);
        response.json().await.unwrap()
    }

    /// Asks the handler `name` about the Cluster `prod`. `fields` join the request.
    async fn call(&self, hook: &str, name: &str, mut fields: Value) -> Value {
        fields["apiVersion"] = API_VERSION.into();
        fields["kind"] = format!("{hook}Request").into();
        if fields["cluster"].is_null() {
            fields["cluster"] = json!({"metadata": {"name": "prod", "namespace": self.namespace}, "spec": {}});
        }
        self.post(&format!("{}/{name}", hook.to_lowercase()), fields.to_string()).await
    }
}

/// The status, the retry and the message of a response.
fn verdict(response: &Value) -> (&str, i64, &str) {
    let text = |field: &str| response[field].as_str().unwrap_or_default();
    (text("status"), response["retryAfterSeconds"].as_i64().unwrap_or(-1), text("message"))
}

#[track_caller]
fn assert_fails(response: &Value, cause: &str) {
    let (status, _, message) = verdict(response);
    assert!(status == "Failure" && message.contains(cause), "{response}");
}

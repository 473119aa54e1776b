//! Running a file under exactly the RBAC that `crwatcher rbac` prints for it.

use serde_json::{Value, json};
use testkit::{ControlPlane, Credential, Crwatcher, eventually, unique};

/// `app` as a new service account in `default` that has the generated roles of its watchers.yaml, and nothing else.
pub async fn under_generated_rbac(cluster: &ControlPlane, app: Crwatcher) -> Crwatcher {
    let account = unique("account");
    let token = cluster.service_account("default", &account).await;
    let output = app.output(&["rbac", "--service-account", &format!("default/{account}")]).await;
    assert_eq!(output.code, 0, "{}", output.stderr);
    // A file that only serves hooks may need nothing.
    if output.stdout.contains("kind:") {
        cluster.apply_yaml(&output.stdout).await;
        wait_for_roles(cluster, &output.stdout).await;
    }
    app.kubeconfig(cluster.kubeconfig_as(Credential::Token(&token)))
}

/// The authoriser learns of roles through a watch of its own. `generated` is what `crwatcher rbac` printed.
pub async fn wait_for_roles(cluster: &ControlPlane, generated: &str) {
    for [role, binding] in serde_saphyr::from_multiple::<Value>(generated).unwrap().as_chunks().0 {
        let text = |value: &Value| value.as_str().unwrap().to_owned();
        let (rule, subject) = (&role["rules"][0], &binding["subjects"][0]);
        let review = json!({"spec": {
            "user": format!("system:serviceaccount:{}:{}", text(&subject["namespace"]), text(&subject["name"])),
            "resourceAttributes": {
                "namespace": role["metadata"]["namespace"],
                "group": rule["apiGroups"][0],
                "resource": rule["resources"][0],
                "name": rule["resourceNames"][0],
                "verb": rule["verbs"][0],
            },
        }});
        eventually("the role to take effect", async || {
            let answer = cluster.create("/apis/authorization.k8s.io/v1/subjectaccessreviews", review.clone()).await;
            answer["status"]["allowed"] == true
        })
        .await;
    }
}

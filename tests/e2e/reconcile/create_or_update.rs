//! Create-or-update, and the diffs that come with it.

use crwatcher::reconcile::{Operation, create_or_update, diffs, is_conflict};

use super::*;

const RBAC: &str = "rbac.authorization.k8s.io/v1";

impl Bench {
    /// Applies the object `a` of this kind. Returns the result, and how many writes it took.
    async fn apply(
        &self,
        kind: &Resource,
        mut fields: Value,
        diff: impl FnOnce(&Value, &mut Value) -> anyhow::Result<Operation>,
    ) -> (anyhow::Result<Operation>, usize) {
        let resource = self.context.cluster().unwrap().resolve_kind(&kind.api_version(), &kind.kind).await.unwrap();
        let before = self.writes();
        fields["metadata"]["namespace"] = json!(kind.namespace);
        let result = create_or_update(&self.context, &resource, &kind.object("a", fields), diff).await;
        (result, self.writes() - before)
    }

    async fn kind(&self, api_version: &str, kind: &str) -> Resource {
        let all = ControlPlane::shared().await.resource(api_version, kind, &format!("{}s", kind.to_lowercase()));
        all.within(self.maps.namespace.as_deref().unwrap())
    }
}

fn done((result, writes): (anyhow::Result<Operation>, usize)) -> (Operation, usize) {
    (result.unwrap(), writes)
}

#[tokio::test]
async fn a_role_is_created_updated_or_left_by_its_rules_alone() {
    let bench = Bench::new().await;
    let roles = bench.kind(RBAC, "Role").await;
    let role = |verb: &str, team: &str| {
        let rules = json!([{"apiGroups": [""], "resources": ["pods"], "verbs": [verb]}]);
        json!({"metadata": {"labels": {"team": team}}, "rules": rules})
    };
    let unused = |_: &Value, _: &mut Value| panic!("there is nothing to compare");
    assert_eq!(done(bench.apply(&roles, role("get", "a"), unused).await), (Operation::Create, 1));
    assert_eq!(done(bench.apply(&roles, role("get", "b"), diffs::role).await), (Operation::None, 0));
    assert_eq!(done(bench.apply(&roles, role("list", "b"), diffs::role).await), (Operation::Update, 1));
    let live = roles.get("a").await;
    assert_eq!((&live["rules"][0]["verbs"][0], &live["metadata"]["labels"]["team"]), (&json!("list"), &json!("a")));

    let (result, writes) = bench.apply(&roles, role("get", "a"), |_, _| Ok(Operation::Create)).await;
    assert!(result.is_err() && writes == 0);
    bench.proxy.inject_times(1, Request::is_write, Fault::status(409));
    let (result, writes) = bench.apply(&roles, role("get", "a"), diffs::role).await;
    assert!(is_conflict(&result.unwrap_err()) && writes == 1);
    bench.proxy.inject_times(1, Request::is_get, Fault::status(500));
    let (result, writes) = bench.apply(&roles, role("get", "a"), diffs::role).await;
    assert!(result.is_err() && writes == 0);
}

#[tokio::test]
async fn what_the_server_fills_in_is_kept_and_is_no_difference() {
    let bench = Bench::new().await;
    let bindings = bench.kind(RBAC, "RoleBinding").await;
    let binding =
        |user| json!({"subjects": [{"kind": "User", "name": user}], "roleRef": {"kind": "Role", "name": "r"}});
    for (user, expected) in [("x", (Operation::Create, 1)), ("x", (Operation::None, 0)), ("y", (Operation::Update, 1))]
    {
        assert_eq!(done(bench.apply(&bindings, binding(user), diffs::binding).await), expected);
    }

    let (services, paths) = (bench.kind("v1", "Service").await, ["spec.ports[*].port".parse().unwrap()]);
    let apply = async |port| {
        done(bench.apply(&services, json!({"spec": {"ports": [{"port": port}]}}), diffs::paths(&paths)).await)
    };
    assert_eq!([apply(80).await, apply(80).await], [(Operation::Create, 1), (Operation::None, 0)]);
    let address = services.get("a").await["spec"]["clusterIP"].take();
    assert_eq!(apply(81).await, (Operation::Update, 1));
    let spec = services.get("a").await["spec"].take();
    assert!(address.is_string() && spec["clusterIP"] == address && spec["ports"][0]["port"] == 81);
}

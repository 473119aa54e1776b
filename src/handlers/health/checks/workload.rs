//! Deployments, StatefulSets and DaemonSets, by Gardener's rules and in its words.

use std::marker::PhantomData;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use super::{describe, not_found};
use crate::{
    Object,
    cluster::ResourceRef,
    expr::Template,
    handler::Permission,
    handlers::health::{Finding, HealthCheck, Subject},
    reconcile::Condition,
    source::Namespaces,
};

/// The workload's name.
#[derive(Deserialize, JsonSchema)]
#[serde(transparent, bound = "")]
#[schemars(bound = "")]
pub(super) struct Workload<K>(Template, #[serde(skip)] PhantomData<K>);

pub(super) trait Rules: Send + Sync + 'static {
    const PLURAL: &'static str;
    /// What it is called when it is missing, and when it is unhealthy.
    const NOUNS: [&'static str; 2];

    /// The first rule that it breaks.
    fn fault(workload: &Object) -> Option<String>;
}

impl<K: Rules> Workload<K> {
    fn resource() -> ResourceRef {
        ResourceRef::new("apps", "v1", K::PLURAL)
    }

    fn judge(workload: &Object) -> Finding {
        let (observed, generation) =
            (count(workload, "observedGeneration"), number(workload, &["metadata", "generation"]));
        let outdated = generation.filter(|generation| observed < *generation);
        let outdated = outdated.map(|generation| format!("observed generation outdated ({observed}/{generation})"));
        outdated.or_else(|| K::fault(workload)).map_or_else(Finding::healthy, |cause| {
            let workload = describe(K::NOUNS[1], workload.name(), workload.namespace());
            Finding::unhealthy(format!("{workload} is unhealthy: {cause}"))
        })
    }
}

impl<K: Rules> HealthCheck for Workload<K> {
    async fn check(&self, subject: &Subject<'_>) -> anyhow::Result<Finding> {
        let name = self.0.render(subject.scope())?;
        let workload = subject.read(&Self::resource(), &name).await?;
        Ok(workload.as_ref().map_or_else(|| not_found(K::NOUNS[0], &name, subject.namespace()), Self::judge))
    }

    fn permissions(&self, namespaces: &Namespaces) -> Vec<Permission> {
        Subject::to_read(&Self::resource(), namespaces)
    }
}

fn number(workload: &Object, path: &[&str]) -> Option<i64> {
    workload.get(path)?.parse().ok()
}

/// A number in the status, where 0 is left out.
fn count(workload: &Object, field: &str) -> i64 {
    number(workload, &["status", field]).unwrap_or(0)
}

pub(super) struct Deployment;

impl Rules for Deployment {
    const PLURAL: &'static str = "deployments";
    const NOUNS: [&'static str; 2] = ["deployment", "deployment"];

    fn fault(deployment: &Object) -> Option<String> {
        let rules = [("Available", "True"), ("Progressing", "True"), ("ReplicaFailure", "False")];
        rules.into_iter().find_map(|(kind, wanted)| match Condition::of(deployment, kind) {
            None => (kind == "Available").then(|| format!("condition {kind:?} is missing")),
            Some(Condition { status, reason, message, .. }) => (status != wanted).then(|| {
                format!("condition {kind:?} has invalid status {status} (expected {wanted}) due to {reason}: {message}")
            }),
        })
    }
}

pub(super) struct StatefulSet;

impl Rules for StatefulSet {
    const PLURAL: &'static str = "statefulsets";
    const NOUNS: [&'static str; 2] = ["StatefulSet", "statefulSet"];

    fn fault(set: &Object) -> Option<String> {
        let (ready, replicas) = (count(set, "readyReplicas"), number(set, &["spec", "replicas"]).unwrap_or(1));
        (ready < replicas).then(|| format!("not enough ready replicas ({ready}/{replicas})"))
    }
}

pub(super) struct DaemonSet;

impl Rules for DaemonSet {
    const PLURAL: &'static str = "daemonsets";
    const NOUNS: [&'static str; 2] = ["DaemonSet", "daemonSet"];

    fn fault(set: &Object) -> Option<String> {
        let (current, desired) = (count(set, "currentNumberScheduled"), count(set, "desiredNumberScheduled"));
        let (misscheduled, unavailable) = (count(set, "numberMisscheduled"), count(set, "numberUnavailable"));
        let allowed = (count(set, "updatedNumberScheduled") < desired).then(|| max_unavailable(set, desired));
        if current < desired {
            Some(format!("not enough scheduled pods ({current}/{desired})"))
        } else if misscheduled > 0 {
            Some(format!("misscheduled pods found ({misscheduled})"))
        } else if unavailable > allowed.unwrap_or(0) {
            let limit = allowed.map(|max| format!(", only max. {max} unavailable pods allowed")).unwrap_or_default();
            Some(format!("too many unavailable pods found ({unavailable}/{current}{limit})"))
        } else {
            None
        }
    }
}

fn max_unavailable(set: &Object, desired: i64) -> i64 {
    let strategy = set.get(&["spec", "updateStrategy"]).and_then(|text| serde_json::from_str::<Value>(text).ok());
    let limit = strategy.filter(|strategy| strategy["type"] == "RollingUpdate").and_then(|strategy| {
        let limit = &strategy["rollingUpdate"]["maxUnavailable"];
        let share = || Some(limit.as_str()?.strip_suffix('%')?.parse::<i64>().ok()?.saturating_mul(desired) / 100);
        limit.as_i64().or_else(share)
    });
    limit.unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    /// The detail, which is empty for a healthy workload.
    fn judge<K: Rules>(spec: Value, mut status: Value) -> String {
        status.as_object_mut().unwrap().entry("observedGeneration").or_insert(2.into());
        let metadata = json!({"name": "w", "namespace": "n", "generation": 2});
        Workload::<K>::judge(
            &Object::from_value(&json!({"metadata": metadata, "spec": spec, "status": status})).unwrap(),
        )
        .detail
    }

    fn unhealthy(noun: &str, cause: &str) -> String {
        if cause.is_empty() { String::new() } else { format!(r#"{noun} "w" in namespace "n" is unhealthy: {cause}"#) }
    }

    #[test]
    fn an_outdated_status_comes_before_all_else() {
        let (status, cause) = (json!({"observedGeneration": 1}), "observed generation outdated (1/2)");
        assert_eq!(judge::<Deployment>(json!({}), status.clone()), unhealthy("deployment", cause));
        assert_eq!(judge::<StatefulSet>(json!({}), status.clone()), unhealthy("statefulSet", cause));
        assert_eq!(judge::<DaemonSet>(json!({}), status), unhealthy("daemonSet", cause));
    }

    #[test]
    fn a_deployment_is_judged_by_its_conditions() {
        let invalid =
            |kind, is, wanted| format!(r#"condition "{kind}" has invalid status {is} (expected {wanted}) due to R: m"#);
        for (conditions, cause) in [
            (&[("Available", "True")][..], String::new()),
            (&[("Available", "True"), ("Progressing", "True"), ("ReplicaFailure", "False")], String::new()),
            (&[("Progressing", "False")], r#"condition "Available" is missing"#.into()),
            (&[("Progressing", "False"), ("Available", "False")], invalid("Available", "False", "True")),
            (&[("Available", "True"), ("Progressing", "False")], invalid("Progressing", "False", "True")),
            (&[("Available", "True"), ("ReplicaFailure", "True")], invalid("ReplicaFailure", "True", "False")),
        ] {
            let condition = |(kind, status): &(&str, &str)| Condition::new(kind, status, "R", "m");
            let status = json!({"conditions": conditions.iter().map(condition).collect::<Vec<_>>()});
            assert_eq!(judge::<Deployment>(json!({}), status), unhealthy("deployment", &cause));
        }
    }

    #[test]
    fn a_stateful_set_needs_its_replicas_and_has_one_by_default() {
        for (spec, ready, cause) in [
            (json!({}), 1, ""),
            (json!({}), 0, "not enough ready replicas (0/1)"),
            (json!({"replicas": 0}), 0, ""),
            (json!({"replicas": 3}), 2, "not enough ready replicas (2/3)"),
        ] {
            assert_eq!(judge::<StatefulSet>(spec, json!({"readyReplicas": ready})), unhealthy("statefulSet", cause));
        }
    }

    #[test]
    fn a_daemon_set_may_have_unavailable_pods_only_while_it_rolls() {
        let rolling = |max: Value| json!({"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": max}});
        let too_many =
            |n, max| format!("too many unavailable pods found ({n}/10, only max. {max} unavailable pods allowed)");
        for (strategy, [current, misscheduled, updated, unavailable], cause) in [
            (rolling(1.into()), [10, 0, 10, 0], String::new()),
            (rolling(1.into()), [9, 1, 10, 0], "not enough scheduled pods (9/10)".into()),
            (rolling(1.into()), [10, 1, 10, 1], "misscheduled pods found (1)".into()),
            (rolling(1.into()), [10, 0, 10, 1], "too many unavailable pods found (1/10)".into()),
            (rolling(1.into()), [10, 0, 5, 1], String::new()),
            (rolling(1.into()), [10, 0, 5, 2], too_many(2, 1)),
            (rolling("29%".into()), [10, 0, 5, 2], String::new()),
            (rolling("29%".into()), [10, 0, 5, 3], too_many(3, 2)),
            (json!({"type": "OnDelete"}), [10, 0, 5, 1], too_many(1, 0)),
        ] {
            let status = json!({
                "desiredNumberScheduled": 10,
                "currentNumberScheduled": current,
                "numberMisscheduled": misscheduled,
                "updatedNumberScheduled": updated,
                "numberUnavailable": unavailable,
            });
            assert_eq!(judge::<DaemonSet>(json!({"updateStrategy": strategy}), status), unhealthy("daemonSet", &cause));
        }
    }
}

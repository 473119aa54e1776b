//! The built-in checks.

mod expr;
mod http;
mod workload;

use super::Finding;
use crate::Registry;

pub(super) fn register(registry: Registry) -> Registry {
    registry
        .health_check::<workload::Workload<workload::Deployment>>("deployment")
        .health_check::<workload::Workload<workload::StatefulSet>>("statefulSet")
        .health_check::<workload::Workload<workload::DaemonSet>>("daemonSet")
        .health_check::<expr::ExprCheck>("expr")
        .health_check::<http::HttpCheck>("http")
}

/// Such as `deployment "web" in namespace "shop"`.
fn describe(kind: &str, name: &str, namespace: Option<&str>) -> String {
    format!("{kind} {name:?}{}", namespace.map(|name| format!(" in namespace {name:?}")).unwrap_or_default())
}

fn not_found(kind: &str, name: &str, namespace: Option<&str>) -> Finding {
    Finding::unhealthy(format!("{} not found", describe(kind, name, namespace)))
}

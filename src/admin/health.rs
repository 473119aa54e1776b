//! `/healthz`, `/livez` and `/readyz`, in the format of Kubernetes' own components.

use std::collections::BTreeSet;

use axum::{
    Router,
    extract::{Path, Query, State},
    routing::get,
};
use http::StatusCode;

use super::{Phase, Status};
use crate::manager::Instance;

/// A name, and the problem if it fails.
pub(super) type Check = (String, Option<String>);
type Parameters = Vec<(String, String)>;

/// Reasons name resources and quote the API server, which is not for every caller.
#[derive(Clone, Copy)]
pub(super) enum Reasons {
    Given,
    Withheld,
}

pub(super) fn routes(reasons: Reasons) -> Router<Instance> {
    ["healthz", "livez", "readyz"].into_iter().fold(Router::new(), |router, probe| {
        let all = move |State(instance): State<Instance>, Query(parameters): Query<Parameters>| async move {
            answer(probe, &checks(probe, &instance, reasons).await, &parameters)
        };
        let one = move |State(instance): State<Instance>, Path(name): Path<String>| async move {
            match checks(probe, &instance, reasons).await.into_iter().find(|(known, _)| *known == name) {
                Some((_, None)) => (StatusCode::OK, "ok".to_owned()),
                Some((_, Some(why))) => (StatusCode::INTERNAL_SERVER_ERROR, format!("internal server error: {why}\n")),
                None => (StatusCode::NOT_FOUND, "no such check\n".to_owned()),
            }
        };
        router.route(&format!("/{probe}"), get(all)).route(&format!("/{probe}/{{*name}}"), get(one))
    })
}

async fn checks(probe: &str, instance: &Instance, reasons: Reasons) -> Vec<Check> {
    let mut checks = if probe == "readyz" { readiness(&Status::of(instance).await) } else { liveness(instance) };
    for problem in checks.iter_mut().filter_map(|(_, problem)| problem.as_mut()) {
        *problem = match reasons {
            Reasons::Given => crate::transport::excerpt(problem, 500),
            Reasons::Withheld => "reason withheld".into(),
        };
    }
    checks
}

/// These pass whenever the one thread is free to answer. A watcher that crashes is started again, and a leader that
/// cannot renew steps down by its own clock, so neither needs the process killed.
fn liveness(instance: &Instance) -> Vec<Check> {
    let view = instance.view();
    let election = instance.leases().first().map(|_| "leaderElection");
    let watchers = view.watchers.iter().flatten().map(|watcher| &*watcher.spec.name);
    ["ping"].into_iter().chain(election).chain(watchers).map(|name| (name.to_owned(), None)).collect()
}

pub(super) fn readiness(status: &Status) -> Vec<Check> {
    let when = |fails: bool, problem: &str| fails.then(|| problem.to_owned());
    let mut checks = vec![
        ("startup".into(), when(status.phase == Phase::Starting, "waiting for the API server or the state")),
        ("shutdown".into(), when(status.phase == Phase::Stopping, "stopping")),
    ];
    // A standby is ready: a rolling update would otherwise wait for it for ever.
    let lease_problem = status.leases.iter().find_map(|lease| lease.problem.clone());
    checks.extend((!status.leases.is_empty()).then(|| ("leaderElection".into(), lease_problem)));
    checks.extend(status.restarting.iter().map(|name| (name.clone(), Some("restarting".into()))));
    for watcher in &status.watchers {
        let problem = watcher.problem.clone().or_else(|| watcher.state_error.clone());
        checks.push((watcher.name.clone(), problem.or_else(|| when(!watcher.listed, "not listed yet"))));
    }
    for (name, handler) in status.handlers() {
        if handler.gates_readiness {
            checks.push((name.clone(), when(handler.active && !handler.synced, "its first sync is not complete")));
        }
        checks
            .extend(handler.report.checks.iter().map(|(check, problem)| (format!("{name}/{check}"), problem.clone())));
    }
    checks
}

fn answer(probe: &str, checks: &[Check], parameters: &[(String, String)]) -> (StatusCode, String) {
    let values = |key: &'static str| parameters.iter().filter(move |(name, _)| name == key).map(|(_, value)| value);
    let mut excluded: BTreeSet<_> = values("exclude").map(|name| name.trim()).collect();
    let (mut lines, mut failed) = (String::new(), false);
    for (name, problem) in checks {
        lines += &match problem {
            _ if excluded.remove(name.as_str()) => format!("[+]{name} excluded: ok\n"),
            None => format!("[+]{name} ok\n"),
            Some(problem) => {
                failed = true;
                format!("[-]{name} failed: {problem}\n")
            }
        };
    }
    if !excluded.is_empty() {
        let unknown: Vec<_> = excluded.iter().map(|name| format!("{name:?}")).collect();
        lines += &format!("warn: some health checks cannot be excluded: no matches for {}\n", unknown.join(","));
    }
    match (failed, values("verbose").next()) {
        (true, _) => (StatusCode::INTERNAL_SERVER_ERROR, format!("{lines}{probe} check failed\n")),
        (false, Some(_)) => (StatusCode::OK, format!("{lines}{probe} check passed\n")),
        (false, None) => (StatusCode::OK, "ok".into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{
        engine::{HandlerStatus, WatcherStatus},
        handler::Report,
    };

    fn failing(handler: HandlerStatus) -> Vec<String> {
        let handlers = vec![HandlerStatus { name: "h".into(), ..handler }];
        let watchers = vec![WatcherStatus { name: "w".into(), listed: true, handlers, ..Default::default() }];
        let checks = readiness(&Status { phase: Phase::Running, watchers, ..Default::default() });
        checks.into_iter().filter_map(|(name, problem)| problem.map(|_| name)).collect()
    }

    #[test]
    fn only_a_gating_handler_that_runs_here_is_waited_for() {
        let handler =
            |gates_readiness, active, synced| HandlerStatus { gates_readiness, active, synced, ..Default::default() };
        assert_eq!(failing(handler(true, true, false)), ["w/h"]);
        for ready in [handler(true, true, true), handler(true, false, false), handler(false, true, false)] {
            assert!(failing(ready).is_empty());
        }
    }

    #[test]
    fn handlers_add_checks() {
        let checks = vec![("disk".into(), Some("full".into())), ("dir".into(), None)];
        let report = Report { checks, ..Default::default() };
        assert_eq!(failing(HandlerStatus { report, ..Default::default() }), ["w/h/disk"]);
    }
}

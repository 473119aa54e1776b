use serde_json::json;
use testkit::{ControlPlane, ControllerManager, Fault, Proxy, Receiver, Reply, Request, Signal};

use super::{GAP, LEASE, LONG, SHORT, Stage, all_events};
use crate::support::{app, under_generated_rbac};

const LOST: &str = "lost the Lease";

fn is_about_leases(request: &Request) -> bool {
    request.plural() == Some("leases")
}

#[tokio::test]
async fn a_clean_stop_wakes_the_standby_which_replays_nothing() {
    let (cluster, stage) = (ControlPlane::shared().await, Stage::with(&["old"]).await);
    let app = under_generated_rbac(cluster, app(stage.config(LONG, "")).await).await;
    let leader = app.run();
    leader.wait_for("added", "old").await;
    let first = stage.spec().await;

    // It polls too rarely to matter, so only its watch can tell it.
    let proxy = Proxy::start(cluster).await;
    let sleepy = stage.config("leaseDuration: 30m, renewDeadline: 20m, retryPeriod: 10m", "");
    let standby = crate::support::app(sleepy).await.kubeconfig(proxy.kubeconfig()).run();
    stage.warm(&standby).await;
    let renewed = stage.spec().await;
    assert_eq!((&renewed["acquireTime"], &renewed["leaseTransitions"]), (&first["acquireTime"], &json!(0)));
    assert_eq!(proxy.count(Request::is_write), 0);

    assert_eq!(leader.terminate().await, 0);
    assert_eq!(all_events(&standby, &stage.maps).await, [""; 0]);
    assert!(!standby.log().contains(GAP) && !leader.log().contains("WARN"), "{}{}", leader.log(), standby.log());
    let taken = stage.spec().await;
    assert_eq!((&taken["leaseTransitions"], &taken["leaseDurationSeconds"]), (&json!(1), &json!(1800)));
    assert!(taken["acquireTime"] != first["acquireTime"] && taken["holderIdentity"] != first["holderIdentity"]);
}

#[tokio::test]
async fn c8_a_leader_that_cannot_renew_starts_no_handler_until_it_leads_again() {
    let stall = async |fault: Fault| {
        let (stage, proxy) = (Stage::with(&["old"]).await, Proxy::start(ControlPlane::shared().await).await);
        let run = app(stage.config(SHORT, "")).await.kubeconfig(proxy.kubeconfig()).run();
        run.wait_for("added", "old").await;
        let rule = proxy.inject(is_about_leases, fault);
        run.wait_log(LOST).await;
        stage.maps.create("late", json!({})).await;
        rule.wait_hits(rule.hits() + 2).await;
        assert_eq!(run.summary(), ["added old"]);

        proxy.heal();
        assert_eq!(all_events(&run, &stage.maps).await, ["added late", "added old"]);
        assert!(!run.log().contains(GAP));
    };
    // kube would retry a 503 within one call, for longer than a lease.
    tokio::join!(stall(Fault::Hang), stall(Fault::status(503)));
}

#[tokio::test]
async fn c8_a_frozen_leader_wakes_as_a_standby() {
    let stage = Stage::with(&["old"]).await;
    let leader = app(stage.config(SHORT, "")).await.run();
    leader.wait_for("added", "old").await;
    let standby = app(stage.config(LONG, "")).await.run();
    stage.warm(&standby).await;

    leader.signal(Signal::SIGSTOP);
    stage.maps.create("meanwhile", json!({})).await;
    standby.wait_for("added", "meanwhile").await;
    leader.signal(Signal::SIGCONT);
    leader.wait_log(LOST).await;
    leader.wait_log("leader=").await;
    stage.warm(&leader).await;
    assert_eq!(leader.summary(), ["added old"]);

    standby.terminate().await;
    assert_eq!(all_events(&leader, &stage.maps).await, ["added old"]);
}

#[tokio::test]
async fn a_call_ends_with_its_term() {
    let (stage, receiver) = (Stage::with(&["slow"]).await, Receiver::start().await);
    receiver.respond_in_turn([Reply::hang(), Reply::ok()]);
    let handlers = format!("handlers: [{{type: webhook, url: '{}', timeout: 10m}}]", receiver.url());
    let run = app(stage.config(LONG, &handlers)).await.run();
    let first = receiver.wait_request(|_| true).await;

    stage.leases.patch(LEASE, json!({"spec": {"holderIdentity": "rival", "leaseDurationSeconds": 1}})).await;
    run.wait_log("someone else has taken it").await;
    assert_eq!(receiver.wait_requests(2, |_| true).await[1].body, first.body);
}

#[tokio::test]
async fn c9_expiry_runs_on_our_own_clock() {
    let stage = Stage::with(&["a"]).await;
    let renewed = |hours: i64| {
        let time = jiff::Timestamp::now() + jiff::SignedDuration::from_hours(hours);
        json!({"spec": {"holderIdentity": "rival", "leaseDurationSeconds": 600, "renewTime": format!("{time:.6}")}})
    };
    stage.leases.create(LEASE, renewed(-1)).await;
    let proxy = Proxy::start(ControlPlane::shared().await).await;
    let hasty = stage.config("leaseDuration: 2s, renewDeadline: 1900ms, retryPeriod: 100ms", "");
    let run = app(hasty).await.kubeconfig(proxy.kubeconfig()).run();
    for round in 1..=5 {
        proxy.wait_requests(3 * round, |request| is_about_leases(request) && request.is_get()).await;
        stage.leases.patch(LEASE, renewed(-1)).await;
    }
    assert_eq!((proxy.count(Request::is_write), run.line_count()), (0, 0));

    let mut last = renewed(1);
    last["spec"]["leaseDurationSeconds"] = 2.into();
    let stopped = std::time::Instant::now();
    stage.leases.patch(LEASE, last).await;
    run.wait_for("added", "a").await;
    assert!((proxy.wait_request(Request::is_write).await.at - stopped).as_secs() >= 2);
}

#[tokio::test]
async fn it_shares_a_lease_with_kube_controller_manager() {
    let stage = Stage::with(&["a"]).await;
    let app = app(stage.config(LONG, "")).await;
    let first = app.run();
    first.wait_for("added", "a").await;
    let ours = stage.spec().await["holderIdentity"].take();

    let namespace = format!("--leader-elect-resource-namespace={}", stage.leases.namespace.as_deref().unwrap());
    let arguments = [
        "--controllers=ttl-controller",
        "--leader-elect=true",
        "--leader-elect-resource-name=crwatcher",
        &namespace,
        "--leader-elect-lease-duration=4s",
        "--leader-elect-renew-deadline=3900ms",
        "--leader-elect-retry-period=200ms",
        "--vmodule=leaderelection=4",
    ];
    let rival = ControllerManager::start(ControlPlane::shared().await, &arguments).await;
    rival.wait_logs(&format!("lock is held by {} and has not yet expired", ours.as_str().unwrap()), 2).await;
    first.terminate().await;
    rival.wait_log("successfully acquired lease").await;

    let second = app.run();
    let theirs = stage.spec().await["holderIdentity"].take();
    assert!(second.wait_log("standing by").await.contains(theirs.as_str().unwrap()));
    stage.renewals(3).await;
    assert_eq!(second.line_count(), 0);
    rival.kill().await;
    second.wait_for("added", "a").await;
    assert_eq!(stage.spec().await["leaseTransitions"], 2);
}

#[tokio::test]
async fn migrating_watchers_run_under_the_second_lock_or_never() {
    let stage = Stage::with(&["a"]).await;
    let held = json!({"spec": {"holderIdentity": "rival", "leaseDurationSeconds": 600}});
    let free = json!({"spec": {"holderIdentity": ""}});
    stage.leases.create(LEASE, held.clone()).await;
    let leaders = "[{name: ours, component: crwatcher}, {name: anyones, component: '*'}, \
                   {name: route, component: kube-controller-manager}]";
    let entries =
        ["unlisted", "ours", "anyones", "route"].map(|name| format!("{{name: {name}, {}}}", stage.maps.yaml()));
    let election = stage.election(&format!("{LONG}, migration: {{leaderName: second, controllerLeaders: {leaders}}}"));
    let app = app(format!("{election}watchers: [{}]", entries.join(", "))).await;
    let run = under_generated_rbac(ControlPlane::shared().await, app).await.run();
    let watchers = || {
        let mut names: Vec<_> =
            run.events().iter().map(|event| event["watcher"].as_str().unwrap().to_owned()).collect();
        names.sort();
        names
    };
    run.wait_logs("first sync complete", 3).await;
    run.wait_log("standing by").await;
    assert_eq!(stage.leases.try_get("second").await, None);

    stage.leases.create("second", held.clone()).await;
    run.wait_logs("standing by", 2).await;
    stage.leases.patch(LEASE, free.clone()).await;
    run.wait_events(1).await;
    stage.renewals(2).await;
    assert_eq!(watchers(), ["unlisted"]);

    stage.leases.patch("second", free).await;
    run.wait_events(3).await;
    assert_eq!(watchers(), ["anyones", "ours", "unlisted"]);
    assert!(run.wait_log("another component runs it").await.contains("route"));

    stage.leases.patch(LEASE, held).await;
    run.wait_log("the main Lease is lost").await;
}

#[tokio::test]
async fn run_once_takes_the_lease_and_gives_it_back() {
    let stage = Stage::with(&["a"]).await;
    let app = app(stage.config(LONG, "")).await;
    let run = app.run_with(&["--once"]);
    assert_eq!((run.wait_exit().await, run.summary()), (0, vec!["added a".to_owned()]));
    assert_eq!(stage.spec().await["holderIdentity"], "");

    stage.leases.patch(LEASE, json!({"spec": {"holderIdentity": "rival", "leaseDurationSeconds": 600}})).await;
    let run = app.run_with(&["--once", "--deadline=1s"]);
    assert_eq!((run.wait_exit().await, run.line_count()), (1, 0));
}

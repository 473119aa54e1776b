use serde_json::json;
use testkit::{Authority, ControlPlane, Crd, Proxy, Receiver, Reply, eventually, http_client, unique};

use super::{Admin, entry, get, json, wait_status};
use crate::support::{app, configmaps, data, under_generated_rbac, watcher};

#[tokio::test]
async fn health_has_kubernetes_wire_format_and_only_readiness_fails() {
    let (cluster, admin, crd) = (ControlPlane::shared().await, Admin::new(), Crd::unique());
    let entries = entry(&configmaps().await, "name: maps") + &entry(&crd.resource(cluster), "name: later");
    let run = app(format!("{}watchers:\n{entries}", admin.yaml())).await.run();
    assert_eq!(admin.wait("/readyz?exclude=later", 200).await, "ok");

    let failed = "[+]startup ok\n[+]shutdown ok\n[-]later failed: reason withheld\n[+]maps ok\nreadyz check failed\n";
    let excluded = "[+]startup ok\n[+]shutdown ok\n[+]later excluded: ok\n[+]maps ok\n\
                    warn: some health checks cannot be excluded: no matches for \"x\"\nreadyz check passed\n";
    for (path, status, body) in [
        ("/readyz", 500, failed),
        ("/readyz?verbose&exclude=later&exclude=x", 200, excluded),
        ("/readyz/maps", 200, "ok"),
        ("/readyz/later", 500, "internal server error: reason withheld\n"),
        ("/readyz/x", 404, "no such check\n"),
        ("/healthz", 200, "ok"),
        ("/healthz?verbose", 200, "[+]ping ok\n[+]later ok\n[+]maps ok\nhealthz check passed\n"),
        ("/livez?verbose=1", 200, "[+]ping ok\n[+]later ok\n[+]maps ok\nlivez check passed\n"),
    ] {
        assert_eq!(get(&admin.listen, path).await, (status, body.to_owned()), "{path}");
    }
    eventually("the reason", async || get(&admin.local, "/readyz").await.1.contains("is its CRD installed?")).await;
    cluster.install(&crd).await;
    admin.wait("/readyz", 200).await;
    assert_eq!(run.terminate().await, 0);
}

#[tokio::test]
async fn readiness_waits_for_files_and_never_for_a_webhook() {
    let (maps, admin, receiver) = (configmaps().await, Admin::new(), Receiver::start().await);
    receiver.respond(|_| Reply::hang());
    maps.create("a", data(1)).await;
    let handlers = json!([{"type": "webhook", "url": receiver.url()}, {"type": "file", "dir": "out"}]);
    let app = app(admin.yaml() + &watcher(&maps, &format!("name: maps, handlers: {handlers}"))).await;
    let _run = app.run();
    assert!(admin.wait("/readyz?verbose", 200).await.contains("[+]maps/file ok\n"));
    assert!(app.path(format!("out/{}/a/n", maps.namespace.as_ref().unwrap())).exists());
    admin.wait_metric(r#"crwatcher_in_flight_calls{watcher="maps",handler="webhook"} 1"#).await;
}

#[tokio::test]
async fn w2_a_stalled_watcher_shows_and_an_idle_one_stays_healthy() {
    let (maps, proxy) = (configmaps().await, Proxy::start(ControlPlane::shared().await).await);
    let (stalling, idle) = (Admin::new(), Admin::new());
    let stalled_app = app(stalling.yaml() + &watcher(&maps, "name: maps")).await.kubeconfig(proxy.kubeconfig());
    let _runs = [stalled_app.run(), app(idle.yaml() + &watcher(&maps, "name: maps")).await.run()];
    for admin in [&stalling, &idle] {
        admin.wait("/readyz", 200).await;
    }
    let progress = async |admin: &Admin| -> f64 {
        let metrics = get(&admin.listen, "/metrics").await.1;
        let line = metrics.lines().find(|line| line.starts_with("crwatcher_last_progress_timestamp_seconds{"));
        line.unwrap().rsplit(' ').next().unwrap().parse().unwrap()
    };
    proxy.stall_new();
    proxy.silence();
    let began = progress(&idle).await;

    assert!(stalling.wait("/readyz", 500).await.contains("[-]maps failed"));
    assert!(get(&stalling.local, "/readyz").await.1.contains("[-]maps failed: stalled"));
    assert_eq!(get(&stalling.listen, "/healthz").await.0, 200);
    stalling.wait_metric(r#"crwatcher_watch_healthy{watcher="maps"} 0"#).await;
    wait_status(&stalled_app, "maps: stalled").await;
    let stopped = progress(&stalling).await;
    eventually("the idle watch to prove itself", async || progress(&idle).await > began.max(stopped) + 1.0).await;
    assert_eq!(get(&idle.listen, "/readyz").await.0, 200);
    proxy.heal();
    stalling.wait("/readyz", 200).await;
}

#[tokio::test]
async fn leadership_shows_and_a_standby_is_ready_while_it_can_read_the_lease() {
    let (maps, admins) = (configmaps().await, [Admin::new(), Admin::new()]);
    let proxy = Proxy::start(ControlPlane::shared().await).await;
    let election = json!({"namespace": maps.namespace, "retryPeriod": "100ms"});
    let config = |admin: &Admin| format!("{}leaderElection: {election}\n{}", admin.yaml(), watcher(&maps, ""));
    let _leader = app(config(&admins[0])).await.run();
    admins[0].wait_metric(r#"crwatcher_leader{lease="crwatcher"} 1"#).await;

    let standby = app(config(&admins[1])).await.kubeconfig(proxy.kubeconfig());
    let _run = standby.run();
    wait_status(&standby, "standby on Lease crwatcher (held by ").await;
    admins[1].wait_metric(r#"crwatcher_leader{lease="crwatcher"} 0"#).await;
    assert!(admins[1].wait("/readyz?verbose", 200).await.contains("[+]leaderElection ok"));

    proxy.inject(|request| request.plural() == Some("leases"), testkit::Fault::status(403));
    assert!(admins[1].wait("/readyz", 500).await.contains("[-]leaderElection failed"));
    assert!(admins[1].wait("/healthz?verbose", 200).await.contains("[+]leaderElection ok"));
    proxy.heal();
    admins[1].wait("/readyz", 200).await;
}

#[tokio::test]
async fn metrics_count_and_are_the_documented_ones() {
    let (maps, admin, receiver) = (configmaps().await, Admin::new(), Receiver::start().await);
    receiver.respond(|request| Reply::status(if request.text().contains("unwanted") { 422 } else { 200 }));
    let handlers = json!([{"type": "webhook", "url": receiver.url()}]);
    let _run = app(admin.yaml() + &watcher(&maps, &format!("name: maps, handlers: {handlers}"))).await.run();
    admin.wait("/readyz", 200).await;
    maps.create("unwanted", data(1)).await;
    maps.create("a", data(1)).await;
    maps.delete("a").await;

    let hook = r#"watcher="maps",handler="webhook""#;
    let mut metrics = String::new();
    for line in [
        format!(r#"crwatcher_handler_results_total{{{hook},result="accepted"}} 2"#),
        format!(r#"crwatcher_handler_results_total{{{hook},result="rejected"}} 1"#),
        format!(r#"crwatcher_handler_duration_seconds_bucket{{{hook},le="+Inf"}} 3"#),
        format!("crwatcher_parked_events{{{hook}}} 1"),
        format!("crwatcher_backlog_events{{{hook}}} 1"),
        r#"crwatcher_events_total{watcher="maps",type="added"} 2"#.into(),
        r#"crwatcher_objects{watcher="maps"} 1"#.into(),
        "crwatcher_ready 1".into(),
    ] {
        metrics = admin.wait_metric(&line).await;
    }
    assert!(!metrics.contains("unwanted"));
    let names = |text: &'_ str, before: &str| -> std::collections::BTreeSet<String> {
        let name = |line: &str| Some(line.strip_prefix(before)?.split([' ', '`']).next()?.to_owned());
        text.lines().filter_map(name).collect()
    };
    assert_eq!(
        names(&metrics, "# TYPE crwatcher_"),
        names(include_str!("../../../docs/operating.md"), "| `crwatcher_")
    );
}

#[tokio::test]
async fn configz_is_local_only_hides_credentials_and_refuses_web_pages() {
    let (maps, admin, receiver) = (configmaps().await, Admin::new(), Receiver::start().await);
    let handlers = json!([
        {"type": "webhook", "url": format!("http://u:hunter2@{}/hunter2?k=hunter2", receiver.address()), "headers": {"X-A": "hunter2"}},
        {"type": "exec", "command": ["true", "--key=hunter2"], "env": {"A": "hunter2"}},
    ]);
    let _run = app(admin.yaml() + &watcher(&maps, &format!("name: maps, handlers: {handlers}"))).await.run();
    admin.wait("/readyz", 200).await;
    let shown = get(&admin.local, "/configz").await.1;
    assert!(!shown.contains("hunter2"), "{shown}");
    assert_eq!(json(&shown)["crwatcher.io"]["watchers"][0]["name"], "maps");
    for path in ["/configz", "/status", "/tail", "/confirm", "/retry"] {
        assert_eq!(get(&admin.listen, path).await.0, 404, "{path}");
    }

    for (name, value, status) in [
        ("host", "localhost:1234", 200),
        ("host", "[::1]:1234", 200),
        ("sec-fetch-site", "none", 200),
        ("host", "page.example", 403),
        ("host", "127.0.0.1.page.example", 403),
        ("origin", "http://localhost:3000", 403),
        ("origin", "null", 403),
        ("sec-fetch-site", "cross-site", 403),
    ] {
        let request =
            http_client().post(format!("http://{}/confirm", admin.local)).header(name, value).json(&json!({}));
        assert_eq!(request.send().await.unwrap().status(), status, "{name}: {value}");
    }
}

#[tokio::test]
async fn with_authorize_the_api_server_decides_who_reads_metrics() {
    let (cluster, admin, authority) = (ControlPlane::shared().await, Admin::new(), Authority::generate());
    let served = authority.issue("crwatcher");
    let section =
        json!({"listen": admin.listen, "tls": {"cert": served.cert_file, "key": served.key_file}, "authorize": true});
    let app = app(format!("admin: {section}\n{}", watcher(&configmaps().await, ""))).await;
    let run = under_generated_rbac(cluster, app).await.run();
    run.wait_synced().await;

    let (scraper, stranger) = (unique("scraper"), unique("stranger"));
    let rbac = |kind: &str| cluster.resource("rbac.authorization.k8s.io/v1", kind, &(kind.to_lowercase() + "s"));
    rbac("ClusterRole").create(&scraper, json!({"rules": [{"nonResourceURLs": ["/metrics"], "verbs": ["get"]}]})).await;
    let subjects = json!([{"kind": "ServiceAccount", "namespace": "default", "name": scraper}]);
    let binding = json!({"roleRef": {"kind": "ClusterRole", "name": scraper}, "subjects": subjects});
    rbac("ClusterRoleBinding").create(&scraper, binding).await;
    let status = async |path: &str, token: &str| {
        let request = authority.client(None).get(format!("https://{}{path}", admin.listen));
        if token.is_empty() { request } else { request.bearer_auth(token) }.send().await.unwrap().status().as_u16()
    };
    assert_eq!([status("/healthz", "").await, status("/readyz", "").await], [200, 200]);
    assert_eq!([status("/metrics", "").await, status("/metrics", "made-up").await], [401, 401]);
    assert_eq!(status("/metrics", &cluster.service_account("default", &stranger).await).await, 403);
    let token = cluster.service_account("default", &scraper).await;
    eventually("the scraper is let in", async || status("/metrics", &token).await == 200).await;
}

#[tokio::test]
async fn listeners_that_cannot_work_are_refused() {
    let (maps, taken) = (configmaps().await, Receiver::start().await);
    for (admin, code, cause) in [
        (json!({"listen": taken.address()}), 1, "admin.listen: cannot listen on"),
        (json!({"listen": "127.0.0.1:0", "authorize": true}), 2, "it needs `tls`"),
        (
            json!({"listen": "127.0.0.1:0", "tls": {"cert": "no.crt", "key": "no.key"}}),
            1,
            "cannot read PEM file no.crt",
        ),
    ] {
        let output = app(format!("admin: {admin}\n{}", watcher(&maps, ""))).await.run().output().await;
        assert!(output.code == code && output.stderr.contains(cause), "{output:?}");
    }
}

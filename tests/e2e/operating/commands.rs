use serde_json::json;
use testkit::{ControlPlane, Crwatcher, Process, Receiver, Reply, Signal};

use super::{Admin, ask, json, wait_status};
use crate::support::{BINARY, app, configmaps, data, watcher};

async fn tail(app: &Crwatcher, args: &[&str]) -> Process {
    let tail = app.spawn(&[&["tail"], args].concat());
    tail.wait_log("following").await;
    tail
}

#[tokio::test]
async fn status_shows_parked_events_and_retries_them() {
    let (maps, receiver) = (configmaps().await, Receiver::start().await);
    receiver.respond(|_| Reply::status(422).body("size is missing\x1b[2J"));
    maps.create("a", data(1)).await;
    let handlers = json!([{"type": "webhook", "name": "hook", "url": receiver.url()}, {"type": "stdout"}]);
    let app = app(watcher(&maps, &format!("name: maps, handlers: {handlers}"))).await;
    let run = app.run();

    let page = wait_status(&app, "Parked events").await;
    let row =
        |start: &str| page.lines().find(|line| line.starts_with(start)).unwrap().split_whitespace().collect::<Vec<_>>();
    assert_eq!((row("maps")[1], row("maps")[2]), ("watching", "1"), "{page}");
    assert_eq!((row("  hook")[1], row("  hook").last()), ("failing", Some(&"1")), "{page}");
    assert!(page.contains("/a, attempt 1:") && page.contains("size is missing") && !page.contains('\x1b'), "{page}");
    let status = json(&ask(&app, &["status", "-o", "json", "maps/hook"]).await);
    let handlers = status["watchers"][0]["handlers"].as_array().unwrap();
    assert!(handlers.len() == 1 && handlers[0]["stats"]["stuck"][0]["parked"] == true, "{status}");
    assert_eq!(status["rates"]["maps/hook"], 0.0);
    let typo = app.output(&["status", "maps/hok", "--retry"]).await;
    assert!(typo.code == 2 && typo.stderr.contains("did you mean `maps/hook`?"), "{typo:?}");

    let live = app.spawn(&["status", "--watch", "--json"]);
    live.wait_events(1).await;
    receiver.respond(|_| Reply::ok());
    assert_eq!(ask(&app, &["status", "--retry"]).await, "Events to be tried again: 1.\n");
    let after = live.wait_event(|status| status["watchers"][0]["handlers"][0]["stats"]["accepted"] == 1).await;
    assert!(after["rates"]["maps/hook"].as_f64().unwrap() > 0.0, "{after}");

    let script = r#"{ "$0" status --watch; echo "status $?" >&2; } | head -1"#;
    let piped = Process::spawn(app.command("sh").args(["-c", script, BINARY])).output().await;
    assert_eq!(piped.stderr, "status 0\n");
    assert_eq!(run.terminate().await, 0);
}

#[tokio::test]
async fn status_lists_deletions_that_wait_for_finalizers() {
    let maps = configmaps().await;
    maps.create("left", json!({"metadata": {"finalizers": ["crwatcher.io/maps.renamed"]}})).await;
    let handlers = json!([{"type": "exec", "command": ["sh", "-c", "! grep -q deletionTimestamp"], "finalizer": true}]);
    let app = app(watcher(&maps, &format!("name: maps, handlers: {handlers}"))).await;
    let _run = app.run();
    maps.wait("left", |map| map["metadata"]["finalizers"][1].is_string()).await;
    maps.delete("left").await;
    let page = wait_status(&app, "/left waits for a clean-up that fails").await;
    assert!(page.contains("/left waits for crwatcher.io/maps.renamed, which no handler holds"), "{page}");
    assert_eq!(page.matches("which no handler holds").count(), 1, "{page}");
}

#[tokio::test]
async fn tail_shows_diffs_and_results_and_masks_secrets() {
    let cluster = ControlPlane::shared().await;
    let secrets = cluster.secrets(&cluster.namespace().await);
    let script = "grep aHVudGVyMw >&2 && exit 65; exit 0";
    let handlers = json!([{"type": "exec", "command": ["sh", "-c", script], "secrets": "reveal"}]);
    let app = app(watcher(&secrets, &format!("name: keys, handlers: {handlers}"))).await;
    let run = app.run();
    run.wait_synced().await;
    let (text, whole, failed) =
        (tail(&app, &["--object", "a"]).await, tail(&app, &["-o", "json"]).await, tail(&app, &["--failed"]).await);
    secrets.create("b", json!({})).await;
    secrets.create("a", json!({"stringData": {"key": "hunter2", "same": "x"}})).await;
    whole.wait_events(2).await;
    secrets.patch("a", json!({"stringData": {"key": "hunter3"}, "metadata": {"annotations": {"n": "\u{9b}2J"}}})).await;
    let refused = whole.wait_event(|line| line["error"].is_string()).await;
    assert!(refused["handler"] == "exec" && refused["event"]["type"] == "updated", "{refused}");
    for (tail, lines) in [(&text, 2), (&failed, 1)] {
        tail.wait_until("its lines", || tail.line_count() >= lines).await;
    }

    assert_eq!(run.terminate().await, 0);
    for tail in [&text, &whole, &failed] {
        let output = tail.output().await;
        assert!(
            output.code == 0 && !output.stdout.contains("hunter") && !output.stdout.contains("aHVudGVy"),
            "{output:?}"
        );
    }
    let lines = text.lines_from(0);
    assert!(lines[0].contains("added   keys/exec") && lines[0].ends_with("/a  ok"), "{lines:?}");
    assert!(lines[1].contains("data.key: \"masked//") && lines[1].contains("  failed: "), "{lines:?}");
    assert!(!lines[1].contains("data.same") && !lines[1].contains('\u{9b}'), "{lines:?}");
    assert!(failed.lines_from(0).iter().all(|line| line.contains("failed: ")));
}

#[tokio::test]
async fn a_stopped_tail_delays_no_delivery_and_says_what_it_missed() {
    let maps = configmaps().await;
    let app = app(watcher(
        &maps,
        &format!("resync: 100ms, handlers: {}", {
            let handler = |n| json!({"type": "stdout", "format": "text", "name": format!("h{n}")});
            (0..32).map(handler).collect::<serde_json::Value>()
        }),
    ))
    .await;
    let run = app.run();
    run.wait_synced().await;
    let tail = tail(&app, &[]).await;
    tail.signal(Signal::SIGSTOP);
    for name in ["a", "b", "c", "d"] {
        maps.create(name, data("x".repeat(2000))).await;
    }
    run.wait_until("more than any buffer holds", || run.line_count() > 2500).await;
    tail.signal(Signal::SIGCONT);
    tail.wait_log("fell behind, and skipped").await;
}

#[tokio::test]
async fn commands_find_the_instance_or_say_what_to_do() {
    let (maps, admin) = (configmaps().await, Admin::new());
    let (plain, listening) = (app(watcher(&maps, "")).await, app(admin.yaml() + &watcher(&maps, "name: far")).await);
    let refusal = async |app: &Crwatcher, args: &[&str], code, cause: &str| {
        let output = app.output(args).await;
        assert!(output.code == code && output.stderr.contains(cause), "{args:?}: {output:?}");
    };
    for command in ["status", "tail", "confirm"] {
        refusal(&plain, &[command], 1, "Give the same -c as `crwatcher run`").await;
    }
    refusal(&listening, &["status"], 1, &format!("nothing answers at {}", admin.local)).await;

    let runs = [plain.run(), plain.run(), listening.run()];
    for run in &runs {
        run.wait_synced().await;
    }
    refusal(&plain, &["confirm"], 2, "choose one with --pid").await;
    assert_eq!(ask(&plain, &["confirm", "--pid", &runs[1].pid().to_string()]).await, "Nothing is held.\n");
    refusal(&plain, &["status", "--address", &admin.listen], 1, "`admin.listen` will not do").await;
    plain.write("copy.yaml", admin.yaml());
    let file = listening.path("watchers.yaml");
    for way in [["--address", &admin.local], ["-c", "copy.yaml"], ["-c", file.to_str().unwrap()]] {
        assert!(ask(&plain, &["status", way[0], way[1]]).await.contains("\nfar "), "{way:?}");
    }
}

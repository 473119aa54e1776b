use nix::{sys::signal::kill, unistd::Pid};
use serde_json::{Value, json};
use testkit::{ControlPlane, Crd, Process, Signal};

use super::{BINARY, configmaps, deliver_all, is_alive, lines, watching};
use crate::support::children;

#[tokio::test]
async fn a_hook_gets_the_event_its_identity_and_whole_arguments() {
    let (maps, text) = (configmaps([""; 0]).await, "a b; $(touch x) 'c'");
    let object = maps.create("a", json!({"data": {"text": text}})).await;
    let handler = json!({"type": "exec", "command": ["./hook", "${object.data.text}", 7], "env": {"TEXT": "${object.data.text}"}});
    let app = watching(&maps, json!([handler])).await;
    app.script(
        "hook",
        r#"cat >event; env >env; printf '%s\n' "$@" >arguments; echo to stdout; printf 'to\033[2J stderr' >&2"#,
    );
    let output = deliver_all(&app).await;

    let event: Value = lines(&app, "event")[0].parse().unwrap();
    assert_eq!((&event["type"], &event["object"]["data"]), (&json!("added"), &object["data"]));
    assert_eq!(lines(&app, "arguments"), [text, "7"]);
    for (variable, value) in [
        ("TEXT", text),
        ("CRWATCHER_EVENT_ID", event["id"].as_str().unwrap()),
        ("CRWATCHER_EVENT_TYPE", "added"),
        ("CRWATCHER_EVENT_CAUSE", "list"),
        ("CRWATCHER_WATCHER", "things"),
        ("CRWATCHER_HANDLER", "exec"),
        ("CRWATCHER_API_VERSION", "v1"),
        ("CRWATCHER_KIND", "ConfigMap"),
        ("CRWATCHER_NAMESPACE", maps.namespace.as_deref().unwrap()),
        ("CRWATCHER_NAME", "a"),
        ("CRWATCHER_UID", object["metadata"]["uid"].as_str().unwrap()),
        ("CRWATCHER_RESOURCE_VERSION", object["metadata"]["resourceVersion"].as_str().unwrap()),
    ] {
        assert!(lines(&app, "env").contains(&format!("{variable}={value}")), "{variable}");
    }
    assert_eq!(output.stdout, "");
    assert!(output.stderr.contains("to stdout") && output.stderr.contains(r"to\u{1b}[2J stderr"), "{}", output.stderr);
}

#[tokio::test]
async fn status_65_parks_and_any_other_retries() {
    let app = watching(&configmaps(["bad", "flaky"]).await, json!([{"type": "exec", "command": ["./hook"]}])).await;
    let hook = r#"
        echo "$CRWATCHER_EVENT_ID" >>"$CRWATCHER_NAME"
        [ "$CRWATCHER_NAME" = bad ] && { echo no size >&2; exit 65; }
        [ "$(wc -l <flaky)" -eq 3 ]"#;
    app.script("hook", hook);
    let run = app.run();
    assert!(run.wait_log("parked").await.contains("`./hook` exited with status 65: no size"));
    run.wait_log("accepted after 2 failed attempts").await;
    let ids = lines(&app, "flaky");
    assert_eq!((ids.iter().filter(|id| **id == ids[0]).count(), lines(&app, "bad").len()), (3, 1));
}

#[tokio::test]
async fn a_missing_or_broken_command_is_named_and_its_events_wait() {
    let app = watching(&configmaps(["a"]).await, json!([{"type": "exec", "command": ["./hook"]}])).await;
    let run = app.run();
    run.wait_logs("hook does not exist", 2).await;
    let windows = app.script("windows", "");
    app.write("windows", "#!/bin/sh\r\ntrue\r\n");
    std::fs::rename(windows, app.path("hook")).unwrap();
    run.wait_log("CRLF").await;
    std::fs::rename(app.script("fixed", "true"), app.path("hook")).unwrap();
    run.wait_log("accepted after").await;
}

#[tokio::test]
async fn stdout_can_set_the_status_and_ask_for_another_call() {
    let things = ControlPlane::shared().await.install(&Crd::unique().with_status()).await;
    things.create("a", json!({})).await;
    let app = watching(&things, json!([{"type": "exec", "command": ["./hook"], "status": true}])).await;
    let hook = r#"
        if [ "$CRWATCHER_EVENT_CAUSE" = resync ]; then printf '{\n  "status": {"phase": "Ready"}\n}\n'
        else echo working; echo '{"requeueAfterSeconds": 0.1}'; fi"#;
    app.script("hook", hook);
    let _run = app.run();
    things.wait("a", |object| object["status"]["phase"] == "Ready").await;
}

#[tokio::test]
async fn h4_a_hung_hook_gets_term_then_kill_with_its_group_before_any_retry() {
    let handler = json!({"type": "exec", "command": ["./hook"], "timeout": "3s", "retry": {"initial": "1ms"}});
    let app = watching(&configmaps(["obeys", "ignores", "leaves"]).await, json!([handler])).await;
    let hook = r#"
        me=$CRWATCHER_NAME
        if [ -e "$me.pids" ]; then
          for pid in $(cat "$me.pids"); do grep -qs . "/proc/$pid/cmdline" && echo "$me" >>overlaps; done
          exit 0
        fi
        case $me in
          obeys) sleep 120 & trap 'echo obeys >>terms; exit' TERM ;;
          ignores) trap '' TERM; sleep 120 & trap 'echo ignores >>terms' TERM ;;
          leaves) trap '' TERM; sleep 120 & trap 'echo leaves >>terms; exit' TERM ;;
        esac
        printf '%s\n' $$ $! >"$me.pids"
        wait; wait"#;
    app.script("hook", hook);
    let output = deliver_all(&app).await;
    assert_eq!(output.stderr.matches("`./hook` timed out after 3s").count(), 3, "{}", output.stderr);
    assert_eq!((lines(&app, "terms").len(), lines(&app, "overlaps")), (3, vec![]));
    for name in ["obeys", "ignores", "leaves"] {
        assert!(!lines(&app, &format!("{name}.pids")).iter().any(|pid| is_alive(pid)), "{name}");
    }
}

#[tokio::test]
async fn h5_as_pid_1_orphans_are_reaped_and_exit_codes_kept() {
    // Spread over five handlers, since each logs only so many failures at once.
    let handler =
        |index| json!({"type": "exec", "name": format!("h{index}"), "command": ["./hook"], "retry": {"initial": "1h"}});
    let maps = configmaps((0..40).map(|index| format!("m{index}"))).await;
    let app = watching(&maps, (0..5).map(handler).collect()).await;
    app.script("hook", "(sleep 0.2; echo >>orphans) & exit 3");
    let namespace = ["--pid", "--fork", "--kill-child", "--map-root-user"];
    let run = Process::spawn(app.command("unshare").args(namespace).args([BINARY, "run"]));

    run.wait_logs("`./hook` exited with status 3", 200).await;
    run.wait_until("the orphans have ended", || lines(&app, "orphans").len() == 200).await;
    let [init] = children(run.pid())[..] else { panic!("unshare has one child") };
    run.wait_until("no zombie is left", || matches!(children(init)[..], [worker] if children(worker).is_empty())).await;
    kill(Pid::from_raw(init), Signal::SIGTERM).unwrap();
    assert_eq!(run.wait_exit().await, 0);

    let wrong_call = Process::spawn(app.command("unshare").args(namespace).args([BINARY, "run", "-c", "missing"]));
    assert_eq!(wrong_call.wait_exit().await, 2);
}

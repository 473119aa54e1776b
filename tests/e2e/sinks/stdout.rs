use std::path::Path;

use nix::{sys::stat::Mode, unistd::mkfifo};
use serde_json::{Value, json};
use testkit::{Crwatcher, Process, Receiver, Resource};
use tokio::{
    io::{AsyncBufReadExt as _, AsyncReadExt as _, BufReader},
    net::unix::pipe,
};

use super::{BINARY, configmaps, deliver_all, name, watching};
use crate::support::Terminal;

fn run_into(app: &Crwatcher, target: &Path) -> Process {
    Process::spawn(app.command("sh").args(["-c", r#"exec "$0" run >"$1""#, BINARY]).arg(target))
}

fn fifo(app: &Crwatcher) -> pipe::Receiver {
    mkfifo(&app.path("out"), Mode::S_IRWXU).unwrap();
    pipe::OpenOptions::new().open_receiver(app.path("out")).unwrap()
}

/// Each is larger than a pipe.
async fn create_large(maps: &Resource, count: usize) {
    for index in 0..count {
        maps.create(&format!("large-{index}"), json!({"data": {"text": "x".repeat(100_000)}})).await;
    }
}

/// What a terminal shows for an add and an update.
async fn on_a_terminal(handler: Value, no_color: &str) -> String {
    let maps = configmaps(["a"]).await;
    let app = watching(&maps, json!([handler])).await.env("NO_COLOR", no_color);
    let terminal = Terminal::open();
    let run = run_into(&app, &terminal.path());
    run.wait_synced().await;
    maps.patch("a", json!({"data": {"size": "2\u{1b}[2J\u{9b}"}})).await;
    run.wait_until("two lines", || terminal.text().matches('\n').count() == 2).await;
    terminal.text()
}

#[tokio::test]
async fn a_terminal_gets_coloured_lines_with_the_changed_fields() {
    let shown = on_a_terminal(json!({"type": "stdout"}), "").await;
    assert!(shown.contains("\x1b[32madded") && shown.contains("data.size: \x1b[31m\"1\""), "{shown:?}");
    assert!(!shown.contains("\x1b[2J") && !shown.contains('\u{9b}') && !shown.contains("resourceVersion"), "{shown:?}");
}

#[tokio::test]
async fn no_color_and_format_are_honoured_on_a_terminal() {
    let plain = on_a_terminal(json!({"type": "stdout"}), "1").await;
    assert!(!plain.contains('\x1b') && plain.contains(r#"/a  data.size: "1" → "2"#), "{plain:?}");
    let json = on_a_terminal(json!({"type": "stdout", "format": "json"}), "").await;
    assert!(json.lines().all(|line| name(&serde_json::from_str(line).unwrap()) == "a"), "{json:?}");
}

#[tokio::test]
async fn a_file_gets_json_lines() {
    let app = watching(&configmaps(["a", "b"]).await, json!([{"type": "stdout"}])).await;
    let run = run_into(&app, &app.path("out"));
    run.wait_synced().await;
    assert_eq!(run.terminate().await, 0);
    let events: Vec<Value> = super::lines(&app, "out").iter().map(|line| line.parse().unwrap()).collect();
    assert_eq!(events.iter().map(name).collect::<Vec<_>>(), ["a", "b"]);
}

#[tokio::test]
async fn a_full_pipe_delays_no_other_handler_and_tears_no_line() {
    let (maps, receiver) = (configmaps(["a"]).await, Receiver::start().await);
    create_large(&maps, 5).await;
    let handlers = json!([
        {"type": "stdout", "name": "impatient", "timeout": "100ms"},
        {"type": "stdout", "name": "patient"},
        {"type": "webhook", "url": receiver.url()},
    ]);
    let app = watching(&maps, handlers).await;
    let pipe = fifo(&app);
    let run = run_into(&app, &app.path("out"));
    run.wait_log("timed out after 100ms").await;
    maps.create("late", json!({})).await;
    receiver.wait_request(|request| name(&request.json()) == "late").await;

    let (mut lines, mut counts) = (BufReader::new(pipe).lines(), std::collections::BTreeMap::new());
    while counts.len() < 7 || counts.values().any(|count| *count < 2) {
        let line = tokio::time::timeout(testkit::DEADLINE, lines.next_line()).await.unwrap().unwrap().unwrap();
        *counts.entry(name(&line.parse().expect("a whole event")).to_owned()).or_insert(0) += 1;
    }
}

#[tokio::test]
async fn a_closed_pipe_stops_quietly_and_loses_nothing() {
    let maps = configmaps(["read"]).await;
    let app = watching(&maps, json!([{"type": "stdout"}])).await.with_state();
    let mut pipe = fifo(&app);
    let run = run_into(&app, &app.path("out"));
    run.wait_synced().await;
    assert_eq!(pipe.read_u8().await.unwrap(), b'{');
    drop(pipe);

    maps.create("unread", json!({})).await;
    assert_eq!(run.wait_exit().await, 0);
    assert!(!run.log().contains("WARN") && !run.log().contains("ERROR"), "{}", run.log());
    assert_eq!(name(&deliver_all(&app).await.stdout.parse().unwrap()), "unread");
}

#[tokio::test]
async fn once_into_head_ends_quietly() {
    let maps = configmaps(["a"]).await;
    create_large(&maps, 3).await;
    let app = watching(&maps, json!([{"type": "stdout"}])).await;
    let script = r#"("$0" run --once --log-level warn; echo "status $?" >&2) | head -n 1"#;
    let output = Process::spawn(app.command("sh").args(["-c", script, BINARY])).output().await;
    assert_eq!((name(&output.stdout.parse().unwrap()), output.stderr.as_str()), ("a", "status 0\n"));
}

//! The commands that help to write a file: `check`, `init`, `rbac`, `schema`, `test` and `completions`.

mod bad_input;
mod cases;
mod check;
mod examples;
mod rbac;
mod starting;

use testkit::Crwatcher;

use crate::support::BINARY;

/// crwatcher with this watchers.yaml and no cluster.
fn offline(config: impl AsRef<[u8]>) -> Crwatcher {
    Crwatcher::new(BINARY).config(config)
}

#[track_caller]
fn assert_says(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}

/// Runs a command that must exit with `code`, and returns its stdout followed by its stderr.
async fn exits(app: &Crwatcher, code: i32, args: &[&str]) -> String {
    let output = app.output(args).await;
    let text = output.stdout + &output.stderr;
    assert_eq!(output.code, code, "{args:?}: {text}");
    text
}

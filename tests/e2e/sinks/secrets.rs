use base64::{Engine as _, engine::general_purpose::STANDARD};
use serde_json::json;
use testkit::{ControlPlane, Receiver, Reply};

use super::{lines, watching};

/// Long enough to be cut by every limit on what is quoted.
fn value(version: u8) -> String {
    format!("MARKER{version}-").repeat(600)
}

#[tokio::test]
async fn h6_revealed_values_that_hooks_and_webhooks_echo_stay_out_of_the_log() {
    let cluster = ControlPlane::shared().await;
    let secrets = cluster.secrets(&cluster.namespace().await);
    let apply = async |version| {
        let fields = json!({"metadata": {"namespace": secrets.namespace}, "stringData": {"password": value(version)}});
        cluster.apply_yaml(&secrets.object("db", fields).to_string()).await;
    };
    apply(1).await;
    let receiver = Receiver::start().await;
    receiver.respond(|request| match request.text().contains(r#""type":"added""#) {
        true => Reply::ok(),
        false => Reply::status(500).json(&json!({"cannot handle": request.text()})),
    });
    let plain = "${string(base64.decode(object.data.password))}";
    let handlers = json!([
        {"type": "stdout"},
        {"type": "webhook", "name": "masked", "url": format!("{}/masked", receiver.url())},
        {"type": "webhook", "name": "one", "url": receiver.url(), "secrets": "reveal"},
        {"type": "webhook", "name": "many", "url": receiver.url(), "secrets": "reveal", "batch": {}},
        {"type": "exec", "name": "hook", "command": ["./hook", plain], "secrets": "reveal"},
        {"type": "exec", "name": "server", "command": ["./server"], "mode": "longLived", "secrets": "reveal"},
    ]);
    let app = watching(&secrets, handlers).await.env("CRWATCHER_LOG", "trace");
    app.script("hook", r#"tee -a seen | tee /dev/stderr; echo "plain $1" >&2; [ "$CRWATCHER_EVENT_TYPE" = added ]"#);
    let server = r#"
        while read -r line; do
          printf '%s\n' "$line" | jq -c '{id, result: (if .old then "retry" else "ok" end), message: .object.data.password}'
          printf 'late %s\n' "$line" | tee /dev/stderr
        done"#;
    app.script("server", server);
    let run = app.run();
    run.wait_synced().await;
    apply(2).await;
    for handler in ["masked", "one", "many", "hook", "server"] {
        run.wait_log(&format!("handler={handler} object={}/db attempt=2", secrets.namespace.as_ref().unwrap())).await;
    }
    assert_eq!(run.terminate().await, 0);

    let encoded = [1, 2].map(|version| STANDARD.encode(value(version)));
    let (masked, revealed): (Vec<_>, Vec<_>) = receiver.requests().into_iter().partition(|sent| sent.path == "/masked");
    assert!(revealed.iter().all(|request| request.text().contains(&encoded[0])));
    assert!(lines(&app, "seen")[1].contains(&encoded[1]));
    assert!(run.log().contains("plain ***") && run.log().contains(r#""password":"***""#), "{}", run.log());
    let shown = [run.log(), run.stdout(), masked.iter().map(|request| request.text()).collect()].concat();
    for piece in ["MARKER", &encoded[0][..8], &encoded[1][..8]] {
        assert!(!shown.contains(piece), "{piece} in {shown}");
    }
}

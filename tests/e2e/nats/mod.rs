//! The nats handler, against a real nats-server.

mod auth;

use async_nats::{
    ConnectOptions,
    jetstream::{self, message::StreamMessage, stream},
};
use serde_json::{Value, json};
use testkit::{ControlPlane, Crwatcher, Nats, Resource, Signal, eventually};

use crate::support::{self, BINARY, configmaps, data};

/// The stream `EVENTS`, which takes `k8s.>`.
struct Events(stream::Stream);

impl Events {
    async fn create(server: &Nats) -> Self {
        Self::create_with(server, ConnectOptions::new(), stream::Config::default()).await
    }

    async fn create_with(server: &Nats, options: ConnectOptions, config: stream::Config) -> Self {
        crwatcher::cluster::install_crypto_provider();
        let context = jetstream::new(options.connect(server.url()).await.unwrap());
        let config = stream::Config { name: "EVENTS".into(), subjects: vec!["k8s.>".into()], ..config };
        Self(context.create_stream(config).await.unwrap())
    }

    /// Counted from 1.
    async fn wait(&self, sequence: u64) -> (StreamMessage, Value) {
        let message = eventually("the stream has the message", async || self.0.get_raw_message(sequence).await).await;
        let body = serde_json::from_slice(&message.payload).unwrap();
        (message, body)
    }

    async fn count(&self) -> u64 {
        self.0.get_info().await.unwrap().state.messages
    }
}

async fn publishing(resource: &Resource, server: &Nats, keys: Value) -> Crwatcher {
    let mut handler = json!({"type": "nats", "url": server.url(), "subject": "k8s.x", "retry": {"max": "250ms"}});
    handler.as_object_mut().unwrap().extend(keys.as_object().unwrap().clone());
    support::app(support::watcher(resource, &format!("name: things, handlers: [{handler}]"))).await
}

#[tokio::test]
async fn events_arrive_in_order_under_their_subjects_and_ids() {
    let (maps, server) = (configmaps().await, Nats::start(&["-js"]).await);
    let events = Events::create(&server).await;
    let subject = "k8s.${object.metadata.name}.${object.data.n}.${event.type}";
    let run = publishing(&maps, &server, json!({"subject": subject, "stream": "EVENTS"})).await.run();
    maps.create("a.b", data("> x\r\n")).await;
    events.wait(1).await;
    maps.patch("a.b", data("")).await;
    events.wait(2).await;
    maps.delete("a.b").await;
    for (sequence, tokens, kind) in [(1, "%3E%20x%0D%0A", "added"), (2, "_", "updated"), (3, "_", "deleted")] {
        let (message, event) = events.wait(sequence).await;
        assert_eq!((message.subject.to_string(), &event["type"]), (format!("k8s.a%2Eb.{tokens}.{kind}"), &json!(kind)));
        assert_eq!(event["id"], message.headers.get("Nats-Msg-Id").unwrap().as_str());
    }
    assert_eq!(run.terminate().await, 0);
}

#[tokio::test]
async fn a_replay_is_stored_once_and_secrets_are_masked() {
    let (cluster, server) = (ControlPlane::shared().await, Nats::start(&["-js"]).await);
    let (secrets, events) = (cluster.secrets(&cluster.namespace().await), Events::create(&server).await);
    secrets.create("a", json!({"stringData": {"password": "hunter2"}})).await;
    let app = publishing(&secrets, &server, json!({"body": {"password": "${object.data.password}"}})).await;
    for _ in 0..2 {
        assert_eq!(app.run_with(&["--once"]).wait_exit().await, 0);
    }
    assert_eq!(events.count().await, 1);
    assert!(events.wait(1).await.1["password"].as_str().unwrap().starts_with("masked//"));
}

#[tokio::test]
async fn events_wait_for_the_server_and_the_stream_and_outlast_a_hang_and_a_crash() {
    let (maps, mut server) = (configmaps().await, Nats::start(&["-js"]).await);
    server.stop().await;
    maps.create("a", data(1)).await;
    let run = publishing(&maps, &server, json!({"timeout": "1s"})).await.run();
    run.wait_log("cannot connect to NATS at 127.0.0.1").await;
    server.restart().await;
    run.wait_log("no stream takes k8s.x").await;
    let events = Events::create(&server).await;
    run.wait_log("accepted after").await;

    // The server stores the first attempt when it wakes, though nobody waits for the answer any more.
    server.process().signal(Signal::SIGSTOP);
    maps.create("b", data(1)).await;
    run.wait_log("no stream acknowledged k8s.x").await;
    server.process().signal(Signal::SIGCONT);
    run.wait_logs("accepted after", 2).await;

    server.stop().await;
    maps.create("c", data(1)).await;
    server.restart().await;
    assert_eq!(events.wait(3).await.1["object"]["metadata"]["name"], "c");
    assert_eq!((run.terminate().await, events.count().await), (0, 3));
}

#[tokio::test]
async fn what_is_too_large_for_the_server_or_the_stream_is_parked() {
    let (maps, files) = (configmaps().await, Crwatcher::new(BINARY));
    let server = Nats::start(&["-js", "-c", files.write("conf", "max_payload: 20000").to_str().unwrap()]).await;
    let limits = stream::Config { max_message_size: 5000, ..Default::default() };
    let events = Events::create_with(&server, ConnectOptions::new(), limits).await;
    for (name, size) in [("huge", 30_000), ("large", 10_000), ("small", 1)] {
        maps.create(name, data("x".repeat(size))).await;
    }
    let output = publishing(&maps, &server, json!({})).await.run_with(&["--once"]).output().await;
    for cause in ["max_payload is 20000", "message size exceeds maximum"] {
        let is_parked = output.stderr.lines().any(|line| line.contains("parked") && line.contains(cause));
        assert!(is_parked, "{}", output.stderr);
    }
    assert_eq!((output.code, events.count().await), (1, 1));
}

#[tokio::test]
async fn mistakes_are_refused_with_their_cause() {
    for (keys, cause) in [
        ("url: 'http://127.0.0.1', subject: a", "expected nats://"),
        ("url: [], subject: a", "a list of them"),
        ("url: 'nats://me:hunter2@127.0.0.1', subject: a", "not in the URL"),
        ("url: 127.0.0.1, subject: 'a.${event.type}.>'", "wildcard"),
        ("url: 127.0.0.1, subject: 'a..${event.type}'", "empty token"),
        ("url: 127.0.0.1, subject: a, stream: a.b", "a stream's name"),
        ("url: 127.0.0.1, subject: a, auth: {token: hunter2}", "never inline"),
    ] {
        let config = format!("watchers: [{{plural: pods, handlers: [{{type: nats, {keys}}}]}}]");
        let testkit::Output { code, stderr, .. } = Crwatcher::new(BINARY).config(config).output(&["check"]).await;
        assert!(code == 2 && stderr.contains(cause) && !stderr.contains("hunter2"), "{keys}: {stderr}");
    }
}

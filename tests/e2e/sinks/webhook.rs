use std::{collections::BTreeSet, time::Duration};

use serde_json::{Value, json};
use testkit::{ControlPlane, Crd, Receiver, Reply, Request};

use super::{configmaps, deliver_all, name, watching};

fn names(request: &Request) -> Vec<String> {
    request.json().as_array().unwrap().iter().map(|event| name(event).to_owned()).collect()
}

#[tokio::test]
async fn h2_only_2xx_succeeds_422_parks_and_a_timeout_retries() {
    let (maps, receiver) = (configmaps(["flaky"]).await, Receiver::start().await);
    let elsewhere = Reply::status(307).header("location", "/elsewhere");
    receiver.respond_in_turn([Reply::status(500), Reply::status(500), elsewhere, Reply::ok()]);
    let retry = json!({"initial": "10ms", "max": "10ms"});
    let app =
        watching(&maps, json!([{"type": "webhook", "url": receiver.url(), "timeout": "3s", "retry": retry}])).await;
    let run = app.run();
    run.wait_log("accepted after 3 failed attempts").await;
    let attempts = receiver.requests();
    assert_eq!(attempts.len(), 4);
    for attempt in &attempts {
        assert_eq!((attempt.path.as_str(), &attempt.body), ("/", &attempts[0].body));
        assert_eq!(attempt.header("webhook-id"), attempt.json()["id"].as_str());
        assert_eq!(attempt.header("content-type"), Some("application/json"));
    }

    receiver.respond(|_| Reply::status(422).body("size is missing"));
    maps.create("refused", json!({})).await;
    assert!(run.wait_log("parked").await.contains("422 Unprocessable Entity: size is missing"));

    receiver.respond_in_turn([Reply::hang(), Reply::ok()]);
    maps.create("slow", json!({})).await;
    let slow = receiver.wait_requests(2, |request| name(&request.json()) == "slow").await;
    assert_eq!(slow[0].body, slow[1].body);
    run.wait_log("did not answer within 3s").await;
    assert_eq!(receiver.requests().iter().filter(|request| name(&request.json()) == "refused").count(), 1);
}

#[tokio::test]
async fn retry_after_is_honoured() {
    let receiver = Receiver::start().await;
    receiver.respond_in_turn([Reply::status(429).header("retry-after", "2"), Reply::ok()]);
    let handler = json!({"type": "webhook", "url": receiver.url(), "retry": {"initial": "10ms"}});
    deliver_all(&watching(&configmaps(["a"]).await, json!([handler])).await).await;
    let [first, second] = &receiver.requests()[..] else { panic!("expected two attempts") };
    assert!(second.at - first.at >= Duration::from_secs(2));
}

#[tokio::test]
async fn an_objects_text_stays_text_in_url_headers_and_body() {
    let (maps, receiver) = (configmaps(["no-text"]).await, Receiver::start().await);
    let text = r#"../a?b#"c", "admin": true"#;
    maps.create("odd", json!({"data": {"text": text}})).await;
    maps.create("two-lines", json!({"data": {"text": "a\r\nx-admin: 1"}})).await;
    let handler = json!({
        "type": "webhook",
        "method": "put",
        "url": format!("{}/things/${{object.data.text}}", receiver.url()),
        "headers": {"X-Text": "${object.data.text}", "X-Version": 2},
        "body": {"text": "${event.type}: ${object.data.text}"},
    });
    let run = watching(&maps, json!([handler])).await.run();
    run.wait_logs("parked", 2).await;
    let [request] = &receiver.wait_requests(1, |_| true).await[..] else { panic!("expected one request") };
    assert_eq!(request.method, "PUT");
    assert_eq!(request.target(), "/things/..%2Fa%3Fb%23%22c%22%2C%20%22admin%22%3A%20true");
    assert_eq!((request.header("x-text"), request.header("x-version")), (Some(text), Some("2")));
    assert_eq!(request.json(), json!({"text": format!("added: {text}")}));
}

#[tokio::test]
async fn each_form_of_body_has_its_content_type() {
    let receiver = Receiver::start().await;
    let handlers = [
        ("one", json!({"format": "cloudevents"})),
        ("many", json!({"format": "cloudevents", "batch": {}})),
        ("text", json!({"headers": {"Content-Type": "text/plain"}, "body": "${object.metadata.name} is here"})),
        ("ping", json!({"method": "GET"})),
    ]
    .map(|(name, mut handler)| {
        (handler["type"], handler["name"]) = ("webhook".into(), name.into());
        handler["url"] = format!("{}/{name}", receiver.url()).into();
        handler
    });
    deliver_all(&watching(&configmaps(["a"]).await, json!(handlers)).await).await;
    let sent = |path: &str| receiver.requests().into_iter().find(|request| request.path == path).unwrap();

    let (one, many) = (sent("/one"), sent("/many"));
    assert_eq!(one.header("content-type"), Some("application/cloudevents+json"));
    assert_eq!(many.header("content-type"), Some("application/cloudevents-batch+json"));
    for event in [&one.json(), &many.json()[0]] {
        assert_eq!((&event["specversion"], &event["type"]), (&json!("1.0"), &json!("io.crwatcher.added")));
        assert_eq!((&event["id"], name(&event["data"])), (&event["data"]["id"], "a"));
    }
    assert_eq!(sent("/text").text(), "a is here");
    assert_eq!((sent("/ping").header("content-type"), sent("/ping").body.len()), (None, 0));
}

#[tokio::test]
async fn a_retried_batch_keeps_its_id() {
    let receiver = Receiver::start().await;
    receiver.respond_in_turn([Reply::status(503), Reply::ok()]);
    let handler = json!({"type": "webhook", "url": receiver.url(), "batch": {"size": 3, "wait": "20s"}});
    deliver_all(&watching(&configmaps(["a", "b", "c"]).await, json!([handler])).await).await;
    let [first, second] = &receiver.requests()[..] else { panic!("expected two attempts") };
    assert_eq!(names(first), ["a", "b", "c"]);
    assert_eq!(first.header("webhook-id").unwrap(), second.header("webhook-id").unwrap());
}

#[tokio::test]
async fn a_rejected_batch_parks_only_the_event_at_fault() {
    let receiver = Receiver::start().await;
    receiver.respond(|request| Reply::status(if names(request).contains(&"bad".into()) { 400 } else { 204 }));
    let handler = json!({"type": "webhook", "url": receiver.url(), "batch": {"size": 3, "wait": "500ms"}});
    let run = watching(&configmaps(["a", "bad", "c"]).await, json!([handler])).await.run();
    assert!(run.wait_log("parked").await.contains("/bad"));
    let accepted = receiver.wait_requests(2, |request| request.status == Some(204)).await;
    assert_eq!(accepted.iter().flat_map(names).collect::<BTreeSet<_>>(), ["a".into(), "c".into()].into());
}

#[tokio::test]
async fn a_batch_is_split_where_urls_differ() {
    let receiver = Receiver::start().await;
    let url = format!("{}/${{object.metadata.name.split('-')[0]}}", receiver.url());
    let handler = json!({"type": "webhook", "url": url, "batch": {"size": 3, "wait": "20s"}});
    deliver_all(&watching(&configmaps(["a-1", "a-2", "b-1"]).await, json!([handler])).await).await;
    let sent: Vec<_> =
        receiver.requests().iter().map(|request| (request.path.clone(), names(request).join(" "))).collect();
    assert_eq!(sent, [("/a".into(), "a-1 a-2".into()), ("/b".into(), "b-1".into())]);
}

#[tokio::test]
async fn a_reply_sets_the_status_and_asks_for_another_call() {
    let things = ControlPlane::shared().await.install(&Crd::unique().with_status()).await;
    things.create("a", json!({})).await;
    let receiver = Receiver::start().await;
    receiver.respond(|request| {
        let body = request.json();
        Reply::ok().json(&match (&body, body["cause"].as_str()) {
            (Value::Array(events), _) => json!([{"id": events[0]["id"], "status": {"batched": true}}]),
            (_, Some("resync")) => json!({"status": {"phase": "Ready"}}),
            _ => json!({"status": "ok", "requeueAfterSeconds": 0.1}),
        })
    });
    let handlers = json!([
        {"type": "webhook", "name": "one", "url": receiver.url(), "status": true, "events": ["added", "updated"]},
        {"type": "webhook", "name": "many", "url": receiver.url(), "status": true, "batch": {}},
    ]);
    let _run = watching(&things, handlers).await.run();
    things.wait("a", |object| object["status"]["phase"] == "Ready" && object["status"]["batched"] == true).await;
}

#[tokio::test]
async fn a_huge_answer_is_not_read_and_still_accepts() {
    let receiver = Receiver::start().await;
    receiver.respond(|_| Reply::ok().body(vec![b' '; 8 << 20]));
    deliver_all(&watching(&configmaps(["a"]).await, json!([{"type": "webhook", "url": receiver.url()}])).await).await;
    assert_eq!(receiver.requests().len(), 1);
}

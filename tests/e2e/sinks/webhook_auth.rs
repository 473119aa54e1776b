use base64::{Engine as _, engine::general_purpose::STANDARD};
use ring::hmac;
use serde_json::json;
use testkit::{Authority, Receiver, Reply};

use super::{configmaps, deliver_all, name, watching};

#[tokio::test]
async fn a_rotated_token_is_used_and_no_credential_is_logged() {
    let receiver = Receiver::start().await;
    receiver.respond(|request| match request.header("authorization") {
        Some("Bearer new-t0ken") => Reply::ok(),
        _ => Reply::status(401).body(format!("denied {} {:?}", request.target(), request.headers)),
    });
    let handler = json!({
        "type": "webhook",
        "url": {"file": "url"},
        "auth": {"bearer": {"file": "token"}},
        "headers": {"X-Key": {"env": "KEY"}},
    });
    let app =
        watching(&configmaps(["a"]).await, json!([handler])).await.env("KEY", "k3y").env("CRWATCHER_LOG", "trace");
    app.write("url", format!("{}/hooks/s3cret?sig=s1g\n", receiver.url()));
    let run = app.run();
    run.wait_logs("cannot read credential file token", 2).await;
    app.write("token", "old-t0ken\r\n");
    run.wait_log("401 Unauthorized: denied").await;
    app.write("token", "new-t0ken\n");
    let request = receiver.wait_request(|request| request.status == Some(200)).await;
    assert_eq!((request.target().as_str(), request.header("x-key")), ("/hooks/s3cret?sig=s1g", Some("k3y")));
    assert!(["s3cret", "s1g", "t0ken", "k3y"].iter().all(|secret| !run.log().contains(secret)), "{}", run.log());

    let port = testkit::free_port();
    app.write("url", format!("http://me:pa55@127.0.0.1:{port}/hooks/s3cret?sig=s1g"));
    let run = app.run();
    run.wait_log(&format!("cannot connect to http://127.0.0.1:{port}: Connection refused")).await;
    assert!(["s3cret", "s1g", "pa55"].iter().all(|secret| !run.log().contains(secret)), "{}", run.log());
}

#[tokio::test]
async fn basic_auth_and_signatures_verify() {
    let receiver = Receiver::start().await;
    let handler = json!({
        "type": "webhook",
        "url": receiver.url(),
        "auth": {"basic": {"username": "Aladdin", "password": {"env": "PASSWORD"}}},
        "signature": {"secret": {"file": "keys"}},
    });
    let app = watching(&configmaps(["a"]).await, json!([handler])).await.env("PASSWORD", "open sesame");
    let keys = [[1; 32], [2; 32]];
    app.write("keys", keys.map(|key| format!("whsec_{}\n", STANDARD.encode(key))).concat());
    deliver_all(&app).await;

    let request = receiver.requests().remove(0);
    assert_eq!(request.header("authorization"), Some("Basic QWxhZGRpbjpvcGVuIHNlc2FtZQ=="));
    let [id, timestamp] = ["webhook-id", "webhook-timestamp"].map(|header| request.header(header).unwrap());
    assert!(std::time::UNIX_EPOCH.elapsed().unwrap().as_secs().abs_diff(timestamp.parse().unwrap()) < 300);
    let signed = format!("{id}.{timestamp}.{}", request.text());
    let sign = |key: [u8; 32]| STANDARD.encode(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, &key), signed.as_bytes()));
    assert_eq!(request.header("webhook-signature").unwrap(), format!("v1,{} v1,{}", sign(keys[0]), sign(keys[1])));
}

#[tokio::test]
async fn mutual_tls_follows_its_files() {
    let (receiver, stranger) = (Receiver::start_mutual_tls().await, Authority::generate());
    let tls = json!({"ca": "ca.crt", "cert": "tls.crt", "key": "tls.key"});
    let handler = json!({"type": "webhook", "url": receiver.url(), "tls": tls, "retry": {"max": "500ms"}});
    let app = watching(&configmaps(["a"]).await, json!([handler])).await;
    let (wrong, right) = (stranger.issue("client"), receiver.authority().issue("client"));
    app.write("ca.crt", stranger.pem());
    app.write("tls.crt", wrong.cert_pem);
    app.write("tls.key", wrong.key_pem);
    let run = app.run();
    run.wait_log("UnknownIssuer").await;

    app.write("ca.crt", format!("\u{feff}{}", receiver.authority().pem().replace('\n', "\r\n")));
    run.wait_log("no complete answer from").await;
    app.write("tls.crt", right.cert_pem);
    run.wait_log("keeping the previous TLS files").await;
    assert!(receiver.requests().is_empty());

    app.write("tls.key", right.key_pem);
    receiver.wait_request(|request| name(&request.json()) == "a").await;
}

#[tokio::test]
async fn only_https_needs_the_systems_roots_and_loopback_takes_no_proxy() {
    let (plain, secure, proxy) = (Receiver::start().await, Receiver::start_tls().await, Receiver::start().await);
    let handlers = json!([
        {"type": "webhook", "name": "plain", "url": plain.url()},
        {"type": "webhook", "name": "secure", "url": secure.url()},
    ]);
    let app = watching(&configmaps(["a"]).await, handlers).await.env("HTTP_PROXY", proxy.url());
    let (no_file, no_dir) = (app.write("empty/roots.pem", ""), app.path("empty"));
    let app = app.env("SSL_CERT_FILE", no_file).env("SSL_CERT_DIR", no_dir);
    let run = app.run();
    plain.wait_request(|_| true).await;
    run.wait_log("set `tls.ca`").await;

    deliver_all(&app.env("SSL_CERT_FILE", secure.authority().file())).await;
    assert_eq!((secure.requests().len(), proxy.requests().len()), (1, 0));
}

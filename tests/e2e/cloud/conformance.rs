//! The suite that every provider must pass, for each kind of `aws`.

use std::process::Command;

use crwatcher::{
    Registry,
    handlers::cloud::{Provider, conformance::check},
};

use super::*;

const ENDPOINT: &str = "CONFORMANCE_ENDPOINT";
const ZONE: &str = "CONFORMANCE_ZONE";

/// The SDK reads its keys from the environment, which a test cannot safely change. So this runs itself as a child.
#[tokio::test]
async fn every_aws_kind_conforms() {
    if let (Ok(endpoint), Ok(zone)) = (std::env::var(ENDPOINT), std::env::var(ZONE)) {
        return run_suite(&endpoint, &zone).await;
    }
    let (moto, home) = (Moto::shared().await, Moto::with_keys(Crwatcher::new(BINARY)));
    let mut child: Command = home.command(std::env::current_exe().unwrap());
    child.args(["--exact", "cloud::conformance::every_aws_kind_conforms"]);
    child.env(ENDPOINT, moto.url()).env(ZONE, moto.zone("example.com").await);
    let output = Process::spawn(&mut child).output().await;
    assert!(output.code == 0 && output.stdout.contains("1 passed"), "{}{}", output.stdout, output.stderr);
}

async fn run_suite(endpoint: &str, zone: &str) {
    let rules = json!([
        {"id": "logs", "prefix": "logs/", "expirationDays": 90, "transitions": [{"days": 30, "storageClass": "GLACIER"}]},
        {"id": "all", "abortIncompleteUploadDays": 7, "noncurrentExpirationDays": 30, "expireDeleteMarkers": true},
        {"id": "tagged", "tags": {"a": "b", "c": "d"}, "disabled": true, "expirationDays": 1},
    ]);
    let bucket = [
        json!({"versioning": true, "tags": {"a": "b", "n": 1}, "publicAccessBlock": true, "lifecycle": rules}),
        json!({"versioning": "Suspended", "tags": {"c": "d e"}, "publicAccessBlock": {"blockPublicPolicy": false}, "lifecycle": []}),
    ];
    let queue = [
        json!({"visibilityTimeout": 45, "delaySeconds": 1, "tags": {"a": "b"}}),
        json!({"visibilityTimeout": 60, "messageRetentionPeriod": 600, "kmsMasterKeyId": "alias/aws/sqs", "tags": {}}),
    ];
    let fifo = [true, false].map(|on| json!({"contentBasedDeduplication": on}));
    let record = |kind: &str, contents: [Value; 2]| {
        contents.map(|mut content| {
            merge(&mut content, &json!({"zoneId": zone, "type": kind}));
            content
        })
    };
    let alias = json!({"alias": {"zoneId": "Z2FDTNDATAQYW2", "name": "D1.example.net."}});
    let address = record("A", [json!({"values": ["192.0.2.2", "192.0.2.1"], "ttl": 60}), alias]);
    let text = record("TXT", [json!({"values": ["v=spf1 -all"]}), json!({"values": ["x".repeat(300)]})]);
    let canonical = record("cname", ["a", "b"].map(|host| json!({"values": [format!("{host}.example.net")]})));
    for (region, kind, name, [first, second]) in [
        ("us-east-1", "s3-bucket", unique("b"), bucket.clone()),
        ("eu-west-1", "s3-bucket", unique("b"), bucket),
        ("us-east-1", "sqs-queue", unique("q"), queue),
        ("us-east-1", "sqs-queue", unique("q") + ".fifo", fifo),
        ("us-east-1", "route53-record", "WWW.example.com.".into(), address),
        ("us-east-1", "route53-record", "example.com".into(), text),
        ("us-east-1", "route53-record", "*.apps.example.com".into(), canonical),
    ] {
        let config = json!({"type": "aws", "region": region, "endpoint": endpoint, "settle": "1s"});
        let provider: Provider = Registry::builtin().scoped(|| serde_json::from_value(config)).unwrap();
        let checked = check(&*provider.capabilities().resources[kind], &name, first, second).await;
        checked.unwrap_or_else(|error| panic!("{kind} {name} in {region}: {error:#}"));
    }
}

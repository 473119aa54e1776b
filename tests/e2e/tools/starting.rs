//! `init` and `completions`.

use std::fs::read_to_string;

use testkit::{ControlPlane, Crwatcher};

use super::{assert_says, exits};
use crate::support::BINARY;

#[tokio::test]
async fn init_takes_the_names_that_kubectl_takes() {
    let cluster = ControlPlane::shared().await;
    let (app, widgets) = (Crwatcher::new(BINARY).kubeconfig(cluster.kubeconfig()), cluster.crd().await);
    let deployments = "group: apps\n    version: v1\n    plural: deployments\n";
    for (name, entry) in [
        ("deploy", deployments),
        ("Deployment.v1.apps", deployments),
        ("events", "- version: v1\n    plural: events\n"),
        (&format!("widget.{}", widgets.group), "version: v1\n    plural: widgets\n"),
    ] {
        exits(&app, 0, &["init", name, "--force"]).await;
        assert_says(&read_to_string(app.path("watchers.yaml")).unwrap(), &[entry]);
        exits(&app, 0, &["check", "--cluster"]).await;
    }
    assert_says(&exits(&app, 2, &["init", "deploymnets", "--stdout"]).await, &["did you mean `deployments`?"]);
}

#[tokio::test]
async fn init_needs_no_cluster_and_never_overwrites_unasked() {
    let app = Crwatcher::new(BINARY);
    assert_says(&exits(&app, 0, &["init", "deploy", "--stdout"]).await, &["group: apps\n    plural: deployments\n"]);
    exits(&app, 0, &["init", "certificates.cert-manager.io"]).await;
    let written = read_to_string(app.path("watchers.yaml")).unwrap();
    assert_says(&written, &["group: cert-manager.io\n    plural: certificates\n"]);

    assert_says(&exits(&app, 2, &["init", "pods"]).await, &["watchers.yaml exists", "--force"]);
    assert_says(&exits(&app, 2, &["init", "gadgets", "--force"]).await, &["PLURAL.GROUP"]);
    exits(&app, 2, &["init", "a\n  resync: 1s #.b", "--force"]).await;
    assert_eq!(read_to_string(app.path("watchers.yaml")).unwrap(), written);
}

#[tokio::test]
async fn every_commented_key_of_the_starter_works() {
    let app = Crwatcher::new(BINARY);
    let starter = app.output(&["init", "--stdout"]).await.stdout;
    let is_prose =
        |line: &&str| line.trim_start().strip_prefix("# ").is_some_and(|it| it.starts_with(char::is_uppercase));
    let body = starter.lines().skip_while(|line| !line.is_empty()).filter(|line| !is_prose(line));
    let uncommented = body.map(|line| line.replacen("# ", "", 1) + "\n").collect::<String>();
    assert_says(&uncommented, &["\nstate:", "\n      - type: exec"]);
    exits(&app.config(uncommented), 0, &["check"]).await;
}

#[tokio::test]
async fn completions_load_in_bash_and_offer_the_commands() {
    let app = Crwatcher::new(BINARY);
    app.write("completions", exits(&app, 0, &["completions", "bash"]).await);
    let script = r#". ./completions; COMP_WORDS=(crwatcher rb) COMP_CWORD=1; _crwatcher crwatcher rb crwatcher; echo "${COMPREPLY[@]}""#;
    assert_eq!(app.command("bash").args(["-c", script]).output().unwrap().stdout, b"rbac\n");
}

#[tokio::test]
async fn a_closed_pipe_is_no_failure_and_hides_none() {
    let app = Crwatcher::new(BINARY).config("watchers: [{plural: pods}]");
    app.write("cases.yaml", "cases: [{object: {apiVersion: v1, kind: Pod, metadata: {name: a}}, expect: []}]");
    for (args, code) in
        [("schema", 0), ("completions zsh", 0), ("check", 0), ("rbac --service-account a/b", 0), ("test cases.yaml", 1)]
    {
        let (_, writer) = std::io::pipe().unwrap();
        let output = app.command(BINARY).args(args.split(' ')).stdout(writer).output().unwrap();
        assert_eq!((output.status.code(), output.stderr.is_empty()), (Some(code), code == 0), "{args}");
    }
}

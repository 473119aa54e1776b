//! The shipped watchers.yaml, while a Database comes, changes and goes.

use std::io::IsTerminal as _;

use serde_json::json;

use super::{Stage, say, show};
use crate::cargo;

pub(super) async fn play(stage: &Stage) -> anyhow::Result<()> {
    say("Installing the Database CRD");
    stage.cluster.apply_file(cargo::root().join("examples/demo/crd.yaml")).await;
    let databases = stage.cluster.resource("example.com/v1", "Database", "databases").within("default");
    stage.cluster.wait_served(&databases).await;

    say("Running crwatcher with watchers.yaml");
    let mut config = std::fs::read_to_string(cargo::root().join("watchers.yaml"))?;
    if std::io::stdout().is_terminal() {
        // crwatcher writes into our pipe, so it cannot tell that a person is reading.
        config = config.replace("type: stdout", "{type: stdout, format: text}");
    }
    let run = stage.crwatcher(&config).run();
    run.wait_synced().await;
    let mut shown = 0;
    let mut show_next = async || {
        run.wait_until("the next event", || run.line_count() > shown).await;
        show(&run, shown).map(|count| shown = count)
    };

    let database = |size| json!({"metadata": {"annotations": {"example.com/sync": ""}}, "spec": {"size": size}});
    for name in ["orders", "scratch"] {
        say(&format!("Creating the Database `{name}`"));
        databases.create(name, database(10)).await;
        show_next().await?;
    }
    say("Resizing `orders`");
    databases.patch("orders", database(20)).await;
    show_next().await?;
    say("Deleting `scratch`");
    databases.delete("scratch").await;
    show_next().await?;

    stage.hand_over(&run, shown, r#"patch database orders --type merge -p '{"spec":{"size":50}}'"#).await
}

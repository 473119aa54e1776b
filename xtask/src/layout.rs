//! `cargo xtask layout`: records which functions a running crwatcher calls, for `build.rs`.

use std::{collections::BTreeSet, path::Path};

use serde_json::json;
use testkit::{ControlPlane, Crwatcher, Process, Receiver, free_port};

use crate::cargo;

/// Longer names would make the list much longer, and the layout hardly better.
const PREFIX_LEN: usize = 64;
const HEADING: &str = "# Written by `cargo xtask layout`. A stale list costs only memory.\n";

#[derive(clap::Args)]
pub struct Options {
    #[command(flatten)]
    binary: cargo::Binary,
}

impl Options {
    pub async fn run(self) -> anyhow::Result<()> {
        let (binary, cluster) = (self.binary.release_with_symbols()?, ControlPlane::start().await);
        let (receiver, admin) = (Receiver::start().await, free_port());
        let plain = called(&binary, &cluster, "", "").await?;
        let top = format!("state: {{dir: state}}\nadmin: {{listen: '127.0.0.1:{admin}'}}\n");
        let entry = format!(
            "filter: {{expr: 'object.data.n != \"0\"'}}, changes: [data], \
             handlers: [{{type: stdout}}, {{type: file, dir: out}}, {{type: webhook, url: '{}'}}]",
            receiver.url()
        );
        let usual = called(&binary, &cluster, &top, &entry).await?;
        let lines: String = plain.iter().chain(usual.difference(&plain)).map(|name| format!("{name}\n")).collect();
        Ok(std::fs::write(cargo::root().join("hot-functions.txt"), HEADING.to_owned() + &lines)?)
    }
}

/// The functions that a watcher with these keys calls.
async fn called(binary: &Path, cluster: &ControlPlane, top: &str, entry: &str) -> anyhow::Result<BTreeSet<String>> {
    let maps = cluster.configmaps(&cluster.namespace().await);
    let config = format!("{top}watchers:\n  - {{{}, {entry}}}\n", maps.yaml());
    let app = Crwatcher::new(binary).kubeconfig(cluster.kubeconfig()).config(config);
    maps.create("listed", json!({"data": {"n": "1"}})).await;
    let options = ["--tool=callgrind", "--demangle=no", "--compress-strings=no", "--callgrind-out-file=calls"];
    let run = Process::spawn(app.command("valgrind").args(options).arg(binary).arg("run"));
    run.wait_synced().await;
    maps.create("live", json!({"data": {"n": "1"}})).await;
    maps.patch("live", json!({"data": {"n": "2"}})).await;
    maps.delete("live").await;
    run.wait_for("deleted", "live").await;
    run.terminate().await;
    let calls = std::fs::read_to_string(app.path("calls"))?;
    Ok(calls.lines().filter_map(|line| pattern(line.strip_prefix("fn=")?)).collect())
}

/// The start of a Rust function's or the allocator's name, a `*`, and its end, which is mostly a hash.
fn pattern(symbol: &str) -> Option<String> {
    let is_ours = |symbol: &&str| ["_ZN", "_R", "mi_", "_mi_"].iter().any(|start| symbol.starts_with(start));
    let symbol = symbol.split('\'').next().filter(is_ours)?;
    let (name, end) = symbol.rsplit_once("17h").unwrap_or((symbol, ""));
    Some(format!("{}*{}", &name[..name.len().min(PREFIX_LEN)], end.get(..8).unwrap_or_default()))
}

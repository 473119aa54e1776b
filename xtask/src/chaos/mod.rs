//! `cargo xtask chaos`.

use std::{num::NonZeroUsize, time::Instant};

use anyhow::bail;
use testkit::{
    ControlPlane,
    chaos::{self, Plan},
};

use crate::cargo;

/// A restart of the API server takes as long as several other faults.
const FAULTS_PER_API_RESTART: usize = 40;

#[derive(clap::Args)]
pub struct Options {
    /// Decides the changes and the faults, though not their timing [default: random]
    #[arg(long)]
    seed: Option<u64>,
    /// The least number of changes
    #[arg(long, default_value = "50000")]
    changes: usize,
    /// How many faults
    #[arg(long, default_value = "200")]
    faults: usize,
    /// Replicas of each shard. More than one run with no state, unless --state is given
    #[arg(long, default_value = "1")]
    replicas: NonZeroUsize,
    /// How many shards
    #[arg(long, default_value = "1")]
    shards: NonZeroUsize,
    /// Give each replica a state directory of its own
    #[arg(long)]
    state: bool,
    /// Lose one delete on purpose, to see the check fail
    #[arg(long)]
    drop_a_delete: bool,
    #[command(flatten)]
    binary: cargo::Binary,
}

impl Options {
    pub async fn run(self) -> anyhow::Result<()> {
        let plan = Plan {
            seed: self.seed.unwrap_or_else(|| fastrand::u64(..1_000_000)),
            changes: self.changes,
            faults: self.faults,
            api_restarts: self.faults.div_ceil(FAULTS_PER_API_RESTART),
            replicas: self.replicas.get(),
            shards: self.shards.get(),
            state: self.state,
            drop_a_delete: self.drop_a_delete,
            ..Plan::short(self.binary.release()?)
        };
        println!("--seed {} --replicas {} --shards {}", plan.seed, plan.replicas, plan.shards);
        let started = Instant::now();
        let verdict = chaos::run(&ControlPlane::start().await, &plan).await;
        println!("{verdict}\n{:.0?} in all", started.elapsed());
        let log = cargo::root().join(format!("target/chaos-{}.log", plan.seed));
        std::fs::create_dir_all(cargo::root().join("target")).and_then(|()| std::fs::write(&log, verdict.log))?;
        if !verdict.findings.is_empty() {
            bail!("the run failed; its faults and logs are in {}", log.display());
        }
        Ok(())
    }
}

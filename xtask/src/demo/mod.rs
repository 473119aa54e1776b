//! `cargo xtask demo`.

mod cloud;
mod events;

use std::{io::Write as _, path::PathBuf, time::Duration};

use testkit::{ControlPlane, Crwatcher, Process};

use crate::cargo;

#[derive(clap::Args)]
pub struct Options {
    /// The scene to show
    #[arg(value_enum, default_value = "events")]
    scene: Scene,
    /// End after the scene, instead of at Ctrl-C
    #[arg(long)]
    exit: bool,
    #[command(flatten)]
    binary: cargo::Binary,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Scene {
    /// The shipped watchers.yaml prints adds, updates and deletes
    Events,
    /// cloud-sync creates, repairs and deletes a bucket in an AWS emulator
    Cloud,
}

/// What a scene plays on. Its servers and files go when it is dropped, or when this process ends in any other way.
struct Stage {
    cluster: ControlPlane,
    binary: PathBuf,
    exit: bool,
}

impl Options {
    pub async fn run(self) -> anyhow::Result<()> {
        let binary = self.binary.debug()?;
        say("Starting etcd and kube-apiserver on loopback");
        let stage = Stage { cluster: ControlPlane::start().await, binary, exit: self.exit };
        match self.scene {
            Scene::Events => events::play(&stage).await,
            Scene::Cloud => cloud::play(&stage).await,
        }
    }
}

impl Stage {
    fn crwatcher(&self, config: &str) -> Crwatcher {
        Crwatcher::new(&self.binary).kubeconfig(self.cluster.kubeconfig()).config(config)
    }

    /// Offers a kubectl command to try, shows the output after line `shown` until Ctrl-C, and stops `run`.
    async fn hand_over(&self, run: &Process, mut shown: usize, kubectl_arguments: &str) -> anyhow::Result<()> {
        let (kubectl, kubeconfig) = (self.cluster.kubectl_path(), self.cluster.kubeconfig());
        say("Your turn, in another terminal:");
        eprintln!("{} --kubeconfig {} {kubectl_arguments}", kubectl.display(), kubeconfig.display());
        if !self.exit {
            say("Ctrl-C stops the servers and cleans up");
            let mut interrupt = std::pin::pin!(tokio::signal::ctrl_c());
            while run.is_running() && tokio::time::timeout(Duration::from_millis(100), &mut interrupt).await.is_err() {
                shown = show(run, shown)?;
            }
        }
        anyhow::ensure!(run.is_running() && run.terminate().await == 0, "crwatcher failed:\n{}", run.log());
        Ok(())
    }
}

fn say(line: &str) {
    eprintln!("\n# {line}");
}

/// Prints stdout after line `shown`, and returns how many lines have been shown.
fn show(run: &Process, shown: usize) -> std::io::Result<usize> {
    let lines = run.lines_from(shown);
    lines.iter().try_for_each(|line| writeln!(std::io::stdout(), "{line}"))?;
    Ok(shown + lines.len())
}

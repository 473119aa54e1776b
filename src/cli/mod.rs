//! The command line.

mod logging;
mod plan;
mod release;
mod run;

use std::{path::PathBuf, process::ExitCode};

use clap::{Parser, Subcommand};

use crate::{
    config::Config,
    settings::{FileError, Registry},
};

/// Sends every add, update and delete of Kubernetes objects to handlers.
#[derive(Parser)]
#[command(name = "crwatcher", version)]
struct Cli {
    #[command(flatten)]
    logging: logging::Options,
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Watch, and send events to the handlers
    Run(run::Options),
    /// Validate the file
    Check(ConfigFile),
    /// Show what the writing handlers would change, and change nothing
    Plan(plan::Options),
    /// Remove crwatcher's finalizers from objects
    Release(release::Options),
}

#[derive(Clone, clap::Args)]
struct ConfigFile {
    /// The file of watchers
    #[arg(
        short = 'c',
        long = "config",
        env = "CRWATCHER_CONFIG",
        default_value = "watchers.yaml",
        value_name = "FILE"
    )]
    path: PathBuf,
}

impl ConfigFile {
    fn load(&self, registry: &Registry) -> Result<Config, FileError> {
        if !self.path.exists() {
            let path = self.path.display();
            return Err(FileError(format!(
                "{path} does not exist; name a file with -c, or write one with `crwatcher init`"
            )));
        }
        Config::load(&self.path, registry)
    }
}

/// Runs the whole `crwatcher` command line with the handlers of `registry`. Call it from a plain `fn main`, before
/// anything with side effects: as PID 1 it starts the program again as its child.
pub fn main(registry: Registry) -> ExitCode {
    let cli = Cli::parse();
    cli.logging.install();
    if let Err(error) = crate::transport::process::reap_orphans() {
        tracing::warn!("running as PID 1 without reaping orphans: {error}");
    }
    // One thread: an event goes from socket to handler without a wake-up on the way.
    let result =
        tokio::runtime::Builder::new_current_thread().enable_all().build().map_err(Into::into).and_then(|runtime| {
            let result = runtime.block_on(cli.command.run(registry));
            runtime.shutdown_background();
            result
        });
    let Err(error) = result else { return ExitCode::SUCCESS };
    if error.downcast_ref::<std::io::Error>().is_some_and(|error| error.kind() == std::io::ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    cli.logging.fatal(&error);
    ExitCode::from(if error.is::<FileError>() { 2 } else { 1 })
}

impl Command {
    async fn run(self, registry: Registry) -> anyhow::Result<()> {
        match self {
            Self::Run(options) => options.run(registry).await,
            Self::Check(file) => {
                let watchers = file.load(&registry)?.watchers.len();
                println!("{} is valid: {watchers} watchers", file.path.display());
                Ok(())
            }
            Self::Plan(options) => options.run(&registry).await,
            Self::Release(options) => options.run(&registry).await,
        }
    }
}

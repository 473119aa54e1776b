//! Runs Cargo on this workspace.

use std::{
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context as _, ensure};
use serde_json::Value;

pub fn root() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().expect("xtask is within the workspace")
}

pub fn command() -> Command {
    let mut cargo = Command::new(std::env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    // Build scripts watch some of what `cargo run` sets for us, and would run again.
    let is_ours = |name: &str| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
    for (name, _) in std::env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_ours)) {
        cargo.env_remove(name);
    }
    cargo.current_dir(root());
    cargo
}

/// Builds the one program that `arguments` select, and returns its path.
pub fn build(arguments: &[&str]) -> anyhow::Result<PathBuf> {
    compile("build", arguments)
}

fn compile(subcommand: &str, arguments: &[&str]) -> anyhow::Result<PathBuf> {
    let mut build = command();
    build.args([subcommand, "--message-format=json-render-diagnostics"]).args(arguments).stderr(Stdio::inherit());
    let output = build.output().context("cannot run cargo")?;
    ensure!(output.status.success(), "cargo {subcommand} {} failed", arguments.join(" "));
    let messages = serde_json::Deserializer::from_slice(&output.stdout).into_iter::<Value>().flatten();
    let programs = messages.filter_map(|message| message["executable"].as_str().map(PathBuf::from));
    programs.last().context("cargo built no program")
}

/// The crwatcher to run.
#[derive(Clone, clap::Args)]
pub struct Binary {
    /// Run this crwatcher instead of building one
    #[arg(long, value_name = "FILE")]
    binary: Option<PathBuf>,
}

impl Binary {
    pub fn debug(&self) -> anyhow::Result<PathBuf> {
        self.or_compile("build", &["--package=crwatcher"])
    }

    pub fn release(&self) -> anyhow::Result<PathBuf> {
        self.or_compile("build", &["--package=crwatcher", "--release"])
    }

    pub fn release_with_symbols(&self) -> anyhow::Result<PathBuf> {
        self.or_compile("rustc", &["--package=crwatcher", "--release", "--bin=crwatcher", "--", "-Cstrip=none"])
    }

    fn or_compile(&self, subcommand: &str, arguments: &[&str]) -> anyhow::Result<PathBuf> {
        match &self.binary {
            Some(path) => path.canonicalize().with_context(|| format!("cannot find {}", path.display())),
            None => compile(subcommand, arguments),
        }
    }
}

//! `cargo xtask bench`. docs/performance.md has the method and the current figures.

mod alone;
mod player;
mod replay;
mod scale;
mod serve;
mod shapes;
mod table;
mod versus;

use std::{os::unix::process::CommandExt as _, path::PathBuf, process::Command};

use clap::builder::PossibleValuesParser;
use testkit::ControlPlane;

use self::{player::Programs, shapes::Shape, table::Table};
use crate::cargo;

/// The scenes that are not in [`scale`].
const SCENES: [&str; 12] = [
    "main", "options", "shapes", "peak", "webhook", "latency", "library", "kopf", "idle", "million", "growth", "churn",
];

#[derive(clap::Args)]
pub struct Options {
    /// The scenes to run
    #[arg(default_value = "main", value_parser = scene_names())]
    scenes: Vec<String>,
    /// How many objects, in place of each scene's own number
    #[arg(long)]
    size: Option<usize>,
    /// Only this shape, in the scenes that have several
    #[arg(long)]
    shape: Option<Shape>,
    /// How often to repeat each comparison
    #[arg(long, default_value = "3", value_parser = clap::value_parser!(u16).range(1..))]
    runs: u16,
    /// Draw the ratios that have a target, as SVG
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
    #[command(flatten)]
    binary: cargo::Binary,
    /// Run this plain watcher instead of building it
    #[arg(long, value_name = "FILE")]
    peer: Option<PathBuf>,
}

fn scene_names() -> PossibleValuesParser {
    PossibleValuesParser::new(["all"].into_iter().chain(SCENES).chain(scale::SCENES.iter().map(|scene| scene.0)))
}

/// What the scenes share.
struct Bench {
    options: Options,
    programs: Programs,
    table: Table,
}

impl Options {
    pub async fn run(self) -> anyhow::Result<()> {
        let wanted = |name: &str| self.scenes.iter().any(|scene| scene == name || scene == "all");
        let scenes: Vec<_> = SCENES.into_iter().filter(|name| wanted(name)).collect();
        let (size, features) = (self.size, scale::SCENES.iter().filter(|scene| wanted(scene.0)).collect::<Vec<_>>());
        if cfg!(debug_assertions) && scenes.iter().any(|scene| *scene != "main") {
            // The replay server must be faster than any player.
            let optimised = cargo::build(&["--package=xtask", "--profile=peer"])?;
            return Err(Command::new(optimised).args(std::env::args_os().skip(1)).exec().into());
        }
        let crwatcher = self.binary.release()?;
        if !scenes.is_empty() {
            let peer = self.peer.as_ref().map_or_else(
                || cargo::build(&["--package=peer", "--profile=peer", "--bin=peer"]),
                |path| Ok(std::path::absolute(path)?),
            )?;
            let programs = Programs { crwatcher: crwatcher.clone(), peer };
            Bench { options: self, programs, table: Table::default() }.play(&scenes).await?;
        }
        for (name, own_size, play) in features {
            println!("\n{name}");
            play(scale::Scale { binary: crwatcher.clone(), size: size.unwrap_or(*own_size) }).await;
        }
        Ok(())
    }
}

impl Bench {
    async fn play(mut self, scenes: &[&str]) -> anyhow::Result<()> {
        for scene in scenes {
            // A new one, so that no scene pays for the objects of another.
            let cluster = &ControlPlane::start().await;
            match *scene {
                "main" => versus::live::main(&mut self, cluster).await,
                "options" => versus::live::options(&mut self, cluster).await,
                "shapes" => versus::live::shapes(&mut self, cluster).await,
                "kopf" => versus::live::kopf(&mut self, cluster).await?,
                "peak" => versus::replayed::peak(&mut self, cluster).await,
                "library" => versus::replayed::library(&mut self, cluster).await?,
                "webhook" => versus::webhook::play(&mut self, cluster).await,
                "latency" => versus::latency::play(&mut self, cluster).await,
                "idle" => alone::idle(&self, cluster).await,
                "million" => alone::million(&self, cluster).await,
                "growth" => alone::growth(&self, cluster).await,
                _ => alone::churn(&self, cluster).await,
            }
        }
        Ok(self.options.chart.map_or(Ok(()), |path| std::fs::write(path, self.table.chart()))?)
    }

    fn size(&self, own: usize) -> usize {
        self.options.size.unwrap_or(own)
    }

    /// Those of a scene's shapes and sizes that the flags leave.
    fn cases(&self, own: &[(Shape, usize)]) -> Vec<(Shape, usize)> {
        let wanted = own.iter().filter(|(shape, _)| self.options.shape.is_none_or(|only| only == *shape));
        let mut cases: Vec<_> = wanted.map(|(shape, size)| (*shape, self.size(*size))).collect();
        cases.dedup();
        cases
    }
}

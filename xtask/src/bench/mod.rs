//! `cargo xtask bench`.

mod scale;

use crate::cargo;

#[derive(clap::Args)]
pub struct Options {
    /// The scenes to run
    scenes: Vec<String>,
    /// How many objects, in place of each scene's own number
    #[arg(long)]
    size: Option<usize>,
    #[command(flatten)]
    binary: cargo::Binary,
}

impl Options {
    pub async fn run(self) -> anyhow::Result<()> {
        let binary = self.binary.release()?;
        for (name, size, play) in scale::SCENES {
            if self.scenes.iter().any(|scene| scene == name) {
                play(scale::Scale { binary: binary.clone(), size: self.size.unwrap_or(*size) }).await;
            }
        }
        Ok(())
    }
}

//! `cargo xtask test`.

use anyhow::ensure;
use testkit::install;

use crate::cargo;

/// Tests mostly wait for servers, so more of them run at once than there are cores.
const MIN_THREADS: usize = 6;

#[derive(clap::Args)]
pub struct Options {
    /// Passed on to `cargo test`
    #[arg(trailing_var_arg = true, allow_hyphen_values = true)]
    arguments: Vec<String>,
}

impl Options {
    pub fn run(self) -> anyhow::Result<()> {
        // Tests would install these themselves, but with their clocks running.
        for install in [install::kubernetes, install::controller_manager, install::moto, install::nats] {
            install()?;
        }
        let mut test = cargo::command();
        if std::env::var_os("RUST_TEST_THREADS").is_none() {
            let threads = std::thread::available_parallelism()?.get().max(MIN_THREADS);
            test.env("RUST_TEST_THREADS", threads.to_string());
        }
        test.args(["test", "--workspace", "--exclude=peer", "--no-fail-fast"]).args(self.arguments);
        ensure!(test.status()?.success(), "tests failed");
        Ok(())
    }
}

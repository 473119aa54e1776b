//! Tasks for crwatcher's developers. Each gets the servers that it needs, and runs them on loopback.

mod bench;
mod cargo;
mod chaos;
mod demo;
mod layout;
mod test;

use clap::Parser;

#[derive(Parser)]
#[command(bin_name = "cargo xtask")]
enum Task {
    /// Run all tests
    Test(test::Options),
    /// Show crwatcher at work on a local control plane
    Demo(demo::Options),
    /// Measure the release binary beside its peers
    Bench(bench::Options),
    /// Check that no event is lost under constant changes and faults
    Chaos(chaos::Options),
    /// Record which functions a release binary calls, for its layout (needs valgrind)
    Layout(layout::Options),
}

#[tokio::main]
async fn main() -> anyhow::Result<()> {
    match Task::parse() {
        Task::Test(options) => options.run(),
        Task::Chaos(options) => options.run().await,
        Task::Layout(options) => options.run().await,
        Task::Demo(options) => options.run().await,
        Task::Bench(options) => options.run().await,
    }
}

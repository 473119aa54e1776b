//! Child processes: their output, signals and resource use.

mod child;
mod crwatcher;
mod running;

pub use crwatcher::Crwatcher;
pub use running::{Output, Process};

use std::ffi::OsStr;
use std::process::Command;

/// A command that inherits nothing which could lead it off loopback or to the developer's own cluster or cloud.
pub(crate) fn isolated(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    for (name, _) in std::env::vars_os() {
        let upper = name.to_string_lossy().to_uppercase();
        let prefixes = ["AWS_", "CRWATCHER_", "ETCD_", "KUBE", "RUST_LOG"];
        if upper.ends_with("_PROXY") || prefixes.iter().any(|prefix| upper.starts_with(prefix)) {
            command.env_remove(name);
        }
    }
    command.env("AWS_EC2_METADATA_DISABLED", "true");
    command
}

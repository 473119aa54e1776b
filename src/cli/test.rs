//! `crwatcher test`.

use std::path::PathBuf;

use anyhow::ensure;
use tracing::subscriber::{NoSubscriber, with_default};

use super::{ConfigFile, counted, print};
use crate::{Registry, cases, transport::excerpt};

/// A default webhook body is the whole event, which may be megabytes.
const MAX_LINE_LEN: usize = 16 << 10;

#[derive(clap::Args)]
pub(super) struct Options {
    #[command(flatten)]
    file: ConfigFile,
    /// Files of cases in YAML, or of events recorded from the stdout handler
    #[arg(required = true, value_name = "CASES")]
    cases: Vec<PathBuf>,
    /// Show only the cases that fail
    #[arg(short, long)]
    quiet: bool,
}

impl Options {
    pub fn run(self, registry: &Registry) -> anyhow::Result<()> {
        let config = self.file.load(registry)?;
        let (mut total, mut failed) = (0, 0);
        for path in &self.cases {
            for case in cases::read(path)? {
                let name = case.name.replace(char::is_control, " ");
                // The engine would log each failed expression that the verdict shows.
                let verdict = with_default(NoSubscriber::default(), || cases::run(&config, case))?;
                (total, failed) = (total + 1, failed + usize::from(!verdict.passed));
                if !(self.quiet && verdict.passed) {
                    print(&format!("{} {name}\n", if verdict.passed { "ok  " } else { "FAIL" }))?;
                    for line in &verdict.lines {
                        let indent = &line[..line.len() - line.trim_start_matches(' ').len()];
                        print(&format!("     {indent}{}\n", excerpt(line, MAX_LINE_LEN)))?;
                    }
                }
            }
        }
        ensure!(failed == 0, "{failed} of {} failed", counted(total, "case"));
        Ok(print(&format!("{} passed\n", counted(total, "case")))?)
    }
}

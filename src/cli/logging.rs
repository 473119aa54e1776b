//! Logs, on stderr.

use std::io::Write as _;

use tracing::Level;
use tracing_subscriber::{Layer as _, filter::Targets, fmt, layer::SubscriberExt as _, util::SubscriberInitExt as _};

use crate::transport::terminal::Style;

/// Libraries that log request and response bodies, or credentials, at some level. Their errors reach us as values.
const SILENCED: [&str; 7] = ["kube", "hyper", "reqwest", "rustls", "tower", "aws_", "async_nats"];

#[derive(clap::Args)]
pub(super) struct Options {
    /// error, warn, info, debug or trace
    #[arg(
        long,
        global = true,
        env = "CRWATCHER_LOG",
        default_value = "info",
        value_name = "LEVEL",
        display_order = 900
    )]
    log_level: Level,
    /// How logs are written
    #[arg(
        long,
        global = true,
        env = "CRWATCHER_LOG_FORMAT",
        default_value = "text",
        value_name = "FORMAT",
        display_order = 900
    )]
    log_format: Format,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Format {
    Text,
    Json,
}

impl Options {
    pub fn install(&self) {
        let silenced = SILENCED.map(|target| (target, tracing::level_filters::LevelFilter::OFF));
        let targets = Targets::new().with_default(self.log_level).with_targets(silenced);
        let lines = fmt::layer().with_writer(std::io::stderr).with_target(false).log_internal_errors(false);
        let lines = match self.log_format {
            Format::Text => lines.with_ansi(Style::of(&std::io::stderr()).colour).boxed(),
            Format::Json => lines.json().flatten_event(true).boxed(),
        };
        _ = tracing_subscriber::registry().with(lines).with(targets).try_init();
        // The message may quote a Secret. Whoever catches the panic logs it, redacted.
        std::panic::set_hook(Box::new(|panic| {
            let place = panic.location().map(ToString::to_string).unwrap_or_default();
            let fixed_text = panic.payload().downcast_ref::<&str>().unwrap_or(&"");
            tracing::error!("panic at {place} {fixed_text}");
        }));
    }

    pub fn fatal(&self, error: &anyhow::Error) {
        match self.log_format {
            Format::Text => _ = writeln!(std::io::stderr(), "error: {error:#}"),
            Format::Json => tracing::error!("{error:#}"),
        }
    }
}

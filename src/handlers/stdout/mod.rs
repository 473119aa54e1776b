//! Writes each event as one line on stdout.

mod output;

use std::{
    io::{self, IsTerminal as _},
    num::NonZeroUsize,
    slice,
};

use schemars::JsonSchema;
use serde::Deserialize;

use crate::{
    Context, Event, Failure, Handler, HandlerConfig, HandlerResult, Outcome, Profile, handler::Batch,
    transport::terminal::Style,
};

/// Enough to make the cost of a write vanish, and few enough to keep the buffer small.
const BATCH_SIZE: NonZeroUsize = NonZeroUsize::new(64).expect("it is not zero");

/// Writes each event as one line on stdout.
#[derive(Debug, Default, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub struct StdoutConfig {
    #[serde(default)]
    format: Format,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
enum Format {
    /// `text` on a terminal, `json` elsewhere.
    #[default]
    Auto,
    /// The whole event.
    Json,
    /// What happened to which object, with the changed fields.
    Text,
}

pub struct Stdout {
    context: Context,
    /// `None` for JSON.
    text: Option<Style>,
}

impl HandlerConfig for StdoutConfig {
    type Handler = Stdout;

    fn build(&self, context: Context) -> anyhow::Result<Stdout> {
        let is_terminal = io::stdout().is_terminal();
        let is_text = self.format == Format::Text || (self.format == Format::Auto && is_terminal);
        Ok(Stdout { context, text: is_text.then(|| Style::of(&io::stdout())) })
    }

    fn profile(&self) -> Profile {
        let batch = Some(Batch { size: BATCH_SIZE, ..Batch::default() });
        Profile { concurrency: 1, timeout: None, batch, ..Profile::default() }
    }
}

impl Stdout {
    async fn write(&self, events: &[Event]) -> HandlerResult {
        let written = output::write_lines(|out| {
            for event in events {
                match self.text {
                    Some(style) => out.extend(style.line(&event.into(), jiff::Timestamp::now()).bytes()),
                    None => event.write_json(out),
                }
                out.push(b'\n');
            }
        });
        match written.await {
            Ok(()) => Ok(Outcome::done()),
            Err(error) if error.kind() == io::ErrorKind::BrokenPipe => {
                self.context.shut_down();
                Err(Failure::quiet("stdout is closed"))
            }
            Err(error) => Err(Failure::retry(format_args!("cannot write to stdout: {error}"))),
        }
    }
}

impl Handler for Stdout {
    async fn handle(&self, event: &Event) -> HandlerResult {
        self.write(slice::from_ref(event)).await
    }

    async fn handle_batch(&self, events: &[Event]) -> Vec<HandlerResult> {
        vec![self.write(events).await; events.len()]
    }

    /// Finishes any line that a dropped call began.
    async fn stop(&self) {
        _ = self.write(&[]).await;
    }
}

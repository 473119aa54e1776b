//! `crwatcher tail`: deliveries as they happen.

use std::io::Write as _;

use http_body_util::BodyExt as _;
use serde::Deserialize;
use serde_json::value::RawValue;

use super::instance::Locator;
use crate::{
    Cause, EventType, Key,
    admin::{Delivery, TailFilter, TailLine},
    object::scan,
    transport::terminal::{Change, Colour, Style, printable},
};

const MAX_ERROR_CHARS: usize = 1000;

#[derive(clap::Args)]
pub(super) struct Options {
    #[command(flatten)]
    instance: Locator,
    #[command(flatten)]
    filter: TailFilter,
    /// text: the changed fields. json: the whole event
    #[arg(short, long, default_value = "text", value_parser = ["text", "json"], value_name = "FORMAT")]
    output: String,
}

#[derive(Deserialize)]
struct Received {
    #[serde(rename = "type")]
    kind: EventType,
    cause: Cause,
    watcher: String,
    object: Box<RawValue>,
    old: Option<Box<RawValue>>,
}

impl Options {
    pub async fn run(self) -> anyhow::Result<()> {
        let mut body = self.instance.client().await?.tail(&self.filter).await?;
        tracing::info!("following deliveries");
        let (style, mut pending) = (Style::of(&std::io::stdout()), Vec::new());
        while let Some(Ok(frame)) = body.frame().await {
            pending.extend_from_slice(&frame.into_data().unwrap_or_default());
            while let Some(end) = memchr::memchr(b'\n', &pending) {
                match serde_json::from_slice(&pending[..end])? {
                    TailLine::Missed(count) => tracing::warn!("fell behind, and skipped {count} deliveries"),
                    TailLine::<Box<RawValue>>::Delivery(delivery) if self.output == "json" => {
                        writeln!(std::io::stdout(), "{}", serde_json::to_string(&delivery)?)?;
                    }
                    TailLine::Delivery(delivery) => writeln!(std::io::stdout(), "{}", line(style, &delivery)?)?,
                }
                pending.drain(..=end);
            }
        }
        tracing::info!("the instance has stopped");
        Ok(())
    }
}

fn line(style: Style, delivery: &Delivery<Box<RawValue>>) -> anyhow::Result<String> {
    let Received { kind, cause, watcher, object, old } = serde_json::from_str(delivery.event.get())?;
    let metadata = |field| scan::string(scan::member(scan::member(object.get(), "metadata")?, field)?);
    let key = Key::new(metadata("namespace").as_deref(), &metadata("name").unwrap_or_default());
    let source = format!("{watcher}/{}", delivery.handler);
    let change =
        Change { kind, cause, source: &source, key: &key, old: old.as_deref().map(RawValue::get), new: object.get() };
    let result = match &delivery.error {
        None => style.paint(Colour::Green, "ok"),
        Some(error) => style.paint(Colour::Red, &format!("failed: {}", printable(error, MAX_ERROR_CHARS))),
    };
    Ok(format!("{}  {result}", style.line(&change, jiff::Timestamp::now())))
}

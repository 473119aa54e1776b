//! crwatcher with an outside handler that asks for each `DynamicObject`.

use crwatcher::{Context, Event, Handler, HandlerConfig, HandlerResult, Outcome, Registry};

#[derive(serde::Deserialize, schemars::JsonSchema)]
struct Dynamic {}

impl HandlerConfig for Dynamic {
    type Handler = Self;

    fn build(&self, _: Context) -> anyhow::Result<Self> {
        Ok(Self {})
    }
}

impl Handler for Dynamic {
    async fn handle(&self, event: &Event) -> HandlerResult {
        std::hint::black_box(event.object.dynamic()?);
        Ok(Outcome::done())
    }
}

fn main() -> std::process::ExitCode {
    crwatcher::main(Registry::builtin().handler::<Dynamic>("dynamic"))
}

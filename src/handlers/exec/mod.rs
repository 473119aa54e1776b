//! Gives events to a command: one run for each, or one process for all.

mod long_lived;
mod per_event;

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::ensure;
use schemars::JsonSchema;
use serde::{Deserialize, Deserializer};
use serde_json::{Value, json};

use self::long_lived::LongLived;
use crate::{
    Context, Event, Failure, Handler, HandlerConfig, HandlerResult, Key, Profile,
    expr::{Scope, Template},
    handler::Setup,
    settings::Invalid,
    transport::{
        excerpt,
        process::{Argv, Command, KILL_AFTER, Stream},
    },
};

const LOGGED_BYTES: usize = 4096;

/// Gives events to a command on its stdin.
#[derive(JsonSchema)]
#[schemars(transparent)]
pub struct ExecConfig(Arc<Settings>);

/// Gives events to a command on its stdin.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[schemars(inline)]
struct Settings {
    /// The program and its arguments. No shell is involved.
    command: Argv,
    /// Variables to add to its environment.
    #[serde(default)]
    env: BTreeMap<String, Template>,
    #[serde(default)]
    mode: Mode,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize, JsonSchema)]
#[serde(rename_all = "camelCase")]
enum Mode {
    /// One run for each event. Exit status 0 accepts it.
    #[default]
    PerEvent,
    /// One process reads events as lines, and answers each with a line.
    LongLived,
}

impl<'de> Deserialize<'de> for ExecConfig {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Arc::deserialize(deserializer).map(Self)
    }
}

impl Settings {
    fn command(&self, context: &Context, scope: &Scope<'_>) -> Result<Command, Failure> {
        let mut command = self.command.render(scope)?;
        for (name, value) in &self.env {
            command = command.env(name, value.render(scope).map_err(Failure::reject)?);
        }
        Ok(command.env("CRWATCHER_WATCHER", context.watcher()).env("CRWATCHER_HANDLER", context.name()))
    }
}

impl HandlerConfig for ExecConfig {
    type Handler = Exec;

    fn validate(&self, _: &Setup<'_>) -> Result<(), Invalid> {
        let Settings { command, env, mode } = &*self.0;
        if let Some(name) = env.keys().find(|name| name.is_empty() || name.contains(['=', '\0'])) {
            return Err(Invalid::at(name, "not a valid name for a variable").under("env"));
        }
        let arguments = command.templates().iter().enumerate().map(|(at, text)| ("command", at.to_string(), text));
        let mut templates = arguments.chain(env.iter().map(|(name, text)| ("env", name.clone(), text)));
        match templates.find(|(.., template)| *mode == Mode::LongLived && reads_event(template)) {
            Some((key, at, _)) => {
                Err(Invalid::at(at, "a long-lived command serves all objects, so it can use only `env`").under(key))
            }
            None => Ok(()),
        }
    }

    fn profile(&self) -> Profile {
        let profile = Profile { timeout_grace: KILL_AFTER + Duration::from_secs(2), ..Profile::default() };
        match self.0.mode {
            Mode::PerEvent => profile,
            // Most such processes take one line at a time, and the timeout runs for those that queue in the pipe.
            Mode::LongLived => Profile { concurrency: 4, ..profile },
        }
    }

    fn build(&self, context: Context) -> anyhow::Result<Exec> {
        let is_long_lived = self.0.mode == Mode::LongLived;
        ensure!(is_long_lived || context.profile().batch.is_none(), "`batch` needs `mode: longLived`");
        // No reason to stop: another container may be about to write the file, and events wait meanwhile.
        if let Err(error) = self.0.command.check() {
            tracing::warn!(watcher = context.watcher(), handler = context.name(), "{error:#}");
        }
        let long_lived = is_long_lived.then(|| {
            let command = self.0.command(&context, &Scope::default());
            command.map(|command| LongLived::new(command, context.clone())).map_err(anyhow::Error::msg)
        });
        Ok(Exec { settings: self.0.clone(), long_lived: long_lived.transpose()?, context })
    }

    fn preview(&self, event: &Event) -> anyhow::Result<Option<Value>> {
        let scope = Scope::from(event);
        let command = self.0.command.render(&scope).map_err(anyhow::Error::msg)?;
        let env = self.0.env.iter().map(|(name, value)| Ok((name, value.render(&scope)?)));
        Ok(Some(json!({"command": command.argv(), "env": env.collect::<anyhow::Result<BTreeMap<_, _>>>()?})))
    }
}

fn reads_event(template: &Template) -> bool {
    template.expressions().any(|expr| ["object", "old", "event"].iter().any(|name| !expr.paths(name).is_empty()))
}

pub struct Exec {
    settings: Arc<Settings>,
    context: Context,
    long_lived: Option<LongLived>,
}

impl Handler for Exec {
    async fn handle(&self, event: &Event) -> HandlerResult {
        match &self.long_lived {
            Some(process) => process.handle(event).await,
            None => per_event::run(self.settings.command(&self.context, &event.into())?, &self.context, event).await,
        }
    }

    async fn handle_batch(&self, events: &[Event]) -> Vec<HandlerResult> {
        futures::future::join_all(events.iter().map(|event| self.handle(event))).await
    }

    async fn synced(&self) -> anyhow::Result<()> {
        if let Some(process) = &self.long_lived {
            process.start();
        }
        Ok(())
    }

    async fn stop(&self) {
        if let Some(process) = &self.long_lived {
            process.stop().await;
        }
    }
}

/// Puts a line of a hook's output, already redacted, in our log. Our stdout is for events alone.
fn log(context: &Context, object: Option<&Key>, stream: Stream, line: &str) {
    let stream = if stream == Stream::Stdout { "stdout" } else { "stderr" };
    let (watcher, handler, object) = (context.watcher(), context.name(), object.map(tracing::field::display));
    tracing::info!(watcher, handler, object, stream, "{}", excerpt(line, LOGGED_BYTES));
}

//! The common case: JSON in, JSON out.

use std::time::Duration;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use super::{Argv, Finished};
use crate::{
    Failure,
    expr::{Scope, Variables},
    settings::HumanDuration,
};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);

/// A command.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase", bound = "V: Variables")]
#[schemars(rename = "Program", bound = "")]
pub struct Program<V = ()> {
    /// The program and its arguments. No shell is involved.
    pub command: Argv<V>,
    /// When its process group gets TERM, and soon KILL. The default is 30s.
    pub timeout: Option<HumanDuration>,
}

impl<V> Program<V> {
    /// Gives `input` as one line on stdin, and returns the JSON on stdout; `null` if there is none.
    pub async fn call_json(&self, scope: &Scope<'_>, input: &Value) -> Result<Value, Failure> {
        Ok(self.run(scope, format!("{input}\n").as_bytes()).await?.success()?.json()?)
    }

    /// Runs the command, however it ends; see [`Finished::success`].
    pub async fn run(&self, scope: &Scope<'_>, input: &[u8]) -> Result<Finished, Failure> {
        let timeout = self.timeout.map(|timeout| timeout.0).filter(|timeout| !timeout.is_zero());
        self.command.render(scope)?.run(input, Some(timeout.unwrap_or(DEFAULT_TIMEOUT)), |_, _| ()).await
    }
}

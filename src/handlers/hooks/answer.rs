//! What a responder says, and how several answers become one.

use std::{fmt, time::Duration};

use anyhow::{Context as _, bail};
use serde_json::Value;

/// Whether the step may go ahead.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Answer {
    pub(super) status: Status,
    pub(super) message: String,
    /// Above 0, the step waits. Cluster API reads it as an `int32`.
    pub(super) retry_after_seconds: i32,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(super) enum Status {
    /// Cluster API takes this for success before v1.12, and for an error since.
    #[default]
    Empty,
    Success,
    Failure,
}

impl Status {
    pub fn as_str(self) -> &'static str {
        match self {
            Self::Empty => "",
            Self::Success => "Success",
            Self::Failure => "Failure",
        }
    }
}

impl Answer {
    /// The step may go ahead.
    pub fn proceed() -> Self {
        Self { status: Status::Success, ..Self::default() }
    }

    /// The step waits, and the responder is asked again after `retry_after`, rounded up to whole seconds.
    pub fn hold(retry_after: Duration, reason: impl fmt::Display) -> Self {
        let retry_after_seconds = (retry_after.as_secs_f64().ceil() as i32).max(1);
        Self { status: Status::Success, message: reason.to_string(), retry_after_seconds }
    }

    /// The step fails, whatever the `failurePolicy`, and is tried again with backoff.
    pub fn fail(cause: impl fmt::Display) -> Self {
        Self { status: Status::Failure, message: format!("{cause:#}"), retry_after_seconds: 0 }
    }

    /// Reads a hook response. As in Go, the case of field names does not count.
    pub(super) fn read(response: &Value) -> anyhow::Result<Self> {
        let mut answer = Self::default();
        for (field, value) in response.as_object().context("expected a map with the field `status`")? {
            match field.to_lowercase().as_str() {
                _ if value.is_null() => {}
                "status" => {
                    answer.status = match value.as_str() {
                        Some("") => Status::Empty,
                        Some("Success") => Status::Success,
                        Some("Failure") => Status::Failure,
                        _ => bail!("`{field}` must be Success or Failure"),
                    }
                }
                "message" => answer.message = value.as_str().context("`message` must be text")?.to_owned(),
                "retryafterseconds" => {
                    let seconds = value.as_u64().and_then(|seconds| seconds.try_into().ok());
                    answer.retry_after_seconds =
                        seconds.with_context(|| format!("`{field}` must be a whole number, 0 or more"))?;
                }
                _ => {}
            }
        }
        Ok(answer)
    }

    /// As Cluster API joins those of its extensions: the first failure, or else the soonest retry and every message.
    pub(super) fn join(answers: &[Self]) -> Self {
        if let Some(failure) = answers.iter().find(|answer| answer.status == Status::Failure) {
            return failure.clone();
        }
        let retries = answers.iter().map(|answer| answer.retry_after_seconds);
        let messages = answers.iter().map(|answer| answer.message.as_str()).filter(|message| !message.is_empty());
        Self {
            status: if let [only] = answers { only.status } else { Status::Success },
            message: messages.collect::<Vec<_>>().join(", "),
            retry_after_seconds: retries.filter(|seconds| *seconds > 0).min().unwrap_or(0),
        }
    }
}

//! Responders that pass the request on, to a webhook or a command, and read a hook response from it.

use anyhow::anyhow;
use serde_json::Value;

use super::{Answer, Call, CallVariables, Responder, answer::Status};
use crate::transport::{http::Endpoint, process::Program};

impl Responder for Endpoint<CallVariables> {
    async fn respond(&self, call: &Call<'_>) -> anyhow::Result<Answer> {
        let request = match self.request(&call.scope()) {
            Ok(request) => request.json(call.request).confidential(call.object.is_revealed_secret()),
            Err(failure) => return Ok(Answer::fail(failure)),
        };
        let response = self.send(request).await?.success().map_err(|failure| anyhow!("{failure}"))?;
        Ok(read(&response.json()?))
    }
}

impl Responder for Program<CallVariables> {
    async fn respond(&self, call: &Call<'_>) -> anyhow::Result<Answer> {
        let finished = match self.run(&call.scope(), format!("{}\n", call.request).as_bytes()).await {
            Ok(finished) => finished,
            Err(failure) if failure.is_rejection() => return Ok(Answer::fail(failure)),
            Err(failure) => return Err(anyhow!("{failure}")),
        };
        let has_exited = finished.code().is_some();
        match finished.success_redacting(|text| call.object.redact(text).into_owned()) {
            Ok(finished) => Ok(read(&finished.json()?)),
            // That is how a script says no.
            Err(failure) if has_exited => Ok(Answer::fail(failure)),
            Err(failure) => Err(anyhow!("{failure}")),
        }
    }
}

/// Silence is consent, but JSON such as `{"allowed": false}` must not pass for it.
fn read(response: &Value) -> Answer {
    match Answer::read(response) {
        _ if response.is_null() => Answer::proceed(),
        Ok(answer) if answer.status == Status::Empty => Answer::fail("the answer has no `status`"),
        Ok(answer) => answer,
        Err(error) => Answer::fail(error.context("the answer is no hook response")),
    }
}

//! Makes an object exist, and keeps the fields that others have set.

use anyhow::{Context as _, bail};
use serde_json::Value;

use super::{
    request::{self, Verb},
    target::note_write,
};
use crate::{
    cluster::Resource,
    handler::Context,
    object::{self, Key, Object},
};

/// What [`create_or_update`] did, or what a diff asks of it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Operation {
    Create,
    Update,
    None,
}

/// Creates `expected` if no object has its name. Otherwise `diff(expected, live)` edits the live object and returns
/// [`Operation::Update`] to have it written, or [`Operation::None`]; see [`diffs`](super::diffs). An error from
/// `diff` is how it refuses an object that is not ours.
///
/// `diff` sees a Secret's real values. A conflict is returned, not retried.
pub async fn create_or_update(
    context: &Context,
    resource: &Resource,
    expected: &Value,
    diff: impl FnOnce(&Value, &mut Value) -> anyhow::Result<Operation>,
) -> anyhow::Result<Operation> {
    let name = expected["metadata"]["name"].as_str().context("the object has no metadata.name")?;
    anyhow::ensure!(!name.contains('/'), "a name cannot hold `/`");
    let key = Key::new(expected["metadata"]["namespace"].as_str().filter(|_| resource.namespaced), name);
    let (operation, verb, mut body) = match request::get(context, resource, &key).await? {
        None => (Operation::Create, Verb::Create, expected.clone()),
        Some(text) => {
            let mut live: Value = object::parse(&text)?;
            let guard = ["uid", "resourceVersion"].map(|field| (field, live["metadata"][field].clone()));
            match diff(expected, &mut live)? {
                Operation::None => return Ok(Operation::None),
                Operation::Create => bail!("a diff asked to create {} {key}, which exists", resource.api.kind),
                Operation::Update => {}
            }
            super::merge(&mut live, &serde_json::json!({"metadata": Value::from_iter(guard)}));
            (Operation::Update, Verb::Update, live)
        }
    };
    body["apiVersion"] = resource.api.api_version.as_str().into();
    body["kind"] = resource.api.kind.as_str().into();
    let answer = request::send(context, resource, &key, verb, &body).await.map_err(|error| redact(error, &body))?;
    let written = request::ingest(context, resource, &answer)?;
    if body["metadata"]["resourceVersion"] != *written.resource_version() {
        note_write(context, resource, &written);
    }
    Ok(operation)
}

/// An admission webhook may quote the Secret that it refuses.
pub(super) fn redact(error: anyhow::Error, sent: &Value) -> anyhow::Error {
    let text = format!("{error:#}");
    match Object::from_value(sent).map(|sent| sent.redact(&text).into_owned()) {
        Ok(redacted) if redacted != text => anyhow::Error::msg(redacted),
        _ => error,
    }
}

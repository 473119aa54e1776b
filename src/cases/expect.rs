//! What handlers would get, beside what a case says that they should.

use std::{collections::BTreeSet, fmt};

use serde::Deserialize;
use serde_json::{Map, Value, json};

use crate::{Cause, Event, EventType, object::diff};

/// One delivery or failure. Only the keys that are given are compared.
#[derive(Deserialize, serde::Serialize)]
#[serde(deny_unknown_fields)]
pub(super) struct Expected {
    watcher: Option<String>,
    handler: Option<String>,
    #[serde(rename = "type")]
    kind: Option<EventType>,
    cause: Option<Cause>,
    object: Option<Value>,
    old: Option<Value>,
    sends: Option<Value>,
    /// A part of the message.
    error: Option<String>,
}

pub(super) struct Outcome {
    watcher: String,
    /// `None` for the filter.
    handler: Option<String>,
    event: Option<Event>,
    sent: Sent,
}

pub(super) enum Sent {
    /// The handler's preview, if it gives one.
    Preview(Option<Value>),
    Error(String),
}

impl Outcome {
    pub fn new(watcher: &str, handler: Option<&str>, event: Option<Event>, sent: Sent) -> Self {
        Self { watcher: watcher.into(), handler: handler.map(Into::into), event, sent }
    }

    /// With the keys of [`Expected`].
    fn value(&self) -> Value {
        let mut value = self.event.as_ref().and_then(|event| serde_json::to_value(event).ok()).unwrap_or_default();
        (value["watcher"], value["handler"]) = (json!(self.watcher), json!(self.handler));
        match &self.sent {
            Sent::Preview(preview) => value["sends"] = json!(preview),
            Sent::Error(error) => value["error"] = json!(error),
        }
        value
    }

    fn label(&self) -> String {
        let kind = self.event.as_ref().map_or("failure", |event| event.kind.as_str());
        format!("{kind} at {}/{}", self.watcher, self.handler.as_deref().unwrap_or("filter"))
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let event = self.event.as_ref().map(|event| format!("{} ({})", event.kind.as_str(), event.cause.as_str()));
        match (event, &self.sent) {
            (None, Sent::Error(error)) => write!(f, "`when` failed: {error}"),
            (Some(event), Sent::Error(error)) => write!(f, "gets {event}, and fails: {error}"),
            (event, Sent::Preview(Some(preview))) => {
                write!(f, "gets {}, and sends {preview}", event.unwrap_or_default())
            }
            (event, Sent::Preview(None)) => write!(f, "gets {}", event.unwrap_or_default()),
        }
    }
}

/// The faults, as lines of a diff. With no expectations, only failures are faults.
pub(super) fn judge(expected: Option<&[Expected]>, outcomes: &[Outcome]) -> Vec<String> {
    let is_judged = |outcome: &&Outcome| expected.is_some() || matches!(outcome.sent, Sent::Error(_));
    let outcomes: Vec<_> = outcomes.iter().filter(is_judged).map(|outcome| (outcome, outcome.value())).collect();
    let wanted: Vec<_> = expected.unwrap_or_default().iter().map(Expected::value).collect();
    let differences: Vec<Vec<_>> =
        wanted.iter().map(|wanted| outcomes.iter().map(|(_, actual)| differences(wanted, actual)).collect()).collect();

    // The order of the list is free, so a loose expectation must not take the outcome that a strict one needs.
    let mut met_by = vec![None; outcomes.len()];
    let unmet: Vec<_> =
        (0..wanted.len()).filter(|it| !pair(*it, &differences, &mut met_by, &mut BTreeSet::new())).collect();
    let mut spare: Vec<_> = (0..outcomes.len()).filter(|outcome| met_by[*outcome].is_none()).collect();
    let mut lines = Vec::new();
    for expectation in unmet {
        let nearest = (0..spare.len()).min_by_key(|position| differences[expectation][spare[*position]].len());
        match nearest.map(|position| spare.remove(position)) {
            Some(outcome) => {
                lines.push(format!("{} is not as expected (-):", outcomes[outcome].0.label()));
                lines.extend(differences[expectation][outcome].iter().cloned());
            }
            None => lines.push(format!("- expected, but missing: {}", wanted[expectation])),
        }
    }
    lines.extend(spare.into_iter().map(|outcome| format!("+ not expected: {}", outcomes[outcome].0.label())));
    lines
}

/// Finds `expectation` an outcome, moving others to another that fits them if need be.
fn pair(
    expectation: usize,
    differences: &[Vec<Vec<String>>],
    met_by: &mut [Option<usize>],
    tried: &mut BTreeSet<usize>,
) -> bool {
    let found = (0..met_by.len()).find(|outcome| {
        differences[expectation][*outcome].is_empty()
            && tried.insert(*outcome)
            && met_by[*outcome].is_none_or(|other| pair(other, differences, met_by, tried))
    });
    found.inspect(|outcome| met_by[*outcome] = Some(expectation)).is_some()
}

impl Expected {
    fn value(&self) -> Value {
        let mut value = json!(self);
        value.as_object_mut().into_iter().for_each(|keys| keys.retain(|_, value| !value.is_null()));
        value
    }
}

fn differences(wanted: &Value, actual: &Value) -> Vec<String> {
    let mut compared = if *wanted == json!({}) { json!({}) } else { named_parts(wanted, actual) };
    match (wanted["error"].as_str(), actual["error"].as_str()) {
        (Some(part), Some(error)) if error.contains(part) => compared["error"] = part.into(),
        (None, Some(error)) => compared["error"] = error.into(),
        _ => {}
    }
    let changes = diff(&wanted.to_string(), &compared.to_string());
    let sides = changes.iter().flat_map(|it| [('-', &it.path, &it.old), ('+', &it.path, &it.new)]);
    sides.filter_map(|(sign, path, value)| Some(format!("{sign} {path}: {}", value.as_ref()?))).collect()
}

/// `actual` with just the keys that `wanted` has. An absent one is `null`.
fn named_parts(wanted: &Value, actual: &Value) -> Value {
    match (wanted, actual) {
        (Value::Object(wanted), Value::Object(_)) if !wanted.is_empty() => {
            Map::from_iter(wanted.iter().map(|(key, inner)| (key.clone(), named_parts(inner, &actual[key])))).into()
        }
        (Value::Array(_), Value::Array(items)) => {
            items.iter().enumerate().map(|(index, item)| named_parts(&wanted[index], item)).collect()
        }
        (Value::Number(a), Value::Number(b)) if (a.is_f64() || b.is_f64()) && a.as_f64() == b.as_f64() => {
            wanted.clone()
        }
        _ => actual.clone(),
    }
}

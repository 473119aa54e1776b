//! Cases in YAML, and events recorded from the stdout handler. A recorded event is a step as it stands.

use std::{collections::BTreeMap, path::Path, rc::Rc};

use serde::Deserialize;
use serde_json::{Map, Value};

use super::expect::Expected;
use crate::{
    Cause, EventType,
    reconcile::merge,
    settings::{FileError, Invalid, YamlFile, from_value, read_text},
};

const MAX_RECORDING_LEN: u64 = 256 << 20;

/// Turns a fault within a step into one that names its line.
pub(super) type Locate = Box<dyn FnOnce(Invalid) -> FileError>;

pub(crate) struct Case {
    pub name: String,
    pub(super) is_recording: bool,
    pub(super) steps: Box<dyn Iterator<Item = Result<(Step, Locate), FileError>>>,
}

/// One thing that happens to an object in the cluster.
#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct Step {
    pub watcher: Option<String>,
    #[serde(rename = "type")]
    pub kind: Option<EventType>,
    pub cause: Option<Cause>,
    pub old: Option<Value>,
    object: Option<Value>,
    patch: Option<Map<String, Value>>,
    pub namespace_labels: Option<BTreeMap<String, String>>,
    pub expect: Option<Vec<Expected>>,
    #[serde(rename = "id")]
    _id: Option<Value>,
}

impl Step {
    /// The object's state after the step. `last` is that of the step before.
    pub fn object(&self, last: Option<&Value>) -> Result<Value, Invalid> {
        self.old.as_ref().map(check_identity).transpose().map_err(|invalid| invalid.under("old"))?;
        let base = self.object.as_ref().or(self.old.as_ref()).or(last);
        let mut object = base.cloned().ok_or_else(|| Invalid::new("give an `object`"))?;
        self.patch.iter().for_each(|patch| merge(&mut object, &patch.clone().into()));
        check_identity(&object).map_err(|invalid| invalid.under("object"))?;
        let differs = |old: &Value| IDENTITY.iter().any(|field| old.pointer(field) != object.pointer(field));
        if self.old.as_ref().is_some_and(differs) {
            return Err(Invalid::at("old", "it must have the same apiVersion, kind, namespace and name as `object`"));
        }
        Ok(object)
    }
}

/// All but the first are required.
const IDENTITY: [&str; 4] = ["/metadata/namespace", "/apiVersion", "/kind", "/metadata/name"];

fn check_identity(object: &Value) -> Result<(), Invalid> {
    let has_text = |field: &&str| object.pointer(field).and_then(Value::as_str).is_some_and(|text| !text.is_empty());
    let is_given = usize::from(object.pointer(IDENTITY[0]).is_some());
    match IDENTITY[1 - is_given..].iter().find(|field| !has_text(field)) {
        Some(field) => Err(Invalid::new(format!("an object needs `{}`, as text", field[1..].replace('/', ".")))),
        None => Ok(()),
    }
}

pub(crate) fn read(path: &Path) -> Result<Vec<Case>, FileError> {
    let (name, text) = (path.display().to_string(), read_text(path, MAX_RECORDING_LEN)?);
    if next_json(&text).0.is_some_and(|first| first.is_ok_and(|first| first.get("object").is_some())) {
        return Ok(vec![recording(name, text)]);
    }
    let file = Rc::new(YamlFile::new(&name, text)?);
    cases(&file).map_err(|invalid| file.error(&invalid))
}

/// The first value, and its length.
fn next_json(text: &str) -> (Option<serde_json::Result<Value>>, usize) {
    let mut values = serde_json::Deserializer::from_str(text).into_iter();
    (values.next(), values.byte_offset())
}

/// Parsed event by event, since trees take many times the memory of their text.
fn recording(name: String, text: String) -> Case {
    let (file, mut at, mut line) = (name.clone(), 0, 1);
    let steps = std::iter::from_fn(move || {
        let (value, len) = next_json(&text[at..]);
        let read = &text[at..at + len];
        let place = format!("{file}:{}", line + read[..len - read.trim_start().len()].matches('\n').count());
        (at, line) = (at + len, line + read.matches('\n').count());
        let locate = move |invalid: Invalid| invalid.located(&place);
        let value = value?.map_err(|error| Invalid::new(format!("not an event in JSON ({error} of the event)")));
        Some(match value.and_then(|value| from_value(value, Vec::new)) {
            Ok(step) => Ok((step, Box::new(locate) as Locate)),
            Err(invalid) => Err(locate(invalid)),
        })
    });
    Case { name, is_recording: true, steps: Box::new(steps) }
}

fn cases(file: &Rc<YamlFile>) -> Result<Vec<Case>, Invalid> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields)]
    struct Top {
        cases: Vec<Map<String, Value>>,
    }

    let cases = match file.top_keys() {
        Some(keys) => from_value::<Top>(keys.into(), Vec::new)?.cases,
        None if file.value().is_array() => from_value(file.value().clone(), Vec::new)?,
        None => return Err(Invalid::new("expected a map with the key `cases`, or one event in JSON on each line")),
    };
    if cases.is_empty() {
        return Err(Invalid::at("cases", "list at least one case"));
    }
    cases.into_iter().enumerate().map(|(index, keys)| case(file, index, keys)).collect()
}

/// A case is one step with a name, or a name and `steps`.
fn case(file: &Rc<YamlFile>, index: usize, mut keys: Map<String, Value>) -> Result<Case, Invalid> {
    let is_bare_list = file.value().is_array();
    let in_case =
        move |invalid: Invalid| if is_bare_list { invalid.under(index) } else { invalid.under(index).under("cases") };
    let name = keys.remove("name").map(crate::settings::text).transpose();
    let name = name.map_err(|error| in_case(Invalid::at("name", error)))?;
    let steps: Vec<_> = match keys.remove("steps") {
        None => vec![(None, keys.into())],
        Some(Value::Array(steps)) if keys.is_empty() && !steps.is_empty() => (0..).map(Some).zip(steps).collect(),
        Some(_) => return Err(in_case(Invalid::at("steps", "expected a list of steps, with only `name` beside it"))),
    };
    let steps = steps.into_iter().map(|(position, step): (Option<usize>, Value)| {
        let in_step = move |invalid: Invalid| match position {
            Some(position) => in_case(invalid.under(position).under("steps")),
            None => in_case(invalid),
        };
        if step.get("expect").is_some_and(Value::is_null) {
            return Err(in_step(Invalid::at("expect", "write `expect: []` to expect nothing")));
        }
        let (step, file) = (from_value(step, || vec!["name".into(), "steps".into()]).map_err(in_step)?, file.clone());
        Ok((step, Box::new(move |invalid| file.error(&in_step(invalid))) as Locate))
    });
    let steps = Box::new(steps.collect::<Result<Vec<_>, _>>()?.into_iter().map(Ok));
    Ok(Case { name: name.unwrap_or_else(|| format!("case {}", index + 1)), is_recording: false, steps })
}

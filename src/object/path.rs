//! Paths into JSON text.

use std::{borrow::Cow, fmt, str::FromStr};

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::Deserialize;

use super::scan;

const MAX_SEGMENTS: usize = 100;

/// A path such as `spec.containers[*].image` or `metadata.labels["app.kubernetes.io/name"]`.
///
/// A field name applied to a list applies to each of its items.
#[derive(Clone, Debug, PartialEq, Eq, Deserialize)]
#[serde(try_from = "String")]
pub struct Path(pub(crate) Vec<Segment>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Segment {
    Field(String),
    Index(usize),
    Each,
}

impl Path {
    /// The JSON text of every value at this path.
    pub fn select<'a>(&self, json: &'a str) -> Vec<&'a str> {
        let mut found = Vec::new();
        collect(&mut found, json, &self.0);
        found
    }

    /// Whether one of the two paths lies within the other, list positions aside.
    pub(crate) fn overlaps(&self, other: &Self) -> bool {
        self.fields().zip(other.fields()).all(|(ours, theirs)| ours == theirs)
    }

    /// The field names, without list positions.
    pub fn fields(&self) -> impl Iterator<Item = &str> {
        self.0.iter().filter_map(|segment| if let Segment::Field(name) = segment { Some(name.as_str()) } else { None })
    }
}

/// `text` starts with a value, and may run on past its end.
fn collect<'a>(found: &mut Vec<&'a str>, text: &'a str, path: &[Segment]) {
    let Some((segment, rest)) = path.split_first() else { return found.push(scan::first_value(text)) };
    let mut enter = |inner: Option<&'a str>| inner.into_iter().for_each(|inner| collect(found, inner, rest));
    match segment {
        Segment::Field(name) if text.starts_with('[') => {
            scan::items(text).for_each(|item| enter(scan::seek(item, name)))
        }
        Segment::Field(name) => enter(scan::seek(text, name)),
        Segment::Index(index) => enter(scan::items(text).nth(*index)),
        Segment::Each => {
            scan::items(text).chain(scan::members(text).map(|member| member.value)).map(Some).for_each(enter)
        }
    }
}

/// `json` with only the named paths and the parents of theirs that exist. Unnamed list items become `null`.
pub(crate) fn project(json: &str, paths: &[Path]) -> String {
    let mut out = String::with_capacity(json.len().min(128));
    copy(&mut out, json, &paths.iter().map(|path| path.0.as_slice()).collect::<Vec<_>>(), false);
    out
}

/// `value` may run on past its end, as for [`collect`].
fn copy(out: &mut String, value: &str, paths: &[&[Segment]], in_list: bool) {
    // A list within a list is kept whole, so that the object's depth cannot become our recursion's.
    let is_list = value.starts_with('[') && !in_list;
    if paths.iter().any(|path| path.is_empty()) || !(is_list || value.starts_with('{')) {
        return out.push_str(scan::first_value(value));
    }
    let mut inner = Vec::new();
    if is_list {
        out.push('[');
        for (position, item) in scan::items(value).enumerate() {
            inner.clear();
            inner.extend(paths.iter().filter_map(|path| match path[0] {
                Segment::Field(_) => Some(*path),
                Segment::Index(index) if index != position => None,
                _ => Some(&path[1..]),
            }));
            out.push_str(if position > 0 { "," } else { "" });
            if inner.is_empty() { out.push_str("null") } else { copy(out, item, &inner, true) }
        }
        return out.push(']');
    }
    out.push('{');
    let (mut rest, mut unmet) = (&value[1..], paths.len());
    while let Some(key) = scan::take(&mut rest) {
        let name = scan::string(key).unwrap_or_default();
        inner.clear();
        for path in paths {
            match &path[0] {
                Segment::Field(field) if *field == name => unmet = unmet.saturating_sub(1),
                Segment::Each => {}
                _ => continue,
            }
            inner.push(&path[1..]);
        }
        if !inner.is_empty() {
            scan::push_key(out, key);
            copy(out, scan::skip_separators(rest), &inner, false);
        }
        if unmet == 0 || scan::take(&mut rest).is_none() {
            break;
        }
    }
    out.push('}');
}

impl FromStr for Path {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let invalid = |cause: &str| format!("`{text}` is not a path: {cause}");
        let mut rest = text.trim();
        rest = rest.strip_prefix("$.").or(rest.strip_prefix('.')).unwrap_or(rest);
        let mut segments = Vec::new();
        while segments.is_empty() || !rest.is_empty() {
            if let Some(inside) = rest.strip_prefix('[') {
                let (segment, after) = bracket(inside)
                    .ok_or_else(|| invalid(r#"brackets hold a number, `*` or a quoted name, as in a["b.c"]"#))?;
                segments.push(segment);
                rest = after;
                continue;
            }
            if !segments.is_empty() {
                rest = rest.strip_prefix('.').ok_or_else(|| invalid("expected `.` or `[` after `]`"))?;
            }
            let (name, after) = rest.split_at(rest.find(['.', '[']).unwrap_or(rest.len()));
            if name.is_empty() {
                return Err(invalid("a field name is missing"));
            } else if !name.chars().all(is_plain) && name != "*" {
                return Err(invalid(r#"quote a name with dots or other signs, as in labels["example.com/app"]"#));
            }
            segments.push(if name == "*" { Segment::Each } else { Segment::Field(name.to_owned()) });
            rest = after;
        }
        if segments.len() > MAX_SEGMENTS {
            return Err(invalid(&format!("it has more than {MAX_SEGMENTS} parts")));
        }
        Ok(Self(segments))
    }
}

fn is_plain(character: char) -> bool {
    character.is_alphanumeric() || matches!(character, '_' | '-' | '$' | '@')
}

/// Reads what follows a `[`, up to and including its `]`.
fn bracket(mut text: &str) -> Option<(Segment, &str)> {
    if text.starts_with('"') {
        let name = scan::string(scan::take(&mut text)?)?;
        return Some((Segment::Field(name.into_owned()), text.strip_prefix(']')?));
    }
    if let Some(quoted) = text.strip_prefix('\'') {
        return quoted.split_once("']").map(|(name, after)| (Segment::Field(name.to_owned()), after));
    }
    let (inside, after) = text.split_once(']')?;
    Some((if matches!(inside, "" | "*") { Segment::Each } else { Segment::Index(inside.parse().ok()?) }, after))
}

impl TryFrom<String> for Path {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

impl fmt::Display for Path {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (position, segment) in self.0.iter().enumerate() {
            match segment {
                Segment::Field(name) if !matches!(name.as_str(), "" | "$") && name.chars().all(is_plain) => {
                    write!(f, "{}{name}", if position > 0 { "." } else { "" })?;
                }
                Segment::Field(name) => write!(f, "[{}]", serde_json::Value::from(name.as_str()))?,
                Segment::Index(index) => write!(f, "[{index}]")?,
                Segment::Each => f.write_str("[*]")?,
            }
        }
        Ok(())
    }
}

impl JsonSchema for Path {
    fn schema_name() -> Cow<'static, str> {
        "Path".into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        String::json_schema(generator)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use serde_json::Value;

    use super::*;
    use crate::object::scan::tests::{awkward_json, seeded};

    const POD: &str = r#"{"labels":{"a.b/c":"x","d":"y"},"containers":[{"image":"i","n":1},{"image":"j"}]}"#;

    #[test]
    fn selects_through_lists_and_quoted_names() {
        let select = |path: &str| path.parse::<Path>().unwrap().select(POD);
        assert_eq!(select(r#"labels["a.b/c"]"#), [r#""x""#]);
        assert_eq!(select(".labels['a.b/c']"), [r#""x""#]);
        assert_eq!(select("containers[*].image"), [r#""i""#, r#""j""#]);
        assert_eq!(select("containers.image"), [r#""i""#, r#""j""#]);
        assert_eq!(select("containers[1].image"), [r#""j""#]);
    }

    #[test]
    fn an_unquoted_label_key_is_refused_rather_than_never_matching() {
        assert!("labels.a.b/c".parse::<Path>().unwrap_err().contains("quote a name"));
    }

    #[test]
    fn projection_keeps_named_paths_only() {
        let paths = ["labels.d", "containers[*].n", "absent.x"].map(|path| path.parse().unwrap());
        assert_eq!(project(POD, &paths), r#"{"labels":{"d":"y"},"containers":[{"n":1},{}]}"#);
        let overlapping = ["labels.d", "labels.d", "*.absent", "labels"].map(|path| path.parse().unwrap());
        assert_eq!(project(POD, &overlapping), r#"{"labels":{"a.b/c":"x","d":"y"},"containers":[{},{}]}"#);
        assert_eq!(project(POD, &overlapping[..2]), r#"{"labels":{"d":"y"}}"#);
    }

    fn step<'a>(value: &'a Value, segment: &Segment) -> Vec<&'a Value> {
        match (value, segment) {
            (Value::Array(items), Segment::Field(name)) => items.iter().filter_map(|item| item.get(name)).collect(),
            (_, Segment::Field(name)) => value.get(name).into_iter().collect(),
            (_, Segment::Index(index)) => value.get(index).into_iter().collect(),
            (Value::Array(items), Segment::Each) => items.iter().collect(),
            (_, Segment::Each) => value.as_object().into_iter().flat_map(|map| map.values()).collect(),
        }
    }

    proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn a_path_that_parses_prints_as_itself(text in r#"[a.\[\]"'*0\\é$]{0,12}"#) {
            if let Ok(path) = text.parse::<Path>() {
                prop_assert_eq!(path.to_string().parse::<Path>(), Ok(path));
            }
        }

        #[test]
        fn selection_agrees_with_a_tree(value in awkward_json(), path in r"(\[\*\]|\[0\]|\[1\]|\['a'\]){1,3}") {
            let (path, text): (Path, _) = (path.parse().unwrap(), value.to_string());
            let selected: Vec<Value> = path.select(&text).iter().map(|found| found.parse().unwrap()).collect();
            let expected = path.0.iter().fold(vec![&value], |values, segment| {
                values.into_iter().flat_map(|value| step(value, segment)).collect()
            });
            prop_assert_eq!(selected.iter().collect::<Vec<_>>(), expected);
        }

        #[test]
        fn projection_is_json_and_keeps_what_the_path_selects(value in awkward_json(), path in r"(\[\*\]|\[0\]|\[.a.\]){1,3}") {
            if let Ok(path) = path.parse::<Path>() {
                let text = value.to_string();
                let projected = project(&text, std::slice::from_ref(&path));
                prop_assert!(serde_json::from_str::<Value>(&projected).is_ok());
                prop_assert_eq!(path.select(&projected), path.select(&text));
            }
        }
    }
}

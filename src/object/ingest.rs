//! Turns the server's text into an [`Object`].

use anyhow::Context as _;
use serde_json::Value;
use xxhash_rust::xxh3::xxh3_64;

use super::{
    Key, Masker, Object, Stamp,
    scan::{self, Member},
};

const BROKEN: &str = "an object is not well-formed";

/// Prepares the objects of one resource.
pub(crate) struct Ingest {
    /// Items of built-in lists lack `apiVersion` and `kind`, and metadata-only ones carry the wrong pair, so
    /// every object is given the same opening.
    opening: String,
    /// Set for Secrets.
    masker: Option<Masker>,
}

impl Ingest {
    pub fn new(api_version: &str, kind: &str, masker: Masker) -> Self {
        Self {
            opening: format!(r#"{{"apiVersion":{},"kind":{}"#, Value::from(api_version), Value::from(kind)),
            masker: ((api_version, kind) == ("v1", "Secret")).then_some(masker),
        }
    }

    /// An object that did not come from a server, and names its own kind.
    pub fn value(value: &Value, masker: &Masker) -> anyhow::Result<Object> {
        let field = |name| value.get(name).and_then(Value::as_str).unwrap_or_default();
        Ok(Self::new(field("apiVersion"), field("kind"), masker.clone()).object(&value.to_string(), false)?.0)
    }

    /// The object that `served` starts with, and its resourceVersion.
    pub fn object<'a>(&self, served: &'a str, managed_fields: bool) -> anyhow::Result<(Object, &'a str)> {
        let mut text = String::with_capacity(self.opening.len() + served.len());
        text.push_str(&self.opening);
        let [mut name, mut namespace, mut uid, mut version] = [""; 4];
        let mut rest = served.strip_prefix('{').context(BROKEN)?;
        while let Some(key) = scan::take(&mut rest) {
            if key != r#""metadata""# {
                let value = scan::take(&mut rest).context(BROKEN)?;
                if !matches!(key, r#""apiVersion""# | r#""kind""#) {
                    scan::push_member(&mut text, Member { key, value });
                }
                continue;
            }
            // Entered without looking for its end first: most of an object is often its managedFields.
            rest = scan::skip_separators(rest).strip_prefix('{').context(BROKEN)?;
            text.push_str(r#","metadata":{"#);
            while let Some(key) = scan::take(&mut rest) {
                let value = scan::take(&mut rest).context(BROKEN)?;
                match key {
                    r#""name""# => name = value,
                    r#""namespace""# => namespace = value,
                    r#""uid""# => uid = value,
                    r#""resourceVersion""# => version = value.trim_matches('"'),
                    r#""managedFields""# if !managed_fields => continue,
                    _ => {}
                }
                scan::push_member(&mut text, Member { key, value });
            }
            rest = scan::skip_separators(rest).strip_prefix('}').context(BROKEN)?;
            text.push('}');
        }
        anyhow::ensure!(scan::skip_separators(rest).starts_with('}'), BROKEN);
        text.push('}');
        // A raw line break can only be white space between tokens.
        if memchr::memchr2(b'\n', b'\r', text.as_bytes()).is_some() {
            text.retain(|character| !matches!(character, '\n' | '\r'));
        }

        let name = scan::string(name).context("an object has no metadata.name")?;
        let key = Key::new(scan::string(namespace).as_deref(), &name);
        let (text, revealed) = match &self.masker {
            Some(masker) => (masker.mask(&text), Some(text)),
            None => (text, None),
        };
        let stamp = Stamp {
            uid: Stamp::hash_uid(uid.trim_matches('"')),
            version: version.parse().unwrap_or_else(|_| xxh3_64(text.as_bytes())),
        };
        Ok((Object::new(text, key, stamp, revealed), version))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn list_items_and_watch_events_give_the_same_text() {
        let ingest = Ingest::new("v1", "ConfigMap", Masker::random());
        let rest = r#""metadata":{"managedFields":[{}],"name":"a","resourceVersion":"7"},"data":{"n":1.50}}"#;
        let (listed, watched) = (format!("{{{rest}"), format!(r#"{{"kind":"ConfigMap","apiVersion":"v1",{rest}"#));
        let expected =
            r#"{"apiVersion":"v1","kind":"ConfigMap","metadata":{"name":"a","resourceVersion":"7"},"data":{"n":1.50}}"#;
        for served in [listed, watched] {
            let (object, version) = ingest.object(&served, false).unwrap();
            assert_eq!((object.json(), version), (expected, "7"));
            assert!(ingest.object(&served, true).unwrap().0.get(&["metadata", "managedFields"]).is_some());
        }
    }
}

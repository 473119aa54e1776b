//! The file, without whatever may be a credential that was written inline.

use serde_json::Value;

const MASK: &str = "***";
/// Keys with free-form content, into which people paste tokens.
const FREE_FORM: [&str; 5] = ["headers", "env", "body", "args", "stringdata"];
const SUGGESTIVE: [&str; 9] =
    ["pass", "token", "secret", "credential", "auth", "apikey", "accesskey", "privatekey", "signature"];
/// Keys whose URLs may lack a scheme.
const ADDRESSES: [&str; 4] = ["url", "endpoint", "server", "servers"];

pub(super) fn redacted(file: &Value) -> Value {
    let mut file = file.clone();
    if let Some(keys) = file.as_object_mut() {
        // Where an anchor is defined, nothing says what it is for.
        keys.retain(|key, _| !key.starts_with("x-"));
    }
    redact("", &mut file);
    file
}

fn redact(key: &str, value: &mut Value) {
    match value {
        Value::String(text) if text.contains("://") || ADDRESSES.contains(&key) => *text = origin(text),
        Value::Array(words) if key == "command" => words.iter_mut().skip(1).for_each(mask),
        Value::Array(items) => items.iter_mut().for_each(|item| redact(key, item)),
        Value::Object(fields) => {
            let is_secret = fields.get("kind").is_some_and(|kind| kind == "Secret");
            for (key, value) in fields {
                let key = key.to_lowercase().replace(['-', '_', '.'], "");
                let is_suggestive = key != "secrets" && SUGGESTIVE.iter().any(|word| key.contains(word));
                if is_suggestive || FREE_FORM.contains(&key.as_str()) || (is_secret && key == "data") {
                    mask(value);
                } else {
                    redact(&key, value);
                }
            }
        }
        _ => {}
    }
}

fn mask(value: &mut Value) {
    match value {
        Value::Object(fields) => fields.values_mut().for_each(mask),
        Value::Array(items) => items.iter_mut().for_each(mask),
        Value::String(_) | Value::Number(_) => *value = MASK.into(),
        Value::Bool(_) | Value::Null => {}
    }
}

/// A chat service's token is in the path. The text may be a template, so no URL parser can be asked.
fn origin(url: &str) -> String {
    let (scheme, rest) = url.split_at(url.find("://").map_or(0, |at| at + 3));
    let (authority, path) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    let host = authority.rsplit_once('@').map_or_else(|| authority.to_owned(), |(_, host)| format!("{MASK}@{host}"));
    match path {
        "" | "/" => format!("{scheme}{host}{path}"),
        // Perhaps a password with a slash in it.
        _ if path.contains('@') => format!("{scheme}{MASK}"),
        _ => format!("{scheme}{host}/{MASK}"),
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn inline_credentials_go() {
        let handlers = json!([
            {"url": "https://u:hunter2@h:1/hunter2?k=hunter2", "headers": {"X-Key": "hunter2"}, "body": {"a": "hunter2"}},
            {"url": "https://u:hunter2/x@h", "servers": ["hunter2@h:4222"]},
            {"command": ["curl", "-uhunter2"], "env": {"A": "hunter2"}},
            {"objects": [{"kind": "Secret", "data": {"a": "hunter2"}, "stringData": {"a": "hunter2"}}]},
            {"desired": {"masterPassword": "hunter2", "API_KEY": "hunter2", "dsn": "postgres://u:hunter2@db"}},
        ]);
        let shown = redacted(&json!({"x-anchor": "hunter2", "watchers": [{"handlers": handlers}]}));
        assert!(!shown.to_string().contains("hunter2"), "{shown}");
        assert_eq!(shown["watchers"][0]["handlers"][0]["url"], "https://***@h:1/***");
        assert_eq!(shown["watchers"][0]["handlers"][2]["command"], json!(["curl", "***"]));
    }

    #[test]
    fn ordinary_settings_stay() {
        let handler = json!({"type": "webhook", "url": "http://127.0.0.1:8080", "secrets": "reveal", "concurrency": 2});
        let file = json!({"watchers": [{"plural": "secrets", "filter": "example.com/sync", "handlers": [handler]}]});
        assert_eq!(redacted(&file), file);
    }
}

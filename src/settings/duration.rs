use std::{borrow::Cow, time::Duration};

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Deserializer, de::Error as _};
use serde_json::Value;

/// Keeps sums with the clock from overflowing.
const MAX: Duration = Duration::from_secs(10 * 365 * 24 * 3600);

/// A duration written as `500ms`, `30s` or `1h30m`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct HumanDuration(pub Duration);

impl HumanDuration {
    pub const fn secs(seconds: u64) -> Self {
        Self(Duration::from_secs(seconds))
    }
}

impl<'de> Deserialize<'de> for HumanDuration {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let text = match Value::deserialize(deserializer)? {
            Value::String(text) => text,
            other => other.to_string(),
        };
        let cause = match humantime::parse_duration(text.trim()) {
            // humantime reads this as months, which nobody means here.
            Ok(_) if text.contains('M') => "write minutes as `m`".to_owned(),
            Ok(duration) if duration <= MAX => return Ok(Self(duration)),
            Ok(_) => "the limit is 10 years".to_owned(),
            Err(error) => error.to_string(),
        };
        Err(D::Error::custom(format!("`{text}` is not a duration such as 30s, 5m or 1h30m: {cause}")))
    }
}

impl JsonSchema for HumanDuration {
    fn schema_name() -> Cow<'static, str> {
        "Duration".into()
    }

    fn json_schema(_: &mut SchemaGenerator) -> Schema {
        schemars::json_schema!({"description": "Such as 30s, 5m or 1h30m.", "anyOf": [{"type": "string"}, {"const": 0}]})
    }
}

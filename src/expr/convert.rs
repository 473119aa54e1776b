//! Between JSON and CEL values.

use std::collections::HashMap;

use base64::{Engine as _, engine::general_purpose::STANDARD};
use cel::objects::OptionalValue;
use serde_json::Value;

/// Whole numbers become `int`, as in Kubernetes, rather than the `uint` that serde would give.
pub(super) fn to_cel(value: Value) -> cel::Value {
    match value {
        Value::Null => cel::Value::Null,
        Value::Bool(value) => cel::Value::Bool(value),
        Value::Number(number) => {
            number.as_i64().map_or_else(|| cel::Value::Float(number.as_f64().unwrap_or(f64::NAN)), cel::Value::Int)
        }
        Value::String(text) => text.into(),
        Value::Array(items) => items.into_iter().map(to_cel).collect::<Vec<_>>().into(),
        Value::Object(map) => map.into_iter().map(|(key, item)| (key, to_cel(item))).collect::<HashMap<_, _>>().into(),
    }
}

pub(super) fn to_json(value: &cel::Value) -> Result<Value, String> {
    Ok(match value {
        cel::Value::Null => Value::Null,
        cel::Value::Bool(value) => (*value).into(),
        cel::Value::Int(number) => (*number).into(),
        cel::Value::UInt(number) => (*number).into(),
        cel::Value::Float(number) if number.is_finite() => (*number).into(),
        cel::Value::String(text) => text.as_str().into(),
        cel::Value::Bytes(bytes) => STANDARD.encode(bytes.as_slice()).into(),
        cel::Value::Timestamp(time) => time.to_rfc3339().replace("+00:00", "Z").into(),
        cel::Value::Duration(duration) => format!("{}s", duration.as_seconds_f64()).into(),
        cel::Value::List(items) => items.iter().map(to_json).collect::<Result<_, _>>()?,
        cel::Value::Map(map) => {
            map.map.iter().map(|(key, item)| Ok((key.to_string(), to_json(item)?))).collect::<Result<_, String>>()?
        }
        other => match <&OptionalValue>::try_from(other) {
            Ok(optional) => optional.value().map_or(Ok(Value::Null), to_json)?,
            Err(_) => return Err(format!("gave a {} that JSON cannot hold", other.type_of())),
        },
    })
}

//! Settings that have a short form.

use std::{borrow::Cow, marker::PhantomData, ops::Deref};

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Deserializer, de::DeserializeOwned};
use serde_json::Value;

use super::{Invalid, from_value};

/// A map read as `Long`, or anything else read as `Short` and converted. Unlike an untagged enum, it keeps the error
/// of the form that was meant.
pub struct ShortOr<Short, Long>(Long, PhantomData<Short>);

impl<Short, Long> Deref for ShortOr<Short, Long> {
    type Target = Long;

    fn deref(&self) -> &Long {
        &self.0
    }
}

impl<'de, Short: DeserializeOwned, Long: DeserializeOwned + From<Short>> Deserialize<'de> for ShortOr<Short, Long> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        let long = match Value::deserialize(deserializer)? {
            map @ Value::Object(_) => from_value::<Long>(map, Vec::new),
            other => from_value::<Short>(other, Vec::new).map(Long::from),
        };
        long.map(|long| Self(long, PhantomData)).map_err(Invalid::into_serde)
    }
}

impl<Short: JsonSchema, Long: JsonSchema> JsonSchema for ShortOr<Short, Long> {
    fn inline_schema() -> bool {
        true
    }

    fn schema_name() -> Cow<'static, str> {
        format!("{}Or{}", Short::schema_name(), Long::schema_name()).into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        schemars::json_schema!({"anyOf": [generator.subschema_for::<Short>(), generator.subschema_for::<Long>()]})
    }
}

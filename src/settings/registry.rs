//! Maps `type:` names in the file to config structs.

use std::{
    any::{Any, TypeId},
    borrow::Cow,
    cell::RefCell,
    collections::BTreeMap,
    ops::Deref,
    sync::Arc,
};

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Deserializer, de::DeserializeOwned};
use serde_json::{Map, Value, json};

use super::{Invalid, did_you_mean, from_value};

/// A family of plug-ins, such as handlers or providers. Implement it for the family's `dyn Trait`.
pub trait PluginKind: 'static {
    /// What messages call a member, such as "handler".
    const NOUN: &'static str;
}

/// The plug-ins that a file may name.
#[derive(Clone, Default)]
pub struct Registry(BTreeMap<TypeId, BTreeMap<&'static str, Entry>>);

type Parse<K> = Box<dyn Fn(Value, &[&str]) -> Result<Arc<K>, Invalid> + Send + Sync>;

#[derive(Clone)]
struct Entry {
    /// A `Parse<K>`.
    parse: Arc<dyn Any + Send + Sync>,
    schema: fn(&mut SchemaGenerator) -> Schema,
}

thread_local! {
    /// serde and schemars pass no context, so plug-ins within plug-ins find the registry here.
    static CURRENT: RefCell<Registry> = RefCell::default();
}

impl Registry {
    /// Registers config struct `C` as the plug-in of family `K` that is called `name`, replacing any other.
    pub fn plugin<K, C>(mut self, name: &'static str, wrap: fn(C) -> Arc<K>) -> Self
    where
        K: PluginKind + ?Sized,
        C: DeserializeOwned + JsonSchema + 'static,
    {
        let parse: Parse<K> = Box::new(move |value, shared_keys| {
            let keys = || {
                let schema = C::json_schema(&mut SchemaGenerator::default());
                let own = schema.get("properties").and_then(Value::as_object).into_iter().flat_map(Map::keys);
                own.cloned().chain(shared_keys.iter().map(|key| (*key).to_owned())).collect()
            };
            from_value(value, keys).map(wrap)
        });
        let entry = Entry { parse: Arc::new(parse), schema: C::json_schema };
        self.0.entry(TypeId::of::<K>()).or_default().insert(name, entry);
        self
    }

    /// Runs `read` with this registry serving every [`Plugin`] that is deserialized or described within it.
    pub fn scoped<T>(&self, read: impl FnOnce() -> T) -> T {
        let outer = CURRENT.replace(self.clone());
        let result = read();
        CURRENT.set(outer);
        result
    }

    fn current<K: ?Sized + 'static>() -> BTreeMap<&'static str, Entry> {
        CURRENT.with_borrow(|registry| registry.0.get(&TypeId::of::<K>()).cloned().unwrap_or_default())
    }
}

/// A config field of the form `{type: NAME, …}`, read by whichever struct is registered under that name.
pub struct Plugin<K: ?Sized> {
    name: &'static str,
    config: Arc<K>,
}

impl<K: PluginKind + ?Sized> Plugin<K> {
    pub fn new(name: &'static str, config: Arc<K>) -> Self {
        Self { name, config }
    }

    pub fn type_name(&self) -> &'static str {
        self.name
    }

    pub fn config(&self) -> &Arc<K> {
        &self.config
    }

    /// The names registered in the current [`Registry::scoped`].
    pub fn names() -> Vec<&'static str> {
        Registry::current::<K>().into_keys().collect()
    }

    /// Reads `settings` as the plug-in called `name`. `shared_keys` are those that the caller has taken out,
    /// to suggest for a misspelt key.
    pub fn named(name: &str, settings: Value, shared_keys: &[&str]) -> Result<Self, Invalid> {
        let entries = Registry::current::<K>();
        let Some((name, entry)) = entries.get_key_value(name) else {
            let (hint, known) = (did_you_mean(name, Self::names()), Self::names().join(", "));
            return Err(Invalid::at("type", format!("unknown {} `{name}`{hint} (known: {known})", K::NOUN)));
        };
        let parse = entry.parse.downcast_ref::<Parse<K>>().expect("entries are filed under their kind");
        Ok(Self { name, config: parse(settings, shared_keys)? })
    }

    /// As [`named`](Self::named), taking the name from the key `type`.
    pub fn typed(mut settings: Map<String, Value>, shared_keys: &[&str]) -> Result<Self, Invalid> {
        match settings.remove("type") {
            Some(Value::String(name)) => Self::named(&name, Value::Object(settings), shared_keys),
            _ => Err(Invalid::new(format!("a {} needs a `type`: one of {}", K::NOUN, Self::names().join(", ")))),
        }
    }

    /// Each registered name with the schema of its settings.
    pub fn schemas(generator: &mut SchemaGenerator) -> Vec<(&'static str, Schema)> {
        Registry::current::<K>().into_iter().map(|(name, entry)| (name, (entry.schema)(generator))).collect()
    }

    /// The schema of any member of the family, each with `shared` properties besides its own.
    pub fn schema_with(generator: &mut SchemaGenerator, shared: &Map<String, Value>) -> Schema {
        let variants = Self::schemas(generator).into_iter().map(|(name, schema)| {
            let mut schema = schema.to_value();
            let mut properties = shared.clone();
            properties.extend(schema["properties"].as_object().cloned().unwrap_or_default());
            properties.insert("type".into(), json!({"const": name}));
            schema["properties"] = properties.into();
            schema["required"] =
                schema["required"].as_array().into_iter().flatten().cloned().chain(["type".into()]).collect();
            schema
        });
        schemars::json_schema!({"oneOf": variants.collect::<Vec<_>>()})
    }
}

impl<K: ?Sized> Clone for Plugin<K> {
    fn clone(&self) -> Self {
        Self { name: self.name, config: self.config.clone() }
    }
}

impl<K: ?Sized> Deref for Plugin<K> {
    type Target = K;

    fn deref(&self) -> &K {
        &self.config
    }
}

impl<'de, K: PluginKind + ?Sized> Deserialize<'de> for Plugin<K> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::typed(Map::deserialize(deserializer)?, &[]).map_err(Invalid::into_serde)
    }
}

impl<K: PluginKind + ?Sized> JsonSchema for Plugin<K> {
    fn schema_name() -> Cow<'static, str> {
        K::NOUN.into()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        Self::schema_with(generator, &Map::new())
    }
}

//! Providers in watchers.yaml: inline, or by name from the top-level `providers`.

use std::{borrow::Cow, collections::BTreeMap, sync::Arc, time::Duration};

use schemars::{JsonSchema, Schema, SchemaGenerator};
use serde::{Deserialize, Deserializer, de::DeserializeOwned};
use serde_json::Value;

use super::{Instances, LoadBalancers, ProviderError, ProviderResult, Resources, Routes, throttle::Throttle};
use crate::{
    Context, Registry,
    handler::{Section, Sections},
    settings::{Invalid, Plugin, PluginKind, did_you_mean},
};

/// The keys of a provider's entry, apart from `type`.
pub trait ProviderConfig: DeserializeOwned + JsonSchema + 'static {
    /// Checks the settings and makes the provider. This runs when the file is read, even by `crwatcher check`, so it
    /// does no I/O: connect, and read credentials, on first use.
    fn build(self) -> Result<Capabilities, Invalid>;
}

/// What a provider can do. All of it is optional.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct Capabilities {
    /// For `cloud-sync`, by `kind`.
    pub resources: BTreeMap<String, Arc<dyn Resources>>,
    /// For `cloud-node` and `cloud-node-lifecycle`.
    pub instances: Option<Arc<dyn Instances>>,
    /// For `cloud-service`.
    pub load_balancers: Option<Arc<dyn LoadBalancers>>,
    /// For `cloud-route`.
    pub routes: Option<Arc<dyn Routes>>,
}

impl Capabilities {
    /// Adds a kind of resource for `cloud-sync`.
    pub fn with_resources(mut self, kind: &str, resources: impl Resources) -> Self {
        self.resources.insert(kind.to_owned(), Arc::new(resources));
        self
    }

    pub fn with_instances(self, instances: impl Instances) -> Self {
        Self { instances: Some(Arc::new(instances)), ..self }
    }

    pub fn with_load_balancers(self, load_balancers: impl LoadBalancers) -> Self {
        Self { load_balancers: Some(Arc::new(load_balancers)), ..self }
    }

    pub fn with_routes(self, routes: impl Routes) -> Self {
        Self { routes: Some(Arc::new(routes)), ..self }
    }
}

struct Built(Result<Capabilities, Invalid>);

impl PluginKind for Built {
    const NOUN: &'static str = "provider";
}

impl Registry {
    /// Makes `type: NAME` mean the provider that `C` configures.
    pub fn provider<C: ProviderConfig>(self, name: &'static str) -> Self {
        self.plugin::<Built, C>(name, |config| Arc::new(Built(config.build())))
    }
}

/// One configured provider. Clones share its connections and its throttle.
#[derive(Clone)]
pub struct Provider {
    type_name: &'static str,
    capabilities: Arc<Capabilities>,
    throttle: Arc<Throttle>,
}

impl Provider {
    /// How long one call to a capability may take.
    pub const DEADLINE: Duration = Duration::from_secs(30);

    pub fn new(type_name: &'static str, capabilities: Capabilities) -> Self {
        Self { type_name, capabilities: Arc::new(capabilities), throttle: Arc::default() }
    }

    pub fn type_name(&self) -> &'static str {
        self.type_name
    }

    pub fn capabilities(&self) -> &Capabilities {
        &self.capabilities
    }

    /// Runs one call to a capability, under the provider's throttle and [`DEADLINE`](Self::DEADLINE).
    pub async fn call<T>(&self, call: impl Future<Output = ProviderResult<T>>) -> ProviderResult<T> {
        self.call_within(Self::DEADLINE, call).await
    }

    /// As [`call`](Self::call), for one that takes longer, such as a list of many pages.
    pub async fn call_within<T>(
        &self,
        deadline: Duration,
        call: impl Future<Output = ProviderResult<T>>,
    ) -> ProviderResult<T> {
        self.throttle.call(deadline, call).await
    }

    /// As [`call_within`](Self::call_within), for a call that changes the cloud. It is refused unless this replica leads.
    pub async fn change<T>(
        &self,
        context: &Context,
        deadline: Duration,
        call: impl Future<Output = ProviderResult<T>>,
    ) -> ProviderResult<T> {
        // The throttle may have kept us waiting, so this is asked at the last moment.
        let as_leader = async {
            if context.is_leader() { call.await } else { Err(ProviderError::refused("this replica is not the leader")) }
        };
        self.call_within(deadline, as_leader).await
    }

    fn from_plugin(plugin: &Plugin<Built>) -> Result<Self, Invalid> {
        Ok(Self::new(plugin.type_name(), plugin.config().0.clone()?))
    }
}

impl<'de> Deserialize<'de> for Provider {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::from_plugin(&Plugin::deserialize(deserializer)?).map_err(Invalid::into_serde)
    }
}

impl JsonSchema for Provider {
    fn schema_name() -> Cow<'static, str> {
        Plugin::<Built>::schema_name()
    }

    fn json_schema(generator: &mut SchemaGenerator) -> Schema {
        Plugin::<Built>::json_schema(generator)
    }
}

/// Providers by name. All handlers that name one share it.
#[derive(Deserialize, JsonSchema)]
pub struct Providers(BTreeMap<String, Provider>);

impl Section for Providers {}

/// The name of an entry in `providers`, or a provider given here.
#[derive(Clone, JsonSchema)]
#[schemars(untagged)]
pub enum ProviderRef {
    Named(String),
    Inline(Provider),
}

impl ProviderRef {
    /// A fault is reported at the key `provider`.
    pub fn resolve(&self, sections: &Sections) -> Result<Provider, Invalid> {
        let name = match self {
            Self::Inline(provider) => return Ok(provider.clone()),
            Self::Named(name) => name,
        };
        let section = sections.get::<Providers>();
        let all = || section.iter().flat_map(|section| &section.0);
        all().find(|(known, _)| *known == name).map(|(_, provider)| provider.clone()).ok_or_else(|| {
            let hint = match did_you_mean(name, all().map(|(known, _)| known.as_str())) {
                hint if hint.is_empty() => "; declare it there, or write `provider: {type: …}`".to_owned(),
                hint => hint,
            };
            Invalid::at("provider", format!("the top-level `providers` has no `{name}`{hint}"))
        })
    }
}

impl<'de> Deserialize<'de> for ProviderRef {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Value::deserialize(deserializer)? {
            Value::String(name) => Ok(Self::Named(name)),
            Value::Object(map) => Plugin::typed(map, &[]).and_then(|it| Provider::from_plugin(&it)).map(Self::Inline),
            _ => Err(Invalid::new("expected the name of an entry in `providers`, or a map with a `type`")),
        }
        .map_err(Invalid::into_serde)
    }
}

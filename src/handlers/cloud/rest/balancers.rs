//! Load balancers: a declared kind of resource, and how Services map to it.

use std::{collections::BTreeMap, sync::Arc};

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::variables::{ValueTemplate, Variables, shaped, unsendable};
use crate::{
    Object,
    handlers::cloud::{Backend, Ingress, LoadBalancers, Observed, ProviderResult, Resources},
    settings::{Invalid, did_you_mean},
};

/// Load balancers for Services.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "RestLoadBalancers")]
pub(super) struct BalancersConfig {
    /// The entry of `resources` that has their calls.
    kind: String,
    /// A balancer's settings, from the Service as `object`, and `nodes`. One that is null is not managed.
    desired: BTreeMap<String, ValueTemplate>,
    /// A list of `{ip, hostname, ipMode}`, from `resource`. An entry with neither address is left out.
    ingress: ValueTemplate,
}

pub(super) struct RestBalancers {
    resources: Arc<dyn Resources>,
    config: BalancersConfig,
}

impl RestBalancers {
    pub fn new(kinds: &BTreeMap<String, Arc<dyn Resources>>, config: BalancersConfig) -> Result<Self, Invalid> {
        let Some(resources) = kinds.get(&config.kind).cloned() else {
            let hint = did_you_mean(&config.kind, kinds.keys().map(String::as_str));
            return Err(Invalid::at("kind", format!("`resources` has no `{}`{hint}", config.kind)));
        };
        if let Some(fields) = resources.fields()
            && let Some(key) = config.desired.keys().find(|key| !fields.contains(&key.as_str()))
        {
            let cause = format!("the `state` of {} has no `{key}`{}", config.kind, did_you_mean(key, fields));
            return Err(Invalid::at(key, cause).under("desired"));
        }
        Ok(Self { resources, config })
    }
}

impl LoadBalancers for RestBalancers {
    fn resources(&self) -> &dyn Resources {
        &*self.resources
    }

    fn desired(&self, service: &Object, backends: &[Backend]) -> ProviderResult<Option<Map<String, Value>>> {
        let (variables, mut desired) = (Variables::about(Some(service)).with("nodes", backends), Map::new());
        for (key, template) in &self.config.desired {
            let value = template.render(&variables.scope()).map_err(unsendable)?;
            desired.extend((!value.is_null()).then(|| (key.clone(), value)));
        }
        Ok(Some(desired))
    }

    fn ingress(&self, balancer: &Observed) -> ProviderResult<Vec<Ingress>> {
        let variables = Variables::of(&balancer.outputs);
        let mut all: Vec<Ingress> = shaped(Some(&self.config.ingress), &variables.scope(), "a list of `{ip}`")?;
        for Ingress { ip, hostname, .. } in &mut all {
            [ip, hostname].into_iter().for_each(|address| _ = address.take_if(|address| address.is_empty()));
        }
        all.retain(|ingress| ingress.ip.is_some() || ingress.hostname.is_some());
        Ok(all)
    }
}

//! The `rest` provider: a JSON API, described in watchers.yaml.

mod api;
mod call;
mod collection;
mod kind;
mod paging;
mod tags;
mod variables;

use std::{collections::BTreeMap, sync::Arc};

use schemars::JsonSchema;
use serde::Deserialize;

use self::{
    api::{Api, Errors, Tasks},
    kind::{Kind, KindConfig},
    paging::Paging,
    variables::Names,
};
use super::{Capabilities, ProviderConfig};
use crate::{
    settings::Invalid,
    transport::http::{Auth, Client, ClientTls, Headers, UrlTemplate},
};

/// Any JSON API.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct RestConfig {
    /// What each call's `path` is appended to.
    url: UrlTemplate,
    auth: Option<Auth>,
    /// Sent with every call.
    #[serde(default)]
    headers: Headers<Names>,
    #[serde(default)]
    tls: ClientTls,
    /// Conditions that replace the usual meanings of HTTP statuses.
    #[serde(default)]
    errors: Errors,
    /// How calls with `items` find their next page. The default is the `Link` header.
    paging: Option<Paging>,
    /// How to wait for a write that the API carries out in the background.
    tasks: Option<Tasks>,
    /// The kinds of resource, by name.
    #[serde(default)]
    resources: BTreeMap<String, KindConfig>,
}

impl ProviderConfig for RestConfig {
    fn build(self) -> Result<Capabilities, Invalid> {
        let Self { url, headers, errors, paging, tasks, .. } = self;
        tasks.as_ref().map_or(Ok(()), Tasks::check).map_err(|invalid| invalid.under("tasks"))?;
        let client = Client::new(&self.tls, self.auth.as_ref());
        let api = Arc::new(Api { url, headers, client, errors, paging, tasks });
        let mut capabilities = Capabilities::default();
        for (name, config) in self.resources {
            let kind = Kind::new(api.clone(), config).map_err(|invalid| invalid.under(&name).under("resources"))?;
            capabilities = capabilities.with_resources(&name, kind);
        }
        Ok(capabilities)
    }
}

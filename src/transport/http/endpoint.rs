//! The common case: JSON in, JSON out.

use std::sync::OnceLock;

use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use super::{Auth, Client, ClientTls, Headers, HttpMethod, Request, Response, UrlTemplate};
use crate::{
    Failure,
    expr::{Scope, Template, Variables},
    settings::HumanDuration,
};

/// An HTTP endpoint.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase", bound = "V: Variables")]
#[schemars(rename = "Endpoint", bound = "")]
pub struct Endpoint<V = ()> {
    /// A template, or a credential that holds the whole URL.
    pub url: UrlTemplate<V>,
    /// POST by default.
    #[serde(default)]
    pub method: HttpMethod,
    #[serde(default)]
    pub headers: Headers<V>,
    pub auth: Option<Auth>,
    #[serde(default)]
    pub tls: ClientTls,
    /// The deadline for one call. The default is 30s.
    pub timeout: Option<HumanDuration>,
    #[serde(skip)]
    client: OnceLock<Client>,
}

impl<V> Endpoint<V> {
    /// Sends `body`, and gives the JSON of a 2xx answer; `null` if it is empty.
    pub async fn call_json(&self, scope: &Scope<'_>, body: &Value) -> Result<Value, Failure> {
        Ok(self.send(self.request(scope)?.json(body)).await?.success()?.json()?)
    }

    /// A request with the templates filled in, and no body yet.
    pub fn request(&self, scope: &Scope<'_>) -> Result<Request, Failure> {
        let request = self.headers.apply(scope, Request::new(self.method, self.url.render(scope)?))?;
        Ok(match self.timeout.filter(|timeout| !timeout.0.is_zero()) {
            Some(timeout) => request.timeout(timeout.0),
            None => request,
        })
    }

    /// Those of the URL and of the headers.
    pub fn templates(&self) -> impl Iterator<Item = &Template<V>> {
        self.url.template().into_iter().chain(self.headers.templates())
    }

    /// Sends with this endpoint's `auth` and `tls`, and gives the answer whatever its status.
    pub async fn send(&self, request: Request) -> anyhow::Result<Response> {
        self.client.get_or_init(|| Client::new(&self.tls, self.auth.as_ref())).send(request).await
    }
}

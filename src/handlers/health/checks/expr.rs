//! A CEL expression over the checked object, or another.

use schemars::JsonSchema;
use serde::Deserialize;

use super::not_found;
use crate::{
    cluster::ResourceRef,
    expr::{Expr, Template, Variables},
    handler::Permission,
    handlers::health::{Finding, HealthCheck, State, Subject},
    settings::ShortOr,
    source::Namespaces,
};

struct Other;

impl Variables for Other {
    const NAMES: &'static [&'static str] = &["other"];
}

/// Healthy while an expression holds.
#[derive(Deserialize, JsonSchema)]
#[serde(transparent)]
pub(super) struct ExprCheck(ShortOr<Expr<Other>, Expressions>);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(inline)]
struct Expressions {
    healthy: Expr<Other>,
    /// Asked when `healthy` does not hold.
    progressing: Option<Expr<Other>>,
    /// The detail when `healthy` does not hold.
    message: Option<Template<Other>>,
    /// The object that the expressions see as `other`.
    other: Option<Reference>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[schemars(inline)]
struct Reference {
    #[serde(default)]
    group: String,
    #[serde(default)]
    version: String,
    plural: String,
    name: Template,
    /// For `crwatcher rbac`: the resource has no namespace.
    #[serde(default)]
    cluster_scoped: bool,
}

impl From<Expr<Other>> for Expressions {
    fn from(healthy: Expr<Other>) -> Self {
        Self { healthy, progressing: None, message: None, other: None }
    }
}

impl Reference {
    fn resource(&self) -> ResourceRef {
        ResourceRef::new(&self.group, &self.version, &self.plural)
    }
}

impl HealthCheck for ExprCheck {
    async fn check(&self, subject: &Subject<'_>) -> anyhow::Result<Finding> {
        let Expressions { healthy, progressing, message, other: reference } = &*self.0;
        let mut other = None;
        if let Some(reference) = reference {
            let name = reference.name.render(subject.scope())?;
            other = subject.read(&reference.resource(), &name).await?;
            if other.is_none() {
                return Ok(not_found(
                    &reference.plural,
                    &name,
                    subject.namespace().filter(|_| !reference.cluster_scoped),
                ));
            }
        }
        let scope = subject.scope().clone().with_json("other", other.as_ref().map_or("null", |other| other.json()));
        if healthy.test(&scope)? {
            return Ok(Finding::healthy());
        }
        let is_progressing = progressing.as_ref().map_or(Ok(false), |progressing| progressing.test(&scope))?;
        let detail = match message {
            Some(message) => other.iter().fold(message.render(&scope)?, |text, other| other.redact(&text).into()),
            None => format!("`{}` is false", healthy.source()),
        };
        Ok(Finding::new(if is_progressing { State::Progressing } else { State::Unhealthy }, detail))
    }

    fn permissions(&self, namespaces: &Namespaces) -> Vec<Permission> {
        let needs = |other: &Reference| {
            Subject::to_read(&other.resource(), if other.cluster_scoped { &Namespaces::All } else { namespaces })
        };
        self.0.other.iter().flat_map(needs).collect()
    }
}

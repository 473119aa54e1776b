//! Holds a step until an expression is true.

use anyhow::Context as _;
use schemars::JsonSchema;
use serde::Deserialize;

use super::{Answer, Call, CallVariables, Hook, Responder, path_segment};
use crate::{
    Key, Object,
    cluster::ResourceRef,
    expr::{Expr, Template, Variables},
    handler::Permission,
    settings::{HumanDuration, Invalid},
    source::Namespaces,
};

const DEFAULT_RETRY: HumanDuration = HumanDuration::secs(10);

struct WithOther;

impl Variables for WithOther {
    const NAMES: &'static [&'static str] = &["request", "other"];
}

/// Holds the step until an expression is true.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct Gate {
    /// The step goes ahead when this is true.
    expr: Expr<WithOther>,
    /// An object that the expression sees as `other`, which is `null` while there is none.
    other: Option<Other>,
    /// The reason that is shown while the step waits.
    message: Option<Template<WithOther>>,
    /// When to look again. The default is 10s.
    retry_after: Option<HumanDuration>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
#[schemars(inline)]
struct Other {
    #[serde(default)]
    group: String,
    #[serde(default)]
    version: String,
    plural: String,
    name: Template<CallVariables>,
    /// The default is that of the Cluster, or of the object that is being deleted.
    namespace: Option<Template<CallVariables>>,
    /// For `crwatcher rbac`: the resource has no namespaces.
    #[serde(default)]
    cluster_scoped: bool,
}

impl Responder for Gate {
    /// Not being able to tell is no reason to let a step go, so this gives no error for a policy to forgive.
    async fn respond(&self, call: &Call<'_>) -> anyhow::Result<Answer> {
        Ok(self.decide(call).await.unwrap_or_else(Answer::fail))
    }

    fn validate(&self, hook: Option<Hook>) -> Result<(), Invalid> {
        if let Some(hook) = hook.filter(|hook| !hook.can_block()) {
            Err(Invalid::at("type", format!("{hook} cannot block, so a gate has no effect on it")))
        } else if self.other.is_none() && !self.expr.paths("other").is_empty() {
            Err(Invalid::at("expr", "it uses `other`, so name that object under the key `other`"))
        } else {
            Ok(())
        }
    }

    fn permissions(&self, namespaces: &Namespaces) -> Vec<Permission> {
        let Some(other) = &self.other else { return Vec::new() };
        let mut need = Permission::new(&other.group, &other.plural, &["get"]);
        need.names.extend(other.name.literal().map(str::to_owned));
        vec![match other.namespace.as_ref().map(Template::literal) {
            _ if other.cluster_scoped => need,
            None => need.within(namespaces),
            Some(Some(namespace)) => need.in_namespace(namespace),
            Some(None) => need,
        }]
    }
}

impl Gate {
    async fn decide(&self, call: &Call<'_>) -> anyhow::Result<Answer> {
        let (mut other, mut missing) = (None, None);
        if let Some(wanted) = &self.other {
            let name = wanted.name.render(&call.scope())?;
            other = wanted.fetch(call, &name).await?;
            missing = other.is_none().then(|| format!("{} {name} does not exist", wanted.plural));
        }
        let scope = call.scope().with_json("other", other.as_ref().map_or("null", Object::json));
        let cause = match self.expr.test(&scope) {
            Ok(true) => return Ok(Answer::proceed()),
            Ok(false) => None,
            // Most often a status that has not been written yet.
            Err(error) => missing.or(Some(error.to_string())),
        };
        let message = self.message.as_ref().and_then(|message| message.render(&scope).ok());
        let message = message.unwrap_or_else(|| format!("waiting until `{}`", self.expr.source()));
        let reason = cause.iter().fold(message, |message, cause| format!("{message} ({cause})"));
        Ok(Answer::hold(self.retry_after.unwrap_or(DEFAULT_RETRY).0, reason))
    }
}

impl Other {
    /// From the server, since a stale copy could let a step go too early. A Secret is masked.
    async fn fetch(&self, call: &Call<'_>, name: &str) -> anyhow::Result<Option<Object>> {
        let cluster = call.environment.cluster()?;
        let resource = cluster.resolve(&ResourceRef::new(&self.group, &self.version, &self.plural)).await?;
        let given = self.namespace.as_ref().map(|namespace| namespace.render(&call.scope())).transpose()?;
        let namespace =
            || path_segment(given.as_deref().or(call.object.namespace()).context("`other` needs a `namespace`")?);
        let key = Key::new(resource.namespaced.then(namespace).transpose()?, path_segment(name)?);
        let found = cluster.get(&resource, &key).await.with_context(|| format!("cannot get {} {name}", self.plural))?;
        found.map(|revealed| Object::from_value(&revealed.parse()?)).transpose()
    }
}

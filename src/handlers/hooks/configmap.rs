//! Answers from a ConfigMap beside the Cluster, with the names and keys of Cluster API's test extension.

use std::{collections::BTreeMap, time::Duration};

use anyhow::Context as _;
use k8s_openapi::api::core::v1::ConfigMap;
use kube::api::{Api, ObjectMeta, Patch, PatchParams, PostParams};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use super::{Answer, Call, Hook, Responder, path_segment};
use crate::{
    handler::Permission,
    settings::{Invalid, YamlFile},
    source::Namespaces,
};

const RETRY: Duration = Duration::from_secs(5);
/// The hooks of Cluster API v1.3, and whether each blocked there.
const FIRST_HOOKS: [(Hook, bool); 6] = [
    (Hook::BeforeClusterCreate, true),
    (Hook::AfterControlPlaneInitialized, false),
    (Hook::BeforeClusterUpgrade, true),
    (Hook::AfterControlPlaneUpgrade, true),
    (Hook::AfterClusterUpgrade, false),
    (Hook::BeforeClusterDelete, true),
];

/// Answers what a ConfigMap beside the Cluster says, and records the answer there.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct ConfigMapResponder {}

impl Responder for ConfigMapResponder {
    async fn respond(&self, call: &Call<'_>) -> anyhow::Result<Answer> {
        Ok(look_up(call).await.unwrap_or_else(Answer::fail))
    }

    fn validate(&self, hook: Option<Hook>) -> Result<(), Invalid> {
        hook.map(drop).ok_or_else(|| Invalid::at("type", "`configmap` answers Cluster API's hooks only; use a `gate`"))
    }

    fn permissions(&self, namespaces: &Namespaces) -> Vec<Permission> {
        vec![Permission::new("", "configmaps", &["get", "create", "patch"]).within(namespaces)]
    }
}

/// Where the answer to one call is kept.
struct Place {
    name: String,
    /// What its two keys start with.
    prefix: String,
    /// What a new ConfigMap holds.
    initial: BTreeMap<String, String>,
    /// The answer if the key is missing.
    fallback: Answer,
    /// Whether the record has a retry even if that is 0.
    blocks: bool,
}

impl Place {
    fn of(call: &Call<'_>, hook: Hook) -> Self {
        let (cluster, blocks) = (call.object.name(), hook.can_block());
        let fallback = match call.setting("defaultAllHandlersToBlocking") {
            Some("true") if blocks => Answer::hold(RETRY, ""),
            _ => Answer::proceed(),
        };
        if let Some(config) = call.setting("extensionConfigName").filter(|name| !name.is_empty()) {
            let versions = hook.version_fields().iter().map(|field| call.request[field].as_str().unwrap_or_default());
            let prefix = versions.fold(hook.to_string(), |key, version| format!("{key}-{}", version.replace('+', "_")));
            let name = format!("{cluster}-{config}-test-extension-hookresponses");
            return Self { name, prefix, initial: BTreeMap::new(), fallback, blocks };
        }
        let initial = FIRST_HOOKS.map(|(hook, blocks)| {
            let retry = if blocks { format!(r#", "RetryAfterSeconds": {}"#, RETRY.as_secs()) } else { String::new() };
            (format!("{hook}-preloadedResponse"), format!(r#"{{"Status": "Success"{retry}}}"#))
        });
        // Those who call a later hook refuse an empty status.
        let first = FIRST_HOOKS.iter().find(|(first, _)| *first == hook);
        let (fallback, blocks) = first.map_or((fallback, blocks), |(_, blocks)| (Answer::default(), *blocks));
        let name = format!("{cluster}-test-extension-hookresponses");
        Self { name, prefix: hook.to_string(), initial: initial.into(), fallback, blocks }
    }
}

async fn look_up(call: &Call<'_>) -> anyhow::Result<Answer> {
    let hook = call.hook.context("there is no hook to answer")?;
    let Place { name, prefix, initial, fallback, blocks } = Place::of(call, hook);
    let namespace = path_segment(call.object.namespace().context("the Cluster has no namespace")?)?;
    let api = Api::<ConfigMap>::namespaced(call.environment.client()?, namespace);
    let failed = |verb| format!("cannot {verb} the ConfigMap {namespace}/{name}");

    let map = match api.get_opt(path_segment(&name)?).await.with_context(|| failed("read"))? {
        Some(map) => map,
        None => {
            let metadata = ObjectMeta { name: Some(name.clone()), ..ObjectMeta::default() };
            let map = ConfigMap { metadata, data: Some(initial), ..ConfigMap::default() };
            match api.create(&PostParams::default(), &map).await {
                Err(kube::Error::Api(status)) if status.code == 409 => api.get(&name).await,
                created => created,
            }
            .with_context(|| failed("create"))?
        }
    };
    let (data, key) = (map.data.unwrap_or_default(), format!("{prefix}-preloadedResponse"));
    let answer = match data.get(&key).filter(|text| !text.trim().is_empty()) {
        Some(text) => {
            let file = YamlFile::new(&key, text.clone()).with_context(|| failed("use"))?;
            Answer::read(file.value()).context(key).with_context(|| failed("use"))?
        }
        None => fallback,
    };

    let (key, status, retry) =
        (format!("{prefix}-actualResponseStatus"), answer.status.as_str(), answer.retry_after_seconds);
    let record = match blocks || (retry > 0 && hook.can_block()) {
        true => format!("Status: {status}, RetryAfterSeconds: {retry}"),
        false => status.to_owned(),
    };
    if data.get(&key) != Some(&record) {
        let patch = Patch::Merge(json!({"data": {key: record}}));
        api.patch(&name, &PatchParams::default(), &patch).await.with_context(|| failed("update"))?;
    }
    Ok(answer)
}

//! The `hold-deletion` handler: keeps its finalizer on an object until the responders let it go.

use std::{collections::BTreeMap, time::Duration};

use parking_lot::Mutex;
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::json;

use super::{
    Call,
    answer::Status,
    responder::{Entry, FailurePolicy, Panel},
};
use crate::{
    Context, Event, EventType, Failure, Handler, HandlerConfig, HandlerResult, Key, Outcome, Profile,
    handler::{Permission, Report, Setup},
    reconcile::{Recorder, permissions},
    settings::Invalid,
    transport::excerpt,
};

const MAX_NOTES: usize = 50;
const MAX_REASON_LEN: usize = 1000;

/// Holds the deletion of each object until the responders let it go.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
pub(super) struct HoldDeletionConfig {
    responder: Option<Entry>,
    /// Several responders, all of which must let the object go.
    responders: Option<Vec<Entry>>,
    #[serde(default)]
    failure_policy: FailurePolicy,
}

pub(super) struct HoldDeletion {
    config: HoldDeletionConfig,
    context: Context,
    recorder: Recorder,
    /// Each with the reason.
    waiting: Mutex<BTreeMap<Key, String>>,
}

impl HoldDeletionConfig {
    fn panel(&self) -> Panel<'_> {
        Panel { one: &self.responder, many: &self.responders, policy: self.failure_policy }
    }
}

impl HandlerConfig for HoldDeletionConfig {
    type Handler = HoldDeletion;

    fn build(&self, context: Context) -> anyhow::Result<HoldDeletion> {
        Ok(HoldDeletion { config: self.clone(), recorder: Recorder::new(&context), context, waiting: Mutex::default() })
    }

    fn validate(&self, _: &Setup<'_>) -> Result<(), Invalid> {
        self.panel().validate(None)
    }

    fn profile(&self) -> Profile {
        // The responders get the whole timeout; the Event and the finalizer come after.
        Profile { reconcile: true, finalizer: true, timeout_grace: Duration::from_secs(15), ..Profile::default() }
    }

    fn permissions(&self, setup: &Setup<'_>) -> Vec<Permission> {
        let namespaces = &setup.watched.namespaces;
        [self.panel().permissions(namespaces), permissions::to_record_events(namespaces)].concat()
    }
}

impl Handler for HoldDeletion {
    async fn handle(&self, event: &Event) -> HandlerResult {
        let object = &event.object;
        if event.kind == EventType::Deleted || !object.is_deleting() || !object.has_finalizer(self.context.finalizer())
        {
            self.waiting.lock().remove(event.key());
            return Ok(Outcome::done());
        }
        let request = json!({"kind": "BeforeDeleteRequest", "object": object.parse::<serde_json::Value>()?});
        let call = Call { hook: None, object, request: &request, environment: &self.context };
        let answer = self.config.panel().ask(&call, self.context.timeout().unwrap_or(Duration::MAX)).await;
        let reason = match answer.message.as_str() {
            "" => "the responder gave no reason".to_owned(),
            message => excerpt(&event.redact(message), MAX_REASON_LEN),
        };
        self.waiting.lock().remove(event.key());
        if answer.status == Status::Failure {
            self.recorder.warning(object, "DeletionGateFailed", &reason).await;
            Err(Failure::retry(reason))
        } else if answer.retry_after_seconds > 0 {
            self.waiting.lock().insert(event.key().clone(), reason.clone());
            self.recorder.normal(object, "DeletionHeld", &reason).await;
            Ok(Outcome::requeue(Duration::from_secs(answer.retry_after_seconds.unsigned_abs().into())))
        } else {
            Ok(Outcome::done())
        }
    }

    fn report(&self) -> Report {
        let waiting = self.waiting.lock();
        let notes =
            waiting.iter().take(MAX_NOTES).map(|(key, reason)| format!("the deletion of {key} waits: {reason}"));
        let more = (waiting.len() > MAX_NOTES).then(|| format!("and {} more", waiting.len() - MAX_NOTES));
        Report { notes: notes.chain(more).collect(), ..Report::default() }
    }
}

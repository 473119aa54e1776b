//! Runs a function on the live state of an object, and says what happened.

use std::{
    fmt,
    sync::atomic::{AtomicU64, Ordering},
};

use super::{Recorder, Target, is_conflict};
use crate::{
    event::{Cause, Event},
    handler::{Context, HandlerResult, Outcome},
    object::Object,
};

/// A step of [`Reconciler::resolve_and_reconcile`]. Its name is the `event` field in logs and the reason of Events.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReconcileEvent {
    RequestStart,
    NotFound,
    Start,
    Skipped,
    Requeued,
    Error,
    Complete,
}

impl fmt::Display for ReconcileEvent {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Reconcile{self:?}")
    }
}

/// For handlers that want the live object rather than the event's. Keep one for the handler's life.
pub struct Reconciler {
    context: Context,
    recorder: Recorder,
    errors: AtomicU64,
}

impl Reconciler {
    pub fn new(context: &Context) -> Self {
        Self { context: context.clone(), recorder: Recorder::new(context), errors: AtomicU64::new(0) }
    }

    pub fn recorder(&self) -> &Recorder {
        &self.recorder
    }

    /// How many reconciles have failed for any reason but a conflict.
    pub fn errors(&self) -> u64 {
        self.errors.load(Ordering::Relaxed)
    }

    /// Fetches the object that has the event's name, and returns what `inner` makes of it. An object that is missing
    /// or being deleted is a success without a call, so this is not for clean-up under a finalizer.
    ///
    /// Each step is logged. Steps after the fetch are also recorded as Events, though on a resync only errors are, so
    /// that nothing is written at rest. A conflict is returned, but is neither counted nor recorded.
    pub async fn resolve_and_reconcile<F>(&self, event: &Event, inner: impl FnOnce(Target) -> F) -> HandlerResult
    where
        F: Future<Output = anyhow::Result<Outcome>>,
    {
        use ReconcileEvent as Step;
        self.note(event, None, Step::RequestStart, "fetching the object").await;
        let target = match async { Target::fetch(&self.context, self.context.resource()?, event.key()).await }.await {
            Ok(target) => target,
            Err(error) => return self.fail(event, None, error).await,
        };
        let object = target.as_ref().map(|target| target.object().clone());
        let object = object.as_ref();
        let mut outcome = Outcome::done();
        if let Some(target) = target {
            self.note(event, object, Step::Start, "reconciling").await;
            if target.object().is_deleting() {
                self.note(event, object, Step::Skipped, "the object is being deleted").await;
            } else {
                outcome = match inner(target).await {
                    Ok(outcome) => outcome,
                    Err(error) => return self.fail(event, object, error).await,
                };
            }
        } else {
            self.note(event, None, Step::NotFound, "the object is gone").await;
        }
        if let Some(pause) = outcome.requeue_after {
            self.note(event, object, Step::Requeued, &format!("again in {}", humantime::format_duration(pause))).await;
        }
        self.note(event, object, Step::Complete, "reconciled").await;
        Ok(outcome)
    }

    async fn note(&self, event: &Event, object: Option<&Object>, step: ReconcileEvent, message: &str) {
        if event.cause == Cause::Resync {
            return tracing::debug!(event = %step, object = %event.key(), "{message}");
        }
        tracing::info!(event = %step, object = %event.key(), "{message}");
        if let Some(object) = object {
            self.recorder.normal(object, &step.to_string(), message).await;
        }
    }

    async fn fail(&self, event: &Event, object: Option<&Object>, error: anyhow::Error) -> HandlerResult {
        let (step, text) = (ReconcileEvent::Error, format!("{error:#}"));
        let text = event.redact(&object.map_or(text.as_str().into(), |live| live.redact(&text))).into_owned();
        tracing::info!(event = %step, object = %event.key(), "{text}");
        if !is_conflict(&error) {
            self.errors.fetch_add(1, Ordering::Relaxed);
            if let Some(object) = object {
                self.recorder.warning(object, &step.to_string(), &text).await;
            }
        }
        Err(crate::Failure::retry(text))
    }
}

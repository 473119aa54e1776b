//! What a watcher with selectors must ask the server besides its watch.

use std::time::Duration;

use super::core::Question;
use crate::{
    backoff::Backoff,
    cluster::Resource,
    object::{Object, Stamp},
    source::{Part, Query, Sources},
};

const BACKOFF: Backoff = Backoff { initial: Duration::from_millis(200), max: Duration::from_secs(30) };
const ATTEMPTS_PER_TURN: u32 = 4;

/// What has a vanished object's name now.
#[derive(Clone, Copy)]
pub(super) enum Found {
    Nothing,
    Uid(u64),
    /// We may no longer look, so we cannot say that it was deleted.
    Hidden,
}

impl Found {
    pub fn is(self, uid: u64) -> bool {
        matches!(self, Self::Hidden) || matches!(self, Self::Uid(found) if found == uid)
    }
}

/// `None` after a few failures, so that other questions get a turn.
pub(super) async fn look_up(sources: &Sources, resource: &Resource, question: &Question) -> Option<Found> {
    for attempt in 1..=ATTEMPTS_PER_TURN {
        match Query::uid_of(sources.cluster(), resource.clone(), &question.key).await {
            Ok(uid) => return Some(uid.map_or(Found::Nothing, |uid| Found::Uid(Stamp::hash_uid(&uid)))),
            // The CRD has gone, and its objects went first.
            Err(error) if error.code() == Some(404) => return Some(Found::Nothing),
            Err(error) if error.code() == Some(403) && question.is_unwatched => return Some(Found::Hidden),
            Err(error) => {
                if attempt == ATTEMPTS_PER_TURN {
                    tracing::warn!(object = %question.key, "cannot tell a delete from leaving the filter; will retry: {error}");
                }
                tokio::time::sleep(BACKOFF.pause(attempt).max(error.retry_after().unwrap_or_default())).await;
            }
        }
    }
    None
}

/// The metadata of the objects that `is_held` picks, whatever their labels. The watch never shows one that left its
/// selector while we were down.
pub(super) async fn find_held(
    sources: &Sources,
    resource: &Resource,
    part: Part,
    is_held: impl Fn(&Object) -> bool,
) -> Vec<Object> {
    let (query, mut failures) = (Query::unfiltered(resource.clone(), part), 0);
    loop {
        match query.collect(sources, failures > 0, &is_held).await {
            Ok(held) => return held,
            Err(error) => tracing::warn!("cannot look for finalizers to release; will retry: {error}"),
        }
        failures += 1;
        tokio::time::sleep(BACKOFF.pause(failures)).await;
    }
}

//! The watches on children and namespaces, which wake the parents.

use std::{
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering},
    },
    time::Duration,
};

use anyhow::Context as _;
use parking_lot::{Mutex, MutexGuard};
use tokio::sync::{OnceCell, OwnedMutexGuard};

use super::{
    child::Wanted,
    config::Settings,
    families::{Child, Families},
    kind::Kind,
    mark::{Owner, Place},
};
use crate::{
    Context, Key, Object,
    cluster::{ApiError, Resource},
    reconcile::server_side,
    source::{Mirror, Namespaces, Selection},
};

/// How long a watch may take to show our own write.
const ECHO_PATIENCE: Duration = Duration::from_secs(30);

/// Nothing is watched until it is first needed.
pub(super) struct Watches {
    context: Context,
    owner: Owner,
    pub kinds: Vec<Kind>,
    /// For each of `kinds`.
    children: Vec<(Namespaces, OnceCell<(Resource, Watch)>)>,
    /// For each rule.
    namespaces: Vec<Option<(Selection, OnceCell<Watch>)>>,
    families: Arc<Mutex<Families>>,
}

/// A mirror whose first list is no news: every visit waits for that.
struct Watch {
    mirror: Mirror,
    is_listed: Arc<AtomicBool>,
}

impl Watch {
    /// `on_change` also gets the context through which to wake parents, unless the change is no news.
    fn start(
        context: &Context,
        selection: Selection,
        on_change: impl Fn(Option<&Object>, Option<&Object>, Option<&Context>) + Send + 'static,
    ) -> anyhow::Result<Self> {
        let is_listed = Arc::new(AtomicBool::new(false));
        let (is_news, waker) = (is_listed.clone(), context.clone());
        let mirror = context.sources()?.mirror(selection, move |old, new| {
            on_change(old, new, is_news.load(Ordering::SeqCst).then_some(&waker));
        });
        Ok(Self { mirror, is_listed })
    }

    async fn listed(&self) -> anyhow::Result<&Mirror> {
        self.mirror.synced().await?;
        self.is_listed.store(true, Ordering::SeqCst);
        Ok(&self.mirror)
    }
}

impl Watches {
    pub fn new(settings: &Settings, context: &Context, owner: &Owner) -> Self {
        let kinds = settings.kinds();
        Self {
            children: kinds.iter().map(|kind| (settings.reach(kind, context.watched()), OnceCell::new())).collect(),
            namespaces: settings.rules().iter().map(|rule| Some((rule.namespaces()?, OnceCell::new()))).collect(),
            kinds,
            context: context.clone(),
            owner: owner.clone(),
            families: Arc::default(),
        }
    }

    pub fn families(&self) -> MutexGuard<'_, Families> {
        self.families.lock()
    }

    /// Waits until nothing else is judging or deleting the parent's orphans.
    pub async fn turn(&self, parent: &Key) -> Option<OwnedMutexGuard<()>> {
        let turn = self.families().turn(parent)?;
        Some(turn.lock_owned().await)
    }

    /// Waits until all children are known. A kind that the server lacks has none.
    pub async fn ready(&self) -> anyhow::Result<()> {
        let all = self.kinds.iter().zip(&self.children).map(|(kind, (reach, watch))| async move {
            match watch.get_or_try_init(|| self.watch(kind, reach)).await {
                Err(error) if matches!(error.downcast_ref(), Some(ApiError::NotServed(_))) => Ok(()),
                watch => watch?.1.listed().await.map(drop),
            }
        });
        futures::future::try_join_all(all).await.map(drop)
    }

    async fn watch(&self, kind: &Kind, reach: &Namespaces) -> anyhow::Result<(Resource, Watch)> {
        let resource = self.context.cluster()?.resolve_kind(&kind.api_version, &kind.kind).await?;
        let selection = Selection {
            namespaces: reach.clone(),
            labels: Some(self.owner.selector(None)),
            managed_fields: true,
            ..Selection::new(resource.reference())
        };
        let (context, owner) = (self.context.clone(), self.owner.clone());
        let (families, served) = (self.families.clone(), resource.clone());
        let watch = Watch::start(&self.context, selection, move |old, new, waker| {
            let parent = |child: &Object| owner.mark(child).map(|mark| mark.parent).filter(|key| context.owns(key));
            let (former, present) = (old.and_then(parent), new.and_then(parent));
            if let (Some(parent), Some(old)) = (&former, old)
                && (former != present || new.is_some_and(|new| new.uid() != old.uid()))
                && families.lock().gone(parent, old)
                && let Some(waker) = waker
            {
                waker.wake(parent);
            }
            if let (Some(parent), Some(new)) = (&present, new)
                && families.lock().seen(parent, Child { object: new.clone(), resource: served.clone() })
                && let Some(waker) = waker
            {
                waker.wake(parent);
            }
        })?;
        Ok((resource, watch))
    }

    /// What serves one of `kinds`.
    pub fn resource(&self, at: usize) -> anyhow::Result<&Resource> {
        let (Kind { api_version, kind, .. }, (_, watch)) = (&self.kinds[at], &self.children[at]);
        Ok(&watch.get().with_context(|| format!("the server has no kind {kind} in {api_version}"))?.0)
    }

    /// Whether the children in `place` are watched.
    pub fn covers(&self, place: &Place) -> bool {
        let kind = Kind::new(&place.api_version, &place.kind);
        self.kinds.iter().zip(&self.children).any(|(own, (reach, _))| match reach {
            _ if !own.is(&kind) => false,
            Namespaces::Named(names) => place.namespace.as_ref().is_some_and(|name| names.contains(name)),
            _ => true,
        })
    }

    /// The namespaces that a rule selects.
    pub async fn namespaces(&self, rule: usize) -> anyhow::Result<Vec<Object>> {
        let Some((selection, watch)) = &self.namespaces[rule] else { return Ok(Vec::new()) };
        let start = async || {
            Watch::start(&self.context, selection.clone(), |_, _, waker| waker.into_iter().for_each(Context::wake_all))
        };
        Ok(watch.get_or_try_init(start).await?.listed().await?.list())
    }

    /// Applies a child so that the change does not wake its parent.
    pub async fn apply(&self, parent: &Key, wanted: &Wanted<'_>, live: Option<&Object>) -> anyhow::Result<Object> {
        let resource = self.resource(wanted.kind)?;
        self.families().sending(parent, &wanted.id);
        let answer = server_side::apply(&self.context, resource, &wanted.manifest, live).await;
        let child = answer.as_ref().ok().map(|object| Child { object: object.clone(), resource: resource.clone() });
        if self.families().answered(parent, &wanted.id, child) {
            self.context.wake(parent);
        }
        let written = answer?;
        let (families, context) = (Arc::downgrade(&self.families), self.context.clone());
        let (parent, id, version) = (parent.clone(), wanted.id.clone(), super::families::version(&written));
        tokio::spawn(async move {
            tokio::time::sleep(ECHO_PATIENCE).await;
            if families.upgrade().is_some_and(|families| families.lock().doubt(&parent, &id, version)) {
                context.wake(&parent);
            }
        });
        Ok(written)
    }
}

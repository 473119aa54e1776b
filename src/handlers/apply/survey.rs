//! Works out what one parent's children need. It changes nothing.

use std::collections::BTreeSet;

use futures::{StreamExt as _, TryStreamExt as _, stream};

use super::{
    Apply, PARALLEL_REQUESTS,
    child::{Id, Wanted},
    config::Origin,
    drift,
    families::{Child, Children},
    mark::Place,
    renderer::{Answer, Question},
};
use crate::{
    Event, Failure, Object, Outcome,
    cluster::ApiError,
    expr::Scope,
    object::FieldChange,
    reconcile::{server_side, status_code},
    source::Namespaces,
};

pub(super) struct Survey<'a> {
    pub wanted: Vec<(Wanted<'a>, Need)>,
    /// No longer wanted by the rule that made them.
    pub unwanted: Children,
    /// Made by a rule that the config no longer has, or for an earlier parent of this name.
    pub orphans: Children,
    /// Everywhere that the parent has children, or is about to.
    pub places: BTreeSet<Place>,
    /// Whether the garbage collector would miss any of them.
    pub needs_finalizer: bool,
    /// What the renderer asked for.
    pub outcome: Outcome,
}

pub(super) enum Need {
    Create,
    Update(Object, Vec<FieldChange>),
    Nothing(Object),
    /// Why the object with this name cannot be written.
    Conflict(String),
}

impl Apply {
    /// `recorded` are the places on the parent's record.
    pub(super) async fn survey(&self, event: &Event, recorded: &BTreeSet<Place>) -> Result<Survey<'_>, Failure> {
        let parent = &event.object;
        self.watches.ready().await?;
        let mut children = self.watches.families().children(parent.key());
        let (rendered, outcome) = self.render(event, &children).await?;
        let is_namespaced = |at| Ok(self.watches.resource(at)?.namespaced);
        let wanted = Wanted::admit_all(rendered, &self.settings, parent, &self.watches.kinds, is_namespaced)?;

        let (mut places, mut needs_finalizer) = (BTreeSet::new(), false);
        for place in recorded.iter().filter(|place| !self.watches.covers(place)) {
            match self.children_in(place, parent).await {
                // The role was narrowed with the config. The record stays, for when we may look again.
                Err(error) if status_code(&error) == Some(403) => {
                    tracing::warn!(object = %parent.key(), "cannot look for orphans: {error:#}");
                    needs_finalizer |= is_beyond_collector(place, parent);
                    places.insert(place.clone());
                }
                found => found?.into_iter().for_each(|(id, child)| _ = children.entry(id).or_insert(child)),
            }
        }
        let existing = children.iter().map(|(id, child)| (id, &child.resource.api.api_version));
        for (id, api_version) in
            existing.chain(wanted.iter().map(|one| (&one.id, &self.watches.kinds[one.kind].api_version)))
        {
            let place = self.place(id, api_version, parent);
            needs_finalizer |= !id.can_refer_to(parent.key());
            places.insert(place);
        }

        let assessing: Vec<_> = (wanted.into_iter())
            .map(|one| (children.remove(&one.id), one))
            .map(|(known, one)| self.assess(one, known, parent))
            .collect();
        let wanted = stream::iter(assessing).buffered(PARALLEL_REQUESTS).try_collect().await?;
        children.retain(|_, child| !child.object.is_deleting());
        let (unwanted, orphans) = children.into_iter().partition(|(_, child)| {
            let mark = self.owner.mark(&child.object);
            mark.is_some_and(|mark| mark.uid == parent.uid() && self.settings.has_rule(&mark.rule))
        });
        Ok(Survey { wanted, unwanted, orphans, places, needs_finalizer, outcome })
    }

    async fn render(&self, event: &Event, children: &Children) -> Result<Answer<'_>, Failure> {
        let children = children.values().map(|child| &child.object);
        let question = || Question::new(event, children.collect(), self.context.profile());
        match self.settings.origin() {
            Origin::Webhook(webhook) => webhook.ask(question()?).await,
            Origin::Exec(exec) => exec.ask(question()?).await,
            Origin::Templates(rules) => {
                let mut rendered = Vec::new();
                for (at, rule) in rules.iter().enumerate() {
                    let namespaces = self.watches.namespaces(at).await?;
                    let result = rule.render(&Scope::from(event), &namespaces, &mut rendered);
                    result.map_err(|error| Failure::reject(format_args!("objects[{at}]: {error:#}")))?;
                }
                Ok((rendered, Outcome::done()))
            }
        }
    }

    async fn assess<'a>(
        &self,
        mut wanted: Wanted<'a>,
        known: Option<Child>,
        parent: &Object,
    ) -> anyhow::Result<(Wanted<'a>, Need)> {
        self.owner.claim(&mut wanted, parent);
        let live = match known {
            Some(child) => Some(child.object),
            None => server_side::fetch(&self.context, self.watches.resource(wanted.kind)?, &wanted.id.key).await?,
        };
        let Some(live) = live else { return Ok((wanted, Need::Create)) };
        let need = match self.owner.objection(&live, parent) {
            Some(objection) => Need::Conflict(objection),
            // Its end wakes the parent.
            None if live.is_deleting() => Need::Nothing(live),
            None => match drift::changes(&wanted, &live)? {
                changes if changes.is_empty() => Need::Nothing(live),
                changes => Need::Update(live, changes),
            },
        };
        Ok((wanted, need))
    }

    /// A kind that is watched everywhere goes on record as anywhere, so that the record stays short.
    fn place(&self, id: &Id, api_version: &str, parent: &Object) -> Place {
        let anywhere = Place { api_version: api_version.into(), kind: id.kind.clone(), namespace: None };
        if id.key.namespace() != parent.namespace() && self.watches.covers(&anywhere) {
            anywhere
        } else {
            Place { namespace: id.key.namespace().map(Into::into), ..anywhere }
        }
    }

    /// Asks the server for the parent's children in one place. Only their metadata comes.
    pub(super) async fn children_in(&self, place: &Place, parent: &Object) -> anyhow::Result<Children> {
        let resource = match self.context.cluster()?.resolve_kind(&place.api_version, &place.kind).await {
            Err(ApiError::NotServed(_)) => return Ok(Children::new()),
            resource => resource?,
        };
        let labels = self.owner.selector(Some(parent.key()));
        let mut found =
            server_side::list_metadata(&self.context, &resource, place.namespace.as_deref(), &labels).await?;
        found.retain(|child| self.owner.mark(child).is_some_and(|mark| mark.parent == *parent.key()));
        Ok(found.into_iter().map(|object| (Id::of(&object), Child { object, resource: resource.clone() })).collect())
    }

    /// The children whose parents are not among the watcher's objects, by parent.
    pub(super) async fn parentless(&self) -> anyhow::Result<Vec<(crate::Key, Children)>> {
        self.watches.ready().await?;
        let mut parents = self.watches.families().parents();
        let present = BTreeSet::from_iter(self.context.keys().await?);
        // Another instance with this config may look after other namespaces.
        let is_ours = |namespace: &str| match &self.context.watched().namespaces {
            Namespaces::Named(names) => names.iter().any(|name| name == namespace),
            _ => true,
        };
        parents.retain(|parent| !present.contains(parent) && parent.namespace().is_none_or(is_ours));
        parents.sort();
        let families = self.watches.families();
        Ok(parents.into_iter().map(|parent| (parent.clone(), families.children(&parent))).collect())
    }
}

/// Whether children in `place` have no owner reference.
pub(super) fn is_beyond_collector(place: &Place, parent: &Object) -> bool {
    parent.namespace().is_some() && place.namespace.as_deref() != parent.namespace()
}

//! From what is wanted and what was seen to the one next step. There is no I/O here.

/// All that a step depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Facts {
    pub goal: Goal,
    pub sighting: Sighting,
    pub create: RecentCreate,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Goal {
    /// The resource should exist and match. `adopt`: one that has no owner may be taken.
    Exist { adopt: bool },
    /// Only report.
    Observe,
    /// The object is being deleted.
    Vanish,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Sighting {
    Absent,
    Ours(Ours),
    /// It has no owner, or one that is known to be gone.
    Unowned,
    Foreign,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ours {
    /// The mark is missing or out of date.
    pub needs_mark: bool,
    pub drifted: bool,
    pub pending: bool,
    pub deleting: bool,
    /// It is to outlive its object.
    pub keep: bool,
}

/// A create so recent that its resource may still be hidden.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RecentCreate {
    None,
    /// It succeeded, or it may have and a repeat could make a second resource.
    Awaited,
    /// It may have succeeded, and a repeat is harmless.
    Repeatable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Step {
    Create,
    Adopt,
    Update,
    Delete,
    /// Look again soon.
    Wait,
    /// There is nothing to do until the next poll.
    Rest,
    /// Something is in the way that is not ours.
    Conflict,
    /// Let the object go.
    Release,
}

pub fn decide(Facts { goal, sighting, create }: Facts) -> Step {
    use {Goal::*, Sighting::*};
    match (goal, sighting) {
        (Observe, _) => Step::Rest,

        // The mark of a new resource may show later than the resource does.
        (_, Unowned) if create != RecentCreate::None => Step::Wait,

        (Exist { .. }, Absent) if create == RecentCreate::Awaited => Step::Wait,
        (Exist { .. }, Absent) => Step::Create,
        (Exist { adopt: true }, Unowned) => Step::Adopt,
        (Exist { .. }, Unowned | Foreign) => Step::Conflict,
        (Exist { .. }, Ours(ours)) if ours.deleting => Step::Wait,
        (Exist { .. }, Ours(ours)) if ours.needs_mark || (ours.drifted && !ours.pending) => Step::Update,
        (Exist { .. }, Ours(ours)) if ours.pending => Step::Wait,
        (Exist { .. }, Ours(_)) => Step::Rest,

        (Vanish, Absent) if create != RecentCreate::None => Step::Wait,
        (Vanish, Absent | Unowned | Foreign) => Step::Release,
        (Vanish, Ours(ours)) if ours.keep => Step::Release,
        (Vanish, Ours(ours)) if ours.deleting => Step::Wait,
        (Vanish, Ours(_)) => Step::Delete,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn all_facts() -> impl Iterator<Item = Facts> {
        let ours = (0..32).map(|bits| {
            let [needs_mark, drifted, pending, deleting, keep] = [1, 2, 4, 8, 16].map(|bit| bits & bit != 0);
            Sighting::Ours(Ours { needs_mark, drifted, pending, deleting, keep })
        });
        let goals = [Goal::Exist { adopt: true }, Goal::Exist { adopt: false }, Goal::Observe, Goal::Vanish];
        let creates = [RecentCreate::None, RecentCreate::Awaited, RecentCreate::Repeatable];
        (ours.chain([Sighting::Absent, Sighting::Unowned, Sighting::Foreign]))
            .flat_map(move |sighting| goals.map(|goal| creates.map(|create| Facts { goal, sighting, create })))
            .flatten()
    }

    #[test]
    fn only_what_is_ours_is_changed_and_nothing_is_made_twice() {
        for facts in all_facts() {
            let Facts { goal, sighting, create } = facts;
            let exist = matches!(goal, Goal::Exist { .. });
            let safe = match decide(facts) {
                Step::Create => exist && sighting == Sighting::Absent && create != RecentCreate::Awaited,
                Step::Adopt => {
                    (goal, sighting, create) == (Goal::Exist { adopt: true }, Sighting::Unowned, RecentCreate::None)
                }
                Step::Update => exist && matches!(sighting, Sighting::Ours(_)),
                Step::Delete => goal == Goal::Vanish && matches!(sighting, Sighting::Ours(Ours { keep: false, .. })),
                Step::Release => goal == Goal::Vanish,
                Step::Wait | Step::Rest | Step::Conflict => true,
            };
            assert!(safe, "{facts:?}");
        }
    }

    #[test]
    fn an_object_is_not_released_while_its_resource_may_exist() {
        for facts in all_facts().filter(|facts| decide(*facts) == Step::Release) {
            let leaks = match facts.sighting {
                Sighting::Absent | Sighting::Unowned => facts.create != RecentCreate::None,
                Sighting::Ours(ours) => !ours.keep,
                Sighting::Foreign => false,
            };
            assert!(!leaks, "{facts:?}");
        }
    }
}

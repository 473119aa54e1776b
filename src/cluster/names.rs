//! Resources by the names that kubectl takes.

use futures::future::join_all;
use k8s_openapi::apimachinery::pkg::apis::meta::v1::APIGroupList;

use super::{
    ApiError, Cluster, ResourceRef,
    discovery::{JSON, goes_by, top_level, version_of},
};
use crate::settings::did_you_mean;

impl ResourceRef {
    /// Splits `name`, `name.group` or `name.version.group`. The name need not be a plural.
    pub(crate) fn from_kubectl(text: &str) -> Self {
        let text = text.to_lowercase();
        let (name, group) = text.split_once('.').unwrap_or((&text, ""));
        let (first, rest) = group.split_once('.').unwrap_or((group, ""));
        let is_version = first.strip_prefix('v').is_some_and(|number| number.starts_with(|c: char| c.is_ascii_digit()));
        if is_version { Self::new(rest, first, name) } else { Self::new(group, "", name) }
    }
}

/// The likely plural of a kind, or of a plural in the wrong case.
pub(crate) fn guess_plural(name: &str) -> String {
    let name = name.to_lowercase();
    if name.ends_with('s') && !name.ends_with("ss") && !name.ends_with("us") {
        return name;
    }
    kube::api::ApiResource::from_gvk(&kube::api::GroupVersionKind::gvk("", "", &name)).plural
}

impl Cluster {
    /// Whether the server says that no version of the group has this plural.
    pub(crate) async fn lacks(&self, group: &str, plural: &str) -> bool {
        self.group(group).await.is_ok_and(|versions| top_level(&versions).all(|(_, served)| served.name != plural))
    }

    /// Finds a resource by its plural, kind or short name, in all groups that start with `wanted.group`. As with
    /// kubectl, the first group wins.
    pub(crate) async fn search(&self, wanted: &ResourceRef) -> Result<ResourceRef, ApiError> {
        let listed = self.fetch::<APIGroupList>("/apis", JSON).await?.groups.into_iter().map(|group| group.name);
        let mut groups: Vec<_> =
            [String::new()].into_iter().chain(listed).filter(|group| group.starts_with(&wanted.group)).collect();
        groups.sort_by_key(|group| *group != wanted.group);
        // A broken aggregated API must not hide the others.
        let answers = join_all(groups.iter().map(|group| self.group(group))).await;
        let served = || {
            let answered =
                groups.iter().zip(&answers).filter_map(|(group, answer)| Some((group, answer.as_ref().ok()?)));
            answered.flat_map(|(group, versions)| top_level(versions).map(move |(list, served)| (group, list, served)))
        };
        let found = served().find(|(_, list, served)| {
            goes_by(served, &wanted.plural) && wanted.version.as_deref().is_none_or(|v| v == version_of(list))
        });
        found.map(|(group, list, served)| ResourceRef::new(group, version_of(list), &served.name)).ok_or_else(|| {
            let others = served().map(|(.., served)| served.name.as_str()).filter(|name| *name != wanted.plural);
            ApiError::NotServed(format!("the server has no resource {wanted}{}", did_you_mean(&wanted.plural, others)))
        })
    }
}

//! The RBAC that the reconcile helpers need, for [`HandlerConfig::permissions`](crate::HandlerConfig::permissions).

use crate::{
    handler::{Permission, Profile},
    source::{Namespaces, Selection},
};

/// For [`Reconciler`](super::Reconciler), [`Target::fetch`](super::Target::fetch) and `refresh`.
pub fn to_fetch(objects: &Selection) -> Vec<Permission> {
    vec![Permission::on(objects, "", &["get"])]
}

/// For [`Target::edit`](super::Target::edit) and finalizers.
pub fn to_edit(objects: &Selection) -> Vec<Permission> {
    vec![Permission::on(objects, "", &["get", "patch"])]
}

/// For status and conditions. A resource with no status subresource is patched itself, and only the server knows
/// which kind it is.
pub fn to_write_status(objects: &Selection) -> Vec<Permission> {
    [to_edit(objects), vec![Permission::on(objects, "status", &["patch"])]].concat()
}

pub fn to_delete(objects: &Selection) -> Vec<Permission> {
    vec![Permission::on(objects, "", &["delete"])]
}

pub fn to_create_or_update(objects: &Selection) -> Vec<Permission> {
    vec![Permission::on(objects, "", &["get", "create", "update"])]
}

/// For a [`Recorder`](super::Recorder), about objects in `namespaces`. Events about cluster-scoped objects go to
/// the namespace `default`.
pub fn to_record_events(namespaces: &Namespaces) -> Vec<Permission> {
    vec![Permission::new("", "events", &["create", "patch"]).within(namespaces)]
}

/// What [`manage`](super::manage()) needs for a handler with this profile.
pub(crate) fn implied_permissions(profile: &Profile, watched: &Selection) -> Vec<Permission> {
    match profile {
        Profile { status: true, .. } => to_write_status(watched),
        Profile { finalizer: true, .. } => to_edit(watched),
        _ => Vec::new(),
    }
}

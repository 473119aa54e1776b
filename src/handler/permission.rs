use crate::source::{Namespaces, Selection};

/// One RBAC need, for `crwatcher rbac` and `check --cluster`.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
#[non_exhaustive]
pub struct Permission {
    /// Where it is needed. `None`: in the whole cluster.
    pub namespaces: Option<Vec<String>>,
    pub group: String,
    /// A plural, perhaps with a subresource, as in `pods/status`.
    pub resource: String,
    /// Empty for all objects.
    pub names: Vec<String>,
    pub verbs: Vec<&'static str>,
}

impl Permission {
    /// A need in the whole cluster.
    pub fn new(group: &str, resource: &str, verbs: &[&'static str]) -> Self {
        Self {
            namespaces: None,
            group: group.into(),
            resource: resource.into(),
            names: Vec::new(),
            verbs: verbs.into(),
        }
    }

    /// A need on the objects of `selection`, wherever those are. `subresource` may be empty.
    pub fn on(selection: &Selection, subresource: &str, verbs: &[&'static str]) -> Self {
        let resource = [&selection.resource.plural, subresource].join("/");
        Self::new(&selection.resource.group, resource.trim_end_matches('/'), verbs).within(&selection.namespaces)
    }

    /// What it takes to watch `selection`.
    pub fn to_watch(selection: &Selection) -> Vec<Self> {
        let selects = matches!(selection.namespaces, Namespaces::Selected(_));
        let namespaces = selects.then(|| Self::new("", "namespaces", &["list", "watch"]));
        [Self::on(selection, "", &["list", "watch"])].into_iter().chain(namespaces).collect()
    }

    /// Narrows the need to `namespaces`, if they are known in advance.
    pub fn within(self, namespaces: &Namespaces) -> Self {
        let namespaces = if let Namespaces::Named(names) = namespaces { Some(names.clone()) } else { None };
        Self { namespaces, ..self }
    }

    pub fn in_namespace(self, namespace: &str) -> Self {
        Self { namespaces: Some(vec![namespace.to_owned()]), ..self }
    }

    /// Narrows the need to the object with this name. RBAC cannot narrow `create` so.
    pub fn named(mut self, name: &str) -> Self {
        self.names.push(name.to_owned());
        self
    }
}

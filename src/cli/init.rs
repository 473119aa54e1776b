//! `crwatcher init`: a commented file to start from.

use std::{
    fs::File,
    io::{ErrorKind, Write as _},
};

use anyhow::{Context as _, bail};

use super::{ConfigFile, print};
use crate::{
    Registry,
    cluster::{Cluster, ConnectOptions, ResourceRef, guess_plural},
    config::Config,
    settings::{FileError, YamlFile},
};

const STARTER: &str = include_str!("starter.yaml.in");

/// What can be named with no cluster to ask: each group's plurals, with their short names.
const WELL_KNOWN: [(&str, &str); 10] = [
    (
        "",
        "configmaps:cm endpoints:ep events:ev limitranges:limits namespaces:ns nodes:no persistentvolumeclaims:pvc \
         persistentvolumes:pv pods:po resourcequotas:quota secrets serviceaccounts:sa services:svc",
    ),
    ("apiextensions.k8s.io", "customresourcedefinitions:crd:crds"),
    ("apps", "daemonsets:ds deployments:deploy replicasets:rs statefulsets:sts"),
    ("autoscaling", "horizontalpodautoscalers:hpa"),
    ("batch", "cronjobs:cj jobs"),
    ("coordination.k8s.io", "leases"),
    ("networking.k8s.io", "ingresses:ing networkpolicies:netpol"),
    ("policy", "poddisruptionbudgets:pdb"),
    ("rbac.authorization.k8s.io", "clusterrolebindings clusterroles rolebindings roles"),
    ("storage.k8s.io", "storageclasses:sc"),
];

#[derive(clap::Args)]
pub(super) struct Options {
    /// The resource, as kubectl names it: deploy, Secret, certificates.cert-manager.io
    #[arg(default_value = "configmaps")]
    resource: String,
    #[command(flatten)]
    file: ConfigFile,
    /// Replace the file if it exists
    #[arg(long)]
    force: bool,
    /// Print the file instead of writing it
    #[arg(long)]
    stdout: bool,
    #[command(flatten)]
    connect: ConnectOptions,
}

impl Options {
    pub async fn run(self, registry: &Registry) -> anyhow::Result<()> {
        let resource = self.resolve().await?;
        let text = starter(&resource)?;
        if YamlFile::new("", text.clone()).and_then(|file| Config::from_file(&file, registry)).is_err() {
            bail!(FileError(format!("{:?} is not the name of a resource", self.resource)));
        }
        if self.stdout {
            return Ok(print(&text)?);
        }
        let path = self.file.path.display();
        let created = if self.force { File::create(&self.file.path) } else { File::create_new(&self.file.path) };
        if created.as_ref().is_err_and(|error| error.kind() == ErrorKind::AlreadyExists) {
            bail!(FileError(format!("{path} exists; pass --force to replace it, or --stdout to print the new one")));
        }
        created.and_then(|mut file| file.write_all(text.as_bytes())).with_context(|| format!("cannot write {path}"))?;
        Ok(print(&format!("Wrote {path}, which watches {resource}. Try it with `crwatcher run -c {path}`.\n"))?)
    }

    async fn resolve(&self) -> anyhow::Result<ResourceRef> {
        let wanted = ResourceRef::from_kubectl(&self.resource);
        let why_not = match Cluster::connect(&self.connect).await {
            Ok(cluster) => match cluster.search(&wanted).await {
                Ok(found) => return Ok(found),
                Err(error) => error.to_string(),
            },
            Err(error) if error.is::<FileError>() => return Err(error),
            Err(error) => format!("{error:#}"),
        };
        if let Some(known) = well_known(&wanted) {
            return Ok(known);
        } else if wanted.group.is_empty() {
            bail!(FileError(format!(
                "cannot tell what {:?} is, so write it as PLURAL.GROUP: {why_not}",
                self.resource
            )));
        }
        tracing::warn!("taking the resource's name on trust: {why_not}");
        Ok(ResourceRef { plural: guess_plural(&wanted.plural), ..wanted })
    }
}

fn well_known(wanted: &ResourceRef) -> Option<ResourceRef> {
    let plural = guess_plural(&wanted.plural);
    let mut groups = WELL_KNOWN.iter().filter(|(group, _)| wanted.group.is_empty() || *group == wanted.group);
    groups.find_map(|(group, resources)| {
        let is_wanted = |names: &&str| names.split(':').any(|name| name == wanted.plural || name == plural);
        let found = resources.split(' ').find(is_wanted)?.split(':').next()?;
        Some(ResourceRef::new(group, wanted.version.as_deref().unwrap_or_default(), found))
    })
}

fn starter(resource: &ResourceRef) -> anyhow::Result<String> {
    let ResourceRef { group, version, plural } = resource;
    let mut selection = Vec::new();
    for (key, value) in [("group", &**group), ("version", version.as_deref().unwrap_or("")), ("plural", plural)] {
        if !value.is_empty() {
            selection.push(format!("{key}: {}", serde_saphyr::to_string(&value)?.trim_end()));
        }
    }
    let name = resource.to_string().escape_debug().to_string();
    Ok(STARTER.replace("@SELECTION@", &selection.join("\n    ")).replace("@RESOURCE@", &name))
}

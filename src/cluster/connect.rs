//! Finds the cluster as kubectl does.

use std::path::PathBuf;

use anyhow::{Context as _, bail};
use kube::config::{Config, KubeConfigOptions, Kubeconfig, KubeconfigError};

use super::Cluster;
use crate::settings::{FileError, did_you_mean};

/// Which cluster to use. The default is `KUBECONFIG`, then `~/.kube/config`, then the pod's service account.
#[derive(Clone, Debug, Default, clap::Args)]
pub struct ConnectOptions {
    /// The kubeconfig file [default: KUBECONFIG, then ~/.kube/config, then the pod's service account]
    #[arg(long, value_name = "FILE")]
    pub kubeconfig: Option<PathBuf>,
    /// The kubeconfig context [default: the current one]
    #[arg(long, value_name = "NAME")]
    pub context: Option<String>,
}

impl Cluster {
    /// Sends nothing yet, so it succeeds while the server is down.
    pub async fn connect(options: &ConnectOptions) -> anyhow::Result<Self> {
        let files = options.files()?;
        if files.is_empty() {
            if options.context.is_some() || std::env::var_os("KUBERNETES_SERVICE_HOST").is_none() {
                bail!(
                    "no cluster found: pass --kubeconfig FILE, set KUBECONFIG to a file that exists, create \
                     ~/.kube/config, or run in a pod with a service account"
                );
            }
            let hint = "cannot use the pod's service account (is automountServiceAccountToken off?)";
            return Self::new(Config::incluster().context(hint)?);
        }

        let mut kubeconfig = Kubeconfig::default();
        for file in files {
            let read = Kubeconfig::read_from(&file).map_err(|error| unreadable(&file, error))?;
            kubeconfig = kubeconfig.merge(read)?;
        }
        let contexts = || kubeconfig.contexts.iter().map(|context| context.name.as_str());
        if let Some(wanted) = options.context.as_deref().filter(|wanted| contexts().all(|name| name != *wanted)) {
            bail!(FileError(format!("the kubeconfig has no context `{wanted}`{}", did_you_mean(wanted, contexts()))));
        }
        let choice = KubeConfigOptions { context: options.context.clone(), ..KubeConfigOptions::default() };
        let config = Config::from_custom_kubeconfig(kubeconfig, &choice).await;
        Self::new(config.context("cannot use the kubeconfig (choose a context with --context)")?)
    }
}

impl ConnectOptions {
    fn files(&self) -> Result<Vec<PathBuf>, FileError> {
        let mut files: Vec<_> = match (&self.kubeconfig, std::env::var_os("KUBECONFIG")) {
            (Some(file), _) if file.exists() => vec![file.clone()],
            (Some(file), _) => return Err(FileError(format!("kubeconfig {} does not exist", file.display()))),
            (None, Some(list)) if !list.is_empty() => std::env::split_paths(&list).collect(),
            _ => std::env::home_dir().map(|home| home.join(".kube/config")).into_iter().collect(),
        };
        files.retain(|file| file.exists());
        Ok(files)
    }
}

fn unreadable(file: &std::path::Path, error: KubeconfigError) -> FileError {
    // A parse error goes on to quote the file, credentials included.
    let cause = error.to_string();
    FileError(format!("cannot read kubeconfig {}: {}", file.display(), cause.lines().next().unwrap_or_default()))
}

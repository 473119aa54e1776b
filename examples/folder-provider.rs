//! All of crwatcher's command line, with one more provider. Its "cloud" is a folder, and each resource a JSON file:
//!
//! ```yaml
//! - type: cloud-sync
//!   provider: {type: folder, path: /tmp/cloud}
//!   kind: document
//!   externalName: ${object.metadata.name}
//!   desired: ${object.spec}
//!   onDelete: delete
//! ```

use std::{collections::HashSet, fs, io, path::PathBuf, time::Duration};

use crwatcher::{
    Registry,
    handlers::cloud::{
        Capabilities, Consistency, ErrorKind, Listed, Observed, Owner, ProviderConfig, ProviderError, ProviderResult,
        Request, Resources, Wanted, async_trait,
    },
    settings::Invalid,
};
use serde_json::{Map, Value};
use tempfile::NamedTempFile;

/// Keeps a JSON file for each object.
#[derive(serde::Deserialize, schemars::JsonSchema)]
struct Folder {
    path: PathBuf,
}

impl ProviderConfig for Folder {
    fn build(self) -> Result<Capabilities, Invalid> {
        Ok(Capabilities::default().with_resources("document", self))
    }
}

#[derive(Default, serde::Serialize, serde::Deserialize)]
#[serde(default)]
struct Document {
    owner: String,
    fields: Map<String, Value>,
}

impl Folder {
    fn read(&self, name: &str) -> io::Result<Option<Document>> {
        match fs::read(self.path.join(name)) {
            // A missing folder is an error: it does not show that the document is gone.
            Err(error) if error.kind() == io::ErrorKind::NotFound && self.path.is_dir() => Ok(None),
            text => Ok(Some(serde_json::from_slice(&text?).unwrap_or_default())),
        }
    }

    /// The document with its mark, ready to be put in place in one step.
    fn draft(&self, request: &Request<'_>, mut fields: Map<String, Value>) -> io::Result<NamedTempFile> {
        fields.extend(request.desired.clone());
        let file = NamedTempFile::new_in(&self.path)?;
        serde_json::to_writer(&file, &Document { owner: request.owner.to_string(), fields })?;
        Ok(file)
    }
}

#[async_trait]
impl Resources for Folder {
    fn consistency(&self) -> Consistency {
        Consistency { settle: Duration::ZERO, repeatable_create: true }
    }

    fn prepare(&self, wanted: Wanted) -> ProviderResult<Wanted> {
        if wanted.name.starts_with('.') || wanted.name.contains('/') {
            return Err(ProviderError::invalid("externalName must be a plain file name"));
        }
        Ok(wanted)
    }

    async fn observe(&self, request: &Request<'_>) -> ProviderResult<Option<Observed>> {
        Ok(self.read(request.name)?.map(|document| Observed {
            id: request.name.into(),
            mark: Owner::from_text(&document.owner).into(),
            state: document.fields,
            ..Observed::default()
        }))
    }

    async fn create(&self, request: &Request<'_>) -> ProviderResult<Option<String>> {
        match self.draft(request, Map::new())?.persist_noclobber(self.path.join(request.name)) {
            Ok(_) => Ok(None),
            Err(taken) if taken.error.kind() == io::ErrorKind::AlreadyExists => {
                Err(ProviderError::new(ErrorKind::AlreadyExists, "a file has that name"))
            }
            Err(failed) => Err(failed.error.into()),
        }
    }

    async fn update(&self, request: &Request<'_>, observed: &Observed) -> ProviderResult<()> {
        self.draft(request, observed.state.clone())?.persist(self.path.join(request.name)).map_err(io::Error::from)?;
        Ok(())
    }

    async fn delete(&self, request: &Request<'_>, _: &Observed) -> ProviderResult<()> {
        match fs::remove_file(self.path.join(request.name)) {
            Err(error) if error.kind() != io::ErrorKind::NotFound => Err(error.into()),
            _ => Ok(()),
        }
    }

    async fn list(&self, _: &HashSet<String>) -> ProviderResult<Vec<Listed>> {
        let mut marked = Vec::new();
        for entry in fs::read_dir(&self.path)? {
            let name = entry?.file_name().to_string_lossy().into_owned();
            let owner = self.read(&name)?.and_then(|document| Owner::from_text(&document.owner));
            marked.extend(owner.map(|owner| Listed { name, id: None, owner }));
        }
        Ok(marked)
    }
}

fn main() -> std::process::ExitCode {
    crwatcher::main(Registry::builtin().provider::<Folder>("folder"))
}

#[cfg(test)]
#[tokio::test]
async fn it_conforms() -> anyhow::Result<()> {
    let dir = tempfile::tempdir()?;
    let [first, second] = [1, 2].map(|size| serde_json::json!({"size": size}));
    crwatcher::handlers::cloud::conformance::check(&Folder { path: dir.path().into() }, "a", first, second).await
}

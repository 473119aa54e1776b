//! What crwatcher is measured against: a plain kube-rs watcher that does the same work, and a floor that only reads.

mod floor;

use std::{
    collections::HashMap,
    io::{BufWriter, Write as _},
};

use clap::Parser;
use futures::{FutureExt as _, Stream, StreamExt as _, TryStreamExt as _, future};
use kube::{
    Api, Client, ResourceExt as _,
    api::{ApiResource, DynamicObject, GroupVersionKind, TypeMeta},
    runtime::{WatchStreamExt as _, watcher},
};
use serde::Serialize;

/// crwatcher's default.
const WEBHOOK_CONCURRENCY: usize = 16;

#[derive(Parser)]
struct Options {
    group: String,
    version: String,
    kind: String,
    plural: String,
    namespace: String,
    /// Read the bytes and drop them
    #[arg(long)]
    floor: bool,
    /// Only objects that are not scratch and have a size, and only changes of their spec
    #[arg(long)]
    filter: bool,
    /// Post each event here, instead of printing it
    #[arg(long)]
    webhook: Option<String>,
}

#[derive(Serialize)]
struct Line<'a> {
    id: String,
    r#type: &'a str,
    cause: &'a str,
    watcher: &'a str,
    object: &'a DynamicObject,
    #[serde(skip_serializing_if = "Option::is_none")]
    old: Option<&'a DynamicObject>,
}

struct Store {
    objects: HashMap<(Option<String>, String), DynamicObject>,
    types: TypeMeta,
    filter: bool,
    events: u128,
}

impl Store {
    /// Writes the line for `event`, if it has one.
    fn apply(&mut self, event: watcher::Event<DynamicObject>, mut out: impl std::io::Write) -> anyhow::Result<()> {
        let (mut object, cause, is_gone) = match event {
            watcher::Event::InitApply(object) => (object, "list", false),
            watcher::Event::Apply(object) => (object, "watch", false),
            watcher::Event::Delete(object) => (object, "watch", true),
            watcher::Event::Init | watcher::Event::InitDone => return Ok(()),
        };
        object.metadata.managed_fields = None;
        object.types.get_or_insert_with(|| self.types.clone());
        let key = (object.namespace(), object.name_any());
        let old = self.objects.remove(&key);
        let is_inside = !is_gone && (!self.filter || passes(&object));
        let kind = match (&old, is_inside) {
            (None, true) => Some("added"),
            (Some(old), true) => (!self.filter || old.data["spec"] != object.data["spec"]).then_some("updated"),
            (Some(_), false) => Some("deleted"),
            (None, false) => None,
        };
        if let Some(r#type) = kind {
            self.events += 1;
            let (id, old) = (format!("{:032x}", self.events), old.as_ref().filter(|_| is_inside));
            serde_json::to_writer(&mut out, &Line { id, r#type, cause, watcher: "bench", object: &object, old })?;
            out.write_all(b"\n")?;
        }
        if is_inside {
            self.objects.insert(key, object);
        }
        Ok(())
    }
}

fn passes(object: &DynamicObject) -> bool {
    object.labels().get("tier").is_some_and(|tier| tier != "scratch") && object.data["spec"]["size"].as_i64() > Some(0)
}

trait Events: Stream<Item = watcher::Result<watcher::Event<DynamicObject>>> + Unpin {}
impl<S: Stream<Item = watcher::Result<watcher::Event<DynamicObject>>> + Unpin> Events for S {}

/// Buffers, and flushes whenever it would wait.
async fn print(mut events: impl Events, mut store: Store) -> anyhow::Result<()> {
    let mut out = BufWriter::with_capacity(64 << 10, std::io::stdout().lock());
    loop {
        let event = match events.next().now_or_never() {
            Some(event) => event,
            None => {
                out.flush()?;
                events.next().await
            }
        };
        let Some(event) = event else { return Ok(()) };
        store.apply(event?, &mut out)?;
    }
}

async fn post(events: impl Events, mut store: Store, url: &str) -> anyhow::Result<()> {
    let client = reqwest::Client::builder().no_proxy().build()?;
    let bodies = events.map(|event| {
        let mut body = Vec::new();
        store.apply(event?, &mut body).map(|()| body)
    });
    let send = async |body: Vec<u8>| {
        client.post(url).header("content-type", "application/json").body(body).send().await?.error_for_status()?;
        Ok(())
    };
    bodies.try_filter(|body| future::ready(!body.is_empty())).try_for_each_concurrent(WEBHOOK_CONCURRENCY, send).await
}

#[tokio::main(flavor = "current_thread")]
async fn main() -> anyhow::Result<()> {
    let options = Options::parse();
    let client = Client::try_default().await?;
    let kind = GroupVersionKind::gvk(&options.group, &options.version, &options.kind);
    let resource = ApiResource::from_gvk_with_plural(&kind, &options.plural);
    let api = Api::<DynamicObject>::namespaced_with(client.clone(), &options.namespace, &resource);
    if options.floor {
        return floor::read_and_drop(&client, api.resource_url()).await;
    }
    let types = TypeMeta { api_version: resource.api_version, kind: resource.kind };
    let store = Store { objects: HashMap::new(), types, filter: options.filter, events: 0 };
    let events = watcher(api, watcher::Config::default()).default_backoff().boxed();
    match &options.webhook {
        Some(url) => post(events, store, url).await,
        None => print(events, store).await,
    }
}

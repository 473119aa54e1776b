//! The least that any watcher pays: the same requests through the same client, with the bytes dropped.

use http_body_util::BodyExt as _;
use kube::{Client, client::Body};
use memchr::memmem;

/// Writes a line break once it has listed.
pub async fn read_and_drop(client: &Client, path: &str) -> anyhow::Result<()> {
    let (mut next, mut version) = (String::new(), String::new());
    loop {
        // The list's own metadata is at its start for built-in kinds, and at its end for custom ones.
        let (mut first, mut last) = (None, [Default::default(), Default::default()]);
        read(client, &format!("{path}?limit=500&continue={next}"), |chunk| {
            first.get_or_insert_with(|| chunk.slice(..chunk.len().min(600)));
            last = [std::mem::take(&mut last[1]), chunk];
        })
        .await?;
        let (first, last) = (first.unwrap_or_default(), last.concat());
        let metadata = match memmem::find(&first, br#""items":["#) {
            Some(items) if memmem::find(&first[..items], b"resourceVersion").is_some() => &first[..items],
            _ => &last[memmem::rfind(&last, br#""metadata":"#).unwrap_or(0)..],
        };
        next = field(metadata, "continue");
        version.replace_range(.., &field(metadata, "resourceVersion"));
        if next.is_empty() {
            println!();
            return read(client, &format!("{path}?watch=true&resourceVersion={version}"), drop).await;
        }
    }
}

async fn read(client: &Client, url: &str, mut each: impl FnMut(bytes::Bytes)) -> anyhow::Result<()> {
    let response = client.send(http::Request::get(url).body(Body::empty())?).await?;
    anyhow::ensure!(response.status().is_success(), "{url}: {}", response.status());
    let mut body = response.into_body();
    while let Some(frame) = body.frame().await {
        frame?.into_data().into_iter().for_each(&mut each);
    }
    Ok(())
}

fn field(metadata: &[u8], name: &str) -> String {
    let text = String::from_utf8_lossy(metadata);
    let value = text.split_once(&format!("\"{name}\":\"")).and_then(|(_, rest)| rest.split('"').next());
    value.unwrap_or_default().to_owned()
}

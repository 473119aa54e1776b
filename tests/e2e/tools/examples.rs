//! Every example and every YAML block of the docs must be valid, and every link between pages must lead somewhere.

use std::{
    fs::read_to_string,
    path::{Path, PathBuf},
};

use serde_json::{Value, json};

use super::{exits, offline};

const ROOT: &str = env!("CARGO_MANIFEST_DIR");

fn files_under(dir: &Path) -> Vec<PathBuf> {
    let entries = std::fs::read_dir(dir).into_iter().flatten().map(|entry| entry.unwrap().path());
    let entries = entries.filter(|path| !path.ends_with("target"));
    entries.flat_map(|path| if path.is_dir() { files_under(&path) } else { vec![path] }).collect()
}

/// The files at the top, and all under the folders that users read.
fn shipped(is_wanted: impl Fn(&Path) -> bool) -> Vec<PathBuf> {
    let top = std::fs::read_dir(ROOT).unwrap().map(|entry| entry.unwrap().path());
    let nested = ["deploy", "docs", "examples"].into_iter().flat_map(|dir| files_under(&Path::new(ROOT).join(dir)));
    top.chain(nested).filter(|path| is_wanted(path)).collect()
}

fn pages() -> Vec<PathBuf> {
    shipped(|path| path.extension().is_some_and(|extension| extension == "md"))
}

/// A page's text outside its code blocks, and each block with what follows its opening fence.
fn split_page(page: &Path) -> (String, Vec<(String, String)>) {
    let (mut prose, mut blocks, mut is_code) = (String::new(), Vec::<(String, String)>::new(), false);
    for line in read_to_string(page).unwrap().lines() {
        if let Some(info) = line.trim_start().strip_prefix("```") {
            is_code = !is_code;
            blocks.extend(is_code.then(|| (info.to_owned(), String::new())));
        } else {
            let text = blocks.last_mut().filter(|_| is_code).map_or(&mut prose, |(_, code)| code);
            text.extend([line, "\n"]);
        }
    }
    (prose, blocks)
}

/// The whole file that a block is a part of, if it is part of one.
fn completed(mut block: Value, schema: &Value) -> Option<Value> {
    let has_only_keys_of = |block: &Value, schema: &Value| {
        block.as_object().is_some_and(|keys| keys.keys().all(|key| schema["properties"].get(key).is_some()))
    };
    if block[0]["type"].is_string() {
        block = json!({"handlers": block});
    }
    if has_only_keys_of(&block, &schema["definitions"]["Watcher"]) || block.get("handlers").is_some() {
        block["plural"] = block.get("plural").cloned().unwrap_or("configmaps".into());
        block = json!([block]);
    }
    if block[0]["plural"].is_string() {
        block = json!({"watchers": block});
    }
    if has_only_keys_of(&block, schema) && block.get("watchers").is_none() {
        block["watchers"] = json!([{"plural": "configmaps"}]);
    }
    block.get("watchers").is_some().then_some(block)
}

/// What `check` has against a file, unless it only misses a feature that this build leaves out.
async fn fault(config: String) -> Option<String> {
    let output = offline(config).output(&["check"]).await;
    let left_out = [("`aws`", !cfg!(feature = "aws")), ("`nats`", !cfg!(feature = "nats"))];
    let is_excused = left_out.iter().any(|(name, is_left_out)| *is_left_out && output.stderr.contains(name));
    (output.code != 0 && !is_excused).then_some(output.stderr)
}

#[tokio::test]
async fn every_example_is_valid_and_passes_its_cases() {
    // A crate's own handlers are unknown to this binary.
    let files = shipped(|path| {
        path.ends_with("watchers.yaml")
            && (path.parent() == Some(Path::new(ROOT)) || !path.with_file_name("Cargo.toml").exists())
    });
    assert!(files.len() > 2);
    let mut faults = Vec::new();
    for file in files {
        let (config, cases) = (read_to_string(&file).unwrap(), file.with_file_name("cases.yaml"));
        if cases.exists() {
            exits(&offline(&config), 0, &["test", cases.to_str().unwrap()]).await;
        }
        faults.extend(fault(config).await.map(|fault| format!("{}: {fault}", file.display())));
    }
    assert!(faults.is_empty(), "{}", faults.concat());
}

/// A block for a program with handlers of its own opens with `yaml custom`, and is left out.
#[tokio::test]
async fn every_yaml_block_of_the_docs_is_valid() {
    let schema = serde_json::from_str(&exits(&offline(""), 0, &["schema"]).await).unwrap();
    let (mut checked, mut faults) = (0, Vec::new());
    for page in pages() {
        for (_, code) in split_page(&page).1.into_iter().filter(|(info, _)| info == "yaml") {
            let place = format!("{}, at {:?}", page.display(), code.lines().next().unwrap_or_default());
            let documents = serde_saphyr::from_multiple(&code);
            // Any other block may list alternatives for one key.
            let is_config = code.contains("watchers:") || code.contains("- type:");
            faults.extend(documents.as_ref().err().filter(|_| is_config).map(|error| format!("{place}: {error}\n")));
            for file in documents.into_iter().flatten().filter_map(|block| completed(block, &schema)) {
                checked += 1;
                faults.extend(fault(file.to_string()).await.map(|fault| format!("{place}: {fault}")));
            }
        }
    }
    assert!(faults.is_empty() && checked > 5, "{}", faults.concat());
}

/// Whether the page has a heading with this anchor, as GitHub makes them.
fn has_anchor(page: &Path, anchor: &str) -> bool {
    split_page(page).0.lines().filter(|line| line.starts_with('#')).any(|heading| {
        let heading = heading.trim_start_matches('#').trim().to_lowercase().replace(' ', "-");
        heading.chars().filter(|sign| sign.is_alphanumeric() || "-_".contains(*sign)).eq(anchor.chars())
    })
}

#[test]
fn every_relative_link_leads_somewhere() {
    let (mut checked, mut broken) = (0, Vec::new());
    for page in pages() {
        let prose = split_page(&page).0;
        let outside_code = prose.split('`').step_by(2);
        let links = outside_code.flat_map(|text| text.split("](").skip(1)).filter_map(|rest| rest.split(')').next());
        for link in links.filter(|link| !link.contains("://")) {
            let (file, anchor) = link.split_once('#').unwrap_or((link, ""));
            let target = if file.is_empty() { page.clone() } else { page.with_file_name(file) };
            checked += 1;
            if !target.exists() || !(anchor.is_empty() || has_anchor(&target, anchor)) {
                broken.push(format!("{}: {link}", page.display()));
            }
        }
    }
    assert!(broken.is_empty() && checked > 0, "{broken:#?}");
}

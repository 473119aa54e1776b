//! Lays out a release binary so that little of it is resident. docs/performance.md has the reasons.

use std::{env, fmt::Write as _, fs, path::PathBuf, process::Command};

fn main() {
    println!("cargo::rerun-if-changed=hot-functions.txt");
    let variable = |name| env::var(name).unwrap_or_default();
    let is_native_glibc = variable("TARGET") == variable("HOST") && variable("TARGET").ends_with("-linux-gnu");
    // Other linkers, such as mold, do not read such scripts.
    let has_own_linker = variable("CARGO_ENCODED_RUSTFLAGS").contains("link") || env::var_os("RUSTC_LINKER").is_some();
    if variable("PROFILE") != "release" || !is_native_glibc || has_own_linker {
        return;
    }

    let mut script = String::from("SECTIONS { .text.hot : {\n");
    let functions = include_str!("hot-functions.txt").lines().filter_map(|line| line.split_once('*'));
    let exact = functions.clone().map(|(start, hash)| format!("{start}*{hash}"));
    // Hashes change with the compiler and the dependencies. A name alone finds too much, but still helps.
    let mut named: Vec<_> = functions.map(|(start, _)| start.to_owned()).collect();
    named.dedup();
    for pattern in exact.chain(named) {
        _ = writeln!(script, "*(.text.{pattern}* .text.unlikely.{pattern}*)");
    }
    // Plain `.text` is the cryptography's assembly.
    script += "*(.text) } } INSERT BEFORE .text;\n";
    let path = PathBuf::from(variable("OUT_DIR")).join("layout.ld");
    fs::write(&path, script).expect("OUT_DIR is writable");
    println!("cargo::rustc-link-arg-bins=-T{}", path.display());

    if glibc_minor_version() >= Some(36) {
        println!("cargo::rustc-link-arg-bins=-Wl,-z,pack-relative-relocs");
    }
}

fn glibc_minor_version() -> Option<u32> {
    let output = Command::new("getconf").arg("GNU_LIBC_VERSION").output().ok()?;
    String::from_utf8_lossy(&output.stdout).trim().split('.').nth(1)?.parse().ok()
}

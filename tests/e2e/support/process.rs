//! Looking at processes that the test did not start itself.

/// Zombies included.
pub fn children(parent: i32) -> Vec<i32> {
    let child = |entry: std::io::Result<std::fs::DirEntry>| {
        let entry = entry.ok()?;
        let stat = std::fs::read_to_string(entry.path().join("stat")).ok()?;
        let its_parent: i32 = stat.rsplit_once(')')?.1.split_whitespace().nth(1)?.parse().ok()?;
        entry.file_name().to_str()?.parse().ok().filter(|_| its_parent == parent)
    };
    std::fs::read_dir("/proc").unwrap().filter_map(child).collect()
}

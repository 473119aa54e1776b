use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use serde_json::{Value, json};
use testkit::Process;

use super::{once, out, tree, writing};
use crate::support::{BINARY, configmaps};

const SIZE: usize = 900 << 10;

fn filled(letter: char) -> Value {
    json!({"data": {"big": letter.to_string().repeat(SIZE)}})
}

#[tokio::test]
async fn h8_a_reader_sees_whole_files_through_flips_and_kills() {
    let maps = configmaps().await;
    maps.create("a", filled('a')).await;
    let app = writing(&maps, json!({})).await;
    once(&app, 0).await;
    let (big, is_over) = (app.path("out/big"), Arc::new(AtomicBool::new(false)));
    let reader = std::thread::spawn({
        let (big, is_over) = (big.clone(), Arc::downgrade(&is_over));
        move || {
            while is_over.upgrade().is_some_and(|is_over| !is_over.load(Ordering::Relaxed)) {
                let content = std::fs::read(&big).unwrap();
                assert!(content.len() == SIZE && content[1..] == content[..SIZE - 1], "a partial file");
                std::thread::yield_now();
            }
        }
    });

    let run = app.run();
    for letter in 'b'..='e' {
        maps.patch("a", filled(letter)).await;
        run.wait_until("the file follows", || std::fs::read(&big).unwrap()[0] == letter as u8).await;
    }
    run.kill().await;
    // Past this limit on a file's size the kernel kills the writer, so it dies in the middle of the write for certain.
    maps.patch("a", filled('f')).await;
    let limited =
        Process::spawn(app.command("sh").args(["-c", r#"ulimit -c 0; ulimit -f 100; exec "$0" run"#, BINARY]));
    assert_eq!(limited.wait_exit().await, 128 + testkit::Signal::SIGXFSZ as i32);
    assert_eq!(tree(&app.path("out")).keys().collect::<Vec<_>>(), [".crwatcher-tmp", "big"]);
    is_over.store(true, Ordering::Relaxed);
    reader.join().unwrap();

    once(&app, 0).await;
    assert!(out(&app) == filled('f')["data"]);
}

#[tokio::test]
async fn h8_on_a_full_disk_the_old_file_stays_until_there_is_room() {
    let maps = configmaps().await;
    maps.create("a", filled('a')).await;
    maps.create("b", json!({"data": {"small": "1"}})).await;
    let app = writing(&maps, json!({"retry": {"max": "250ms"}})).await;
    let script = r#"mkdir out && mount -t tmpfs -o size=2m none out && exec "$0" run"#;
    let run = Process::spawn(app.command("unshare").args(["--mount", "--map-root-user", "sh", "-c", script, BINARY]));
    // The mount is seen only through the process's own view.
    let dir = std::path::PathBuf::from(format!("/proc/{}/cwd/out", run.pid()));
    let holds = |letter| tree(&dir).get("big").is_some_and(|text| *text == filled(letter)["data"]["big"]);
    run.wait_until("the files are written", || holds('a') && dir.join("small").exists()).await;

    assert!(std::fs::write(dir.join("ballast"), vec![0; 2 << 20]).is_err());
    maps.patch("a", filled('b')).await;
    run.wait_log("No space left on device").await;
    assert!(holds('a'));
    maps.delete("b").await;
    run.wait_until("a delete goes ahead", || !dir.join("small").exists()).await;
    std::fs::remove_file(dir.join("ballast")).unwrap();
    run.wait_until("the file follows", || holds('b') && tree(&dir).len() == 1).await;
}

//! The time from the start of a write until its line has been read from a pipe.

use std::{
    fs::File,
    io::{BufRead as _, BufReader},
    time::{Duration, Instant},
};

use nix::{sys::stat::Mode, unistd::mkfifo};
use testkit::ControlPlane;
use tokio::sync::mpsc;

use crate::bench::{
    Bench,
    player::Player,
    shapes::{self, Shape},
    table::{Samples, verdict},
};

const PAUSE: Duration = Duration::from_millis(10);

pub async fn play(bench: &mut Bench, cluster: &ControlPlane) {
    let (shape, writes, dir) = (Shape::Custom, bench.size(1000), testkit::temp_dir());
    let (resource, name) = (shape.install(cluster).await, shapes::name(1));
    resource.create(&name, shape.fields(1)).await;
    let players = [Player::crwatcher(), Player::Stateful(String::new()), Player::peer(&[])];
    let mut all = Vec::new();
    for (index, player) in players.iter().enumerate() {
        let (pipe, (sender, mut arrivals)) = (dir.path().join(index.to_string()), mpsc::unbounded_channel());
        mkfifo(&pipe, Mode::S_IRWXU).expect("make a pipe");
        let playing = player.start_into(&bench.programs, &cluster.kubeconfig(), &resource, &pipe);
        std::thread::spawn(move || {
            BufReader::new(File::open(pipe).expect("open the pipe"))
                .lines()
                .try_for_each(|_| sender.send(Instant::now()))
        });
        arrivals.recv().await.expect("the first sync");
        all.push((playing, arrivals, [Samples::default(), Samples::default()]));
    }

    for run in 0..usize::from(bench.options.runs) {
        let mut starts = Vec::new();
        for serial in run * writes..(run + 1) * writes {
            starts.push(Instant::now());
            resource.patch(&name, shape.change(serial)).await;
            tokio::time::sleep(PAUSE).await;
        }
        for (_, arrivals, [p50, p99]) in &mut all {
            let mut delays = Samples::default();
            for start in &starts {
                delays.0.push((arrivals.recv().await.expect("an event") - *start).as_secs_f64() * 1e3);
            }
            p50.0.push(delays.median());
            p99.0.push(delays.quantile(0.99));
        }
    }
    println!("\n| Write to handler (ms), {writes} writes | p50 | p99 | Within 1 ms of the peer |\n|---|---|---|---|");
    for (label, (_, _, [p50, p99])) in ["crwatcher", "crwatcher with state.dir", "plain kube-rs"].iter().zip(&all) {
        let is_close = p99.median() <= all[2].2[1].median() + 1.0;
        println!(
            "| {label} | {p50} | {p99} | {} |",
            if label.starts_with("crwatcher") { verdict(is_close) } else { "" }
        );
    }
}

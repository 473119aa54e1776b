//! Against the replay server, where nothing but the player limits the rate.

use std::time::Instant;

use testkit::ControlPlane;

use super::Costs;
use crate::{
    bench::{
        Bench,
        player::Player,
        replay::{Recording, Replay},
        shapes::Shape,
        table::Goal::{Less, More},
    },
    cargo,
};

/// One player at a time lists all objects, and then gets an update of each.
async fn race(
    bench: &mut Bench,
    cluster: &ControlPlane,
    (shape, count): (Shape, usize),
    ours: Player,
    target: Option<f64>,
) {
    let recording = Recording::new(cluster, shape).await;
    let updates = (0..count).map(|serial| recording.event(serial, "MODIFIED", serial)).collect();
    let replay = Replay::start(cluster, &recording, count, updates).await;
    let mut costs = [Costs::default(), Costs::default()];
    for _ in 0..bench.options.runs {
        for (player, costs) in [&ours, &Player::peer(&[])].into_iter().zip(&mut costs) {
            replay.release(0);
            let mut playing = player.start(&bench.programs, &replay.kubeconfig(), &recording.resource);
            playing.wait_lines(count).await;
            let (synced, released) = (playing.cpu(), Instant::now());
            replay.release(count);
            playing.wait_lines(2 * count).await;
            costs.updates_per_second.0.push(count as f64 / released.elapsed().as_secs_f64());
            costs.sync_cpu.0.push(synced.as_secs_f64());
            costs.update_cpu.0.push((playing.cpu() - synced).as_secs_f64() * 1e6 / count as f64);
            costs.peak_mib.0.push(playing.peak_mib());
            playing.check(count, count);
        }
    }
    let (table, costs) = (&mut bench.table, [&costs[0], &costs[1], &Costs::default()]);
    table.heading(&format!("{count} {} and as many updates, replayed", shape.label()));
    table.row("Peak updates per second", costs.map(|costs| &costs.updates_per_second), More(target));
    table.row("First sync, CPU (s)", costs.map(|costs| &costs.sync_cpu), Less(None));
    table.row("CPU per update (µs)", costs.map(|costs| &costs.update_cpu), Less(None));
    table.row("Peak memory (MiB)", costs.map(|costs| &costs.peak_mib), Less(None));
}

pub async fn peak(bench: &mut Bench, cluster: &ControlPlane) {
    use Shape::*;
    for case in bench.cases(&[(Custom, 200_000), (Pods, 20_000), (Configmaps, 2_000), (Deployments, 20_000)]) {
        race(bench, cluster, case, Player::crwatcher(), (case.0 == Custom).then_some(3.0)).await;
    }
}

pub async fn library(bench: &mut Bench, cluster: &ControlPlane) -> anyhow::Result<()> {
    let program = cargo::build(&["--package=peer", "--release", "--bin=extended", "--features=extended"])?;
    let player = Player::Extended(program, "handlers: [{type: dynamic}, {type: stdout}]".into());
    println!("\nWith a handler that asks for each DynamicObject, beside stdout:");
    race(bench, cluster, (Shape::Custom, bench.size(20_000)), player, None).await;
    Ok(())
}

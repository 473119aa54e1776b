//! Against the real API server. Players sync one after another, and then all watch the same updates.

use testkit::{ControlPlane, Resource};

use super::Costs;
use crate::bench::{
    Bench,
    player::{FILTER, Player},
    scale::write_all,
    shapes::{self, SCRATCH_EVERY, Shape},
    table::Goal::Less,
};

const OBJECTS: usize = 20_000;

struct World<'a> {
    cluster: &'a ControlPlane,
    shape: Shape,
    resource: Resource,
    objects: usize,
    updates: usize,
    /// How many updates all runs so far have made.
    serial: usize,
}

impl<'a> World<'a> {
    async fn create(cluster: &'a ControlPlane, shape: Shape, objects: usize) -> Self {
        eprintln!("Creating {objects} {}", shape.label());
        let resource = shape.install(cluster).await;
        write_all(objects, async |index| resource.create(&shapes::name(index), shape.fields(index)).await).await;
        let mut sample = resource.get(&shapes::name(0)).await;
        let served = sample.to_string().len();
        sample["metadata"]["managedFields"].take();
        eprintln!("One is {served} bytes as served, and {} without managedFields", sample.to_string().len());
        Self { cluster, shape, resource, objects, updates: (objects / 4).max(objects.min(1000)), serial: 0 }
    }

    fn title(&self) -> String {
        format!("{} {}, {} updates, real server", self.objects, self.shape.label(), self.updates)
    }

    /// Each player comes with whether it filters.
    async fn race<const N: usize>(&mut self, bench: &Bench, runs: u16, players: [(Player, bool); N]) -> [Costs; N] {
        let mut costs = std::array::from_fn(|_| Costs::default());
        for _ in 0..runs {
            self.run(bench, &players, &mut costs).await;
        }
        costs
    }

    async fn run(&mut self, bench: &Bench, players: &[(Player, bool)], costs: &mut [Costs]) {
        let serials = self.serial..self.serial + self.updates;
        self.serial = serials.end;
        let passes = |index: &usize| !index.is_multiple_of(SCRATCH_EVERY);
        let expected = |filters| match filters {
            true => [
                (0..self.objects).filter(passes).count(),
                serials.clone().filter(|n| n % 2 == 0 && passes(&(n % self.objects))).count(),
            ],
            false => [self.objects, self.updates],
        };
        let mut all = Vec::new();
        for ((player, filters), costs) in players.iter().zip(&mut *costs) {
            let mut playing = player.start(&bench.programs, &self.cluster.kubeconfig(), &self.resource);
            playing.wait_lines(if matches!(player, Player::Floor) { 1 } else { expected(*filters)[0] }).await;
            costs.sync_wall.0.push(playing.started.elapsed().as_secs_f64());
            all.push(playing);
        }
        // What a first sync puts off, such as its last commit, belongs to it.
        tokio::time::sleep(std::time::Duration::from_secs(1)).await;
        let synced: Vec<_> = all.iter().map(|playing| playing.cpu()).collect();
        write_all(self.updates, async |index| {
            let serial = serials.start + index;
            self.resource.patch(&shapes::name(serial % self.objects), self.shape.change(serial)).await
        })
        .await;

        let mut last_objects = [None, None];
        for ((((player, filters), costs), mut playing), synced) in players.iter().zip(costs).zip(all).zip(synced) {
            if !matches!(player, Player::Floor) {
                let [added, updated] = expected(*filters);
                playing.wait_lines(added + updated).await;
                let last = playing.check(added, updated);
                let first_seen = last_objects[usize::from(*filters)].get_or_insert_with(|| last["metadata"].clone());
                assert_eq!(*first_seen, last["metadata"], "the players end on different objects");
            }
            costs.sync_cpu.0.push(synced.as_secs_f64());
            costs.update_cpu.0.push((playing.cpu() - synced).as_secs_f64() * 1e6 / self.updates as f64);
            costs.peak_mib.0.push(playing.peak_mib());
        }
    }
}

fn plain() -> [(Player, bool); 3] {
    [Player::crwatcher(), Player::peer(&[]), Player::Floor].map(|player| (player, false))
}

fn rows(bench: &mut Bench, costs: [&Costs; 3], [cpu, wall, memory]: [Option<f64>; 3]) {
    bench.table.row("First sync, CPU (s)", costs.map(|costs| &costs.sync_cpu), Less(cpu));
    bench.table.row("First sync, wall (s)", costs.map(|costs| &costs.sync_wall), Less(wall));
    bench.table.row("CPU per update (µs)", costs.map(|costs| &costs.update_cpu), Less(cpu));
    bench.table.row("Peak memory (MiB)", costs.map(|costs| &costs.peak_mib), Less(memory));
}

pub async fn main(bench: &mut Bench, cluster: &ControlPlane) {
    let mut world = World::create(cluster, Shape::Custom, bench.size(OBJECTS)).await;
    let costs = world.race(bench, bench.options.runs, plain()).await;
    bench.table.heading(&world.title());
    rows(bench, costs.each_ref(), [2.0, 1.0, 15.0].map(Some));
}

pub async fn options(bench: &mut Bench, cluster: &ControlPlane) {
    let mut world = World::create(cluster, Shape::Custom, bench.size(OBJECTS)).await;
    let filtered = [(Player::Crwatcher(FILTER.into()), true), (Player::peer(&["--filter"]), true)];
    let stored = [(Player::Stateful(String::new()), false), (Player::peer(&[]), false)];
    bench.table.heading(&world.title());
    for (what, players, target) in [("CEL filter and changes", filtered, 2.0), ("state.dir", stored, 1.0)] {
        let [ours, peer] = world.race(bench, bench.options.runs, players).await;
        let (table, costs) = (&mut bench.table, [&ours, &peer, &Costs::default()]);
        table.row(&format!("With {what}: first sync, CPU (s)"), costs.map(|costs| &costs.sync_cpu), Less(Some(target)));
        table.row(
            &format!("With {what}: CPU per update (µs)"),
            costs.map(|costs| &costs.update_cpu),
            Less(Some(target)),
        );
        table.row(&format!("With {what}: peak memory (MiB)"), costs.map(|costs| &costs.peak_mib), Less(None));
    }
}

pub async fn shapes(bench: &mut Bench, cluster: &ControlPlane) {
    use Shape::*;
    for (shape, objects) in
        bench.cases(&[(Custom, 1000), (Flat, OBJECTS), (Configmaps, 1000), (Pods, OBJECTS), (Deployments, OBJECTS)])
    {
        let mut world = World::create(cluster, shape, objects).await;
        let costs = world.race(bench, bench.options.runs, plain()).await;
        bench.table.heading(&world.title());
        rows(bench, costs.each_ref(), [None; 3]);
    }
}

pub async fn kopf(bench: &mut Bench, cluster: &ControlPlane) -> anyhow::Result<()> {
    let players = [(Player::crwatcher(), false), (Player::Kopf(testkit::install::kopf()?), false)];
    let mut world = World::create(cluster, Shape::Custom, bench.size(OBJECTS)).await;
    let [ours, kopf] = world.race(bench, bench.options.runs, players).await;
    bench.table.heading_against(&world.title(), "kopf");
    rows(bench, [&ours, &kopf, &Costs::default()], [None; 3]);
    Ok(())
}

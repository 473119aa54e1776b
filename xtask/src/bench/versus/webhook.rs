//! Replayed objects into a webhook that answers at once.

use std::{collections::HashSet, sync::Arc};

use axum::{body::Body, http::Response};
use memchr::memmem;
use testkit::ControlPlane;
use tokio::sync::watch;

use crate::bench::{
    Bench,
    player::Player,
    replay::{Recording, Replay},
    serve::Server,
    shapes::Shape,
    table::{Goal, Samples},
};

/// What only an object's name starts with.
const NAME: &[u8] = br#""name":"object-"#;

pub async fn play(bench: &mut Bench, cluster: &ControlPlane) {
    let (recording, count) = (Recording::new(cluster, Shape::Custom).await, bench.size(100_000));
    let replay = Replay::start(cluster, &recording, count, Vec::new()).await;
    let names = Arc::new(watch::Sender::new(HashSet::<[u8; 7]>::new()));
    let received = names.clone();
    let receiver = Server::start(None, move |request| {
        let names = received.clone();
        async move {
            let body = axum::body::to_bytes(request.into_body(), usize::MAX).await.unwrap_or_default();
            let found = memmem::find_iter(&body, NAME).filter_map(|at| body[at + NAME.len()..].first_chunk().copied());
            names.send_if_modified(|names| {
                names.extend(found);
                names.len() == count
            });
            Response::new(Body::empty())
        }
    })
    .await;

    let url = format!("http://127.0.0.1:{}/", receiver.port);
    let ours = |keys| Player::Crwatcher(format!("handlers: [{{type: webhook, url: '{url}', {keys}}}]"));
    let players = [ours(""), ours("batch: {size: 100}"), Player::peer(&["--webhook", &url])];
    let (mut rates, mut cpu): ([Samples; 3], [Samples; 3]) = Default::default();
    for _ in 0..bench.options.runs {
        for (index, player) in players.iter().enumerate() {
            names.send_modify(HashSet::clear);
            let playing = player.start(&bench.programs, &replay.kubeconfig(), &recording.resource);
            let mut received = names.subscribe();
            tokio::select! {
                _ = received.wait_for(|names| names.len() == count) => {}
                code = playing.process.wait_exit() => panic!("it ended with {code}:\n{}", playing.process.log()),
            }
            rates[index].0.push(count as f64 / playing.started.elapsed().as_secs_f64());
            cpu[index].0.push(playing.cpu().as_secs_f64() * 1e6 / count as f64);
        }
    }
    let (table, none) = (&mut bench.table, &Samples::default());
    table.heading(&format!("{count} custom objects into a webhook, replayed"));
    table.row("Webhook, events per second", [&rates[0], &rates[2], none], Goal::More(Some(1.0)));
    table.row("Webhook with batches, events per second", [&rates[1], &rates[2], none], Goal::More(Some(5.0)));
    table.row("CPU per event (µs)", [&cpu[0], &cpu[2], none], Goal::Less(None));
    table.row("CPU per event with batches (µs)", [&cpu[1], &cpu[2], none], Goal::Less(None));
}

//! The first sync through the `file`, `nats` and `exec` handlers. A replay server lists the objects, since a real one
//! would set the pace.

use std::time::{Duration, Instant};

use serde_json::{Value, json};
use testkit::{ControlPlane, Nats, Port, http_client, temp_dir};
use tokio::{
    io::{AsyncBufReadExt as _, AsyncWriteExt as _, BufReader},
    net::TcpStream,
};

use super::{Scale, figure};
use crate::bench::{
    player::{Player, Playing, Programs},
    replay::{Recording, Replay},
    shapes::Shape,
};

struct Stage {
    scale: Scale,
    recording: Recording,
    replay: Replay,
}

impl Stage {
    async fn new(scale: Scale, shape: Shape) -> Self {
        let cluster = ControlPlane::shared().await;
        let recording = Recording::new(cluster, shape).await;
        let replay = Replay::start(cluster, &recording, scale.size, Vec::new()).await;
        Self { scale, recording, replay }
    }

    /// Lines that a command appends to `output` count for [`Playing::wait_lines`].
    fn start(&self, handler: &Value) -> Playing {
        let programs = Programs { crwatcher: self.scale.binary.clone(), peer: Default::default() };
        let player = Player::Crwatcher(format!("handlers: [{handler}]"));
        player.start(&programs, &self.replay.kubeconfig(), &self.recording.resource)
    }

    fn report(&self, what: &str, playing: &Playing) {
        let (count, log) = (self.scale.size as f64, playing.process.log());
        let (rate, cpu) = (count / playing.started.elapsed().as_secs_f64(), playing.cpu().as_secs_f64() * 1e6 / count);
        assert!(!log.contains("WARN"), "{log}");
        let figures = format!("{rate:.0} events a second, {cpu:.0} µs of CPU each, {:.0} MiB", playing.peak_mib());
        figure(&format!("{count} {what}"), figures);
    }
}

pub async fn file(scale: Scale) {
    let fewer = Scale { binary: scale.binary.clone(), size: scale.size.div_ceil(20) };
    write_files(scale, Shape::Small, json!({"size": "${object.spec.size}"})).await;
    write_files(fewer, Shape::Configmaps, Value::Null).await;
}

async fn write_files(scale: Scale, shape: Shape, content: Value) {
    let (stage, dir) = (Stage::new(scale, shape).await, temp_dir());
    let reload = json!({"exec": {"command": ["sh", "-c", "echo >>output"]}, "debounce": "0s"});
    let handler = json!({"type": "file", "dir": dir.path(), "content": content, "reload": reload});
    let mut playing = stage.start(&handler);
    playing.wait_lines(1).await;
    stage.report(&format!("{}, written", shape.label()), &playing);
    playing.process.terminate().await;
    let namespace = dir.path().join(stage.recording.resource.namespace.as_deref().unwrap_or_default());
    assert_eq!(std::fs::read_dir(&namespace).expect("the files").count(), stage.scale.size);

    let restart = async |what: &str, filter: &str| {
        let config =
            format!("watchers: [{{name: bench, {}, {filter} handlers: [{handler}]}}]", stage.recording.resource.yaml());
        let app = stage.scale.crwatcher(ControlPlane::shared().await, &config).kubeconfig(stage.replay.kubeconfig());
        let (start, output) = (Instant::now(), app.run_with(&["--once"]).output().await);
        assert_eq!(output.code, 0, "{}", output.stderr);
        figure(what, format_args!("{:.2?}, {} reloads", start.elapsed(), output.stderr.matches("to reload").count()));
    };
    restart("  a restart that finds them right", "").await;
    restart("  a restart that prunes them all", "filter: absent,").await;
    assert!(!namespace.exists());
}

pub async fn nats(scale: Scale) {
    let (stage, monitor) = (Stage::new(scale, Shape::Custom).await, Port::reserve());
    let server = Nats::start(&["-js", "-m", &monitor.to_string()]).await;
    create_stream(&server).await.expect("create a stream");
    let playing = stage.start(&json!({"type": "nats", "url": server.url(), "subject": "k8s.${object.metadata.name}"}));
    let (client, url) = (http_client(), format!("http://127.0.0.1:{monitor}/jsz"));
    let stored = async || client.get(&url).send().await.ok()?.json::<Value>().await.ok()?["messages"].as_u64();
    while stored().await != Some(stage.scale.size as u64) {
        assert!(playing.started.elapsed() < testkit::DEADLINE, "{}", playing.process.log());
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
    stage.report("events, acknowledged by a stream on disk", &playing);
}

async fn create_stream(server: &Nats) -> anyhow::Result<()> {
    let config = json!({"name": "BENCH", "subjects": ["k8s.>"]}).to_string();
    let request =
        format!("CONNECT {{}}\r\nSUB done 1\r\nPUB $JS.API.STREAM.CREATE.BENCH done {}\r\n{config}\r\n", config.len());
    let mut socket = TcpStream::connect(("127.0.0.1", server.port())).await?;
    socket.write_all(request.as_bytes()).await?;
    let mut lines = BufReader::new(socket).lines();
    while lines.next_line().await?.is_some_and(|line| !line.starts_with("MSG")) {}
    Ok(())
}

/// The CPU is crwatcher's own, without the command's.
pub async fn exec(scale: Scale) {
    let stage = Stage::new(scale, Shape::Custom).await;
    // An event starts with its id.
    let answer = r#"stdbuf -oL cut -b 1-40 | stdbuf -oL sed 's/$/,"result":"ok"}/' | tee -a output"#;
    for (mode, script) in [("perEvent", "echo >>output"), ("longLived", answer)] {
        let mut playing = stage.start(&json!({"type": "exec", "mode": mode, "command": ["sh", "-c", script]}));
        playing.wait_lines(stage.scale.size).await;
        stage.report(&format!("events, {mode}"), &playing);
    }
}

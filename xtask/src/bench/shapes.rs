//! The objects that are measured. Each has seeded content of its own, so that none compresses to nothing.

use fastrand::Rng;
use serde_json::{Value, json};
use testkit::{ControlPlane, Resource};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Shape {
    /// Custom objects of about 2 KB, and 5 KB with their managedFields
    Custom,
    /// Custom objects of the same size with few nested maps, which are the cheapest to hold as trees
    Flat,
    /// Custom objects of a few fields
    Small,
    /// Pods of two containers, with the server's defaults and managedFields
    Pods,
    /// ConfigMaps of 100 KiB
    Configmaps,
    /// Deployments. Nothing is tuned on these
    Deployments,
}

/// One in this many objects is outside the filter of the filtered scenes.
pub const SCRATCH_EVERY: usize = 5;

impl Shape {
    pub fn label(self) -> &'static str {
        ["custom objects", "flat custom objects", "small objects", "Pods", "100 KiB ConfigMaps", "Deployments"]
            [self as usize]
    }

    /// An empty collection for it.
    pub async fn install(self, cluster: &ControlPlane) -> Resource {
        let resource = match self {
            Self::Custom | Self::Flat | Self::Small => cluster.crd().await,
            Self::Pods => cluster.resource("v1", "Pod", "pods"),
            Self::Configmaps => cluster.resource("v1", "ConfigMap", "configmaps"),
            Self::Deployments => cluster.resource("apps/v1", "Deployment", "deployments"),
        };
        resource.within(&cluster.namespace().await)
    }

    /// All but the name.
    pub fn fields(self, index: usize) -> Value {
        let rng = &mut Rng::with_seed(index as u64);
        let tier = if index.is_multiple_of(SCRATCH_EVERY) { "scratch" } else { word(rng) };
        let labels = json!({"app": slug(rng), "tier": tier, "team": word(rng)});
        let mut object = match self {
            Self::Small => json!({"spec": {"size": rng.u32(1..100)}}),
            Self::Custom => json!({"spec": database(rng, nested_parameters)}),
            Self::Flat => json!({"spec": database(rng, flat_parameters)}),
            Self::Pods => json!({"spec": pod(rng)}),
            Self::Configmaps => json!({"data": {"dashboard.json": dashboard(rng), "notes": prose(rng, 3_000)}}),
            Self::Deployments => json!({"spec": {
                "replicas": rng.u32(1..9),
                "selector": {"matchLabels": labels},
                "template": {"metadata": {"labels": labels}, "spec": pod(rng)},
            }}),
        };
        object["metadata"] = json!({"labels": labels});
        if self != Self::Small {
            object["metadata"]["annotations"] =
                json!({"example.com/checksum": hex(rng), "example.com/owner": slug(rng)});
        }
        object
    }

    /// A merge patch that no earlier `serial` has made. Of custom objects, the even ones change the spec.
    pub fn change(self, serial: usize) -> Value {
        match self {
            Self::Custom if serial.is_multiple_of(2) => json!({"spec": {"size": 1000 + serial}}),
            _ => json!({"metadata": {"annotations": {"example.com/revision": serial.to_string()}}}),
        }
    }
}

pub fn name(index: usize) -> String {
    format!("object-{index:07}")
}

pub fn uid(rng: &mut Rng) -> String {
    let digits = hex(rng);
    [0..8, 8..12, 12..16, 16..20, 20..32].map(|part| &digits[part]).join("-")
}

fn flat_parameters(rng: &mut Rng) -> Value {
    (0..28).map(|index| (format!("{}_{}_{index}", WORDS[index], WORDS[index + 7]), setting(rng))).collect()
}

fn nested_parameters(rng: &mut Rng) -> Value {
    (0..18).map(|index| (WORDS[2 * index], json!({"enabled": true, "value": setting(rng)}))).collect()
}

fn database(rng: &mut Rng, parameters: fn(&mut Rng) -> Value) -> Value {
    let user = |rng: &mut Rng| json!({"name": slug(rng), "roles": [word(rng), word(rng)], "secretRef": slug(rng)});
    json!({
        "size": rng.u32(1..100),
        "engine": {"name": "postgres", "version": format!("{}.{}", rng.u8(12..18), rng.u8(..9))},
        "backup": {"enabled": rng.bool(), "schedule": format!("{} {} * * *", rng.u8(..60), rng.u8(..24)), "bucket": slug(rng)},
        "description": prose(rng, 12),
        "parameters": parameters(rng),
        "users": [user(rng), user(rng), user(rng), user(rng)],
    })
}

fn setting(rng: &mut Rng) -> Value {
    match rng.u8(..4) {
        0 => rng.u32(..5000).into(),
        1 => word(rng).into(),
        _ => true.into(),
    }
}

fn pod(rng: &mut Rng) -> Value {
    let container = |name: &str, rng: &mut Rng| {
        let env: Vec<_> =
            (0..5).map(|index| json!({"name": WORDS[index].to_uppercase(), "value": slug(rng)})).collect();
        let port = rng.u16(1024..9999);
        json!({
            "name": name,
            "image": format!("example.com/{}:{}", slug(rng), &hex(rng)[..12]),
            "args": [format!("--{}={}", word(rng), word(rng))],
            "env": env,
            "ports": [{"name": name, "containerPort": port}],
            "resources": {"requests": {"cpu": format!("{}m", rng.u16(10..900)), "memory": "128Mi"}, "limits": {"memory": "1Gi"}},
            "readinessProbe": {"httpGet": {"path": "/ready", "port": port}},
            "volumeMounts": [{"name": "config", "mountPath": format!("/etc/{name}")}],
        })
    };
    json!({
        "containers": [container("app", rng), container("proxy", rng)],
        "volumes": [{"name": "config", "configMap": {"name": slug(rng)}}],
        "nodeSelector": {"pool": word(rng)},
    })
}

fn dashboard(rng: &mut Rng) -> String {
    let panel = |id| {
        let query = format!("sum by ({}) (rate({}_{}_total[{}m]))", word(rng), word(rng), word(rng), rng.u8(1..30));
        json!({"id": id, "uid": &hex(rng)[..10], "title": prose(rng, 4), "expr": query, "x": rng.u8(..24), "y": rng.u16(..)})
    };
    format!("{:#}", json!({"panels": (0..385).map(panel).collect::<Vec<_>>()}))
}

fn prose(rng: &mut Rng, words: usize) -> String {
    (0..words).map(|_| word(rng)).collect::<Vec<_>>().join(" ")
}

fn slug(rng: &mut Rng) -> String {
    format!("{}-{}", word(rng), rng.u16(..1000))
}

fn hex(rng: &mut Rng) -> String {
    format!("{:032x}", rng.u128(..))
}

fn word(rng: &mut Rng) -> &'static str {
    WORDS[rng.usize(..WORDS.len())]
}

const WORDS: [&str; 48] = [
    "access", "archive", "audit", "batch", "billing", "buffer", "cache", "catalog", "checkout", "client", "commit",
    "delay", "edge", "export", "flush", "gateway", "history", "index", "ingest", "ledger", "limit", "lock", "memory",
    "metrics", "orders", "parallel", "payments", "pool", "query", "queue", "reader", "replica", "report", "retry",
    "search", "session", "shard", "shipping", "socket", "storage", "stream", "sync", "temp", "timeout", "vacuum",
    "wal", "worker", "writer",
];

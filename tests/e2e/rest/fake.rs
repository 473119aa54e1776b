//! The API that examples/rest-provider describes, with faults to inject.

use std::{
    collections::{BTreeMap, HashMap},
    sync::{Arc, Mutex, MutexGuard},
};

use serde_json::{Value, json};
use testkit::{Receiver, Reply, Request};

pub const TOKEN: &str = "a-token-for-the-fake";
const PAGE: usize = 2;

pub struct Fake {
    pub server: Receiver,
    state: Arc<Mutex<State>>,
}

#[derive(Default)]
pub struct State {
    pub databases: BTreeMap<u64, Value>,
    /// How many databases were ever made.
    pub made: u64,
    keys: HashMap<String, u64>,
    /// No read shows anything.
    pub hides: bool,
    /// New databases stay in `creating`.
    pub stalls: bool,
    /// Replaces the answer to the next create, which takes effect all the same.
    pub lost_answer: Option<Reply>,
    /// Replaces the next create, which takes no effect.
    pub refusal: Option<Reply>,
}

impl Fake {
    pub async fn start() -> Self {
        let (server, state) = (Receiver::start().await, Arc::<Mutex<State>>::default());
        let shared = state.clone();
        server.respond(move |request| shared.lock().unwrap().answer(request));
        Self { server, state }
    }

    pub fn url(&self) -> String {
        format!("{}/v1", self.server.url())
    }

    pub fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap()
    }

    pub fn count(&self, method: &str) -> usize {
        self.server.requests().iter().filter(|request| request.method == method).count()
    }
}

impl State {
    pub fn add(&mut self, mut database: Value) -> u64 {
        self.made += 1;
        database["id"] = self.made.into();
        database["host"] = format!("db{}.example.com", self.made).into();
        database["status"] = "creating".into();
        self.databases.insert(self.made, database);
        self.made
    }

    fn answer(&mut self, request: &Request) -> Reply {
        if request.header("authorization") != Some(&format!("Bearer {TOKEN}")) {
            return Reply::status(401).body(format!("bad token: {:?}", request.header("authorization")));
        }
        let id = request.path.strip_prefix("/v1/databases/").and_then(|id| id.parse().ok());
        let found = id.filter(|_| !self.hides).and_then(|id| self.databases.get_mut(&id));
        let reply = match (request.method.as_str(), request.path.as_str(), found) {
            ("GET", "/v1/databases", _) => self.list(request),
            ("POST", "/v1/databases", _) => return self.create(request),
            ("GET", _, Some(database)) => Reply::ok().json(database),
            ("PUT", _, Some(database)) => {
                database.as_object_mut().unwrap().append(request.json().as_object_mut().unwrap());
                return Reply::ok().body("updated");
            }
            ("DELETE", _, Some(database)) => {
                database["status"] = "deleting".into();
                return Reply::status(202);
            }
            _ => Reply::status(404),
        };
        // Each state is shown once.
        self.databases.retain(|_, database| database["status"] != "deleting");
        self.databases.values_mut().filter(|_| !self.stalls).for_each(|it| it["status"] = "running".into());
        reply
    }

    fn list(&self, request: &Request) -> Reply {
        let (name, after) = (request.param("name"), request.param("cursor").map_or(0, |it| it.parse().unwrap()));
        // A search is by prefix, so it finds more than was asked for.
        let matches = |it: &&Value| it["name"].as_str().unwrap().starts_with(name.as_deref().unwrap_or(""));
        let rest: Vec<_> =
            self.databases.range(after + 1..).map(|(_, it)| it).filter(matches).filter(|_| !self.hides).collect();
        let next = (rest.len() > PAGE).then(|| rest[PAGE - 1]["id"].to_string());
        Reply::ok().json(&json!({"databases": rest[..rest.len().min(PAGE)], "nextCursor": next}))
    }

    fn create(&mut self, request: &Request) -> Reply {
        if let Some(refusal) = self.refusal.take() {
            return refusal;
        }
        let key = request.header("idempotency-key");
        let id = key.and_then(|key| self.keys.get(key).copied()).unwrap_or_else(|| self.add(request.json()));
        self.keys.extend(key.map(|key| (key.to_owned(), id)));
        self.lost_answer.take().unwrap_or_else(|| Reply::status(201).json(&self.databases[&id]))
    }
}

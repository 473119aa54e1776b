//! Waiting on conditions.

use std::time::{Duration, Instant};

/// How long every wait lasts unless told otherwise. Generous, since tests share a few cores with real servers.
pub const DEADLINE: Duration = Duration::from_secs(90);

/// What a condition may return: a `bool`, an `Option`, or a `Result` whose last error is shown on a timeout.
pub trait Outcome {
    /// What the wait returns.
    type Value;
    /// The value, or why there is none yet.
    fn settle(self) -> Result<Self::Value, String>;
}

impl Outcome for bool {
    type Value = ();
    fn settle(self) -> Result<(), String> {
        self.then_some(()).settle()
    }
}

impl<T> Outcome for Option<T> {
    type Value = T;
    fn settle(self) -> Result<T, String> {
        self.ok_or_else(String::new)
    }
}

impl<T, E: std::fmt::Display> Outcome for Result<T, E> {
    type Value = T;
    fn settle(self) -> Result<T, String> {
        self.map_err(|error| format!("; last: {error:#}"))
    }
}

/// Polls until the condition holds, and panics naming `what` after [`DEADLINE`].
///
/// ```
/// # async fn test(path: &std::path::Path) {
/// let text = testkit::eventually("the file appears", async || std::fs::read_to_string(path)).await;
/// # }
/// ```
pub async fn eventually<O: Outcome>(what: &str, condition: impl AsyncFnMut() -> O) -> O::Value {
    eventually_within(DEADLINE, what, condition).await
}

/// [`eventually`] with a deadline of its own.
pub async fn eventually_within<O: Outcome>(
    deadline: Duration,
    what: &str,
    mut condition: impl AsyncFnMut() -> O,
) -> O::Value {
    let mut patience = Patience::new(deadline);
    loop {
        let Ok(outcome) = tokio::time::timeout(deadline, condition()).await else {
            panic!("timed out after {deadline:?} waiting for: {what}; the check itself hangs");
        };
        match outcome.settle() {
            Ok(value) => return value,
            Err(why) => patience.pause(what, &why).await,
        }
    }
}

/// As [`eventually_within`] for a plain closure. Unlike with an async one, the compiler can tell that this is `Send`.
pub(crate) async fn until<O: Outcome>(deadline: Duration, what: &str, mut condition: impl FnMut() -> O) -> O::Value {
    let mut patience = Patience::new(deadline);
    loop {
        let why = match condition().settle() {
            Ok(value) => return value,
            Err(why) => why,
        };
        patience.pause(what, &why).await;
    }
}

/// The pauses of one polling loop.
pub(crate) struct Patience {
    started: Instant,
    deadline: Duration,
}

impl Patience {
    pub(crate) fn new(deadline: Duration) -> Self {
        Self { started: Instant::now(), deadline }
    }

    pub(crate) async fn pause(&mut self, what: &str, why: &str) {
        let waited = self.started.elapsed();
        assert!(waited < self.deadline, "timed out after {:?} waiting for: {what}{why}", self.deadline);
        tokio::time::sleep((waited / 8).clamp(Duration::from_millis(5), Duration::from_millis(200))).await;
    }
}

//! The runtime that serves and pools connections. A test's own runtime may block, or end before other tests do.

use std::sync::LazyLock;

use tokio::runtime::{Builder, Runtime};
use tokio::task::JoinHandle;

static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| {
    Builder::new_multi_thread().worker_threads(2).thread_name("testkit").enable_all().build().expect("start a runtime")
});

/// A task that ends when this handle is dropped.
pub(crate) struct Task<T>(JoinHandle<T>);

impl<T> Drop for Task<T> {
    fn drop(&mut self) {
        self.0.abort();
    }
}

pub(crate) fn spawn<T: Send + 'static>(future: impl Future<Output = T> + Send + 'static) -> Task<T> {
    Task(RUNTIME.spawn(future))
}

pub(crate) async fn run<T: Send + 'static>(future: impl Future<Output = T> + Send + 'static) -> T {
    let mut task = spawn(future);
    (&mut task.0).await.expect("background task")
}

/// Runs an installer off the caller's thread, and panics with its error.
pub(crate) async fn install<T: Send + 'static>(installer: fn() -> anyhow::Result<T>) -> T {
    RUNTIME.spawn_blocking(installer).await.expect("installer").unwrap_or_else(|error| panic!("{error:#}"))
}

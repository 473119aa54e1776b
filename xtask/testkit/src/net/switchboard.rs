//! Faults of whole connections.

use std::pin::pin;

use tokio::sync::watch;

#[derive(Clone, Copy, Default, PartialEq)]
pub(super) enum Admission {
    #[default]
    Accept,
    Refuse,
    Stall,
}

/// Connections are numbered as they arrive, so "all that are open now" is "all below this number".
#[derive(Clone, Copy, Default)]
struct State {
    admission: Admission,
    next: u64,
    cut_below: u64,
    silent_below: u64,
    healed_below: u64,
    heals: u64,
}

#[derive(Clone, Default)]
pub(super) struct Switchboard(watch::Sender<State>);

impl Switchboard {
    pub(super) fn admit(&self, admission: Admission) {
        self.0.send_modify(|state| state.admission = admission);
    }

    pub(super) fn cut(&self) {
        self.0.send_modify(|state| state.cut_below = state.next);
    }

    pub(super) fn silence(&self) {
        self.0.send_modify(|state| state.silent_below = state.next);
    }

    pub(super) fn heal(&self) {
        self.0.send_modify(|state| {
            state.admission = Admission::Accept;
            state.healed_below = state.silent_below;
            state.heals += 1;
        });
    }

    /// Ends at the next [`heal`](Self::heal) after this call.
    pub(super) fn healed(&self) -> impl Future<Output = ()> + use<> {
        let (board, heals) = (self.clone(), self.0.borrow().heals);
        async move { board.reaches(|state| state.heals > heals).await }
    }

    /// Numbers a connection now, and drives it for as long as the switches allow. `connection` owns the socket: it is
    /// silenced by no longer polling it, and cut by dropping it.
    pub(super) fn connect<F: Future<Output = ()>>(&self, connection: F) -> impl Future<Output = ()> + use<F> {
        let (board, mut arrival) = (self.clone(), State::default());
        self.0.send_if_modified(|state| {
            arrival = *state;
            state.next += 1;
            false
        });
        async move {
            let (id, mut connection) = (arrival.next, pin!(connection));
            match arrival.admission {
                Admission::Refuse => {}
                Admission::Stall => board.reaches(|state| id < state.cut_below || state.heals > arrival.heals).await,
                Admission::Accept => tokio::select! {
                    biased;
                    () = board.reaches(|state| id < state.cut_below.max(state.silent_below)) => {
                        board.reaches(|state| id < state.cut_below.max(state.healed_below)).await;
                    }
                    () = &mut connection => {}
                },
            }
        }
    }

    async fn reaches(&self, condition: impl FnMut(&State) -> bool) {
        let _ = self.0.subscribe().wait_for(condition).await;
    }
}

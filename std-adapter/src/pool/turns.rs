//! Who may be inside the backend, getting or giving back memory.
//!
//! Threads that grow or trim share a turn. One that is about to report a shortage takes a turn
//! alone, so that it is not refused for memory that another has only set aside. Those who
//! must wait are served in order, so none starves.

use crate::sys::{Condvar, Mutex};
use stowmem_core::internal::Turn;

#[derive(Default)]
pub(super) struct BackendTurns {
    /// May be taken under the device's lock. Nobody waits for a turn under that.
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    holders: u32,
    is_alone: bool,
    next_ticket: u64,
    now_serving: u64,
}

impl State {
    fn has_waiters(&self) -> bool {
        self.next_ticket != self.now_serving
    }

    /// `own` is 1 for a caller who is a holder already.
    fn take(&mut self, turn: Turn, own: u32) -> bool {
        let is_free = match turn {
            Turn::Shared => !self.is_alone,
            Turn::Alone => self.holders == own,
        };
        if is_free {
            self.holders += 1 - own;
            self.is_alone = turn == Turn::Alone;
        }
        is_free
    }
}

impl BackendTurns {
    /// Takes `turn` in place of the one `held`, if that needs no wait.
    pub fn try_take(&self, turn: Turn, held: Option<Turn>) -> bool {
        let mut state = self.state.lock();
        (held.is_some() || !state.has_waiters()) && state.take(turn, held.is_some().into())
    }

    pub fn wait_for(&self, turn: Turn) {
        let mut state = self.state.lock();
        let ticket = state.next_ticket;
        state.next_ticket += 1;
        while state.now_serving != ticket || !state.take(turn, 0) {
            state = self.changed.wait(state);
        }
        state.now_serving += 1;
        self.changed.notify_all();
    }

    /// Takes a shared turn whoever has one, only to give memory back: a drop can't wait.
    pub fn join(&self) {
        self.state.lock().holders += 1;
    }

    pub fn leave(&self, turn: Turn) {
        let mut state = self.state.lock();
        state.holders -= 1;
        state.is_alone &= turn != Turn::Alone;
        if state.has_waiters() {
            self.changed.notify_all();
        }
    }
}

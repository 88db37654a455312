//! The waiters of one budget, and how they pass through its ancestors.
//!
//! Q1. A waiter is queued at the lowest level that has not yet let it pass, and has
//!     a claim on its bytes at every level below. So it holds up only those who need
//!     the level that is short: a tenant at its own limit holds up no other.
//! Q2. A level lets waiters pass in the order of their tickets, and takes no other
//!     charge while one is queued there.
//! Q3. The last level, a root or an account, charges the bytes and lists the ticket as
//!     served. The claims become charges when the waiter collects them.
//! Q4. Whoever makes room calls `serve` afterwards. No waker is woken, cloned or
//!     dropped under a budget's lock.

use super::BudgetId;
use super::cell::{BudgetCell, State};
use crate::{Error, Lock};
use alloc::collections::{BTreeMap, BTreeSet};
use alloc::vec::Vec;
use core::task::Waker;

/// A place in line. They are numbered by the root, so that they compare at every level.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Ticket(u64);

struct Waiter {
    bytes: u64,
    waker: Option<Waker>,
    /// The path of the budget that it asked.
    requester: Vec<BudgetId>,
}

pub(super) struct Queue {
    waiting: BTreeMap<Ticket, Waiter>,
    served: BTreeSet<Ticket>,
    claimed: u64,
    tickets: u64,
}

impl Queue {
    pub const EMPTY: Self = Self {
        waiting: BTreeMap::new(),
        served: BTreeSet::new(),
        claimed: 0,
        tickets: 0,
    };

    pub fn len(&self) -> usize {
        self.waiting.len()
    }

    /// The bytes that go to waiters before anyone else can have any.
    pub fn owed(&self) -> u64 {
        let first = self.waiting.first_key_value();
        (self.claimed).saturating_add(first.map_or(0, |(_, waiter)| waiter.bytes))
    }
}

impl State {
    /// What waiters can fill the budget to. They never overdraw an account.
    fn ceiling(&self) -> u64 {
        match self.prepaid {
            0 => self.limit.or_max(),
            prepaid => prepaid.min(self.limit.or_max()),
        }
    }

    pub(super) fn first_waiter(&self) -> Option<(u64, Vec<BudgetId>)> {
        let (_, first) = self.queue.waiting.first_key_value()?;
        let wanted = (self.used).saturating_add(self.queue.owed());
        let lacking = wanted.saturating_sub(self.ceiling());
        (lacking > 0 && first.bytes <= self.ceiling()).then(|| (lacking, first.requester.clone()))
    }

    fn note_queue(&mut self) {
        self.withheld = if self.queue.waiting.is_empty() {
            self.queue.claimed
        } else {
            Self::ALL
        };
    }
}

impl<L: Lock> BudgetCell<'_, L> {
    /// Queues a waiter, which has no waker until it first tries to collect.
    pub(super) fn enqueue(&self, bytes: u64) -> Ticket {
        let root = self.lineage().last().unwrap_or(self);
        let ticket = root.state.with(|state| {
            state.queue.tickets += 1;
            Ticket(state.queue.tickets)
        });
        let waiter = Waiter {
            bytes,
            waker: None,
            requester: self.path(),
        };
        self.serve_with(alloc::vec![(ticket, waiter)]);
        ticket
    }

    /// Lets pass whoever can, here and above.
    #[cold]
    pub(super) fn serve(&self) {
        self.serve_with(Vec::new());
    }

    fn serve_with(&self, arrivals: Vec<(Ticket, Waiter)>) {
        let mut woken = Vec::new();
        self.let_pass(arrivals, &mut woken);
        woken.into_iter().for_each(L::wake);
    }

    fn let_pass(&self, arrivals: Vec<(Ticket, Waiter)>, woken: &mut Vec<Waker>) {
        self.state.with(|state| {
            state.queue.waiting.extend(arrivals);
            let is_last = self.parent.is_none() || state.prepaid > 0;
            let (ceiling, mut passed) = (state.ceiling(), Vec::new());
            while let Some(mut first) = state.queue.waiting.first_entry() {
                let bytes = first.get().bytes;
                if bytes > ceiling.saturating_sub(state.used.saturating_add(state.queue.claimed)) {
                    if bytes > ceiling {
                        // The limit was lowered under it. It fails when it tries to collect.
                        woken.extend(first.get_mut().waker.take());
                    }
                    break;
                }
                let (ticket, waiter) = first.remove_entry();
                if is_last {
                    state.used += bytes;
                    state.note_peak();
                    state.queue.served.insert(ticket);
                    woken.extend(waiter.waker);
                } else {
                    state.queue.claimed += bytes;
                    passed.push((ticket, waiter));
                }
            }
            if state.withheld == State::ALL || state.queue.len() > 0 {
                let holders = state.holders.iter().filter_map(|it| it.upgrade());
                woken.extend(holders.map(|holder| holder.into_waker()));
            }
            state.note_queue();
            if let Some(parent) = &self.parent {
                parent.cell().let_pass(passed, woken);
            }
        });
    }

    /// Whether the waiter's bytes are now charged, and its ticket spent. If not,
    /// its waker is swapped with `waker`.
    pub(super) fn collect(
        &self,
        ticket: Ticket,
        bytes: u64,
        waker: &mut Option<Waker>,
    ) -> Result<bool, Error> {
        self.state.with(|state| {
            let ceiling = state.ceiling();
            if let Some(waiter) = state.queue.waiting.get_mut(&ticket) {
                if bytes > ceiling {
                    return Err(self.refuse(state, bytes, ceiling));
                }
                core::mem::swap(&mut waiter.waker, waker);
                return Ok(false);
            }
            let (false, Some(parent)) = (state.queue.served.remove(&ticket), &self.parent) else {
                return Ok(true);
            };
            let served = parent.cell().collect(ticket, bytes, waker)?;
            if served {
                state.queue.claimed -= bytes;
                state.used += bytes;
                state.note_peak();
                state.note_queue();
            }
            Ok(served)
        })
    }

    /// Gives up a ticket that is not spent, with all that it has claimed.
    pub(super) fn cancel(&self, ticket: Ticket, bytes: u64) {
        drop(self.withdraw(ticket, bytes));
        self.serve();
    }

    fn withdraw(&self, ticket: Ticket, bytes: u64) -> Option<Waiter> {
        self.state.with(|state| {
            if state.queue.served.remove(&ticket) {
                self.lower(state, bytes, 0);
                return None;
            }
            state.queue.waiting.remove(&ticket).or_else(|| {
                state.queue.claimed -= bytes;
                self.parent.as_ref()?.cell().withdraw(ticket, bytes)
            })
        })
    }
}

//! A device's part in one budget, through which the budget reaches the device's memory.
//!
//! B1. Whatever has memory under a budget, and could give it back, keeps that budget's stake alive.
//! B2. While the budget holds up a waiter, one worker evicts for it. Whoever makes memory
//!     evictable calls [`Stream::note_loosened`] afterwards, which has that worker look again.

use super::{Flags, Lack, Need, Step, StreamInner, lineage};
use crate::sys::{AtomicU32, Condvar, Mutex, Ordering, Pacing, Share, WakerDelay};
use crate::{Budget, Request, Stream};
use std::any::Any;
use std::sync::{Arc, Weak};
use std::task::{Wake, Waker};
use std::time::Duration;
use stowmem_core::internal::{Appeal, BudgetInternals, Holder};

/// A free leaves its memory idle and tells no budget, so a waiter for held bytes looks this often.
const IDLE_POLL: Duration = Duration::from_millis(10);
/// Nor is one told when a full tier or disk has room again, so any other waiter looks this often.
const TIER_POLL: Duration = Duration::from_millis(100);

pub(crate) struct Stake {
    budget: Budget,
    /// The default stream.
    device: Weak<StreamInner>,
    /// Whether the budget is on the bytes that the device holds, and not on those handed out.
    bounds_held: bool,
    parent: Option<Arc<Stake>>,
    watch: Mutex<Watch>,
    changed: Condvar,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Watch {
    /// No worker.
    #[default]
    Off,
    Due,
    Looking,
    Resting,
}

impl Stream {
    /// The device's stake in `budget`, which keeps those in its ancestors alive.
    pub(crate) fn stake_in(&self, budget: &Budget) -> Arc<Stake> {
        let parent = budget.parent().map(|parent| self.stake_in(parent));
        let (device, state) = (Arc::downgrade(&self.device().0.0), self.device_state());
        let one_at_a_time = state.held_stake.lock();
        if let Some(known) = Stake::all_in(budget).find(|it| it.device.ptr_eq(&device)) {
            return known;
        }
        let stake = Arc::new(Stake {
            budget: budget.clone(),
            device,
            bounds_held: state.held.is_within(budget),
            parent,
            watch: Mutex::default(),
            changed: Condvar::default(),
        });
        budget.add_holder(Arc::downgrade(&stake) as _);
        drop(one_at_a_time);
        stake.wake_by_ref();
        stake
    }

    /// B2, for memory that is charged under `stake`.
    #[inline]
    pub(crate) fn note_loosened(&self, stake: Option<&Arc<Stake>>) {
        if self.device_state().watchers.load(Ordering::Relaxed) > 0 {
            self.rouse(stake);
        }
    }

    #[cold]
    fn rouse(&self, stake: Option<&Arc<Stake>>) {
        let held = self.device_state().held_stake.lock().clone();
        for innermost in [stake, held.as_ref()] {
            let stakes = std::iter::successors(innermost, |it| it.parent.as_ref());
            stakes.for_each(Wake::wake_by_ref);
        }
    }
}

impl Stake {
    fn all_in(budget: &Budget) -> impl Iterator<Item = Arc<Self>> {
        let stake =
            |holder: Arc<dyn Holder>| (holder as Arc<dyn Any + Send + Sync>).downcast().ok();
        budget.holders().into_iter().filter_map(stake)
    }

    /// The holders of `budget` but for the device of `stream`.
    pub(super) fn others(budget: &Budget, stream: &Stream) -> Vec<Arc<dyn Holder>> {
        let own = Arc::downgrade(&stream.device().0.0);
        let others = Self::all_in(budget).filter(|it| !it.device.ptr_eq(&own));
        others.map(|it| it as _).collect()
    }

    /// Blocks until no worker is evicting for the waiters of `budget`, and none has reason to.
    pub fn settle(budget: &Budget) {
        for stake in Self::all_in(budget) {
            stake.wake_by_ref();
            let mut watch = stake.watch.lock();
            while matches!(*watch, Watch::Due | Watch::Looking) {
                watch = stake.changed.wait(watch);
            }
        }
    }

    /// Puts an appeal to `ask` as a need of the device's, if that is still there.
    fn hear<T: Default>(&self, appeal: &Appeal, ask: impl FnOnce(&mut Need<'_>) -> T) -> T {
        let Some(stream) = self.device.upgrade().map(Stream) else {
            return T::default();
        };
        let lack = match self.bounds_held {
            true => Lack::Held(appeal.bytes),
            false => Lack::Charge(&self.budget, appeal.bytes),
        };
        let mut flags = Flags::empty();
        flags.set(Flags::NEVER_BLOCK, !appeal.may_block);
        flags.set(Flags::MAY_BORROW, appeal.may_borrow);
        let (request, notes) = (Request::new(appeal.bytes).with_flags(flags), &mut None);
        let mut need = Need::of_runtime(&stream, &request, lack, notes);
        let device = stream.device_state();
        let mut runtimes = lineage(Some(&device.held)).chain(&device.budget);
        if (appeal.requester.last()).is_some_and(|&id| runtimes.all(|it| it.id() != id)) {
            (need.requester, need.is_tenant) = (appeal.requester.as_slice().into(), true);
        }
        need.takes_less = appeal.takes_less;
        ask(&mut need)
    }

    /// Evicts for the budget's waiters until there are none.
    fn watch(&self) {
        let mut watch = self.watch.lock();
        loop {
            *watch = Watch::Looking;
            drop(watch);
            // A waiter that goes on may drop the device, and expect its memory back at once.
            let delay = WakerDelay::new();
            while (self.budget.waiters_appeal()).is_some_and(|it| it.put_to(&self.budget.holders()))
            {
            }
            drop(delay);
            let is_needed = self.budget.waiters() > 0 && self.device.strong_count() > 0;
            watch = self.watch.lock();
            if *watch == Watch::Due {
                continue;
            }
            *watch = if is_needed {
                Watch::Resting
            } else {
                Watch::Off
            };
            self.changed.notify_all();
            if !is_needed {
                return;
            }
            let poll = if self.bounds_held {
                IDLE_POLL
            } else {
                TIER_POLL
            };
            watch = self.changed.wait_timeout(watch, poll);
        }
    }
}

impl Wake for Stake {
    fn wake(self: Arc<Self>) {
        self.wake_by_ref();
    }

    fn wake_by_ref(self: &Arc<Self>) {
        let has_waiters = self.budget.waiters() > 0;
        let mut watch = self.watch.lock();
        if *watch != Watch::Off {
            *watch = Watch::Due;
            return self.changed.notify_all();
        }
        let Some(device) = has_waiters.then(|| self.device.upgrade()).flatten() else {
            return;
        };
        *watch = Watch::Due;
        drop(watch);
        let shift = Shift::begin(self.clone(), device.device_state.watchers.clone());
        let share = Share::Evictions(self.budget.clone());
        // With no thread to be had, the waiters still get what is freed.
        let _ = (device.device_state.workers).post(share, Pacing::default(), move || shift.work());
    }
}

/// Counts a worker among the device's watchers. If it never runs, or panics, a later one can.
struct Shift {
    stake: Arc<Stake>,
    watchers: Arc<AtomicU32>,
    has_ended: bool,
}

impl Shift {
    fn begin(stake: Arc<Stake>, watchers: Arc<AtomicU32>) -> Self {
        watchers.fetch_add(1, Ordering::Relaxed);
        Self {
            stake,
            watchers,
            has_ended: false,
        }
    }

    fn work(mut self) {
        self.stake.watch();
        self.has_ended = true;
    }
}

impl Drop for Shift {
    fn drop(&mut self) {
        self.watchers.fetch_sub(1, Ordering::Relaxed);
        if !self.has_ended {
            *self.stake.watch.lock() = Watch::Off;
            self.stake.changed.notify_all();
        }
    }
}

impl Holder for Stake {
    fn give_idle(&self, appeal: &Appeal) -> bool {
        self.hear(appeal, |need| match need.lack {
            Lack::Held(_) => need.shed(None) || need.shed(Some(Step::IdlePools)),
            _ => need.put_to(Step::IdlePools) == Ok(true),
        })
    }

    fn evictable_bytes(&self, appeal: &Appeal) -> u64 {
        self.hear(appeal, |need| {
            let evictable: u64 = need
                .reclaimers
                .iter()
                .map(|it| it.1.evictable_bytes(need))
                .sum();
            // What is still idle has work on it, which a caller who may not block has left.
            let idle = || {
                need.stream
                    .pool()
                    .with_pool(|pool| pool.stats().idle_bytes())
            };
            evictable
                + if self.bounds_held && !appeal.may_block {
                    idle()
                } else {
                    0
                }
        })
    }

    fn evict(&self, appeal: &Appeal) -> bool {
        self.hear(appeal, |need| {
            let has_evicted = need.put_to(Step::Spilling) == Ok(true);
            if has_evicted && matches!(need.lack, Lack::Held(_)) {
                need.shed(None);
            }
            has_evicted
        })
    }

    fn into_waker(self: Arc<Self>) -> Waker {
        self.into()
    }
}

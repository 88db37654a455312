//! What is done when memory has run short. No lock is held for any of it.
//!
//! Each way of giving memory back is a [`Reclaimer`] on the device's list, and [`ORDER`] says
//! when a request asks it. Features add theirs from above, so nothing here knows them. Budgets
//! reach the same list through a `Stake`, and so does a trim.

use super::{DeviceState, Flags, Need};
use crate::pool::{Refusal, Session};
use crate::sys::{Ordering, thread_local};
use crate::{Error, Request, Stream};
use std::any::Any;
use std::cell::Cell;
use std::sync::Arc;
use stowmem_core::Mark;

/// The ways of getting memory back, cheapest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Step {
    /// Wait for the work that is queued on freed memory.
    QueuedWork,
    /// Take back what stacks and class pools hold idle.
    IdlePools,
    /// Take back what other devices hold idle under the budget that refused.
    OthersIdle,
    /// Evict spillable buffers.
    Spilling,
    /// Have those other devices evict theirs.
    OthersSpilling,
    /// Ask the user's handler.
    Handler,
}

/// Each step, with the most times that it may help one request, since other threads may go
/// on taking what it frees. When one helps, the request is tried again and those before it start afresh.
const ORDER: [(Step, u32); 6] = [
    (Step::QueuedWork, 10_000),
    (Step::IdlePools, 1),
    (Step::OthersIdle, 10_000),
    (Step::Spilling, u32::MAX),
    (Step::OthersSpilling, u32::MAX),
    (Step::Handler, Shortage::MAX_ATTEMPTS),
];

pub(crate) trait Reclaimer: Any + Send + Sync {
    /// Makes room, and says whether the request is worth another attempt. An error that
    /// is a shortage becomes the request's, and the later steps are still taken.
    fn reclaim(&self, need: &mut Need<'_>) -> Result<bool, Error>;

    /// What it could evict for `need`. It may stop counting once that is enough.
    fn evictable_bytes(&self, _: &Need<'_>) -> u64 {
        0
    }

    /// Gives back all that is idle.
    fn trim(&self) -> Result<(), Error> {
        Ok(())
    }
}

/// Runs `attempt` on the pool, with every step.
pub(crate) fn serve<T>(
    stream: &Stream,
    request: &Request<'_>,
    mut attempt: impl FnMut(&mut Session<'_>) -> Result<T, Error>,
) -> Result<T, Error> {
    let serve =
        || (stream.pool()).serve(stream.as_caller(), request.waits_for_turn(), &mut attempt);
    reclaiming(Step::QueuedWork, stream, request, serve)
}

/// Runs `attempt`, and again each time that a step from `first` on has made room.
pub(crate) fn reclaiming<T, E: Into<Refusal>>(
    first: Step,
    stream: &Stream,
    request: &Request<'_>,
    mut attempt: impl FnMut() -> Result<T, E>,
) -> Result<T, Error> {
    let device = stream.device_state();
    let mut so_far = ORDER.map(|_| (0, None));
    'attempt: loop {
        let departures = device.departures.load(Ordering::Acquire);
        let refusal = match attempt().map_err(E::into) {
            Err(refusal) if refusal.error.is_shortage() => refusal,
            outcome => return outcome.map_err(|refusal| refusal.error),
        };
        let (mut error, notes) = (refusal.error, &mut None);
        let mut need = Need::of_request(stream, request, refusal, notes);
        need.departures = departures;
        for (index, (step, most)) in ORDER.into_iter().enumerate() {
            let (times, notes) = &mut so_far[index];
            if step < first || *times == most {
                continue;
            }
            (need.times, *need.notes) = (*times, notes.take());
            if let (Step::Handler, Some(refusal)) = (step, &mut need.refusal) {
                refusal.error = error;
            }
            let outcome = need.put_to(step);
            *notes = need.notes.take();
            match outcome {
                Ok(false) => {}
                Ok(true) => {
                    *times += 1;
                    so_far[..index].fill_with(|| (0, None));
                    continue 'attempt;
                }
                Err(cause) if cause.is_shortage() => error = cause,
                Err(cause) => return Err(cause),
            }
        }
        return Err(error);
    }
}

pub(super) type Reclaimers = Arc<[(Step, Arc<dyn Reclaimer>)]>;

pub(super) fn built_in_reclaimers() -> Reclaimers {
    Arc::new([
        (Step::QueuedWork, Arc::new(QueuedWork) as _),
        (Step::OthersIdle, Arc::new(OthersIdle) as _),
        (Step::OthersSpilling, Arc::new(OthersSpilling) as _),
    ])
}

impl DeviceState {
    /// The device's one reclaimer of this type, which `make` makes if there is none yet.
    pub fn reclaimer<R: Reclaimer>(
        &self,
        step: Step,
        make: impl FnOnce() -> Result<Arc<R>, Error>,
    ) -> Result<Arc<R>, Error> {
        let mut reclaimers = self.reclaimers.lock();
        let of_step = reclaimers.iter().filter(|it| it.0 == step);
        let mut known = of_step.map(|it| it.1.clone() as Arc<dyn Any + Send + Sync>);
        if let Some(known) = known.find_map(|it| it.downcast().ok()) {
            return Ok(known);
        }
        let made = make()?;
        let added = (step, made.clone() as _);
        *reclaimers = reclaimers.iter().cloned().chain([added]).collect();
        Ok(made)
    }

    pub(super) fn reclaimers(&self) -> Reclaimers {
        self.reclaimers.lock().clone()
    }
}

struct QueuedWork;

impl Reclaimer for QueuedWork {
    fn reclaim(&self, need: &mut Need<'_>) -> Result<bool, Error> {
        let Some(mut fence) = need.refusal.as_mut().and_then(|it| it.work.take()) else {
            return Ok(false);
        };
        if !need.may_block() {
            return Err(Error::WouldBlock { mark: fence.mark() });
        }
        // The first wait is as short as can be. If it wasn't enough, wait for the whole stream.
        if need.times > 0 {
            fence.epoch = fence.timeline.open_epoch();
        }
        (need.stream.pool()).wait(&fence, Some(need.stream.as_caller()))?;
        Ok(true)
    }
}

struct OthersIdle;

impl Reclaimer for OthersIdle {
    fn reclaim(&self, need: &mut Need<'_>) -> Result<bool, Error> {
        Ok((need.appeal())
            .is_some_and(|(appeal, others)| others.iter().any(|it| it.give_idle(&appeal))))
    }
}

struct OthersSpilling;

impl Reclaimer for OthersSpilling {
    fn reclaim(&self, need: &mut Need<'_>) -> Result<bool, Error> {
        match need.appeal() {
            None => Ok(false),
            Some((appeal, others)) if appeal.may_block => Ok(appeal.evict_from(&others)),
            Some((appeal, others)) if appeal.evictable_from(&others) < appeal.bytes => Ok(false),
            Some(_) => Err(Error::WouldBlock { mark: Mark::IDLE }),
        }
    }
}

/// What the handler is told: see [`DeviceBuilder::on_shortage`](crate::DeviceBuilder::on_shortage).
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct Shortage {
    /// The length that was asked for.
    pub requested_bytes: u64,
    /// What the request will fail with if the handler gives up.
    pub error: Error,
    /// How many times the handler has been called for this request before.
    pub attempt: u32,
}

impl Shortage {
    /// The most times that the handler is called for one request.
    pub const MAX_ATTEMPTS: u32 = 16;
}

pub(crate) struct Handler(pub Box<dyn Fn(&Shortage) -> bool + Send + Sync>);

thread_local! {
    static IN_HANDLER: Cell<bool> = Cell::new(false);
}

impl Reclaimer for Handler {
    /// Calls the handler, unless this thread is inside one already.
    fn reclaim(&self, need: &mut Need<'_>) -> Result<bool, Error> {
        struct Leave;
        impl Drop for Leave {
            fn drop(&mut self) {
                IN_HANDLER.with(|inside| inside.set(false));
            }
        }
        let Some(Refusal { error, .. }) = need.refusal else {
            return Ok(false);
        };
        if (need.request.flags).intersects(Flags::NEVER_BLOCK | Flags::NO_HANDLER)
            || IN_HANDLER.with(|inside| inside.replace(true))
        {
            return Ok(false);
        }
        let _leave = Leave;
        Ok(self.0(&Shortage {
            requested_bytes: need.request.len(),
            error,
            attempt: need.times,
        }))
    }
}

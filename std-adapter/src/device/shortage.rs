//! What a request does when memory has run short. No lock is held for any of it.
//!
//! Each way of giving memory back is a [`Reclaimer`] on the device's list, and [`ORDER`] says
//! when it is asked. Features add theirs from above, so nothing here knows them.

use super::Flags;
use crate::pool::{Refusal, Session};
use crate::sys::{Ordering, thread_local};
use crate::timeline::Fence;
use crate::{Budget, Device, Error, Request, Stream};
use std::any::Any;
use std::cell::Cell;
use std::sync::Arc;

/// The ways of getting memory back, cheapest first.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Step {
    /// Wait for the work that is queued on freed memory.
    QueuedWork,
    /// Take back what stacks and class pools hold idle.
    IdlePools,
    /// Evict spillable buffers.
    Spilling,
    /// Ask the user's handler.
    Handler,
}

/// Each step, with the most times that it may help one request, since other threads may go
/// on taking what it frees. When one helps, the request is tried again and those before it start afresh.
const ORDER: [(Step, u32); 4] = [
    (Step::QueuedWork, 10_000),
    (Step::IdlePools, 1),
    (Step::Spilling, u32::MAX),
    (Step::Handler, Shortage::MAX_ATTEMPTS),
];

pub(crate) trait Reclaimer: Send + Sync {
    /// Makes room, and says whether the request is worth another attempt. An error that
    /// is a shortage becomes the request's, and the later steps are still taken.
    fn reclaim(&self, need: &mut Need<'_>) -> Result<bool, Error>;

    /// Gives back all that is idle, for [`Device::trim`].
    fn trim(&self) -> Result<(), Error> {
        Ok(())
    }
}

/// A request that has run short.
pub(crate) struct Need<'a> {
    pub stream: &'a Stream,
    pub request: &'a Request<'a>,
    pub error: Error,
    /// Queued work whose end could cure it.
    work: Option<Fence>,
    /// The device's count of departures before the attempt that failed.
    pub departures: u64,
    /// How often this step has helped it.
    times: u32,
    /// What this step wants to remember of it.
    pub notes: &'a mut Option<Box<dyn Any>>,
}

impl<'a> Need<'a> {
    pub fn may_block(&self) -> bool {
        !self.request.flags.contains(Flags::NEVER_BLOCK)
    }

    /// The budget that the request is charged to.
    pub fn charged(&self) -> Option<&'a Budget> {
        (self.request.budget).or(self.stream.device_state().budget.as_ref())
    }
}

/// `budget`, and then those that it is nested in.
pub(crate) fn lineage(budget: Option<&Budget>) -> impl Iterator<Item = &Budget> {
    std::iter::successors(budget, |budget| budget.parent())
}

/// The budget, among `budget` and its ancestors, that `error` is the refusal of.
pub(crate) fn refuser<'a>(budget: Option<&'a Budget>, error: &Error) -> Option<&'a Budget> {
    lineage(budget).find(|it| {
        matches!(*error, Error::OverLimit { budget, limit_bytes, .. }
            if it.name() == budget && it.limit() == limit_bytes.into())
    })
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
        let mut refusal = match attempt().map_err(E::into) {
            Err(refusal) if refusal.error.is_shortage() => refusal,
            outcome => return outcome.map_err(|refusal| refusal.error),
        };
        let reclaimers = device.reclaimers.lock().clone();
        for (index, (step, most)) in ORDER.into_iter().enumerate() {
            let (times, notes) = &mut so_far[index];
            if step < first || *times == most {
                continue;
            }
            let mut need = Need {
                stream,
                request,
                error: refusal.error,
                work: refusal.work.take(),
                departures,
                times: *times,
                notes,
            };
            let of_step = reclaimers.iter().filter(|it| it.0 == step);
            let mut alive = of_step.filter_map(|it| it.1.upgrade());
            match alive.try_fold(false, |any, it| {
                Ok::<_, Error>(any | it.reclaim(&mut need)?)
            }) {
                Ok(false) => {}
                Ok(true) => {
                    *times += 1;
                    so_far[..index].fill_with(|| (0, None));
                    continue 'attempt;
                }
                Err(cause) if cause.is_shortage() => refusal.error = cause,
                Err(cause) => return Err(cause),
            }
        }
        return Err(refusal.error);
    }
}

impl super::DeviceState {
    /// Lists a reclaimer for as long as it lives.
    pub fn add_reclaimer<R: Reclaimer + 'static>(&self, step: Step, reclaimer: &Arc<R>) {
        let mut reclaimers = self.reclaimers.lock();
        reclaimers.retain(|it| it.1.strong_count() > 0);
        reclaimers.push((step, Arc::downgrade(reclaimer) as _));
    }
}

impl Device {
    /// Gives idle memory back to the backend until at most `target_bytes` are
    /// held, or none is idle. If it must, it waits for work on freed buffers.
    /// Live buffers keep their addresses. Returns the bytes given back.
    ///
    /// It also waits until the space of freed copies in the scratch file is back with the disk.
    ///
    /// # Errors
    /// The backend's. What it refused is still held, and usable.
    pub fn trim(&self, target_bytes: u64) -> Result<u64, Error> {
        let reclaimers = self.device_state().reclaimers.lock().clone();
        let mut alive = reclaimers.iter().filter_map(|it| it.1.upgrade());
        alive.try_for_each(|reclaimer| reclaimer.trim())?;
        self.pool().trim(target_bytes)
    }
}

pub(super) struct QueuedWork;

impl Reclaimer for QueuedWork {
    fn reclaim(&self, need: &mut Need<'_>) -> Result<bool, Error> {
        let Some(mut fence) = need.work.take() else {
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
        if (need.request.flags).intersects(Flags::NEVER_BLOCK | Flags::NO_HANDLER)
            || IN_HANDLER.with(|inside| inside.replace(true))
        {
            return Ok(false);
        }
        let _leave = Leave;
        Ok(self.0(&Shortage {
            requested_bytes: need.request.len(),
            error: need.error,
            attempt: need.times,
        }))
    }
}

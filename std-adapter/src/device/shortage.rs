//! What is done when memory has run short. No lock is held for any of it.
//!
//! Each way of giving memory back is a [`Reclaimer`] on the device's list, and [`ORDER`] says
//! when a request asks it. Features add theirs from above, so nothing here knows them. Budgets
//! reach the same list through a `Stake`, and so does a trim.

use super::{DeviceState, Flags, Stake};
use crate::pool::{Refusal, Session};
use crate::sys::{Ordering, thread_local};
use crate::{Budget, Error, Request, Stream};
use std::any::Any;
use std::cell::Cell;
use std::ops::RangeBounds;
use std::sync::Arc;
use stowmem_core::internal::{Appeal, BudgetId, BudgetInternals, Holder, excess_bytes};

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

/// A budget's ancestors from the root down, and then itself; empty for no budget. In
/// order, the paths under a budget come directly after its own.
pub(crate) type BudgetPath = Arc<[BudgetId]>;

pub(crate) fn path_of(budget: Option<&Budget>) -> BudgetPath {
    budget.map(Budget::path).unwrap_or_default().into()
}

/// What there is too little of.
#[derive(Clone, Copy)]
pub(crate) enum Lack<'a> {
    /// Room on the device for the request.
    Room,
    /// So many more bytes are to go back to the backend. None is idle.
    Held(u64),
    /// So many more bytes are to be refunded to a budget.
    Charge(&'a Budget, u64),
}

/// A request, a budget or a trim that is short of memory.
pub(crate) struct Need<'a> {
    pub stream: &'a Stream,
    pub request: &'a Request<'a>,
    pub lack: Lack<'a>,
    /// Of the budget that wants the memory.
    pub requester: BudgetPath,
    /// Whether that is a tenant's, so that other tenants are safe from it.
    pub is_tenant: bool,
    /// Whether a part of what it lacks is worth evicting for.
    pub takes_less: bool,
    /// Of the attempt that failed, if it is a request.
    pub refusal: Option<Refusal>,
    /// The device's count of departures before that attempt.
    pub departures: u64,
    /// How often this step has helped it.
    times: u32,
    /// What this step wants to remember of it.
    pub notes: &'a mut Option<Box<dyn Any>>,
}

impl<'a> Need<'a> {
    /// One that is no tenant's, and follows no attempt.
    pub fn of_runtime(
        stream: &'a Stream,
        request: &'a Request<'a>,
        lack: Lack<'a>,
        notes: &'a mut Option<Box<dyn Any>>,
    ) -> Self {
        let device = stream.device_state();
        Self {
            stream,
            request,
            lack,
            requester: path_of(device.budget.as_ref()),
            is_tenant: false,
            takes_less: false,
            refusal: None,
            departures: device.departures.load(Ordering::Acquire),
            times: 0,
            notes,
        }
    }

    fn of_request(
        stream: &'a Stream,
        request: &'a Request<'a>,
        refusal: Refusal,
        notes: &'a mut Option<Box<dyn Any>>,
    ) -> Self {
        let runtimes = stream.device_state().budget.as_ref();
        let charged = request.budget.or(runtimes);
        let lack = refuser(charged, &refusal.error).map_or(Lack::Room, |budget| {
            Lack::Charge(budget, excess_bytes(&refusal.error))
        });
        Self {
            requester: path_of(charged),
            is_tenant: charged != runtimes,
            refusal: Some(refusal),
            ..Self::of_runtime(stream, request, lack, notes)
        }
    }

    pub fn may_block(&self) -> bool {
        !self.request.flags.contains(Flags::NEVER_BLOCK)
    }

    /// Asks the reclaimers of one step.
    pub(super) fn put_to(&mut self, step: Step) -> Result<bool, Error> {
        let reclaimers = self.stream.device_state().reclaimers(step..=step);
        (reclaimers.iter()).try_fold(false, |any, it| Ok(any | it.reclaim(self)?))
    }

    /// What other devices could evict for a request.
    pub fn evictable_elsewhere(&self) -> u64 {
        (self.appeal()).map_or(0, |(appeal, others)| appeal.evictable_from(&others))
    }

    /// What to ask of the other devices that share what a request is short of, if there are any.
    fn appeal(&self) -> Option<(Appeal, Vec<Arc<dyn Holder>>)> {
        let (device, error) = (self.stream.device_state(), &self.refusal.as_ref()?.error);
        let (budget, bytes) = match (self.lack, *error) {
            (Lack::Charge(budget, bytes), _) => (budget, bytes),
            (_, Error::OverLimit { .. }) => {
                (refuser(Some(&device.held), error)?, excess_bytes(error))
            }
            _ if error.is_out_of_memory() => {
                (device.shares_backend_under.as_ref()?, self.request.len())
            }
            _ => return None,
        };
        let others = Some(Stake::others(budget, self.stream)).filter(|it| !it.is_empty())?;
        let appeal = Appeal {
            bytes,
            requester: if self.is_tenant {
                self.requester.to_vec()
            } else {
                Vec::new()
            },
            // A backend that refuses doesn't say by how much.
            takes_less: !matches!(error, Error::OverLimit { .. }),
            may_block: self.may_block(),
        };
        Some((appeal, others))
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

pub(super) type Reclaimers = Vec<(Step, Arc<dyn Reclaimer>)>;

pub(super) fn built_in_reclaimers() -> Reclaimers {
    vec![
        (Step::QueuedWork, Arc::new(QueuedWork)),
        (Step::OthersIdle, Arc::new(OthersIdle)),
        (Step::OthersSpilling, Arc::new(OthersSpilling)),
    ]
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
        make().inspect(|made| reclaimers.push((step, made.clone())))
    }

    pub(super) fn reclaimers(&self, steps: impl RangeBounds<Step>) -> Vec<Arc<dyn Reclaimer>> {
        let reclaimers = self.reclaimers.lock();
        (reclaimers
            .iter()
            .filter(|it| steps.contains(&it.0))
            .map(|it| it.1.clone()))
        .collect()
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
            Some(_) => Err(Error::WouldBlock {
                mark: stowmem_core::Mark::IDLE,
            }),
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

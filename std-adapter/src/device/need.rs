//! What is short, for whom, and under which budget.

use super::{Flags, Reclaimers, Stake, Step};
use crate::pool::Refusal;
use crate::sys::Ordering;
use crate::{Budget, Error, Request, Stream};
use std::any::Any;
use std::sync::Arc;
use stowmem_core::internal::{Appeal, BudgetId, BudgetInternals, Holder, excess_bytes};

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
    pub(super) reclaimers: Reclaimers,
    /// How often this step has helped it.
    pub(super) times: u32,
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
            reclaimers: device.reclaimers(),
            times: 0,
            notes,
        }
    }

    pub(super) fn of_request(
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
        let reclaimers = self.reclaimers.clone();
        let mut of_step = reclaimers.iter().filter(|it| it.0 == step);
        of_step.try_fold(false, |any, it| Ok(any | it.1.reclaim(self)?))
    }

    /// What other devices could evict for a request.
    pub fn evictable_elsewhere(&self) -> u64 {
        (self.appeal()).map_or(0, |(appeal, others)| appeal.evictable_from(&others))
    }

    /// What to ask of the other devices that share what a request is short of, if there are any.
    pub(super) fn appeal(&self) -> Option<(Appeal, Vec<Arc<dyn Holder>>)> {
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
            may_borrow: self.request.flags.contains(Flags::MAY_BORROW),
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

//! A locked pool as the backend of another.

use super::LockedPool;
use crate::backend::{Backend, Capabilities, Copies, Graphs, HostAccess, Region, Streams};
use crate::block::Ticket;
use crate::owner::Owner;
use crate::{Block, Budgeting, Error, Lock, Mark, Placement, Progress, Request};

/// A wait that this pool ordered would not be covered by any mark that it could pass on.
struct NoOrdering<'p>(&'p mut dyn Progress);

impl Progress for NoOrdering<'_> {
    fn is_finished(&mut self, mark: Mark) -> bool {
        self.0.is_finished(mark)
    }
}

// SAFETY: a region is a live block of the backend's memory, whose handle nobody
// else ever sees. By K2 its mark covers the work that may still use it.
unsafe impl<P: Placement, B: Backend, C: Budgeting, L: Lock> Backend for LockedPool<P, B, C, L> {
    fn acquire(&self, request: Request<'_>) -> Result<Region, Error> {
        self.acquire_with(request, &mut ())
    }

    fn acquire_with(
        &self,
        request: Request<'_>,
        progress: &mut dyn Progress,
    ) -> Result<Region, Error> {
        let timeline = request.timeline();
        self.with(Mark::IDLE, |inner| {
            inner.follow(timeline)?;
            let Block {
                address,
                size,
                ticket,
            } = inner.pool.alloc_with(request, &mut NoOrdering(progress))?;
            let latest = inner
                .latest
                .get(timeline.index())
                .copied()
                .unwrap_or_default();
            let mark = latest
                .join(inner.pool.source.accounts.inherited)
                .unwrap_or(latest)
                .settled(progress);
            let token = [
                u64::from(ticket.owner.0) << 32 | u64::from(ticket.slot),
                ticket.serial,
            ];
            Ok(Region {
                address,
                size,
                token,
                mark,
            })
        })
    }

    unsafe fn release(&self, region: Region) -> Result<(), Error> {
        let Region {
            address,
            size,
            token,
            mark,
        } = region;
        let ticket = Ticket {
            owner: Owner((token[0] >> 32) as u32),
            slot: token[0] as u32,
            serial: token[1],
        };
        Ok(self.free_after(
            Block {
                address,
                size,
                ticket,
            },
            mark,
        )?)
    }

    fn capacity(&self) -> Option<u64> {
        self.pool(|pool| pool.capacity())
    }

    fn granule(&self) -> u64 {
        self.pool(|pool| pool.placement.least_size())
    }

    fn capabilities(&self) -> Capabilities {
        Capabilities::MARKS
    }

    fn streams(&self) -> Option<&dyn Streams> {
        self.backend.streams()
    }

    fn copies(&self) -> Option<&dyn Copies> {
        self.backend.copies()
    }

    fn graphs(&self) -> Option<&dyn Graphs> {
        self.backend.graphs()
    }

    fn host_access(&self) -> Option<&dyn HostAccess> {
        self.backend.host_access()
    }

    fn host_memory(&self) -> Option<&dyn Backend> {
        self.backend.host_memory()
    }
}

//! What a request does when the pool has run short: wait for queued work, spill,
//! then ask the user's handler. No lock is held for any of them.

use crate::central::DevicePool;
use crate::request::Flags;
use crate::spill::refuser;
use crate::sync::thread_local;
use crate::{Error, Request, Stream};
use std::cell::Cell;
use stowmem_core::Progress;

/// Each wait ends some work, but other threads may go on queueing more for ever.
const MAX_WAITS: usize = 10_000;

pub(crate) type Handler = Box<dyn Fn(&Shortage) -> bool + Send + Sync>;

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

thread_local! {
    #[allow(clippy::missing_const_for_thread_local, reason = "loom's macro takes no const block")]
    static IN_HANDLER: Cell<bool> = Cell::new(false);
}

/// Calls `handler`, unless this thread is inside one already.
fn ask(handler: &Handler, shortage: &Shortage) -> bool {
    struct Leave;
    impl Drop for Leave {
        fn drop(&mut self) {
            IN_HANDLER.with(|inside| inside.set(false));
        }
    }
    if IN_HANDLER.with(|inside| inside.replace(true)) {
        return false;
    }
    let _leave = Leave;
    handler(shortage)
}

impl Stream {
    /// Runs `attempt` on the pool, up the whole ladder.
    pub(crate) fn serve<T>(
        &self,
        request: &Request<'_>,
        mut attempt: impl FnMut(&mut DevicePool, &mut dyn Progress) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.with_relief(request, || self.with_waits(request, &mut attempt))
    }

    fn with_waits<T>(
        &self,
        request: &Request<'_>,
        attempt: &mut impl FnMut(&mut DevicePool, &mut dyn Progress) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let mut waits = 0;
        loop {
            let mut central = self.shared().central.lock();
            let error = match central.serve(self, &mut *attempt) {
                Err(error) => error,
                served => return served,
            };
            let Some(mut fence) = central.worth_waiting_for(&error) else {
                return Err(error);
            };
            drop(central);
            if request.flags.contains(Flags::NEVER_BLOCK) || waits == MAX_WAITS {
                return Err(Error::WouldBlock { mark: fence.mark() });
            }
            // The first wait is as short as can be. If it wasn't enough, wait for the whole stream.
            if waits > 0 {
                fence.epoch = fence.line.open_epoch();
            }
            self.shared().wait(&fence, Some(self))?;
            waits += 1;
        }
    }

    /// Runs `attempt` again each time that the device's pools, spilling, or else the
    /// handler, have made room.
    pub(crate) fn with_relief<T>(
        &self,
        request: &Request<'_>,
        mut attempt: impl FnMut() -> Result<T, Error>,
    ) -> Result<T, Error> {
        let may_block = !request.flags.contains(Flags::NEVER_BLOCK);
        let charged = request.budget.or(self.shared().budget.as_ref());
        let reclaim = |error: &Error| self.device().reclaim(may_block, refuser(charged, error));
        let mut attempt = || match attempt() {
            Err(error) if error.is_shortage() && reclaim(&error)? => attempt(),
            outcome => outcome,
        };
        self.with_handler(request, || self.with_eviction(request, &mut attempt))
    }

    /// Runs `attempt` again each time that the handler says it has made room.
    pub(crate) fn with_handler<T>(
        &self,
        request: &Request<'_>,
        mut attempt: impl FnMut() -> Result<T, Error>,
    ) -> Result<T, Error> {
        let handler = self.shared().handler.as_ref().filter(|_| {
            !request
                .flags
                .intersects(Flags::NEVER_BLOCK | Flags::NO_HANDLER)
        });
        let mut asked = 0;
        loop {
            let error = match attempt() {
                Err(error) if error.is_shortage() && asked < Shortage::MAX_ATTEMPTS => error,
                outcome => return outcome,
            };
            let shortage = Shortage {
                requested_bytes: request.len(),
                error,
                attempt: asked,
            };
            if !handler.is_some_and(|handler| ask(handler, &shortage)) {
                return Err(error);
            }
            asked += 1;
        }
    }
}

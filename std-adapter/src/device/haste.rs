//! A device that spills is always full, so there an eviction need not wait for a search of every hole.

use super::{DeviceState, Flags};
use crate::pool::Session;
use crate::{Error, Request, Stream};
use std::sync::atomic::Ordering::Relaxed;

/// Whether one request's attempts may hurry.
#[derive(Clone, Copy)]
pub(crate) struct Haste<'a> {
    device: &'a DeviceState,
    /// The device's count when the request began, if they may.
    evictions: Option<u64>,
}

/// Has `serve` serve a request in haste if the device has evicted before, and
/// in full if only a search of every hole, or the handler, could still help.
pub(crate) fn hurrying<T>(
    stream: &Stream,
    request: &Request<'_>,
    mut serve: impl FnMut(&Request<'_>, Haste<'_>) -> Result<T, Error>,
) -> Result<T, Error> {
    let device = stream.device_state();
    let evictions = Some(device.evictions())
        .filter(|&it| it > 0 && !request.flags.contains(Flags::NEVER_BLOCK));
    if evictions.is_some() {
        let request = request.with_flags(request.flags | Flags::NO_HANDLER);
        match serve(&request, Haste { device, evictions }) {
            Err(error) if error.is_out_of_memory() => {}
            outcome => return outcome,
        }
    }
    serve(
        request,
        Haste {
            device,
            evictions: None,
        },
    )
}

impl Haste<'_> {
    /// Makes one attempt. After an eviction that seems not to have been enough, it looks everywhere before there is another.
    pub fn attempt<T>(
        self,
        pool: &mut Session<'_>,
        mut attempt: impl FnMut(&mut Session<'_>) -> Result<T, Error>,
    ) -> Result<T, Error> {
        pool.may_hurry = self.evictions.is_some();
        if self
            .evictions
            .is_none_or(|it| it == self.device.evictions())
        {
            return attempt(pool);
        }
        // Small victims have gone to a cache.
        pool.drain_caches();
        match attempt(pool) {
            Err(error) if error.is_out_of_memory() => {
                pool.may_hurry = false;
                attempt(pool)
            }
            outcome => outcome,
        }
    }
}

impl DeviceState {
    pub(super) fn evictions(&self) -> u64 {
        self.evictions.load(Relaxed)
    }
}

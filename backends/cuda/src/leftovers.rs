//! What a call took from the driver, and must give back though no caller knows of it.
//!
//! L1. What the driver refuses to take back is listed. It is offered again at the next
//!     undo, before memory is taken, and when the device is dropped.
//! L2. While a mapping is listed, nothing is mapped, and no chunk or range is given back:
//!     the caller thinks that its addresses are vacant, and that its chunk is unmapped.

use crate::context::Context;
use crate::driver::Failure;
use std::sync::PoisonError;

/// Something of the driver's that can be given back.
#[derive(Clone, Copy)]
pub(crate) enum Resource {
    Mapping { address: u64, size: u64 },
    Plain { base: u64 },
    Pooled { base: u64, stream: u64 },
    Pinned { base: u64 },
    Template { graph: u64 },
}

impl Context {
    /// # Safety
    /// The resource is live and idle, and after success is not used again.
    pub(crate) unsafe fn give_back(&self, resource: Resource) -> Result<(), Failure> {
        // SAFETY: the caller's promise.
        self.relaxed(|cu| unsafe {
            match resource {
                Resource::Mapping { address, size } => cu.cuMemUnmap(address, size),
                Resource::Plain { base } => cu.cuMemFree(base),
                Resource::Pooled { base, stream } => {
                    cu.cuMemFreeAsync(base, stream)?;
                    // The pool gives memory back at a wait. The free stands even if this fails.
                    let _ = cu.cuStreamSynchronize(stream);
                    Ok(())
                }
                Resource::Pinned { base } => cu.cuMemFreeHost(base),
                Resource::Template { graph } => cu.cuGraphDestroy(graph),
            }
        })
    }

    /// Gives a resource back, now or later (L1).
    ///
    /// # Safety
    /// It is live and idle, and is not used again. A stream that it names is the device's own.
    pub(crate) unsafe fn undo(&self, resource: Resource) {
        (self.leftovers.lock())
            .unwrap_or_else(PoisonError::into_inner)
            .push(resource);
        self.offer_leftovers();
    }

    /// Tries again to give back what is listed, and says why a mapping remains, if one does.
    pub(crate) fn offer_leftovers(&self) -> Option<Failure> {
        let mut listed = (self.leftovers.lock()).unwrap_or_else(PoisonError::into_inner);
        let mut still_mapped = None;
        listed.retain(|&resource| {
            // SAFETY: the promise made to `undo`. It leaves the list when it is taken.
            let refusal = unsafe { self.give_back(resource) }.err();
            if let Resource::Mapping { .. } = resource {
                still_mapped = still_mapped.or(refusal);
            }
            refusal.is_some()
        });
        still_mapped
    }

    /// Fails while L2 bars a call on pages.
    pub(crate) fn check_no_stray_mapping(&self) -> Result<(), Failure> {
        self.offer_leftovers().map_or(Ok(()), Err)
    }
}

//! Opening a device's memory to other devices' kernels.
//!
//! E1. Every mapping is listed, and is open to all in `access`. Both change under one
//!     lock, so a peer that is added misses none.

use crate::Cuda;
use crate::context::Context;
use crate::device::{Supply, retain};
use crate::driver::{Access, PEER_ACCESS_ALREADY_ENABLED, output};
use std::collections::BTreeMap;
use std::sync::{MutexGuard, PoisonError};
use stowmem_core::Error;

pub(crate) struct Sharing {
    /// This device, then each peer.
    pub(crate) access: Vec<Access>,
    /// The size of each mapping, by its address.
    pub(crate) mappings: BTreeMap<u64, u64>,
    /// Peer access lasts only as long as the peer's context.
    peers: Vec<Context>,
}

impl Sharing {
    pub(crate) fn alone(context: &Context) -> Self {
        Self {
            access: vec![Access::for_device(context.ordinal)],
            mappings: BTreeMap::new(),
            peers: Vec::new(),
        }
    }
}

impl Cuda {
    pub(crate) fn sharing(&self) -> MutexGuard<'_, Sharing> {
        (self.0.sharing.lock()).unwrap_or_else(PoisonError::into_inner)
    }

    /// Lets kernels on another device use this one's memory, that which is in use already too.
    ///
    /// # Errors
    /// As [`Cuda::open`] for that device, or [`Error::Unsupported`] if it can't reach this
    /// one. After a failure, some of the memory may be open to it.
    pub fn add_peer(&self, ordinal: usize) -> Result<(), Error> {
        let (ours, mut sharing) = (&*self.0.context, self.sharing());
        let is_known = |user: &Context| user.ordinal as usize == ordinal;
        if is_known(ours) || sharing.peers.iter().any(is_known) {
            return Ok(());
        }
        let (driver, peer) = (ours.driver, retain(ours.driver, ordinal)?);
        // SAFETY: it only writes its output.
        if output(|can| unsafe { driver.cuDeviceCanAccessPeer(can, peer.device, ours.device) })?
            == 0
        {
            return Err(Error::Unsupported("peer access between these devices"));
        }
        // This opens what comes from `cuMemAlloc`.
        // SAFETY: both contexts are held.
        match peer.relaxed(|cu| unsafe { cu.cuCtxEnablePeerAccess(ours.handle, 0) }) {
            Err(failure) if failure.is(PEER_ACCESS_ALREADY_ENABLED) => {}
            result => result?,
        }
        let access = Access::for_device(peer.ordinal);
        // SAFETY: the pool is the driver's own, and by E1 the ranges are mapped.
        ours.relaxed(|cu| unsafe {
            if let Supply::Async { .. } = self.0.supply {
                let pool = output(|pool| cu.cuDeviceGetMemPool(pool, ours.device))?;
                cu.cuMemPoolSetAccess(pool, &access, 1)?;
            }
            (sharing.mappings.iter())
                .try_for_each(|(&address, &size)| cu.cuMemSetAccess(address, size, &access, 1))
        })?;
        sharing.access.push(access);
        sharing.peers.push(peer);
        Ok(())
    }
}

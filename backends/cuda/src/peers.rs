//! Opening a device's memory to other devices' kernels.
//!
//! E1. Every mapping is listed, and is open to all in `access`. Mapping and unmapping share
//!     a lock that adding a peer takes alone, so the peer misses none.

use crate::Cuda;
use crate::context::Context;
use crate::device::{Supply, context_of};
use crate::driver::{Access, PEER_ACCESS_ALREADY_ENABLED, output};
use std::collections::BTreeMap;
use std::sync::{MutexGuard, PoisonError, RwLockReadGuard};
use stowmem_core::Error;

pub(crate) struct Sharing {
    /// This device, then each peer.
    pub(crate) access: Vec<Access>,

    /// Peer access lasts only as long as the peer's context.
    peers: Vec<Context>,
}

impl Sharing {
    pub(crate) fn alone(context: &Context) -> Self {
        Self {
            access: vec![Access::for_device(context.ordinal)],

            peers: Vec::new(),
        }
    }
}

impl Cuda {
    pub(crate) fn sharing(&self) -> RwLockReadGuard<'_, Sharing> {
        (self.0.sharing.read()).unwrap_or_else(PoisonError::into_inner)
    }

    pub(crate) fn mappings(&self) -> MutexGuard<'_, BTreeMap<u64, u64>> {
        (self.0.mappings.lock()).unwrap_or_else(PoisonError::into_inner)
    }

    /// Lets kernels on another device use this one's memory, that which is in use already too.
    ///
    /// # Errors
    /// As [`Cuda::open`] for that device, or [`Error::Unsupported`] if it can't reach this
    /// one. After a failure, some of the memory may be open to it.
    pub fn add_peer(&self, ordinal: usize) -> Result<(), Error> {
        let ours = &*self.0.context;
        let mut sharing = (self.0.sharing.write()).unwrap_or_else(PoisonError::into_inner);
        let is_known = |user: &Context| user.ordinal as usize == ordinal;
        if is_known(ours) || sharing.peers.iter().any(is_known) {
            return Ok(());
        }
        let (driver, peer) = (ours.driver, context_of(ours.driver, ordinal)?);
        // SAFETY: it only writes its output.
        if output(|can| unsafe { driver.cuDeviceCanAccessPeer(can, peer.device, ours.device) })?
            == 0
        {
            return Err(Error::Unsupported("peer access between these devices"));
        }
        // This opens what comes from `cuMemAlloc`.
        // SAFETY: both contexts are held.
        match peer.relaxed(|cu| unsafe { cu.cuCtxEnablePeerAccess(ours.handle()?, 0) }) {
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
            (self.mappings().iter())
                .try_for_each(|(&address, &size)| cu.cuMemSetAccess(address, size, &access, 1))
        })?;
        sharing.access.push(access);
        sharing.peers.push(peer);
        Ok(())
    }
}

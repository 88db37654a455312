//! Virtual memory. A chunk is one physical handle.
//!
//! P1. A mapping that can't be opened to the device and its peers is undone.

use crate::Cuda;
use crate::device::Supply;
use crate::driver::{Properties, output};
use crate::leftovers::Resource;
use stowmem_core::Error;
use stowmem_core::backend::{Chunk, Pages};

impl Cuda {
    fn check_whole_pages(&self, size: u64) -> Result<(), Error> {
        match self.0.supply {
            Supply::Virtual { .. } if size == 0 => Err(Error::ZeroSize),
            Supply::Virtual { page_bytes } if size.is_multiple_of(page_bytes) => Ok(()),
            Supply::Virtual { .. } => Err(Error::InvalidArgument(
                "the size is not a multiple of the page size",
            )),
            _ => Err(Error::Unsupported("pages with this source of memory")),
        }
    }
}

// SAFETY: the driver keeps reservations apart, and mapped pages are accessible (P1).
unsafe impl Pages for Cuda {
    fn page_size(&self) -> u64 {
        match self.0.supply {
            Supply::Virtual { page_bytes } => page_bytes,
            _ => 1,
        }
    }

    fn reserve(&self, size: u64) -> Result<u64, Error> {
        self.check_whole_pages(size)?;
        let align = self.page_size();
        let address = self.0.context.relaxed(|cu| {
            // SAFETY: it only writes its output.
            output(|address| unsafe { cu.cuMemAddressReserve(address, size, align, 0, 0) })
        });
        address.map_err(|failure| self.explain(failure, size))
    }

    unsafe fn unreserve(&self, address: u64, size: u64) -> Result<(), Error> {
        self.0.context.check_no_stray_mapping()?;
        // SAFETY: the caller's promise.
        Ok((self.0.context).relaxed(|cu| unsafe { cu.cuMemAddressFree(address, size) })?)
    }

    fn create(&self, size: u64) -> Result<Chunk, Error> {
        self.check_whole_pages(size)?;
        let properties = Properties::on(self.0.context.ordinal);
        let handle = self.taking(size, |cu| {
            // SAFETY: it only writes its output.
            output(|handle| unsafe { cu.cuMemCreate(handle, size, &properties, 0) })
        })?;
        Ok(Chunk::new(handle, size))
    }

    unsafe fn destroy(&self, chunk: Chunk) -> Result<(), Error> {
        self.0.context.check_no_stray_mapping()?;
        // SAFETY: the caller's promise.
        Ok((self.0.context).relaxed(|cu| unsafe { cu.cuMemRelease(chunk.handle) })?)
    }

    unsafe fn map(&self, address: u64, chunk: Chunk) -> Result<(), Error> {
        let mut sharing = self.sharing();
        let (context, access, size) = (&self.0.context, &sharing.access, chunk.size);
        context.check_no_stray_mapping()?;
        // Page tables take device memory too, so this can run short.
        // SAFETY: the caller's promise. Nobody has used a mapping that is undone.
        self.taking(size, |cu| unsafe {
            cu.cuMemMap(address, size, 0, chunk.handle, 0)?;
            cu.cuMemSetAccess(address, size, access.as_ptr(), access.len())
                .inspect_err(|_| context.undo(Resource::Mapping { address, size }))
        })?;
        sharing.mappings.insert(address, size);
        Ok(())
    }

    unsafe fn unmap(&self, address: u64, chunk: Chunk) -> Result<(), Error> {
        let (mut sharing, size) = (self.sharing(), chunk.size);
        // SAFETY: the caller's promise.
        unsafe { (self.0.context).give_back(Resource::Mapping { address, size }) }?;
        sharing.mappings.remove(&address);
        Ok(())
    }
}

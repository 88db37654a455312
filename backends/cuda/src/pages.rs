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

    fn create_with(&self, size: u64, properties: &Properties) -> Result<Chunk, Error> {
        let handle = self.taking(size, |cu| {
            // SAFETY: it only writes its output.
            output(|handle| unsafe { cu.cuMemCreate(handle, size, properties, 0) })
        })?;
        Ok(Chunk::new(handle, size))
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
        let (plain, grants_rdma) = (Properties::on(self.0.context.ordinal), &self.0.grants_rdma);
        if grants_rdma.get() == Some(&false) {
            return self.create_with(size, &plain);
        }
        let (chunk, is_rdma) = match self.create_with(size, &plain.with_rdma()) {
            Err(full @ Error::DeviceFull { free_bytes, .. }) if free_bytes < size => {
                return Err(full);
            }
            Err(_) => (self.create_with(size, &plain)?, false),
            Ok(chunk) => (chunk, true),
        };
        grants_rdma.get_or_init(|| is_rdma);
        Ok(chunk)
    }

    unsafe fn destroy(&self, chunk: Chunk) -> Result<(), Error> {
        self.0.context.check_no_stray_mapping()?;
        // SAFETY: the caller's promise.
        Ok((self.0.context).relaxed(|cu| unsafe { cu.cuMemRelease(chunk.handle) })?)
    }

    unsafe fn map(&self, address: u64, chunk: Chunk) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe { self.map_row(address, &[chunk]) }.map(drop)
    }

    unsafe fn map_row(&self, start: u64, chunks: &[Chunk]) -> Result<usize, Error> {
        let (context, sharing) = (&self.0.context, self.sharing());
        let (access, size) = (&sharing.access, chunks.iter().map(|chunk| chunk.size).sum());
        let places = chunks.iter().scan(start, |next, chunk| {
            Some((std::mem::replace(next, *next + chunk.size), chunk.size))
        });
        context.check_no_stray_mapping()?;
        let mut mapped = 0;
        // SAFETY: the caller's promise.
        let outcome = context.relaxed(|cu| unsafe {
            for ((address, size), chunk) in places.clone().zip(chunks) {
                cu.cuMemMap(address, size, 0, chunk.handle, 0)?;
                mapped += 1;
            }
            cu.cuMemSetAccess(start, size, access.as_ptr(), access.len())
        });
        if let Err(failure) = outcome {
            for (address, size) in places.take(mapped) {
                // SAFETY: it was just mapped, and nobody has used it.
                unsafe { context.undo(Resource::Mapping { address, size }) };
            }
            // Page tables take device memory too, so this can run short.
            return Err(self.explain(failure, size));
        }
        self.mappings().extend(places);
        Ok(mapped)
    }

    unsafe fn unmap(&self, address: u64, chunk: Chunk) -> Result<(), Error> {
        let (_no_new_peers, size) = (self.sharing(), chunk.size);
        // SAFETY: the caller's promise.
        unsafe { (self.0.context).give_back(Resource::Mapping { address, size }) }?;
        self.mappings().remove(&address);
        Ok(())
    }
}

//! The host backend's files, as the file tier and as the origin of buffers.

use super::file_io::{Slot, Source, Space};
use crate::Error;
use std::collections::BTreeMap;
use stowmem_core::internal::spill_full;
use stowmem_host::{Checksum, Extent, SwapError, SwapErrorKind, SwapSpace, WeightFile};

impl Source for WeightFile {
    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), Error> {
        Ok(self.read_at(offset, out)?)
    }
}

impl Space for SwapSpace {
    fn allocate(&self, len: u64) -> Result<Box<dyn Slot>, Error> {
        let explain = |error: SwapError| match error.kind() {
            SwapErrorKind::DiskFull | SwapErrorKind::Refused(_) => spill_full("disk space", len),
            _ => error.into(),
        };
        Ok(Box::new(Checked {
            extent: SwapSpace::alloc(self, len).map_err(explain)?,
            checksums: BTreeMap::new(),
        }))
    }
}

/// An extent, with the checksum of each piece by its offset.
struct Checked {
    extent: Extent,
    checksums: BTreeMap<u64, Checksum>,
}

impl Slot for Checked {
    fn write(&mut self, offset: u64, bytes: &[u8]) -> Result<(), Error> {
        let checksum = self.extent.write_checked(offset, bytes)?;
        self.checksums.insert(offset, checksum);
        Ok(())
    }
}

impl Source for Checked {
    fn read(&self, offset: u64, out: &mut [u8]) -> Result<(), Error> {
        Ok(self
            .extent
            .read_checked(offset, out, self.checksums[&offset])?)
    }
}

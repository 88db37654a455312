//! The host backend's files, as the file tier and as the origin of buffers.

use super::Spillable;
use super::carry::{Slot, Source, Space};
use super::entry::Entry;
use crate::host::{Checksum, Extent, SwapError, SwapErrorKind, SwapSpace, WeightFile};
use crate::{DeviceBuilder, Error, Limit, Request, Stream};
use std::collections::BTreeMap;
use std::path::PathBuf;
use stowmem_core::internal::spill_full;

impl DeviceBuilder {
    /// Lets spillable buffers move to a private scratch file in `dir`, when there is
    /// no room for them in host memory. It is made by [`DeviceBuilder::build`].
    pub fn spill_to_dir(mut self, dir: impl Into<PathBuf>) -> Self {
        let dir = dir.into();
        self.spill.file = Some(Box::new(|| Ok(Box::new(SwapSpace::create(dir)?))));
        self
    }

    /// As [`DeviceBuilder::spill_to_dir`], with a space that you made, and may share between devices.
    pub fn spill_to_space(mut self, space: SwapSpace) -> Self {
        self.spill.file = Some(Box::new(|| Ok(Box::new(space))));
        self
    }

    /// Bounds the bytes in the scratch file, under a budget named `file tier`. Each
    /// buffer's length is rounded up to 4 KiB.
    pub fn spill_file_limit(mut self, limit: impl Into<Limit>) -> Self {
        self.spill.file_limit = Some(limit.into());
        self
    }
}

impl Stream {
    /// A buffer whose contents are `weights`, a file or a slice of one. It takes no
    /// memory until it is pinned, and is evicted with no write unless it was pinned
    /// for writing. The file is never changed.
    ///
    /// It has the alignment, tag and budget of `like`, whose own length is ignored.
    ///
    /// # Errors
    /// As [`Stream::spillable_zeros`].
    pub fn spillable_from(
        &self,
        weights: WeightFile,
        like: Request<'_>,
    ) -> Result<Spillable, Error> {
        let request = Request {
            block: like.block.with_size(weights.len()),
            ..like
        };
        Entry::new(self, &request, Some(Box::new(weights))).map(Spillable::new)
    }
}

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

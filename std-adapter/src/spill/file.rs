//! The host backend's files, as the file tier and as the origin of buffers.

use super::Spillable;
use super::carry::{Slot, Source, Space};
use super::entry::Entry;
use crate::host::{Checksum, Extent, SwapError, SwapErrorKind, SwapSpace, WeightFile};
use crate::transfer::same_length;
use crate::{DeviceBuilder, Error, Limit, Request, Stream};
use std::collections::BTreeMap;
use std::path::PathBuf;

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
    /// # Errors
    /// [`Error::LengthMismatch`] unless the request is for the length of `weights`,
    /// or as [`Stream::reserve_spillable`].
    pub fn spillable_from<'r>(
        &self,
        weights: WeightFile,
        request: impl Into<Request<'r>>,
    ) -> Result<Spillable, Error> {
        let request = request.into();
        same_length(request.len(), weights.len())?;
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
            SwapErrorKind::DiskFull | SwapErrorKind::Refused(_) => Error::SpillFull {
                what: "disk space",
                requested_bytes: len,
            },
            _ => error.into(),
        };
        Ok(Box::new(Checked {
            extent: SwapSpace::allocate(self, len).map_err(explain)?,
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

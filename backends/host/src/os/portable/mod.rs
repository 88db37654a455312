//! Windows, macOS and other systems, through what they all have. Part of a mapping can't be
//! given back, so there are no pages, and each region is a mapping of its own.

pub(crate) mod file;

use memmap2::{MmapMut, MmapOptions};
use std::fs::File;
use std::io::{self, ErrorKind};
use stowmem_core::Error;

pub(crate) const CAN_DECOMMIT: bool = false;

/// The least that any of them has. Nothing here relies on the real size.
pub(crate) fn page_size() -> u64 {
    4096
}

pub(crate) fn modest_reservation() -> Option<u64> {
    None
}

/// Readable and writable addresses, which are unmapped on drop.
#[derive(Debug)]
pub(crate) struct Mapping {
    address: u64,
    bytes: MmapMut,
}

impl Mapping {
    fn new(
        len: u64,
        map: impl FnOnce(&mut MmapOptions) -> io::Result<MmapMut>,
    ) -> io::Result<Self> {
        let len = isize::try_from(len).map_err(|_| ErrorKind::OutOfMemory)?;
        let mut bytes = map(MmapOptions::new().len(len as usize))?;
        let address = bytes.as_mut_ptr().expose_provenance() as u64;
        Ok(Self { address, bytes })
    }

    /// Zeros. Windows counts them against its commit limit at once, and has several codes for refusing.
    pub(crate) fn lazy(len: u64, _huge_pages: bool) -> io::Result<Self> {
        Self::new(len, |options| {
            options
                .map_anon()
                .map_err(|error| io::Error::new(ErrorKind::OutOfMemory, error))
        })
    }

    /// Shows a file from `offset`. Stores don't reach the file.
    pub(crate) fn of_file(file: &File, offset: u64, len: u64) -> io::Result<Self> {
        // SAFETY: this gives only addresses. Whoever makes a slice of them answers for the file.
        Self::new(len, |options| unsafe {
            options.offset(offset).map_copy(file)
        })
    }

    pub(crate) fn address(&self) -> u64 {
        self.address
    }

    pub(crate) fn len(&self) -> u64 {
        self.bytes.len() as u64
    }
}

/// Addresses for a file's offsets, which are only numbers: Windows can't map past a file's end.
pub(crate) struct Window(u64);

impl Window {
    pub(crate) fn new(_file: &File, least: u64, most: u64) -> io::Result<Self> {
        Ok(Self(most.max(least).next_multiple_of(page_size())))
    }

    pub(crate) fn detach_pages(&self) {}

    pub(crate) fn address(&self) -> u64 {
        1 << 48
    }

    pub(crate) fn len(&self) -> u64 {
        self.0
    }
}

/// The memory goes back with its mapping.
///
/// # Safety
/// As on Linux.
pub(crate) unsafe fn decommit(_address: u64, _len: u64) -> Result<(), Error> {
    Ok(())
}

pub(crate) fn populate(_bytes: &mut [u8]) {}

//! Sparse buffers side by side in one reservation, so that small ones share pages.
//!
//! No address is given out twice, so a newcomer need not wait for the work of one that has gone.

use super::backing::Backing;
use super::{Place, SparseBuffer};
use crate::pool::{GRANULE, pages_of};
use crate::sys::Mutex;
use crate::{Error, Request, Stream};
use std::sync::Weak;

/// A buffer of this many pages wastes too little of its last one to share it.
const FEWEST_PAGES_ALONE: u64 = 8;
/// Reservations double up to this many pages, so that a few buffers take few addresses.
const MOST_PAGES: u64 = 64;

/// The reservation in which the next buffer of some group goes.
#[derive(Default)]
pub(crate) struct SharedPages {
    backing: Weak<Mutex<Backing>>,
    address: u64,
    size: u64,
    used: u64,
}

impl SharedPages {
    pub fn is_in_use(&self) -> bool {
        self.backing.strong_count() > 0
    }

    /// As [`Stream::reserve_sparse`], for a buffer that is backed whole or not at all.
    pub fn alloc(&mut self, stream: &Stream, request: Request<'_>) -> Result<SparseBuffer, Error> {
        let page_size = pages_of(stream.backend())?.page_size();
        let (size, align) = (
            request.block.rounded_size(GRANULE)?,
            request.block.alignment(),
        );
        if size.is_multiple_of(page_size)
            || size / page_size >= FEWEST_PAGES_ALONE
            || align >= page_size
        {
            return stream.reserve_sparse(request, 0);
        }
        let start = self.used.next_multiple_of(align);
        let place = match self.backing.upgrade().filter(|_| start + size <= self.size) {
            Some(backing) => Place {
                backing,
                address: self.address + start,
                start,
                chunk_bytes: page_size,
            },
            None => {
                let earlier = if self.is_in_use() { self.size } else { 0 };
                let size = (2 * earlier.max(size))
                    .min(MOST_PAGES * page_size)
                    .next_multiple_of(page_size);
                let place = Place::reserve(stream, size, page_size)?;
                (self.backing, self.address, self.size) = (
                    std::sync::Arc::downgrade(&place.backing),
                    place.address,
                    size,
                );
                place
            }
        };
        self.used = place.start + size;
        let mut buffer = SparseBuffer::new(stream, &request, place)?;
        buffer.shares_pages = true;
        Ok(buffer)
    }
}

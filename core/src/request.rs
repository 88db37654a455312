//! What a caller asks for.

use crate::{Error, Timeline};

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    struct Flags: u8 {
        const LONG_LIVED = 1;
        const OWN_REGION = 2;
    }
}

/// A request for memory. A bare `u64` converts to a request for that many bytes.
///
/// ```
/// use stowmem_core::Request;
/// let request = Request::new(4096).align(1024).tag("weights").long_lived();
/// assert_eq!(request.size(), 4096);
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub struct Request<'a> {
    size: u64,
    align: u64,
    tag: Option<&'a str>,
    timeline: Timeline,
    flags: Flags,
    note: u32,
}

impl<'a> Request<'a> {
    /// Asks for `size` bytes, at the allocator's own alignment.
    #[inline]
    pub const fn new(size: u64) -> Self {
        Self {
            size,
            align: 1,
            tag: None,
            timeline: Timeline::DEFAULT,
            flags: Flags::empty(),
            note: 0,
        }
    }

    /// Asks for at least this alignment, which must be a power of two.
    #[inline]
    pub const fn align(mut self, align: u64) -> Self {
        self.align = align;
        self
    }

    /// Counts the block under `tag` in statistics, walks and leak lists.
    #[inline]
    pub const fn tag(mut self, tag: &'a str) -> Self {
        self.tag = Some(tag);
        self
    }

    /// Says where the block is first used. It may be one that earlier work on
    /// that timeline is still using.
    #[inline]
    pub const fn on(mut self, timeline: Timeline) -> Self {
        self.timeline = timeline;
        self
    }

    /// Keeps the block apart from short-lived ones.
    #[inline]
    pub const fn long_lived(mut self) -> Self {
        self.flags = self.flags.union(Flags::LONG_LIVED);
        self
    }

    /// Gives the block a region to itself, from its start. Once it is freed, the region is reused
    /// only whole. A [`Heap`](crate::Heap) honours this, and other placements ignore it.
    #[inline]
    pub const fn own_region(self) -> Self {
        self.note(self.note)
    }

    /// As [`Request::own_region`], and passes `note` to the backend's `acquire`. What it
    /// means is the backend's affair. The region is reused only for the same note.
    #[inline]
    pub const fn note(mut self, note: u32) -> Self {
        self.flags = self.flags.union(Flags::OWN_REGION);
        self.note = note;
        self
    }

    /// The same request for another number of bytes.
    #[inline]
    pub const fn with_size(mut self, size: u64) -> Self {
        self.size = size;
        self
    }

    /// A copy made field by field, so that only a slow path pays to put it in memory.
    #[inline(always)]
    pub(crate) const fn rebuilt(&self) -> Self {
        Self {
            size: self.size,
            align: self.align,
            tag: self.tag,
            timeline: self.timeline,
            flags: self.flags,
            note: self.note,
        }
    }

    /// The bytes asked for.
    #[inline]
    pub const fn size(&self) -> u64 {
        self.size
    }

    /// The alignment asked for; 1 if none was.
    #[inline]
    pub const fn alignment(&self) -> u64 {
        self.align
    }

    /// The tag, if there is one.
    #[inline]
    pub const fn tag_name(&self) -> Option<&'a str> {
        self.tag
    }

    /// The timeline of first use.
    #[inline]
    pub const fn timeline(&self) -> Timeline {
        self.timeline
    }

    /// Whether the block is to be kept apart from short-lived ones.
    #[inline]
    pub const fn is_long_lived(&self) -> bool {
        self.flags.contains(Flags::LONG_LIVED)
    }

    /// Whether the block is to have a region to itself.
    #[inline]
    pub const fn has_own_region(&self) -> bool {
        self.flags.contains(Flags::OWN_REGION)
    }

    /// The note, if the block is to have a region to itself; 0 if none was given.
    #[inline]
    pub const fn noted(&self) -> Option<u32> {
        if self.has_own_region() {
            Some(self.note)
        } else {
            None
        }
    }

    /// Checks the request, and gives its size rounded up to `granule`, a power of two.
    ///
    /// # Errors
    /// [`Error::ZeroSize`], [`Error::BadAlignment`] or [`Error::SizeOverflow`].
    #[inline]
    pub const fn rounded_size(&self, granule: u64) -> Result<u64, Error> {
        if self.size == 0 {
            return Err(Error::ZeroSize);
        }
        if !self.align.is_power_of_two() {
            return Err(Error::BadAlignment { align: self.align });
        }
        let mask = granule.saturating_sub(1);
        match self.size.checked_add(mask) {
            Some(padded) => Ok(padded & !mask),
            None => Err(Error::SizeOverflow {
                requested_bytes: self.size,
            }),
        }
    }
}

impl From<u64> for Request<'_> {
    #[inline]
    fn from(size: u64) -> Self {
        Self::new(size)
    }
}

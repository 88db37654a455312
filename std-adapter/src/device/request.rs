//! What a caller asks a stream for.

use crate::{Budget, Error, Name};
use stowmem_core::plan::Slot;

bitflags::bitflags! {
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct Flags: u16 {
        const ZEROED = 1;
        const NEVER_BLOCK = 2;
        /// Though it may never block, it waits for other threads' calls to the backend.
        const WAITS_FOR_TURN = 1 << 2;
        /// It is for pages to map, so no hole in the heap will do.
        const WHOLE_PAGES = 1 << 3;
        /// The caller has charged its budget already.
        const PREPAID = 1 << 4;
        /// It never draws on the stream's attached reservation.
        const UNATTACHED = 1 << 5;
        const KEEP_ADDRESS = 1 << 6;
        /// The handler is left to a caller further out.
        const NO_HANDLER = 1 << 7;
        /// It brings back contents that were accepted, so full tiers may not stop it.
        const MAY_BORROW = 1 << 8;
    }
}

/// A request for a buffer. A bare `u64` converts to a request for that many bytes.
///
/// ```
/// use stowmem::{Budget, MIB, Request};
/// let tenant = Budget::new("tenant", 64 * MIB)?;
/// let request = Request::new(MIB).tag("kv-cache").budget(&tenant).zeroed();
/// # Ok::<(), stowmem::Error>(())
/// ```
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Request<'a> {
    pub(crate) block: stowmem_core::Request<'a>,
    pub(crate) budget: Option<&'a Budget>,
    pub(crate) flags: Flags,
}

impl<'a> Request<'a> {
    /// Asks for `len` bytes, aligned to 256. Zero bytes give an empty buffer at address 0.
    #[inline]
    pub const fn new(len: u64) -> Self {
        Self {
            block: stowmem_core::Request::new(len),
            budget: None,
            flags: Flags::empty(),
        }
    }

    /// Asks for the block that a [plan](crate::core::plan) needs in `bank`.
    pub fn for_plan(slots: &[Slot], bank: u8) -> Self {
        let needed = stowmem_core::plan::request(slots, bank);
        Self::new(needed.size()).align(needed.alignment())
    }

    /// Asks for at least this alignment, which must be a power of two.
    #[inline]
    pub const fn align(mut self, align: u64) -> Self {
        self.block = self.block.align(align);
        self
    }

    /// Counts the buffer under `tag`, of up to 47 bytes, in statistics and recordings.
    #[inline]
    pub const fn tag(mut self, tag: &'a str) -> Self {
        self.block = self.block.tag(tag);
        self
    }

    /// Charges the length, rounded up to 256, to `budget` until the buffer is dropped.
    #[inline]
    pub const fn budget(mut self, budget: &'a Budget) -> Self {
        self.budget = Some(budget);
        self
    }

    /// Keeps the buffer apart from short-lived ones.
    #[inline]
    pub const fn long_lived(mut self) -> Self {
        self.block = self.block.long_lived();
        self
    }

    /// Gives the buffer a region of the backend's to itself, from its start. Once it is freed, the
    /// region is reused only whole. A stack, a class pool or a graph's capture ignores this.
    #[inline]
    pub const fn own_region(mut self) -> Self {
        self.block = self.block.own_region();
        self
    }

    /// As [`Request::own_region`], and passes `note` to the backend's `acquire`. What it
    /// means is the backend's affair. The region is reused only for the same note.
    #[inline]
    pub const fn note(mut self, note: u32) -> Self {
        self.block = self.block.note(note);
        self
    }

    /// Fills the buffer with zeros, in stream order. Otherwise it may hold old data.
    #[inline]
    pub const fn zeroed(mut self) -> Self {
        self.flags = self.flags.union(Flags::ZEROED);
        self
    }

    /// Fails with [`Error::WouldBlock`](crate::Error::WouldBlock) in place of
    /// waiting for a stream or spilling. The handler is not called.
    #[inline]
    pub const fn never_block(mut self) -> Self {
        self.flags = self.flags.union(Flags::NEVER_BLOCK);
        self
    }

    /// Charges it to `budget`, unless it names its own.
    pub(crate) fn or_budget(mut self, budget: Option<&'a Budget>) -> Self {
        self.budget = self.budget.or(budget);
        self
    }

    pub(crate) fn with_flags(mut self, flags: Flags) -> Self {
        self.flags = flags;
        self
    }

    pub(crate) fn with_len(mut self, len: u64) -> Self {
        self.block = self.block.with_size(len);
        self
    }

    pub(crate) fn waits_for_turn(&self) -> bool {
        !self.flags.contains(Flags::NEVER_BLOCK) || self.flags.contains(Flags::WAITS_FOR_TURN)
    }

    #[inline]
    pub(crate) const fn len(&self) -> u64 {
        self.block.size()
    }

    /// Whether any block of the right size will do, so that a cached one can serve.
    #[inline]
    pub(crate) const fn takes_any_block(&self) -> bool {
        let align = self.block.alignment();
        align.is_power_of_two()
            && align <= crate::pool::GRANULE
            && self.block.tag_name().is_none()
            && !self.block.is_long_lived()
            && !self.block.has_own_region()
    }

    /// Whether it needs a block and nothing else.
    #[inline]
    pub(crate) const fn is_bare(&self) -> bool {
        self.len() > 0 && self.budget.is_none() && !self.flags.contains(Flags::ZEROED)
    }
}

/// A request that owns its tag and its budget, to be made later or again.
#[derive(Clone)]
pub(crate) struct OwnedRequest {
    plain: Request<'static>,
    pub tag: Option<Name>,
    pub budget: Option<Budget>,
}

impl OwnedRequest {
    pub fn new(request: &Request<'_>) -> Result<Self, Error> {
        let plain = Request::new(request.len()).align(request.block.alignment());
        let plain = request.block.noted().map_or(plain, |note| plain.note(note));
        let plain = plain.with_flags(request.flags);
        Ok(Self {
            plain: if request.block.is_long_lived() {
                plain.long_lived()
            } else {
                plain
            },
            tag: request.block.tag_name().map(Name::new).transpose()?,
            budget: request.budget.cloned(),
        })
    }

    pub fn get(&self) -> Request<'_> {
        let request = self.plain.or_budget(self.budget.as_ref());
        (self.tag.as_ref()).map_or(request, |tag| request.tag(tag.as_str()))
    }
}

/// No bytes, for the calls that take all but the length from a request.
impl Default for Request<'_> {
    fn default() -> Self {
        Self::new(0)
    }
}

impl From<u64> for Request<'_> {
    #[inline]
    fn from(len: u64) -> Self {
        Self::new(len)
    }
}

/// For a request that a backend made, such as for a Vulkan image. Its timeline is ignored.
impl<'a> From<stowmem_core::Request<'a>> for Request<'a> {
    fn from(block: stowmem_core::Request<'a>) -> Self {
        Self {
            block,
            ..Self::new(0)
        }
    }
}

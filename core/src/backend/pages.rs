//! Virtual memory: addresses and their backing, apart.

use crate::Error;

/// A piece of physical memory that can stand behind reserved addresses.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Chunk {
    /// The backend's own name for it.
    pub handle: u64,
    /// Its length: a multiple of the page size.
    pub size: u64,
}

impl Chunk {
    /// Describes a chunk.
    pub const fn new(handle: u64, size: u64) -> Self {
        Self { handle, size }
    }
}

/// Reserves addresses, backs them, and takes the backing away.
///
/// Every address and size is a multiple of the page size. A chunk is mapped and
/// unmapped whole. Its contents may be lost when it is unmapped.
///
/// # Safety
/// Reserved ranges overlap nothing else. Once mapped, addresses are usable like
/// an acquired region's until they are unmapped.
pub unsafe trait Pages {
    /// The smallest chunk: a power of two.
    fn page_size(&self) -> u64;

    /// Reserves page-aligned addresses, which cost no memory.
    fn reserve(&self, size: u64) -> Result<u64, Error>;

    /// The most addresses that a heap should reserve at a time, if they are scarce.
    /// It reserves more only for a block that is larger.
    fn reservation_hint(&self) -> Option<u64> {
        None
    }

    /// Gives reserved addresses back.
    ///
    /// # Safety
    /// The range is one whole reservation, with nothing mapped in it.
    unsafe fn unreserve(&self, address: u64, size: u64) -> Result<(), Error>;

    /// Takes memory from the device. This is the call that a full device refuses.
    fn create(&self, size: u64) -> Result<Chunk, Error>;

    /// Gives memory back to the device.
    ///
    /// # Safety
    /// The chunk came from `create`, is mapped nowhere and is not used again.
    unsafe fn destroy(&self, chunk: Chunk) -> Result<(), Error>;

    /// Puts a chunk behind `address`, readable and writable.
    ///
    /// # Safety
    /// The caller holds the chunk and has reserved the addresses, where nothing
    /// is mapped. The chunk is mapped nowhere else.
    unsafe fn map(&self, address: u64, chunk: Chunk) -> Result<(), Error>;

    /// Maps the first of `chunks` at `address`, and as many more after it, each where the last ends,
    /// as it likes. Says how many it mapped. This is for a driver that can open a whole range in one call.
    ///
    /// # Safety
    /// As [`Pages::map`], for each of them.
    unsafe fn map_row(&self, address: u64, chunks: &[Chunk]) -> Result<usize, Error> {
        let &first = chunks.first().ok_or(Error::ZeroSize)?;
        // SAFETY: the caller's promise.
        unsafe { self.map(address, first) }.map(|()| 1)
    }

    /// Takes a chunk from behind `address`. This need not wait for work.
    ///
    /// # Safety
    /// The chunk is mapped there, and all use through these addresses has ended.
    unsafe fn unmap(&self, address: u64, chunk: Chunk) -> Result<(), Error>;
}

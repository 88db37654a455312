//! A heap on a device that shows which chunks stand where.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;
use std::ops::Range;
use stowmem_core::backend::{Chunk, Pages, Region};
use stowmem_core::{Backend, Block, Error, Growing, Heap, KIB, Pool, Request};
use stowmem_sim::Sim;

pub const PAGE: u64 = 64 * KIB;

/// What a device with no room says.
pub const FULL: Error = Error::DeviceFull {
    requested_bytes: 0,
    free_bytes: 0,
};

pub type Paged = Pool<Heap<Growing>, Spy>;

pub fn paged(capacity: u64) -> Paged {
    Pool::new(Heap::new(), Spy::new(capacity))
}

pub fn span(block: &Block) -> Range<u64> {
    block.address()..block.address() + block.size()
}

/// Frees a block, and gives the addresses that it had.
pub fn vacate(pool: &mut Paged, block: Block) -> Range<u64> {
    let hole = span(&block);
    pool.free(block).unwrap();
    hole
}

/// Allocates each size with a live block of `fence` bytes after it, so that no two are neighbours.
pub fn fenced(pool: &mut Paged, sizes: &[u64], fence: u64) -> Vec<Block> {
    let pair = |&size| {
        let [block, _fence] = [size, fence].map(|size| pool.alloc(size).unwrap());
        block
    };
    sizes.iter().map(pair).collect()
}

pub struct Spy {
    pub sim: Sim,
    /// The widest reservation that it grants.
    pub widest: Cell<u64>,
    /// The size of each reservation asked for, granted or not.
    pub asked: RefCell<Vec<u64>>,
    mapped: RefCell<BTreeMap<u64, u64>>,
}

impl Spy {
    pub fn new(capacity: u64) -> Self {
        let sim = Sim::builder().capacity(capacity).page_size(PAGE);
        Self {
            sim: sim.contents(false).build().unwrap(),
            widest: u64::MAX.into(),
            asked: RefCell::default(),
            mapped: RefCell::default(),
        }
    }

    /// The sizes of the chunks that start in `addresses`, in order.
    pub fn chunks(&self, addresses: Range<u64>) -> Vec<u64> {
        let mapped = self.mapped.borrow();
        mapped.range(addresses).map(|(_, &size)| size).collect()
    }

    pub fn largest_chunk(&self, addresses: Range<u64>) -> u64 {
        self.chunks(addresses).into_iter().max().unwrap()
    }

    pub fn backed_bytes(&self, addresses: Range<u64>) -> u64 {
        self.chunks(addresses).iter().sum()
    }

    fn inner(&self) -> &dyn Pages {
        assert!(self.sim.total_calls() < 20_000, "far too many driver calls");
        self.sim.pages().unwrap()
    }
}

impl Drop for Spy {
    fn drop(&mut self) {
        if !std::thread::panicking() {
            self.sim.assert_no_violations();
        }
    }
}

// SAFETY: all memory is the simulator's, as it gave it.
unsafe impl Backend for Spy {
    fn acquire(&self, request: Request<'_>) -> Result<Region, Error> {
        self.sim.acquire(request)
    }

    unsafe fn release(&self, region: Region) -> Result<(), Error> {
        // SAFETY: the caller's promise is about this same memory.
        unsafe { self.sim.release(region) }
    }

    fn capacity(&self) -> Option<u64> {
        self.sim.capacity()
    }

    fn pages(&self) -> Option<&dyn Pages> {
        Some(self)
    }
}

// SAFETY: every call that succeeds is the simulator's.
unsafe impl Pages for Spy {
    fn page_size(&self) -> u64 {
        PAGE
    }

    fn reserve(&self, size: u64) -> Result<u64, Error> {
        self.asked.borrow_mut().push(size);
        assert!(self.asked.borrow().len() < 100, "far too many reservations");
        if size > self.widest.get() {
            return Err(FULL);
        }
        self.inner().reserve(size)
    }

    unsafe fn unreserve(&self, address: u64, size: u64) -> Result<(), Error> {
        // SAFETY: the caller's promise is about this same range.
        unsafe { self.inner().unreserve(address, size) }
    }

    fn create(&self, size: u64) -> Result<Chunk, Error> {
        self.inner().create(size)
    }

    unsafe fn destroy(&self, chunk: Chunk) -> Result<(), Error> {
        // SAFETY: the caller's promise is about this same chunk.
        unsafe { self.inner().destroy(chunk) }
    }

    unsafe fn map(&self, address: u64, chunk: Chunk) -> Result<(), Error> {
        // SAFETY: the caller's promise is about this same chunk and range.
        unsafe { self.inner().map(address, chunk) }?;
        self.mapped.borrow_mut().insert(address, chunk.size);
        Ok(())
    }

    unsafe fn unmap(&self, address: u64, chunk: Chunk) -> Result<(), Error> {
        // SAFETY: the caller's promise is about this same chunk and range.
        unsafe { self.inner().unmap(address, chunk) }?;
        self.mapped.borrow_mut().remove(&address);
        Ok(())
    }
}

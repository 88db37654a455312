//! The memory that a pool's graphs share for their temporaries.
//!
//! A1. It is live in the device's pool, so nobody else is ever given it.
//! A2. Memory is taken from the start, so one number, a *reach*, says how much a
//!     graph needs: bytes of the sparse buffer, or a count of segments.
//! A3. Growing never waits for a stream, spills or calls the handler.
//! A4. While it sleeps it is a spillable buffer, and nothing is allocated, released or launched.

use crate::device::{Flags, OwnedRequest};
use crate::{Buffer, Error, GIB, MIB, Request, SparseBuffer, SpillableSparse, Stream};
use std::collections::BTreeSet;
use std::sync::Arc;
use stowmem_core::{BareHeap, Block, Growing};

/// A3. Another thread's call to the backend is no reason to fail a capture.
pub(super) const FLAGS: Flags = Flags::NEVER_BLOCK.union(Flags::WAITS_FOR_TURN);
/// The addresses to reserve on a device of unknown size.
const DEFAULT_SPAN: u64 = 256 * GIB;
/// The least that an arena with no pages grows by.
const SEGMENT_BYTES: u64 = 2 * MIB;

enum Store {
    Paged(Box<SparseBuffer>),
    Asleep(Arc<SpillableSparse>),
    Segments(Vec<Buffer>),
}

pub(super) struct Arena {
    /// An ordinary stream that runs no work of its own, for the store to be allocated on.
    pub home: Stream,
    /// Has its tag and its budget.
    pub like: OwnedRequest,
    /// Stands for launches that we are not told of, if there may be any.
    unseen: Option<Stream>,
    store: Store,
    heap: BareHeap<Growing>,
    /// The address at which each live block ends.
    ends: BTreeSet<u64>,
}

/// Reserves addresses for as much as the device has. If they are scarce, it leaves most to the rest of the program.
fn reserve(home: &Stream, like: Request<'_>) -> Result<SparseBuffer, Error> {
    let most = home.backend().capacity().unwrap_or(DEFAULT_SPAN);
    let mut span = most;
    loop {
        match home.reserve_sparse(like.with_len(span), 0) {
            Err(error) if error.is_out_of_memory() && span > SEGMENT_BYTES => span /= 2,
            Ok(probe) if span < most => {
                drop(probe);
                return home.reserve_sparse(like.with_len(span / 4), 0);
            }
            outcome => return outcome,
        }
    }
}

impl Arena {
    pub fn new(home: Stream, like: Request<'_>) -> Result<Self, Error> {
        let like = like.with_flags(FLAGS);
        home.budget_for(&like)?;
        let mut heap = BareHeap::new();
        let store = if home.backend().pages().is_some() {
            let sparse = reserve(&home, like)?;
            heap.add_range(sparse.address(), sparse.len())?;
            Store::Paged(Box::new(sparse))
        } else {
            Store::Segments(Vec::new())
        };
        Ok(Self {
            home,
            like: OwnedRequest::new(&like)?,
            unseen: None,
            store,
            heap,
            ends: BTreeSet::new(),
        })
    }

    pub fn held_bytes(&self) -> u64 {
        match &self.store {
            Store::Paged(sparse) => sparse.held_bytes(),
            Store::Asleep(sleeper) => sleeper.held_bytes(),
            Store::Segments(segments) => segments.iter().map(Buffer::len).sum(),
        }
    }

    pub fn alloc(&mut self, len: u64, align: u64) -> Result<Block, Error> {
        let wanted = stowmem_core::Request::new(len).align(align);
        let block = match (self.heap.alloc(wanted), &mut self.store) {
            (Err(error), Store::Segments(segments)) if error.is_out_of_memory() => {
                let size = wanted.rounded_size(crate::pool::GRANULE)?;
                let take = |size| self.home.alloc(self.like.get().with_len(size).align(align));
                let segment = take(size.max(SEGMENT_BYTES)).or_else(|_| take(size))?;
                self.heap.add_range(segment.address(), segment.len())?;
                self.unseen.iter().for_each(|it| segment.record_use(it));
                segments.push(segment);
                self.heap.alloc(wanted)?
            }
            (block, _) => block?,
        };
        self.ends.insert(block.address() + block.size());
        let reach = self.reach_of(block.address(), block.size());
        if let Store::Paged(sparse) = &mut self.store
            && let Err(error) = sparse.back(&self.home, ..reach)
        {
            self.free(block);
            return Err(error);
        }
        Ok(block)
    }

    pub fn free(&mut self, block: Block) {
        self.ends.remove(&(block.address() + block.size()));
        let freed = self.heap.free(block);
        debug_assert!(freed.is_ok(), "each of the arena's blocks comes back once");
    }

    /// The least reach that covers these bytes of a block.
    pub fn reach_of(&self, address: u64, len: u64) -> u64 {
        match &self.store {
            Store::Paged(sparse) => address + len - sparse.address(),
            Store::Asleep(sleeper) => address + len - sleeper.address(),
            Store::Segments(segments) => {
                let holds =
                    |segment: &Buffer| address.wrapping_sub(segment.address()) < segment.len();
                (segments.iter().position(holds)).map_or(0, |at| at as u64 + 1)
            }
        }
    }

    /// Gives back what lies past `reach` and the live blocks, after the launches so far.
    pub fn shrink(&mut self, reach: u64) -> Result<(), Error> {
        match &mut self.store {
            Store::Paged(sparse) => {
                let live = self.ends.last().map_or(0, |end| end - sparse.address());
                sparse.release(&self.home, reach.max(live)..)
            }
            Store::Asleep(_) => Ok(()),
            // A heap can't give up a range, and a new one would not know the live blocks.
            Store::Segments(_) if !self.ends.is_empty() => Ok(()),
            Store::Segments(segments) => {
                let mut heap = BareHeap::new();
                for segment in segments.iter().take(reach as usize) {
                    heap.add_range(segment.address(), segment.len())?;
                }
                self.heap = heap;
                segments.truncate(reach as usize);
                Ok(())
            }
        }
    }

    /// Makes its memory a spillable buffer. Only live temporaries have contents that are worth a copy.
    pub fn loosen(&mut self) -> Result<(), Error> {
        let mut outcome = Ok(());
        self.store = match std::mem::replace(&mut self.store, Store::Segments(Vec::new())) {
            Store::Paged(sparse) if sparse.held_bytes() > 0 => match sparse.into_sleeper() {
                Ok(sleeper) => {
                    if self.ends.is_empty() {
                        sleeper.forget_contents();
                    }
                    Store::Asleep(Arc::new(sleeper))
                }
                Err(rejected) => {
                    outcome = Err(rejected.error);
                    Store::Paged(Box::new(rejected.value))
                }
            },
            other => other,
        };
        outcome
    }

    pub fn is_asleep(&self) -> bool {
        matches!(self.store, Store::Asleep(_))
    }

    /// Undoes [`Arena::loosen`] if its memory is on the device. Otherwise it gives what is to be brought there.
    pub fn fasten(&mut self) -> Option<Arc<SpillableSparse>> {
        let Store::Asleep(sleeper) = &self.store else {
            return None;
        };
        let Some(sparse) = sleeper.take_back() else {
            return Some(sleeper.clone());
        };
        self.unseen.iter().for_each(|it| sparse.record_use(it));
        self.store = Store::Paged(Box::new(sparse));
        None
    }

    /// Makes all its memory, from now on, outlive the work of `unseen`.
    pub fn outlive(&mut self, unseen: Stream) {
        match &self.store {
            Store::Paged(sparse) => sparse.record_use(&unseen),
            Store::Asleep(_) => {}
            Store::Segments(segments) => segments.iter().for_each(|it| it.record_use(&unseen)),
        }
        self.unseen = Some(unseen);
    }

    /// Makes `stream` come after every launch so far, and the memory outlive its work.
    pub fn write_on(&mut self, stream: &Stream) -> Result<(), Error> {
        match &mut self.store {
            Store::Paged(sparse) => sparse.tracker.write_on(stream),
            Store::Asleep(_) => unreachable!("A4"),
            Store::Segments(segments) => {
                (segments.iter_mut()).try_for_each(|segment| segment.tracker.write_on(stream))
            }
        }
    }
}

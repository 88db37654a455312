//! A sparse buffer's memory leaves with its tag, and comes back before it is next used.
//!
//! Meanwhile it is a spillable buffer. The lock here comes before a backing's, and is not held across a move.

use super::{Sleeper, SpillableSparse, Tier, Tiers};
use crate::device::{AccessTracker, Wakefulness};
use crate::sparse::Lender;
use crate::sys::{Mutex, WakerDelay, thread};
use crate::{Error, Name, Request, SparseBuffer, Stream};
use std::panic::AssertUnwindSafe;
use std::sync::Arc;

impl Stream {
    /// Reserves addresses for the request's length, and backs none of them. Its
    /// tag, budget, `zeroed` and `never_block` apply each time that a range is backed.
    ///
    /// # Errors
    /// [`Error::Unsupported`] on a backend with no pages, [`Error::ZeroSize`], an
    /// alignment over the page size, or the backend's if it has too few addresses.
    pub fn alloc_sparse<'r>(&self, request: impl Into<Request<'r>>) -> Result<SparseBuffer, Error> {
        self.alloc_sparse_in_chunks(request, 0)
    }

    /// As [`Stream::alloc_sparse`], with backing that comes and goes `chunk_bytes`
    /// at a time, rounded up to pages. Larger chunks take fewer driver calls.
    ///
    /// # Errors
    /// As [`Stream::alloc_sparse`].
    pub fn alloc_sparse_in_chunks<'r>(
        &self,
        request: impl Into<Request<'r>>,
        chunk_bytes: u64,
    ) -> Result<SparseBuffer, Error> {
        let mut buffer = self.reserve_sparse(request.into(), chunk_bytes)?;
        if let Some(tag) = buffer.request.tag {
            let state = State {
                lender: Lender::of(&buffer),
                asleep: None,
                users: 0,
                is_lent: false,
            };
            let sleeper = Arc::new(SparseSleeper {
                tag,
                state: AssertUnwindSafe(Mutex::new(state)),
            });
            Tiers::of(self.device_state())?.add_sleeper(tag, Arc::downgrade(&sleeper) as _);
            buffer.tracker.wakefulness = Some(sleeper);
        }
        Ok(buffer)
    }
}

struct SparseSleeper {
    tag: Name,
    /// No code of the user's runs under its lock.
    state: AssertUnwindSafe<Mutex<State>>,
}

struct State {
    lender: Lender,
    asleep: Option<Arc<SpillableSparse>>,
    /// The calls that are using the memory.
    users: usize,
    is_lent: bool,
}

impl SparseSleeper {
    fn with_state<T>(&self, section: impl FnOnce(&mut State) -> T) -> T {
        let _delay = WakerDelay::new();
        section(&mut self.state.lock())
    }
}

impl State {
    /// Gives the buffer its memory back if that is on the device. Otherwise it gives what is to be brought there.
    fn fasten(&mut self) -> Option<Arc<SpillableSparse>> {
        let asleep = self.asleep.as_ref()?;
        match asleep.take_back() {
            Some(memory) => {
                self.lender.take_back(memory);
                self.asleep = None;
            }
            None => asleep.want_only(self.lender.ranges()),
        }
        self.asleep.clone()
    }
}

impl Sleeper for SparseSleeper {
    fn loosen(&self) -> Result<(), Error> {
        self.with_state(|state| {
            if state.is_lent {
                return Ok(());
            }
            if state.users > 0 {
                return Err(Error::Pinned);
            }
            match state.lender.lend().map(SparseBuffer::into_sleeper) {
                None => {}
                Some(Ok(memory)) => state.asleep = Some(Arc::new(memory)),
                Some(Err(rejected)) => {
                    state.lender.take_back(rejected.value);
                    return Err(rejected.error);
                }
            }
            Ok(())
        })
    }

    fn fasten(&self) -> bool {
        self.with_state(State::fasten).is_none()
    }
}

impl Wakefulness for SparseSleeper {
    fn hold(&self, refusal: Option<Error>) -> Result<(), Error> {
        let enter = |state: &mut State| {
            let asleep = state.fasten();
            state.users += usize::from(asleep.is_none());
            asleep
        };
        while let Some(memory) = self.with_state(enter) {
            refusal.map_or_else(|| memory.move_to(Tier::Device), Err)?;
            // A wake of its whole tag may have it pinned.
            thread::yield_now();
        }
        Ok(())
    }

    fn let_go(&self) {
        self.state.lock().users -= 1;
    }

    fn set_lent(&self, is_lent: bool) {
        self.state.lock().is_lent = is_lent;
    }

    fn follow(&self, tracker: &AccessTracker) {
        let _dropped_after_the_lock =
            self.with_state(|it| std::mem::replace(&mut it.lender.tracker, tracker.fork()));
    }
}

impl Drop for SparseSleeper {
    fn drop(&mut self) {
        let home = self.state.lock().lender.tracker.home.clone();
        if let Ok(tiers) = Tiers::of(home.device_state()) {
            tiers.remove_sleeper(self.tag, self);
        }
    }
}

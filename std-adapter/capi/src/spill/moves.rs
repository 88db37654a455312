//! Moving spillable buffers ahead of need, and steering their eviction.

use super::buffer::{Shape, either_shape, stowmem_spillable};
use super::tiers::tier_of;
use crate::args::give;
use crate::handle::{Kind, close, open, with};
use crate::process::lock;
use crate::status::{Failure, guard, stowmem_status};
use crate::stream::{stowmem_stream, stream_of};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::time::{Duration, Instant};
use stowmem::{Error, Eviction, Pending, Wait};

/// Evict it by when it is expected to be pinned next: the default.
pub const STOWMEM_EVICT_NORMAL: u32 = 0;
/// Evict it before any that has another hint.
pub const STOWMEM_EVICT_FIRST: u32 = 1;
/// Evict it only when no other will do.
pub const STOWMEM_EVICT_LAST: u32 = 2;

/// A move that a worker thread is making.
pub struct stowmem_pending(Arc<Move>);

/// A `Pending` wakes only one waiter, so that one takes it, and the others wait for `changed`.
struct Move {
    progress: Mutex<Progress>,
    changed: Condvar,
}

struct Progress {
    work: Option<Pending>,
    outcome: Option<Result<(), Error>>,
}

impl Kind for stowmem_pending {
    const NAME: &str = "the pending move";
}

/// # Safety
/// `out` is null or valid.
unsafe fn start(
    spillable: *const stowmem_spillable,
    out: *mut *mut stowmem_pending,
    begin: impl FnOnce(&stowmem_spillable) -> Result<Pending, Failure>,
) -> stowmem_status {
    let started = || {
        let work = Some(with(spillable, begin)?);
        let pending = Move {
            progress: Mutex::new(Progress {
                work,
                outcome: None,
            }),
            changed: Condvar::new(),
        };
        // What is refused at once is this call's failure, for callers who don't wait.
        pending.wait(0).transpose()?;
        Ok(stowmem_pending(pending.into()))
    };
    guard(|| match out.is_null() {
        true => started().map(drop),
        // SAFETY: the caller's promise.
        false => unsafe { give(out, || started().map(open)) },
    })
}

impl Move {
    /// Gives the move's outcome, or `None` if it still goes on after `timeout_ms`.
    fn wait(&self, timeout_ms: u64) -> Option<Result<(), Error>> {
        let (start, timeout) = (Instant::now(), Duration::from_millis(timeout_ms));
        let is_taken = |it: &mut Progress| it.work.is_none() && it.outcome.is_none();
        let waited = (self.changed).wait_timeout_while(lock(&self.progress), timeout, is_taken);
        let (mut progress, _) = waited.unwrap_or_else(PoisonError::into_inner);
        let Some(mut work) = progress.work.take() else {
            return progress.outcome;
        };
        drop(progress);
        let (work, outcome) =
            match (&mut work).wait_timeout(timeout.saturating_sub(start.elapsed())) {
                Err(Error::TimedOut) => (Some(work), None),
                outcome => (None, Some(outcome)),
            };
        *lock(&self.progress) = Progress { work, outcome };
        self.changed.notify_all();
        outcome
    }
}

/// Starts to bring the buffer to the device, for a later pin on `stream`. `pending` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_spillable_prefetch(
    spillable: *const stowmem_spillable,
    stream: Option<&stowmem_stream>,
    pending: *mut *mut stowmem_pending,
) -> stowmem_status {
    let begin = |handle: &stowmem_spillable| {
        Ok(either_shape!(handle, |it| it.prefetch(stream_of(stream)?)))
    };
    // SAFETY: A3.
    unsafe { start(spillable, pending, begin) }
}

/// Moves the buffer to a `STOWMEM_TIER_`, and out of faster ones. It blocks until that is done.
#[unsafe(no_mangle)]
pub extern "C" fn stowmem_spillable_move_to(
    spillable: *const stowmem_spillable,
    tier: u32,
) -> stowmem_status {
    guard(|| {
        with(spillable, |handle| {
            Ok(either_shape!(handle, |it| it.move_to(tier_of(tier)?))?)
        })
    })
}

/// As `stowmem_spillable_move_to`, on a worker thread. `pending` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_spillable_start_move_to(
    spillable: *const stowmem_spillable,
    tier: u32,
    pending: *mut *mut stowmem_pending,
) -> stowmem_status {
    let begin = |handle: &stowmem_spillable| {
        Ok(either_shape!(handle, |it| it.start_move_to(tier_of(tier)?)))
    };
    // SAFETY: A3.
    unsafe { start(spillable, pending, begin) }
}

/// Frees every copy with no write. The buffer then reads as zeros, or as its weight file.
#[unsafe(no_mangle)]
pub extern "C" fn stowmem_spillable_discard(spillable: *const stowmem_spillable) -> stowmem_status {
    guard(|| {
        with(spillable, |handle| {
            Ok(either_shape!(handle, |it| it.discard())?)
        })
    })
}

/// Says how readily the buffer is to be evicted, with a `STOWMEM_EVICT_` value.
#[unsafe(no_mangle)]
pub extern "C" fn stowmem_spillable_hint(
    spillable: *const stowmem_spillable,
    eviction: u32,
) -> stowmem_status {
    guard(|| {
        with(spillable, |handle| {
            let eviction = match eviction {
                STOWMEM_EVICT_NORMAL => Eviction::Normal,
                STOWMEM_EVICT_FIRST => Eviction::First,
                STOWMEM_EVICT_LAST => Eviction::Last,
                _ => return Err(Failure::invalid(format!("unknown hint {eviction}"))),
            };
            either_shape!(handle, |it| it.hint(eviction));
            Ok(())
        })
    })
}

/// Gives the move's status, or `STOWMEM_TIMED_OUT` if it still goes on after `timeout_ms`.
#[unsafe(no_mangle)]
pub extern "C" fn stowmem_pending_wait(
    pending: *const stowmem_pending,
    timeout_ms: u64,
) -> stowmem_status {
    guard(|| {
        let pending = with(pending, |pending| Ok(pending.0.clone()))?;
        Ok(pending.wait(timeout_ms).unwrap_or(Err(Error::TimedOut))?)
    })
}

/// Gives up the handle, without waiting for the move. Other threads' waits for it go on. Null is ignored.
#[unsafe(no_mangle)]
pub extern "C" fn stowmem_pending_close(pending: *mut stowmem_pending) -> stowmem_status {
    close(pending)
}

//! Running the user's tasks and wakers, which may panic, or wait where they must not.

use super::sync::{AtomicBool, Ordering, thread_local};
use crate::Error;
use std::cell::Cell;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

thread_local! {
    static IN_TASK: Cell<bool> = Cell::new(false);
}

/// Fails inside a task, where a wait for a device might never end.
pub(crate) fn refuse_in_task() -> Result<(), Error> {
    if IN_TASK.with(Cell::get) {
        let why = "a stream's task may not wait for a device";
        return Err(Error::InvalidArgument(why));
    }
    Ok(())
}

/// Runs a stream's task. A panic goes no further, and is noted in `panics`.
pub(crate) fn run_task(work: impl FnOnce(), panics: &Panics) {
    let outer = IN_TASK.with(|inside| inside.replace(true));
    if !contain(work) {
        panics.0.store(true, Ordering::Relaxed);
    }
    IN_TASK.with(|inside| inside.set(outer));
}

/// Whether one of a stream's tasks has panicked since that was last reported.
/// Relaxed: the wait for the stream orders the store before the swap.
#[derive(Clone, Default)]
pub(crate) struct Panics(Arc<AtomicBool>);

impl Panics {
    pub fn report(&self) -> Result<(), Error> {
        if self.0.swap(false, Ordering::Relaxed) {
            return Err(Error::TaskPanicked);
        }
        Ok(())
    }
}

/// Runs the user's code, and says whether it returned. A panic goes no further.
pub(crate) fn contain(call: impl FnOnce()) -> bool {
    let Err(payload) = catch_unwind(AssertUnwindSafe(call)) else {
        return true;
    };
    // The payload's own drop may panic.
    let _ = catch_unwind(AssertUnwindSafe(|| drop(payload))).map_err(std::mem::forget);
    false
}

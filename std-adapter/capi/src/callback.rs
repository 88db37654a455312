//! What the caller's code may do while we are running it.

use crate::process;
use crate::status::{Failure, STOWMEM_IN_CALLBACK};
use std::cell::Cell;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Callback {
    /// A shortage handler. It may call us, but not undo what the call around it is using.
    Handler,
    /// A backend's function or a stream's task. Our locks or the driver's may be held
    /// around it, so it may use no handle.
    Sealed,
}

thread_local! {
    static RUNNING: Cell<Option<Callback>> = const { Cell::new(None) };
}

impl Callback {
    /// Runs `call`, which is C and so doesn't unwind.
    pub fn run<T>(self, call: impl FnOnce() -> T) -> T {
        if self == Self::Sealed {
            process::watch();
        }
        let outer = RUNNING.replace(Some(self));
        let outcome = call();
        RUNNING.set(outer);
        outcome
    }
}

pub(crate) fn is_in_handler() -> bool {
    RUNNING.get() == Some(Callback::Handler)
}

pub(crate) fn refuse_if_sealed() -> Result<(), Failure> {
    match RUNNING.get() {
        Some(Callback::Sealed) => Err(Failure::new(
            STOWMEM_IN_CALLBACK,
            "a backend's function or a stream's task may not call stowmem",
        )),
        _ => Ok(()),
    }
}

/// Guards the closing of a device, a stream or a budget, which calls borrow without a count.
pub(crate) fn refuse_in_handler() -> Result<(), Failure> {
    match is_in_handler() {
        true => Err(Failure::new(
            STOWMEM_IN_CALLBACK,
            "a shortage handler may not close a device, a stream or a budget, or set a handler",
        )),
        false => Ok(()),
    }
}

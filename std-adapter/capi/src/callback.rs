//! What the caller's code may do while we are running it.

use crate::status::{Failure, STOWMEM_IN_CALLBACK};
use crate::{plugin, process};
use std::cell::Cell;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Callback {
    /// A shortage handler. It may call us, but not undo what the call around it is using.
    Handler,
    /// A backend's function. Our locks may be held around it, so it may use no handle.
    Backend,
    /// A stream's task, or code that Vulkan's queues wait for. The locks around it may be those of
    /// a device of `stowmem_malloc`, so it may use no handle, nor that family of calls.
    Sealed,
}

thread_local! {
    static RUNNING: Cell<Option<Callback>> = const { Cell::new(None) };
}

impl Callback {
    /// Runs `call`, which is C and so doesn't unwind.
    pub fn run<T>(self, call: impl FnOnce() -> T) -> T {
        if self != Self::Handler {
            process::watch();
        }
        let _detour = (self == Self::Sealed).then(plugin::Detour::begin);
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
    refuse_in(Callback::Sealed, "a task may not call stowmem")
}

pub(crate) fn refuse_in_backend() -> Result<(), Failure> {
    refuse_in(
        Callback::Backend,
        "a backend's function may not call stowmem",
    )
}

/// Guards the closing of a device, a stream or a budget, which calls borrow without a count.
pub(crate) fn refuse_in_handler() -> Result<(), Failure> {
    let why = "a shortage handler may not close a device, a stream or a budget, or set a handler";
    refuse_in(Callback::Handler, why)
}

fn refuse_in(callback: Callback, why: &str) -> Result<(), Failure> {
    match RUNNING.get() == Some(callback) {
        true => Err(Failure::new(STOWMEM_IN_CALLBACK, why)),
        false => Ok(()),
    }
}

//! Error codes, each thread's last error, and the fence that stops panics.

use std::any::Any;
use std::cell::RefCell;
use std::ffi::{CString, c_char};
use std::fs::File;
use std::io::Write;
use std::mem::ManuallyDrop;
use std::os::fd::FromRawFd;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicBool, Ordering};
use stowmem::Error;

/// What a call returns: `STOWMEM_OK`, or why it failed. Later versions may add codes.
pub type stowmem_status = i32;

/// Success.
pub const STOWMEM_OK: stowmem_status = 0;
/// An argument or a setting makes no sense.
pub const STOWMEM_INVALID_ARGUMENT: stowmem_status = 1;
/// The device is full or fragmented, or the request is larger than all of it.
pub const STOWMEM_OUT_OF_MEMORY: stowmem_status = 2;
/// A budget, or the device's limit, refused. The message names it.
pub const STOWMEM_OVER_LIMIT: stowmem_status = 3;
/// The request was not to block, and only a wait could serve it.
pub const STOWMEM_WOULD_BLOCK: stowmem_status = 4;
/// No live allocation starts at the pointer: it is not ours, or is already free.
pub const STOWMEM_UNKNOWN_POINTER: stowmem_status = 5;
/// The stream is being captured into a graph.
pub const STOWMEM_CAPTURING: stowmem_status = 6;
/// The device lacks what the call needs.
pub const STOWMEM_UNSUPPORTED: stowmem_status = 7;
/// The driver or the system failed, or there is no driver.
pub const STOWMEM_SYSTEM: stowmem_status = 8;
/// The device's context is ruined, and every later call on it will fail.
pub const STOWMEM_RUINED: stowmem_status = 9;
/// A bug in stowmem.
pub const STOWMEM_INTERNAL: stowmem_status = 10;
/// The handle was closed, is of another kind, or is another device's.
pub const STOWMEM_BAD_HANDLE: stowmem_status = 11;
/// The buffer has a pin that forbids the call.
pub const STOWMEM_PINNED: stowmem_status = 12;
/// A wait passed its timeout.
pub const STOWMEM_TIMED_OUT: stowmem_status = 13;
/// The call is not allowed inside the callback that made it.
pub const STOWMEM_IN_CALLBACK: stowmem_status = 14;
/// The handle, the memory or the driver is from before a `fork`, and is the parent's.
pub const STOWMEM_FORKED: stowmem_status = 15;
/// A backend broke a promise of the contract suite.
pub const STOWMEM_BROKEN_CONTRACT: stowmem_status = 16;

/// A code with its message. It is one word, so that results on the fast paths stay in registers.
#[derive(Debug)]
pub(crate) struct Failure(Box<(stowmem_status, String)>);

thread_local! {
    static LAST: RefCell<(stowmem_status, CString)> = RefCell::default();
}

impl Failure {
    #[cold]
    pub fn new(status: stowmem_status, message: impl Into<String>) -> Self {
        Self(Box::new((status, message.into())))
    }

    pub fn invalid(message: impl Into<String>) -> Self {
        Self::new(STOWMEM_INVALID_ARGUMENT, message)
    }

    /// For a callback that returned `status`. If that came from a call of ours, its message says why.
    pub fn of_callback(name: &str, status: stowmem_status) -> Self {
        let cause = LAST.try_with(|last| match &*last.borrow() {
            (code, why) if *code == status => format!(": {}", why.to_string_lossy()),
            _ => String::new(),
        });
        let cause = cause.unwrap_or_default();
        Self::new(status, format!("{name} failed with status {status}{cause}"))
    }

    pub fn status(&self) -> stowmem_status {
        self.0.0
    }

    pub fn into_message(self) -> String {
        self.0.1
    }

    #[cold]
    fn of_panic(payload: Box<dyn Any + Send>) -> Self {
        let text = (payload.downcast_ref::<&str>().copied())
            .or(payload.downcast_ref::<String>().map(String::as_str));
        let message = format!("internal error: {}", text.unwrap_or("a panic"));
        Self::new(STOWMEM_INTERNAL, message)
    }

    /// Writes it to standard error, for callers that have no way to ask.
    #[cold]
    pub fn shown(self) -> Self {
        // SAFETY: the descriptor is only written to. `io::stderr` has a lock, which a fork may leave held.
        let mut stderr = ManuallyDrop::new(unsafe { File::from_raw_fd(2) });
        let _ = stderr.write_all(format!("stowmem: {}\n", self.0.1).as_bytes());
        self
    }

    /// As [`Failure::shown`], for a failure that every later call would repeat.
    pub fn shown_once(self) -> Self {
        static WAS_SHOWN: AtomicBool = AtomicBool::new(false);
        match WAS_SHOWN.swap(true, Ordering::Relaxed) {
            true => self,
            false => self.shown(),
        }
    }

    /// Makes it the thread's last error.
    #[cold]
    #[inline(never)]
    pub fn report(self) -> stowmem_status {
        let (status, message) = *self.0;
        set_last(status, &message);
        status
    }
}

fn set_last(status: stowmem_status, message: &str) {
    let message = CString::new(message.replace('\0', "\\0")).unwrap_or_default();
    // A thread that is ending keeps no message.
    let _ = LAST.try_with(|last| last.replace((status, message)));
}

impl From<Error> for Failure {
    #[cold]
    #[inline(never)]
    fn from(error: Error) -> Self {
        let status = match error {
            Error::OverLimit { .. } => STOWMEM_OVER_LIMIT,
            Error::SizeOverflow { .. } | Error::BookkeepingFull { .. } => STOWMEM_OUT_OF_MEMORY,
            _ if error.is_out_of_memory() => STOWMEM_OUT_OF_MEMORY,
            _ if error.is_ruin() => STOWMEM_RUINED,
            Error::WouldBlock { .. } => STOWMEM_WOULD_BLOCK,
            Error::UnknownAddress { .. } if crate::process::process().has_inherited() => {
                let why = format!(
                    "{error}; in this child of a fork, the parent's memory is not freed or changed"
                );
                return Self::new(STOWMEM_UNKNOWN_POINTER, why);
            }
            Error::UnknownAddress { .. } => STOWMEM_UNKNOWN_POINTER,
            Error::ForeignHandle => STOWMEM_BAD_HANDLE,
            Error::Pinned => STOWMEM_PINNED,
            Error::TimedOut => STOWMEM_TIMED_OUT,
            Error::Capturing => STOWMEM_CAPTURING,
            Error::Unsupported(_) => STOWMEM_UNSUPPORTED,
            Error::Backend(_) => STOWMEM_SYSTEM,
            _ => STOWMEM_INVALID_ARGUMENT,
        };
        Self::new(status, error.to_string())
    }
}

/// Runs `body`, and turns a panic into a failure.
#[inline(always)]
pub(crate) fn catch<T>(body: impl FnOnce() -> Result<T, Failure>) -> Result<T, Failure> {
    catch_unwind(AssertUnwindSafe(body)).unwrap_or_else(|payload| Err(Failure::of_panic(payload)))
}

/// Runs the body of a call that returns a status.
#[inline(always)]
pub(crate) fn guard(body: impl FnOnce() -> Result<(), Failure>) -> stowmem_status {
    catch(body).map_or_else(Failure::report, |()| STOWMEM_OK)
}

/// The code of this thread's last failure, or `STOWMEM_OK`. A success doesn't clear it.
#[unsafe(no_mangle)]
pub extern "C" fn stowmem_last_status() -> stowmem_status {
    (LAST.try_with(|last| last.borrow().0)).unwrap_or(STOWMEM_OK)
}

/// The message of this thread's last failure, or an empty one: never null. It is
/// valid until the thread ends, fails again or clears it.
#[unsafe(no_mangle)]
pub extern "C" fn stowmem_last_error() -> *const c_char {
    (LAST.try_with(|last| last.borrow().1.as_ptr())).unwrap_or(c"".as_ptr())
}

/// Forgets this thread's last failure.
#[unsafe(no_mangle)]
pub extern "C" fn stowmem_clear_error() {
    set_last(STOWMEM_OK, "");
}

#[cfg(test)]
mod tests {
    use super::*;
    use std::ffi::CStr;

    #[test]
    fn a_panic_becomes_a_code_and_a_message_on_its_own_thread_only() {
        assert_eq!(guard(|| panic!("lost {}\0", 7)), STOWMEM_INTERNAL);
        // SAFETY: the message is valid until this thread's next failure.
        let message = unsafe { CStr::from_ptr(stowmem_last_error()) };
        assert_eq!(message, c"internal error: lost 7\\0");
        let elsewhere = std::thread::spawn(|| stowmem_last_status());
        assert_eq!(elsewhere.join().unwrap(), STOWMEM_OK);
        assert_eq!(stowmem_last_status(), STOWMEM_INTERNAL);
    }
}

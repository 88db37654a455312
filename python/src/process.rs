//! Values that belong to one process.
//!
//! The child of a fork has its parent's memory but only one of its threads, so any inherited lock
//! may be held for good. It therefore never uses or drops an inherited value. It makes its own
//! where that has a meaning, as for a device or a budget, and otherwise gets an error.

use crate::error::{Failure, Result};
use std::mem::ManuallyDrop;
use std::sync::atomic::{AtomicPtr, AtomicU64, Ordering};

/// How many forks lie between the first process and this one. Changed only while it has one thread.
static FORKS: AtomicU64 = AtomicU64::new(0);

pub fn watch_forks() {
    extern "C" fn in_child() {
        FORKS.fetch_add(1, Ordering::Relaxed);
    }
    // SAFETY: the handler only counts, and Python never unloads an extension.
    unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
}

/// A value that only the process which made it can reach.
pub struct Local<T> {
    forks: u64,
    value: ManuallyDrop<T>,
}

impl<T> Local<T> {
    pub fn new(value: T) -> Self {
        Self {
            forks: FORKS.load(Ordering::Relaxed),
            value: ManuallyDrop::new(value),
        }
    }

    pub fn get(&self) -> Result<&T> {
        match self.forks == FORKS.load(Ordering::Relaxed) {
            true => Ok(&self.value),
            false => Err(Failure::Forked),
        }
    }
}

impl<T> Drop for Local<T> {
    fn drop(&mut self) {
        if self.get().is_ok() {
            // SAFETY: this is its last use.
            unsafe { ManuallyDrop::drop(&mut self.value) };
        }
    }
}

/// A value that each process makes anew, when it first needs it.
pub struct PerProcess<T: Send + Sync> {
    /// A box, stored with release and loaded with acquire. An ancestor's is replaced, and leaked.
    latest: AtomicPtr<Local<T>>,
    make: Box<dyn Fn(Maker) -> Result<T> + Send + Sync>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Maker {
    First,
    Child,
}

impl<T: Send + Sync> PerProcess<T> {
    pub fn new(make: impl Fn(Maker) -> Result<T> + Send + Sync + 'static) -> Result<Self> {
        let first = Box::new(Local::new(make(Maker::First)?));
        Ok(Self {
            latest: AtomicPtr::new(Box::into_raw(first)),
            make: Box::new(make),
        })
    }

    #[inline]
    pub fn get(&self) -> Result<&T> {
        let latest = self.latest.load(Ordering::Acquire);
        // SAFETY: a box that was stored is freed only with `self`.
        unsafe { &*latest }.get().or_else(|_| self.replace(latest))
    }

    #[cold]
    fn replace(&self, inherited: *mut Local<T>) -> Result<&T> {
        let own = Box::into_raw(Box::new(Local::new((self.make)(Maker::Child)?)));
        let stored =
            (self.latest).compare_exchange(inherited, own, Ordering::Release, Ordering::Relaxed);
        if stored.is_err() {
            // SAFETY: another thread came first, so nobody has seen this box.
            drop(unsafe { Box::from_raw(own) });
        }
        self.get()
    }
}

impl<T: Send + Sync> Drop for PerProcess<T> {
    fn drop(&mut self) {
        // SAFETY: it is a box, and nothing borrows from it any more.
        drop(unsafe { Box::from_raw(*self.latest.get_mut()) });
    }
}

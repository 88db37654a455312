//! The core's lock, and the one place where loom is swapped in for it.

#![allow(unsafe_code, reason = "a lock is a promise of exclusion")]

use core::cell::{Cell, RefCell};
use core::marker::PhantomData;
use core::task::Waker;

/// Mutual exclusion for budgets and locked pools.
///
/// Firmware that frees from an interrupt supplies one that masks interrupts.
/// Different locks are taken inside one another, so it must restore the mask
/// that it found.
///
/// # Safety
/// If the type is `Sync`, no other thread or interrupt is inside [`Lock::with`]
/// on the same value while `section` runs, and each section happens before the next.
pub unsafe trait Lock {
    /// A lock that nobody holds.
    #[cfg(not(loom))]
    const UNLOCKED: Self;

    /// A lock that nobody holds. Loom's types have no `const` constructors.
    #[cfg(loom)]
    fn unlocked() -> Self;

    /// Runs `section` with the lock held.
    fn with<R>(&self, section: impl FnOnce() -> R) -> R;

    /// Wakes one who waits for a budget that has this kind of lock.
    ///
    /// No budget's lock is held, but a pool's may be, if it was a pool that made room. A lock
    /// that knows what its thread holds can put the call off, as `stowmem::StdLock` does.
    fn wake(waker: Waker) {
        waker.wake();
    }
}

/// Defines a function that is `const` except under loom.
macro_rules! const_unless_loom {
    ($(#[$meta:meta])* $vis:vis fn $($rest:tt)*) => {
        #[cfg(not(loom))]
        $(#[$meta])* $vis const fn $($rest)*
        #[cfg(loom)]
        $(#[$meta])* $vis fn $($rest)*
    };
}
pub(crate) use const_unless_loom;

#[cfg(loom)]
use loom::sync::Mutex;
#[cfg(not(loom))]
use spin::mutex::SpinMutex as Mutex;

/// The default lock. An interrupt that takes it while it is held spins for ever.
#[derive(Debug)]
pub struct Spin(Mutex<()>);

// SAFETY: the mutex's guard lives until the section ends.
unsafe impl Lock for Spin {
    #[cfg(not(loom))]
    const UNLOCKED: Self = Self(Mutex::new(()));

    #[cfg(loom)]
    fn unlocked() -> Self {
        Self(Mutex::new(()))
    }

    #[inline(always)]
    fn with<R>(&self, section: impl FnOnce() -> R) -> R {
        let _guard = self.0.lock();
        section()
    }
}

/// No lock at all, for what only one thread uses.
#[derive(Debug)]
pub struct Unshared(PhantomData<Cell<()>>);

// SAFETY: the type is not `Sync`.
unsafe impl Lock for Unshared {
    #[cfg(not(loom))]
    const UNLOCKED: Self = Self(PhantomData);

    #[cfg(loom)]
    fn unlocked() -> Self {
        Self(PhantomData)
    }

    #[inline(always)]
    fn with<R>(&self, section: impl FnOnce() -> R) -> R {
        section()
    }
}

/// A value behind a lock.
pub(crate) struct Guarded<L, T> {
    lock: L,
    // A lock may let its holder in again; the cell turns that bug into a panic.
    value: RefCell<T>,
}

// SAFETY: the cell is reached only inside the lock, which admits one thread at a time.
unsafe impl<L: Lock + Sync, T: Send> Sync for Guarded<L, T> {}

impl<L: Lock, T> Guarded<L, T> {
    const_unless_loom! {
        pub fn new(value: T) -> Self {
            #[cfg(not(loom))]
            let lock = L::UNLOCKED;
            #[cfg(loom)]
            let lock = L::unlocked();
            Self { lock, value: RefCell::new(value) }
        }
    }

    #[inline(always)]
    pub fn with<R>(&self, section: impl FnOnce(&mut T) -> R) -> R {
        self.lock.with(
            #[inline(always)]
            || section(&mut self.value.borrow_mut()),
        )
    }
}

//! Locks and atomics, and the one place where loom is swapped in for them.
//!
//! `Arc` is always std's: loom's has no `Weak`, and no count guards any data.

#[cfg(loom)]
use loom::sync as imp;
#[cfg(not(loom))]
use std::sync as imp;

#[cfg(loom)]
pub(crate) use loom::thread_local;
#[cfg(not(loom))]
pub(crate) use std::thread_local;

pub(crate) use imp::MutexGuard;
pub(crate) use imp::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use std::sync::PoisonError;

/// A mutex with no poisoning. No code of the user's runs under one, but for their backend's.
#[derive(Debug, Default)]
pub(crate) struct Mutex<T>(imp::Mutex<T>);

impl<T> Mutex<T> {
    #[inline]
    pub fn new(value: T) -> Self {
        Self(imp::Mutex::new(value))
    }

    #[inline]
    pub fn lock(&self) -> MutexGuard<'_, T> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    #[inline]
    pub fn get_mut(&mut self) -> &mut T {
        self.0.get_mut().unwrap_or_else(PoisonError::into_inner)
    }
}

/// The core's lock for programs with threads: a waiter sleeps.
#[derive(Debug)]
pub struct StdLock(Mutex<()>);

// SAFETY: the mutex's guard lives until the section ends.
unsafe impl stowmem_core::Lock for StdLock {
    #[cfg(not(loom))]
    const UNLOCKED: Self = Self(Mutex(imp::Mutex::new(())));

    #[cfg(loom)]
    fn unlocked() -> Self {
        Self(Mutex::new(()))
    }

    #[inline]
    fn with<R>(&self, section: impl FnOnce() -> R) -> R {
        let _guard = self.0.lock();
        section()
    }
}

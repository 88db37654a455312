//! Locks and atomics, and the one place where loom is swapped in for them.
//!
//! `Arc` is always std's: loom's has no `Weak`, and no count guards any data.

use crate::wakers::{self, Hushed};

#[cfg(loom)]
use loom::sync as imp;
#[cfg(not(loom))]
use std::sync as imp;

#[cfg(loom)]
pub(crate) use loom::thread_local;
#[cfg(not(loom))]
pub(crate) use std::thread_local;

#[cfg(loom)]
pub(crate) use loom::thread;
#[cfg(not(loom))]
pub(crate) use std::thread;

pub(crate) use imp::MutexGuard;
pub(crate) use imp::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
use std::sync::PoisonError;
use std::task::Waker;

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

/// A condition variable with no poisoning.
#[derive(Debug, Default)]
pub(crate) struct Condvar(imp::Condvar);

impl Condvar {
    pub fn wait<'a, T>(&self, guard: MutexGuard<'a, T>) -> MutexGuard<'a, T> {
        self.0.wait(guard).unwrap_or_else(PoisonError::into_inner)
    }

    pub fn wait_timeout<'a, T>(
        &self,
        guard: MutexGuard<'a, T>,
        timeout: std::time::Duration,
    ) -> MutexGuard<'a, T> {
        let woken = self.0.wait_timeout(guard, timeout);
        woken.unwrap_or_else(PoisonError::into_inner).0
    }

    pub fn notify_all(&self) {
        self.0.notify_all();
    }
}

/// Lets sections run side by side, or one alone.
pub(crate) struct Turns(imp::RwLock<()>);

impl Turns {
    pub fn new() -> Self {
        Self(imp::RwLock::new(()))
    }

    pub fn beside_others<R>(&self, section: impl FnOnce() -> R) -> R {
        let _guard = Hushed::new(self.0.read());
        section()
    }

    pub fn alone<R>(&self, section: impl FnOnce() -> R) -> R {
        let _guard = Hushed::new(self.0.write());
        section()
    }
}

/// The core's lock for programs with threads: a waiter sleeps.
///
/// One who waits for a budget that has this lock is woken only once the thread that made
/// room has left every such lock, and every lock of a device. So a waker may allocate and free.
/// If it panics, that ends only the waker.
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
        let _guard = Hushed::new(self.0.lock());
        section()
    }

    fn wake(waker: Waker) {
        wakers::wake(waker);
    }
}

/// The mutex of the fast paths: one atomic exchange to lock and a plain store to
/// unlock, where std's takes two exchanges. So nobody wakes a waiter. It spins
/// briefly, then yields, then naps, since the holder may be inside the driver.
#[cfg(not(loom))]
#[derive(Debug, Default)]
pub(crate) struct QuickMutex<T>(spin::mutex::SpinMutex<T>);

#[cfg(loom)]
pub(crate) type QuickMutex<T> = Mutex<T>;

#[cfg(loom)]
pub(crate) use MutexGuard as QuickGuard;
#[cfg(not(loom))]
pub(crate) use spin::mutex::SpinMutexGuard as QuickGuard;

#[cfg(not(loom))]
impl<T> QuickMutex<T> {
    pub fn new(value: T) -> Self {
        Self(spin::mutex::SpinMutex::new(value))
    }

    #[inline(always)]
    pub fn lock(&self) -> spin::mutex::SpinMutexGuard<'_, T> {
        let mut tries = 0;
        loop {
            if let Some(guard) = self.0.try_lock() {
                return guard;
            }
            tries = self.wait(tries);
        }
    }

    #[cold]
    #[inline(never)]
    fn wait(&self, mut tries: u32) -> u32 {
        while self.0.is_locked() {
            tries = tries.saturating_add(1);
            match tries {
                ..32 => std::hint::spin_loop(),
                32..40 => std::thread::yield_now(),
                _ => std::thread::sleep(std::time::Duration::from_micros(50)),
            }
        }
        tries
    }
}

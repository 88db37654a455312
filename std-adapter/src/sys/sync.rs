//! Locks and atomics, and the one place where loom is swapped in for them.
//!
//! `Arc` is always std's: loom's has no `Weak`, and no count guards any data.

use crate::sys::wakers::{self, WakerDelay};
pub(crate) use imp::MutexGuard;
pub(crate) use imp::atomic::{AtomicBool, AtomicU32, AtomicU64, Ordering};
#[cfg(loom)]
pub(crate) use loom::{sync as imp, thread, thread_local};
use std::sync::PoisonError;
use std::task::Waker;
#[cfg(not(loom))]
pub(crate) use std::{sync as imp, thread, thread_local};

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

    pub fn notify_one(&self) {
        self.0.notify_one();
    }

    pub fn notify_all(&self) {
        self.0.notify_all();
    }
}

/// Lets sections run side by side, or one alone.
#[derive(Default)]
pub(crate) struct Turns(imp::RwLock<()>);

impl Turns {
    pub fn beside_others<R>(&self, section: impl FnOnce() -> R) -> R {
        let (_delay, _guard) = (WakerDelay::new(), self.0.read());
        section()
    }

    pub fn alone<R>(&self, section: impl FnOnce() -> R) -> R {
        let (_delay, _guard) = (WakerDelay::new(), self.0.write());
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
        let (_delay, _guard) = (WakerDelay::new(), self.0.lock());
        section()
    }

    fn wake(waker: Waker) {
        wakers::wake(waker);
    }
}

#[cfg(not(loom))]
pub(crate) use spin::mutex::SpinMutexGuard as SpinGuard;
#[cfg(loom)]
pub(crate) use {Mutex as SpinLock, MutexGuard as SpinGuard};

#[cfg(loom)]
impl<T> SpinLock<T> {
    pub fn lock_politely(&self) -> SpinGuard<'_, T> {
        self.lock()
    }
}

/// The mutex of the fast paths: one atomic exchange to lock and a plain store to
/// unlock, where std's takes two exchanges. So nobody wakes a waiter. It spins
/// briefly, then yields, then naps, since the holder may be walking the whole pool.
#[cfg(not(loom))]
#[derive(Debug, Default)]
pub(crate) struct SpinLock<T> {
    mutex: spin::mutex::SpinMutex<T>,
    /// How many waiters are napping. Relaxed: it guards no data.
    nappers: AtomicU32,
}

#[cfg(not(loom))]
impl<T> SpinLock<T> {
    const NAP: std::time::Duration = std::time::Duration::from_micros(50);

    pub fn new(value: T) -> Self {
        Self {
            mutex: value.into(),
            nappers: AtomicU32::new(0),
        }
    }

    #[inline(always)]
    pub fn lock(&self) -> SpinGuard<'_, T> {
        let mut tries = 0;
        loop {
            if let Some(guard) = self.mutex.try_lock() {
                return guard;
            }
            tries = self.wait(tries);
        }
    }

    /// For a caller who may keep it long: it lets nappers go first, who would otherwise starve.
    pub fn lock_politely(&self) -> SpinGuard<'_, T> {
        for _ in (0..20).take_while(|_| self.nappers.load(Ordering::Relaxed) > 0) {
            std::thread::sleep(Self::NAP);
        }
        self.lock()
    }

    #[cold]
    #[inline(never)]
    fn wait(&self, mut tries: u32) -> u32 {
        while self.mutex.is_locked() {
            tries = tries.saturating_add(1);
            match tries {
                ..256 => std::hint::spin_loop(),
                256..264 => std::thread::yield_now(),
                _ => {
                    self.nappers.fetch_add(1, Ordering::Relaxed);
                    std::thread::sleep(Self::NAP);
                    self.nappers.fetch_sub(1, Ordering::Relaxed);
                }
            }
        }
        tries
    }
}

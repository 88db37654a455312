//! Holds back the wakers of budgets while their thread holds something that a waker may need.
//!
//! A waker is the user's code. It may poll or drop its task there and then, and so allocate or free.
//!
//! H1. Whoever can make room in a budget under one of our locks or claims holds a [`Hush`].
//! H2. A waker runs on the thread that made room, when that drops its last `Hush`.
//! H3. A waker's panic ends only that waker, so it interrupts no free and strands no other waiter.

use crate::sync::thread_local;
use crate::task::contain;
use std::cell::{Cell, RefCell};
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::task::Waker;

/// Set in `HUSHES` while `HELD_BACK` has wakers.
const DUE: u32 = 1 << 31;

thread_local! {
    #[allow(clippy::missing_const_for_thread_local, reason = "loom's macro takes no const block")]
    static HUSHES: Cell<u32> = Cell::new(0);
    #[allow(clippy::missing_const_for_thread_local, reason = "loom's macro takes no const block")]
    static HELD_BACK: RefCell<Vec<Waker>> = RefCell::new(Vec::new());
}

/// Changes this thread's count, and gives it.
#[inline]
fn count(change: impl FnOnce(u32) -> u32) -> u32 {
    let update = |hushes: &Cell<u32>| {
        hushes.set(change(hushes.get()));
        hushes.get()
    };
    HUSHES.try_with(update).unwrap_or(0)
}

/// Wakes now, or as H2 says. A thread that is ending has nowhere to keep the waker.
pub(crate) fn wake(waker: Waker) {
    let mut waker = Some(waker);
    if count(|hushes| if hushes == 0 { 0 } else { hushes | DUE }) != 0 {
        let _ = HELD_BACK.try_with(|held| held.borrow_mut().extend(waker.take()));
    }
    waker.into_iter().for_each(wake_now);
}

/// H3. The panic hook has reported a panic by the time that it is caught.
fn wake_now(waker: Waker) {
    contain(|| waker.wake());
}

#[cold]
fn wake_all() {
    count(|_| 0);
    let held = HELD_BACK.try_with(RefCell::take).unwrap_or_default();
    held.into_iter().for_each(wake_now);
}

/// Holds back this thread's wakers until it is dropped. It can't leave the thread.
pub(crate) struct Hush(PhantomData<*const ()>);

impl Hush {
    #[inline]
    pub fn new() -> Self {
        count(|hushes| hushes + 1);
        Self(PhantomData)
    }
}

impl Drop for Hush {
    #[inline]
    fn drop(&mut self) {
        if count(|hushes| hushes - 1) == DUE {
            wake_all();
        }
    }
}

/// A lock's guard, which is dropped before the wakers run.
pub(crate) struct Hushed<G> {
    guard: G,
    _hush: Hush,
}

impl<G> Hushed<G> {
    #[inline]
    pub fn new(guard: G) -> Self {
        Self {
            guard,
            _hush: Hush::new(),
        }
    }
}

impl<G: Deref> Deref for Hushed<G> {
    type Target = G::Target;

    #[inline]
    fn deref(&self) -> &G::Target {
        &self.guard
    }
}

impl<G: DerefMut> DerefMut for Hushed<G> {
    #[inline]
    fn deref_mut(&mut self) -> &mut G::Target {
        &mut self.guard
    }
}

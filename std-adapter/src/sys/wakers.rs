//! Holds back the wakers of budgets while their thread holds something that a waker may need.
//!
//! A waker is the user's code. It may poll or drop its task there and then, and so allocate or free.
//!
//! H1. Whoever can make room in a budget under one of our locks or claims holds a [`WakerDelay`].
//! H2. A waker runs on the thread that made room, when that drops its last `WakerDelay`.
//! H3. A waker's panic ends only that waker, so it interrupts no free and strands no other waiter.

use crate::sys::sync::thread_local;
use crate::sys::user_code::contain;
use std::cell::{Cell, RefCell};
use std::marker::PhantomData;
use std::task::Waker;

/// Set in `DELAYS` while `HELD_BACK` has wakers.
const DUE: u32 = 1 << 31;

thread_local! {
    static DELAYS: Cell<u32> = Cell::new(0);
    static HELD_BACK: RefCell<Vec<Waker>> = RefCell::new(Vec::new());
}

/// Changes this thread's count, and gives it.
#[inline]
fn count(change: impl FnOnce(u32) -> u32) -> u32 {
    let update = |delays: &Cell<u32>| {
        delays.set(change(delays.get()));
        delays.get()
    };
    DELAYS.try_with(update).unwrap_or(0)
}

/// Wakes now, or as H2 says. A thread that is ending has nowhere to keep the waker.
pub(crate) fn wake(waker: Waker) {
    let mut waker = Some(waker);
    if count(|delays| if delays == 0 { 0 } else { delays | DUE }) != 0 {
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
pub(crate) struct WakerDelay(PhantomData<*const ()>);

impl WakerDelay {
    #[inline]
    pub fn new() -> Self {
        count(|delays| delays + 1);
        Self(PhantomData)
    }
}

impl Drop for WakerDelay {
    #[inline]
    fn drop(&mut self) {
        if count(|delays| delays - 1) == DUE {
            wake_all();
        }
    }
}

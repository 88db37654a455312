//! Under loom, every order of the calls that threads make is tried.
#![cfg(loom)]

use std::sync::atomic::{AtomicU8, Ordering};
use stowmem_core::Backend;
use stowmem_sim::Sim;

#[test]
fn either_of_two_racing_threads_can_get_the_last_region() {
    static WINNERS: AtomicU8 = AtomicU8::new(0);
    loom::model(|| {
        let sim = Sim::builder().capacity(256).build().unwrap();
        let clone = sim.clone();
        let thread = loom::thread::spawn(move || clone.acquire(256.into()).is_ok());
        let won = sim.acquire(256.into()).is_ok();
        assert_ne!(won, thread.join().unwrap());
        WINNERS.fetch_or(1 << u8::from(won), Ordering::Relaxed);
    });
    assert_eq!(WINNERS.load(Ordering::Relaxed), 0b11);
}

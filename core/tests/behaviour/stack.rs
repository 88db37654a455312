//! When a stack overflows, waits or refuses.

use crate::rig::{A, B, Done, device, on};
use stowmem_core::backend::Window;
use stowmem_core::{Error, Growing, Heap, KIB, LockedPool, MIB, Mark, Pool, Stack};
use stowmem_sim::{Call, Fault, Sim};

fn pool(size: u64, capacity: u64) -> Pool<Stack<Growing>, Sim> {
    Pool::new(Stack::new(size), device(capacity))
}

#[test]
fn a_borrowed_stack_is_full_for_what_it_could_hold_and_too_small_for_the_rest() {
    // SAFETY: nothing touches the memory.
    let stack = unsafe { Stack::<Growing>::borrowed(0x1010, 4096) };
    let mut pool = Pool::new(stack, Window::new(0, 0));
    let _block = pool.alloc(KIB).unwrap();
    assert_eq!(pool.placement().stats().capacity_bytes, 0x2010 - 0x1100);
    let full = Error::DeviceFull {
        requested_bytes: 3 * KIB,
        free_bytes: 0x2010 - 0x1500,
    };
    assert_eq!(pool.alloc(3 * KIB), Err(full));
    let never = Error::NeverFits {
        requested_bytes: 4 * KIB,
        capacity_bytes: 0x2010 - 0x1100,
    };
    assert_eq!(pool.alloc(4 * KIB), Err(never));
}

#[test]
fn a_stack_settles_for_what_its_backend_can_give() {
    let mut pool = Pool::new(Stack::<Growing>::new(MIB), Window::new(1, 4096));
    let _blocks = [KIB; 3].map(|size| pool.alloc(size).unwrap());
    assert_eq!(pool.placement().stats().overflow_bytes, 0);
}

#[test]
fn a_backends_never_stands_for_a_request_larger_than_the_stack() {
    let mut pool = pool(KIB, MIB);
    let _block = pool.alloc(KIB).unwrap();
    let never = Error::NeverFits {
        requested_bytes: 2 * KIB,
        capacity_bytes: KIB,
    };
    pool.backend().inject(Fault::nth(0).with_error(never));
    assert_eq!(pool.alloc(2 * KIB), Err(never));
}

#[test]
fn an_empty_region_goes_back_only_for_a_trim_or_a_shortage() {
    let mut pool = pool(2 * KIB, 5 * KIB);
    for size in [KIB, 3 * KIB] {
        pool.scoped(size, |_, _| ()).unwrap();
    }
    assert_eq!(
        (pool.trim(2 * KIB), pool.stats().idle_bytes()),
        (Ok(0), 2 * KIB)
    );
    let _most = pool.alloc(4 * KIB).unwrap();
    assert_eq!(pool.stats().idle_bytes(), 0);
}

#[test]
fn a_busy_region_is_waited_for_only_if_it_could_then_go_back() {
    let mark = Mark::new(A, 1);
    for keeps_a_block in [false, true] {
        let mut pool = pool(2 * KIB, 4 * KIB);
        let _kept = keeps_a_block.then(|| pool.alloc(KIB).unwrap());
        let busy = pool.alloc(KIB).unwrap();
        pool.free_after(busy, mark).unwrap();
        let error = pool.alloc(3 * KIB).unwrap_err();
        assert_eq!(error != Error::WouldBlock { mark }, keeps_a_block);
        pool.backend().inject(Fault::nth(0).of(Call::Acquire));
        assert!(matches!(pool.alloc(KIB), Err(Error::Backend(_))));
    }
}

#[test]
fn a_busy_window_is_waited_for_though_nothing_can_overflow() {
    // SAFETY: nothing touches the memory.
    let stack = unsafe { Stack::<Growing>::borrowed(4096, 20 * KIB) };
    let mut pool = Pool::new(stack, Window::new(0, 0));
    // More changes of timeline than the stack can remember above its top.
    let blocks = [KIB; 20].map(|size| pool.alloc(size).unwrap());
    for (block, timeline) in blocks.into_iter().zip([A, B].into_iter().cycle()) {
        pool.free_after(block, Mark::new(timeline, 1)).unwrap();
    }
    assert!(matches!(
        pool.alloc(20 * KIB),
        Err(Error::WouldBlock { .. })
    ));
    assert_eq!(pool.survey(&mut ()).free_blocks, 20);
    assert!(pool.alloc_with(20 * KIB, &mut Done).is_ok());
}

#[test]
fn a_stack_inherits_the_mark_on_its_region() {
    let parent: LockedPool<_, _> = LockedPool::new(Heap::<Growing>::new(), device(MIB));
    let (mark, block) = (Mark::new(A, 1), parent.alloc(on(A, MIB)).unwrap());
    parent.free_after(block, mark).unwrap();
    let mut pool = Pool::new(Stack::<Growing>::new(MIB), &parent);
    let _block = pool.alloc(on(A, KIB)).unwrap();
    assert_eq!(pool.alloc(on(B, KIB)), Err(Error::WouldBlock { mark }));
}

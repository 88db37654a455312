//! The host memory that an allocator says it uses, against what it does use.

use crate::paged::Spy;
use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use stowmem_core::backend::Window;
use stowmem_core::internal::Bare;
use stowmem_core::{
    BareHeap, Buddy, Error, Fixed, GIB, Growing, Heap, KIB, LockedPool, MIB, Pool, Request, Router,
    SizeClasses, Stack,
};

thread_local! {
    static BYTES: Cell<usize> = const { Cell::new(0) };
    static CALLS: Cell<usize> = const { Cell::new(0) };
    static REFUSING: Cell<bool> = const { Cell::new(false) };
}

/// Counts what each thread allocates, and refuses it if asked to.
struct Counting;

// SAFETY: all memory is the system allocator's, and null is a refusal.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        if REFUSING.get() && !std::thread::panicking() {
            return std::ptr::null_mut();
        }
        BYTES.set(BYTES.get().wrapping_add(layout.size()));
        CALLS.set(CALLS.get() + 1);
        // SAFETY: the caller's promise is about this same layout.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        BYTES.set(BYTES.get().wrapping_sub(layout.size()));
        // SAFETY: the pointer came from `System`, with this layout.
        unsafe { System.dealloc(pointer, layout) }
    }
}

#[global_allocator]
static ALLOCATOR: Counting = Counting;

/// The host bytes that dropping `value` frees.
fn bytes_in<T>(value: T) -> usize {
    let before = BYTES.get();
    drop(value);
    before.wrapping_sub(BYTES.get())
}

#[test]
fn growing_tables_report_just_what_they_have_allocated() {
    let parent: LockedPool<_, _> = LockedPool::new(Heap::<Fixed<256>>::new(), Window::new(0, GIB));
    let small = Router::new(KIB, Stack::<Growing>::new(KIB), Buddy::<Growing>::new());
    let pool: LockedPool<_, _> =
        LockedPool::new(Router::new(4 * KIB, small, Heap::<Growing>::new()), &parent);
    for size in [KIB, KIB, 4 * KIB, MIB] {
        let _block = pool.alloc(Request::new(size).tag("tag")).unwrap();
    }
    assert_eq!(pool.bookkeeping_bytes(), bytes_in(pool));

    let mut bare = Bare::new(SizeClasses::<Growing>::exact(), &parent);
    let _block = bare.alloc(1).unwrap();
    assert_eq!(bare.bookkeeping_bytes(), bytes_in(bare));

    let mut heap = BareHeap::<Growing>::new();
    heap.add_range(0, MIB).unwrap();
    assert_eq!(heap.bookkeeping_bytes(), bytes_in(heap));
}

#[test]
fn fixed_tables_are_nearly_all_of_their_allocator() {
    let pool = Pool::new(Heap::<Fixed<64, 64>>::new(), Window::new(0, MIB));
    let rest = size_of_val(&pool) - pool.bookkeeping_bytes();
    assert!(rest < 1024, "{rest}");
}

#[test]
fn tables_grow_seldom_and_leave_little_room_unused() {
    const BLOCKS: usize = 4000;
    let mut heap = BareHeap::<Growing>::new();
    heap.add_range(0, GIB).unwrap();
    let (bytes, calls) = (heap.bookkeeping_bytes(), CALLS.get());
    for _ in 0..BLOCKS {
        let _block = heap.alloc(1).unwrap();
    }
    assert!(CALLS.get() - calls < 64);
    assert!(heap.bookkeeping_bytes() - bytes < 50 * BLOCKS);
}

#[test]
fn a_host_with_no_memory_for_bookkeeping_is_an_error_and_not_an_abort() {
    let mut pool = Pool::new(Heap::<Growing>::new(), Spy::new(GIB));
    REFUSING.set(true);
    let outcome = pool.alloc(1);
    REFUSING.set(false);
    assert_eq!(outcome, Err(Error::BookkeepingFull { what: "blocks" }));
    assert!(pool.alloc(1).is_ok());
}

#[test]
fn size_classes_forget_the_sizes_that_no_longer_have_blocks() {
    let classes = SizeClasses::<Growing>::exact().idle_limit(stowmem_core::Limit::Bytes(0));
    let mut pool = Pool::new(classes, Window::new(0, GIB));
    for granules in 1..1000 {
        pool.scoped(granules * 256, |_, _| ()).unwrap();
    }
    assert!(pool.bookkeeping_bytes() < 1024);
}

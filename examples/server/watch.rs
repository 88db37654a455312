//! Counts the calls that wait for a stream or a disk, and whether the executor made them.

use std::cell::Cell;
use std::ffi::c_void;
use std::sync::atomic::{AtomicU64, Ordering};
use stowmem::core::backend::{
    Copies, EventKind, Graphs, HostAccess, Pages, RawEvent, RawStream, Region, StreamStatus,
    Streams, TaskFn,
};
use stowmem::{Backend, Error};

thread_local! {
    static IS_EXECUTOR: Cell<bool> = const { Cell::new(false) };
}

/// The calls of one kind.
pub struct Waits([AtomicU64; 2]);

pub static FOR_STREAMS: Waits = Waits([const { AtomicU64::new(0) }; 2]);
pub static FOR_THE_DISK: Waits = Waits([const { AtomicU64::new(0) }; 2]);

impl Waits {
    pub fn note(&self) {
        self.0[usize::from(IS_EXECUTOR.get())].fetch_add(1, Ordering::Relaxed);
    }

    /// Those since this was last called: by other threads, and by the executor.
    pub fn take(&self) -> [u64; 2] {
        (self.0.each_ref()).map(|count| count.swap(0, Ordering::Relaxed))
    }
}

/// Counts this thread as the executor during `section`.
pub fn as_executor<T>(section: impl FnOnce() -> T) -> T {
    IS_EXECUTOR.set(true);
    let outcome = section();
    IS_EXECUTOR.set(false);
    outcome
}

/// A backend whose waits are counted.
pub struct Watched<B>(pub B);

impl<B: Backend> Watched<B> {
    fn backend(&self) -> &B {
        &self.0
    }

    fn unwatched(&self) -> &dyn Streams {
        self.0.streams().expect("a backend with streams")
    }

    fn waiting(&self) -> &dyn Streams {
        FOR_STREAMS.note();
        self.unwatched()
    }
}

/// Writes methods that call the same ones on what `$to` gives.
macro_rules! forward {
    ($to:ident: unsafe $($name:ident($($arg:ident: $type:ty),*) -> $out:ty;)*) => {$(
        unsafe fn $name(&self, $($arg: $type),*) -> Result<$out, Error> {
            // SAFETY: the caller's promise is about this same backend.
            unsafe { self.$to().$name($($arg),*) }
        }
    )*};
    ($to:ident: $($name:ident($($arg:ident: $type:ty),*) -> $out:ty;)*) => {$(
        fn $name(&self, $($arg: $type),*) -> $out {
            self.$to().$name($($arg),*)
        }
    )*};
}

// SAFETY: every call goes to one backend, which keeps the promises itself.
unsafe impl<B: Backend> Streams for Watched<B> {
    forward! { waiting: sync_device() -> Result<(), Error>; }
    forward! { waiting: unsafe
        sync_stream(stream: RawStream) -> ();
        sync_event(event: RawEvent) -> ();
    }
    forward! { unwatched:
        create_stream(priority: i32) -> Result<RawStream, Error>;
        create_event(kind: EventKind) -> Result<RawEvent, Error>;
        event_family() -> Option<&'static str>;
    }
    forward! { unwatched: unsafe
        destroy_stream(stream: RawStream) -> ();
        stream_status(stream: RawStream) -> StreamStatus;
        query_stream(stream: RawStream) -> bool;
        destroy_event(event: RawEvent) -> ();
        record_event(event: RawEvent, stream: RawStream) -> ();
        query_event(event: RawEvent) -> bool;
        wait_event(stream: RawStream, event: RawEvent) -> ();
        enqueue(stream: RawStream, task: TaskFn, data: *mut c_void) -> ();
    }
}

// SAFETY: as above.
unsafe impl<B: Backend> Backend for Watched<B> {
    forward! { backend: unsafe release(region: Region) -> (); }
    forward! { backend:
        acquire(request: stowmem::core::Request<'_>) -> Result<Region, Error>;
        capacity() -> Option<u64>;
        granule() -> u64;
        pages() -> Option<&dyn Pages>;
        copies() -> Option<&dyn Copies>;
        graphs() -> Option<&dyn Graphs>;
        host_access() -> Option<&dyn HostAccess>;
        host_memory() -> Option<&dyn Backend>;
    }

    fn streams(&self) -> Option<&dyn Streams> {
        Some(self)
    }
}

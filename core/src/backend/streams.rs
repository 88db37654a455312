//! Queues of work, events between them, and captured graphs.

use crate::Error;
use core::ffi::c_void;
use core::time::Duration;

/// A backend's handle to a stream: on CUDA, a `CUstream`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RawStream(pub u64);

impl RawStream {
    /// The stream that every backend has, and that is never destroyed or captured.
    pub const DEFAULT: Self = Self(0);
}

/// A backend's handle to an event.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RawEvent(pub u64);

/// A backend's handle to a graph that is ready to launch.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct RawGraph(pub u64);

/// What an event is for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum EventKind {
    /// Ordering only: the cheapest.
    #[default]
    Ordering,
    /// It also notes the time.
    Timing,
    /// A thread that waits for it sleeps, where it might otherwise spin.
    Blocking,
}

/// Which stream a handle names now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum StreamStatus {
    /// The stream with this number, which no other stream ever has, although
    /// its handle may be reused. The default stream's is 0, by any handle.
    Running(u64),
    /// A stream that is being captured.
    Capturing,
}

/// Host code for a stream to run. It must not unwind, or call the backend.
pub type TaskFn = unsafe extern "C" fn(data: *mut c_void);

/// Streams and events.
///
/// The `unsafe` methods need live handles of this backend: made by it or its
/// driver, and not yet destroyed. Any thread may call any method.
///
/// # Safety
/// A stream runs its work in order. Nothing is reported finished, and no wait
/// succeeds, before the work has ended.
#[allow(
    clippy::missing_safety_doc,
    reason = "the trait gives the one rule for all methods"
)]
pub unsafe trait Streams {
    /// Makes a stream that waits for no other by itself. A lower `priority` is
    /// more urgent, 0 is normal, and it is clamped to what the device has.
    fn create_stream(&self, priority: i32) -> Result<RawStream, Error>;

    /// Destroys a stream. Its queued work still runs.
    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<(), Error>;

    /// Identifies a stream. It is on the fast path of streams that the caller owns.
    unsafe fn stream_status(&self, stream: RawStream) -> Result<StreamStatus, Error>;

    /// Whether the handle names a different stream in each thread, as `CU_STREAM_PER_THREAD` does.
    fn is_per_thread(&self, stream: RawStream) -> bool {
        let _ = stream;
        false
    }

    /// Whether all work queued on the stream has ended.
    unsafe fn query_stream(&self, stream: RawStream) -> Result<bool, Error>;

    /// Blocks until all work queued on the stream has ended.
    unsafe fn sync_stream(&self, stream: RawStream) -> Result<(), Error>;

    /// Blocks until all work queued on the device has ended, on destroyed streams too.
    fn sync_device(&self) -> Result<(), Error>;

    /// Makes an event, which reads as finished until it is recorded.
    fn create_event(&self, kind: EventKind) -> Result<RawEvent, Error>;

    /// Destroys an event. Waits that are queued for it still hold.
    unsafe fn destroy_event(&self, event: RawEvent) -> Result<(), Error>;

    /// Makes the event stand for the work queued on the stream so far. Earlier
    /// waits for it are unchanged.
    unsafe fn record_event(&self, event: RawEvent, stream: RawStream) -> Result<(), Error>;

    /// Whether the event's work has ended.
    unsafe fn query_event(&self, event: RawEvent) -> Result<bool, Error>;

    /// Blocks until the event's work has ended.
    unsafe fn sync_event(&self, event: RawEvent) -> Result<(), Error>;

    /// Makes the stream's later work wait for the event's.
    unsafe fn wait_event(&self, stream: RawStream, event: RawEvent) -> Result<(), Error>;

    /// Backends that give the same name take each other's events in [`Streams::wait_event`].
    fn event_family(&self) -> Option<&'static str> {
        None
    }

    /// The time between two finished [`EventKind::Timing`] events.
    unsafe fn elapsed(&self, start: RawEvent, end: RawEvent) -> Result<Duration, Error> {
        let _ = (start, end);
        Err(Error::Unsupported("timing events"))
    }

    /// Queues `task(data)`, to run on another thread in the stream's order: once,
    /// or at each launch if the stream is being captured. The call must be sound
    /// whenever it can happen.
    unsafe fn enqueue(
        &self,
        stream: RawStream,
        task: TaskFn,
        data: *mut c_void,
    ) -> Result<(), Error> {
        let _ = (stream, task, data);
        Err(Error::Unsupported("host tasks"))
    }
}

/// Capture of a stream's work, and its replay.
///
/// The methods need live handles, as those of [`Streams`] do. While a stream is
/// captured, neither it nor the device may be queried or synchronised, and it
/// may not wait for an event from outside the capture. Calls on one graph must not overlap.
///
/// # Safety
/// Captured work doesn't run until it is launched, and then runs in the order of
/// the launching stream.
#[allow(
    clippy::missing_safety_doc,
    reason = "the trait gives the one rule for all methods"
)]
pub unsafe trait Graphs {
    /// Starts to record the stream's work in place of running it.
    unsafe fn begin_capture(&self, stream: RawStream) -> Result<(), Error>;

    /// Ends the capture, even when it fails.
    unsafe fn end_capture(&self, stream: RawStream) -> Result<RawGraph, Error>;

    /// Queues the graph's work. All that it touches must be valid until it ends.
    unsafe fn launch(&self, graph: RawGraph, stream: RawStream) -> Result<(), Error>;

    /// Destroys a graph. Queued launches still run.
    unsafe fn destroy_graph(&self, graph: RawGraph) -> Result<(), Error>;
}

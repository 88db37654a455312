//! Streams, events and graphs. Raw handles are the driver's own.
//!
//! S1. Our streams never wait for the default stream, nor it for them.
//! S2. A stream's number is the driver's id plus one, since 0 is the default stream's.
//! S3. The legacy stream is not used while a blocking stream is being captured, since
//!     any use would spoil that capture. Asking doesn't.

use crate::Cuda;
use crate::context::Context;
use crate::driver::{Driver, Failure, NOT_READY, RELAXED, output};
use crate::leftovers::Resource;
use std::ffi::c_void;
use std::time::Duration;
use stowmem_core::Error;
use stowmem_core::backend::{
    EventKind, Graphs, RawEvent, RawGraph, RawStream, StreamStatus, Streams, TaskFn,
};

const LEGACY_STREAM: u64 = 1;
const PER_THREAD_STREAM: u64 = 2;
/// `CU_STREAM_NON_BLOCKING`.
const NON_BLOCKING: u32 = 1;
/// `CU_EVENT_BLOCKING_SYNC`.
const BLOCKING_SYNC: u32 = 1;
/// `CU_EVENT_DISABLE_TIMING`.
const DISABLE_TIMING: u32 = 2;

pub(crate) fn new_stream(context: &Context, priority: i32) -> Result<u64, Failure> {
    context.relaxed(|cu| {
        // SAFETY: it only writes its output, and clamps the priority.
        output(|stream| unsafe { cu.cuStreamCreateWithPriority(stream, NON_BLOCKING, priority) })
    })
}

/// # Safety
/// The stream is live. The per-thread stream needs its context bound.
#[inline]
unsafe fn identify(cu: &Driver, stream: u64) -> Result<StreamStatus, Failure> {
    // A spoilt capture is still a capture, until it is ended.
    // SAFETY: the caller's promise.
    if output(|status| unsafe { cu.cuStreamIsCapturing(stream, status) })? != 0 {
        return Ok(StreamStatus::Capturing);
    }
    // SAFETY: the caller's promise.
    let id = output(|id| unsafe { cu.cuStreamGetId(stream, id) })?;
    Ok(StreamStatus::Running(id.saturating_add(1)))
}

/// Gives the handle of a stream that is about to be used, unless S3 bars that. The
/// context must be bound.
pub(crate) fn usable(cu: &Driver, RawStream(stream): RawStream) -> Result<u64, Failure> {
    if stream <= LEGACY_STREAM {
        // SAFETY: this handle is always live.
        output(|status| unsafe { cu.cuStreamIsCapturing(stream, status) })?;
    }
    Ok(stream)
}

fn is_ready(answer: Result<(), Failure>) -> Result<bool, Error> {
    match answer {
        Ok(()) => Ok(true),
        Err(failure) if failure.is(NOT_READY) => Ok(false),
        Err(failure) => Err(failure.into()),
    }
}

// SAFETY: these are the driver's own guarantees for streams and events.
unsafe impl Streams for Cuda {
    fn create_stream(&self, priority: i32) -> Result<RawStream, Error> {
        Ok(RawStream(new_stream(&self.0.context, priority)?))
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<(), Error> {
        // SAFETY: the caller promises a live handle.
        Ok((self.0.context).relaxed(|cu| unsafe { cu.cuStreamDestroy(stream.0) })?)
    }

    #[inline]
    unsafe fn stream_status(&self, RawStream(stream): RawStream) -> Result<StreamStatus, Error> {
        let context = &*self.0.context;
        Ok(match stream {
            0 | LEGACY_STREAM => StreamStatus::Running(0),
            // SAFETY: this handle is always live, and names a stream of the bound context.
            PER_THREAD_STREAM => context.bound(|cu| unsafe { identify(cu, stream) })?,
            // SAFETY: the caller promises a live handle, which knows its own context.
            _ => unsafe { identify(context.driver, stream) }?,
        })
    }

    fn is_per_thread(&self, stream: RawStream) -> bool {
        stream.0 == PER_THREAD_STREAM
    }

    unsafe fn query_stream(&self, stream: RawStream) -> Result<bool, Error> {
        // SAFETY: the caller promises a live handle.
        is_ready((self.0.context).relaxed(|cu| unsafe { cu.cuStreamQuery(usable(cu, stream)?) }))
    }

    unsafe fn sync_stream(&self, stream: RawStream) -> Result<(), Error> {
        if self.0.context.is_absent() {
            return Ok(());
        }
        // SAFETY: the caller promises a live handle.
        Ok(
            (self.0.context)
                .relaxed(|cu| unsafe { cu.cuStreamSynchronize(usable(cu, stream)?) })?,
        )
    }

    fn sync_device(&self) -> Result<(), Error> {
        if self.0.context.is_absent() {
            return Ok(());
        }
        Ok(self.0.context.relaxed(|cu| {
            // This finds only captures on blocking streams, but no call finds the others.
            usable(cu, RawStream::DEFAULT)?;
            // SAFETY: it takes no arguments.
            unsafe { cu.cuCtxSynchronize() }
        })?)
    }

    fn create_event(&self, kind: EventKind) -> Result<RawEvent, Error> {
        let flags = match kind {
            EventKind::Timing => 0,
            EventKind::Blocking => DISABLE_TIMING | BLOCKING_SYNC,
            _ => DISABLE_TIMING,
        };
        // SAFETY: it only writes its output.
        let create = |cu: &Driver| output(|event| unsafe { cu.cuEventCreate(event, flags) });
        Ok(RawEvent(self.0.context.relaxed(create)?))
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> Result<(), Error> {
        // SAFETY: the caller promises a live handle.
        Ok((self.0.context).relaxed(|cu| unsafe { cu.cuEventDestroy(event.0) })?)
    }

    unsafe fn record_event(&self, event: RawEvent, stream: RawStream) -> Result<(), Error> {
        // SAFETY: the caller promises live handles.
        Ok((self.0.context)
            .bound(|cu| unsafe { cu.cuEventRecord(event.0, usable(cu, stream)?) })?)
    }

    unsafe fn query_event(&self, event: RawEvent) -> Result<bool, Error> {
        // SAFETY: the caller promises a live handle.
        is_ready((self.0.context).relaxed(|cu| unsafe { cu.cuEventQuery(event.0) }))
    }

    unsafe fn sync_event(&self, event: RawEvent) -> Result<(), Error> {
        // SAFETY: the caller promises a live handle.
        Ok((self.0.context).relaxed(|cu| unsafe { cu.cuEventSynchronize(event.0) })?)
    }

    unsafe fn wait_event(&self, stream: RawStream, event: RawEvent) -> Result<(), Error> {
        // SAFETY: the caller promises live handles.
        Ok((self.0.context)
            .bound(|cu| unsafe { cu.cuStreamWaitEvent(usable(cu, stream)?, event.0, 0) })?)
    }

    fn event_family(&self) -> Option<&'static str> {
        Some("cuda")
    }

    unsafe fn elapsed(&self, start: RawEvent, end: RawEvent) -> Result<Duration, Error> {
        let milliseconds = self.0.context.relaxed(|cu| {
            // SAFETY: the caller promises live handles.
            output(|time| unsafe { cu.cuEventElapsedTime(time, start.0, end.0) })
        })?;
        Duration::try_from_secs_f64(f64::from(milliseconds) / 1e3)
            .map_err(|_| Error::InvalidArgument("the end event came before the start event"))
    }

    unsafe fn enqueue(
        &self,
        stream: RawStream,
        task: TaskFn,
        data: *mut c_void,
    ) -> Result<(), Error> {
        // SAFETY: the caller promises a live handle and a sound task.
        Ok((self.0.context)
            .bound(|cu| unsafe { cu.cuLaunchHostFunc(usable(cu, stream)?, task, data) })?)
    }
}

// SAFETY: these are the driver's own guarantees for graphs.
unsafe impl Graphs for Cuda {
    unsafe fn begin_capture(&self, stream: RawStream) -> Result<(), Error> {
        // A relaxed capture bars no other thread's calls, and any thread may end it.
        // SAFETY: the caller promises a live handle.
        Ok((self.0.context).bound(|cu| unsafe { cu.cuStreamBeginCapture(stream.0, RELAXED) })?)
    }

    unsafe fn end_capture(&self, stream: RawStream) -> Result<RawGraph, Error> {
        // SAFETY: the caller promises a live handle. An instance outlives its template.
        let ready = self.0.context.relaxed(|cu| unsafe {
            let graph = output(|graph| cu.cuStreamEndCapture(stream.0, graph))?;
            let ready = output(|ready| cu.cuGraphInstantiateWithFlags(ready, graph, 0));
            self.0.context.undo(Resource::Template { graph });
            ready
        })?;
        Ok(RawGraph(ready))
    }

    unsafe fn launch(&self, graph: RawGraph, stream: RawStream) -> Result<(), Error> {
        // SAFETY: the caller promises live handles and valid memory.
        Ok((self.0.context)
            .bound(|cu| unsafe { cu.cuGraphLaunch(graph.0, usable(cu, stream)?) })?)
    }

    unsafe fn destroy_graph(&self, graph: RawGraph) -> Result<(), Error> {
        // SAFETY: the caller promises a live handle.
        Ok((self.0.context).relaxed(|cu| unsafe { cu.cuGraphExecDestroy(graph.0) })?)
    }
}

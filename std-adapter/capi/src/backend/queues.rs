//! The caller's functions as [`Streams`], [`Copies`] and [`Graphs`].

use super::memory::{CustomBackend, call};
use super::table::STOWMEM_STREAM_IS_CAPTURING;
use crate::event::{STOWMEM_EVENT_BLOCKING, STOWMEM_EVENT_ORDERING, STOWMEM_EVENT_TIMING};
use std::ffi::c_void;
use std::time::Duration;
use stowmem::backend::{Copies, Graphs, StreamStatus, Streams, TaskFn};
use stowmem::{Error, EventKind, RawEvent, RawGraph, RawStream};

/// As `call!`, for a function whose last argument receives its answer.
macro_rules! ask {
    ($backend:expr, $function:ident($($argument:expr),*)) => {{
        let mut answer = 0;
        call!($backend, $function($($argument,)* &mut answer)).map(|()| answer)
    }};
}

// SAFETY: the header asks the functions for what the trait promises.
unsafe impl Streams for CustomBackend {
    fn create_stream(&self, priority: i32) -> Result<RawStream, Error> {
        ask!(self, create_stream(priority)).map(RawStream)
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<(), Error> {
        call!(self, destroy_stream(stream.0))
    }

    unsafe fn stream_status(&self, stream: RawStream) -> Result<StreamStatus, Error> {
        Ok(match ask!(self, get_stream_id(stream.0))? {
            STOWMEM_STREAM_IS_CAPTURING => StreamStatus::Capturing,
            id => StreamStatus::Running(id),
        })
    }

    unsafe fn query_stream(&self, stream: RawStream) -> Result<bool, Error> {
        Ok(ask!(self, query_stream(stream.0))? != 0)
    }

    unsafe fn sync_stream(&self, stream: RawStream) -> Result<(), Error> {
        call!(self, sync_stream(stream.0))
    }

    fn sync_device(&self) -> Result<(), Error> {
        call!(self, sync_device())
    }

    fn create_event(&self, kind: EventKind) -> Result<RawEvent, Error> {
        let kind = match kind {
            EventKind::Timing => STOWMEM_EVENT_TIMING,
            EventKind::Blocking => STOWMEM_EVENT_BLOCKING,
            _ => STOWMEM_EVENT_ORDERING,
        };
        ask!(self, create_event(kind)).map(RawEvent)
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> Result<(), Error> {
        call!(self, destroy_event(event.0))
    }

    unsafe fn record_event(&self, event: RawEvent, stream: RawStream) -> Result<(), Error> {
        call!(self, record_event(event.0, stream.0))
    }

    unsafe fn query_event(&self, event: RawEvent) -> Result<bool, Error> {
        Ok(ask!(self, query_event(event.0))? != 0)
    }

    unsafe fn sync_event(&self, event: RawEvent) -> Result<(), Error> {
        call!(self, sync_event(event.0))
    }

    unsafe fn wait_event(&self, stream: RawStream, event: RawEvent) -> Result<(), Error> {
        call!(self, wait_event(stream.0, event.0))
    }

    unsafe fn elapsed(&self, start: RawEvent, end: RawEvent) -> Result<Duration, Error> {
        ask!(self, get_elapsed(start.0, end.0)).map(Duration::from_nanos)
    }

    unsafe fn enqueue(
        &self,
        stream: RawStream,
        task: TaskFn,
        data: *mut c_void,
    ) -> Result<(), Error> {
        call!(self, enqueue(stream.0, Some(task), data))
    }
}

// SAFETY: the header asks the functions for what the trait promises.
unsafe impl Copies for CustomBackend {
    unsafe fn fill(&self, stream: RawStream, to: u64, byte: u8, size: u64) -> Result<(), Error> {
        call!(self, fill(stream.0, to, byte, size))
    }

    unsafe fn upload(
        &self,
        stream: RawStream,
        to: u64,
        from: *const u8,
        size: u64,
    ) -> Result<(), Error> {
        call!(self, upload(stream.0, to, from.cast(), size))
    }

    unsafe fn download(
        &self,
        stream: RawStream,
        to: *mut u8,
        from: u64,
        size: u64,
    ) -> Result<(), Error> {
        call!(self, download(stream.0, to.cast(), from, size))
    }

    unsafe fn copy(&self, stream: RawStream, to: u64, from: u64, size: u64) -> Result<(), Error> {
        call!(self, copy(stream.0, to, from, size))
    }
}

// SAFETY: the header asks the functions for what the trait promises.
unsafe impl Graphs for CustomBackend {
    unsafe fn begin_capture(&self, stream: RawStream) -> Result<(), Error> {
        call!(self, begin_capture(stream.0))
    }

    unsafe fn end_capture(&self, stream: RawStream) -> Result<RawGraph, Error> {
        ask!(self, end_capture(stream.0)).map(RawGraph)
    }

    unsafe fn launch(&self, graph: RawGraph, stream: RawStream) -> Result<(), Error> {
        call!(self, launch_graph(graph.0, stream.0))
    }

    unsafe fn destroy_graph(&self, graph: RawGraph) -> Result<(), Error> {
        call!(self, destroy_graph(graph.0))
    }
}

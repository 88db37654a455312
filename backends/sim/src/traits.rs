//! The backend traits. Every method counts its call, and checks its arguments.

use crate::queues::Job;
use crate::{Call, Sim};
use core::ffi::c_void;
use core::time::Duration;
use stowmem_core::backend::{
    Chunk, Copies, EventKind, Graphs, Pages, RawEvent, RawGraph, RawStream, Region, StreamStatus,
    Streams, TaskFn,
};
use stowmem_core::{Backend, Error, Request};

// SAFETY: regions are aligned and disjoint (M1), and the settings never change.
unsafe impl Backend for Sim {
    fn acquire(&self, request: Request<'_>) -> Result<Region, Error> {
        self.0.call(Call::Acquire, |state| {
            let size = request.rounded_size(self.granule())?;
            state.memory.meter.admit(size, self.capacity())?;
            state
                .memory
                .acquire(size, request.alignment().max(self.granule()))
        })
    }

    unsafe fn release(&self, region: Region) -> Result<(), Error> {
        self.0.call(Call::Release, |state| {
            state.memory.release(region, &state.queues, &mut state.log)
        })
    }

    fn capacity(&self) -> Option<u64> {
        self.0.settings.capacity
    }

    fn granule(&self) -> u64 {
        self.0.settings.granule
    }

    fn pages(&self) -> Option<&dyn Pages> {
        self.0.settings.pages.then_some(self)
    }

    fn streams(&self) -> Option<&dyn Streams> {
        self.0.settings.streams.then_some(self)
    }

    fn copies(&self) -> Option<&dyn Copies> {
        Some(self)
    }

    fn graphs(&self) -> Option<&dyn Graphs> {
        self.0.settings.graphs.then_some(self)
    }

    fn host_memory(&self) -> Option<&dyn Backend> {
        Some(&*self.0)
    }
}

impl Sim {
    fn whole_pages(&self, size: u64) -> Result<(), Error> {
        if Request::new(size).rounded_size(self.page_size())? != size {
            return Err(Error::InvalidArgument(
                "the size is not a multiple of the page size",
            ));
        }
        Ok(())
    }

    fn submit(&self, call: Call, stream: RawStream, job: Job) -> Result<(), Error> {
        self.0.call(call, |state| state.submit(stream, job))
    }
}

// SAFETY: reservations are disjoint (M1), and a mapping lasts until it is unmapped.
unsafe impl Pages for Sim {
    fn page_size(&self) -> u64 {
        self.0.settings.page_size
    }

    fn reserve(&self, size: u64) -> Result<u64, Error> {
        self.0.call(Call::Reserve, |state| {
            self.whole_pages(size)?;
            state.memory.reserve(size, self.page_size(), false)
        })
    }

    unsafe fn unreserve(&self, address: u64, size: u64) -> Result<(), Error> {
        self.0.call(Call::Unreserve, |state| {
            state.memory.unreserve(address, size, &mut state.log)
        })
    }

    fn create(&self, size: u64) -> Result<Chunk, Error> {
        self.0.call(Call::Create, |state| {
            self.whole_pages(size)?;
            state.memory.meter.admit(size, self.capacity())?;
            Ok(state.memory.create(size, false))
        })
    }

    unsafe fn destroy(&self, chunk: Chunk) -> Result<(), Error> {
        self.0.call(Call::Destroy, |state| {
            state.memory.destroy(chunk, &mut state.log)
        })
    }

    unsafe fn map(&self, address: u64, chunk: Chunk) -> Result<(), Error> {
        self.0.call(Call::Map, |state| {
            state
                .memory
                .map(address, chunk, self.page_size(), &mut state.log)
        })
    }

    unsafe fn unmap(&self, address: u64, chunk: Chunk) -> Result<(), Error> {
        self.0.call(Call::Unmap, |state| {
            state
                .memory
                .unmap(address, chunk, &state.queues, &mut state.log)
        })
    }
}

// SAFETY: work leaves a queue in order, and has run before the lock is let go.
unsafe impl Streams for Sim {
    fn create_stream(&self, _priority: i32) -> Result<RawStream, Error> {
        self.0
            .call(Call::CreateStream, |state| Ok(state.create_stream()))
    }

    unsafe fn destroy_stream(&self, stream: RawStream) -> Result<(), Error> {
        self.0
            .call(Call::DestroyStream, |state| state.destroy_stream(stream))
    }

    unsafe fn stream_status(&self, stream: RawStream) -> Result<StreamStatus, Error> {
        self.0
            .call(Call::StreamStatus, |state| state.status(stream))
    }

    unsafe fn query_stream(&self, stream: RawStream) -> Result<bool, Error> {
        self.0.call(Call::QueryStream, |state| {
            state.stream_point(stream).map(|point| state.poll(point))
        })
    }

    unsafe fn sync_stream(&self, stream: RawStream) -> Result<(), Error> {
        self.0.call(Call::SyncStream, |state| {
            state.stream_point(stream).map(|point| state.finish(point))
        })
    }

    fn sync_device(&self) -> Result<(), Error> {
        self.0.call(Call::SyncDevice, |state| state.sync_device())
    }

    fn create_event(&self, kind: EventKind) -> Result<RawEvent, Error> {
        self.0
            .call(Call::CreateEvent, |state| Ok(state.create_event(kind)))
    }

    unsafe fn destroy_event(&self, event: RawEvent) -> Result<(), Error> {
        self.0.call(Call::DestroyEvent, |state| {
            state.event(event)?;
            state.handles.events.remove(&event.0);
            Ok(())
        })
    }

    unsafe fn record_event(&self, event: RawEvent, stream: RawStream) -> Result<(), Error> {
        self.0
            .call(Call::RecordEvent, |state| state.record(event, stream))
    }

    unsafe fn query_event(&self, event: RawEvent) -> Result<bool, Error> {
        self.0.call(Call::QueryEvent, |state| {
            state.event_point(event).map(|point| state.poll(point))
        })
    }

    unsafe fn sync_event(&self, event: RawEvent) -> Result<(), Error> {
        self.0.call(Call::SyncEvent, |state| {
            state.event_point(event).map(|point| state.finish(point))
        })
    }

    unsafe fn wait_event(&self, stream: RawStream, event: RawEvent) -> Result<(), Error> {
        self.0
            .call(Call::WaitEvent, |state| state.wait_event(stream, event))
    }

    unsafe fn elapsed(&self, start: RawEvent, end: RawEvent) -> Result<Duration, Error> {
        self.0
            .call(Call::Elapsed, |state| state.elapsed(start, end))
    }

    unsafe fn enqueue(
        &self,
        stream: RawStream,
        task: TaskFn,
        data: *mut c_void,
    ) -> Result<(), Error> {
        self.submit(Call::Enqueue, stream, Job::Task { task, data })
    }
}

// SAFETY: each is a job on its stream, and a download writes every byte that it names.
unsafe impl Copies for Sim {
    unsafe fn fill(&self, stream: RawStream, to: u64, byte: u8, size: u64) -> Result<(), Error> {
        self.submit(Call::Fill, stream, Job::Fill { to, byte, size })
    }

    unsafe fn upload(
        &self,
        stream: RawStream,
        to: u64,
        from: *const u8,
        size: u64,
    ) -> Result<(), Error> {
        self.submit(Call::Upload, stream, Job::Upload { to, from, size })
    }

    unsafe fn download(
        &self,
        stream: RawStream,
        to: *mut u8,
        from: u64,
        size: u64,
    ) -> Result<(), Error> {
        self.submit(Call::Download, stream, Job::Download { to, from, size })
    }

    unsafe fn copy(&self, stream: RawStream, to: u64, from: u64, size: u64) -> Result<(), Error> {
        self.submit(Call::Copy, stream, Job::Copy { to, from, size })
    }
}

// SAFETY: captured jobs are only stored, and a launch queues them like any other.
unsafe impl Graphs for Sim {
    unsafe fn begin_capture(&self, stream: RawStream) -> Result<(), Error> {
        self.0
            .call(Call::BeginCapture, |state| state.begin_capture(stream))
    }

    unsafe fn end_capture(&self, stream: RawStream) -> Result<RawGraph, Error> {
        let mut state = self.0.lock();
        let admitted = state.enter(Call::EndCapture);
        state.end_capture(stream, admitted)
    }

    unsafe fn launch(&self, graph: RawGraph, stream: RawStream) -> Result<(), Error> {
        self.0
            .call(Call::Launch, |state| state.launch(graph, stream))
    }

    unsafe fn destroy_graph(&self, graph: RawGraph) -> Result<(), Error> {
        self.0.call(Call::DestroyGraph, |state| {
            state.graph(graph)?;
            state.captures.graphs.remove(&graph.0);
            Ok(())
        })
    }
}

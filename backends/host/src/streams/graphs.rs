//! Capture and replay.

use super::queue::Job;
use super::{Capture, Scheduler};
use crate::lock;
use stowmem_core::Error;
use stowmem_core::backend::{Graphs, RawGraph, RawStream};

const NO_GRAPH: Error = Error::InvalidArgument("not a live graph");

// SAFETY: captured jobs are only stored, and a launch queues them as one job.
unsafe impl Graphs for Scheduler {
    unsafe fn begin_capture(&self, stream: RawStream) -> Result<(), Error> {
        if stream == RawStream::DEFAULT {
            return Err(Error::InvalidArgument(
                "the default stream can't be captured",
            ));
        }
        let mut table = lock(&self.table);
        let handle = table.new_handle();
        table.uncaptured(stream)?.capture = Some(handle);
        table.captures.insert(
            handle,
            Capture {
                origin: stream,
                jobs: Vec::new(),
            },
        );
        Ok(())
    }

    unsafe fn end_capture(&self, stream: RawStream) -> Result<RawGraph, Error> {
        let mut table = lock(&self.table);
        let began_here = table
            .captures
            .iter()
            .find(|(_, capture)| capture.origin == stream);
        let (handle, capture) = began_here
            .map(|(&handle, _)| handle)
            .and_then(|handle| table.captures.remove_entry(&handle))
            .ok_or(Error::InvalidArgument("no capture began on the stream"))?;
        for member in table.streams.values_mut() {
            member.capture.take_if(|capture| *capture == handle);
        }
        table.graphs.insert(handle, capture.jobs.into());
        Ok(RawGraph(handle))
    }

    unsafe fn launch(&self, graph: RawGraph, stream: RawStream) -> Result<(), Error> {
        let jobs = lock(&self.table)
            .graphs
            .get(&graph.0)
            .cloned()
            .ok_or(NO_GRAPH)?;
        self.submit(stream, Job::Graph(jobs))
    }

    unsafe fn destroy_graph(&self, graph: RawGraph) -> Result<(), Error> {
        lock(&self.table)
            .graphs
            .remove(&graph.0)
            .map(drop)
            .ok_or(NO_GRAPH)
    }
}

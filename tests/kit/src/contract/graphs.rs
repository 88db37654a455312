//! The promises of `Graphs`.

use super::rig::{Outcome, Rig, Stop, ensure};
use stowmem_core::backend::{EventKind, Graphs, RawGraph, RawStream, StreamStatus};

impl<'a> Rig<'a> {
    fn graphs(&self) -> Outcome<&'a dyn Graphs> {
        self.backend.graphs().ok_or(Stop::Lacks("graphs"))
    }

    /// Captures what `work` queues on a new stream. The caller destroys the graph.
    fn capture<T>(&self, work: impl FnOnce(RawStream) -> Outcome<T>) -> Outcome<(RawGraph, T)> {
        let (graphs, streams, stream) = (self.graphs()?, self.streams()?, self.stream()?);
        // SAFETY: the stream is the rig's, and the capture ends however `work` does.
        unsafe {
            let before = streams.stream_status(stream)?;
            graphs.begin_capture(stream)?;
            let (during, value) = (streams.stream_status(stream), work(stream));
            let graph = graphs.end_capture(stream);
            let (graph, value) = match (graph, value) {
                (Ok(graph), Err(stop)) => {
                    return graphs
                        .destroy_graph(graph)
                        .map_err(Stop::from)
                        .and(Err(stop));
                }
                (graph, value) => (graph?, value?),
            };
            ensure!(
                during? == StreamStatus::Capturing,
                "a captured stream is {during:?}"
            );
            ensure!(
                streams.stream_status(stream)? == before,
                "capture changed a stream's number"
            );
            Ok((graph, value))
        }
    }
}

pub(super) fn captured_work_runs_only_when_launched(rig: &Rig<'_>) -> Outcome {
    let (graphs, copies) = (rig.graphs()?, rig.copies()?);
    let (memory, stream) = (rig.memory(3)?, rig.stream()?);
    // SAFETY: the handles and memory are the rig's, and one stream orders their use.
    unsafe {
        rig.write(memory, &[1, 2, 3])?;
        // Each launch shifts the bytes up by one.
        let (graph, ()) = rig.capture(|captured| {
            copies.copy(captured, memory + 2, memory + 1, 1)?;
            Ok(copies.copy(captured, memory + 1, memory, 1)?)
        })?;
        rig.expect(memory, &[1, 2, 3])?;
        rig.delay(stream)?;
        for byte in [8, 9] {
            copies.fill(stream, memory, byte, 1)?;
            graphs.launch(graph, stream)?;
        }
        graphs.destroy_graph(graph)?;
        rig.expect(memory, &[9, 9, 8])
    }
}

pub(super) fn a_capture_survives_allocation_and_other_streams(rig: &Rig<'_>) -> Outcome {
    let (graphs, copies, streams) = (rig.graphs()?, rig.copies()?, rig.streams()?);
    let (other, event) = (rig.stream()?, rig.event(EventKind::Ordering)?);
    // SAFETY: the handles and memory are the rig's. The two streams use different bytes.
    unsafe {
        let (graph, memory) = rig.capture(|captured| {
            let memory = rig.memory(2)?;
            copies.fill(captured, memory, 4, 1)?;
            copies.fill(other, memory + 1, 5, 1)?;
            streams.record_event(event, other)?;
            streams.query_event(event)?;
            streams.sync_event(event)?;
            Ok(memory)
        })?;
        graphs.launch(graph, RawStream::DEFAULT)?;
        graphs.destroy_graph(graph)?;
        rig.expect(memory, &[4, 5])
    }
}

pub(super) fn a_captured_task_runs_at_each_launch(rig: &Rig<'_>) -> Outcome {
    let (graphs, stream) = (rig.graphs()?, rig.stream()?);
    // SAFETY: the handles are the rig's, and the task's counter outlives all work.
    unsafe {
        let (graph, runs) = rig.capture(|captured| rig.slow_task(captured))?;
        rig.defer(move || graphs.destroy_graph(graph));
        for launches in 0..3 {
            rig.settle()?;
            let count = runs.count();
            ensure!(
                count == launches,
                "a task ran {count} times in {launches} launches"
            );
            graphs.launch(graph, stream)?;
        }
    }
    Ok(())
}

//! A captured graph, and its launches.

use super::footprint::Footprint;
use super::{GraphPool, graphs_of};
use crate::device::Access;
use crate::{Error, PinSet, Spillable, Stream, View, ViewMut};
use stowmem_core::backend::RawGraph;

/// Captured work, to launch any number of times: see [`GraphPool::capture`].
///
/// Its temporaries are kept from everyone but its pool's other graphs until it is
/// dropped and its launches have ended.
pub struct Graph {
    pub(super) pool: GraphPool,
    pub(super) raw: RawGraph,
    pub(super) reach: u64,
    pub(super) footprint: Footprint,
}

/// One launch of a [`Graph`], and the memory outside its pool that the launch may touch.
#[must_use = "nothing is queued until `launch` is called"]
pub struct Launch<'a> {
    graph: &'a Graph,
    stream: &'a Stream,
    reads: Vec<View<'a>>,
    writes: Vec<ViewMut<'a>>,
    pins: PinSet,
}

impl Graph {
    /// Starts on a launch, which must be given the buffers that the captured work used.
    pub fn on<'a>(&'a self, stream: &'a Stream) -> Launch<'a> {
        Launch {
            graph: self,
            stream,
            reads: Vec::new(),
            writes: Vec::new(),
            pins: PinSet::new(),
        }
    }

    /// The backend's handle: on CUDA, a `CUgraphExec`.
    pub fn raw(&self) -> RawGraph {
        self.raw
    }
}

impl<'a> Launch<'a> {
    /// Gives it memory that the graph reads.
    pub fn reads(mut self, memory: impl Into<View<'a>>) -> Self {
        self.reads.push(memory.into());
        self
    }

    /// Gives it memory that the graph writes, and may read.
    pub fn writes(mut self, memory: impl Into<ViewMut<'a>>) -> Self {
        self.writes.push(memory.into());
        self
    }

    /// Gives it a spillable buffer that the graph reads. The launch pins it, which
    /// blocks if it is away: to avoid that, give [`Launch::reads`] a pin from
    /// [`PinSet::start_pin`]. Unless it
    /// [keeps its address](crate::Request::keep_address), it may have moved since the capture.
    pub fn pins(mut self, buffer: &Spillable) -> Self {
        self.pins = self.pins.read(buffer);
        self
    }

    /// As [`Launch::pins`], for one that the graph writes.
    pub fn pins_mut(mut self, buffer: &Spillable) -> Self {
        self.pins = self.pins.write(buffer);
        self
    }

    /// Queues the graph's work, after conflicting work on any stream and after every
    /// earlier launch from its pool. All that it was given stays in place until it ends.
    /// If the pool [sleeps](crate::Device::sleep), this blocks until it is awake.
    ///
    /// # Errors
    /// [`Error::NotGiven`] if the captured work used memory that this was not given,
    /// [`Error::ForeignHandle`] for another device's stream, as [`PinSet::pin`], or the
    /// backend's. Nothing is queued.
    pub fn launch(self) -> Result<(), Error> {
        let (graph, stream) = (self.graph, self.stream);
        stream.require_same_device(&graph.pool.0.stream)?;
        stream.enter_uncaptured()?;
        let written = self.writes.iter().map(View::from);
        let _awake = stream.keep_all_awake(self.reads.iter().copied().chain(written))?;
        let mut pins = self.pins.pin(stream)?;
        let mut lacking = graph.footprint.clone();
        let pinned = pins.reads.iter().map(View::from);
        for view in self.reads.into_iter().chain(pinned) {
            lacking.cover(view, Access::Read);
            stream.reads(view)?;
        }
        let pinned = pins.writes.iter_mut().map(ViewMut::from);
        for view in self.writes.into_iter().chain(pinned) {
            lacking.cover(View::from(&view), Access::Write);
            stream.writes(view)?;
        }
        lacking.require_covered()?;
        graph.pool.0.awake(|state| {
            state.arena.write_on(stream)?;
            // SAFETY: both handles are live. By G2 and G3 all that the work touches is
            // live, ordered and outlived.
            unsafe { graphs_of(stream)?.launch(graph.raw, stream.raw()) }
        })
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: the graph is live, and is not used again. A drop has nobody to report to.
        let _ =
            graphs_of(&self.pool.0.stream).map(|graphs| unsafe { graphs.destroy_graph(self.raw) });
        self.pool.0.forget_graph(self.reach);
    }
}

debug_as!(Graph, |it| "Graph({})", it.raw.0);

debug_as!(Launch<'_>, |it| "Launch({:?} on {:?})", it.graph, it.stream);

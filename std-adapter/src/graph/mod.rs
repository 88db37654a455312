//! Capture scopes, and the pools that their graphs share.
//!
//! G1. A pool captures on a stream of its own, which never runs work. Its line has no
//!     handle and reads as finished, so no event is recorded on it and nobody waits for
//!     it. Every call that is not meant for capture refuses it.
//! G2. A temporary is a buffer whose home is that stream. It can be used only there, by
//!     the thread whose capture is open. A pool's launches run one after another.
//! G3. Any other memory that captured work uses is noted, and its uses are untouched.
//!     A launch must be given all of it, and orders and records the uses then.
//! G4. Nobody waits for the whole device while a capture is open.

mod arena;
mod footprint;
mod gate;
mod launch;

pub(crate) use footprint::Access;
pub(crate) use gate::Gate;
pub use launch::{Graph, Launch};

use crate::buffer::Memory;
use crate::request::Flags;
use crate::stream::Origin;
use crate::sync::{Mutex, MutexGuard, thread};
use crate::uses::Uses;
use crate::wakers::Hushed;
use crate::{Budget, Buffer, Device, Error, Request, Stream, View};
use arena::Arena;
use footprint::Footprint;
use std::fmt;
use std::sync::{Arc, Weak};
use stowmem_core::backend::{Graphs, RawGraph};

/// Memory for the temporaries of graphs that never run together, so that they cost
/// their maximum and not their sum. Clones are handles to the same pool.
///
/// ```
/// use stowmem::{Device, GraphPool, MIB, host::Host};
/// let device = Device::new(Host::new())?;
/// let stream = device.new_stream()?;
/// let mut output = stream.alloc(MIB)?;
///
/// let graph = GraphPool::new(&device)?.capture(|stream| {
///     let mut temporary = stream.alloc(MIB)?;
///     stream.fill(&mut temporary, 7)?;
///     stream.copy(&mut output, &temporary)
/// })?;
/// graph.on(&stream).writes(&mut output).launch()?;
/// assert_eq!(output.as_slice::<u8>()?[0], 7);
/// # Ok::<(), stowmem::Error>(())
/// ```
#[derive(Clone)]
pub struct GraphPool(Arc<PoolInner>);

pub(crate) struct PoolInner {
    stream: Stream,
    /// Taken before any lock of the device's.
    state: Mutex<State>,
}

struct State {
    arena: Arena,
    /// That of each live graph.
    reaches: Vec<u64>,
    open: Option<Open>,
}

/// The capture under way.
struct Open {
    thread: thread::ThreadId,
    reach: u64,
    footprint: Footprint,
}

const STRAY_TEMPORARY: Error =
    Error::InvalidArgument("a graph's temporary can be used only in a capture of its pool");

fn graphs_of(stream: &Stream) -> Result<&dyn Graphs, Error> {
    let backend = stream.backend();
    let graphs = backend.graphs().filter(|_| backend.copies().is_some());
    graphs.ok_or(Error::Unsupported("graph capture"))
}

impl PoolInner {
    fn state(&self) -> Hushed<MutexGuard<'_, State>> {
        Hushed::new(self.state.lock())
    }
}

impl State {
    fn shrink(&mut self) {
        let open = self.open.as_ref().map(|open| open.reach);
        let reach = self.reaches.iter().copied().chain(open).max();
        // What can't be given back now stays the pool's, until the pool is dropped.
        let _ = self.arena.shrink(reach.unwrap_or(0));
    }
}

impl GraphPool {
    /// A pool that holds nothing yet. Its memory is tagged `graphs`.
    ///
    /// # Errors
    /// [`Error::Unsupported`] on a backend that can't capture, or as [`Device::new_stream`].
    pub fn new(device: &Device) -> Result<Self, Error> {
        Self::charged_to(device, None)
    }

    /// As [`GraphPool::new`], with its memory charged to `budget`.
    ///
    /// # Errors
    /// As [`GraphPool::new`], or [`Error::InvalidArgument`] if the budget is not nested in the device's.
    pub fn with_budget(device: &Device, budget: &Budget) -> Result<Self, Error> {
        Self::charged_to(device, Some(budget))
    }

    fn charged_to(device: &Device, budget: Option<&Budget>) -> Result<Self, Error> {
        graphs_of(&device.0)?;
        let arena = Arena::new(device.new_stream()?, budget)?;
        let stream = device.make_stream(Origin::Graph, 0)?;
        stream.line().set_handle(None);
        stream.line().note_finished(u64::MAX);
        let pool = Arc::new(PoolInner {
            stream,
            state: Mutex::new(State {
                arena,
                reaches: Vec::new(),
                open: None,
            }),
        });
        pool.stream
            .0
            .graph_pool
            .get_or_init(|| Arc::downgrade(&pool));
        Ok(Self(pool))
    }

    /// The device whose memory it is.
    pub fn device(&self) -> Device {
        self.0.stream.device()
    }

    /// The bytes that it holds for its graphs.
    pub fn held_bytes(&self) -> u64 {
        self.0.state().arena.held_bytes()
    }

    /// Captures what `work` queues on the stream that it is given, in place of running it.
    ///
    /// This first waits for the work on freed memory, since nothing waits or spills inside.
    /// There the stream allocates, fills, copies, and takes your own work by
    /// [`Stream::reads`], [`Stream::writes`] and [`Stream::raw`], on this thread alone.
    /// Its other calls give [`Error::Capturing`]. No error of ours spoils the capture.
    ///
    /// What it allocates is a temporary in this pool, which only captured work can
    /// use, unless the request is [long-lived](Request::long_lived): that gives an ordinary buffer.
    ///
    /// # Errors
    /// That of `work`, [`Error::Capturing`] if the pool has a capture open, or the
    /// backend's. Then, as after a panic, the pool holds no more than it did.
    pub fn capture<E: From<Error>>(
        &self,
        work: impl FnOnce(&Stream) -> Result<(), E>,
    ) -> Result<Graph, E> {
        let mut scope = Scope::begin(self)?;
        work(&self.0.stream)?;
        let raw = scope.end()?;
        let mut state = self.0.state();
        let open = state
            .open
            .as_mut()
            .expect("the scope is open until it is dropped");
        let (reach, footprint) = (open.reach, std::mem::take(&mut open.footprint));
        state.reaches.push(reach);
        Ok(Graph {
            pool: self.clone(),
            raw,
            reach,
            footprint,
        })
    }
}

/// Has a pool's capture open, and aborts it unless it has been ended.
struct Scope<'a> {
    pool: &'a PoolInner,
    is_capturing: bool,
}

impl<'a> Scope<'a> {
    fn begin(GraphPool(pool): &'a GraphPool) -> Result<Self, Error> {
        let stream = &pool.stream;
        stream.device().finish_freed()?;
        let mut state = pool.state();
        if state.open.is_some() {
            return Err(Error::Capturing);
        }
        state.open = Some(Open {
            thread: thread::current().id(),
            reach: 0,
            footprint: Footprint::default(),
        });
        drop(state);
        stream.line().gate.enter();
        let mut scope = Self {
            pool,
            is_capturing: false,
        };
        // SAFETY: the stream is the pool's, and alive.
        unsafe { graphs_of(stream)?.begin_capture(stream.raw()) }?;
        scope.is_capturing = true;
        Ok(scope)
    }

    fn end(&mut self) -> Result<RawGraph, Error> {
        self.is_capturing = false;
        let stream = &self.pool.stream;
        // SAFETY: the stream is the pool's, and alive.
        unsafe { graphs_of(stream)?.end_capture(stream.raw()) }
    }
}

impl Drop for Scope<'_> {
    fn drop(&mut self) {
        if self.is_capturing
            && let Ok(raw) = self.end()
        {
            // SAFETY: the graph was just made, and nobody has it. The abort's cause is the error to report.
            let _ = graphs_of(&self.pool.stream).map(|graphs| unsafe { graphs.destroy_graph(raw) });
        }
        self.pool.stream.line().gate.leave();
        let mut state = self.pool.state();
        state.open = None;
        state.shrink();
    }
}

impl Device {
    /// Waits for the work on all freed memory, so that any of it can be had with no wait.
    fn finish_freed(&self) -> Result<(), Error> {
        let mut central = self.shared().central.lock();
        central.drain_caches();
        central.reap();
        let fences = central.unfinished();
        drop(central);
        (fences.iter()).try_for_each(|fence| self.shared().wait(fence, None))
    }
}

impl Stream {
    /// Whether this is the stream that some pool captures on.
    #[inline]
    pub(crate) fn is_for_capture(&self) -> bool {
        matches!(self.0.origin, Origin::Graph)
    }

    fn graph_pool(&self) -> Option<Arc<PoolInner>> {
        self.0.graph_pool.get().and_then(Weak::upgrade)
    }

    fn in_capture<T>(
        &self,
        section: impl FnOnce(&mut Arena, &mut Open) -> Result<T, Error>,
    ) -> Result<T, Error> {
        let stray = Error::InvalidArgument(
            "a capture's stream can be used only inside the capture, and on its thread",
        );
        let pool = self.graph_pool().ok_or(stray)?;
        let State { arena, open, .. } = &mut *pool.state();
        let open = open
            .as_mut()
            .filter(|open| open.thread == thread::current().id());
        section(arena, open.ok_or(stray)?)
    }

    pub(crate) fn alloc_in_capture(&self, request: &Request<'_>) -> Result<Buffer, Error> {
        let mut buffer = self.in_capture(|arena, open| {
            let len = request.len();
            if len == 0 || request.block.is_long_lived() {
                let mut request = request.never_block().or_budget(arena.budget.as_ref());
                request.flags.remove(Flags::ZEROED);
                return arena.home.alloc(request);
            }
            let block = arena.alloc(len, request.block.alignment())?;
            open.reach = open
                .reach
                .max(arena.reach_of(block.address(), block.size()));
            let memory = Memory {
                block,
                len,
                class: None,
            };
            let temporary = Buffer::new(self.clone(), Some(memory), None);
            // With a second user, its free leaves the fast path, and finds `put_temporary`.
            temporary.record_use(&arena.home);
            Ok(temporary)
        })?;
        if request.flags.contains(Flags::ZEROED) {
            self.fill(&mut buffer, 0)?;
        }
        Ok(buffer)
    }

    pub(crate) fn put_temporary(&self, memory: Memory) {
        // With the pool gone, so is the memory.
        if let Some(pool) = self.graph_pool() {
            let mut state = pool.state();
            state.arena.free(memory.block);
            if state.open.is_none() {
                state.shrink();
            }
        }
    }

    /// Notes that captured work uses `view`, and gives its address.
    pub(crate) fn use_in_capture(&self, view: View<'_>, access: Access) -> Result<u64, Error> {
        self.in_capture(|arena, open| {
            if view.is_empty() {
                // Nothing is touched.
            } else if view.uses.home == *self {
                open.reach = open.reach.max(arena.reach_of(view.address(), view.len()));
            } else {
                view.uses.refuse_temporary()?;
                open.footprint.add(view, access);
            }
            Ok(view.address())
        })
    }
}

impl Uses {
    #[inline]
    pub fn refuse_temporary(&self) -> Result<(), Error> {
        if self.home.is_for_capture() {
            return Err(STRAY_TEMPORARY);
        }
        Ok(())
    }
}

impl fmt::Debug for GraphPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "GraphPool({} bytes)", self.held_bytes())
    }
}

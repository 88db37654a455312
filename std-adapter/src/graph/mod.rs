//! Capture scopes, and the pools that their graphs share.
//!
//! G1. A pool captures on a stream of its own, which never runs work. Its timeline has no
//!     handle and reads as finished, so no event is recorded on it and nobody waits for
//!     it. Every call that is not meant for capture refuses it.
//! G2. A temporary is a buffer whose home is that stream. It can be used only there, by
//!     the thread whose capture is open. A pool's launches run one after another.
//! G3. Any other memory that captured work uses is noted, and its uses are untouched.
//!     A launch must be given all of it, and orders and records the uses then.
//! G4. Nobody waits for the whole device while a capture is open.

mod announced;
mod arena;
mod footprint;
mod launch;
mod sleep;

use crate::device::{Access, Capture, Flags, OUTSIDE_CAPTURE, Origin};
use crate::pool::Memory;
use crate::spill::Tiers;
use crate::sys::{Mutex, WakerDelay, thread};
use crate::timeline::Fence;
use crate::{Budget, Buffer, Device, Error, Name, Request, Stream, View};
pub use announced::AnnouncedCapture;
use arena::Arena;
use footprint::Footprint;
pub use launch::{Graph, Launch};
use std::sync::Arc;
use stowmem_core::Block;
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

struct PoolInner {
    stream: Stream,
    tag: Name,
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
#[derive(Default)]
struct Open {
    /// The one thread that may use the pool's own stream.
    thread: Option<thread::ThreadId>,
    /// Or else the caller's stream.
    announced: Option<Stream>,
    reach: u64,
    footprint: Footprint,
    /// Freed temporaries that a stream which joined the capture may still use. They are
    /// reused only by later graphs.
    held_back: Vec<Block>,
}

impl Open {
    fn announced_on(stream: &Stream) -> Self {
        Self {
            announced: Some(stream.clone()),
            ..Self::default()
        }
    }

    fn admits(&self, stream: &Stream) -> bool {
        match &self.announced {
            Some(announced) => announced == stream,
            None => stream.is_a_pools_own() && self.thread == Some(thread::current().id()),
        }
    }
}

fn graphs_of(stream: &Stream) -> Result<&dyn Graphs, Error> {
    let backend = stream.backend();
    let graphs = backend.graphs().filter(|_| backend.copies().is_some());
    graphs.ok_or(Error::Unsupported("graph capture"))
}

impl PoolInner {
    fn with_state<T>(&self, section: impl FnOnce(&mut State) -> T) -> T {
        let _delay = WakerDelay::new();
        section(&mut self.state.lock())
    }

    fn in_capture<T>(
        &self,
        stream: &Stream,
        section: impl FnOnce(&mut Arena, &mut Open) -> Result<T, Error>,
    ) -> Result<T, Error> {
        self.with_state(|State { arena, open, .. }| {
            let open = (open.as_mut()).filter(|open| open.admits(stream));
            section(arena, open.ok_or(OUTSIDE_CAPTURE)?)
        })
    }

    /// Starts a capture, once the work on freed memory has ended.
    fn open(&self, open: Open) -> Result<(), Error> {
        self.stream.pool().finish_freed()?;
        self.awake(|state| {
            if state.open.is_some() {
                return Err(Error::Capturing);
            }
            state.open = Some(open);
            Ok(())
        })?;
        self.stream.count_capture();
        Ok(())
    }

    /// Ends the open capture. If it made a graph, its memory stays until [`Self::forget_graph`].
    fn close(&self, has_graph: bool) -> Open {
        self.stream.timeline().gate.leave();
        self.with_state(|state| {
            let mut open = state.open.take().expect("a capture is open");
            (open.held_back.drain(..)).for_each(|block| state.arena.free(block));
            state.reaches.extend(has_graph.then_some(open.reach));
            state.shrink();
            open
        })
    }

    fn forget_graph(&self, reach: u64) {
        self.with_state(|state| {
            if let Some(index) = state.reaches.iter().position(|&other| other == reach) {
                state.reaches.swap_remove(index);
            }
            state.shrink();
        });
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
        Self::like(device, Request::default())
    }

    /// As [`GraphPool::new`], with its memory charged to `budget`.
    ///
    /// # Errors
    /// As [`GraphPool::new`], or [`Error::InvalidArgument`] if the budget is not nested in the device's.
    pub fn with_budget(device: &Device, budget: &Budget) -> Result<Self, Error> {
        Self::like(device, Request::default().budget(budget))
    }

    /// As [`GraphPool::new`], with the tag and the budget of `like`, if it has them. The pool
    /// [sleeps](Device::sleep) with its tag.
    ///
    /// # Errors
    /// As [`GraphPool::with_budget`], or a tag that is too long.
    pub fn like(device: &Device, like: Request<'_>) -> Result<Self, Error> {
        graphs_of(&device.0)?;
        let tag = Name::new(like.block.tag_name().unwrap_or("graphs"))?;
        let like = Request::default().tag(tag.as_str()).or_budget(like.budget);
        let arena = Arena::new(device.new_stream()?, like)?;
        let stream = device.make_stream(Origin::Graph, 0)?;
        stream.timeline().set_handle(None);
        stream.timeline().note_finished(u64::MAX);
        let pool = Arc::new(PoolInner {
            stream,
            tag,
            state: Mutex::new(State {
                arena,
                reaches: Vec::new(),
                open: None,
            }),
        });
        *pool.stream.0.capture.lock() = Some(Arc::downgrade(&pool) as _);
        Tiers::of(device.device_state())?.add_sleeper(tag, Arc::downgrade(&pool) as _);
        Ok(Self(pool))
    }

    /// The device whose memory it is.
    pub fn device(&self) -> Device {
        self.0.stream.device()
    }

    /// The bytes that it holds for its graphs; 0 while it sleeps.
    pub fn held_bytes(&self) -> u64 {
        self.0.state.lock().arena.held_bytes()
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
        // The capture has ended, and must not be aborted.
        std::mem::forget(scope);
        let Open {
            reach, footprint, ..
        } = self.0.close(true);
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
        pool.open(Open {
            thread: Some(thread::current().id()),
            ..Open::default()
        })?;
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
        self.pool.close(false);
    }
}

impl Capture for PoolInner {
    fn alloc(&self, stream: &Stream, request: &Request<'_>) -> Result<Buffer, Error> {
        let mut buffer = self.in_capture(stream, |arena, open| {
            let len = request.len();
            if len == 0 || request.block.is_long_lived() {
                let request = request.with_flags((request.flags - Flags::ZEROED) | arena::FLAGS);
                return arena
                    .home
                    .alloc(request.or_budget(arena.like.budget.as_ref()));
            }
            let block = arena.alloc(len, request.block.alignment())?;
            open.reach = open
                .reach
                .max(arena.reach_of(block.address(), block.size()));
            let temporary = Buffer::new(self.stream.clone(), Some(Memory::exact(block, len)), None);
            // With a second user, its free leaves the fast path, and comes back to this pool.
            temporary.record_use(&arena.home);
            Ok(temporary)
        })?;
        if request.flags.contains(Flags::ZEROED) {
            stream.fill(&mut buffer, 0)?;
        }
        Ok(buffer)
    }

    fn free(&self, memory: Memory, users: &[Fence]) {
        self.with_state(|state| {
            let Some(open) = &mut state.open else {
                state.arena.free(memory.block);
                return state.shrink();
            };
            let own = [
                Some(&self.stream),
                Some(&state.arena.home),
                open.announced.as_ref(),
            ];
            let is_own = |user: &Fence| own.iter().flatten().any(|it| user.is_on(it.timeline()));
            match users.iter().all(is_own) {
                true => state.arena.free(memory.block),
                false => open.held_back.push(memory.block),
            }
        });
    }

    fn note_use(&self, stream: &Stream, view: View<'_>, access: Access) -> Result<u64, Error> {
        self.in_capture(stream, |arena, open| {
            if view.is_empty() {
                // Nothing is touched.
            } else if view.tracker.home == self.stream {
                open.reach = open.reach.max(arena.reach_of(view.address(), view.len()));
            } else {
                view.tracker.refuse_temporary()?;
                open.footprint.add(view, access);
            }
            Ok(view.address())
        })
    }
}

debug_as!(GraphPool, |it| "GraphPool({} bytes)", it.held_bytes());

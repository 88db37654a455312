//! Streams: ours, and those that the caller made.

mod lifecycle;
mod list;

use crate::cache::Cache;
use crate::detour::Detours;
use crate::device::{AnyBackend, Shared};
use crate::graph::PoolInner;
use crate::line::{Fence, Line};
use crate::sync::{Mutex, QuickMutex};
use crate::{Budget, Device, Error, RawStream};
use std::any::Any;
use std::fmt;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, OnceLock, Weak};
use stowmem_core::Timeline;
use stowmem_core::backend::{StreamStatus, Streams};

/// A queue of work on a device, and the way to allocate on it.
///
/// A buffer can be used on the stream that allocated it at once, and is freed in
/// the order of the streams that used it. Clones are handles to the same stream,
/// which lives until they and its buffers are gone.
#[derive(Clone)]
pub struct Stream(pub(crate) Arc<StreamInner>);

/// Aligned so that two streams' reference counts share no cache line.
#[repr(align(128))]
pub(crate) struct StreamInner {
    pub shared: Arc<Shared>,
    pub line: Arc<Line>,
    pub cache: Arc<QuickMutex<Cache>>,
    pub detours: Detours,
    pub origin: Origin,
    /// The budget of its attached reservation.
    pub attached: Mutex<Option<Budget>>,
    pub graph_pool: OnceLock<Weak<PoolInner>>,
    raw: RawStream,
    id: u64,
    priority: i32,
    /// What keeps a stream of the caller's alive, if they adopted it.
    owner: Mutex<Option<Owner>>,
    /// `None` for the default stream, which stands for the device itself.
    device: Option<Device>,
}

type Owner = Box<dyn Any + Send + Sync>;

#[derive(Clone, Copy)]
pub(crate) enum Origin {
    Default,
    /// We made it, and destroy it.
    Ours,
    /// As `Ours`, for a graph pool to capture on.
    Graph,
    /// The caller made it. `id` tells it from later streams with the same handle.
    Foreign {
        id: u64,
    },
}

impl Stream {
    /// The backend's handle, to queue other work with: on CUDA, a `CUstream`.
    #[inline]
    pub fn raw(&self) -> RawStream {
        self.0.raw
    }

    /// A number that no other stream of the device ever has. The default stream's is 0.
    pub fn id(&self) -> u64 {
        self.0.id
    }

    /// The priority that it was made with; 0 if the caller made it.
    pub fn priority(&self) -> i32 {
        self.0.priority
    }

    /// Whether its owner may destroy it at any time.
    pub(crate) fn is_borrowed(&self) -> bool {
        matches!(self.0.origin, Origin::Foreign { .. }) && self.0.owner.lock().is_none()
    }

    /// The stream's device.
    pub fn device(&self) -> Device {
        self.0
            .device
            .clone()
            .unwrap_or_else(|| Device(self.clone()))
    }

    /// Blocks until all work queued on the stream has ended.
    ///
    /// # Errors
    /// The backend's, or [`Error::TaskPanicked`] once the work has ended.
    pub fn synchronize(&self) -> Result<(), Error> {
        self.wait_until_idle()?;
        self.line().panics.report()
    }

    pub(crate) fn wait_until_idle(&self) -> Result<(), Error> {
        crate::task::refuse_in_task()?;
        self.enter_uncaptured()?;
        let Some(streams) = self.backend().streams() else {
            return Ok(());
        };
        let epoch = self.line().advance();
        // SAFETY: the stream is live during a call that passes it.
        unsafe { streams.sync_stream(self.raw()) }?;
        self.line().note_finished(epoch);
        Ok(())
    }

    /// Starts a call that will touch the stream. The caller's own streams are
    /// refused while they are being captured, or if the handle names another by now.
    #[inline]
    pub(crate) fn enter(&self) -> Result<(), Error> {
        let id = match self.0.origin {
            Origin::Default | Origin::Ours => return Ok(()),
            Origin::Graph => return Err(Error::Capturing),
            Origin::Foreign { id } => id,
        };
        let streams = self
            .backend()
            .streams()
            .ok_or(Error::Unsupported("streams"))?;
        // SAFETY: whoever made this handle promised a live stream during calls that pass it.
        match unsafe { streams.stream_status(self.raw()) }? {
            StreamStatus::Running(now) if now == id => Ok(()),
            StreamStatus::Running(_) => Err(Error::StaleHandle),
            _ => Err(Error::Capturing),
        }
    }

    /// Starts a call that can't be captured, whoever's the stream is.
    pub(crate) fn enter_uncaptured(&self) -> Result<(), Error> {
        let (Origin::Ours, Some(streams)) = (self.0.origin, self.backend().streams()) else {
            return self.enter();
        };
        // SAFETY: the stream is ours, and alive.
        match unsafe { streams.stream_status(self.raw()) }? {
            StreamStatus::Running(_) => Ok(()),
            _ => Err(Error::Capturing),
        }
    }

    /// Makes this stream's later work come after `fence`: by a wait on the device
    /// where that is possible, or else by blocking.
    pub(crate) fn order_after(&self, fence: &Fence) -> Result<(), Error> {
        if Arc::ptr_eq(self.line(), &fence.line) || fence.line.has_finished(fence.epoch) {
            return Ok(());
        }
        if let Some(streams) = self.shares_events_with(&fence.line.backend)
            && fence
                .line
                .signal(fence.epoch, streams, self.raw())?
                .is_some()
        {
            return Ok(());
        }
        self.shared().wait(fence, None)
    }

    pub(crate) fn shares_events_with(&self, other: &AnyBackend) -> Option<&dyn Streams> {
        let family = |backend: &AnyBackend| backend.streams()?.event_family();
        let ours = self.backend();
        let shared =
            Arc::ptr_eq(ours, other) || family(ours).is_some_and(|it| Some(it) == family(other));
        ours.streams().filter(|_| shared)
    }

    #[inline]
    pub(crate) fn shared(&self) -> &Shared {
        &self.0.shared
    }

    #[inline]
    pub(crate) fn backend(&self) -> &AnyBackend {
        &self.0.shared.backend
    }

    #[inline]
    pub(crate) fn line(&self) -> &Arc<Line> {
        &self.0.line
    }

    #[inline]
    pub(crate) fn timeline(&self) -> Timeline {
        self.0.line.timeline
    }

    #[inline]
    pub(crate) fn index(&self) -> usize {
        self.timeline().index()
    }

    pub(crate) fn is_on_device_of(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0.shared, &other.0.shared)
    }
}

/// Streams are equal if one is a clone of the other.
impl PartialEq for Stream {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Stream {}

impl Hash for Stream {
    fn hash<H: Hasher>(&self, state: &mut H) {
        Arc::as_ptr(&self.0).hash(state);
    }
}

impl fmt::Debug for Stream {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Stream")
            .field("id", &self.id())
            .field("raw", &self.raw().0)
            .finish()
    }
}

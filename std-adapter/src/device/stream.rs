//! Streams: ours, and those that the caller made.

use super::{Capture, DeviceState, stream_list};
use crate::pool::{Cache, Caller, SharedPool};
use crate::sys::{AnyBackend, AtomicU32, Mutex, Ordering, SpinLock, refuse_in_task};
use crate::timeline::{Fence, StreamTimeline};
use crate::{Budget, Device, Error, Event, RawStream};
use std::any::Any;
use std::hash::{Hash, Hasher};
use std::sync::{Arc, Weak};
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
    pub device_state: Arc<DeviceState>,
    pub timeline: Arc<StreamTimeline>,
    pub cache: Arc<SpinLock<Cache>>,
    /// Relaxed: a bit only says to go and look, under the lock that guards its cause.
    pub slow_path_reasons: AtomicU32,
    pub origin: Origin,
    /// Whether its owner has made the promises of [`DeviceBuilder::trust_streams`](crate::DeviceBuilder::trust_streams).
    pub is_trusted: bool,
    /// The budget of its attached reservation.
    pub attached: Mutex<Option<Budget>>,
    /// The pool that captures on it, while [`SlowPathReasons::GRAPH`] is set.
    pub capture: Mutex<Option<Weak<dyn Capture>>>,
    pub(super) raw: RawStream,
    pub(super) id: u64,
    pub(super) priority: i32,
    /// What keeps a stream of the caller's alive, if they adopted it.
    pub(super) owner: Mutex<Option<Owner>>,
    /// `None` for the default stream, which stands for the device itself.
    pub(super) device: Option<Device>,
}

bitflags::bitflags! {
    /// Why a stream's requests leave the fast path, tested with one load.
    #[derive(Clone, Copy, Debug, PartialEq, Eq)]
    pub(crate) struct SlowPathReasons: u32 {
        /// The stream is borrowed, so the backend may have to be asked about it first.
        const BORROWED = 1;
        /// The device charges every request to a budget.
        const BUDGET = 1 << 1;
        /// The stream has a reservation attached.
        const ATTACHED = 1 << 2;
        /// The stream is a graph pool's own, or its capture has been announced to one.
        const GRAPH = 1 << 3;
        /// The device records its events.
        const RECORD = 1 << 4;
        /// The device fills new and freed memory.
        const POISON = 1 << 5;
    }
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

    /// Fails for a stream that a worker could not use later.
    pub(crate) fn refuse_borrowed(&self) -> Result<(), Error> {
        let why = "a borrowed stream can't be used after the call that passes it";
        (!self.is_borrowed())
            .then_some(())
            .ok_or(Error::InvalidArgument(why))
    }

    /// Whether its owner may destroy it at any time.
    pub(crate) fn is_borrowed(&self) -> bool {
        self.slow_path_reasons().contains(SlowPathReasons::BORROWED)
    }

    /// The stream's device.
    pub fn device(&self) -> Device {
        (self.0.device.clone()).unwrap_or_else(|| Device(self.clone()))
    }

    /// Blocks until all work queued on the stream has ended.
    ///
    /// # Errors
    /// The backend's, or [`Error::TaskPanicked`] once the work has ended.
    pub fn synchronize(&self) -> Result<(), Error> {
        self.wait_until_idle()?;
        self.timeline().panics.report()
    }

    /// Makes this stream's later work come after the event's. The host blocks only
    /// if the event is of a device that shares no events with this one.
    ///
    /// # Errors
    /// [`Error::Capturing`], or the backend's.
    pub fn wait_event(&self, event: &Event) -> Result<(), Error> {
        self.enter_uncaptured()?;
        match self.shares_events_with(&event.backend).zip(event.raw()) {
            // SAFETY: the event is live, and so is a stream during a call that passes it.
            Some((streams, raw)) => unsafe { streams.wait_event(self.raw(), raw) },
            None => event.synchronize(),
        }
    }

    /// Makes this stream's later work come after all that is queued on `other` so
    /// far. The host blocks only if their devices share no events.
    ///
    /// # Errors
    /// [`Error::Capturing`], or the backend's.
    pub fn wait_stream(&self, other: &Self) -> Result<(), Error> {
        if self == other {
            return Ok(());
        }
        self.enter_uncaptured()?;
        other.enter_uncaptured()?;
        let epoch = other.timeline().close(Some(other.raw()))?;
        self.order_after(&Fence::at(other.timeline(), epoch))
    }

    /// Whether all work queued on the stream has ended. Never blocks.
    ///
    /// # Errors
    /// [`Error::Capturing`], or the backend's.
    pub fn is_idle(&self) -> Result<bool, Error> {
        self.enter_uncaptured()?;
        let Some(streams) = self.backend().streams() else {
            return Ok(true);
        };
        // SAFETY: the stream is live during a call that passes it.
        unsafe { streams.query_stream(self.raw()) }
    }

    /// Makes this the stream that [`Device::current_stream`] gives on this thread.
    /// That doesn't keep it alive.
    pub fn make_current(&self) {
        stream_list::make_current(self);
    }

    pub(crate) fn wait_until_idle(&self) -> Result<(), Error> {
        refuse_in_task()?;
        self.enter_uncaptured()?;
        self.timeline().sync(self.raw())
    }

    /// Starts a call that will touch the stream. A borrowed one is refused while it is being
    /// captured, or if its handle names another by now, unless it is trusted to be neither.
    #[inline]
    pub(crate) fn enter(&self) -> Result<(), Error> {
        let is_vouched_for = || self.0.is_trusted && !self.timeline().gate.has_captures();
        if self.is_for_capture() || (self.is_borrowed() && !is_vouched_for()) {
            return self.enter_uncaptured();
        }
        Ok(())
    }

    /// Starts a call that can't be captured, whoever's the stream is.
    #[inline(never)]
    pub(crate) fn enter_uncaptured(&self) -> Result<(), Error> {
        let (id, streams) = match (self.0.origin, self.backend().streams()) {
            _ if self.is_for_capture() => return Err(Error::Capturing),
            (Origin::Default, _) | (_, None) => return Ok(()),
            (Origin::Foreign { id }, Some(streams)) if !self.0.is_trusted => (Some(id), streams),
            (_, Some(streams)) => (None, streams),
        };
        // SAFETY: the stream is ours, or whoever made this handle promised a live one during calls that pass it.
        match unsafe { streams.stream_status(self.raw()) }? {
            StreamStatus::Running(now) if id.is_none_or(|id| id == now) => Ok(()),
            StreamStatus::Running(_) => Err(Error::StaleHandle),
            _ => Err(Error::Capturing),
        }
    }

    /// Makes this stream's later work come after `fence`: by a wait on the device
    /// where that is possible, or else by blocking.
    pub(crate) fn order_after(&self, fence: &Fence) -> Result<(), Error> {
        if fence.is_on(self.timeline()) || fence.has_finished() {
            return Ok(());
        }
        if let Some(streams) = self.shares_events_with(&fence.timeline.backend)
            && let Some(_) = fence
                .timeline
                .signal(fence.epoch, None, (streams, self.raw()))?
        {
            return Ok(());
        }
        self.pool().wait(fence, None)
    }

    pub(crate) fn shares_events_with(&self, other: &AnyBackend) -> Option<&dyn Streams> {
        let family = |backend: &AnyBackend| backend.streams()?.event_family();
        let ours = self.backend();
        let shared =
            Arc::ptr_eq(ours, other) || family(ours).is_some_and(|it| Some(it) == family(other));
        ours.streams().filter(|_| shared)
    }

    #[inline]
    pub(crate) fn device_state(&self) -> &DeviceState {
        &self.0.device_state
    }

    #[inline]
    pub(crate) fn backend(&self) -> &AnyBackend {
        &self.0.device_state.backend
    }

    #[inline]
    pub(crate) fn timeline(&self) -> &Arc<StreamTimeline> {
        &self.0.timeline
    }

    #[inline]
    pub(crate) fn timeline_id(&self) -> Timeline {
        self.0.timeline.id
    }

    #[inline]
    pub(crate) fn pool(&self) -> &SharedPool {
        &self.0.device_state.pool
    }

    pub(super) fn streams(&self) -> Result<&dyn Streams, Error> {
        (self.backend().streams()).ok_or(Error::Unsupported("streams"))
    }

    pub(crate) fn toggle(&self, reason: SlowPathReasons) {
        (self.0.slow_path_reasons).fetch_xor(reason.bits(), Ordering::Relaxed);
    }

    pub(crate) fn as_caller(&self) -> Caller {
        let (timeline, raw) = (self.timeline_id(), self.raw());
        Caller { timeline, raw }
    }

    #[inline]
    pub(crate) fn slow_path_reasons(&self) -> SlowPathReasons {
        SlowPathReasons::from_bits_retain(self.0.slow_path_reasons.load(Ordering::Relaxed))
    }

    /// Whether some pool takes what is allocated and used on it.
    #[inline]
    pub(crate) fn is_for_capture(&self) -> bool {
        self.slow_path_reasons().contains(SlowPathReasons::GRAPH)
    }

    /// Lets events be recorded on it again at any time, if we keep it alive.
    pub(crate) fn resume_events(&self) {
        let owner = self.0.owner.lock();
        if matches!(self.0.origin, Origin::Ours) || owner.is_some() {
            self.timeline().set_handle(Some(self.raw()));
        }
    }

    /// Whether a pool made it to capture on, so that its buffers are temporaries.
    #[inline]
    pub(crate) fn is_a_pools_own(&self) -> bool {
        matches!(self.0.origin, Origin::Graph)
    }

    #[inline]
    pub(crate) fn require_same_device(&self, other: &Self) -> Result<(), Error> {
        (self.is_on_device_of(other).then_some(())).ok_or(Error::ForeignHandle)
    }

    pub(crate) fn is_on_device_of(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0.device_state, &other.0.device_state)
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

debug_as!(
    Stream,
    |it| "Stream {{ id: {}, raw: {} }}",
    it.id(),
    it.raw().0
);

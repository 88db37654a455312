//! The handles that users hold, and the path of a request.

mod access;
mod access_tracker;
mod allocate;
mod buffer;
mod capture;
mod event;
mod haste;
mod host_memory;
mod need;
mod observe;
mod recording;
mod request;
mod reshape;
mod shortage;
mod stake;
mod stream;
mod stream_lifecycle;
mod stream_list;
mod trim;
mod view;
mod wakefulness;

pub use stream_lifecycle::CaptureNotice;
pub(crate) use stream_lifecycle::disown;

pub(crate) use {access::*, access_tracker::*, capture::*, host_memory::*, recording::*};
pub use {buffer::Buffer, event::Event, host_memory::Plain, observe::StatsScope};
pub(crate) use {haste::hurrying, wakefulness::*};
pub(crate) use {need::*, request::*, shortage::*, stake::Stake, stream::*, view::*};
pub use {request::Request, shortage::Shortage, stream::Stream, view::View, view::ViewMut};

use crate::pool::SharedPool;
use crate::record::Recorder;
use crate::sys::{AddressMap, AnyBackend, AtomicU32, AtomicU64, Mutex, Workers};
use crate::{Budget, Error, Limit};
use std::sync::Arc;
use stowmem_core::{Growing, Heap};

/// One backend's memory, and the streams that use it.
///
/// Clones are handles to the same device, and any thread may use one. The memory
/// goes back to the backend when the last handle, stream and buffer are gone.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct Device(pub(crate) Stream);

/// What every stream of a device refers to.
pub(crate) struct DeviceState {
    pub pool: SharedPool,
    pub backend: AnyBackend,
    /// Bounds the bytes held from the backend.
    pub held: Budget,
    /// Is charged for each request that names no budget.
    pub budget: Option<Budget>,
    held_stake: Mutex<Option<Arc<Stake>>>,
    /// A budget whose other holders take their memory from the same backend.
    shares_backend_under: Option<Budget>,
    reclaimers: Mutex<Reclaimers>,
    pub has_handler: bool,
    /// How many workers are evicting for waiters. Relaxed: one counts itself before it looks at
    /// memory, and whoever loosens some looks here after taking the lock that guards it.
    watchers: Arc<AtomicU32>,
    /// How many spillable buffers have left the device. Raised with release once one's memory
    /// has been freed, and loaded with acquire before a request that may need it.
    pub departures: Arc<AtomicU64>,
    /// How many times it has evicted. It only steers a search, so loom need not know of it.
    pub evictions: std::sync::atomic::AtomicU64,
    pub poison: bool,
    pub trusts_streams: bool,
    pub workers: Workers,
    pub recorder: Option<Recorder>,
    /// Buffers in raw form. Each keeps its device alive until it is taken back.
    pub parked: Mutex<AddressMap<Buffer>>,
    host: Mutex<Option<Device>>,
    /// Holds all the pools of host memory: that one, and the host tier.
    pub host_budget: Budget,
}

impl DeviceState {
    /// With every setting at its default, and no recording.
    pub fn new(backend: AnyBackend, heap: Heap<Growing>, held: Budget) -> Self {
        Self {
            pool: SharedPool::new(heap, backend.clone(), held.clone()),
            backend,
            held,
            budget: None,
            held_stake: Mutex::default(),
            shares_backend_under: None,
            reclaimers: Mutex::new(built_in_reclaimers()),
            has_handler: false,
            watchers: Arc::default(),
            departures: Arc::default(),
            evictions: 0.into(),
            poison: false,
            trusts_streams: false,
            workers: Workers::default(),
            recorder: None,
            parked: Mutex::default(),
            host: Mutex::default(),
            host_budget: Budget::new("host memory", Limit::Unlimited).expect("the name is short"),
        }
    }

    /// The most that the device could hand out now, if nothing were live.
    pub fn ceiling_bytes(&self) -> u64 {
        let by_budget = (self.held.used_bytes()).saturating_add(self.held.headroom_bytes());
        by_budget.min(self.backend.capacity().unwrap_or(u64::MAX))
    }

    pub fn handed_out_bytes(&self) -> u64 {
        (self.pool).with_pool(|pool| pool.stats().handed_out_bytes.current)
    }
}

impl Device {
    /// The backend's default stream.
    pub fn default_stream(&self) -> &Stream {
        &self.0
    }

    /// The size of the backend's whole memory, if it is known. Limits may allow less.
    pub fn capacity(&self) -> Option<u64> {
        self.device_state().backend.capacity()
    }

    /// The unit in which a backend with pages gives memory, and so in which limits fill.
    pub fn page_size(&self) -> Option<u64> {
        Some(self.device_state().backend.pages()?.page_size())
    }

    /// The budget that bounds the bytes held from the backend. Its limit can be
    /// changed at any time; lowering it gives memory back as [`Device::trim`] does.
    pub fn held_budget(&self) -> &Budget {
        &self.device_state().held
    }

    /// Blocks until all work queued on the device has ended.
    ///
    /// # Errors
    /// The backend's, or [`Error::TaskPanicked`] once the work has ended.
    pub fn synchronize(&self) -> Result<(), Error> {
        let fences = self.pool().with_timelines(|all| all.fences_from(0));
        self.pool().synchronize()?;
        self.report_panics(&fences)
    }

    pub(crate) fn device_state(&self) -> &DeviceState {
        self.0.device_state()
    }

    pub(crate) fn pool(&self) -> &SharedPool {
        self.0.pool()
    }
}

debug_as!(
    Device,
    |it| "Device {{ held_bytes: {}, .. }}",
    it.held_budget().used_bytes()
);

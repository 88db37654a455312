//! A device's settings.

use crate::device::{DeviceState, FREED_POISON, Handler, NEW_POISON, Step};
use crate::spill::{SpillSettings, Tiers};
use crate::sys::AnyBackend;
use crate::{Backend, Budget, Device, Error, Limit, Recording, Shortage};
use std::sync::Arc;
use stowmem_core::backend::Capabilities;
use stowmem_core::{Growing, Heap};

/// The settings of a [`Device`] that is yet to be built.
#[must_use]
pub struct DeviceBuilder {
    backend: AnyBackend,
    heap: Heap<Growing>,
    limit: Limit,
    within: Option<Budget>,
    budget: Option<Budget>,
    handler: Option<Handler>,
    pub(crate) spill: SpillSettings,
    recording: Option<Recording>,
    poison: bool,
    trusts_streams: bool,
}

impl Device {
    /// A device with the default settings.
    ///
    /// # Errors
    /// As [`DeviceBuilder::build`].
    pub fn new(backend: impl Backend + Send + Sync + 'static) -> Result<Self, Error> {
        Self::builder(backend).build()
    }

    /// Starts on a device with other settings. To keep a handle to the backend, pass an `Arc` of it.
    pub fn builder(backend: impl Backend + Send + Sync + 'static) -> DeviceBuilder {
        DeviceBuilder::new(Arc::new(backend))
    }
}

impl DeviceBuilder {
    pub(crate) fn new(backend: AnyBackend) -> Self {
        Self {
            backend,
            heap: Heap::new(),
            limit: Limit::Unlimited,
            within: None,
            budget: None,
            handler: None,
            spill: SpillSettings::default(),
            recording: None,
            poison: false,
            trusts_streams: false,
        }
    }

    /// Bounds the bytes held from the backend, under a budget named `device`.
    /// They are taken in whole [pages](Device::page_size), 2 MiB by default, so a part of one is
    /// never used, and [`DeviceBuilder::build`] refuses a limit that is under one, but for 0.
    pub fn limit(mut self, limit: impl Into<Limit>) -> Self {
        self.limit = limit.into();
        self
    }

    /// Also charges the bytes held from the backend to `budget`, which other devices may share.
    pub fn held_within(mut self, budget: &Budget) -> Self {
        self.within = Some(budget.clone());
        self
    }

    /// Bounds the bytes handed out: each buffer's length, rounded up to 256, is
    /// charged to `budget`. A request's own budget must then be nested in it.
    pub fn budget(mut self, budget: &Budget) -> Self {
        self.budget = Some(budget.clone());
        self
    }

    /// How far the memory held may pass the peak of live bytes before idle
    /// memory is moved in place of growing. Less costs driver calls, at every step of a workload.
    ///
    /// By default it is 8 while the peak is rising. A workload that repeats then
    /// grows instead, to at most twice its peak, so that it settles and makes no more calls.
    /// Setting it also makes the pieces of backing small, which fits a little more into a full device.
    pub fn slack_percent(mut self, percent: u32) -> Self {
        self.heap = self.heap.slack_percent(percent);
        self
    }

    /// Whether to grow past the slack rather than make one stream wait for another.
    /// That is the default: such a wait saves memory, but beside a collective it can hang.
    pub fn wait_only_when_full(mut self, yes: bool) -> Self {
        self.heap = self.heap.wait_only_when_full(yes);
        self
    }

    /// The least size of the regions that smaller buffers share, on a backend with no pages. The
    /// default is 2 MiB, and they grow with the heap. More costs memory, and saves driver calls.
    pub fn region_bytes(mut self, bytes: u64) -> Self {
        self.heap = self.heap.region_bytes(bytes);
        self
    }

    /// Whether every buffer has [a region to itself](crate::Request::own_region), for an
    /// interface whose buffers can't be parts of one another.
    pub fn own_regions(mut self, yes: bool) -> Self {
        self.heap = self.heap.own_regions(yes);
        self
    }

    /// Stops asking the backend about [borrowed](Device::borrow_stream) streams at each call, which on
    /// CUDA costs several times as much as the allocation. These are the promises that PyTorch relies on.
    ///
    /// # Safety
    /// A borrowed stream lives until the memory that it allocated has been freed, and the work on that
    /// has ended. It is captured only while that is [announced](Device::announce_capture).
    pub unsafe fn trust_streams(mut self) -> Self {
        self.trusts_streams = true;

        self
    }

    /// Calls `handler` when a request has run out of all other ways to be served.
    /// If it returns true, having freed something, the request is tried again, at
    /// most [`Shortage::MAX_ATTEMPTS`] times.
    ///
    /// No lock is held, so it may allocate, free and wait for other threads. Its
    /// own requests don't call it again.
    pub fn on_shortage(
        mut self,
        handler: impl Fn(&Shortage) -> bool + Send + Sync + 'static,
    ) -> Self {
        self.handler = Some(Handler(Box::new(handler)));
        self
    }

    /// Lets spillable buffers move to host memory, which is pinned on CUDA. At most
    /// `limit` bytes of it are held, under a budget named `host tier`.
    pub fn spill_to_host(mut self, limit: impl Into<Limit>) -> Self {
        self.spill.host = Some(limit.into());
        self
    }

    /// Lets spillable buffers move to a private scratch file in `dir`, when there is
    /// no room for them in host memory. It is made by [`DeviceBuilder::build`].
    #[cfg(feature = "files")]
    pub fn spill_to_dir(mut self, dir: impl Into<std::path::PathBuf>) -> Self {
        let dir = dir.into();
        self.spill.file = Some(Box::new(|| {
            Ok(Box::new(stowmem_host::SwapSpace::create(dir)?))
        }));
        self
    }

    /// As [`DeviceBuilder::spill_to_dir`], with a space that you made, and may share between devices.
    #[cfg(feature = "files")]
    pub fn spill_to_space(mut self, space: stowmem_host::SwapSpace) -> Self {
        self.spill.file = Some(Box::new(|| Ok(Box::new(space))));
        self
    }

    /// Bounds the bytes in the scratch file, under a budget named `file tier`. Each
    /// buffer's length is rounded up to 4 KiB.
    #[cfg(feature = "files")]
    pub fn spill_file_limit(mut self, limit: impl Into<Limit>) -> Self {
        self.spill.file_limit = Some(limit.into());
        self
    }

    /// What [`DeviceBuilder::poison`] fills new memory with: NaN in every IEEE format, and -1.
    pub const NEW_POISON: u8 = NEW_POISON;
    /// What it fills freed memory with: NaN as `f16`, and about -1.7e38 as `f32` or `bf16`.
    pub const FREED_POISON: u8 = FREED_POISON;

    /// Whether to fill each buffer when it is allocated and when it is freed, so that a
    /// read of memory that was never written, or is gone, shows in the results. It is for
    /// debugging: every request leaves the fast path, and a free may block.
    ///
    /// A sparse buffer is filled as it is backed. The bytes that a resize adds, a graph's
    /// temporaries and the single pieces of a stack or class pool are not filled, nor is
    /// the new memory of a request that may never block.
    pub fn poison(mut self, yes: bool) -> Self {
        self.poison = yes;
        self
    }

    /// Says what to record. By default the environment does: see [`Recording`].
    pub fn record(mut self, recording: Recording) -> Self {
        self.recording = Some(recording);
        self
    }

    /// Makes the device. It takes no memory until the first request.
    ///
    /// # Errors
    /// A setting that can't be honoured.
    pub fn build(self) -> Result<Device, Error> {
        // A pool's marks are on its own timelines, and would be taken for the device's.
        if self.backend.capabilities().contains(Capabilities::MARKS) {
            let why = "a device's backend can't be a pool: give it the pool's own backend";
            return Err(Error::InvalidArgument(why));
        }
        let held = match &self.within {
            Some(parent) => parent.child("device", self.limit),
            None => Budget::new("device", self.limit),
        }?;
        let pages = self.backend.pages();
        let least_bytes = pages.map_or(self.backend.granule(), |pages| pages.page_size());
        let mut lineage = std::iter::successors(Some(&held), |it| it.parent());
        if lineage.any(
            |it| matches!(it.limit(), Limit::Bytes(limit) if (1..least_bytes).contains(&limit)),
        ) {
            return Err(Error::InvalidArgument(
                "the limit is less than one of the backend's pages, so no request could be served",
            ));
        }
        let recording = self
            .recording
            .map_or_else(Recording::from_environment, Ok)?;
        let mut state = DeviceState::new(self.backend, self.heap, held);
        Tiers::install(&state, self.spill)?;
        (state.budget, state.poison) = (self.budget, self.poison);
        if let Some(handler) = self.handler {
            state.reclaimer(Step::Handler, || Ok(Arc::new(handler)))?;
            state.has_handler = true;
        }
        state.trusts_streams = self.trusts_streams;

        state.recorder = recording.start()?;
        Device::around(state)
    }
}

debug_as!(
    DeviceBuilder,
    |it| "DeviceBuilder {{ limit: {:?}, .. }}",
    it.limit
);

//! A device's settings.

use crate::central::CentralLock;
use crate::device::{AnyBackend, Shared};
use crate::shortage::Handler;
use crate::spill::{SpillSettings, Tiers};
use crate::sync::Mutex;
use crate::workers::Workers;
use crate::{Budget, Device, Error, Limit, Recording, Shortage, Stream};
use std::fmt;
use std::sync::Arc;
use stowmem_core::backend::Capabilities;
use stowmem_core::{Budgets, Growing, Heap, Pool};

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
    pub(crate) poison: bool,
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
    /// memory is moved in place of growing. The default is 8; less costs driver calls.
    pub fn slack_percent(mut self, percent: u32) -> Self {
        self.heap = self.heap.slack_percent(percent);
        self
    }

    /// Whether to grow past the slack rather than make one stream wait for another.
    /// That holds more memory, and never spoils overlap while the device has room.
    pub fn wait_only_when_full(mut self, yes: bool) -> Self {
        self.heap = self.heap.wait_only_when_full(yes);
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
        self.handler = Some(Box::new(handler));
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
            return Err(Error::InvalidArgument(
                "a device's backend can't be a pool: give it the pool's own backend",
            ));
        }
        let page_size = self.backend.pages().map_or(1, |pages| pages.page_size());
        if matches!(self.limit, Limit::Bytes(limit) if (1..page_size).contains(&limit)) {
            return Err(Error::InvalidArgument(
                "the limit is less than one of the backend's pages, so no request could be served",
            ));
        }
        let held = match &self.within {
            Some(parent) => parent.child("device", self.limit),
            None => Budget::new("device", self.limit),
        }?;
        let recording = self
            .recording
            .map_or_else(Recording::from_environment, Ok)?;
        let pool = Pool::with_budgets(self.heap, self.backend.clone(), Budgets::held(held.clone()));
        let workers = Workers::default();
        let shared = Shared {
            central: CentralLock::new(pool),
            tiers: Tiers::new(&self.backend, self.spill, &workers)?,
            workers,
            backend: self.backend,
            held,
            budget: self.budget,
            handler: self.handler,
            poison: self.poison,
            recorder: recording.start()?,
            parked: Mutex::default(),
            lenders: Mutex::default(),
            host: Mutex::default(),
        };
        Stream::default_of(Arc::new(shared)).map(Device)
    }
}

impl fmt::Debug for DeviceBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("DeviceBuilder")
            .field("limit", &self.limit)
            .finish_non_exhaustive()
    }
}

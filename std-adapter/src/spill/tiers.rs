//! A device's lower tiers, and what each owner is charged in them.

use super::carry::Space;
use super::lanes::Lanes;
use super::registry::{Registry, Tier};
use super::trash::Trash;
use crate::device::AnyBackend;
use crate::host_memory::HostMemory;
use crate::sync::{AtomicU64, Mutex, Ordering, Turns};
use crate::workers::Workers;
use crate::{Budget, Device, DeviceBuilder, Error, Limit};
use std::fmt;
use std::sync::{Arc, Weak};

type OpenSpace = Box<dyn FnOnce() -> Result<Box<dyn Space>, Error> + Send + Sync>;

#[derive(Default)]
pub(crate) struct SpillSettings {
    host: Option<Limit>,
    pub(super) file: Option<OpenSpace>,
    pub(super) file_limit: Option<Limit>,
}

impl DeviceBuilder {
    /// Lets spillable buffers move to host memory, which is pinned on CUDA. At most
    /// `limit` bytes of it are held, under a budget named `host tier`.
    pub fn spill_to_host(mut self, limit: impl Into<Limit>) -> Self {
        self.spill.host = Some(limit.into());
        self
    }
}

pub(crate) struct Tiers {
    pub(super) registry: Arc<Registry>,
    pub(super) host: Option<Device>,
    pub(super) file: Option<Box<dyn Space>>,
    /// Owns the buffers that have no budget. All other owners are nested in it.
    everyone: SpillOwner,
    owners: Mutex<Vec<Weak<Owner>>>,
    /// Buffers keep these alive, since streams keep the device alive.
    pub(super) lanes: Mutex<Weak<Lanes>>,
    pub trash: Arc<Trash>,
    /// Counts pins. Relaxed, and a count may be lost: it only ranks victims.
    clock: AtomicU64,
}

impl Tiers {
    pub fn new(
        backend: &AnyBackend,
        settings: SpillSettings,
        workers: &Workers,
    ) -> Result<Self, Error> {
        if settings.file.is_none() && settings.file_limit.is_some() {
            return Err(Error::InvalidArgument(
                "the file tier has a limit, but no directory",
            ));
        }
        let host = |limit| {
            Device::builder(HostMemory::of(backend)?)
                .held_within(&Budget::new("host tier", limit)?)
                .record(crate::Recording::off())
                .build()
        };
        Ok(Self {
            registry: Arc::default(),
            host: settings.host.map(host).transpose()?,
            file: settings.file.map(|open| open()).transpose()?,
            everyone: SpillOwner(Arc::new(Owner {
                device: None,
                host: Budget::new("host tier", Limit::Unlimited)?,
                file: Budget::new("file tier", settings.file_limit.unwrap_or(Limit::Unlimited))?,
                parent: None,
                turns: Turns::new(),
            })),
            owners: Mutex::default(),
            lanes: Mutex::default(),
            trash: Trash::new(workers.clone()),
            clock: AtomicU64::new(0),
        })
    }

    #[inline]
    pub(super) fn now(&self) -> u64 {
        self.clock.load(Ordering::Relaxed)
    }

    #[inline]
    pub(super) fn tick(&self) -> u64 {
        let now = self.now() + 1;
        self.clock.store(now, Ordering::Relaxed);
        now
    }

    pub(super) fn owner(&self, budget: Option<&Budget>) -> Result<SpillOwner, Error> {
        let Some(budget) = budget else {
            return Ok(self.everyone.clone());
        };
        let parent = self.owner(budget.parent())?;
        let mut owners = self.owners.lock();
        owners.retain(|owner| owner.strong_count() > 0);
        let mut known = owners.iter().filter_map(Weak::upgrade);
        if let Some(owner) = known.find(|owner| owner.device.as_ref() == Some(budget)) {
            return Ok(SpillOwner(owner));
        }
        let below = |above: &Budget| above.child(budget.name().as_str(), Limit::Unlimited);
        let owner = Arc::new(Owner {
            device: Some(budget.clone()),
            host: below(&parent.0.host)?,
            file: below(&parent.0.file)?,
            parent: Some(parent),
            turns: Turns::new(),
        });
        owners.push(Arc::downgrade(&owner));
        Ok(SpillOwner(owner))
    }
}

impl Drop for Tiers {
    fn drop(&mut self) {
        self.trash.empty();
    }
}

pub(super) struct Owner {
    pub device: Option<Budget>,
    pub host: Budget,
    pub file: Budget,
    parent: Option<SpillOwner>,
    /// Shared by the groups that are being brought in, its own and those nested in it, and
    /// taken alone by one that its budget refused beside others. A parent's is taken first.
    pub turns: Turns,
}

/// What one budget's spillable buffers are charged in each tier.
///
/// The lower tiers' budgets have its name and nesting, and start with no limit.
/// A limit that you set lasts while this value, or a buffer of the owner, lives.
#[derive(Clone)]
pub struct SpillOwner(pub(super) Arc<Owner>);

impl SpillOwner {
    /// The budget that the owner's copies in host memory are charged to.
    pub fn host_budget(&self) -> &Budget {
        &self.0.host
    }

    /// The budget that its copies in the scratch file are charged to.
    pub fn file_budget(&self) -> &Budget {
        &self.0.file
    }

    /// Itself, and then those that it is nested in.
    pub(super) fn lineage(&self) -> impl Iterator<Item = &Owner> {
        std::iter::successors(Some(self), |owner| owner.0.parent.as_ref()).map(|owner| &*owner.0)
    }

    pub(super) fn budget(&self, tier: Tier) -> Option<&Budget> {
        match tier {
            Tier::Device => self.0.device.as_ref(),
            Tier::Host => Some(&self.0.host),
            Tier::File => Some(&self.0.file),
        }
    }
}

impl fmt::Debug for SpillOwner {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("SpillOwner")
            .field("host", &self.0.host)
            .field("file", &self.0.file)
            .finish()
    }
}

impl Device {
    /// The lower tiers' accounts of the spillable buffers that are charged to `budget`.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] if it is nested 64 deep.
    pub fn spill_owner(&self, budget: &Budget) -> Result<SpillOwner, Error> {
        self.shared().tiers.owner(Some(budget))
    }
}

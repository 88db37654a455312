//! A device's lower tiers, and what each owner is charged in them.

use super::copy_streams::CopyStreams;
use super::file_frees::FileFrees;
use super::file_io::Space;
use super::registry::{Registry, Tier};
use crate::device::{DeviceState, Step};
use crate::sys::{AtomicU64, Mutex, Ordering, Turns};
use crate::{Budget, Device, Error, Limit};
use std::sync::{Arc, Weak};

type OpenSpace = Box<dyn FnOnce() -> Result<Box<dyn Space>, Error> + Send + Sync>;

#[derive(Default)]
pub(crate) struct SpillSettings {
    pub host: Option<Limit>,
    pub file: Option<OpenSpace>,
    pub file_limit: Option<Limit>,
}

pub(crate) struct Tiers {
    pub(super) registry: Arc<Registry>,
    pub(super) host: Option<Device>,
    pub(super) file: Option<Box<dyn Space>>,
    /// Owns the buffers that have no budget. All other owners are nested in it.
    everyone: SpillOwner,
    owners: Mutex<Vec<Weak<Owner>>>,
    /// Buffers keep these alive, since streams keep the device alive.
    pub(super) copy_streams: Mutex<Weak<CopyStreams>>,
    pub file_frees: Arc<FileFrees>,
    /// Counts pins. Relaxed, and a count may be lost: it only ranks victims.
    clock: AtomicU64,
}

impl Tiers {
    /// The device's tiers, which are made with `settings` if it has none yet.
    pub fn install(device: &DeviceState, settings: SpillSettings) -> Result<Arc<Self>, Error> {
        let mut kept = device.spill_tiers.lock();
        if let Some(tiers) = kept.clone().and_then(|it| it.downcast().ok()) {
            return Ok(tiers);
        }
        let tiers = Arc::new(Self::new(device, settings)?);
        device.add_reclaimer(Step::Spilling, &tiers);
        *kept = Some(tiers.clone());
        Ok(tiers)
    }

    pub(super) fn of(device: &DeviceState) -> Result<Arc<Self>, Error> {
        Self::install(device, SpillSettings::default())
    }

    fn new(device: &DeviceState, settings: SpillSettings) -> Result<Self, Error> {
        if settings.file.is_none() && settings.file_limit.is_some() {
            let why = "the file tier has a limit, but no directory";
            return Err(Error::InvalidArgument(why));
        }
        let host = |limit| {
            device
                .new_host_pool(Budget::new("host tier", limit)?.child("device", Limit::Unlimited)?)
        };
        Ok(Self {
            registry: Arc::new(Registry::new(device.departures.clone())),
            host: settings.host.map(host).transpose()?,
            file: settings.file.map(|open| open()).transpose()?,
            everyone: SpillOwner(Arc::new(Owner {
                device: None,
                host: Budget::new("host tier", Limit::Unlimited)?,
                file: Budget::new("file tier", settings.file_limit.unwrap_or(Limit::Unlimited))?,
                parent: None,
                turns: Turns::default(),
            })),
            owners: Mutex::default(),
            copy_streams: Mutex::default(),
            file_frees: FileFrees::new(device.workers.clone()),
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
            turns: Turns::default(),
        });
        owners.push(Arc::downgrade(&owner));
        Ok(SpillOwner(owner))
    }
}

impl Drop for Tiers {
    fn drop(&mut self) {
        self.file_frees.finish();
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

debug_as!(
    SpillOwner,
    |it| "SpillOwner {{ host: {:?}, file: {:?} }}",
    it.0.host,
    it.0.file
);

impl Device {
    /// The lower tiers' accounts of the spillable buffers that are charged to `budget`.
    ///
    /// # Errors
    /// [`Error::InvalidArgument`] if it is nested 64 deep.
    pub fn spill_owner(&self, budget: &Budget) -> Result<SpillOwner, Error> {
        Tiers::of(self.device_state())?.owner(Some(budget))
    }
}

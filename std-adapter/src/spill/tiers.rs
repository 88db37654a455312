//! A device's lower tiers, and what each owner is charged in them.

use super::copy_streams::CopyStreams;
use super::evict::HostTier;
use super::file_frees::FileFrees;
use super::file_io::Space;
use super::registry::{Registry, Tier};
use super::sleep::Sleeper;
use crate::device::{BudgetPath, DeviceState, OwnedRequest, Stake, Step, path_of};
use crate::sparse::SharedPages;
use crate::sys::{Mutex, Turns};
use crate::{Budget, Device, Error, Limit, Name, SparseBuffer, Stream};
use std::collections::{BTreeMap, HashMap};
use std::hash::Hash;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};
use stowmem_core::internal::{BudgetId, BudgetInternals};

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
    pub(super) everyone: SpillOwner,
    /// Each by its budget in every tier.
    owners: Mutex<HashMap<BudgetId, Weak<Owner>>>,
    /// By tag and address.
    pub(super) sleepers: Mutex<BTreeMap<(Name, usize), Weak<dyn Sleeper>>>,
    /// Buffers keep these alive, since streams keep the device alive.
    pub(super) copy_streams: Mutex<Weak<CopyStreams>>,
    pub file_frees: Arc<FileFrees>,
    // These guard no data, so they are relaxed, and loom need not know of them.
    /// Counts pins. A count may be lost: it only ranks victims.
    clock: AtomicU64,
    /// As `forecast::burst` last gave it.
    pub(super) burst: AtomicU64,
    pub(super) borrowers: AtomicU64,
    last_id: AtomicU64,
}

/// Drops what is dead from a map that is about to grow, which costs each insertion a constant.
fn prune<K: Eq + Hash, V>(map: &mut HashMap<K, V>, is_alive: impl Fn(&V) -> bool) {
    if map.len() + 3 > map.capacity() {
        map.retain(|_, value| is_alive(value));
        map.reserve(map.len() + 3);
    }
}

impl Tiers {
    /// The device's tiers, which are made with `settings` if it has none yet.
    pub fn install(device: &DeviceState, settings: SpillSettings) -> Result<Arc<Self>, Error> {
        device.reclaimer(Step::Spilling, || {
            let tiers = Arc::new(Self::new(device, settings)?);
            if let Some(host) = &tiers.host {
                let evictor = Arc::new(HostTier(Arc::downgrade(&tiers)));
                (host.device_state()).reclaimer(Step::Spilling, || Ok(evictor))?;
            }
            Ok(tiers)
        })
    }

    pub(crate) fn of(device: &DeviceState) -> Result<Arc<Self>, Error> {
        Self::install(device, SpillSettings::default())
    }

    fn new(device: &DeviceState, settings: SpillSettings) -> Result<Self, Error> {
        if settings.file.is_none() && settings.file_limit.is_some() {
            let why = "the file tier has a limit, but no directory";
            return Err(Error::InvalidArgument(why));
        }
        let host = |limit| device.new_host_pool(&device.host_budget.child("host tier", limit)?);
        Ok(Self {
            registry: Arc::new(Registry::new(device.departures.clone())),
            host: settings.host.map(host).transpose()?,
            file: settings.file.map(|open| open()).transpose()?,
            everyone: SpillOwner(Arc::new(Owner::new(
                Budget::new("host tier", Limit::Unlimited)?,
                Budget::new("file tier", settings.file_limit.unwrap_or(Limit::Unlimited))?,
            ))),
            owners: Mutex::default(),
            sleepers: Mutex::default(),
            copy_streams: Mutex::default(),
            file_frees: FileFrees::new(device.workers.clone()),
            clock: AtomicU64::new(0),
            burst: AtomicU64::new(super::forecast::burst(0)),
            borrowers: AtomicU64::new(0),
            last_id: AtomicU64::new(0),
        })
    }

    #[inline]
    pub(super) fn now(&self) -> u64 {
        self.clock.load(Relaxed)
    }

    #[inline]
    pub(super) fn tick(&self) -> u64 {
        let now = self.now() + 1;
        self.clock.store(now, Relaxed);
        now
    }

    #[inline]
    pub(super) fn burst(&self) -> u64 {
        self.burst.load(Relaxed)
    }

    pub(super) fn next_id(&self) -> u64 {
        self.last_id.fetch_add(1, Relaxed)
    }

    pub(super) fn has_had_buffers(&self) -> bool {
        self.last_id.load(Relaxed) > 0
    }

    /// The owner that has this budget in some tier.
    pub(super) fn owner_by_id(&self, id: BudgetId) -> Option<SpillOwner> {
        self.owners.lock().get(&id)?.upgrade().map(SpillOwner)
    }

    /// `stream` is any of the device's.
    pub(super) fn owner(
        &self,
        stream: &Stream,
        budget: Option<&Budget>,
    ) -> Result<SpillOwner, Error> {
        let Some(budget) = budget else {
            return Ok(self.everyone.clone());
        };
        let is_its = |it: &SpillOwner| it.0.device.as_ref() == Some(budget);
        if let Some(known) = self.owner_by_id(budget.id()).filter(is_its) {
            return Ok(known);
        }
        let parent = self.owner(stream, budget.parent())?;
        let below = |above: &Budget| above.child(budget.name().as_str(), Limit::Unlimited);
        let (host, file) = (below(&parent.0.host)?, below(&parent.0.file)?);
        let owner = Arc::new(Owner {
            device: Some(budget.clone()),
            path: path_of(Some(budget)),
            is_tenant: stream.device_state().budget.as_ref() != Some(budget),
            stake: Some(stream.stake_in(budget)),
            _host_stake: self.host.as_ref().map(|it| it.0.stake_in(&host)),
            parent: Some(parent),
            ..Owner::new(host, file)
        });
        let mut owners = self.owners.lock();
        let rival = owners
            .get(&budget.id())
            .and_then(Weak::upgrade)
            .map(SpillOwner);
        if let Some(rival) = rival.filter(is_its) {
            return Ok(rival);
        }
        prune(&mut owners, |it| it.strong_count() > 0);
        owners
            .extend([budget, &owner.host, &owner.file].map(|it| (it.id(), Arc::downgrade(&owner))));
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
    /// That of `device`.
    pub path: BudgetPath,
    pub is_tenant: bool,
    pub stake: Option<Arc<Stake>>,
    _host_stake: Option<Arc<Stake>>,
    /// Where its buffers that keep their address go, by tag.
    shared_pages: Mutex<HashMap<Option<Name>, SharedPages>>,
    parent: Option<SpillOwner>,
    /// Shared by the groups that are being brought in, its own and those nested in it, and
    /// taken alone by one that its budget refused beside others. A parent's is taken first.
    pub turns: Turns,
}

impl Owner {
    fn new(host: Budget, file: Budget) -> Self {
        Self {
            device: None,
            host,
            file,
            path: path_of(None),
            is_tenant: false,
            stake: None,
            _host_stake: None,
            shared_pages: Mutex::default(),
            parent: None,
            turns: Turns::default(),
        }
    }

    /// Addresses for a buffer that keeps them. Those that sleep together share pages.
    pub fn alloc_kept(
        &self,
        stream: &Stream,
        request: &OwnedRequest,
    ) -> Result<SparseBuffer, Error> {
        let mut groups = self.shared_pages.lock();
        prune(&mut groups, SharedPages::is_in_use);
        groups
            .entry(request.tag)
            .or_default()
            .alloc(stream, request.get())
    }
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
        Tiers::of(self.device_state())?.owner(&self.0, Some(budget))
    }
}

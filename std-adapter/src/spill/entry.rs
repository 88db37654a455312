//! One spillable buffer's state, and the rights that threads take on it.

use super::copies::Copies;
use super::copy_streams::CopyStreams;
use super::extents::Extents;
use super::file_io::Source;
use super::policy::{Preference, Usage};
use super::queues::Card;
use super::registry::{Listing, Shelf, TIERS, Tier};
use super::resident::Resident;
use super::tiers::{SpillOwner, Tiers};
use crate::device::{Flags, OwnedRequest};
use crate::pool::GRANULE;
use crate::sparse::Ranges;
use crate::sys::{Condvar, Mutex, SpinGuard, SpinLock, WakerDelay};
use crate::timeline::Fence;
use crate::{Error, KIB, Request, SparseBuffer, Stream};
use std::sync::{Arc, OnceLock};

/// What a copy in the scratch file is charged a multiple of.
pub(super) const FILE_GRANULE: u64 = 4 * KIB;

pub(super) struct Entry {
    pub len: u64,
    /// For its device memory.
    pub request: OwnedRequest,
    /// Where it always is, if it keeps its address.
    pub address: Option<u64>,
    /// What it is charged on the device, or its part of the pages that it shares. `None` if it is sparse, since that changes.
    pub footprint: Option<u64>,
    /// The size of the pages that it shares with others; 0 if it shares none.
    shared_page_size: u64,
    pub card: Arc<Card>,
    pub owner: SpillOwner,
    pub home: Stream,
    pub tiers: Arc<Tiers>,
    pub copy_streams: Arc<CopyStreams>,
    /// What it holds until it is modified; zeros if `None`.
    pub origin: Option<Box<dyn Source>>,
    pub state: SpinLock<State>,
    /// Taken before `state` by whoever waits for a claim, and by the claim once it has ended.
    waiting: Mutex<()>,
    /// Signalled when a claim ends.
    settled: Condvar,
    pub in_weights: OnceLock<Listing>,
}

#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Phase {
    #[default]
    Still,
    /// Claimed by a thread that is looking for device memory or more claims, and may wait for other claims.
    Seeking,
    /// Claimed by a thread that will wait for no other claim.
    Moving,
}

#[derive(Default)]
pub(super) struct State {
    pub copies: Copies,
    /// Those of its copies below the device. A claim brings them up to date before it makes one.
    pub extents: Extents,
    /// If only these need come back to the device.
    pub wanted: Option<Ranges>,
    /// The sum of the extents' lengths, which is always up to date.
    pub stored_bytes: u64,
    /// What it takes of the device, when it is there.
    pub device_bytes: u64,
    /// Its addresses, while it keeps them and they have no backing.
    pub vacant: Option<SparseBuffer>,
    /// The work that used those addresses before they lost their backing.
    pub last_work: Vec<Fence>,
    pub readers: usize,
    pub writer: bool,
    /// Whether the write pin has taken the device's copy away.
    pub lent: bool,
    pub phase: Phase,
    /// Whether it was discarded during the claim, which must see to that as it ends.
    pub doomed: bool,
    /// Whether its owner's handle is gone.
    pub is_orphan: bool,
    /// Whether its addresses have been taken from it, so that it can never come to the device again.
    pub is_retired: bool,
    /// Whether it leaves the device only for a sleep, since its owner uses it with no pin.
    pub is_never_evicted: bool,
    /// How many jobs have been started for it, and have yet to end.
    pub jobs: u32,
    pub usage: Usage,
}

impl State {
    #[inline]
    pub fn is_pinned(&self) -> bool {
        self.readers > 0 || self.writer
    }

    pub fn preference(&self, tier: Tier) -> Preference {
        match tier != Tier::Device && self.copies.can_spare(tier) {
            true => Preference::Spare,
            false => self.usage.preference(),
        }
    }

    /// Counts a pin, which from now on keeps the buffer from leaving the device.
    #[inline]
    pub fn admit(&mut self, writes: bool) -> Result<(), Error> {
        if self.writer || (writes && self.readers > 0) {
            return Err(Error::Pinned);
        }
        self.writer = writes;
        self.readers += usize::from(!writes);
        Ok(())
    }

    #[inline]
    pub fn is_ready(&self) -> bool {
        self.phase == Phase::Still && self.copies.device.is_some()
    }
}

impl Entry {
    /// A buffer that is in no tier yet.
    pub fn new(
        home: &Stream,
        request: &Request<'_>,
        origin: Option<Box<dyn Source>>,
    ) -> Result<Arc<Self>, Error> {
        if home.is_for_capture() {
            return Err(Error::Capturing);
        }
        let attached = home.attached_for(request);
        let request = &request.or_budget(attached.as_ref());
        let len = request.len();
        let footprint = request.block.with_size(len.max(1)).rounded_size(GRANULE)?;
        let mut entry = Self::bare(home, request)?;
        (entry.footprint, entry.address) = if len == 0 {
            (Some(0), Some(0))
        } else {
            (Some(footprint), None)
        };
        let mut state = entry.state.lock();
        (state.extents, state.stored_bytes) = (Extents::whole(len), len);
        drop(state);
        if request.flags.contains(Flags::KEEP_ADDRESS) && len > 0 {
            let range = entry.owner.0.alloc_kept(home, &entry.request)?;
            match range.shares_pages {
                true => entry.shared_page_size = range.chunk_bytes(),
                false => entry.footprint = Some(len.next_multiple_of(range.chunk_bytes())),
            }
            entry.address = Some(range.address());
            entry.state.lock().vacant = Some(range);
        }
        entry.origin = origin;
        Ok(entry.share())
    }

    /// As [`Entry::new`], for a sparse buffer that is at `address` already.
    pub fn sparse(home: &Stream, request: &Request<'_>, address: u64) -> Result<Arc<Self>, Error> {
        let mut entry = Self::bare(home, request)?;
        entry.address = Some(address);
        Ok(entry.share())
    }

    fn bare(home: &Stream, request: &Request<'_>) -> Result<Self, Error> {
        let (tiers, budget) = (Tiers::of(home.device_state())?, home.budget_for(request)?);
        let later = request
            .or_budget(budget)
            .with_flags(Flags::NO_HANDLER | Flags::UNATTACHED);
        let owner = tiers.owner(home, budget)?;
        Ok(Self {
            len: request.len(),
            request: OwnedRequest::new(&later)?,
            address: None,
            footprint: None,
            shared_page_size: 0,
            card: Arc::new(Card::new(tiers.next_id(), owner.0.path.clone())),
            owner,
            home: home.clone(),
            copy_streams: CopyStreams::of(home, &tiers),
            tiers,
            origin: None,
            state: SpinLock::new(State::default()),
            waiting: Mutex::default(),
            settled: Condvar::default(),
            in_weights: OnceLock::new(),
        })
    }

    fn share(mut self) -> Arc<Self> {
        Arc::new_cyclic(|itself| {
            Arc::get_mut(&mut self.card)
                .expect("nothing lists it yet")
                .entry = itself.clone();
            self
        })
    }

    pub fn list(&self, shelf: Shelf, bytes: u64, address: Option<u64>) -> Listing {
        self.tiers.registry.list(&self.card, shelf, bytes, address)
    }

    /// Puts its copies in the queues that `state`, which is its own, calls for.
    pub fn refile(&self, state: &State) {
        let mut lists = self.tiers.registry.lists.lock();
        for tier in TIERS {
            lists.queues[tier as usize].prefer(self.card.id, state.preference(tier));
        }
    }

    /// What its copy in `tier` is charged, or else takes up, and the most that giving it up could free.
    pub fn bytes_in(&self, tier: Tier, state: &State, as_charged: bool) -> (u64, u64) {
        let bytes = match tier {
            Tier::Device if self.shared_page_size > 0 => {
                return (self.len, self.len + 2 * self.shared_page_size);
            }
            Tier::Device if as_charged => self.footprint.unwrap_or(state.device_bytes),
            Tier::Device => state.device_bytes,
            Tier::Host => state.stored_bytes.next_multiple_of(GRANULE),
            Tier::File => state.stored_bytes.next_multiple_of(FILE_GRANULE),
        };
        (bytes, bytes)
    }

    /// Tells those who wait for its budgets that it may have become evictable.
    #[inline]
    pub fn note_loosened(&self) {
        self.home.note_loosened(self.owner.0.stake.as_ref());
    }

    /// Its state, once `waits_for` no longer accepts its phase.
    pub fn wait_while(&self, waits_for: impl Fn(Phase) -> bool) -> SpinGuard<'_, State> {
        loop {
            let state = self.state.lock();
            if !waits_for(state.phase) {
                return state;
            }
            drop(state);
            self.tiers.registry.stalling(Shelf::Device, || {
                let mut waiting = self.waiting.lock();
                while waits_for(self.state.lock().phase) {
                    waiting = self.settled.wait(waiting);
                }
            });
        }
    }

    /// Its state, once nobody is moving it.
    pub fn still(&self) -> SpinGuard<'_, State> {
        self.wait_while(|phase| phase != Phase::Still)
    }

    /// Takes the right to move it. `state` is its own, and still.
    pub fn claim(self: &Arc<Self>, mut state: SpinGuard<'_, State>, phase: Phase) -> Claim {
        debug_assert!(state.phase == Phase::Still);
        state.phase = phase;
        Claim {
            entry: self.clone(),
            is_optional: false,
            is_eviction: false,
            _delay: WakerDelay::new(),
        }
    }

    /// Waits for the right to move it, which a pin denies.
    pub fn claim_unpinned(self: &Arc<Self>, phase: Phase) -> Result<Claim, Error> {
        let state = self.still();
        if state.is_pinned() {
            return Err(Error::Pinned);
        }
        Ok(self.claim(state, phase))
    }
}

impl Drop for Entry {
    fn drop(&mut self) {
        // Now, since the device finishes its file frees as it goes, and `home` may be its last handle.
        let copies = std::mem::take(&mut self.state.lock().copies);
        drop((copies.device.and_then(Resident::take_apart), copies.file));
        if let Some(tag) = self.request.tag {
            self.tiers.registry.remove_tagged(tag, &self.card);
        }
        if let Some(origin) = self.origin.take() {
            self.tiers.file_frees.queue(origin);
        }
    }
}

/// The right to move a buffer. Pins wait for its end, so nobody changes the contents meanwhile.
pub(super) struct Claim {
    pub entry: Arc<Entry>,
    /// Whether the move may stop halfway once nobody can want it.
    pub is_optional: bool,
    /// If so, nobody need be told that it has ended: the buffer is gone, or can't go.
    pub is_eviction: bool,
    _delay: WakerDelay,
}

impl Claim {
    pub fn stop_seeking(&self) {
        self.entry.state.lock().phase = Phase::Moving;
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let mut state = self.entry.state.lock();
        loop {
            let has_another = TIERS.into_iter().any(|tier| state.copies.has(tier));
            if std::mem::take(&mut state.doomed) {
                // A pin that has come since is waiting for this claim, and has seen no contents yet.
                self.leave(state, std::mem::take);
            } else if let Some(repaid) = state.copies.borrowed.take_if(|_| has_another) {
                // Its listing must be gone before another claim can make a new one.
                drop(state);
                drop(repaid);
            } else {
                break;
            }
            state = self.entry.state.lock();
        }
        state.phase = Phase::Still;
        self.entry.refile(&state);
        drop(state);
        if !self.is_eviction {
            self.entry.note_loosened();
        }
        drop(self.entry.waiting.lock());
        self.entry.settled.notify_all();
    }
}

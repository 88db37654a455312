//! One spillable buffer's state, and the rights that threads take on it.

use super::copy_streams::CopyStreams;
use super::file_frees::FileFrees;
use super::file_io::Source;
use super::policy::Usage;
use super::registry::{Listing, Shelf, Tier};
use super::resident::Resident;
use super::tiers::{SpillOwner, Tiers};
use crate::device::{Flags, OwnedRequest};
use crate::pool::GRANULE;
use crate::sys::{Condvar, Mutex, Share, SpinGuard, SpinLock, WakerDelay};
use crate::timeline::Fence;
use crate::{Buffer, Error, Pending, Request, Reservation, SparseBuffer, Stream};
use std::sync::{Arc, OnceLock};

pub(super) struct Entry {
    pub len: u64,
    /// For its device memory.
    pub request: OwnedRequest,
    /// Where it always is, if it keeps its address.
    pub address: Option<u64>,
    /// The device memory that it takes.
    pub footprint: u64,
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
    /// Set only once it is whole, since whoever finds it by its tag may move it.
    pub tagged: OnceLock<Listing>,
    pub in_weights: OnceLock<Listing>,
}

pub(super) struct InHost {
    pub _listing: Listing,
    pub buffer: Buffer,
}

pub(super) struct InFile {
    pub _listing: Listing,
    /// `None` only during the drop.
    pub slot: Option<Box<dyn Source>>,
    pub frees: Arc<FileFrees>,
    pub _charge: Reservation,
}

impl InFile {
    pub fn source(&self) -> &dyn Source {
        self.slot.as_deref().expect("it has not been dropped")
    }
}

impl Drop for InFile {
    /// Before the charge is refunded, so that whoever is charged next finds the slot queued.
    fn drop(&mut self) {
        (self.slot.take().into_iter()).for_each(|slot| self.frees.queue(slot));
    }
}

/// A buffer's copies. Only a claim or a read pin clones one, so a write pin is alone with its own.
#[derive(Clone, Default)]
pub(super) struct Copies {
    /// A write pin takes it away for as long as it lives.
    pub device: Option<Arc<Resident>>,
    pub host: Option<Arc<InHost>>,
    pub file: Option<Arc<InFile>>,
    /// Whether the contents may differ from the origin's.
    pub modified: bool,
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
    pub usage: Usage,
}

impl Copies {
    pub fn has(&self, tier: Tier) -> bool {
        match tier {
            Tier::Device => self.device.is_some(),
            Tier::Host => self.host.is_some(),
            Tier::File => self.file.is_some(),
        }
    }

    /// Whether the contents would survive the loss of the copy in `tier`.
    pub fn can_spare(&self, tier: Tier) -> bool {
        let elsewhere = |other| other != tier && self.has(other);
        !self.modified
            || [Tier::Device, Tier::Host, Tier::File]
                .into_iter()
                .any(elsewhere)
    }
}

impl State {
    #[inline]
    pub fn is_pinned(&self) -> bool {
        self.readers > 0 || self.writer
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
        let (tiers, len) = (Tiers::of(home.device_state())?, request.len());
        let mut footprint = request.block.with_size(len.max(1)).rounded_size(GRANULE)?;
        let budget = home.budget_for(request)?;
        let later = request
            .or_budget(budget)
            .with_flags(Flags::NO_HANDLER | Flags::UNATTACHED);
        let (owned, owner) = (OwnedRequest::new(&later)?, tiers.owner(budget)?);
        let mut state = State::default();
        if request.flags.contains(Flags::KEEP_ADDRESS) && len > 0 {
            let range = home.alloc_sparse(later)?;
            footprint = len.next_multiple_of(range.chunk_bytes());
            state.vacant = Some(range);
        }
        Ok(Arc::new(Self {
            len,
            request: owned,
            address: (state.vacant.as_ref().map(SparseBuffer::address)).or((len == 0).then_some(0)),
            footprint: if len == 0 { 0 } else { footprint },
            owner,
            home: home.clone(),
            copy_streams: CopyStreams::of(home, &tiers),
            tiers,
            origin,
            state: SpinLock::new(state),
            waiting: Mutex::default(),
            settled: Condvar::default(),
            tagged: OnceLock::new(),
            in_weights: OnceLock::new(),
        }))
    }

    pub fn list(self: &Arc<Self>, shelf: Shelf) -> Listing {
        (self.tiers.registry).list(Arc::downgrade(self), self.len, Some(shelf))
    }

    /// Has one of its owner's workers run `job`, after those already started for it.
    pub fn start<T: Send + 'static>(
        self: &Arc<Self>,
        job: impl FnOnce() -> Result<T, Error> + Send + 'static,
    ) -> Pending<T> {
        let share = Share::Moves(self.owner.budget(Tier::Device).cloned());
        let key = Some(Arc::as_ptr(self).addr());
        let mut pending = self.home.device_state().workers.start(share, key, job);
        pending.stall_clock = Some(self.tiers.registry.clone());
        pending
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
        Claim(self.clone(), WakerDelay::new())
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
        if let Some(origin) = self.origin.take() {
            self.tiers.file_frees.queue(origin);
        }
    }
}

/// The right to move a buffer. Pins wait for its end, so nobody changes the contents meanwhile.
pub(super) struct Claim(pub Arc<Entry>, WakerDelay);

impl Claim {
    pub fn stop_seeking(&self) {
        self.0.state.lock().phase = Phase::Moving;
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        // A pin that has come since is waiting for this claim, and has seen no contents yet.
        while std::mem::take(&mut state.doomed) {
            self.leave(state, std::mem::take);
            state = self.0.state.lock();
        }
        state.phase = Phase::Still;
        drop(state);
        drop(self.0.waiting.lock());
        self.0.settled.notify_all();
    }
}

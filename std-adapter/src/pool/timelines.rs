//! A device's timelines: which stream has which, and how far each has come.
//!
//! A timeline goes to a new stream only when no handle to the old one is left and
//! its work has finished. Epochs carry on from where they were, so old marks hold.

use super::{Cache, FreedBlocks};
use crate::sys::{AddressMap, AnyBackend, SpinLock};
use crate::timeline::{CaptureGate, Fence, StreamTimeline};
use std::any::Any;
use std::sync::{Arc, Weak};
use stowmem_core::backend::RawStream;
use stowmem_core::{Backend, Block, Error, MIB, Mark, Progress, Timeline};

/// How many timelines may wait for reuse before the device is waited for instead.
/// Nothing tells us when a caller destroys a stream of their own.
const MAX_ABANDONED: usize = 256;

/// A stream gets an event after this many frees, so that its older holes are known to be idle
/// without a wait. An event costs as much as some tens of allocations, so there are few others.
const FREES_PER_EVENT: u64 = 512;
/// While other streams want its memory, it gets one after freeing this share of what is held too.
const EVENTS_PER_HEAP: u64 = 16;
/// A borrowed stream needs them more often, since nobody else can record one for it.
const EVENTS_PER_HEAP_IF_BORROWED: u64 = 256;
/// It gets a few even while nobody wants its memory, since it may never be passed again.
const EVENTS_PER_HEAP_IF_BORROWED_ALONE: u64 = 2;
const FEWEST_BYTES_PER_EVENT: u64 = 16 * MIB;

/// The most questions that a request asks the backend about other work, unless it has run short.
const POLLS_PER_REQUEST: u32 = 3;

/// What a stream may free before its next event.
#[derive(Clone, Copy, Default)]
pub(crate) struct Credit {
    pub frees: u64,
    pub bytes: u64,
}

pub(crate) struct Slot {
    pub timeline: Arc<StreamTimeline>,
    pub cache: Arc<SpinLock<Cache>>,
    pub(super) stream: Weak<dyn Any + Send + Sync>,
    /// The handle and the backend's id of a stream of the caller's.
    pub foreign: Option<(RawStream, u64)>,
    pub credit: Credit,
    /// By timeline, the latest epoch that this stream has been made to wait for.
    follows: Vec<u64>,
    /// The round in which a poll last found work unfinished, and the epoch that it asked about.
    last_failed_poll: (u64, u64),
    /// Whether another stream has wanted its memory since its last event.
    pub is_wanted: bool,
    /// Whether its owner has promised that it outlives the memory that it allocated.
    pub is_trusted: bool,
    /// How many large addresses that it allocated are out.
    pub addresses_out: u64,
    /// Whether addresses that it allocated were out, when timelines were last given up.
    had_addresses: bool,
}

impl Slot {
    pub fn renew_credit(&mut self, held_bytes: u64) {
        let is_borrowed = !self.is_trusted && !self.timeline.can_signal(u64::MAX);
        let share = match (std::mem::take(&mut self.is_wanted), is_borrowed) {
            (true, false) => held_bytes / EVENTS_PER_HEAP,
            (true, true) => held_bytes / EVENTS_PER_HEAP_IF_BORROWED,
            (false, true) => held_bytes / EVENTS_PER_HEAP_IF_BORROWED_ALONE,
            (false, false) => u64::MAX,
        };
        let (frees, bytes) = (FREES_PER_EVENT, share.max(FEWEST_BYTES_PER_EVENT));
        self.credit = Credit { frees, bytes };
    }

    /// Its stream's handle, if that is alive. It must not be dropped under the device's lock.
    pub fn stream<S: Any + Send + Sync>(&self) -> Option<Arc<S>> {
        self.stream.upgrade()?.downcast().ok()
    }
}

/// The stream that a call was passed, which may be touched until it returns.
#[derive(Clone, Copy)]
pub(crate) struct Caller {
    pub timeline: Timeline,
    pub raw: RawStream,
}

#[derive(Default)]
pub(crate) struct Timelines {
    pub slots: Vec<Slot>,
    /// The timelines of the caller's streams, by the backend's id.
    pub by_id: AddressMap<usize>,
    /// How many streams there have been.
    pub enrolled: u64,
    /// Whether a task panicked, unreported, on a stream whose timeline another has now.
    pub panics_of_gone_streams: bool,
    pub gate: Arc<CaptureGate>,
    /// The most that the device could hold when it was built.
    device_bytes: u64,
    caches_are_suspended: bool,
    rounds: u64,
    pub(super) round: Round,
}

/// One call's questions about progress.
#[derive(Clone, Copy, Default)]
pub(super) struct Round {
    pub caller: Option<Caller>,
    /// `None` is no limit.
    polls_left: Option<u32>,
    /// Whether some work has counted as unfinished for want of a poll.
    pub has_skipped: bool,
}

impl Timelines {
    pub fn new(device_bytes: u64) -> Self {
        Self {
            device_bytes,
            ..Self::default()
        }
    }

    /// Gives a new stream a timeline, or `None` if the device must be waited for first.
    pub fn open(&mut self, backend: &AnyBackend) -> Result<Option<usize>, Error> {
        let gate = &self.gate;
        let begin = |id, epoch| Arc::new(StreamTimeline::new(backend, gate, id, epoch));
        let is_done =
            |slot: &Slot| slot.timeline.has_ended() && Fence::now(&slot.timeline).is_finished();
        if let Some(index) = self.slots.iter().position(is_done) {
            let slot = &mut self.slots[index];
            let timeline = begin(slot.timeline.id, slot.timeline.open_epoch());
            // A panic that nobody has heard of yet is still reported.
            self.panics_of_gone_streams |= slot.timeline.panics.report().is_err();
            slot.timeline = timeline;
            slot.follows.clear();
            slot.last_failed_poll = (0, u64::MAX);
            return Ok(Some(index));
        }
        let timeline = Timeline::new(self.slots.len());
        // One that ended with an event comes free by itself, so it is waited for only as a last resort.
        let comes_free = |timeline: &StreamTimeline| {
            timeline.has_ended() && timeline.can_signal(timeline.open_epoch())
        };
        let abandoned = (self.slots.iter())
            .filter(|slot| slot.stream.strong_count() == 0)
            .filter(|slot| !slot.had_addresses || slot.timeline.has_ended())
            .filter(|slot| timeline.is_none() || !comes_free(&slot.timeline))
            .count();
        if abandoned >= MAX_ABANDONED || (timeline.is_none() && abandoned > 0) {
            return Ok(None);
        }
        let timeline = timeline.ok_or(Error::BookkeepingFull { what: "streams" })?;
        let mut cache = Cache::new();
        cache.fit(self.bytes_for_caches());
        self.slots.push(Slot {
            timeline: begin(timeline, 0),
            cache: Arc::new(SpinLock::new(cache)),
            stream: Weak::<()>::new(),
            foreign: None,
            credit: Credit::default(),
            follows: Vec::new(),
            last_failed_poll: (0, u64::MAX),
            is_wanted: false,
            is_trusted: false,
            addresses_out: 0,
            had_addresses: false,
        });
        Ok(Some(timeline.index()))
    }

    /// Gives up the timelines of the caller's streams that have no handle left, and no
    /// address out, on which the caller may yet queue work. They
    /// can be reused once the device has been waited for.
    pub fn abandon(&mut self) {
        for slot in &mut self.slots {
            slot.had_addresses = slot.addresses_out > 0 || !slot.cache.lock().raw.is_empty();
        }

        let slots = &self.slots;
        self.by_id.retain(|_, &mut index| {
            let slot = &slots[index];
            let kept = slot.stream.strong_count() > 0 || slot.had_addresses;
            if !kept {
                slot.timeline.end();
            }
            kept
        });
    }

    /// Says whether the caches, those of later streams too, refuse every block.
    pub fn suspend_caches(&mut self, suspended: bool) {
        if std::mem::replace(&mut self.caches_are_suspended, suspended) != suspended {
            (self.slots.iter()).for_each(|slot| slot.cache.lock().fit(self.bytes_for_caches()));
        }
    }

    fn bytes_for_caches(&self) -> u64 {
        if self.caches_are_suspended {
            0
        } else {
            self.device_bytes
        }
    }

    /// The work that `marks` stand for, and that is not known to have ended.
    pub fn work_behind(&self, marks: impl IntoIterator<Item = Mark>) -> Vec<Fence> {
        let mut latest = vec![0; self.slots.len()];
        for mark in marks {
            let epoch = &mut latest[mark.timeline().index()];
            *epoch = mark.epoch().max(*epoch);
        }
        let fences =
            (self.slots.iter().zip(latest)).map(|(it, epoch)| Fence::at(&it.timeline, epoch));
        fences.filter(|fence| !fence.has_finished()).collect()
    }

    pub fn fence(&self, mark: Mark) -> Fence {
        Fence::at(&self.slots[mark.timeline().index()].timeline, mark.epoch())
    }

    /// Covers the work so far on the timelines from `first` on.
    pub fn fences_from(&self, first: usize) -> Vec<Fence> {
        (self.slots.iter().skip(first))
            .map(|slot| Fence::now(&slot.timeline))
            .collect()
    }

    /// Whether `fence` is on one of this device's present timelines.
    pub fn owns(&self, fence: &Fence) -> bool {
        self.slots
            .get(fence.timeline.id.index())
            .is_some_and(|slot| Arc::ptr_eq(&slot.timeline, &fence.timeline))
    }

    /// Starts to give [`Progress`] as `caller` sees it. A round asks about unfinished work once.
    pub fn begin_round(&mut self, caller: Option<Caller>) -> &mut Self {
        self.rounds += 1;
        self.round = Round {
            caller,
            ..Round::default()
        };
        self
    }

    /// As [`Timelines::begin_round`], with a number of polls that doesn't grow with that of streams.
    pub fn begin_brief_round(&mut self, caller: Caller) {
        self.begin_round(Some(caller)).round.polls_left = Some(POLLS_PER_REQUEST);
    }

    /// The handle of a timeline's stream, if it may be touched now though the timeline doesn't keep it alive.
    fn touchable(&self, timeline: Timeline) -> Option<RawStream> {
        let slot = &self.slots[timeline.index()];
        match self.round.caller {
            Some(caller) if caller.timeline == timeline => Some(caller.raw),
            _ if slot.is_trusted && slot.addresses_out > 0 && !self.gate.has_captures() => {
                slot.foreign.map(|it| it.0)
            }
            _ => None,
        }
    }

    /// Whether the work of `fence`, which may be another device's, has ended.
    pub fn poll(&mut self, fence: &Fence) -> bool {
        if self.owns(fence) {
            self.is_finished(fence.mark())
        } else {
            fence.is_finished()
        }
    }

    /// Takes out the blocks that one mark now covers.
    pub fn reap(&mut self, freed: &mut FreedBlocks) -> Vec<(Block, Mark)> {
        freed.strike_out(|fence| self.poll(fence));
        freed.judge(|left| left.len() <= 1 && left.iter().all(|fence| self.owns(fence)));
        let mark = |left: Vec<Fence>| left.first().map_or(Mark::IDLE, Fence::mark);
        let due = std::iter::from_fn(|| freed.pop_due());
        due.map(|(it, left)| (it.0, mark(left))).collect()
    }

    fn follows(&self, mark: Mark) -> bool {
        let follows = |it: Caller| {
            self.slots[it.timeline.index()]
                .follows
                .get(mark.timeline().index())
        };
        (self.round.caller.and_then(follows)).is_some_and(|&epoch| epoch >= mark.epoch())
    }
}

impl Progress for Timelines {
    fn is_finished(&mut self, mark: Mark) -> bool {
        let is_own = self
            .round
            .caller
            .is_some_and(|it| it.timeline == mark.timeline());
        // In brief rounds a busy timeline rests for a while, so that each gets its turn.
        let rest = self
            .round
            .polls_left
            .map_or(0, |_| self.slots.len() as u64 / 4);
        let passed = self.touchable(mark.timeline());
        let slot = &mut self.slots[mark.timeline().index()];
        let (round, epoch) = slot.last_failed_poll;
        if slot.timeline.has_finished(mark.epoch()) {
            return true;
        }
        let is_resting = mark.epoch() >= epoch && self.rounds <= round + rest;
        if is_resting || self.round.polls_left == Some(0) {
            self.round.has_skipped |= !is_resting || self.rounds != round;
            return false;
        }
        self.round.polls_left = self.round.polls_left.map(|left| left - 1);
        // Work that can't be polled counts as unfinished, and a wait for it reports why.
        let is_finished = slot.timeline.poll(mark.epoch(), passed).unwrap_or(false);
        if !is_finished {
            slot.last_failed_poll = (self.rounds, mark.epoch());
        }
        if !is_own && !std::mem::replace(&mut slot.is_wanted, true) {
            slot.credit.bytes = slot.credit.bytes.min(FEWEST_BYTES_PER_EVENT);
        }
        is_finished
    }

    fn can_order_after(&mut self, mark: Mark) -> bool {
        let timeline = &self.slots[mark.timeline().index()].timeline;
        let is_touchable = self.touchable(mark.timeline()).is_some();
        self.round.caller.is_some()
            && (self.follows(mark) || is_touchable || timeline.can_signal(mark.epoch()))
    }

    fn order_after(&mut self, mark: Mark) -> Result<(), Error> {
        let index = mark.timeline().index();
        let caller = self.round.caller.ok_or(Error::WouldBlock { mark })?;
        let timeline = &self.slots[index].timeline;
        let is_ordered = self.follows(mark) || caller.timeline == mark.timeline();
        let Some(streams) = timeline.backend.streams().filter(|_| !is_ordered) else {
            return Ok(());
        };
        let passed = self.touchable(mark.timeline());
        let epoch = timeline.signal(mark.epoch(), passed, (streams, caller.raw))?;
        let follows = &mut self.slots[caller.timeline.index()].follows;
        follows.resize(follows.len().max(index + 1), 0);
        follows[index] = epoch.ok_or(Error::WouldBlock { mark })?;
        Ok(())
    }
}

//! A device's timelines: which stream has which, and how far each has come.
//!
//! A timeline goes to a new stream only when no handle to the old one is left and
//! its work has finished. Epochs carry on from where they were, so old marks hold.

use crate::address_map::AddressMap;
use crate::cache::Cache;
use crate::device::AnyBackend;
use crate::graph::Gate;
use crate::line::{Fence, Line};
use crate::stream::{Stream, StreamInner};
use crate::sync::QuickMutex;
use std::sync::{Arc, Weak};
use stowmem_core::backend::RawStream;
use stowmem_core::{
    Backend, BlockState, Budgeting, Error, Mark, Placement, Pool, Progress, Timeline,
};

/// How many timelines may wait for reuse before the device is waited for instead.
/// Nothing tells us when a caller destroys a stream of their own.
const MAX_ABANDONED: usize = 256;

/// What a stream may free before its next event.
#[derive(Clone, Copy, Default)]
pub(crate) struct Credit {
    pub frees: u64,
    pub bytes: u64,
}

pub(crate) struct Slot {
    pub line: Arc<Line>,
    pub cache: Arc<QuickMutex<Cache>>,
    pub stream: Weak<StreamInner>,
    /// The handle and the backend's id of a stream of the caller's.
    pub foreign: Option<(RawStream, u64)>,
    pub credit: Credit,
    /// By timeline, the latest epoch that this stream has been made to wait for.
    follows: Vec<u64>,
    polled_in: u64,
    /// Whether addresses that it allocated were out, when timelines were last given up.
    had_addresses: bool,
}

#[derive(Default)]
pub(crate) struct Lines {
    pub slots: Vec<Slot>,
    /// The timelines of the caller's streams, by the backend's id.
    pub by_id: AddressMap<usize>,
    /// How many streams there have been.
    pub enrolled: u64,
    /// Whether a task panicked, unreported, on a stream whose timeline another has now.
    pub panics_of_gone_streams: bool,
    pub gate: Arc<Gate>,
    caches_are_suspended: bool,
    rounds: u64,
}

impl Lines {
    /// Gives a new stream a timeline, or `None` if the device must be waited for first.
    pub fn open(&mut self, backend: &AnyBackend) -> Result<Option<usize>, Error> {
        let is_done = |slot: &Slot| slot.line.has_ended() && Fence::now(&slot.line).is_finished();
        if let Some(index) = self.slots.iter().position(is_done) {
            let slot = &mut self.slots[index];
            let line = Line::new(
                backend.clone(),
                self.gate.clone(),
                slot.line.timeline,
                slot.line.open_epoch(),
            );
            // A panic that nobody has heard of yet is still reported.
            self.panics_of_gone_streams |= slot.line.panics.report().is_err();
            slot.line = Arc::new(line);
            slot.follows.clear();
            return Ok(Some(index));
        }
        let timeline = Timeline::new(self.slots.len());
        // One that ended with an event comes free by itself, so it is waited for only as a last resort.
        let comes_free = |line: &Line| line.has_ended() && line.can_signal(line.open_epoch());
        let abandoned = self
            .slots
            .iter()
            .filter(|slot| slot.stream.strong_count() == 0)
            .filter(|slot| !slot.had_addresses || slot.line.has_ended())
            .filter(|slot| timeline.is_none() || !comes_free(&slot.line))
            .count();
        if abandoned >= MAX_ABANDONED || (timeline.is_none() && abandoned > 0) {
            return Ok(None);
        }
        let timeline = timeline.ok_or(Error::BookkeepingFull { what: "streams" })?;
        let mut cache = Cache::default();
        cache.suspend(self.caches_are_suspended);
        self.slots.push(Slot {
            line: Arc::new(Line::new(backend.clone(), self.gate.clone(), timeline, 0)),
            cache: Arc::new(QuickMutex::new(cache)),
            stream: Weak::new(),
            foreign: None,
            credit: Credit::default(),
            follows: Vec::new(),
            polled_in: 0,
            had_addresses: false,
        });
        Ok(Some(timeline.index()))
    }

    /// Gives up the timelines of the caller's streams that have no handle left, and no
    /// address out, on which the caller may yet queue work. `large` are the timelines
    /// of the large addresses. They can be reused once the device has been waited for.
    pub fn abandon(&mut self, large: impl Iterator<Item = Timeline>) {
        for slot in &mut self.slots {
            slot.had_addresses = slot.cache.lock().raw.timelines().next().is_some();
        }
        large.for_each(|timeline| self.slots[timeline.index()].had_addresses = true);
        let slots = &self.slots;
        self.by_id.retain(|_, &mut index| {
            let slot = &slots[index];
            let kept = slot.stream.strong_count() > 0 || slot.had_addresses;
            if !kept {
                slot.line.end();
            }
            kept
        });
    }

    /// Says whether the caches, those of later streams too, refuse every block.
    pub fn suspend_caches(&mut self, suspended: bool) {
        if std::mem::replace(&mut self.caches_are_suspended, suspended) != suspended {
            (self.slots.iter()).for_each(|slot| slot.cache.lock().suspend(suspended));
        }
    }

    /// The work on a pool's free blocks that is not known to have ended.
    pub fn on_free_blocks(
        &self,
        pool: &Pool<impl Placement, impl Backend, impl Budgeting>,
    ) -> Vec<Fence> {
        let mut latest = vec![0; self.slots.len()];
        pool.walk(|block| {
            if let BlockState::Free { mark, .. } = block.state {
                let epoch = &mut latest[mark.timeline().index()];
                *epoch = mark.epoch().max(*epoch);
            }
        });
        let unfinished = self
            .slots
            .iter()
            .zip(latest)
            .filter(|(slot, epoch)| !slot.line.has_finished(*epoch));
        unfinished
            .map(|(slot, epoch)| Fence {
                line: slot.line.clone(),
                epoch,
            })
            .collect()
    }

    pub fn fence(&self, mark: Mark) -> Fence {
        Fence {
            line: self.slots[mark.timeline().index()].line.clone(),
            epoch: mark.epoch(),
        }
    }

    /// Whether `fence` is on one of this device's present lines.
    pub fn owns(&self, fence: &Fence) -> bool {
        self.slots
            .get(fence.line.timeline.index())
            .is_some_and(|slot| Arc::ptr_eq(&slot.line, &fence.line))
    }

    /// Progress as `caller` sees it, during a call that passed it. Each line is polled at most once.
    pub fn progress<'a>(&'a mut self, caller: Option<&'a Stream>) -> Round<'a> {
        self.rounds += 1;
        Round {
            lines: self,
            caller,
        }
    }
}

pub(crate) struct Round<'a> {
    lines: &'a mut Lines,
    caller: Option<&'a Stream>,
}

impl Round<'_> {
    pub fn fence_is_finished(&mut self, fence: &Fence) -> bool {
        if self.lines.owns(fence) {
            self.is_finished(fence.mark())
        } else {
            fence.is_finished()
        }
    }

    fn follows(&self, mark: Mark) -> bool {
        let follows = |caller: &Stream| {
            self.lines.slots[caller.index()]
                .follows
                .get(mark.timeline().index())
                .copied()
        };
        self.caller
            .and_then(follows)
            .is_some_and(|epoch| epoch >= mark.epoch())
    }
}

impl Progress for Round<'_> {
    fn is_finished(&mut self, mark: Mark) -> bool {
        let slot = &mut self.lines.slots[mark.timeline().index()];
        if !slot.line.has_finished(mark.epoch()) && slot.polled_in != self.lines.rounds {
            slot.polled_in = self.lines.rounds;
            let passed = self
                .caller
                .filter(|caller| caller.timeline() == mark.timeline())
                .map(Stream::raw);
            // Work that can't be polled counts as unfinished, and a wait for it reports why.
            let _ = slot.line.poll(mark.epoch(), passed);
        }
        slot.line.has_finished(mark.epoch())
    }

    fn can_order_after(&mut self, mark: Mark) -> bool {
        self.caller.is_some()
            && (self.follows(mark)
                || self.lines.slots[mark.timeline().index()]
                    .line
                    .can_signal(mark.epoch()))
    }

    fn order_after(&mut self, mark: Mark) -> Result<(), Error> {
        let index = mark.timeline().index();
        let caller = self.caller.ok_or(Error::WouldBlock { mark })?;
        if self.follows(mark) || caller.index() == index {
            return Ok(());
        }
        let Some(streams) = caller.backend().streams() else {
            return Ok(());
        };
        let signalled = self.lines.slots[index]
            .line
            .signal(mark.epoch(), streams, caller.raw())?;
        let epoch = signalled.ok_or(Error::WouldBlock { mark })?;
        let follows = &mut self.lines.slots[caller.index()].follows;
        follows.resize(follows.len().max(index + 1), 0);
        follows[index] = epoch;
        Ok(())
    }
}

//! Pinning several buffers, all or none.
//!
//! A pin never waits for another pin, so no order of pinning can deadlock.

use super::Spillable;
use super::entry::{Entry, Phase};
use super::pin::{Hold, PinMut, PinRef};
use super::tiers::Owner;
use crate::device::{Step, lineage, reclaiming};
use crate::sys::WakerDelay;
use crate::{Error, Limit, Pending, Request, Stream};
use std::sync::Arc;
use stowmem_core::Mark;

/// Buffers to pin together.
///
/// ```
/// use stowmem::{Device, PinSet, host::Host};
/// let stream = Device::new(Host::new())?.new_stream()?;
/// let (from, to) = (stream.alloc_spillable(4096)?, stream.alloc_spillable(4096)?);
///
/// let mut pins = PinSet::new().read(&from).write(&to).pin(&stream)?;
/// stream.copy(&mut pins.writes[0], &pins.reads[0])?;
/// # Ok::<(), stowmem::Error>(())
/// ```
#[derive(Clone, Default)]
#[must_use]
pub struct PinSet(pub(super) Vec<(Arc<Entry>, bool)>);

/// The pins of a [`PinSet`], each kind in the order in which it was added.
#[derive(Debug, Default)]
#[non_exhaustive]
pub struct Pins {
    /// For reading.
    pub reads: Vec<PinRef>,
    /// For writing.
    pub writes: Vec<PinMut>,
}

impl PinSet {
    /// A set with no buffers.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a buffer to read. The set keeps it alive.
    pub fn read(mut self, buffer: &Spillable) -> Self {
        self.0.push((buffer.0.clone(), false));
        self
    }

    /// Adds a buffer to write, which must not be in the set again.
    pub fn write(mut self, buffer: &Spillable) -> Self {
        self.0.push((buffer.0.clone(), true));
        self
    }

    /// Pins every buffer for work on `stream`, or none.
    ///
    /// # Errors
    /// As [`Spillable::pin`]. [`Error::NeverFits`] if together they are larger than the device.
    pub fn pin(&self, stream: &Stream) -> Result<Pins, Error> {
        stream.enter()?;
        (self.0.iter()).try_for_each(|(entry, writes)| entry.repay_before(*writes))?;
        finish(self.gather(stream, |holds| holds)?, stream)
    }

    /// As [`PinSet::pin`], but it never waits for a stream or a disk.
    ///
    /// # Errors
    /// [`Error::WouldBlock`] if a buffer is away or moving; [`PinSet::start_pin`] gets it.
    pub fn try_pin(&self, stream: &Stream) -> Result<Pins, Error> {
        stream.enter()?;
        let holds = self.hold(stream)?;
        let must_wait = |hold: &Hold| {
            !hold.is_ready() || hold.would_block(stream) || hold.entry.must_repay(hold.writes)
        };
        if holds.iter().any(must_wait) {
            return Err(Error::WouldBlock { mark: Mark::IDLE });
        }
        finish(holds, stream)
    }

    /// As [`PinSet::pin`], with any waiting done by a worker thread. The stream must
    /// not be [borrowed](crate::Device::borrow_stream), unless it was adopted too.
    /// If the result is dropped before the worker has begun, nothing is moved.
    pub fn start_pin(&self, stream: &Stream) -> Pending<Pins> {
        match (self.try_pin(stream), self.0.first()) {
            (Err(Error::WouldBlock { .. }), Some((entry, _))) => {
                if let Err(error) = stream.refuse_borrowed() {
                    return Pending::ready(Err(error));
                }
                let (set, stream) = (self.clone(), stream.clone());
                entry.start_pin(move || set.pin(&stream))
            }
            (outcome, _) => Pending::ready(outcome),
        }
    }

    fn hold(&self, stream: &Stream) -> Result<Vec<Hold>, Error> {
        let hold = |(entry, writes): &(Arc<Entry>, bool)| entry.hold(stream, *writes);
        self.0.iter().map(hold).collect()
    }

    /// Brings every buffer to the device and gives `then` the holds on them, or leaves all where they were.
    pub(super) fn gather<T>(&self, stream: &Stream, then: fn(Vec<Hold>) -> T) -> Result<T, Error> {
        let holds = self.hold(stream)?;
        if holds.iter().all(Hold::is_ready) {
            return Ok(then(holds));
        }
        let mut entries: Vec<_> = self.0.iter().map(|(entry, _)| entry).collect();
        entries.sort_unstable_by_key(|entry| Arc::as_ptr(entry));
        entries.dedup_by_key(|entry| Arc::as_ptr(entry));
        let requested_bytes = (entries.iter()).fold(0, |sum: u64, entry| {
            sum.saturating_add(
                entry
                    .footprint
                    .unwrap_or_else(|| entry.state.lock().device_bytes),
            )
        });
        let capacity_bytes = capacity_bytes(stream);
        if requested_bytes > capacity_bytes {
            return Err(Error::NeverFits {
                requested_bytes,
                capacity_bytes,
            });
        }
        drop(holds);
        reclaiming(
            Step::Handler,
            stream,
            &Request::new(requested_bytes),
            || {
                // A waker may want a buffer that `then` is about to let go of.
                let (_delay, fetch) = (WakerDelay::new(), || self.fetch(stream).map(then));
                if entries.len() == 1 {
                    return fetch();
                }
                // Groups that each fit can fail side by side, so one that does tries again alone:
                // within the budget that refused, which leaves other tenants' groups be.
                let owners = common_owners(&entries);
                match beside_others(&owners, &fetch) {
                    Err(error) if error.is_shortage() => {
                        let refuser = owners.iter().rposition(|owner| has_refused(owner, &error));
                        let refuser = refuser.unwrap_or(owners.len() - 1);
                        let alone = || owners[refuser].turns.alone(fetch);
                        beside_others(&owners[refuser + 1..], &alone)
                    }
                    outcome => outcome,
                }
            },
        )
    }

    fn fetch(&self, stream: &Stream) -> Result<Vec<Hold>, Error> {
        let (mut holds, mut arrived) = (self.hold(stream)?, Vec::new());
        let outcome = holds.iter_mut().try_for_each(|hold| {
            let was_away = hold.fetch(stream)?;
            arrived.extend(was_away.then(|| hold.entry.clone()));
            Ok(())
        });
        let Err(error) = outcome else {
            return Ok(holds);
        };
        drop(holds);
        for entry in arrived {
            let state = entry.state.lock();
            // One that somebody else has pinned stays: a writer may make this copy the only one.
            let is_idle = state.phase == Phase::Still && !state.is_pinned();
            if is_idle && state.copies.can_spare(super::Tier::Device) {
                let _ = entry.claim(state, Phase::Moving).depart();
            }
        }
        Err(error)
    }
}

/// The least of the device's size and its limits.
fn capacity_bytes(stream: &Stream) -> u64 {
    let limits = lineage(Some(&stream.device_state().held)).filter_map(|it| match it.limit() {
        Limit::Bytes(bytes) => Some(bytes),
        Limit::Unlimited => None,
    });
    (limits.chain(stream.backend().capacity()).min()).unwrap_or(u64::MAX)
}

/// The owners that all of `entries` are nested in, innermost first. The last is everyone.
fn common_owners<'a>(entries: &[&'a Arc<Entry>]) -> Vec<&'a Owner> {
    let is_within = |entry: &Entry, outer| entry.owner.lineage().any(|it| std::ptr::eq(it, outer));
    (entries[0].owner.lineage())
        .filter(|&outer| entries.iter().all(|entry| is_within(entry, outer)))
        .collect()
}

fn has_refused(owner: &Owner, error: &Error) -> bool {
    let (Error::OverLimit { budget, .. } | Error::AllPinned { budget, .. }) = *error else {
        return false;
    };
    (owner.device.as_ref()).is_some_and(|own| own.name() == budget)
}

/// Runs `section` in a shared turn of each of `owners`.
fn beside_others<T>(owners: &[&Owner], section: &dyn Fn() -> T) -> T {
    match owners.split_last() {
        Some((outermost, rest)) => (outermost.turns).beside_others(|| beside_others(rest, section)),
        None => section(),
    }
}

/// Orders `stream` after conflicting work. Only if all of that succeeds does anything become dirty.
fn finish(mut holds: Vec<Hold>, stream: &Stream) -> Result<Pins, Error> {
    holds.iter_mut().try_for_each(|hold| hold.order(stream))?;
    let mut pins = Pins::default();
    for hold in holds {
        if hold.writes {
            pins.writes.push(PinMut(hold.into_writer()));
        } else {
            pins.reads.push(PinRef(hold));
        }
    }
    Ok(pins)
}

impl Entry {
    #[inline]
    fn hold(self: &Arc<Self>, stream: &Stream, writes: bool) -> Result<Hold, Error> {
        stream.require_same_device(&self.home)?;
        Hold::new(self, writes)
    }

    #[inline]
    pub(super) fn pin(self: &Arc<Self>, stream: &Stream, writes: bool) -> Result<Hold, Error> {
        stream.enter()?;
        self.repay_before(writes)?;
        let mut hold = self.hold(stream, writes)?;
        if !hold.is_ready() {
            reclaiming(Step::Handler, stream, &Request::new(self.len), || {
                hold.fetch(stream)
            })?;
        }
        hold.order(stream)?;
        Ok(hold)
    }
}

debug_as!(PinSet, |it| "PinSet({} buffers)", it.0.len());

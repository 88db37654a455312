//! The steps that wait: in a budget's line, or for a worker thread. Each outlasts the jobs
//! that it starts, so that the checks see a device at rest.

use super::actions::{Outcome, Step};
use super::item::{Memory, PARTS, Part};
use super::{CAPACITY, HandlerPanic, TENANT_LIMIT, World};
use crate::size;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::pin::Pin;
use std::sync::{Arc, Condvar, Mutex};
use std::task::{Context, Poll, Wake, Waker};
use stowmem::{Error, Pending, PinSet, Reservation, Tier};

#[derive(Default)]
struct Bell(Mutex<bool>, Condvar);

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        *self.0.lock().unwrap() = true;
        self.1.notify_all();
    }
}

impl Bell {
    fn poll<F: Future + ?Sized>(self: &Arc<Self>, future: Pin<&mut F>) -> Poll<F::Output> {
        *self.0.lock().unwrap() = false;
        future.poll(&mut Context::from_waker(&Waker::from(self.clone())))
    }

    fn has_rung(&self) -> bool {
        *self.0.lock().unwrap()
    }

    fn wait(&self) {
        drop(self.1.wait_while(self.0.lock().unwrap(), |rung| !*rung));
    }
}

/// A reservation of the tenant's that has had to wait.
pub(super) struct Waiter {
    future: Pin<Box<dyn Future<Output = Result<Reservation, Error>>>>,
    bell: Arc<Bell>,
    bytes: u64,
}

impl World {
    /// Checks the tenant's line, and gives the bytes that are reserved or granted.
    pub(super) fn check_line(&self, at: &str) -> u64 {
        let woken = |waiter: &&Waiter| waiter.bell.has_rung();
        let (granted, queued) = (self.waiters).split_at(self.waiters.iter().filter(woken).count());
        assert!(granted.iter().all(|it| woken(&it)), "{at}: out of order");
        assert_eq!(self.tenant.waiters(), queued.len(), "{at}");
        let room = TENANT_LIMIT - self.tenant.used_bytes();
        let is_stuck = queued.first().is_some_and(|first| first.bytes <= room);
        assert!(!is_stuck, "{at}: a waiter that fits was not woken");
        let held = self.reservations.iter().map(Reservation::bytes);
        granted.iter().map(|it| it.bytes).chain(held).sum()
    }

    /// A worker reports the handler's panic as an error. This makes it a panic again.
    fn rethrow<T>(outcome: Result<T, Error>) -> Result<T, Error> {
        match outcome {
            Err(error) if error.to_string().contains("panicked") => {
                resume_unwind(Box::new(HandlerPanic))
            }
            outcome => outcome,
        }
    }

    /// Joins the tenant's line, leaves it, or spends what it has given.
    pub(super) fn reserve(&mut self, step: &Step) -> Outcome {
        if step.how < 8 && self.waiters.len() < 4 {
            let bytes = size(TENANT_LIMIT, step.a).max(TENANT_LIMIT / 4 * step.part as u64);
            let (mut future, bell) = (Box::pin(self.tenant.reserve_async(bytes)), Arc::default());
            let used = self.tenant.used_bytes();
            let may_pass = self.tenant.waiters() == 0 && bytes <= TENANT_LIMIT - used;
            let outcome = Bell::poll(&bell, future.as_mut());
            // A worker may have evicted for it already.
            let has_evicted = !may_pass && self.tenant.used_bytes() < used + bytes;
            assert!(outcome.is_ready() == may_pass || has_evicted);
            self.counts.add("waits in line", !may_pass);
            match outcome {
                Poll::Ready(granted) => self.reservations.push(granted.unwrap()),
                Poll::Pending => self.waiters.push(Waiter {
                    future,
                    bell,
                    bytes,
                }),
            }
            return Ok(());
        }
        if let Some(index) = usize::from(step.a).checked_rem(self.waiters.len()) {
            let mut waiter = self.waiters.remove(index);
            let is_granted = waiter.bell.has_rung();
            self.counts.add("grants after a wait", is_granted);
            self.counts.add("cancelled waits", !is_granted);
            if step.how > 8 {
                let outcome = waiter.bell.poll(waiter.future.as_mut());
                assert_eq!(outcome.is_ready(), is_granted);
                if let Poll::Ready(granted) = outcome {
                    self.reservations.push(granted.unwrap());
                }
            }
        }
        let Some(reservation) = self.reservations.pop() else {
            return Ok(());
        };
        // Half of it, since a charge is rounded up.
        let len = reservation.bytes() / 2;
        let attachment = step.stream.attach(reservation).unwrap();
        let mut buffer = step.stream.alloc(len)?;
        assert_eq!(attachment.budget().used_bytes(), len.next_multiple_of(256));
        self.counts.add("draws on a reservation", true);
        step.stream.fill(&mut buffer, step.b)
    }

    /// Takes bytes from the tenant's buffers, by a reservation or by a limit that is lowered for a moment.
    pub(super) fn squeeze(&mut self, step: &Step) -> Outcome {
        let (bytes, before) = (
            size(TENANT_LIMIT, step.a),
            self.device.spill_stats().device.buffers,
        );
        if step.how < 8 {
            let reservation = self.tenant.reserve(bytes)?;
            self.reservations.push(reservation);
        } else if self.waiters.is_empty() {
            let budget = [&self.tenant, self.device.held_budget()][step.part % 2];
            let limit = budget.limit();
            budget.set_limit(budget.used_bytes().saturating_sub(bytes));
            budget.set_limit(limit);
        }
        let has_evicted = self.device.spill_stats().device.buffers < before;
        self.counts.add("evictions for a budget", has_evicted);
        Ok(())
    }

    pub(super) fn alloc_async(&mut self, step: &Step) -> Outcome {
        let (tenant, stream) = (self.tenant.clone(), step.kept_stream(self));
        let mut future = Box::pin(stream.alloc_async(step.request(CAPACITY / 2, &tenant)));
        let (bell, cancels) = (Arc::<Bell>::default(), step.part == 0);
        let buffer = loop {
            if let Poll::Ready(outcome) = bell.poll(future.as_mut()) {
                break Self::rethrow(outcome)?;
            }
            stowmem::internal::settle(&tenant);
            // In this order, since a worker that evicts may be letting the others pass.
            let others = self.waiters.iter().filter(|it| !it.bell.has_rung()).count();
            let is_in_line = tenant.waiters() > others;
            self.counts.add("allocations in line", is_in_line);
            self.counts.add("allocations on a worker", !is_in_line);
            if is_in_line {
                self.reservations.clear();
                self.waiters.clear();
            } else {
                bell.wait();
            }
            if cancels || !bell.has_rung() {
                self.counts.add("cancelled allocations", true);
                return Ok(());
            }
        };
        let len = buffer.len();
        self.admit(step, Memory::Plain(buffer), len, Part::Unknown)
    }

    /// Has workers move two buffers, which may be the same, while this thread may use one.
    pub(super) fn start_moves(&mut self, step: &Step) -> Outcome {
        let indices = [step.a, step.b].map(|byte| self.choose_spillable(byte));
        let [Some(first), Some(second)] = indices else {
            return Ok(());
        };
        let stream = step.kept_stream(self);
        let start = |index: usize, way: usize| {
            let buffer = self.items[index].spillable();
            match [Tier::Device, Tier::Host, Tier::File].get(way) {
                Some(&tier) if self.lacking_tier != Some(tier) => buffer.start_move_to(tier),
                _ => buffer.prefetch(&stream),
            }
        };
        let ways = [(first, step.part), (second, usize::from(step.how % 4))];
        let moves = ways.map(|(index, way)| start(index, way));
        let meanwhile = catch_unwind(AssertUnwindSafe(|| match step.how / 4 {
            0 => self.items[first].verify(&step.stream, step.part),
            1 => self.fill_part(step, first, step.part),
            2 => {
                self.items[first].spillable().discard()?;
                self.items[first].parts = [Part::Filled(0); PARTS];
                Ok(())
            }
            _ => Ok(()),
        }));
        let outcomes = moves.map(Pending::wait);
        let moved = outcomes.iter().filter(|it| it.is_ok()).count();
        self.counts.add("moves on a worker", moved as u64);
        let meanwhile = meanwhile.unwrap_or_else(|panic| resume_unwind(panic));
        let is_pinned = self.items[first].is_pinned();
        let [first, second] = [0, 1].map(|nth| match outcomes[nth] {
            Err(Error::Pinned) => {
                let index = ways[nth].0;
                assert!(self.items[index].is_pinned() || (index == first && step.how < 8));
                Ok(())
            }
            outcome => outcome,
        });
        match meanwhile {
            Err(Error::Pinned) => assert!(is_pinned),
            outcome => outcome?,
        }
        first.and(second)
    }

    /// Pins two buffers by way of a worker, and keeps one pin or abandons both.
    pub(super) fn start_pin(&mut self, step: &Step) -> Outcome {
        let indices = [step.a, step.b].map(|byte| self.choose_spillable(byte));
        let [Some(first), Some(second)] = indices else {
            return Ok(());
        };
        let [a, b] = [first, second].map(|index| self.items[index].spillable());
        let (set, stream) = (PinSet::new().read(a).read(b), step.kept_stream(self));
        let is_away = [a, b].iter().any(|it| it.tier() != Some(Tier::Device));
        let (mut pending, bell) = (set.start_pin(&stream), Arc::default());
        self.counts.add("pins on a worker", is_away);
        let mut pins = match Bell::poll(&bell, Pin::new(&mut pending)) {
            Poll::Ready(outcome) => Self::rethrow(outcome)?,
            Poll::Pending => {
                bell.wait();
                if step.how < 4 {
                    return Ok(());
                }
                Self::rethrow(pending.wait())?
            }
        };
        if let (Memory::Spillable(_, kept), 12..) = (&mut self.items[first].memory, step.how) {
            let pin = pins.reads.remove(0);
            let address = pin.address();
            kept.push((pin, address));
        }
        Ok(())
    }

    pub(super) fn finished(&mut self, step: &Step) -> Outcome {
        let has_ended = Arc::new(Bell::default());
        let bell = has_ended.clone();
        step.stream.run(move || bell.wake())?;
        step.stream.synchronize_async().wait()?;
        assert!(has_ended.has_rung());
        Ok(())
    }
}

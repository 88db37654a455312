//! Does each action to the pool and to the model.

use super::ledger::{Ledger, Live, span};
use super::script::{Action, Ask, actions};
use super::{Failure, Plan, Subject, Summary, Verdict, ensure};
use crate::is_past_largest_alignment;
use stowmem_core::{BareHeap, Block, Error, Growing, Mark, RawBlock, Request, Timeline};

pub(super) struct Run<'a, S> {
    pub pool: &'a mut S,
    plan: &'a Plan,
    pub ledger: Ledger,
    pub summary: Summary,
    /// Why the last action's request was refused, if it was.
    pub refusal: Option<Error>,
    stale: Option<RawBlock>,
    /// The largest request with no special alignment that has succeeded.
    largest: u64,
}

impl<'a, S: Subject> Run<'a, S> {
    /// Runs a script. `extra` sees each action after the common part of it is done.
    pub fn all(
        pool: &'a mut S,
        plan: &'a Plan,
        script: &[u8],
        mut extra: impl FnMut(&mut Self, Action) -> Verdict,
    ) -> Result<Summary, Failure> {
        pool.reset_peaks();
        let ledger = Ledger {
            peaks_are_exact: true,
            ..Ledger::default()
        };
        let mut run = Self {
            pool,
            plan,
            ledger,
            summary: Summary::default(),
            refusal: None,
            stale: None,
            largest: 0,
        };
        for (step, action) in actions(plan, script).enumerate() {
            run.refusal = None;
            (run.step(action))
                .and_then(|()| extra(&mut run, action))
                .and_then(|()| run.ledger.compare(run.pool))
                .map_err(|why| Failure::of_model(format!("step {step}, {action:?}: {why}")))?;
        }
        run.wind_down()
            .map_err(|why| Failure::of_model(format!("at the end: {why}")))?;
        Ok(Summary {
            stream_waits: run.ledger.clock.waits,
            ..run.summary
        })
    }

    fn timeline(&self, choice: usize) -> Timeline {
        Timeline::new(choice % self.plan.timelines.max(1)).unwrap_or_default()
    }

    pub fn request(&self, ask: Ask) -> Request<'static> {
        let request = Request::new(ask.size)
            .align(ask.align)
            .on(self.timeline(ask.timeline));
        let request = ask.tag.map_or(request, |tag| request.tag(tag));
        if ask.long_lived {
            request.long_lived()
        } else {
            request
        }
    }

    /// Makes a sound request, waiting whenever it is told to. `None` if there is no room for it.
    pub fn attempt<T>(
        &mut self,
        asking: Option<Timeline>,
        mut call: impl FnMut(&mut S, &mut Ledger) -> Result<T, Error>,
    ) -> Result<Option<T>, String> {
        loop {
            self.ledger.clock.asking = asking;
            let outcome = call(self.pool, &mut self.ledger);
            self.ledger.clock.asking = None;
            match outcome {
                Ok(value) => return Ok(Some(value)),
                Err(Error::WouldBlock { mark }) => {
                    ensure!(
                        self.ledger.clock.finish(mark),
                        "told to wait for {mark:?}, which is not running"
                    );
                    self.summary.host_waits += 1;
                }
                Err(error) => {
                    let lacking = matches!(
                        error,
                        Error::BookkeepingFull { .. }
                            | Error::NoRoomToGrow { .. }
                            | Error::Backend(_)
                    );
                    ensure!(
                        lacking || error.is_out_of_memory() || is_past_largest_alignment(error),
                        "a sound request failed: {error}"
                    );
                    self.summary.refusals += 1;
                    self.refusal = Some(error);
                    return Ok(None);
                }
            }
        }
    }

    fn alloc(&mut self, request: Request<'static>, can_order: bool) -> Verdict {
        let asking = can_order.then_some(request.timeline());
        let Some(block) = self.attempt(asking, |pool, ledger| {
            pool.alloc_with(request, &mut ledger.clock)
        })?
        else {
            return Ok(());
        };
        self.summary.allocations += 1;
        self.largest = self.largest.max(if request.alignment() == 1 {
            request.size()
        } else {
            0
        });
        self.ledger.admit(block, request)
    }

    /// A mark that a careful caller could free this block with.
    fn parting_mark(&mut self, born: Mark, busy_on: Option<usize>) -> Mark {
        match busy_on {
            _ if !self.ledger.clock.has_ended(born) => self.ledger.clock.queue(born.timeline()),
            Some(choice) if self.plan.timelines > 0 => {
                self.ledger.clock.queue(self.timeline(choice))
            }
            _ => Mark::IDLE,
        }
    }

    fn free(&mut self, Live { block, born, .. }: Live, busy_on: Option<usize>) -> Verdict {
        let mark = self.parting_mark(born, busy_on);
        self.ledger.busy.push((span(&block), mark));
        let raw = *self.stale.insert(block.into_raw());
        (self.pool.free_after(Block::from_raw(raw), mark))
            .map_err(|rejected| format!("a free failed: {rejected}"))
    }

    /// Says whether the trim ran to its end.
    fn trim(&mut self, target_bytes: u64) -> Result<bool, String> {
        let before = self.pool.stats().held_bytes.current;
        match self.pool.trim_with(target_bytes, &mut self.ledger.clock) {
            Ok(given) => {
                ensure!(
                    given + self.pool.stats().held_bytes.current == before,
                    "a trim miscounted"
                );
                Ok(true)
            }
            Err(Error::Backend(_)) => Ok(false),
            // Taking backing from between live blocks cuts a free block in pieces.
            Err(Error::BookkeepingFull { .. }) if !self.ledger.live.is_empty() => Ok(false),
            Err(error) => Err(format!("a trim failed: {error}")),
        }
    }

    fn bad_request(&mut self, which: usize) -> Verdict {
        let bad = [
            Request::new(0),
            Request::new(1).align(0),
            Request::new(1).align(3),
            Request::new(u64::MAX),
            Request::new(u64::MAX - 4096).align(1 << 63),
        ];
        let which = which % bad.len();
        let outcome = self.pool.alloc_with(bad[which], &mut self.ledger.clock);
        let named = match outcome {
            Err(Error::ZeroSize) => which == 0,
            Err(Error::BadAlignment { .. }) => matches!(which, 1 | 2 | 4),
            Err(_) => which > 2,
            Ok(_) => false,
        };
        ensure!(named, "{:?} gave {outcome:?}", bad[which]);
        Ok(())
    }

    fn bad_handle(&mut self, stale: bool) -> Verdict {
        let (raw, expected) = match self.stale.filter(|_| stale) {
            Some(raw) => (raw, Error::StaleHandle),
            None => {
                let mut other = BareHeap::<Growing>::new();
                let block = other.add_range(0, 4096).and_then(|()| other.alloc(1));
                (
                    block.map_err(|error| error.to_string())?.into_raw(),
                    Error::ForeignHandle,
                )
            }
        };
        let outcome = self.pool.free_after(Block::from_raw(raw), Mark::IDLE);
        let outcome = outcome.map_err(|rejected| (rejected.value.into_raw(), rejected.error));
        ensure!(
            outcome == Err((raw, expected)),
            "{outcome:?} should have been {expected:?}"
        );
        Ok(())
    }

    fn step(&mut self, action: Action) -> Verdict {
        match action {
            Action::Alloc(ask) => self.alloc(self.request(ask), ask.can_order)?,
            Action::Free { block, busy_on } => {
                if let Some(live) = self.ledger.pick(block) {
                    self.free(live, busy_on)?;
                }
            }
            Action::Finish { timeline, steps } => {
                self.ledger.clock.advance(self.timeline(timeline), steps)
            }
            Action::Trim { share } => {
                self.trim(self.pool.stats().held_bytes.current / 256 * share)?;
            }
            Action::ResetPeaks => {
                self.pool.reset_peaks();
                (self.ledger.peaks, self.ledger.peaks_are_exact) = ([0; 3], true);
            }
            Action::BadRequest { which } => self.bad_request(which)?,
            Action::BadHandle { stale } => self.bad_handle(stale)?,
            Action::Resize { .. } | Action::Keep { .. } | Action::Group { .. } => {}
        }
        Ok(())
    }

    fn empty(&mut self) -> Verdict {
        while let Some(live) = self.ledger.pick(0) {
            self.free(live, None)?;
        }
        for timeline in 0..self.plan.timelines {
            self.ledger.clock.advance(self.timeline(timeline), u64::MAX);
        }
        self.ledger.compare(self.pool)
    }

    /// Checks that nothing was lost: what fitted once fits again, and all memory goes back.
    fn wind_down(&mut self) -> Verdict {
        self.empty()?;
        if self.largest > 0 {
            self.refusal = None;
            self.alloc(Request::new(self.largest), false)?;
            self.ledger.compare(self.pool)?;
            let refusal = self
                .refusal
                .filter(|error| !matches!(error, Error::Backend(_)));
            ensure!(
                refusal.is_none(),
                "{} bytes fitted once, but not in the empty pool: {refusal:?}",
                self.largest
            );
            self.empty()?;
        }
        if self.trim(0)? {
            let held = self.pool.stats().held_bytes.current;
            ensure!(
                held == 0,
                "the empty pool still holds {held} bytes after a trim"
            );
        }
        self.ledger.compare(self.pool)
    }
}

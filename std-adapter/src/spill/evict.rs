//! Making room in a tier, at the expense of the buffers that will miss it least.

use super::entry::{Entry, Phase};
use super::plan::{Goal, Plan, Planner};
use super::registry::Tier;
use super::survey::{Failures, Seeker, Survey};
use super::tiers::Tiers;
use crate::device::{BudgetPath, Flags, Lack, Need, Reclaimer, path_of, refuser};
use crate::pool::GRANULE;
use crate::{Budget, Error, MIB};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};
use stowmem_core::internal::{BudgetInternals, Neighbours, all_pinned, excess_bytes};
use stowmem_core::{Mark, name};

/// How many buffers the first survey takes from each end of a queue, and how many times more each later one does.
const FIRST_DEPTH: usize = 4;
const DEEPENING: usize = 8;
/// Stands for a page on a backend with none: the usual size of a segment.
const USUAL_SEGMENT: u64 = 2 * MIB;

/// What a search came to.
#[derive(Default)]
struct Findings {
    /// Each with its bytes, and the period that its eviction is a bet on.
    victims: Vec<(Weak<Entry>, u64, u64)>,
    is_enough: bool,
    moving: Option<Weak<Entry>>,
    loose_bytes: u64,
    pinned_bytes: u64,
}

impl Seeker<'_> {
    /// Looks at more and more buffers, until it has a plan or has seen them all.
    fn search(&self, goal: Goal<'_>) -> Findings {
        let mut depth = FIRST_DEPTH;
        loop {
            let mut survey = Survey::take(self, depth, goal.request_bytes.max(goal.bytes));
            let Plan {
                victims,
                is_enough,
                spared,
            } = Planner::plan(&mut survey, goal);
            if !is_enough && survey.unseen_from.is_some() {
                depth = depth.saturating_mul(DEEPENING);
                continue;
            }
            if let Some(entry) = spared
                .and_then(|it| survey.victims[it].entry.upgrade())
                .filter(|_| self.tier == Tier::Device)
            {
                (entry.state.lock().usage.spared_since).get_or_insert(survey.evicted_bytes);
            }
            let victims = victims.into_iter().map(|it| &survey.victims[it]);
            return Findings {
                victims: victims
                    .map(|it| (it.entry.clone(), it.bytes, survey.bet_on(it)))
                    .collect(),
                is_enough,
                moving: survey.moving,
                loose_bytes: survey.loose_bytes,
                pinned_bytes: survey.pinned_bytes,
            };
        }
    }

    /// Evicts victims in order until `most_bytes` have gone, or one can't go. Says whether a
    /// second attempt is worth making: something has gone, or has changed since the survey.
    fn evict(&mut self, victims: &[(Weak<Entry>, u64, u64)], most_bytes: u64) -> bool {
        let (mut freed_bytes, mut has_failed) = (0, false);
        for (entry, bytes, bet) in victims {
            let Some(entry) = entry.upgrade().filter(|_| freed_bytes < most_bytes) else {
                break;
            };
            match self.evict_one(&entry, *bet) {
                Ok(()) => freed_bytes += bytes,
                Err(Error::Pinned) => break,
                Err(error) => {
                    self.failures.cause.get_or_insert(error);
                    // A shorter buffer may fit where this one didn't. Other faults would strike it too.
                    let len = if error.is_out_of_memory() {
                        entry.state.lock().stored_bytes
                    } else {
                        0
                    };
                    self.failures.ruled_out.add(&entry.owner, len);
                    has_failed = true;
                    break;
                }
            }
        }
        self.tiers.registry.lists.lock().evicted_bytes[self.tier as usize] += freed_bytes;
        freed_bytes > 0 || !has_failed
    }

    fn evict_one(&self, entry: &Arc<Entry>, bet: u64) -> Result<(), Error> {
        let mut state = entry.state.lock();
        let is_spare = self.could_leave(entry, &state).ok_or(Error::Pinned)?;
        if self.tier == Tier::Device {
            state.usage.history.bet = bet;
        }
        let mut claim = entry.claim(state, Phase::Moving);
        claim.is_eviction = true;
        match (self.tier, is_spare) {
            (Tier::Device, true) => claim.depart(),
            (Tier::Device, false) => match claim.copy_down() {
                Err(error) if self.failures.borrows && error.is_out_of_memory() => claim.borrow(),
                outcome => outcome,
            }
            .and_then(|()| claim.depart()),
            (tier, true) => {
                claim.drop_copy(tier);
                Ok(())
            }
            (tier, false) => claim.copy_to_file().map(|()| claim.drop_copy(tier)),
        }
    }
}

impl<'a> Goal<'a> {
    /// With the least that must be freed, however well the victims lie.
    fn of(need: &Need<'a>) -> (Self, u64) {
        let (device, block) = (need.stream.device_state(), need.request.block);
        let pages = device.backend.pages().map(|it| it.page_size());
        let mut goal = Self {
            bytes: 0,
            hole: None,
            pool: Some(&device.pool),
            request_bytes: block.size(),
            page_size: pages.unwrap_or(USUAL_SEGMENT),
        };
        if let Lack::Held(bytes) | Lack::Charge(_, bytes) = need.lack {
            goal.pool = goal.pool.filter(|_| matches!(need.lack, Lack::Held(_)));
            (goal.bytes, goal.request_bytes) = (bytes, bytes.max(block.size()));
            return (goal, bytes);
        }
        let size = block.rounded_size(GRANULE).unwrap_or(u64::MAX);
        let backing = size
            .checked_next_multiple_of(pages.unwrap_or(1))
            .unwrap_or(size);
        // With one page's worth idle, a request for no more would not have failed.
        let more_pages = (backing.saturating_sub(1) / goal.page_size) as usize;
        let (stats, idle_bytes) = device.pool.with_pool(|pool| {
            (
                pool.stats(),
                pool.placement()
                    .idle_backing_bytes(goal.page_size, more_pages),
            )
        });
        let ceiling = device.ceiling_bytes();
        let mut spare_bytes = ceiling.saturating_sub(stats.held_bytes.current);
        match need.refusal.as_ref().map(|it| it.error) {
            Some(Error::DeviceFull { free_bytes, .. } | Error::Fragmented { free_bytes, .. }) => {
                spare_bytes = spare_bytes.min(free_bytes);
            }
            Some(Error::OutOfHandles { .. }) => spare_bytes = 0,
            _ => {}
        }
        goal.bytes = backing.saturating_sub(spare_bytes + idle_bytes).max(1);
        if !need.request.flags.contains(Flags::WHOLE_PAGES) && !block.has_own_region() {
            goal.hole = Some((size, block.alignment().max(GRANULE)));
        }
        (
            goal,
            (stats.handed_out_bytes.current.saturating_add(size))
                .saturating_sub(ceiling)
                .max(1),
        )
    }
}

impl Tiers {
    /// `need` is of the device, or of the host tier's pool.
    fn seeker<'a>(&'a self, tier: Tier, need: &Need<'a>, failures: &'a mut Failures) -> Seeker<'a> {
        let short = match need.lack {
            Lack::Charge(budget, _) => Some(budget),
            Lack::Room | Lack::Held(_) => None,
        };
        let (within, (requester, is_tenant)) = if tier == Tier::Device {
            (path_of(short), (need.requester.clone(), need.is_tenant))
        } else {
            let requester = need.requester.last().and_then(|&id| self.owner_by_id(id));
            let requester = requester.unwrap_or_else(|| self.everyone.clone());
            (
                self.path_below(short),
                (requester.0.path.clone(), requester.0.is_tenant),
            )
        };
        Seeker {
            tiers: self,
            tier,
            short,
            within,
            requester,
            is_tenant,
            may_borrow: need.request.flags.contains(Flags::MAY_BORROW),
            failures,
        }
    }

    /// The owners under a lower tier's budget.
    fn path_below(&self, budget: Option<&Budget>) -> BudgetPath {
        let owner = budget.and_then(|it| self.owner_by_id(it.id()));
        owner.map_or_else(|| path_of(None), |it| it.0.path.clone())
    }

    fn evictable_in(&self, tier: Tier, need: &Need<'_>) -> u64 {
        let (failures, (_, wanted_bytes)) = (&mut Failures::default(), Goal::of(need));
        let seeker = self.seeker(tier, need, failures);
        let depths = std::iter::successors(Some(FIRST_DEPTH), |it| it.checked_mul(DEEPENING));
        let mut surveys = depths.map(|depth| Survey::take(&seeker, depth, wanted_bytes));
        let last = surveys.find(|it| it.loose_bytes >= wanted_bytes || it.unseen_from.is_none());
        last.map_or(0, |it| it.loose_bytes)
    }

    fn vacate(&self, tier: Tier, need: &mut Need<'_>) -> Result<bool, Error> {
        if !self.has_had_buffers()
            || (need.refusal.as_ref()).is_some_and(|it| !it.error.is_out_of_memory())
        {
            return Ok(false);
        }
        let notes = need.notes.take().and_then(|it| it.downcast().ok());
        let mut failures: Box<Failures> = notes.unwrap_or_default();
        let outcome = self.seeker(tier, need, &mut failures).vacate(need);
        *need.notes = Some(failures);
        outcome
    }

    /// Runs `attempt`, which gets `bytes` of the scratch file for `entry`, and again each time that spare copies have made way.
    pub(super) fn in_file<T>(
        &self,
        entry: &Entry,
        bytes: u64,
        mut attempt: impl FnMut() -> Result<T, Error>,
    ) -> Result<T, Error> {
        loop {
            let error = match attempt() {
                Err(error) if error.is_shortage() => error,
                outcome => return outcome,
            };
            let short = refuser(Some(entry.owner.file_budget()), &error);
            let mut seeker = Seeker {
                tiers: self,
                tier: Tier::File,
                short,
                within: self.path_below(short),
                requester: entry.card.owner.clone(),
                is_tenant: entry.owner.0.is_tenant,
                may_borrow: false,
                failures: &mut Failures::default(),
            };
            let lacking = short.map_or(bytes, |_| excess_bytes(&error));
            let goal = Goal {
                bytes: lacking,
                hole: None,
                pool: None,
                request_bytes: bytes,
                page_size: 0,
            };
            let found = seeker.search(goal);
            if found.victims.is_empty() {
                return Err(error);
            }
            seeker.evict(&found.victims, u64::MAX);
        }
    }
}

impl Seeker<'_> {
    /// As [`Reclaimer::reclaim`].
    fn vacate(&mut self, need: &Need<'_>) -> Result<bool, Error> {
        loop {
            if let Some(has_helped) = self.try_to_vacate(need)? {
                return Ok(has_helped);
            }
        }
    }

    /// `None` if nothing has changed but what it knows of its victims.
    fn try_to_vacate(&mut self, need: &Need<'_>) -> Result<Option<bool>, Error> {
        let ((goal, lacking_bytes), is_device) = (Goal::of(need), self.tier == Tier::Device);
        let found = self.search(goal);
        if is_device && self.tiers.registry.departures() != need.departures {
            return Ok(Some(true));
        }
        // Nothing is evicted for a request that would fail anyway.
        let could_fit = found.is_enough
            || need.takes_less
            || found.loose_bytes >= lacking_bytes
            || found.loose_bytes + need.evictable_elsewhere() >= lacking_bytes;
        // A move below the device waits for no other (X5).
        let moving = found.moving.filter(|_| is_device && !found.is_enough);
        if !could_fit || (found.victims.is_empty() && moving.is_none()) {
            let would_fit = found.loose_bytes + found.pinned_bytes >= lacking_bytes;
            return match self.failures.cause {
                Some(cause)
                    if cause.is_out_of_memory() && self.may_borrow && !self.failures.borrows =>
                {
                    *self.failures = Failures {
                        borrows: true,
                        ..Failures::default()
                    };
                    Ok(None)
                }
                Some(cause) => Err(cause),
                None if is_device && would_fit && found.pinned_bytes > 0 => Err(all_pinned(
                    self.short.map_or(name!("device"), Budget::name),
                    need.request.len(),
                    found.pinned_bytes,
                )),
                None => Ok(Some(false)),
            };
        }
        if !need.may_block() {
            return Err(Error::WouldBlock { mark: Mark::IDLE });
        }
        if let Some(entry) = moving {
            (entry.upgrade().iter())
                .for_each(|it| drop(it.wait_while(|phase| phase == Phase::Moving)));
            return Ok(Some(true));
        }
        (need.stream.device_state().evictions).fetch_add(1, Relaxed);
        // With no plan for a hole, the heap may find one sooner than all have gone.
        let most_bytes = goal
            .hole
            .filter(|_| !found.is_enough)
            .map_or(u64::MAX, |it| it.0);
        Ok(self.evict(&found.victims, most_bytes).then_some(true))
    }
}

impl Reclaimer for Tiers {
    fn reclaim(&self, need: &mut Need<'_>) -> Result<bool, Error> {
        self.vacate(Tier::Device, need)
    }

    fn evictable_bytes(&self, need: &Need<'_>) -> u64 {
        self.evictable_in(Tier::Device, need)
    }

    fn trim(&self) -> Result<(), Error> {
        self.repay_what_fits();
        self.file_frees.finish();
        self.host
            .iter()
            .try_for_each(|host| host.trim_idle(0).map(drop))
    }
}

/// Makes room in the host tier's pool: it drops spare copies, and passes others on to the file.
pub(super) struct HostTier(pub Weak<Tiers>);

impl Reclaimer for HostTier {
    fn reclaim(&self, need: &mut Need<'_>) -> Result<bool, Error> {
        self.0
            .upgrade()
            .map_or(Ok(false), |tiers| tiers.vacate(Tier::Host, need))
    }

    fn evictable_bytes(&self, need: &Need<'_>) -> u64 {
        self.0
            .upgrade()
            .map_or(0, |tiers| tiers.evictable_in(Tier::Host, need))
    }
}

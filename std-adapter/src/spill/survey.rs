//! A look at some of a tier's buffers: which could be evicted for a need, and what each would cost.

use super::entry::{Entry, Phase, State};
use super::forecast::{Forecast, History};
use super::policy::{Preference, Rank, Standing, standing};
use super::queues::Sampling;
use super::refusals::Refusals;
use super::registry::Tier;
use super::resident::Place;
use super::tiers::{SpillOwner, Tiers};
use crate::device::{BudgetPath, lineage};
use crate::sys::AddressMap;
use crate::{Budget, Error};
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Weak};
use stowmem_core::internal::{BudgetId, BudgetInternals};

/// A prefetch that no pin follows is forgotten once this many times the device's spillable bytes have been evicted.
const PATIENCE: u64 = 16;
/// What a victim that must be written costs, beside one that need not be. It is less than the
/// 2 that its bytes come to, since it would have to be written later anyway.
const DIRTY_COST: f64 = 1.25;

/// Who wants room, and where.
pub(super) struct Seeker<'a> {
    pub tiers: &'a Tiers,
    pub tier: Tier,
    /// The tier's budget that is short, if it is one.
    pub short: Option<&'a Budget>,
    /// The owners under it.
    pub within: BudgetPath,
    pub requester: BudgetPath,
    pub is_tenant: bool,
    /// Whether its victims may go to borrowed memory if need be.
    pub may_borrow: bool,
    pub failures: &'a mut Failures,
}

/// The victims that could not be written out for one request.
#[derive(Default)]
pub(super) struct Failures {
    /// Why the first failed.
    pub cause: Option<Error>,
    pub ruled_out: Refusals,
    /// Whether victims go to borrowed memory, since the tiers have no room for them.
    pub borrows: bool,
}

impl Seeker<'_> {
    pub fn has_way_down(&self) -> bool {
        match self.tier {
            Tier::Device => self.tiers.host.is_some() || self.tiers.file.is_some(),
            Tier::Host => self.tiers.file.is_some(),
            Tier::File => false,
        }
    }

    /// Whether the tier's copy could leave now, and if so whether with no write.
    pub fn could_leave(&self, entry: &Entry, state: &State) -> Option<bool> {
        let is_held = match self.tier {
            Tier::Device => state.is_pinned() || state.is_never_evicted,
            // A pin keeps the contents on the device, if they have got there.
            _ => state.is_pinned() && state.copies.device.is_none(),
        };
        if is_held || state.phase != Phase::Still || !state.copies.has(self.tier) {
            return None;
        }
        if state.copies.can_spare(self.tier) {
            return Some(true);
        }
        (self.has_way_down() && !self.rules_out(entry, state)).then_some(false)
    }

    fn rules_out(&self, entry: &Entry, state: &State) -> bool {
        (self.failures.ruled_out).cover(&entry.owner, state.stored_bytes)
    }

    /// How `owner` stands, unless its refunds would not reach the budget that is short.
    fn standing_of(&self, owner: &SpillOwner) -> Option<Standing> {
        let mut between = lineage(owner.budget(self.tier)).take_while(|&it| Some(it) != self.short);
        let is_cut_off = self.short.is_some() && between.any(Budget::is_prepaid);
        (!is_cut_off).then(|| standing(owner.budget(Tier::Device), &self.requester))
    }
}

/// A copy that could be evicted. It doesn't keep its buffer alive.
pub(super) struct Victim {
    pub entry: Weak<Entry>,
    pub rank: Rank,
    pub place: Place,
    /// What it frees: of the budget that is short, or else of the tier.
    pub bytes: u64,
    /// The bytes that have been evicted in its stead.
    pub spared_bytes: u64,
    history: History,
    is_clean: bool,
}

pub(super) struct Survey<'a> {
    pub seeker: &'a Seeker<'a>,
    pub victims: Vec<Victim>,
    /// By card: its index among the victims, if it is one.
    judged: AddressMap<Option<usize>>,
    standings: BTreeMap<Option<BudgetId>, Option<Standing>>,
    forecast: Forecast,
    pub evicted_bytes: u64,
    patience_bytes: u64,
    /// One that will be gone, or can be evicted, when its move ends.
    pub moving: Option<Weak<Entry>>,
    /// The most that victims, and buffers that are moving, could free.
    pub loose_bytes: u64,
    pub pinned_bytes: u64,
    /// The first rank that has buffers which it didn't look at.
    pub unseen_from: Option<Rank>,
    /// The ranks and sizes that those are like.
    pub unseen: Vec<(Rank, u64)>,
}

impl<'a> Survey<'a> {
    pub fn take(seeker: &'a Seeker<'a>, depth: usize, wanted_bytes: u64) -> Self {
        let (tier, now) = (seeker.tier as usize, seeker.tiers.now());
        let mut lists = seeker.tiers.registry.lists.lock();
        let (trend, evicted_bytes) = (lists.trend, lists.evicted_bytes[tier]);
        let sample = lists.queues[tier].sample(&Sampling {
            within: &seeker.within,
            requester: &seeker.requester,
            depth,
            wanted_bytes,
            newest: trend.newest_bet(now),
        });
        let patience_bytes = lists.resident_bytes().saturating_mul(PATIENCE);
        drop(lists);
        // Other owners are sampled, and looked through only to spare those who are to go last.
        let last_open = Rank {
            is_needed: true,
            is_awaited: false,
            is_others: seeker.short.is_some(),
            standing: Standing::Open,
            preference: Preference::Normal,
        };
        let mut survey = Self {
            seeker,
            victims: Vec::new(),
            judged: AddressMap::default(),
            standings: BTreeMap::new(),
            forecast: trend.forecast(now, std::iter::empty()),
            evicted_bytes,
            patience_bytes,
            moving: None,
            loose_bytes: 0,
            pinned_bytes: 0,
            unseen_from: sample.skips_owners.then_some(last_open),
            unseen: Vec::new(),
        };
        // Behind those that had no room below there may be a clean one, but an exchange needn't find it.
        let has_other_ways =
            seeker.tier != Tier::Device || (seeker.may_borrow && !seeker.failures.borrows);
        for (entry, more_like_it) in sample.entries {
            let (Some(rank), victim) = survey.judge(&entry) else {
                continue;
            };
            let is_ruled_out = victim.is_none() && seeker.rules_out(&entry, &entry.state.lock());
            if victim.is_none() && !is_ruled_out {
                // So that it doesn't stay at the head of its queue.
                entry.card.stamp(now);
            }
            let unseen = more_like_it.filter(|_| !(is_ruled_out && has_other_ways));
            survey.unseen.extend(unseen.map(|bytes| (rank, bytes)));
        }
        survey.unseen_from = (survey
            .unseen
            .iter()
            .map(|it| it.0)
            .chain(survey.unseen_from))
        .min();
        survey.forecast = trend.forecast(now, survey.victims.iter().map(|it| it.history));
        survey
    }

    /// The buffers in `span` and the one before it, by address, each with its length and its index among the victims.
    pub fn tenants(&mut self, span: Range<u64>) -> Vec<(Range<u64>, Option<usize>)> {
        let Seeker { tiers, tier, .. } = *self.seeker;
        let entries = tiers.registry.lists.lock().queues[tier as usize].around(span);
        let tenant = |(address, entry): (u64, Arc<Entry>)| {
            let known = self.judged.get(&entry.card.id).copied();
            (
                address..address.saturating_add(entry.len),
                known.unwrap_or_else(|| self.judge(&entry).1),
            )
        };
        entries.into_iter().map(tenant).collect()
    }

    /// Gives a buffer's rank, unless the seeker may not have it, and its index if it is a victim.
    fn judge(&mut self, entry: &Arc<Entry>) -> (Option<Rank>, Option<usize>) {
        let (seeker, owner) = (self.seeker, &entry.card.owner);
        self.judged.insert(entry.card.id, None);
        let standing = self.standings.entry(owner.last().copied());
        let standing = *standing.or_insert_with(|| seeker.standing_of(&entry.owner));
        let mut state = entry.state.lock();
        let since = state
            .usage
            .spared_since
            .filter(|_| seeker.tier == Tier::Device);
        let spared_bytes = since.map_or(0, |since| self.evicted_bytes.saturating_sub(since));
        if state.usage.is_awaited && spared_bytes > self.patience_bytes {
            state.usage.is_awaited = false;
            entry.refile(&state);
        }
        let preference = state.preference(seeker.tier);
        // Below the device, a copy that can be spared is nobody's loss.
        let is_needed = preference != Preference::Spare;
        let is_barred = |&it: &Standing| {
            let is_stuck = seeker.tier != Tier::Device && !seeker.has_way_down();
            is_needed && (is_stuck || (it == Standing::Protected && seeker.is_tenant))
        };
        let Some(standing) =
            standing.filter(|it| !is_barred(it) && owner.starts_with(&seeker.within))
        else {
            return (None, None);
        };
        let is_others = seeker.short.is_some() && *owner != seeker.requester;
        let rank = Rank {
            is_needed,
            is_awaited: preference == Preference::Awaited,
            is_others,
            standing,
            preference,
        };
        let (bytes, most_bytes) = entry.bytes_in(seeker.tier, &state, seeker.short.is_some());
        let leaving = seeker.could_leave(entry, &state).filter(|_| bytes > 0);
        let Some((is_clean, place)) = leaving.zip(state.copies.place_in(seeker.tier)) else {
            if state.is_pinned() {
                self.pinned_bytes += most_bytes;
            } else if state.phase == Phase::Moving {
                self.loose_bytes += most_bytes;
                self.moving = Some(entry.card.entry.clone());
            }
            return (Some(rank), None);
        };
        self.loose_bytes += most_bytes;
        self.judged.insert(entry.card.id, Some(self.victims.len()));
        let (entry, history) = (entry.card.entry.clone(), state.usage.history);
        self.victims.push(Victim {
            entry,
            rank,
            place,
            bytes,
            spared_bytes,
            history,
            is_clean,
        });
        (Some(rank), Some(self.victims.len() - 1))
    }

    /// What evicting one of a victim's bytes is expected to cost, beside the other victims of its rank.
    pub fn byte_cost(&self, victim: &Victim) -> f64 {
        let distance = match victim.rank.preference {
            // What was prefetched last is needed last.
            Preference::Awaited => 1.0 + victim.history.touched as f64,
            _ => self.forecast.distance(&victim.history),
        };
        (if victim.is_clean { 1.0 } else { DIRTY_COST }) / distance
    }

    pub fn sees_a_loop(&self) -> bool {
        self.forecast.sees_a_loop()
    }

    /// The period that evicting it would be a bet on; 0 if none.
    pub fn bet_on(&self, victim: &Victim) -> u64 {
        self.forecast.bet_on(&victim.history).unwrap_or(0)
    }
}

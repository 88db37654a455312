//! Making room in a tier, at the expense of the buffers that will miss it least.

use super::entry::{Entry, Phase, State};
use super::policy::{Standing, standing};
use super::registry::{Shelf, Tier};
use super::tiers::{SpillOwner, Tiers};
use crate::device::{Need, Reclaimer, refuser};
use crate::{Budget, Error, Stream};
use std::sync::{Arc, Weak};
use stowmem_core::internal::all_pinned;
use stowmem_core::{Mark, name};

/// One request's search for room in one tier.
pub(super) struct Vacate<'a> {
    tiers: &'a Tiers,
    tier: Tier,
    /// The budget that the request is charged to on the device.
    requester: Option<&'a Budget>,
    /// Whether that is a tenant's, so that other tenants are safe from it.
    is_tenant: bool,
    failures: &'a mut Failures,
}

/// The victims that could not be written out for one request.
#[derive(Default)]
struct Failures {
    /// Why the first failed.
    cause: Option<Error>,
    /// For each, the owner, and a length from which its buffers are not tried again.
    ruled_out: Vec<(SpillOwner, u64)>,
}

/// What a tier holds that a request could have.
#[derive(Default)]
struct Survey {
    /// Best first, each with the bytes that it would free. They are not kept alive.
    victims: Vec<(Weak<Entry>, u64)>,
    /// One that will be gone, or can be evicted, when its move ends.
    moving: Option<Arc<Entry>>,
    /// Of victims, and of buffers that are moving.
    loose_bytes: u64,
    pinned_bytes: u64,
    is_partial: bool,
}

/// The bytes by which a budget refused.
fn excess(error: &Error) -> u64 {
    match *error {
        Error::OverLimit {
            requested_bytes,
            used_bytes,
            limit_bytes,
            ..
        } => (used_bytes.saturating_add(requested_bytes)).saturating_sub(limit_bytes),
        _ => 0,
    }
}

impl<'a> Vacate<'a> {
    fn new(
        tiers: &'a Tiers,
        stream: &'a Stream,
        tier: Tier,
        requester: Option<&'a Budget>,
        failures: &'a mut Failures,
    ) -> Self {
        let shared = stream.device_state();
        let requester = requester.or(shared.budget.as_ref());
        Self {
            tiers,
            tier,
            requester,
            is_tenant: requester != shared.budget.as_ref(),
            failures,
        }
    }

    /// Runs `attempt`, which gets room for `entry` in a tier below the device, and
    /// again after each other copy that can leave that tier.
    pub fn below<T>(
        entry: &Entry,
        tier: Tier,
        mut attempt: impl FnMut() -> Result<T, Error>,
    ) -> Result<T, Error> {
        let (requester, failures) = (entry.owner.budget(Tier::Device), &mut Failures::default());
        let mut vacate = Vacate::new(&entry.tiers, &entry.home, tier, requester, failures);
        loop {
            let error = match attempt() {
                Err(error) if error.is_shortage() => error,
                outcome => return outcome,
            };
            let survey = vacate.survey(refuser(entry.owner.budget(tier), &error), 1);
            if !vacate.evict(&survey.victims, 1) {
                return Err(vacate.failures.cause.unwrap_or(error));
            }
        }
    }

    /// Whether the tier's copy could leave now, and if so whether with no write.
    fn could_leave(&self, entry: &Entry, state: &State) -> Option<bool> {
        let is_held = match self.tier {
            Tier::Device => state.is_pinned(),
            // A pin keeps the contents on the device, if they have got there.
            _ => state.is_pinned() && state.copies.device.is_none(),
        };
        if is_held || state.phase != Phase::Still || !state.copies.has(self.tier) {
            return None;
        }
        if state.copies.can_spare(self.tier) {
            return Some(true);
        }
        let has_way_down = match self.tier {
            Tier::Device => self.tiers.host.is_some() || self.tiers.file.is_some(),
            Tier::Host => self.tiers.file.is_some(),
            Tier::File => false,
        };
        let rules_out = |(owner, len): &(SpillOwner, u64)| {
            Arc::ptr_eq(&owner.0, &entry.owner.0) && entry.len >= *len
        };
        (has_way_down && !self.failures.ruled_out.iter().any(rules_out)).then_some(false)
    }

    /// Looks at a sample of the buffers charged `within` a budget, or at all of
    /// them if the sample can't free `wanted_bytes`.
    fn survey(&self, within: Option<&Budget>, wanted_bytes: u64) -> Survey {
        let survey = self.look(within, false);
        if survey.is_partial && (survey.victims.is_empty() || survey.loose_bytes < wanted_bytes) {
            return self.look(within, true);
        }
        survey
    }

    fn look(&self, within: Option<&Budget>, all: bool) -> Survey {
        let shelf = match self.tier {
            Tier::Device => Shelf::Device,
            Tier::Host => Shelf::Host,
            Tier::File => Shelf::File,
        };
        let (entries, is_partial) = self.tiers.registry.sample(shelf, all);
        let (mut survey, mut ranked) = (Survey::default(), Vec::new());
        let now = self.tiers.now();
        for entry in entries.into_iter().filter(|entry| entry.len > 0) {
            let charged = entry.owner.budget(self.tier);
            if within.is_some_and(|all| !charged.is_some_and(|own| own.is_within(all))) {
                continue;
            }
            let owner = entry.owner.budget(Tier::Device);
            let standing = standing(owner, self.requester);
            // When a budget refuses, the requester pays with its own buffers first.
            let is_others = within.is_some() && owner != self.requester;
            let state = entry.state.lock();
            let (leaving, rank) = (self.could_leave(&entry, &state), state.usage.rank(now));
            let (is_pinned, phase) = (state.is_pinned(), state.phase);
            let bytes = match &state.copies.device {
                Some(copy) if within.is_none() => copy.memory.held_bytes(),
                _ => entry.footprint,
            };
            drop(state);
            // Below the device, a copy that can be spared is nobody's loss.
            let is_spare = self.tier != Tier::Device && leaving == Some(true);
            if standing == Standing::Protected && self.is_tenant && !is_spare {
                continue;
            }
            if leaving.is_some() {
                survey.loose_bytes += bytes;
                let victim = (Arc::downgrade(&entry), bytes);
                ranked.push(((!is_spare, is_others, standing, rank), victim));
            } else if is_pinned {
                survey.pinned_bytes += bytes;
            } else if phase == Phase::Moving {
                survey.loose_bytes += bytes;
                survey.moving = Some(entry);
            }
        }
        ranked.sort_by_key(|&(key, _)| key);
        survey.victims = ranked.into_iter().map(|(_, victim)| victim).collect();
        survey.is_partial = is_partial;
        survey
    }

    /// Evicts victims in order until `wanted_bytes` have gone. Says whether a second
    /// attempt is worth making: something has gone, or has changed since the survey.
    fn evict(&mut self, victims: &[(Weak<Entry>, u64)], wanted_bytes: u64) -> bool {
        let (mut freed_bytes, mut is_stale) = (0, false);
        for (entry, bytes) in victims {
            let Some(entry) = entry.upgrade() else {
                return true;
            };
            match self.evict_one(&entry) {
                Ok(()) => freed_bytes += bytes,
                Err(Error::Pinned) => is_stale = true,
                Err(error) => {
                    self.failures.cause.get_or_insert(error);
                    // A shorter buffer may fit where this one didn't. Other faults would strike it too.
                    let len = if error.is_out_of_memory() {
                        entry.len
                    } else {
                        0
                    };
                    self.failures.ruled_out.push((entry.owner.clone(), len));
                    return true;
                }
            }
            if freed_bytes >= wanted_bytes {
                break;
            }
        }
        freed_bytes > 0 || is_stale
    }

    fn evict_one(&self, entry: &Arc<Entry>) -> Result<(), Error> {
        let state = entry.state.lock();
        let is_spare = self.could_leave(entry, &state).ok_or(Error::Pinned)?;
        let claim = entry.claim(state, Phase::Moving);
        match (self.tier, is_spare) {
            (Tier::Device, true) => claim.depart(),
            (Tier::Device, false) => claim.copy_down().and_then(|()| claim.depart()),
            (tier, true) => {
                claim.drop_copy(tier);
                Ok(())
            }
            (tier, false) => claim.copy_to_file().map(|()| claim.drop_copy(tier)),
        }
    }
}

impl Reclaimer for Tiers {
    fn trim(&self) -> Result<(), Error> {
        self.file_frees.finish();
        Ok(())
    }

    fn reclaim(&self, need: &mut Need<'_>) -> Result<bool, Error> {
        let (error, request, may_block) = (need.error, need.request, need.may_block());
        let notes = need
            .notes
            .get_or_insert_with(|| Box::new(Failures::default()));
        let Some(failures) = notes.downcast_mut().filter(|_| error.is_out_of_memory()) else {
            return Ok(false);
        };
        let mut vacate = Vacate::new(self, need.stream, Tier::Device, request.budget, failures);
        let device = need.stream.device_state();
        let within = refuser(vacate.requester, &error);
        let lacking_bytes = if within.is_some() {
            excess(&error)
        } else {
            (device.handed_out_bytes().saturating_add(request.len()))
                .saturating_sub(device.ceiling_bytes())
        };
        let survey = vacate.survey(within, lacking_bytes);
        if self.registry.departures() != need.departures {
            return Ok(true);
        }
        // Nothing is evicted for a request that would fail anyway.
        if survey.loose_bytes < lacking_bytes.max(1) {
            let would_fit = survey.loose_bytes + survey.pinned_bytes >= lacking_bytes.max(1);
            return Err(match vacate.failures.cause {
                Some(cause) => cause,
                None if would_fit => all_pinned(
                    within.map_or(name!("device"), Budget::name),
                    request.len(),
                    survey.pinned_bytes,
                ),
                None => error,
            });
        }
        if !may_block {
            return Err(Error::WouldBlock { mark: Mark::IDLE });
        }
        if !vacate.evict(&survey.victims, lacking_bytes)
            && let Some(entry) = survey.moving
        {
            drop(entry.wait_while(|phase| phase == Phase::Moving));
        }
        Ok(true)
    }
}

//! One tier's copies, kept so that a few likely victims can be found without looking at the rest.
//!
//! There is a queue for each owner, preference and class of size, in order of last use. A pin
//! only stamps its buffer's card, and the queue catches up when that buffer comes to its head.

use super::entry::Entry;
use super::policy::Preference;
use crate::device::BudgetPath;
use crate::sys::AddressMap;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Bound, Range};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Arc, Weak};

/// For each step of a sample's depth: how many owners it takes in, how many buffers may catch up in
/// a queue, and how many it takes from one end of a queue whose buffers are small beside the need.
const OWNERS_PER_DEPTH: usize = 8;
const CATCH_UPS_PER_DEPTH: usize = 32;
const SMALL_ONES_PER_DEPTH: usize = 16;

/// What the queues know of a buffer without its lock.
pub(super) struct Card {
    pub entry: Weak<Entry>,
    pub id: u64,
    /// Of the budget that it is charged to on the device.
    pub owner: BudgetPath,
    /// It only ranks victims, so loom need not know of it.
    last_use: AtomicU64,
}

impl Card {
    pub fn new(id: u64, owner: BudgetPath) -> Self {
        Self {
            entry: Weak::new(),
            id,
            owner,
            last_use: AtomicU64::new(0),
        }
    }

    #[inline]
    pub fn stamp(&self, now: u64) {
        self.last_use.store(now, Relaxed);
    }
}

struct Record {
    card: Arc<Card>,
    preference: Preference,
    /// Its place in its queue: a last use, maybe an earlier one.
    stamp: u64,
    bytes: u64,
    address: Option<u64>,
}

/// Sizes within a factor of four share a class.
type Group = (Preference, u32);
/// Stamps, each with a card's id.
type Queue = BTreeSet<(u64, u64)>;

impl Record {
    fn group(&self) -> Group {
        (self.preference, self.bytes.max(1).ilog2() / 2)
    }
}

#[derive(Default)]
pub(super) struct Queues {
    records: AddressMap<Record>,
    /// No map or queue here is empty.
    owners: BTreeMap<BudgetPath, BTreeMap<Group, Queue>>,
    by_address: BTreeMap<u64, u64>,
    /// The owner that the last sample ended with.
    hand: BudgetPath,
}

/// Which buffers to look at.
pub(super) struct Sampling<'a> {
    /// Only those under this budget.
    pub within: &'a BudgetPath,
    /// Its queues and its ancestors' are always taken in.
    pub requester: &'a BudgetPath,
    /// The fewest to take from each end of a queue.
    pub depth: usize,
    pub wanted_bytes: u64,
    /// The newest stamp to take from a queue's new end.
    pub newest: u64,
}

#[derive(Default)]
pub(super) struct Sample {
    /// Each has its bytes beside it if its queue, of much the same sizes, has others that were left out.
    pub entries: Vec<(Arc<Entry>, Option<u64>)>,
    pub skips_owners: bool,
}

impl Queues {
    pub fn insert(
        &mut self,
        card: &Arc<Card>,
        preference: Preference,
        bytes: u64,
        address: Option<u64>,
    ) {
        let stamp = card.last_use.load(Relaxed);
        let record = Record {
            card: card.clone(),
            preference,
            stamp,
            bytes,
            address,
        };
        let groups = self.owners.entry(card.owner.clone()).or_default();
        groups
            .entry(record.group())
            .or_default()
            .insert((stamp, card.id));
        self.by_address
            .extend(address.map(|address| (address, card.id)));
        self.records.insert(card.id, record);
    }

    pub fn remove(&mut self, id: u64) {
        self.take(id);
    }

    fn take(&mut self, id: u64) -> Option<Record> {
        let record = self.records.remove(&id)?;
        // Its memory has been freed, so another may be at that address already.
        if let Some(address) = record
            .address
            .filter(|it| self.by_address.get(it) == Some(&id))
        {
            self.by_address.remove(&address);
        }
        let groups = self.owners.get_mut(&record.card.owner)?;
        let queue = groups.get_mut(&record.group())?;
        queue.remove(&(record.stamp, id));
        if queue.is_empty() && groups.remove(&record.group()).is_some() && groups.is_empty() {
            self.owners.remove(&record.card.owner);
        }
        Some(record)
    }

    /// Moves a buffer, if it is here, to the queue of `preference`.
    pub fn prefer(&mut self, id: u64, preference: Preference) {
        if self
            .records
            .get(&id)
            .is_some_and(|it| it.preference != preference)
            && let Some(old) = self.take(id)
        {
            self.insert(&old.card, preference, old.bytes, old.address);
        }
    }

    pub fn resize(&mut self, id: u64, bytes: u64) {
        if let Some(old) = self.take(id) {
            self.insert(&old.card, old.preference, bytes, old.address);
        }
    }

    pub fn all(&self) -> Vec<Arc<Entry>> {
        let ids = self.owners.values().flat_map(BTreeMap::values).flatten();
        ids.filter_map(|it| self.records[&it.1].card.entry.upgrade())
            .collect()
    }

    /// Those that start in `span`, and the last that starts before it, each with its address.
    pub fn around(&self, span: Range<u64>) -> Vec<(u64, Arc<Entry>)> {
        let before = self.by_address.range(..span.start).next_back();
        let entry = |(&address, id)| Some((address, self.records[id].card.entry.upgrade()?));
        before
            .into_iter()
            .chain(self.by_address.range(span))
            .filter_map(entry)
            .collect()
    }

    pub fn sample(&mut self, how: &Sampling<'_>) -> Sample {
        let mut sample = Sample::default();
        let is_within = |owner: &&BudgetPath| owner.starts_with(how.within);
        let hand = Some(&self.hand).filter(is_within).unwrap_or(how.within);
        let later = self
            .owners
            .range::<BudgetPath, _>((Bound::Excluded(hand), Bound::Unbounded));
        let earlier = self.owners.range::<BudgetPath, _>(how.within..=hand);
        let mut in_turn =
            (later.map(|it| it.0).take_while(is_within)).chain(earlier.map(|it| it.0));
        let mut owners: Vec<_> = in_turn
            .by_ref()
            .take(how.depth.saturating_mul(OWNERS_PER_DEPTH))
            .cloned()
            .collect();
        sample.skips_owners = in_turn.next().is_some();
        if let Some(last) = owners.last().filter(|_| sample.skips_owners).cloned() {
            self.hand = last;
            let own = (0..=how.requester.len()).map(|len| how.requester[..len].into());
            owners.extend(own.filter(|it| is_within(&it)));
            owners.sort_unstable();
            owners.dedup();
        }
        for owner in owners {
            // The first preference that has enough by itself. Of later ones, a glimpse will do.
            let mut sufficient = None;
            for (&(preference, _), queue) in self.owners.get_mut(&owner).into_iter().flatten() {
                let is_glimpse = sufficient.is_some_and(|it| it < preference);
                let wanted_bytes = if is_glimpse { 0 } else { how.wanted_bytes };
                let how = &Sampling {
                    wanted_bytes,
                    ..*how
                };
                catch_up(
                    queue,
                    &mut self.records,
                    how.depth.saturating_mul(CATCH_UPS_PER_DEPTH),
                );
                let oldest = from_one_end(queue.iter(), &self.records, how);
                let rest = queue.range(..=(how.newest, u64::MAX)).rev();
                let newest = from_one_end(
                    rest.take_while(|&it| Some(it) > oldest.last()),
                    &self.records,
                    how,
                );
                let has_more = oldest.len() + newest.len() < queue.len();
                let records = oldest.iter().chain(&newest).map(|it| &self.records[&it.1]);
                if records.clone().map(|it| it.bytes).sum::<u64>() >= wanted_bytes {
                    sufficient.get_or_insert(preference);
                }
                let listed =
                    |it: &Record| Some((it.card.entry.upgrade()?, has_more.then_some(it.bytes)));
                sample.entries.extend(records.filter_map(listed));
            }
        }
        sample
    }
}

/// Moves back up to `most` buffers that are at the head, but have been used since they were queued.
fn catch_up(queue: &mut Queue, records: &mut AddressMap<Record>, most: usize) {
    for _ in 0..most {
        let head = queue.first().and_then(|it| records.get_mut(&it.1));
        let Some(record) = head.filter(|it| it.card.last_use.load(Relaxed) > it.stamp) else {
            return;
        };
        queue.pop_first();
        record.stamp = record.card.last_use.load(Relaxed);
        queue.insert((record.stamp, record.card.id));
    }
}

fn from_one_end<'q>(
    places: impl Iterator<Item = &'q (u64, u64)>,
    records: &AddressMap<Record>,
    how: &Sampling<'_>,
) -> Vec<(u64, u64)> {
    let (mut taken, mut bytes) = (Vec::new(), 0u64);
    for place in places.take(how.depth.saturating_mul(SMALL_ONES_PER_DEPTH)) {
        if taken.len() >= how.depth && bytes / 2 >= how.wanted_bytes {
            break;
        }
        bytes = bytes.saturating_add(records[&place.1].bytes);
        taken.push(*place);
    }
    taken
}

//! Things to release once some work has ended: freed blocks, released chunks, a failed copy's staging.
//!
//! Each stream's fences are kept in order, so finding what is due costs one question for each
//! stream and a step for each fence that has finished, however much is still waiting.

use super::{Fence, StreamTimeline};
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

/// Names an item for as long as it is listed. Later items have greater keys.
pub(crate) type Key = u64;

pub(crate) struct Deferred<T> {
    /// Each with the work that it still waits for.
    items: BTreeMap<Key, (T, Vec<Fence>)>,
    watched: Vec<Watch>,
    /// New, or with fewer fences than when they were last judged.
    changed: Vec<Key>,
    due: BTreeSet<Key>,
    next_key: Key,
}

/// The epochs that items wait for on one timeline.
struct Watch(Arc<StreamTimeline>, BTreeSet<(u64, Key)>);

impl<T> Default for Deferred<T> {
    fn default() -> Self {
        Self {
            items: BTreeMap::new(),
            watched: Vec::new(),
            changed: Vec::new(),
            due: BTreeSet::new(),
            next_key: 0,
        }
    }
}

impl<T> Deferred<T> {
    pub fn push(&mut self, item: T, fences: Vec<Fence>) -> Key {
        let key = self.next_key;
        self.next_key += 1;
        for fence in &fences {
            match self.watched.iter_mut().find(|it| fence.is_on(&it.0)) {
                Some(Watch(_, epochs)) => drop(epochs.insert((fence.epoch, key))),
                None => {
                    (self.watched).push(Watch(fence.timeline.clone(), [(fence.epoch, key)].into()))
                }
            }
        }
        self.items.insert(key, (item, fences));
        self.changed.push(key);
        key
    }

    /// Takes an item out, due or not, with the work that it still waits for.
    pub fn remove(&mut self, key: Key) -> Option<(T, Vec<Fence>)> {
        let (item, fences) = self.items.remove(&key)?;
        self.due.remove(&key);
        self.watched.retain_mut(|Watch(timeline, epochs)| {
            for fence in fences.iter().filter(|fence| fence.is_on(timeline)) {
                epochs.remove(&(fence.epoch, key));
            }
            !epochs.is_empty()
        });
        Some((item, fences))
    }

    /// Strikes out the fences that have finished. An item with none left is due.
    pub fn advance(&mut self, is_finished: impl FnMut(&Fence) -> bool) {
        self.strike_out(is_finished);
        self.judge(<[_]>::is_empty);
    }

    pub fn strike_out(&mut self, mut is_finished: impl FnMut(&Fence) -> bool) {
        self.watched.retain_mut(|Watch(timeline, epochs)| {
            while let Some(&(epoch, key)) = epochs.first()
                && is_finished(&Fence::at(timeline, epoch))
            {
                epochs.pop_first();
                if let Some((_, fences)) = self.items.get_mut(&key) {
                    fences.retain(|fence| !fence.is_on(timeline) || fence.epoch > epoch);
                }
                self.changed.push(key);
            }
            !epochs.is_empty()
        });
    }

    /// Makes due the items for which the fences that are left `will_do`.
    pub fn judge(&mut self, will_do: impl Fn(&[Fence]) -> bool) {
        let is_due = |key: &Key| self.items.get(key).is_some_and(|it| will_do(&it.1));
        self.due.extend(self.changed.drain(..).filter(is_due));
    }

    pub fn has_due(&self) -> bool {
        !self.due.is_empty()
    }

    pub fn pop_due(&mut self) -> Option<(T, Vec<Fence>)> {
        self.remove(*self.due.first()?)
    }

    pub fn len(&self) -> usize {
        self.items.len()
    }

    /// Oldest first.
    pub fn iter(&self) -> impl Iterator<Item = (Key, &T, &[Fence])> {
        (self.items.iter()).map(|(&key, (item, fences))| (key, item, &fences[..]))
    }

    /// The latest work that is waited for, on each timeline.
    pub fn fences(&self) -> impl Iterator<Item = Fence> {
        (self.watched.iter()).filter_map(|it| Some(Fence::at(&it.0, it.1.last()?.0)))
    }
}

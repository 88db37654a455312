//! Private pools, such as those of CUDA graphs: which entries and segments are theirs.
//!
//! Newer snapshots name each entry's pool. In older ones only the final segments do, so
//! an entry is a pool's if its address is in such a segment, and that segment lasted.

use super::{
    Entry, Kind,
    record::{Record, Walk},
};
use crate::{Pool, ReadError, limits};
use std::collections::BTreeMap;

/// The private pools that have been seen. Number 0 is the default pool.
#[derive(Default)]
pub(super) struct Pools {
    numbers: BTreeMap<[u64; 2], u16>,
}

impl Pools {
    /// The number of the pool under `key`, if `record` names one.
    pub fn named(
        &mut self,
        walk: &Walk<'_>,
        record: Record<'_>,
        key: &str,
    ) -> Result<Option<u16>, ReadError> {
        let Some(id) = record.get(key).and_then(|id| walk.pair(id)) else {
            return Ok(None);
        };
        if id == [0, 0] {
            return Ok(Some(0));
        }
        let next = u16::try_from(self.numbers.len() + 1)
            .map_err(|_| ReadError::over_limit(limits::POOLS, "pools"))?;
        Ok(Some(*self.numbers.entry(id).or_insert(next)))
    }

    /// Sets each entry's pool.
    pub fn assign(
        &mut self,
        walk: &Walk<'_>,
        segments: &[Record<'_>],
        entries: &mut [Entry<'_>],
    ) -> Result<(), ReadError> {
        // Each private segment's end and pool, by its address.
        let mut ranges = BTreeMap::new();
        for &segment in segments {
            if let Some(pool @ 1..) = self.named(walk, segment, "segment_pool_id")?
                && let (Some(start), Some(size)) =
                    (segment.number("address"), segment.number("total_size"))
            {
                ranges.insert(start, (start.saturating_add(size), pool));
            }
        }
        for entry in entries.iter_mut().rev() {
            let address = entry.record.number("addr").unwrap_or(0);
            if entry.kind == Kind::Shrink && entry.record.text("action") == Some(b"segment_free") {
                let end = address.saturating_add(entry.size);
                while let Some((&start, _)) = ranges
                    .range(..end)
                    .next_back()
                    .filter(|range| range.1.0 > address)
                {
                    ranges.remove(&start);
                }
            }
            let range = ranges
                .range(..=address)
                .next_back()
                .filter(|range| address < range.1.0);
            let named = self.named(walk, entry.record, "pool_id")?;
            entry.pool = named.or(range.map(|range| range.1.1)).unwrap_or(0);
        }
        Ok(())
    }

    /// The private pools in the order of their numbers, holding nothing yet.
    pub fn list(&self) -> Vec<Pool> {
        let mut pools = vec![Pool::default(); self.numbers.len()];
        for (&[first, second], &number) in &self.numbers {
            pools[usize::from(number) - 1].name = format!("({first}, {second})");
        }
        pools
    }
}

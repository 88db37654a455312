//! What must hold between steps.

use super::item::{Item, Memory};
use super::{FILE_LIMIT, HOST_LIMIT, TENANT_LIMIT, World};
use std::collections::BTreeSet;
use stowmem::Tier;

impl World {
    pub(super) fn check_memory(&self, at: &str) {
        assert_eq!(self.sim.violations(), [], "{at}");
        assert_eq!(self.device.check(), Ok(()), "{at}");
        let mut ranges = self.addresses.clone();
        for item in &self.items {
            let mut address = item.fixed_address();
            if let Memory::Spillable(buffer, pins) = &item.memory {
                for (pin, pinned_at) in pins {
                    assert_eq!(buffer.tier(), Some(Tier::Device), "{at}");
                    assert_eq!(
                        [pin.address(), *pinned_at],
                        [*address.get_or_insert(*pinned_at); 2]
                    );
                }
            }
            let Some(address) = address else { continue };
            assert_eq!(address % item.align, 0, "{at}");
            let must_be_backed = item.is_pinned() || matches!(item.memory, Memory::Plain(_));
            assert!(!must_be_backed || self.sim.is_backed(address, item.len));
            ranges.push(address..address + item.len);
        }
        ranges.sort_by_key(|range| range.start);
        let are_apart = ranges.windows(2).all(|pair| pair[0].end <= pair[1].start);
        assert!(are_apart, "{at}: {ranges:x?}");

        let charged = self.items.iter().filter(|item| item.charged);
        let pages = charged.clone().filter_map(|item| item.pages(self.page));
        let paged_bytes = pages.flatten().collect::<BTreeSet<_>>().len() as u64 * self.page;
        let blocks = charged.filter(|item| item.paged_ranges().is_none());
        let block_bytes: u64 = (blocks.map(|item| item.resident_len().next_multiple_of(256))).sum();
        let charges = paged_bytes + block_bytes + self.check_line(at);
        assert_eq!(self.tenant.used_bytes(), charges, "{at}");
        assert!(charges <= TENANT_LIMIT, "{at}");
    }

    pub(super) fn check_figures(&self, at: &str) {
        let stats = self.device.stats();
        let pages = self.items.iter().filter_map(|item| item.pages(self.page));
        let paged_bytes = pages.flatten().collect::<BTreeSet<_>>().len() as u64 * self.page;
        let blocks = self
            .items
            .iter()
            .filter(|item| item.paged_ranges().is_none());
        let raw = self.addresses.iter().map(|range| range.end - range.start);
        let requested = paged_bytes + blocks.map(Item::resident_len).chain(raw).sum::<u64>();
        let for_graphs = self.pool.held_bytes();
        assert_eq!(stats.requested_bytes, requested + for_graphs, "{at}");
        assert!(for_graphs == 0 || !self.graphs.is_empty(), "{at}");
        let parts =
            stats.handed_out_bytes + stats.cached_bytes + stats.waiting_bytes + stats.idle_bytes;
        assert_eq!(
            [stats.held_bytes, parts],
            [self.sim.held_bytes(); 2],
            "{at}"
        );

        let stored = |item: &Item| match item.memory {
            Memory::Spillable(..) => item.resident_len(),
            Memory::SpillableSparse(_) => (item.paged_ranges().into_iter().flatten())
                .map(|it| it.end - it.start)
                .sum(),
            Memory::Plain(_) | Memory::Sparse(_) => 0,
        };
        let spilled = self.device.spill_stats();
        let of_items: u64 = self.items.iter().map(stored).sum();
        // A pool that has slept is spillable until it is next used.
        let in_all = of_items..=of_items + for_graphs;
        assert!(in_all.contains(&spilled.device.stored_bytes), "{at}");
        assert!(spilled.host.held_bytes <= HOST_LIMIT, "{at}");
        assert!(spilled.borrowed.stored_bytes <= self.capacity, "{at}");
        assert!(spilled.host.peak_stored_bytes <= HOST_LIMIT, "{at}");
        assert!(spilled.file.peak_stored_bytes <= FILE_LIMIT, "{at}");
    }
}

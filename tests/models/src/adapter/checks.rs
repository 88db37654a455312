//! What must hold between steps.

use super::item::{Item, Memory};
use super::{FILE_LIMIT, HOST_LIMIT, TENANT_LIMIT, World};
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

        let charge = |item: &Item| {
            let rounded = item.resident_len().next_multiple_of(256);
            item.page_bytes(self.page).unwrap_or(rounded)
        };
        let charged = self.items.iter().filter(|item| item.charged);
        let charges = charged.map(charge).sum::<u64>() + self.check_line(at);
        assert_eq!(self.tenant.used_bytes(), charges, "{at}");
        assert!(charges <= TENANT_LIMIT, "{at}");
    }

    pub(super) fn check_figures(&self, at: &str) {
        let stats = self.device.stats();
        let len = |item: &Item| item.page_bytes(self.page).unwrap_or(item.resident_len());
        let raw = self.addresses.iter().map(|range| range.end - range.start);
        let requested: u64 = self.items.iter().map(len).chain(raw).sum();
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

        let spillable = |item: &&Item| matches!(item.memory, Memory::Spillable(..));
        let resident = self.items.iter().filter(spillable).map(Item::resident_len);
        let spilled = self.device.spill_stats();
        assert_eq!(spilled.device.stored_bytes, resident.sum::<u64>(), "{at}");
        assert!(spilled.host.peak_stored_bytes <= HOST_LIMIT, "{at}");
        assert!(spilled.file.peak_stored_bytes <= FILE_LIMIT, "{at}");
    }
}

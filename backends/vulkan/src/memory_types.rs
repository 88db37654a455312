//! Which of a device's memory types suits a use.

use ash::vk::{self, MemoryPropertyFlags as Flags};
use std::cmp::Reverse;

/// What memory is for, which decides its type. See [`Vulkan::for_use`](crate::Vulkan::for_use).
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Use {
    /// The device's own, and the fastest for kernels. The host can't touch it.
    Device,
    /// The host writes it and the device reads it. Reading it on the host may be slow.
    Upload,
    /// The device writes it and the host reads it. It is cached, and may not be coherent.
    Download,
}

/// The types whose bit is set in `allowed`, less those that are not coherent.
pub(crate) fn coherent(table: &vk::PhysicalDeviceMemoryProperties, allowed: u32) -> u32 {
    let types = table.memory_types_as_slice().iter().enumerate();
    let coherent = types.filter(|(_, it)| it.property_flags.contains(Flags::HOST_COHERENT));
    coherent.fold(0, |bits, (index, _)| bits | 1 << index) & allowed
}

/// The best of the types whose bit is set in `allowed`. Drivers list the faster of equals first.
pub(crate) fn choose(
    table: &vk::PhysicalDeviceMemoryProperties,
    allowed: u32,
    purpose: Use,
) -> Option<u32> {
    // Protected, lazily allocated and vendors' types each need more of their user than we know.
    let ordinary =
        Flags::DEVICE_LOCAL | Flags::HOST_VISIBLE | Flags::HOST_COHERENT | Flags::HOST_CACHED;
    let required = match purpose {
        Use::Device => Flags::empty(),
        Use::Upload => Flags::HOST_VISIBLE | Flags::HOST_COHERENT,
        Use::Download => Flags::HOST_VISIBLE,
    };
    let usable = (0..)
        .zip(table.memory_types_as_slice())
        .filter(|(index, it)| {
            allowed >> index & 1 == 1
                && ordinary.contains(it.property_flags)
                && it.property_flags.contains(required)
        });
    let best = usable.min_by_key(|(_, it)| {
        let is = |flag| it.property_flags.contains(flag);
        let heap_bytes = table.memory_heaps[it.heap_index as usize].size;
        let (local, cached) = (is(Flags::DEVICE_LOCAL), is(Flags::HOST_CACHED));
        // On a discrete GPU, what is both local and visible is often a window of 256 MiB.
        Reverse(match purpose {
            Use::Device => (local, true, heap_bytes, !is(Flags::HOST_VISIBLE)),
            Use::Upload => (!local, true, heap_bytes, !cached),
            Use::Download => (cached, !local, heap_bytes, is(Flags::HOST_COHERENT)),
        })
    });
    best.map(|(index, _)| index)
}

#[cfg(test)]
mod tests {
    use super::*;

    /// From heaps' sizes in MiB, and each type's heap and flags.
    fn table(heaps: &[u64], types: &[(u32, u32)]) -> vk::PhysicalDeviceMemoryProperties {
        let heap = |&mib: &u64| vk::MemoryHeap::default().size(mib << 20);
        let kind = |&(heap_index, flags): &(u32, u32)| vk::MemoryType {
            heap_index,
            property_flags: Flags::from_raw(flags),
        };
        vk::PhysicalDeviceMemoryProperties::default()
            .memory_heaps(&Vec::from_iter(heaps.iter().map(heap)))
            .memory_types(&Vec::from_iter(types.iter().map(kind)))
    }

    /// The types for the device, uploads, downloads and staging.
    fn choices(table: &vk::PhysicalDeviceMemoryProperties) -> [u32; 4] {
        let staging = (coherent(table, !0), Use::Download);
        [
            (!0, Use::Device),
            (!0, Use::Upload),
            (!0, Use::Download),
            staging,
        ]
        .map(|(allowed, purpose)| choose(table, allowed, purpose).unwrap())
    }

    // The named GPUs' tables are from DXVK logs that their owners published.

    #[test]
    fn a_discrete_gpu_keeps_its_small_window_free() {
        let rtx_5070_ti = [(1, 0), (0, 0x1), (1, 0x6), (1, 0xe), (2, 0x7)];
        assert_eq!(
            choices(&table(&[15997, 16309, 214], &rtx_5070_ti)),
            [1, 2, 3, 3]
        );
        let older_geforce = [&[(1, 0); 7][..], &[(0, 0x1), (1, 0x6), (1, 0xe), (2, 0x7)]].concat();
        assert_eq!(
            choices(&table(&[6144, 11887, 246], &older_geforce)),
            [7, 8, 9, 9]
        );
        let radeon_polaris = [(0, 0x1), (1, 0x6), (2, 0x7), (1, 0xe)];
        assert_eq!(
            choices(&table(&[3840, 4096, 256], &radeon_polaris)),
            [0, 1, 3, 3]
        );
    }

    #[test]
    fn an_integrated_gpu_uses_the_memory_that_it_shares() {
        let intel_uhd_630 = [(0, 0xf)];
        assert_eq!(choices(&table(&[11887], &intel_uhd_630)), [0; 4]);
    }

    #[test]
    fn a_phone_downloads_through_its_cache_and_stages_in_coherent_memory() {
        let mali_g52 = [(0, 0x7), (0, 0xb), (0, 0x11)];
        assert_eq!(choices(&table(&[4096], &mali_g52)), [0, 0, 1, 0]);
    }

    #[test]
    fn only_allowed_and_ordinary_types_are_chosen() {
        let table = table(&[8192, 16384], &[(0, 0xc1), (0, 0x1), (0, 0x7), (1, 0x6)]);
        let device = |allowed| choose(&table, allowed, Use::Device);
        assert_eq!(
            [!0, 0b1101, 0b1001, 0b0001].map(device),
            [Some(1), Some(2), Some(3), None]
        );
        assert_eq!(choose(&table, 0b0011, Use::Upload), None);
    }
}

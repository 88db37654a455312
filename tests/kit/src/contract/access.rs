//! The promises of `Copies`, `HostAccess` and `host_memory`.

use super::regions::regions_are_large_enough_aligned_and_apart;
use super::rig::{Outcome, Rig, Stop, ensure, pattern, same};
use stowmem_core::Request;
use stowmem_core::backend::RawStream;

pub(super) fn regions_keep_their_own_bytes(rig: &Rig<'_>) -> Outcome {
    let mut written = Vec::new();
    for len in [1, 300, 5000, 20000] {
        let (address, bytes) = (rig.memory(len as u64)?, pattern(len, len));
        // SAFETY: the range is a region of the rig's.
        unsafe { rig.write(address, &bytes) }?;
        written.push((address, bytes));
    }
    // SAFETY: the same ranges.
    (written.iter()).try_for_each(|(address, bytes)| unsafe { rig.expect(*address, bytes) })
}

pub(super) fn fills_and_copies_touch_exactly_their_range(rig: &Rig<'_>) -> Outcome {
    let (copies, stream) = (rig.copies()?, RawStream::DEFAULT);
    let (target, source) = (rig.memory(1000)?, rig.memory(1000)?);
    let (mut expected, other) = (pattern(1, 1000), pattern(2, 1000));
    let host = rig.staging(&other)?;
    let host_start = host.0.as_ptr().cast::<u8>();
    // SAFETY: all ranges are within the rig's memory, and one stream orders their use.
    unsafe {
        rig.write(target, &expected)?;
        rig.write(source, &other)?;
        copies.fill(stream, target + 3, 0x5a, 101)?;
        expected[3..104].fill(0x5a);
        copies.copy(stream, target + 201, source + 7, 99)?;
        expected[201..300].copy_from_slice(&other[7..106]);
        copies.upload(stream, target + 501, host_start.add(13), 77)?;
        expected[501..578].copy_from_slice(&other[13..90]);
        rig.expect(target, &expected)?;
        rig.expect(source, &other)?;

        copies.download(stream, host_start.add(5), target + 1, 9)?;
        rig.settle()?;
        same(
            &host.to_vec(),
            &[&other[..5], &expected[1..10], &other[14..]].concat(),
        )
    }
}

pub(super) fn host_pointers_lead_to_the_same_bytes(rig: &Rig<'_>) -> Outcome {
    let access = rig
        .backend
        .host_access()
        .ok_or(Stop::Lacks("host access"))?;
    let align = rig.backend.granule().min(4096);
    let region = rig.region_of(rig.backend, Request::new(5000).align(align))?;
    let start = access.pointer(region.address);
    let is_aligned = (start.addr().get() as u64).is_multiple_of(align);
    ensure!(is_aligned, "{start:p} is aligned less well than {region:?}");
    let bytes = pattern(3, 5000);
    // SAFETY: the region is new, and long enough.
    unsafe {
        start.as_ptr().copy_from(bytes.as_ptr(), bytes.len());
        access.flush(region.address, 5000)?;
        rig.expect(region.address + 4100, &bytes[4100..])?;
        rig.write(region.address + 301, &bytes[..99])?;
        access.invalidate(region.address + 301, 99)?;
        same(
            std::slice::from_raw_parts(start.as_ptr().add(301), 99),
            &bytes[..99],
        )
    }
}

pub(super) fn host_memory_is_a_backend_that_the_host_can_use(rig: &Rig<'_>) -> Outcome {
    let host = rig
        .backend
        .host_memory()
        .ok_or(Stop::Lacks("host memory"))?;
    ensure!(
        host.host_access()
            .is_some_and(|access| access.is_coherent()),
        "its host memory has no coherent host access"
    );
    Rig::run(host, regions_are_large_enough_aligned_and_apart)?;
    Rig::run(host, super::regions::any_request_gives_a_region_or_an_error)?;
    Rig::run(host, host_pointers_lead_to_the_same_bytes)
}

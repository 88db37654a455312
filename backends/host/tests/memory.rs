//! Host memory is real, lazy, and goes back to the system.
#![cfg(target_os = "linux")]
#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "each test touches only memory that it holds"
)]

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use stowmem_core::backend::HostAccess;
use stowmem_core::{Backend, Error, GIB, KIB, MIB, Request};
use stowmem_host::{Host, SwapSpace};

type Outcome = Result<(), Error>;

/// How much of a range has memory behind it, as the kernel tells.
fn resident_bytes(address: u64, size: u64) -> u64 {
    let page = Host::new().granule();
    let mut entries = vec![0; (size / page * 8) as usize];
    let map = File::open("/proc/self/pagemap").unwrap();
    map.read_exact_at(&mut entries, address / page * 8).unwrap();
    let is_present_or_swapped =
        |entry: &&[u8]| u64::from_ne_bytes((*entry).try_into().unwrap()) >> 62 != 0;
    entries.chunks(8).filter(is_present_or_swapped).count() as u64 * page
}

#[test]
fn released_and_unmapped_memory_goes_back_to_the_system() -> Outcome {
    const SIZE: u64 = 4 * MIB;
    let host = Host::new();
    let pages = host.pages().unwrap();
    let (region, neighbour) = (host.acquire(SIZE.into())?, host.acquire(1.into())?);
    let (base, chunk) = (pages.reserve(GIB)?, pages.create(SIZE)?);
    assert_eq!(base % pages.page_size(), 0);
    let resident = || [region.address, base].map(|address| resident_bytes(address, SIZE));
    unsafe {
        pages.map(base, chunk)?;
        assert_eq!(resident(), [0, 0]);
        host.pointer(neighbour.address).write(9);
        host.pointer(region.address).write_bytes(1, SIZE as usize);
        host.pointer(base).write_bytes(1, SIZE as usize);
        assert_eq!(resident(), [SIZE, SIZE]);
        host.release(region)?;
        pages.unmap(base, chunk)?;
        assert_eq!(resident(), [0, 0]);
        assert_eq!(host.pointer(neighbour.address).read(), 9);
        pages.destroy(chunk)?;
        pages.unreserve(base, GIB)?;
        host.release(neighbour)?;
    }
    assert_eq!(
        (host.held_bytes(), host.peak_held_bytes()),
        (0, 2 * SIZE + neighbour.size)
    );
    Ok(())
}

#[test]
fn locked_memory_goes_back_too() -> Outcome {
    let host = Host::new();
    let pages = host.pages().unwrap();
    let (region, _neighbour) = (host.acquire(1.into())?, host.acquire(1.into())?);
    let (base, chunk) = (pages.reserve(GIB)?, pages.create(2 * MIB)?);
    let resident = || [region.address, base].map(|address| resident_bytes(address, region.size));
    unsafe {
        pages.map(base, chunk)?;
        for address in [region.address, base] {
            rustix::mm::mlock(host.pointer(address).as_ptr().cast(), 1).unwrap();
        }
        assert_eq!(resident(), [region.size; 2]);
        host.release(region)?;
        pages.unmap(base, chunk)?;
    }
    assert_eq!(resident(), [0, 0]);
    Ok(())
}

#[test]
fn a_flush_frees_the_pages_that_a_pool_touched_and_keeps_their_bytes() -> Outcome {
    let space = SwapSpace::create(env!("CARGO_TARGET_TMPDIR"))?;
    let address = space.acquire(MIB.into())?.address;
    unsafe { space.pointer(address).write_bytes(7, MIB as usize) };
    assert_ne!(resident_bytes(address, MIB), 0);
    space.flush()?;
    assert_eq!(resident_bytes(address, MIB), 0);
    assert_eq!(unsafe { space.pointer(address + MIB - 1).read() }, 7);
    Ok(())
}

#[test]
fn a_terabyte_touched_at_its_edges_costs_two_pages() -> Outcome {
    let host = Host::new();
    let region = host.acquire((1024 * GIB).into())?;
    let end = region.address + region.size;
    unsafe {
        host.pointer(region.address).write(1);
        host.pointer(end - 1).write(2);
    }
    let resident = resident_bytes(region.address, 8 * MIB) + resident_bytes(end - 8 * MIB, 8 * MIB);
    assert_eq!(resident, 2 * host.granule());
    Ok(())
}

#[test]
fn scattered_holes_do_not_use_up_the_kernels_mappings() -> Outcome {
    const HOLES: u64 = 70_000;
    let host = Host::builder().page_size(64 * KIB).build()?;
    let pages = host.pages().unwrap();
    let base = pages.reserve(2 * HOLES * 64 * KIB)?;
    let mut doomed = Vec::new();
    for hole in 0..HOLES {
        unsafe { pages.map(base + 2 * hole * 64 * KIB, pages.create(64 * KIB)?)? };
        doomed.push(host.acquire(1.into())?);
        host.acquire(1.into())?;
    }
    doomed
        .into_iter()
        .try_for_each(|region| unsafe { host.release(region) })?;
    assert!(
        fs::read_to_string("/proc/self/maps")
            .unwrap()
            .lines()
            .count()
            < 2000
    );
    Ok(())
}

#[test]
fn the_capacity_is_exact_and_leaves_out_host_memory() -> Outcome {
    let host = Host::builder().capacity(4 * MIB).build()?;
    let (region, _chunk) = (
        host.acquire((2 * MIB).into())?,
        host.pages().unwrap().create(2 * MIB)?,
    );
    assert_eq!(
        host.acquire(MIB.into()),
        Err(Error::DeviceFull {
            requested_bytes: MIB,
            free_bytes: 0
        })
    );
    assert!(matches!(
        host.acquire((5 * MIB).into()),
        Err(Error::NeverFits { .. })
    ));
    let staging = host.host_memory().unwrap();
    let pinned = staging.acquire((8 * MIB).into())?;
    unsafe {
        assert_eq!(
            staging
                .host_access()
                .unwrap()
                .pointer(pinned.address + 8 * MIB - 1)
                .read(),
            0
        );
        host.release(region)?;
    }
    assert_eq!(host.acquire((2 * MIB).into())?.size, 2 * MIB);
    Ok(())
}

#[test]
fn absurd_requests_and_settings_are_errors() -> Outcome {
    let host = Host::new();
    for size in [0, 1 << 62, 1 << 63, u64::MAX - 2 * MIB + 1, u64::MAX] {
        assert!(host.acquire(size.into()).is_err() && host.pages().unwrap().reserve(size).is_err());
    }
    for align in [0, 3, 1 << 62, 1 << 63] {
        assert!(host.acquire(Request::new(1).align(align)).is_err());
    }
    assert!(host.pages().unwrap().create(MIB).is_err());
    assert_eq!(host.peak_held_bytes(), 0);
    assert!(
        [0, 512, 3 * MIB]
            .iter()
            .all(|&size| Host::builder().page_size(size).build().is_err())
    );
    assert!(Host::builder().pages(false).build()?.pages().is_none());
    Ok(())
}

#[test]
fn regions_are_aligned_disjoint_and_keep_their_bytes() -> Outcome {
    let host = Host::new();
    let mut rng = fastrand::Rng::with_seed(2);
    let mut live = Vec::new();
    for _ in 0..3000 {
        let (size, align, stamp) = (
            1 + (rng.u64(..128 * MIB) >> rng.u32(..20)),
            1 << rng.u32(..28),
            rng.u8(1..),
        );
        let region = host.acquire(Request::new(size).align(align))?;
        let span = region.address..region.address + region.size;
        assert!(region.size >= size && span.start % align == 0);
        assert!(
            live.iter().all(
                |(_, other, _): &(_, std::ops::Range<u64>, _)| other.end <= span.start
                    || span.end <= other.start
            )
        );
        unsafe { host.pointer(span.end - 1).write(stamp) };
        live.push((region, span, stamp));
        while live.len() > rng.usize(..400) {
            let (region, span, stamp) = live.swap_remove(rng.usize(..live.len()));
            assert_eq!(unsafe { host.pointer(span.end - 1).read() }, stamp);
            unsafe { host.release(region)? };
        }
    }
    Ok(())
}

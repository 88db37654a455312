//! The promises of `Backend` itself.

use super::rig::{Outcome, Rig, Stop, ensure};
use crate::is_past_largest_alignment;
use stowmem_core::backend::{RawStream, Region};
use stowmem_core::{Backend, Error, MIB, Request};

const LARGEST_FILLED_BYTES: u64 = 256 * MIB;

pub(super) fn check_region(backend: &dyn Backend, request: Request<'_>, region: Region) -> Outcome {
    let rounded = request.size().checked_next_multiple_of(backend.granule());
    let is_enough = rounded.is_some_and(|rounded| region.size >= rounded);
    ensure!(is_enough, "{region:?} is too small for {request:?}");
    let is_aligned = region.address.is_multiple_of(request.alignment());
    ensure!(is_aligned, "{region:?} is not aligned for {request:?}");
    let last = region.address.checked_add(region.size.saturating_sub(1));
    ensure!(last.is_some(), "{region:?} wraps around");
    Ok(())
}

/// Checks that no two ranges, given as address and size, overlap.
pub(super) fn check_apart(mut ranges: Vec<(u64, u64)>) -> Outcome {
    ranges.sort_unstable();
    for pair in ranges.windows(2) {
        ensure!(
            pair[1].0 - pair[0].0 >= pair[0].1,
            "{:x?} overlaps {:x?}",
            pair[0],
            pair[1]
        );
    }
    Ok(())
}

/// A backend may have a largest alignment, or no room at a large one. The model allows the same.
fn may_refuse_alignment(error: Error) -> bool {
    is_past_largest_alignment(error)
        || error.is_out_of_memory()
        || matches!(error, Error::Backend(_))
}

pub(super) fn regions_are_large_enough_aligned_and_apart(rig: &Rig<'_>) -> Outcome {
    let granule = rig.backend.granule();
    ensure!(granule.is_power_of_two(), "the granularity is {granule}");
    let plain = [1, 255, 256, 257, 4097, granule + 1].map(Request::new);
    let aligned = [2, 256, 1024, 4096, 65536].map(|align| Request::new(300).align(align));
    let mut ranges = Vec::new();
    for request in plain.into_iter().chain(aligned) {
        let region = match rig.region_of(rig.backend, request) {
            Err(error) if request.alignment() > granule && may_refuse_alignment(error) => continue,
            result => result?,
        };
        check_region(rig.backend, request, region)?;
        ranges.push((region.address, region.size));
    }
    check_apart(ranges)
}

pub(super) fn any_request_gives_a_region_or_an_error(rig: &Rig<'_>) -> Outcome {
    let huge = [u64::MAX, u64::MAX - 4095, 1 << 63, 1 << 62];
    let requests = (huge.map(Request::new).into_iter())
        .chain(huge.map(|size| Request::new(size).align(1 << 63)))
        .chain([0, 3, 1 << 63].map(|align| Request::new(1).align(align)))
        .chain([Request::new(0)]);
    for request in requests {
        Rig::run(rig.backend, |rig| {
            match rig.region_of(rig.backend, request) {
                Ok(region) => check_region(rig.backend, request, region),
                Err(_) => Ok(()),
            }
        })?;
    }
    rig.memory(1).map(drop)
}

fn check_shortage(error: Error) -> Outcome {
    ensure!(
        error.is_out_of_memory(),
        "want of memory was reported as: {error}"
    );
    Ok(())
}

pub(super) fn more_than_the_capacity_is_out_of_memory(rig: &Rig<'_>) -> Outcome {
    let capacity = rig.backend.capacity().filter(|&bytes| bytes < 1 << 62);
    let size = capacity.ok_or(Stop::Lacks("a capacity"))? + 1;
    match rig.region_of(rig.backend, size.into()) {
        Ok(region) => Err(Stop::Broken(format!(
            "{region:?} is larger than the device"
        ))),
        Err(error) => check_shortage(error),
    }
}

pub(super) fn a_full_device_says_so_and_recovers(rig: &Rig<'_>) -> Outcome {
    let capacity = rig
        .backend
        .capacity()
        .filter(|&bytes| bytes <= LARGEST_FILLED_BYTES);
    let size = capacity.ok_or(Stop::Lacks("a capacity of at most 256 MiB"))? / 4 + 1;
    let fill = |rig: &Rig<'_>| {
        rig.memory(size)?;
        for _ in 1..4 {
            if let Err(error) = rig.region_of(rig.backend, size.into()) {
                return check_shortage(error);
            }
        }
        Err(Stop::Broken(
            "the regions add up to more than the capacity".into(),
        ))
    };
    // Any leak in the earlier rounds leaves no room for the last.
    (0..4).try_for_each(|_| Rig::run(rig.backend, fill))
}

/// Threads that have never met the backend use it at once, and another frees their regions.
pub(super) fn any_thread_may_call(backend: &(dyn Backend + Sync)) -> Outcome {
    let work = || {
        let mut regions = Vec::new();
        for _ in 0..3 {
            let region = backend.acquire(4096.into())?;
            if let (Some(streams), Some(copies)) = (backend.streams(), backend.copies()) {
                for stream in [streams.create_stream(0)?, RawStream::DEFAULT] {
                    // SAFETY: the stream is live, and the region is this thread's alone.
                    unsafe {
                        copies.fill(stream, region.address, 1, 4096)?;
                        streams.sync_stream(stream)?;
                        if stream != RawStream::DEFAULT {
                            streams.destroy_stream(stream)?;
                        }
                    }
                }
            }
            regions.push(region);
        }
        Ok::<_, Error>(regions)
    };
    let results =
        std::thread::scope(|scope| [(); 4].map(|()| scope.spawn(work)).map(|it| it.join()));
    let mut regions = Vec::new();
    for result in results {
        regions.extend(result.unwrap_or_else(|panic| std::panic::resume_unwind(panic))?);
    }
    check_apart(regions.iter().map(|it| (it.address, it.size)).collect())?;
    // SAFETY: each region's work was waited for.
    Ok(regions
        .into_iter()
        .try_for_each(|region| unsafe { backend.release(region) })?)
}

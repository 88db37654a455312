//! The promises of `Pages`.

use super::regions::check_apart;
use super::rig::{Outcome, Rig, Stop, ensure, pattern};
use stowmem_core::backend::{Chunk, Pages};

impl<'a> Rig<'a> {
    fn pages(&self) -> Outcome<(&'a dyn Pages, u64)> {
        let pages = self.backend.pages().ok_or(Stop::Lacks("pages"))?;
        let page = pages.page_size();
        ensure!(page.is_power_of_two(), "the page size is {page}");
        Ok((pages, page))
    }

    fn reservation(&self, size: u64) -> Outcome<u64> {
        let (pages, _) = self.pages()?;
        let address = pages.reserve(size)?;
        // SAFETY: later mappings are undone first.
        self.defer(move || unsafe { pages.unreserve(address, size) });
        Ok(address)
    }

    fn chunk(&self, size: u64) -> Outcome<Chunk> {
        let (pages, _) = self.pages()?;
        let chunk = pages.create(size)?;
        // SAFETY: later mappings are undone first.
        self.defer(move || unsafe { pages.destroy(chunk) });
        ensure!(chunk.size == size, "{chunk:?} was made for {size} bytes");
        Ok(chunk)
    }

    /// # Safety
    /// As `Pages::map`, and the reservation and chunk outlive this rig.
    unsafe fn map(&self, address: u64, chunk: Chunk) -> Outcome {
        let (pages, _) = self.pages()?;
        // SAFETY: the caller's promise.
        unsafe { pages.map(address, chunk) }?;
        // SAFETY: it is mapped, and the device is idle by then.
        self.defer(move || unsafe { pages.unmap(address, chunk) });
        Ok(())
    }
}

pub(super) fn reservations_are_aligned_apart_and_free(rig: &Rig<'_>) -> Outcome {
    let (pages, page) = rig.pages()?;
    let mut ranges = Vec::new();
    // On a small device, these would leave no room for the region if they cost memory.
    let most = pages
        .reservation_hint()
        .map_or(64, |bytes| (bytes / page).clamp(1, 64));
    for size in [1, most.min(3), most].map(|count| count * page) {
        let address = rig.reservation(size)?;
        ensure!(
            address.is_multiple_of(page),
            "{address:#x} is not on a page"
        );
        ranges.push((address, size));
    }
    ranges.push((rig.memory(page)?, page));
    check_apart(ranges)
}

pub(super) fn bad_page_sizes_are_errors(rig: &Rig<'_>) -> Outcome {
    let (pages, page) = rig.pages()?;
    let largest = page.wrapping_neg();
    for size in [0, largest] {
        ensure!(pages.reserve(size).is_err(), "{size} bytes were reserved");
    }
    ensure!(pages.create(0).is_err(), "an empty chunk was made");
    if let Some(capacity) = rig.backend.capacity().filter(|&bytes| bytes < 1 << 62) {
        let result = pages.create((capacity + 1).next_multiple_of(page));
        let is_refused = result.is_err_and(|error| error.is_out_of_memory());
        ensure!(is_refused, "a chunk larger than the device gave {result:?}");
    }
    rig.chunk(page).map(drop)
}

pub(super) fn mapped_chunks_join_into_one_range(rig: &Rig<'_>) -> Outcome {
    let (_, page) = rig.pages()?;
    let start = rig.reservation(5 * page)?;
    let (small, large) = (rig.chunk(page)?, rig.chunk(2 * page)?);
    let half = page.min(500);
    let (seam, bytes) = (start + 3 * page, pattern(4, 2 * half as usize));
    // SAFETY: the mappings are apart and within the reservation, and the bytes within them.
    unsafe {
        rig.map(seam, small)?;
        rig.map(start + page, large)?;
        rig.write(seam - half, &bytes)?;
        rig.expect(seam, &bytes[half as usize..])?;
        rig.expect(seam - half, &bytes)
    }
}

pub(super) fn a_row_maps_as_many_chunks_as_it_says(rig: &Rig<'_>) -> Outcome {
    let (pages, page) = rig.pages()?;
    let mut address = rig.reservation(5 * page)? + page;
    let chunks = [rig.chunk(page)?, rig.chunk(2 * page)?, rig.chunk(page)?];
    let (len, mut rest, mut ends) = (page.min(500), &chunks[..], Vec::new());
    while !rest.is_empty() {
        // SAFETY: the chunks are mapped nowhere, and fit in what is left of the reservation.
        let count = unsafe { pages.map_row(address, rest) }?;
        let offered = rest.len();
        ensure!(
            (1..=offered).contains(&count),
            "{count} of {offered} chunks were mapped"
        );
        for &chunk in &rest[..count] {
            // SAFETY: it is mapped there, and the device is idle by then.
            rig.defer(move || unsafe { pages.unmap(address, chunk) });
            address += chunk.size;
            ends.push((address - len, pattern(ends.len(), len as usize)));
        }
        rest = &rest[count..];
    }
    // SAFETY: each range is the end of a mapped chunk.
    unsafe {
        (ends.iter()).try_for_each(|(at, bytes)| rig.write(*at, bytes))?;
        (ends.iter()).try_for_each(|(at, bytes)| rig.expect(*at, bytes))
    }
}

pub(super) fn a_chunk_can_move_to_another_address(rig: &Rig<'_>) -> Outcome {
    let (_, page) = rig.pages()?;
    let start = rig.reservation(3 * page)?;
    let (mover, neighbour) = (rig.chunk(page)?, rig.chunk(page)?);
    let len = page.min(500) as usize;
    // SAFETY: each page has one chunk at a time, since an inner rig unmaps its own.
    unsafe {
        rig.map(start + page, neighbour)?;
        rig.write(start + page, &pattern(5, len))?;
        for (seed, address) in [start, start + 2 * page, start].into_iter().enumerate() {
            Rig::run(rig.backend, |inner| {
                inner.map(address, mover)?;
                inner.write(address, &pattern(seed, len))?;
                inner.expect(address, &pattern(seed, len))
            })?;
        }
        rig.expect(start + page, &pattern(5, len))
    }
}

//! The contract suite catches backends that break their promises.

use std::cell::RefCell;
use stowmem_core::backend::{
    Copies, EventKind, RawEvent, RawStream, Region, StreamStatus, Streams,
};
use stowmem_core::{Backend, Error, MIB, Request};
use stowmem_sim::Sim;
use stowmem_testkit::{Failure, contract};

#[derive(Clone, Copy, PartialEq)]
enum Flaw {
    None,
    /// It refuses larger alignments than this.
    AlignsTo(u64),
    IgnoresAlignment,
    OverstatesSize,
    Leaks,
    HidesShortage,
    FillsTooMuch,
    WrongStream,
    HastyEvents,
    HastyStreams,
    IgnoresWaits,
}

/// The simulator's addresses lead nowhere, so it is harmless to lie about them.
struct Flawed(Sim, Flaw, RefCell<Vec<Region>>);

// SAFETY: see above.
unsafe impl Backend for Flawed {
    fn acquire(&self, request: Request<'_>) -> Result<Region, Error> {
        let align = request.alignment();
        if matches!(self.1, Flaw::AlignsTo(most) if align > most) {
            return Err(Error::BadAlignment { align });
        }
        let mut region = match (self.0.acquire(request), self.1) {
            (Err(_), Flaw::HidesShortage) => return Err(Error::Unsupported("that")),
            (result, _) => result?,
        };
        let mut originals = self.2.borrow_mut();
        originals.push(region);
        region.token[0] = originals.len() as u64 - 1;
        match self.1 {
            Flaw::IgnoresAlignment => region.address += 1,
            Flaw::OverstatesSize => region.size += 1 << 40,
            _ => {}
        }
        Ok(region)
    }

    unsafe fn release(&self, region: Region) -> Result<(), Error> {
        let original = self.2.borrow()[region.token[0] as usize];
        match self.1 {
            Flaw::Leaks => Ok(()),
            // SAFETY: it is the simulator's region again.
            _ => unsafe { self.0.release(original) },
        }
    }

    fn capacity(&self) -> Option<u64> {
        self.0.capacity()
    }

    fn streams(&self) -> Option<&dyn Streams> {
        Some(self)
    }

    fn copies(&self) -> Option<&dyn Copies> {
        Some(self)
    }
}

// SAFETY: see above. Host memory is passed on as it is.
unsafe impl Copies for Flawed {
    unsafe fn fill(&self, on: RawStream, to: u64, byte: u8, size: u64) -> Result<(), Error> {
        let size = size + u64::from(self.1 == Flaw::FillsTooMuch);
        let on = if self.1 == Flaw::WrongStream {
            RawStream::DEFAULT
        } else {
            on
        };
        // SAFETY: the simulator checks the range.
        unsafe { self.0.fill(on, to, byte, size) }
    }

    unsafe fn upload(
        &self,
        on: RawStream,
        to: u64,
        from: *const u8,
        size: u64,
    ) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe { self.0.upload(on, to, from, size) }
    }

    unsafe fn download(
        &self,
        on: RawStream,
        to: *mut u8,
        from: u64,
        size: u64,
    ) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe { self.0.download(on, to, from, size) }
    }

    unsafe fn copy(&self, on: RawStream, to: u64, from: u64, size: u64) -> Result<(), Error> {
        // SAFETY: the caller's promise.
        unsafe { self.0.copy(on, to, from, size) }
    }
}

macro_rules! forward {
    ($($method:ident($($argument:ident: $type:ty),*) -> $answer:ty;)*) => {$(
        unsafe fn $method(&self, $($argument: $type),*) -> Result<$answer, Error> {
            // SAFETY: the caller's promise.
            unsafe { self.0.$method($($argument),*) }
        }
    )*};
}

// SAFETY: see above. It has no host tasks, and runs work only when that is waited for.
unsafe impl Streams for Flawed {
    forward! {
        destroy_stream(stream: RawStream) -> ();
        stream_status(stream: RawStream) -> StreamStatus;
        sync_stream(stream: RawStream) -> ();
        destroy_event(event: RawEvent) -> ();
        record_event(event: RawEvent, stream: RawStream) -> ();
        sync_event(event: RawEvent) -> ();
    }

    fn create_stream(&self, priority: i32) -> Result<RawStream, Error> {
        self.0.create_stream(priority)
    }

    fn sync_device(&self) -> Result<(), Error> {
        self.0.sync_device()
    }

    fn create_event(&self, kind: EventKind) -> Result<RawEvent, Error> {
        self.0.create_event(kind)
    }

    unsafe fn query_stream(&self, stream: RawStream) -> Result<bool, Error> {
        // SAFETY: the caller's promise.
        Ok(unsafe { self.0.query_stream(stream) }? || self.1 == Flaw::HastyStreams)
    }

    unsafe fn query_event(&self, event: RawEvent) -> Result<bool, Error> {
        // SAFETY: the caller's promise.
        Ok(unsafe { self.0.query_event(event) }? || self.1 == Flaw::HastyEvents)
    }

    unsafe fn wait_event(&self, stream: RawStream, event: RawEvent) -> Result<(), Error> {
        match self.1 {
            Flaw::IgnoresWaits => Ok(()),
            // SAFETY: the caller's promise.
            _ => unsafe { self.0.wait_event(stream, event) },
        }
    }
}

fn check(flaw: Flaw) -> Result<contract::Report, Failure> {
    let sim = Sim::builder().capacity(64 * MIB).build().unwrap();
    contract::check(&Flawed(sim, flaw, RefCell::default()))
}

#[test]
fn each_flaw_is_caught_by_the_clause_that_it_breaks() {
    for (flaw, clause) in [
        (
            Flaw::IgnoresAlignment,
            "regions_are_large_enough_aligned_and_apart",
        ),
        (
            Flaw::OverstatesSize,
            "regions_are_large_enough_aligned_and_apart",
        ),
        (Flaw::Leaks, "a_full_device_says_so_and_recovers"),
        (
            Flaw::HidesShortage,
            "more_than_the_capacity_is_out_of_memory",
        ),
        (
            Flaw::FillsTooMuch,
            "fills_and_copies_touch_exactly_their_range",
        ),
        (Flaw::WrongStream, "a_stream_runs_its_work_in_order"),
        (
            Flaw::HastyEvents,
            "work_reported_finished_has_left_its_bytes",
        ),
        (
            Flaw::HastyStreams,
            "work_reported_finished_has_left_its_bytes",
        ),
        (
            Flaw::IgnoresWaits,
            "a_wait_outlives_the_event_that_it_was_for",
        ),
    ] {
        assert_eq!(check(flaw).unwrap_err().clause, Some(clause));
    }
}

#[test]
fn what_a_backend_lacks_is_reported_as_skipped() {
    let report = check(Flaw::None).unwrap();
    assert!(report.passed.contains(&"a_stream_runs_its_work_in_order"));
    assert!(
        report
            .skipped
            .contains(&("mapped_chunks_join_into_one_range", "pages"))
    );
}

#[test]
fn the_contract_and_the_model_agree_on_the_largest_alignment() {
    for (most, is_sound) in [(128, false), (256, true), (4096, true)] {
        let sim = Sim::builder().capacity(64 * MIB).build().unwrap();
        let backend = Flawed(sim, Flaw::AlignsTo(most), RefCell::default());
        let script = stowmem_testkit::model::script(1, 600);
        assert_eq!(contract::check(&backend).is_ok(), is_sound);
        let modelled = stowmem_testkit::fuzz_backend(&backend, &script);
        assert_eq!(modelled.is_ok(), is_sound, "{modelled:?}");
    }
}

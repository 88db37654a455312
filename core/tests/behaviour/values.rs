//! Names and marks, and what the traits do by default.

use crate::paged::paged;
use crate::rig::A;
use stowmem_core::backend::{Capabilities, Region};
use stowmem_core::{Backend, Error, MIB, Mark, Name, Progress, Request, Timeline};

#[test]
fn a_name_equals_just_its_own_text() {
    let name = Name::new("weights").unwrap();
    assert!(name == "weights" && name != "weight" && name != *"Weights");
}

#[test]
fn a_mark_holds_the_last_timeline_and_clamps_its_epoch() {
    let last = Timeline::new(Timeline::COUNT - 1).unwrap();
    assert_eq!(Timeline::new(Timeline::COUNT), None);
    let mark = Mark::new(last, u64::MAX);
    assert_eq!((mark.timeline(), mark.epoch()), (last, (1 << 48) - 1));
    assert_eq!(format!("{:?}", Mark::new(A, 7)), "Mark(1@7)");
}

#[test]
fn with_no_progress_only_idle_marks_are_finished_and_nothing_can_be_ordered() {
    fn check(mut progress: impl Progress) {
        let mark = Mark::new(A, 1);
        assert!(progress.is_finished(Mark::new(A, 0)) && !progress.is_finished(mark));
        assert!(!progress.can_order_after(mark));
        assert_eq!(progress.order_after(mark), Err(Error::WouldBlock { mark }));
    }
    check(());
    check(&mut ());
}

#[test]
fn a_backend_with_only_the_two_required_methods_claims_nothing_else() {
    struct Least;
    // SAFETY: it gives out no memory.
    unsafe impl Backend for Least {
        fn acquire(&self, _: Request<'_>) -> Result<Region, Error> {
            Err(Error::Unsupported("memory"))
        }
        unsafe fn release(&self, _: Region) -> Result<(), Error> {
            Err(Error::ForeignHandle)
        }
    }
    assert_eq!((Least.capacity(), Least.granule()), (None, 1));
    let marks = Capabilities::MARKS;
    assert!(!Least.capabilities().contains(marks));
    assert_eq!([Least.capabilities() | marks, marks | marks], [marks; 2]);
}

#[test]
fn a_pool_prints_its_figures_and_calls_an_idle_block_free() {
    let mut pool = paged(MIB);
    pool.scoped(1, |_, _| ()).unwrap();
    assert!(format!("{pool:#}").ends_with(" free\n"));
    assert_eq!(format!("{pool:?}"), format!("Pool({:?})", pool.stats()));
    let heap = format!("{:?}", pool.placement());
    assert_eq!(heap, "Heap { ranges: 1, chunks: 1, .. }");
}

#[test]
fn by_default_a_device_shares_neither_addresses_nor_events_with_another() {
    let sim = crate::rig::device(MIB);
    assert_eq!(sim.copies().unwrap().copy_family(), None);
    assert_eq!(sim.streams().unwrap().event_family(), None);
}

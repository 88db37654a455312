use stowmem_core::backend::Region;
use stowmem_core::{Backend, Error, MIB, Request};
use stowmem_sim::Sim;
use stowmem_testkit::{check_backend, fuzz_backend, model};

fn sim() -> Sim {
    Sim::builder().capacity(64 * MIB).build().unwrap()
}

/// Gives the same addresses out again and again.
struct Careless;

// SAFETY: it breaks the contract on purpose, and nothing touches its addresses.
unsafe impl Backend for Careless {
    fn acquire(&self, request: Request<'_>) -> Result<Region, Error> {
        Ok(Region::new(1 << 40, request.rounded_size(256)?))
    }

    unsafe fn release(&self, _: Region) -> Result<(), Error> {
        Ok(())
    }
}

#[test]
fn one_call_passes_a_sound_backend_and_leaves_it_empty() {
    let sim = sim();
    assert!(check_backend(&sim).unwrap().passed.len() > 15);
    assert!(
        fuzz_backend(&sim, &model::script(99, 300))
            .unwrap()
            .refusals
            > 0
    );
    sim.assert_clean();
    check_backend(&stowmem_host::Host::new()).unwrap();
}

#[test]
fn either_call_catches_regions_that_overlap() {
    let breach = check_backend(&Careless).unwrap_err().to_string();
    assert!(breach.contains("aligned_and_apart"), "{breach}");
    assert!(fuzz_backend(&Careless, &model::script(0, 300)).is_err());
}

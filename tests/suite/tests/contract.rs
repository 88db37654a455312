//! One contract suite, on every backend.

use std::io::Write;
use stowmem_core::{Backend, Error, MIB};
use stowmem_cuda::{Cuda, Source};
use stowmem_host::Host;
use stowmem_sim::Sim;
use stowmem_testkit::contract;

const SOURCES: [Source; 3] = [Source::Virtual, Source::Plain, Source::Async];

/// Runs the suite, and gives what the backend lacks for the clauses that were skipped.
fn lacks(backend: &(impl Backend + Sync)) -> Vec<&'static str> {
    let report = contract::check_shared(backend).unwrap_or_else(|breach| panic!("{breach}"));
    let mut lacks: Vec<_> = report.skipped.iter().map(|(_, what)| *what).collect();
    lacks.dedup();
    lacks
}

fn share_events(first: &dyn Backend, second: &dyn Backend) -> bool {
    let report = contract::check_pair(first, second).unwrap_or_else(|breach| panic!("{breach}"));
    report.skipped.is_empty()
}

#[test]
fn hosts_share_events_with_each_other_only() {
    assert!(share_events(&Host::new(), &Host::new()));
    assert!(!share_events(&Host::new(), &Sim::new()));
}

#[test]
fn the_simulator_keeps_the_contract() {
    let full = Sim::builder().capacity(64 * MIB);
    let bare = ["host access", "pages", "streams", "graphs"];
    for (builder, expected) in [
        (full, &bare[..1]),
        (full.lag(3), &bare[..1]),
        (full.pages(false).streams(false), &bare),
    ] {
        let sim = builder.build().unwrap();
        assert_eq!(lacks(&sim), expected);
        sim.assert_clean();
    }
}

#[test]
fn the_host_keeps_the_contract() {
    for pages in [true, false] {
        let host = Host::builder()
            .capacity(64 * MIB)
            .pages(pages)
            .build()
            .unwrap();
        let lacks = lacks(&host);
        for offered in ["host access", "copies", "streams", "host tasks"] {
            assert!(!lacks.contains(&offered), "{lacks:?}");
        }
        assert_eq!(lacks.contains(&"pages"), !pages);
        assert_eq!(host.held_bytes(), 0);
    }
}

#[test]
#[cfg(target_os = "linux")]
fn cuda_keeps_the_contract_on_the_standin() {
    stowmem_standin::run(|standin| {
        for (source, ordinal) in SOURCES.into_iter().zip([1, 0, 1]) {
            standin.set_capacity(ordinal, 64 * MIB);
            let cuda = Cuda::builder(ordinal).source(source).open().unwrap();
            let expected = ["host access", "pages"];
            let count = if source == Source::Virtual { 1 } else { 2 };
            assert_eq!(lacks(&cuda), expected[..count]);
            drop(cuda);
            assert_eq!(standin.live(), stowmem_standin::Live::default());
        }
        assert!(share_events(
            &Cuda::open(0).unwrap(),
            &Cuda::open(1).unwrap()
        ));
    });
}

/// With no GPU it says that it was skipped, or fails if `STOWMEM_REQUIRE_GPU` is set.
/// The stand-in counts as a GPU only if `STOWMEM_ACCEPT_STANDIN` is.
#[test]
fn cuda_keeps_the_contract_on_a_gpu() {
    // Straight to the terminal, since the harness hides what a passing test prints.
    let say = |line: String| writeln!(std::io::stderr(), "{line}").unwrap();
    let is_rehearsal = std::env::var_os("STOWMEM_ACCEPT_STANDIN").is_some();
    let why_not = match Cuda::open(0) {
        Ok(cuda) if cuda.name() == "stand-in" && !is_rehearsal => {
            "the driver is a stand-in".to_owned()
        }
        Err(error) => error.to_string(),
        Ok(first) => {
            let last = Cuda::open(Cuda::device_count().unwrap() - 1).unwrap();
            assert!(share_events(&first, &last));
            return SOURCES.into_iter().for_each(|source| {
                say(match Cuda::builder(0).source(source).open() {
                    Err(Error::Unsupported(what)) => format!("SKIPPED {source:?}: no {what}"),
                    cuda => format!(
                        "{cuda:?} passed, lacking {:?}",
                        lacks(cuda.as_ref().unwrap())
                    ),
                });
            });
        }
    };
    assert!(
        std::env::var_os("STOWMEM_REQUIRE_GPU").is_none(),
        "{why_not}"
    );
    say(format!(
        "SKIPPED cuda_keeps_the_contract_on_a_gpu: {why_not}"
    ));
}

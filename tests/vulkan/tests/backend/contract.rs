//! The test kit's checks.

use stowmem::{BackendErrorKind, Error};
use stowmem_testkit::{check_backend, contract};
use stowmem_vulkan::{Use, Vulkan};
use stowmem_vulkan_tests::run;

/// Runs the contract and the model, and gives what the backend lacks.
pub fn lacks(vulkan: &Vulkan) -> Vec<&'static str> {
    check_backend(vulkan).unwrap_or_else(|breach| panic!("{breach}"));
    let report = contract::check_shared(vulkan).unwrap_or_else(|breach| panic!("{breach}"));
    let mut lacks = Vec::from_iter(report.skipped.iter().map(|(_, what)| *what));
    lacks.dedup();
    lacks
}

#[test]
fn device_memory_keeps_the_contract_with_pages() {
    run(true, |vulkan| {
        assert_eq!(lacks(&vulkan), ["host access", "timing events", "graphs"])
    });
}

#[test]
fn device_memory_keeps_the_contract_without_pages() {
    run(false, |vulkan| {
        assert_eq!(
            lacks(&vulkan),
            ["host access", "pages", "timing events", "graphs"]
        )
    });
}

#[test]
fn the_hosts_memory_keeps_the_contract_and_shares_the_streams() {
    run(false, |vulkan| {
        for purpose in [Use::Upload, Use::Download] {
            let memory = vulkan.for_use(purpose);
            assert!(!lacks(&memory).contains(&"host access"));
            assert_eq!(contract::check_pair(&vulkan, &memory).unwrap().skipped, []);
        }
    });
}

#[test]
fn a_device_that_is_not_there_is_unavailable() {
    let Err(Error::Backend(error)) = Vulkan::open(usize::MAX) else {
        panic!("it was opened, or refused for another reason");
    };
    assert_eq!(error.kind, BackendErrorKind::Unavailable, "{error}");
}

//! A device in a process whose addresses are limited, as by `ulimit -v`.
#![cfg(target_os = "linux")]

use std::process::Command;
use stowmem::host::Host;
use stowmem::{Device, GIB, KIB, MIB};

const IN_CHILD: &str = "STOWMEM_TEST_IS_LIMITED";

#[test]
fn the_program_keeps_most_of_its_addresses() {
    if std::env::var_os(IN_CHILD).is_none() {
        let mut child = Command::new("sh");
        child.args(["-c", "ulimit -v 4194304 && exec \"$0\" scarce_addresses"]);
        let output = child
            .arg(std::env::current_exe().unwrap())
            .env(IN_CHILD, "1")
            .output()
            .unwrap();
        let report = String::from_utf8_lossy(&output.stdout);
        return assert!(report.contains("1 passed"), "{report}");
    }
    let device = Device::builder(Host::new()).spill_to_dir(env!("CARGO_TARGET_TMPDIR"));
    let stream = device.build().unwrap().new_stream().unwrap();
    let _buffers = [KIB, MIB].map(|len| stream.alloc(len).unwrap());
    Vec::<u8>::new()
        .try_reserve(2 * GIB as usize + 200 * MIB as usize)
        .unwrap();
    // The device can still take them itself.
    stream.alloc(2 * GIB).unwrap();
}

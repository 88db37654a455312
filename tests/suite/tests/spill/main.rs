//! What spilling promises, on the simulator, the host, Vulkan and the stand-in driver.

#![cfg(target_os = "linux")]

#[macro_use]
mod rig;

mod evicting;
mod exchanging;
mod failures;
mod moving;
mod pairs;
#[path = "../../../bench/src/bin/eviction/patterns.rs"]
mod patterns;
mod pinning;
mod placing;
mod prefetching;
mod sleeping;
mod sparse;
mod sparse_sleep;
mod tenants;

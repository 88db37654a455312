//! What spilling promises, on the simulator, the host, Vulkan and the stand-in driver.

#![cfg(target_os = "linux")]

#[macro_use]
mod rig;

mod evicting;
mod failures;
mod moving;
mod pinning;
mod sleeping;
mod tenants;

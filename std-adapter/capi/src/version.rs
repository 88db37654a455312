//! The library's version.

/// The version that this header came with.
pub const STOWMEM_VERSION_MAJOR: u32 = 0;
/// See `STOWMEM_VERSION_MAJOR`.
pub const STOWMEM_VERSION_MINOR: u32 = 1;
/// See `STOWMEM_VERSION_MAJOR`.
pub const STOWMEM_VERSION_PATCH: u32 = 0;
/// The three as one number, for `#if`: 1.2.3 is 1002003.
pub const STOWMEM_VERSION: u32 =
    STOWMEM_VERSION_MAJOR * 1_000_000 + STOWMEM_VERSION_MINOR * 1_000 + STOWMEM_VERSION_PATCH;

/// The `STOWMEM_VERSION` of the library that is running.
#[unsafe(no_mangle)]
pub extern "C" fn stowmem_version() -> u32 {
    STOWMEM_VERSION
}

#[test]
fn the_header_has_the_version_of_the_crate() {
    assert_eq!(
        format!("{STOWMEM_VERSION_MAJOR}.{STOWMEM_VERSION_MINOR}.{STOWMEM_VERSION_PATCH}"),
        env!("CARGO_PKG_VERSION")
    );
}

//! Finding the driver's library.

use libloading::Library;
use std::sync::OnceLock;

/// The name that the CUDA runtime loads. A bare `libcuda.so` may be the toolkit's stub.
const NAME: &str = if cfg!(windows) {
    "nvcuda.dll"
} else {
    "libcuda.so.1"
};

static LOADED: OnceLock<Library> = OnceLock::new();

/// The library, which is never unloaded. With the `cudarc` feature it is cudarc's.
pub(super) fn load() -> Option<&'static Library> {
    // A program can build cudarc to link the driver, and no `cfg` here can tell. cudarc then
    // has no loader, so this import hides nothing, and ours finds the linked library by its name.
    #[cfg(feature = "cudarc")]
    #[allow(unused_imports, reason = "cudarc may have no loader")]
    use cudarc::driver::sys::*;

    // SAFETY: loading the driver runs only its own initialisers.
    unsafe { is_culib_present().then(|| culib()) }
}

/// # Safety
/// It runs the initialisers of whatever has the driver's name.
#[allow(dead_code, reason = "cudarc's function of this name may hide it")]
unsafe fn is_culib_present() -> bool {
    // SAFETY: the caller accepts them.
    let found = unsafe { Library::new(NAME) };
    found.map(|library| LOADED.set(library)).is_ok()
}

/// # Safety
/// None is needed: the signature is that of cudarc's.
#[allow(dead_code, reason = "cudarc's function of this name may hide it")]
unsafe fn culib() -> &'static Library {
    LOADED.get().expect("`is_culib_present` has loaded it")
}

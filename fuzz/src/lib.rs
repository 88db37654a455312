//! What every fuzz target does around its model: it writes seeds, and adds up what was reached.

pub use {libfuzzer_sys, stowmem_models};

use std::path::Path;
use std::sync::Mutex;
use stowmem_models::{Counts, Target};

static REACHED: Mutex<Counts> = Mutex::new(Counts::new());

unsafe extern "C" {
    safe fn atexit(hook: extern "C" fn()) -> i32;
}

extern "C" fn report() {
    if let Ok(counts) = REACHED.try_lock() {
        eprintln!("reached: {counts}");
    }
}

/// LeakSanitizer can't see glibc's list of destructors in a stream's thread that is just ending,
/// nor that thread's last error from C, which one of them is about to free.
#[unsafe(no_mangle)]
extern "C" fn __lsan_default_suppressions() -> *const std::ffi::c_char {
    c"leak:__cxa_thread_atexit_impl\nleak:status::set_last".as_ptr()
}

/// Writes the target's seeds into the directory `STOWMEM_FUZZ_SEEDS`, if that is set.
pub fn start(target: &Target) {
    atexit(report);
    if let Some(dir) = std::env::var_os("STOWMEM_FUZZ_SEEDS") {
        for seed in 0..16 {
            let path = Path::new(&dir).join(format!("seed-{seed}"));
            std::fs::write(path, (target.seed)(seed)).expect("the corpus can be written");
        }
    }
}

/// Runs one input.
pub fn run(target: &Target, input: &[u8]) {
    let counts = (target.run)(input);
    REACHED.lock().unwrap().merge(&counts);
}

/// The whole of a fuzz target.
#[macro_export]
macro_rules! target {
    ($name:ident) => {
        use $crate::stowmem_models::$name;
        $crate::libfuzzer_sys::fuzz_target!(init: $crate::start(&$name), |input: &[u8]| $crate::run(&$name, input));
    };
}

//! Starting a process whose CUDA driver is the stand-in.

use crate::Standin;
use std::ffi::{OsStr, c_void};
use std::io::ErrorKind;
use std::path::PathBuf;
use std::process::Command;
use std::{env, fs, thread};

/// Holds the name of the test that a child process is to run.
const CHILD: &str = "STANDIN_TEST";
const FINISHED: &str = "the test ran to its end on the stand-in driver";

/// A directory in which the stand-in goes by the driver's names.
fn driver_directory() -> PathBuf {
    let program = env::current_exe().expect("this program's path");
    let (build, library) = (program.ancestors())
        .map(|build| (build, build.join("deps/libstowmem_standin.so")))
        .find(|(_, library)| library.exists())
        .expect("cargo builds libstowmem_standin.so beside whatever depends on it");
    let directory = build.join("standin");
    fs::create_dir_all(&directory).expect("a writable build directory");
    // A relative link survives the build directory's being moved.
    let target = PathBuf::from("..").join(library.strip_prefix(build).expect("a path under it"));
    for name in ["libcuda.so", "libcuda.so.1"] {
        match std::os::unix::fs::symlink(&target, directory.join(name)) {
            Err(error) if error.kind() != ErrorKind::AlreadyExists => panic!("{name}: {error}"),
            _ => {}
        }
    }
    directory
}

/// A command whose CUDA driver is the stand-in. If the program breaks a rule, it
/// says so on standard error and exits with status 70.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut paths = driver_directory().into_os_string();
    if let Some(others) = env::var_os("LD_LIBRARY_PATH").filter(|others| !others.is_empty()) {
        paths.extend([OsStr::new(":"), &others]);
    }
    let mut command = Command::new(program);
    command.env("LD_LIBRARY_PATH", paths);
    command
}

/// Runs the calling test again, in a process of its own with a fresh stand-in as the
/// driver, and calls `test` there. Make it the test's only statement.
///
/// # Panics
/// If `test` panics, or breaks a rule and doesn't take the violation.
pub fn run(test: impl FnOnce(&'static dyn Standin)) {
    let thread = thread::current();
    let name = thread.name().expect("a call from the test's own thread");
    if env::var_os(CHILD).is_some_and(|child| child == name) {
        test(loaded());
        println!("{FINISHED}");
        return;
    }
    let child = command(env::current_exe().expect("this program's path"))
        .args([name, "--exact", "--include-ignored", "--nocapture"])
        .env(CHILD, name)
        .output()
        .expect("the test program starts");
    let printed = String::from_utf8_lossy(&child.stdout);
    print!("{printed}");
    let complaints = String::from_utf8_lossy(&child.stderr);
    assert!(
        child.status.success() && printed.contains(FINISHED),
        "{name} failed on the stand-in driver ({}):\n{complaints}",
        child.status
    );
    eprint!("{complaints}");
}

/// The copy of this crate that is the process's CUDA driver.
fn loaded() -> &'static dyn Standin {
    // SAFETY: the names are C strings, and the library is never closed. The symbol is
    // `driver::standin_control`, built from this source by this compiler.
    unsafe {
        let library = libc::dlopen(c"libcuda.so".as_ptr(), libc::RTLD_NOW);
        assert!(!library.is_null(), "the stand-in driver didn't load");
        let entry = libc::dlsym(library, c"standin_control".as_ptr());
        assert!(!entry.is_null(), "libcuda.so is not the stand-in");
        std::mem::transmute::<*mut c_void, fn() -> &'static dyn Standin>(entry)()
    }
}

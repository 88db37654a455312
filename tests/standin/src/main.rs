//! Runs a program with the stand-in as its CUDA driver.

use std::process::ExitCode;

#[cfg(target_os = "linux")]
fn main() -> ExitCode {
    use std::os::unix::process::CommandExt;

    let mut arguments = std::env::args_os().skip(1);
    match arguments.next() {
        Some(program) => {
            let error = stowmem_standin::command(&program).args(arguments).exec();
            eprintln!("on-standin: {}: {error}", program.display());
        }
        None => eprintln!("usage: on-standin PROGRAM [ARGUMENT]..."),
    }
    ExitCode::from(2)
}

#[cfg(not(target_os = "linux"))]
fn main() -> ExitCode {
    eprintln!("on-standin: the stand-in driver needs Linux");
    ExitCode::from(2)
}

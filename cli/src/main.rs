//! The `stowmem` command. `lib.rs` can embed this file, and then needs to see its modules.

pub(crate) mod answer;
pub(crate) mod command;
pub(crate) mod compare;
pub(crate) mod diff;
pub(crate) mod owners;
pub(crate) mod plan;
pub(crate) mod progress;
pub(crate) mod replay;
pub(crate) mod report;
pub(crate) mod text;
pub(crate) mod verdict;

fn main() -> std::process::ExitCode {
    command::main(std::env::args_os())
}

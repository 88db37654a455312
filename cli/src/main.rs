//! The `stowmem` command.

mod command;
mod compare;
mod plan;
mod progress;
mod replay;
mod report;
mod text;
mod verdict;

fn main() -> std::process::ExitCode {
    command::main()
}

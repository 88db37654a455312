//! The `stowmem` command.

mod answer;
mod command;
mod compare;
mod diff;
mod owners;
mod plan;
mod progress;
mod replay;
mod report;
mod text;
mod verdict;

fn main() -> std::process::ExitCode {
    command::main()
}

//! The `stowmem` command.

fn main() -> std::process::ExitCode {
    stowmem_cli::command::main()
}

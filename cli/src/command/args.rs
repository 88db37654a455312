//! The command line.

use super::plan;
use crate::replay::{Allocator, Memory};
use clap::{
    Arg, ArgAction, ArgMatches, Command, error::ErrorKind, parser::ValueSource, value_parser,
};
use std::path::PathBuf;
use stowmem_trace::Devices;

/// How large a device to assume.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Capacity {
    Bytes(u64),
    /// A multiple of the peak of live bytes.
    Factor(f64),
    /// The smallest that completes.
    Min,
}

pub enum Task {
    Replay {
        allocator: Allocator,
        memory: Memory,
        json: bool,
    },
    Compare {
        json: bool,
    },
    Report {
        /// Every file, with [`Args::file`] first.
        files: Vec<PathBuf>,
        output: PathBuf,
    },
    Diff {
        after: PathBuf,
        json: bool,
    },
    Plan(plan::Options),
}

pub struct Args {
    pub task: Task,
    pub file: PathBuf,
    pub device: Option<Devices>,
    pub capacity: Option<Capacity>,
}

/// Reads the process's arguments; on a mistake or `--help`, says so and exits.
pub fn parse(arguments: impl IntoIterator<Item = std::ffi::OsString>) -> Args {
    let matches = command().get_matches_from(arguments);
    let (name, matches) = matches.subcommand().expect("a subcommand is required");
    let task = match name {
        "replay"
            if matches.value_source("gpu") == Some(ValueSource::CommandLine)
                && !["cuda", "vulkan"].contains(&&*given::<String>(matches, "backend")) =>
        {
            command()
                .error(
                    ErrorKind::ArgumentConflict,
                    "--gpu needs --backend cuda or vulkan",
                )
                .exit()
        }
        "replay" => Task::Replay {
            allocator: chosen(matches, "allocator", Allocator::ALL, Allocator::name),
            memory: chosen(
                matches,
                "backend",
                memories(given(matches, "gpu")),
                Memory::name,
            ),
            json: matches.get_flag("json"),
        },
        "compare" => Task::Compare {
            json: matches.get_flag("json"),
        },
        "diff" => Task::Diff {
            after: given(matches, "AFTER"),
            json: matches.get_flag("json"),
        },
        "plan" => Task::Plan(plan::Options::from(matches)),
        _ => Task::Report {
            files: (matches.get_many("FILE").into_iter().flatten().cloned()).collect(),
            output: given(matches, "output"),
        },
    };
    Args {
        task,
        file: given(matches, "FILE"),
        device: matches.get_one("device").copied(),
        capacity: matches.try_get_one("capacity").ok().flatten().copied(),
    }
}

fn memories(gpu: usize) -> [Memory; 4] {
    [
        Memory::Sim,
        Memory::Host,
        Memory::Cuda(gpu),
        Memory::Vulkan(gpu),
    ]
}

fn given<T: Clone + Send + Sync + 'static>(matches: &ArgMatches, id: &str) -> T {
    let value = matches.get_one::<T>(id);
    value.expect("it is required or has a default").clone()
}

fn chosen<T: Copy, const N: usize>(
    matches: &ArgMatches,
    id: &str,
    all: [T; N],
    name: fn(T) -> &'static str,
) -> T {
    let wanted: String = given(matches, id);
    let found = all.into_iter().find(|&choice| name(choice) == wanted);
    found.expect("only these names are accepted")
}

fn command() -> Command {
    let option = |name, value, help| Arg::new(name).long(name).value_name(value).help(help);
    let json = Arg::new("json")
        .long("json")
        .action(ArgAction::SetTrue)
        .help("Print one line of JSON");
    let file = Arg::new("FILE")
        .required(true)
        .value_parser(value_parser!(PathBuf))
        .help("A PyTorch snapshot, profiler trace or memory timeline, an RMM log, or minimalloc's CSV: plain, zstd or gzip; - for standard input");
    let device = option("device", "N", "Which of the file's devices to read: a number, or cpu [default: one that ran out of memory, or else the busiest]")
        .value_parser(parse_device);
    let task = |name, about| {
        Command::new(name).about(about).args([
            file.clone(),
            option("capacity", "SIZE", "The device's size: 24GiB, 1.05x (of peak live bytes), or min for the smallest that completes")
                .value_parser(parse_capacity),
            device.clone(),
        ])
    };
    Command::new("stowmem")
        .version(env!("CARGO_PKG_VERSION"))
        .about(
            "Shows why a job ran out of memory, and replays its trace through stowmem's allocators",
        )
        .after_help(
            "Exit status: 0 done, 1 the replay or plan didn't fit, 2 bad input or no device.",
        )
        .subcommand_required(true)
        .arg_required_else_help(true)
        .subcommands([
            task("replay", "Run a trace through one allocator").args([
                option("backend", "NAME", "Where the memory comes from")
                    .value_parser(memories(0).map(Memory::name))
                    .default_value("sim"),
                option("allocator", "NAME", "Which allocator runs the trace")
                    .value_parser(Allocator::ALL.map(Allocator::name))
                    .default_value("heap"),
                option("gpu", "N", "Which GPU the cuda or vulkan backend uses")
                    .value_parser(value_parser!(usize))
                    .default_value("0"),
                json.clone(),
            ]),
            task("compare", "Show every allocator on a trace, side by side").arg(json.clone()),
            task(
                "plan",
                "Give every buffer an offset ahead of time, in the smallest arena or in --capacity",
            )
            .args(plan::Options::args())
            .arg(json.clone()),
            task(
                "report",
                "Explain a failure or a peak, here and on one HTML page that works offline",
            )
            .mut_arg("FILE", |file| file.num_args(1..))
            .mut_arg("device", |device| {
                device
                    .help("Show only this device: a number, or cpu [default: all, the worst first]")
            })
            .arg(
                option("output", "PAGE", "The page to write")
                    .short('o')
                    .value_parser(value_parser!(PathBuf))
                    .default_value("report.html"),
            ),
            Command::new("diff")
                .about("Show what grew between two traces")
                .args([
                    file.clone().value_name("BEFORE"),
                    file.clone().id("AFTER").help("The trace to set against it"),
                    device.clone(),
                    json,
                ]),
        ])
}

fn parse_device(text: &str) -> Result<Devices, &'static str> {
    match text.trim().to_ascii_lowercase().as_str() {
        "cpu" => Ok(Devices::Cpu),
        text => (text.strip_prefix("cuda:").unwrap_or(text).parse())
            .map(Devices::Numbered)
            .map_err(|_| "expected a device's number, or cpu"),
    }
}

pub(super) fn parse_capacity(text: &str) -> Result<Capacity, &'static str> {
    let text = text.trim().to_ascii_lowercase();
    let capacity = if text == "min" {
        Some(Capacity::Min)
    } else if let Some(factor) = text.strip_suffix('x') {
        let factor = factor.trim_end().parse::<f64>().ok();
        (factor.filter(|factor| factor.is_finite() && *factor > 0.0)).map(Capacity::Factor)
    } else if text.ends_with('b') {
        parse_size::parse_size(text).ok().map(Capacity::Bytes)
    } else {
        // `24G` has two readings, and `1.05` is a multiple that lost its `x`.
        text.parse().ok().map(Capacity::Bytes)
    };
    capacity.ok_or(
        "expected whole bytes under 2^64, a size such as 24GiB or 24GB, \
         a multiple above 0 such as 1.05x, or min",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn capacities_mean_what_they_say_or_are_refused() {
        for (text, capacity) in [
            ("24GiB", Capacity::Bytes(24 << 30)),
            ("1.5 mib", Capacity::Bytes(3 << 19)),
            ("24GB", Capacity::Bytes(24_000_000_000)),
            ("18446744073709551615", Capacity::Bytes(u64::MAX)),
            ("1.05x", Capacity::Factor(1.05)),
            ("min", Capacity::Min),
        ] {
            assert_eq!(parse_capacity(text), Ok(capacity));
        }
        for text in [
            "",
            "24G",
            "1.05",
            "0x",
            "nanx",
            "infx",
            "-1",
            "1,024",
            "2min",
            "99999999TiB",
        ] {
            assert!(parse_capacity(text).is_err(), "{text}");
        }
    }
}

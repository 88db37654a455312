//! stowmem beside gpu-allocator and VMA on one Vulkan device: `docs/vulkan.md` explains the table.

mod contenders;
mod meter;
#[path = "../core/workload.rs"]
mod workload;

use contenders::{Contender, Stowmem, gpu_allocator, vma};
use cpu_time::ProcessTime;
use std::process::ExitCode;
use stowmem::vulkan::{Handles, Vulkan, VulkanBuilder};
use stowmem::{Backend, MIB};
use workload::{Op, UNIT, Workload};

type Outcome<T> = Result<T, Box<dyn std::error::Error>>;

const USAGE: &str =
    "usage: vulkan_peers [--pages | --no-pages] [--live-mib N] [--rounds N] [TRACE...]
A trace's sizes are halved until it has at most N MiB live: by default, half of the device.
With no traces, it uses the bundled ones.";

const CONTENDERS: [&str; 3] = ["stowmem", "gpu-alloc.", "VMA"];
/// The title of each figure, and its decimals.
const FIGURES: [(&str, usize); 4] = [
    ("ns an operation, first pass", 0),
    ("ns an operation, second pass", 0),
    ("vkAllocateMemory calls, both", 0),
    ("most held over live, both", 3),
];
type Figures = [f64; FIGURES.len()];

/// A workload at a size that the device can hold.
struct Scaled {
    ops: Vec<Op>,
    slots: usize,
    divisor: u64,
    live_bytes: u64,
}

impl Scaled {
    fn new(workload: &Workload, most_live_bytes: u64) -> Self {
        let divisor = (workload.peak_bytes.div_ceil(most_live_bytes)).next_power_of_two();
        let mut ops = [&workload.setup[..], &workload.ops].concat();
        let (mut sizes, mut live, mut live_bytes) = (vec![0; workload.slots], 0, 0);
        for op in &mut ops {
            op.size = op.size.div_ceil(divisor).next_multiple_of(UNIT);
            live = live + op.size - std::mem::replace(&mut sizes[op.slot as usize], op.size);
            live_bytes = live_bytes.max(live);
        }
        let leftovers = (0..).zip(sizes).filter(|&(_, size)| size > 0);
        ops.extend(leftovers.map(|(slot, _)| Op { slot, size: 0 }));
        Self {
            ops,
            slots: workload.slots,
            divisor,
            live_bytes,
        }
    }

    /// Two passes through a new allocator. The time is all threads', since a driver may have some.
    fn measure<C: Contender>(&self, mut contender: C) -> Outcome<Figures> {
        let mut blocks = Vec::from_iter((0..self.slots).map(|_| None));
        let mut pass = || -> Outcome<f64> {
            let start = ProcessTime::now();
            for op in &self.ops {
                let slot = &mut blocks[op.slot as usize];
                match slot.take() {
                    Some(block) => contender.free(block)?,
                    None if op.size > 0 => *slot = Some(contender.alloc(op.size)?),
                    None => {}
                }
            }
            Ok(start.elapsed().as_nanos() as f64 / self.ops.len() as f64)
        };
        let (first, second) = (pass()?, pass()?);
        drop(contender);
        let reading = meter::take_reading();
        let held = reading.peak_bytes as f64 / self.live_bytes as f64;
        Ok([first, second, reading.allocate_calls as f64, held])
    }

    /// Each contender's best figures, of rounds in which they take turns.
    fn compare(&self, handles: &Handles, options: &Options) -> Outcome<[Figures; 3]> {
        let mut best = [[f64::INFINITY; FIGURES.len()]; 3];
        for _ in 0..options.rounds {
            // SAFETY: the device outlives the comparison, and has one user at a time.
            let round = unsafe {
                [
                    self.measure(Stowmem::new(handles, options.settings)?)?,
                    self.measure(gpu_allocator(handles)?)?,
                    self.measure(vma(handles)?)?,
                ]
            };
            for (best, figure) in best.iter_mut().flatten().zip(round.iter().flatten()) {
                *best = best.min(*figure);
            }
        }
        Ok(best)
    }
}

struct Options<'a> {
    settings: VulkanBuilder,
    live_mib: Option<u64>,
    rounds: u64,
    traces: &'a [&'a str],
}

impl<'a> Options<'a> {
    fn parse(mut rest: &'a [&'a str]) -> Outcome<Self> {
        let (mut settings, mut live_mib, mut rounds) = (Vulkan::builder(), None, 5);
        let count = |text: &str| text.parse().ok().filter(|&it| it > 0).ok_or(USAGE);
        loop {
            match rest {
                ["--pages", tail @ ..] => (settings, rest) = (settings.pages(true), tail),
                ["--no-pages", tail @ ..] => (settings, rest) = (settings.pages(false), tail),
                ["--live-mib", text, tail @ ..] => (live_mib, rest) = (Some(count(text)?), tail),
                ["--rounds", text, tail @ ..] => (rounds, rest) = (count(text)?, tail),
                [option, ..] if option.starts_with('-') => return Err(USAGE.into()),
                traces => {
                    return Ok(Self {
                        settings,
                        live_mib,
                        rounds,
                        traces,
                    });
                }
            }
        }
    }
}

fn print_row(label: &str, figures: &[Figures; 3], least_decimals: usize) {
    print!("{label:28.28}");
    for (index, &(_, decimals)) in FIGURES.iter().enumerate() {
        let decimals = decimals.max(least_decimals);
        for contender in figures {
            print!("{:>11.decimals$}", contender[index]);
        }
    }
    println!();
}

fn run(arguments: &[&str]) -> Outcome<()> {
    let options = Options::parse(arguments)?;
    let workloads = workload::traces(options.traces)?;
    let vulkan = options.settings.open(0)?;
    let mut handles = vulkan.handles().clone();
    handles.device = meter::metered(&handles.device);
    let capacity = vulkan.capacity().ok_or("the device has no size")?;
    let most_live_bytes = (options.live_mib).map_or(capacity / 2, |mib| mib.saturating_mul(MIB));

    let pages = vulkan.pages().map_or("without", |_| "with");
    let (name, mib) = (vulkan.name(), capacity / MIB);
    println!("{name}, {mib} MiB, {pages} pages");
    let titles = FIGURES.map(|(title, _)| format!("{title:>33}")).concat();
    let names = CONTENDERS.map(|name| format!("{name:>11}")).concat();
    println!(
        "{:28}{titles}\n{:28}{}",
        "",
        "",
        names.repeat(FIGURES.len())
    );

    let mut means = [[1.0; FIGURES.len()]; 3];
    for workload in &workloads {
        let scaled = Scaled::new(workload, most_live_bytes);
        let label = format!("{} /{}", workload.label(), scaled.divisor);
        let figures =
            (scaled.compare(&handles, &options)).map_err(|error| format!("{label}: {error}"))?;
        print_row(&label, &figures, 0);
        for (mean, figure) in means.iter_mut().flatten().zip(figures.iter().flatten()) {
            *mean *= figure.powf(1.0 / workloads.len() as f64);
        }
    }
    print_row("geometric mean", &means, 0);
    let over_ours = means.map(|it| std::array::from_fn(|index| it[index] / means[0][index]));
    print_row("over stowmem", &over_ours, 2);
    Ok(())
}

fn main() -> ExitCode {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    match run(&Vec::from_iter(arguments.iter().map(String::as_str))) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            ExitCode::from(2)
        }
    }
}

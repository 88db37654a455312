//! Greedy generation with GPT-2, in as little memory as you give it.
//!
//! Every weight, activation and cache is a stowmem buffer on the host backend, and
//! the budget is the device's limit. Nothing here decides what stays in memory: it
//! pins what it is about to use, and the allocator evicts the rest.

mod math;
mod model;
mod weights;

use clap::{Arg, ArgAction, ArgMatches, Command, value_parser};
use model::Model;
use serde_json::json;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitCode;
use stowmem::host::Host;
use stowmem::{Device, Limit};
use tokenizers::Tokenizer;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

fn command() -> Command {
    let option = |name, value, help| Arg::new(name).long(name).value_name(value).help(help);
    Command::new("gpt2")
        .about("Continues a prompt with GPT-2, within a memory budget")
        .args([
            option(
                "model",
                "DIR",
                "Holds model.safetensors, config.json and tokenizer.json",
            )
            .value_parser(value_parser!(PathBuf))
            .required(true),
            option("prompt", "TEXT", "The text to continue")
                .allow_hyphen_values(true)
                .required(true),
            option("tokens", "N", "How many tokens to add")
                .value_parser(value_parser!(usize))
                .default_value("12"),
            option(
                "budget",
                "SIZE",
                "The most memory for all buffers, such as 120MiB [default: no limit]",
            )
            .value_parser(|text: &str| parse_size::parse_size(text)),
            option(
                "scratch",
                "DIR",
                "Where the attention cache may spill [default: the temporary directory]",
            )
            .value_parser(value_parser!(PathBuf)),
            Arg::new("json")
                .long("json")
                .help("Prints the new tokens and the figures as JSON")
                .action(ArgAction::SetTrue),
        ])
}

/// Says which file an error is about.
fn about<E: std::fmt::Display>(path: &Path) -> impl Fn(E) -> String {
    move |error| format!("{}: {error}", path.display())
}

fn run(options: &ArgMatches) -> Result<()> {
    let dir: &PathBuf = options.get_one("model").expect("it is required");
    let prompt: &String = options.get_one("prompt").expect("it is required");
    let count: usize = *options.get_one("tokens").expect("it has a default");

    let path = dir.join("tokenizer.json");
    let tokenizer = Tokenizer::from_file(&path).map_err(about(&path))?;
    let prompt = tokenizer.encode(prompt.as_str(), false)?.get_ids().to_vec();
    if prompt.is_empty() {
        return Err("the prompt is empty".into());
    }

    let mut builder = Device::builder(Host::builder().huge_pages(true).build()?);
    if let Some(&bytes) = options.get_one::<u64>("budget") {
        let scratch = options.get_one("scratch").cloned();
        builder = (builder.limit(Limit::Bytes(bytes)))
            .spill_to_dir(scratch.unwrap_or_else(std::env::temp_dir));
    }
    let device = builder.build()?;
    let mut model = Model::open(
        &device.new_stream()?,
        dir,
        prompt.len().saturating_add(count),
    )?;

    let mut ids: Vec<u32> = Vec::new();
    while ids.len() < count {
        let input = ids.last().map_or(&prompt[..], std::slice::from_ref);
        ids.push(model.next_token(input)?);
    }

    let (text, spilled) = (tokenizer.decode(&ids, false)?, device.spill_stats());
    let report = json!({
        "ids": ids,
        "text": text,
        "prompt_ids": prompt,
        "bytes_read": spilled.weights.read_bytes + spilled.file.read_bytes,
        "bytes_written": spilled.file.written_bytes,
        "weight_bytes": model.weight_bytes,
        "peak_held_bytes": device.stats().peak_held_bytes,
        "stalled_seconds": (spilled.weights.stalled + spilled.file.stalled).as_secs_f64(),
    });
    let output = if options.get_flag("json") {
        report.to_string()
    } else {
        text
    };
    Ok(writeln!(std::io::stdout(), "{output}")?)
}

fn main() -> ExitCode {
    match run(&command().get_matches()) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("gpt2: {error}");
            ExitCode::FAILURE
        }
    }
}

//! Runs a compute shader over 64 MiB of tiles on a Vulkan device that may hold 16 MiB. The tiles
//! spill to host memory and to a file as it goes, and the CPU checks the result.
//!
//! `cargo run --example vulkan [-- --no-pages]`

mod kernel;

use stowmem::vulkan::Vulkan;
use stowmem::{Device, MIB};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const TILES: usize = 16;
const TILE_BYTES: u64 = 4 * MIB;
const LIMIT_BYTES: u64 = 16 * MIB;
const ROUNDS: usize = 2;

fn main() -> std::process::ExitCode {
    match run() {
        Ok(()) => std::process::ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            std::process::ExitCode::FAILURE
        }
    }
}

fn run() -> Result<()> {
    let settings = Vulkan::builder().capacity(8 * LIMIT_BYTES);
    let vulkan = match &Vec::from_iter(std::env::args_os().skip(1))[..] {
        [] => settings.open(0)?,
        [flag] if flag == "--no-pages" => settings.pages(false).open(0)?,
        _ => return Err("the only option is --no-pages".into()),
    };
    let mix = kernel::Mix::new(&vulkan)?;
    let device = Device::builder(vulkan.clone())
        .limit(LIMIT_BYTES)
        .spill_to_host(24 * MIB)
        .spill_to_dir(std::env::temp_dir())
        .build()?;
    let streams = [device.new_stream()?, device.new_stream()?];

    let (mut tiles, mut expected) = (Vec::new(), Vec::new());
    for _ in 0..TILES {
        let words = Vec::from_iter((0..TILE_BYTES / 4).map(|_| fastrand::u32(..)));
        let tile = streams[0].alloc_spillable(TILE_BYTES)?;
        streams[0].upload(&mut tile.pin_mut(&streams[0])?, &words)?;
        tiles.push(tile);
        expected.push(words);
    }

    // Each tile takes in the one before it, which the other stream has just written.
    for step in 1..=ROUNDS * TILES {
        let (to, from, stream) = (step % TILES, (step - 1) % TILES, &streams[step % 2]);
        let (mut target, source) = (tiles[to].pin_mut(stream)?, tiles[from].pin(stream)?);
        mix.launch(stream, (&mut target).into(), (&source).into())?;

        let [target, source] = expected.get_disjoint_mut([to, from])?;
        for (word, other) in target.iter_mut().zip(source) {
            *word = word.wrapping_mul(31).wrapping_add(*other);
        }
    }

    for (index, (tile, expected)) in tiles.iter().zip(&expected).enumerate() {
        let mut found = vec![0u32; expected.len()];
        streams[0].download(&mut found, &tile.pin(&streams[0])?)?;
        if found != *expected {
            return Err(format!("tile {index} differs from the CPU's result").into());
        }
    }
    let spilled = device.spill_stats();
    println!(
        "{}, {} pages: {} MiB match the CPU's result. It held at most {} MiB, and spilled {} MiB to the host and {} MiB to a file.",
        vulkan.name(),
        if device.page_size().is_some() {
            "with"
        } else {
            "without"
        },
        TILES as u64 * TILE_BYTES / MIB,
        device.stats().peak_held_bytes / MIB,
        spilled.host.written_bytes / MIB,
        spilled.file.written_bytes / MIB,
    );
    Ok(())
}

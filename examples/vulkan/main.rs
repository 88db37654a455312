//! Runs a compute shader over 64 MiB of tiles on a Vulkan device that may hold 16 MiB. The tiles
//! spill to host memory and to a file as it goes, and the CPU checks the result.
//!
//! `cargo run --example vulkan [-- --no-pages]`

mod kernel;

use kernel::Mix;
use stowmem::vulkan::Vulkan;
use stowmem::{Array, Device, MIB, Spillable, Stream};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const TILES: usize = 32;
const TILE_BYTES: u64 = 2 * MIB;
const TILE_WORDS: u64 = TILE_BYTES / 4;
const LIMIT_BYTES: u64 = 16 * MIB;
const ROUNDS: usize = 3;

fn main() -> std::process::ExitCode {
    match run() {
        Ok(()) => std::process::ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("{error}");
            std::process::ExitCode::FAILURE
        }
    }
}

/// What the shader does.
fn mix_on_cpu(target: &mut [u32], source: &[u32]) {
    for (word, other) in target.iter_mut().zip(source) {
        *word = word.wrapping_mul(31).wrapping_add(*other);
    }
}

/// Mixes the tiles into `digest`, and compares that with the CPU's. One wrong word would change it.
fn check_digest(
    mix: &Mix,
    stream: &Stream,
    mut digest: Array<u32>,
    tiles: &[Spillable],
    cpu_tiles: &[Vec<u32>],
) -> Result<()> {
    let mut cpu_digest = vec![0; TILE_WORDS as usize];
    stream.fill(&mut digest, 0)?;
    for (tile, cpu_tile) in tiles.iter().zip(cpu_tiles) {
        mix.launch(stream, (&mut digest).into(), (&tile.pin(stream)?).into())?;
        mix_on_cpu(&mut cpu_digest, cpu_tile);
    }
    if digest.to_vec(stream)? != cpu_digest {
        return Err("the tiles differ from the CPU's".into());
    }
    Ok(())
}

fn run() -> Result<()> {
    let settings = Vulkan::builder().capacity(8 * LIMIT_BYTES);
    let vulkan = match &Vec::from_iter(std::env::args_os().skip(1))[..] {
        [] => settings.open(0)?,
        [flag] if flag == "--no-pages" => settings.pages(false).open(0)?,
        _ => return Err("the only option is --no-pages".into()),
    };
    let mix = Mix::new(&vulkan)?;
    let device = Device::builder(vulkan.clone())
        .limit(LIMIT_BYTES)
        .spill_to_host(24 * MIB)
        .spill_to_dir(std::env::temp_dir())
        .build()?;
    let streams = [device.new_stream()?, device.new_stream()?];

    let (mut tiles, mut cpu_tiles) = (Vec::new(), Vec::new());
    for _ in 0..TILES {
        let words = Vec::from_iter((0..TILE_WORDS).map(|_| fastrand::u32(..)));
        let tile = streams[0].alloc_spillable(TILE_BYTES)?;
        streams[0].queue_upload(&mut tile.pin_mut(&streams[0])?, &words)?;
        tiles.push(tile);
        cpu_tiles.push(words);
    }

    // Each tile takes in the one before it, which the other stream has just written.
    // Its first word then joins a log, which moves whenever it can't grow where it is.
    let (mut log, mut cpu_log) = (streams[0].alloc_array::<u32>(0)?, Vec::new());
    for step in 1..=ROUNDS * TILES {
        let (to, from, stream) = (step % TILES, (step - 1) % TILES, &streams[step % 2]);
        let (mut target, source) = (tiles[to].pin_mut(stream)?, tiles[from].pin(stream)?);
        mix.launch(stream, (&mut target).into(), (&source).into())?;
        let logged = log.len();
        log.resize(stream, logged + 1)?;
        stream.copy(log.view_mut(logged..)?, target.view(..4)?)?;

        let [target, source] = cpu_tiles.get_disjoint_mut([to, from])?;
        mix_on_cpu(target, source);
        cpu_log.push(target[0]);
    }
    if log.to_vec(&streams[0])? != cpu_log {
        return Err("the log differs from the CPU's".into());
    }

    // Two threads each mix half of the tiles into their own half of one array.
    let mut first = streams[0].alloc_array::<u32>(2 * TILE_WORDS)?;
    let second = first.split_off(TILE_WORDS)?;
    let halves = tiles.chunks(TILES / 2).zip(cpu_tiles.chunks(TILES / 2));
    std::thread::scope(|scope| {
        let mix = &mix;
        let work = streams.iter().zip([first, second]).zip(halves);
        let threads = Vec::from_iter(work.map(|((stream, digest), (tiles, cpu_tiles))| {
            scope.spawn(move || check_digest(mix, stream, digest, tiles, cpu_tiles))
        }));
        (threads.into_iter()).try_for_each(|thread| thread.join().expect("no panic"))
    })?;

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

//! Times checksummed extents beside plain sequential I/O of the same size.
//!
//! `cargo run --release -p stowmem-host --example swap_speed -- [DIR] [MIB]`

use rustix::fs::{Advice, fadvise};
use std::error::Error;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::time::Instant;
use stowmem_host::SwapSpace;

const BUFFER_BYTES: usize = 64 << 20;
const ROUNDS: usize = 3;
const STEPS: [&str; 4] = [
    "write to the cache",
    "read from the cache",
    "write and flush",
    "read cold",
];

type Seconds = Result<[f64; 4], Box<dyn Error>>;

/// Times the steps. Each read goes into fresh pages.
fn time_steps<E: Error + 'static, W>(
    data: &[u8],
    write: impl Fn(u64, &[u8]) -> Result<W, E>,
    read: impl Fn(&W, &mut [u8]) -> Result<(), E>,
    flush: impl Fn() -> Result<(), E>,
) -> Seconds {
    let start = Instant::now();
    let buffers = data.chunks(BUFFER_BYTES).zip((0..).step_by(BUFFER_BYTES));
    let written = buffers
        .map(|(bytes, at)| write(at, bytes))
        .collect::<Result<Vec<_>, _>>()?;
    let write_time = start.elapsed().as_secs_f64();
    let time_read = || -> Result<f64, E> {
        let (mut out, start) = (vec![0; data.len()], Instant::now());
        written
            .iter()
            .zip(out.chunks_mut(BUFFER_BYTES))
            .try_for_each(|(place, out)| read(place, out))?;
        let seconds = start.elapsed().as_secs_f64();
        assert!(out == data, "the bytes changed");
        Ok(seconds)
    };
    let cached = time_read()?;
    let start = Instant::now();
    flush()?;
    Ok([
        write_time,
        cached,
        write_time + start.elapsed().as_secs_f64(),
        time_read()?,
    ])
}

fn plain(dir: &Path, data: &[u8]) -> Seconds {
    let file = tempfile::tempfile_in(dir)?;
    time_steps(
        data,
        |at, bytes| file.write_all_at(bytes, at).map(|()| at),
        |&at, out| file.read_exact_at(out, at),
        || {
            file.sync_data()
                .and_then(|()| Ok(fadvise(&file, 0, None, Advice::DontNeed)?))
        },
    )
}

fn checked(dir: &Path, data: &[u8]) -> Seconds {
    let space = SwapSpace::create(dir)?;
    time_steps(
        data,
        |_, bytes| {
            let extent = space.allocate(bytes.len() as u64)?;
            Ok((extent.write_checked(0, bytes)?, extent))
        },
        |(checksum, extent), out| extent.read_checked(0, out, *checksum),
        || space.flush(),
    )
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut args = std::env::args().skip(1);
    let dir = PathBuf::from(args.next().unwrap_or(".".into()));
    let mib: u16 = args.next().map_or(Ok(2048), |text| text.parse())?;
    let mut data = vec![0; usize::from(mib) << 20];
    fastrand::Rng::with_seed(1).fill(&mut data);

    let mut best = [[f64::INFINITY; 4]; 2];
    for _ in 0..ROUNDS {
        for (best, run) in best.iter_mut().zip([plain, checked]) {
            let seconds = run(&dir, &data)?;
            *best = std::array::from_fn(|step| best[step].min(seconds[step]));
        }
    }
    println!(
        "{mib} MiB, best of {ROUNDS}, in GB/s\n{:20}  plain  checked  ratio",
        ""
    );
    for (step, name) in STEPS.iter().enumerate() {
        let [plain, checked] = best.map(|seconds| data.len() as f64 / seconds[step] / 1e9);
        println!(
            "{name:20}  {plain:5.2}  {checked:7.2}  {:5.2}",
            checked / plain
        );
    }
    Ok(())
}

//! Times checksummed extents beside plain sequential I/O of the same size.
//! Steps that stay in the page cache are timed by the thread's CPU time, which a
//! busy machine disturbs less; those that reach the disk, by the clock.
//!
//! `cargo run --release -p stowmem-host --example swap_speed -- [DIR] [MIB]`

use rustix::fs::{Advice, fadvise};
use rustix::time::{ClockId, clock_gettime};
use std::error::Error;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use stowmem_host::SwapSpace;

const BUFFER_BYTES: usize = 64 << 20;
const ROUNDS: usize = 5;
const STEPS: [&str; 4] = [
    "write to the cache",
    "read from the cache",
    "write and flush",
    "read cold",
];

type Seconds = Result<[f64; 4], Box<dyn Error>>;

/// Gives what `step` returns, and its seconds of CPU time and of clock time.
fn timed<T, E>(step: impl FnOnce() -> Result<T, E>) -> Result<(T, [f64; 2]), E> {
    let now = || {
        [ClockId::ThreadCPUTime, ClockId::Monotonic]
            .map(clock_gettime)
            .map(|time| time.tv_sec as f64 + time.tv_nsec as f64 / 1e9)
    };
    let (start, value, end) = (now(), step()?, now());
    Ok((value, [end[0] - start[0], end[1] - start[1]]))
}

/// Times the steps. Each read goes into fresh pages.
fn time_steps<E: Error + 'static, W>(
    data: &[u8],
    write: impl Fn(u64, &[u8]) -> Result<W, E>,
    read: impl Fn(&W, &mut [u8]) -> Result<(), E>,
    flush: impl Fn() -> Result<(), E>,
) -> Seconds {
    let buffers = data.chunks(BUFFER_BYTES).zip((0..).step_by(BUFFER_BYTES));
    let (written, writing) = timed(|| {
        buffers
            .map(|(bytes, at)| write(at, bytes))
            .collect::<Result<Vec<_>, _>>()
    })?;
    let time_read = || -> Result<[f64; 2], E> {
        let mut out = vec![0; data.len()];
        let mut pairs = written.iter().zip(out.chunks_mut(BUFFER_BYTES));
        let ((), seconds) = timed(|| pairs.try_for_each(|(place, out)| read(place, out)))?;
        assert!(out == data, "the bytes changed");
        Ok(seconds)
    };
    let (cached, ((), flushing), cold) = (time_read()?, timed(flush)?, time_read()?);
    Ok([writing[0], cached[0], writing[1] + flushing[1], cold[1]])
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
            let extent = space.alloc(bytes.len() as u64)?;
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

//! How long a thread that reuses its own hole takes, while another grows and trims on a
//! simulated driver whose page calls take 2 ms. It fails if the 99th percentile passes 20 µs.

use std::process::ExitCode;
use std::time::{Duration, Instant};
use stowmem::sim::{Call, Sim};
use stowmem::{Device, Error, GIB, KIB, MIB, Request};

const CALL_TIME: Duration = Duration::from_millis(2);
const TARGET: Duration = Duration::from_micros(20);
/// Requests are spaced out, so that each stall counts in proportion to its length.
const PAUSE: Duration = Duration::from_micros(100);

/// The time of each allocation and free, sorted.
fn latencies(request: Request<'_>) -> Result<Vec<Duration>, Error> {
    let sim = Sim::builder().capacity(16 * GIB).contents(false).build()?;
    let device = Device::new(sim.clone())?;
    let (growing, reusing) = (device.new_stream()?, device.new_stream()?);
    let [_low, hole, _high] = [(); 3].map(|()| reusing.alloc(request));
    drop(hole?);
    sim.before_calls(|call| {
        if matches!(call, Call::Create | Call::Destroy | Call::Map | Call::Unmap) {
            std::thread::sleep(CALL_TIME);
        }
    });
    let grow_and_trim = || {
        (0..3).try_for_each(|_| {
            let buffers: Result<Vec<_>, _> = (0..128).map(|_| growing.alloc(8 * MIB)).collect();
            drop(buffers?);
            device.trim(0).map(drop)
        })
    };
    std::thread::scope(|scope| {
        let (other, mut times) = (scope.spawn(grow_and_trim), Vec::new());
        while !other.is_finished() {
            let start = Instant::now();
            drop(reusing.alloc(request)?);
            times.push(start.elapsed());
            std::thread::sleep(PAUSE);
        }
        times.sort();
        other.join().expect("it doesn't panic").map(|()| times)
    })
}

fn main() -> Result<ExitCode, Error> {
    let (request, mut is_met) = (Request::new(300 * KIB), true);
    for (name, request) in [("alloc", request), ("never_block", request.never_block())] {
        let times = latencies(request)?;
        let [median, p99, most] =
            [50, 99, 100].map(|percent| times[(times.len() - 1) * percent / 100]);
        println!(
            "{name}: {} requests, median {median:?}, 99th percentile {p99:?}, longest {most:?}",
            times.len()
        );
        is_met &= p99 < TARGET;
    }
    Ok(if is_met {
        ExitCode::SUCCESS
    } else {
        ExitCode::FAILURE
    })
}

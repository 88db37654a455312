//! Threads that allocate, hand over, free and trim at once, on real memory with real
//! worker threads. Under ThreadSanitizer, a reuse that comes too early is a data race.
#![cfg(all(feature = "host", not(loom)))]

use std::sync::Mutex;
use stowmem::host::Host;
use stowmem::{Budget, Buffer, Device, Error, KIB, MIB, Request};

const THREADS: u64 = 4;
const STEPS: u64 = 400;

/// Buffers that any thread may take, each with the byte that fills it.
type Shelf = Mutex<Vec<(Buffer, u8)>>;

fn churn(device: &Device, budget: &Budget, shelf: &Shelf, seed: u64) -> Result<u64, Error> {
    let mut rng = fastrand::Rng::with_seed(seed);
    let mut stream = device.new_stream()?;
    let mut allocations = 0;
    for _ in 0..STEPS {
        let len = [rng.u64(1..4 * KIB), rng.u64(33 * KIB..400 * KIB)][rng.usize(..2)];
        match stream.alloc(Request::new(len).budget(budget)) {
            Ok(mut buffer) => {
                let byte = rng.u8(..);
                stream.fill(&mut buffer, byte)?;
                shelf.lock().unwrap().push((buffer, byte));
                allocations += 1;
            }
            Err(error) => assert!(error.is_out_of_memory(), "seed {seed}: {error}"),
        }
        let mut all = shelf.lock().unwrap();
        let taken = (all.len() > 12).then(|| all.swap_remove(rng.usize(..12)));
        drop(all);
        if let Some((buffer, byte)) = taken {
            stream.run_with([buffer.view(..)?], [], move |[bytes]: [&[u8]; 1], []| {
                assert!(bytes.iter().step_by(251).all(|&found| found == byte));
            })?;
        }
        match rng.u8(..64) {
            0 => _ = device.trim(0)?,
            1 => stream = device.new_stream()?,
            2 => assert!(device.stats().held_bytes <= 8 * MIB),
            3 => stream.synchronize()?,
            _ => {}
        }
    }
    Ok(allocations)
}

#[test]
fn racing_threads_keep_their_bytes_their_limits_and_the_accounts() -> Result<(), Error> {
    let host = Host::builder().page_size(64 * KIB).build()?;
    let device = Device::builder(host).limit(8 * MIB).build()?;
    let budget = Budget::new("all", 3 * MIB)?;
    let shelf = Shelf::default();
    let allocations: Result<u64, Error> = std::thread::scope(|scope| {
        let (device, budget, shelf) = (&device, &budget, &shelf);
        let start = |seed| scope.spawn(move || churn(device, budget, shelf, seed));
        let threads: Vec<_> = (0..THREADS).map(start).collect();
        threads.into_iter().map(|it| it.join().unwrap()).sum()
    });
    drop(shelf);
    // A task that found the wrong bytes has panicked, and this reports it.
    device.synchronize()?;
    device.trim(0)?;
    device.check().unwrap();
    let stats = device.stats();
    assert_eq!(stats.allocations, allocations?);
    assert!(stats.allocations > THREADS * STEPS / 2);
    assert_eq!((stats.buffers, stats.held_bytes), (0, 0));
    assert_eq!(budget.used_bytes(), 0);
    assert!(budget.stats().peak_bytes <= 3 * MIB && stats.peak_held_bytes <= 8 * MIB);
    Ok(())
}

//! The trace readers: any bytes give an error with a cause, or a trace whose figures add up.

#[path = "../../../cli/tests/common/mod.rs"]
mod files;

use crate::{Counts, Target};
use files::{LOG, entry, gzip, segment, snapshot, zstd};
use stowmem_cli::trace::{Op, Trace};

/// RMM's log, plain and compressed.
pub const RMM_LOG: Target = Target {
    run: |bytes| read(bytes, "log.csv"),
    seed: |seed| {
        let failure = "7,10:00:01.000000,allocate failure,(nil),4096,0x0\n";
        let log = [LOG.to_owned() + failure, LOG.replace(',', ";")];
        packed(log[seed as usize % 2].as_bytes(), seed / 2)
    },
};

/// PyTorch's pickled snapshot, plain and compressed.
pub const SNAPSHOT: Target = Target {
    run: |bytes| read(bytes, "snapshot.pickle"),
    seed: |seed| {
        let events = [
            entry("segment_alloc", 0x1000, 4096),
            entry("alloc", 0x1000, 500),
            entry("free_requested", 0x1200, 512),
            entry("free_completed", 0x1200, 512),
            entry("oom", 0, 1 << 30),
        ];
        let segments = vec![segment(0, 0x1000, &[(512, 500), (3584, 0)])];
        let events = events[seed as usize % 2..].to_vec();
        packed(&snapshot(segments, vec![events]), seed / 2)
    },
};

fn packed(bytes: &[u8], how: u64) -> Vec<u8> {
    [<[u8]>::to_vec, gzip, zstd][how as usize % 3](bytes)
}

fn read(bytes: &[u8], name: &str) -> Counts {
    let mut counts = Counts::new();
    match Trace::read(bytes, name, None) {
        Ok(trace) => {
            check(&trace);
            counts.add("traces", true);
            counts.add("events", trace.events.len() as u64);
        }
        Err(error) => {
            assert!(!error.cause.is_empty() && error.to_string().contains(&*error.cause));
            counts.add("refusals", true);
        }
    }
    counts
}

fn check(trace: &Trace) {
    let (mut slots, mut live, mut peak, mut born) = (vec![None; trace.slots], 0u64, 0, 0);
    for op in trace.ops() {
        match op {
            Op::Allocate { slot, size, stream } => {
                assert!(size > 0 && usize::from(stream) < trace.streams);
                assert_eq!(slots[slot as usize].replace(size), None);
                live = live.checked_add(size).expect("live bytes fit in 64 bits");
                (peak, born) = (live.max(peak), born + 1);
            }
            Op::Free { slot, size, stream } => {
                assert!(usize::from(stream) < trace.streams);
                assert_eq!(slots[slot as usize].take(), Some(size));
                live -= size;
            }
            Op::EmptyCache => {}
        }
    }
    let events = trace.events.len();
    assert_eq!((trace.peak_live, trace.blocks.len()), (peak, born));
    assert!([0, events].contains(&trace.times_us.len()) && trace.peak_at <= events);
    assert!(trace.incidents.iter().all(|it| it.at <= events));
    assert!(trace.held.iter().all(|it| it.at <= events));
}

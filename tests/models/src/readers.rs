//! The trace readers: any bytes give an error with a cause, or a trace whose figures add up.
//!
//! Most changes to a file's bytes spoil its syntax. So an input that starts with a zero is
//! a script instead, of well-formed events with colliding addresses and extreme sizes.

#[path = "../../../trace/tests/common/mod.rs"]
mod files;

use crate::{Counts, Target, steps};
use files::{HEADER, LOG, entry, gzip, segment, snapshot, zstd};
use stowmem_trace::{Devices, Op, PlanRow, Trace};

macro_rules! sample {
    ($name:literal) => {
        include_bytes!(concat!("../../../trace/tests/files/", $name))
    };
}

/// RMM's log, plain and compressed.
pub static RMM_LOG: Target = Target {
    run: |bytes| read(bytes, "log.csv", log_of),
    seed: |seed| {
        let failure = "7,10:00:01.000000,allocate failure,(nil),4096,0x0\n";
        let log = [LOG.to_owned() + failure, LOG.replace(',', ";")];
        packed(log[seed as usize % 2].as_bytes(), seed)
    },
};

/// PyTorch's pickled snapshot, plain and compressed.
pub static SNAPSHOT: Target = Target {
    run: |bytes| read(bytes, "snapshot.pickle", snapshot_of),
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
        packed(&snapshot(segments, vec![events]), seed)
    },
};

/// minimalloc's CSV, plain and compressed.
pub static PROBLEM: Target = Target {
    run: |bytes| read(bytes, "problem.csv", problem_of),
    seed: |seed| {
        let problems = [
            "id,lower,upper,size,offset,gaps\na,0,9,64,,2-3 4-6@8:16\n\"b,c\",-4,3,8,64,\n",
            "buffer;begin;end;size;alignment;banks;uses\r\n1;0;0;5;4;0 2;7\r\n2;3;2;0;1;;\r\n",
        ];
        packed(problems[seed as usize % 2].as_bytes(), seed)
    },
};

/// The profiler's trace.
pub static PROFILER_TRACE: Target = Target {
    run: |bytes| read(bytes, "trace.json", profile_of),
    seed: |seed| packed(sample!("profiler_trace.json"), seed),
};

/// The profiler's raw memory timeline.
pub static TIMELINE: Target = Target {
    run: |bytes| read(bytes, "timeline.json", timeline_of),
    seed: |seed| {
        let entries = "[[-1,1,8,0], [10,2,64,4], [12,3,-64,4], [12,3,64,5], [15,4,-64,5]]";
        packed(entries.as_bytes(), seed)
    },
};

/// A snapshot as JSON, in a `memory_viz` page, and as `torch.save` writes it.
pub static WRAPPED_SNAPSHOT: Target = Target {
    run: |bytes| read(bytes, "snapshot", json_snapshot_of),
    seed: |seed| match seed {
        0 => sample!("snapshot.json").to_vec(),
        1 => sample!("memory_viz.html").to_vec(),
        2 => sample!("snapshot.pt").to_vec(),
        _ => script(seed),
    },
};

/// The file, compressed or not, or a script in its place.
fn packed(bytes: &[u8], seed: u64) -> Vec<u8> {
    match seed / 2 {
        0 => bytes.to_vec(),
        1 => gzip(bytes),
        2 => zstd(bytes),
        _ => script(seed),
    }
}

fn script(seed: u64) -> Vec<u8> {
    [vec![0; 4], stowmem_testkit::model::script(seed, 4)].concat()
}

fn address_and_size(a: u8, b: u8) -> (u64, u64) {
    let number = |byte: u8| match byte {
        248.. => (u64::MAX >> (byte % 2)) ^ u64::from(byte % 8),
        _ => u64::from(byte % 8) * 512,
    };
    (number(a), number(b))
}

fn log_of(script: &[[u8; 4]]) -> Vec<u8> {
    const ACTIONS: [&str; 5] = ["allocate", "allocate", "free", "allocate failure", "other"];
    let row = |&[kind, a, b, c]: &[u8; 4]| {
        let (action, (address, size)) = (ACTIONS[usize::from(kind % 5)], address_and_size(a, b));
        let (hour, stream) = (c % 24, c / 64);
        format!("7,{hour:02}:00:00.000001,{action},{address:#x},{size},{stream:#x}\n")
    };
    format!("{HEADER}\n{}", script.iter().map(row).collect::<String>()).into_bytes()
}

fn problem_of(script: &[[u8; 4]]) -> Vec<u8> {
    let row = |&[id, a, b, c]: &[u8; 4]| {
        let (lower, size) = address_and_size(a, b);
        let (lower, length) = (lower.cast_signed() >> 1, i64::from(c) * 16 - 16);
        format!("{id},{lower},{},{size}\n", lower + length)
    };
    let rows: String = script.iter().map(row).collect();
    format!("id,lower,upper,size\n{rows}").into_bytes()
}

fn profile_of(script: &[[u8; 4]]) -> Vec<u8> {
    const CALLS: [(&str, &str); 4] = [
        ("python_function", "train.py(7): step"),
        ("cpu_op", "aten::mm"),
        ("user_annotation", "ProfilerStep#1"),
        ("", "[OutOfMemory]"),
    ];
    let event = |&[kind, a, b, c]: &[u8; 4]| {
        let (category, name) = CALLS
            .get(usize::from(kind % 8))
            .unwrap_or(&("", "[memory]"));
        let (address, size) = address_and_size(a, b);
        let bytes = size
            .cast_signed()
            .wrapping_mul([1, -1][usize::from(kind / 128)]);
        let (thread, device, time) = (c % 2, c / 128, c % 64);
        format!(
            r#"{{"cat":"{category}","name":"{name}","tid":{thread},"ts":{time},"dur":{},
            "args":{{"Addr":{},"Bytes":{bytes},"Device Type":{device},"Device Id":0,
            "Total Allocated":{},"Total Reserved":{address}}}}}"#,
            b.cast_signed(),
            address / 2,
            size / 2,
        )
    };
    format!(
        r#"{{"traceEvents":{}}}"#,
        json_list(script.iter().map(event))
    )
    .into_bytes()
}

fn timeline_of(script: &[[u8; 4]]) -> Vec<u8> {
    let entry = |&[kind, a, b, c]: &[u8; 4]| {
        let (size, old, new) = (address_and_size(a, b).1 / 2, c % 9, c / 32);
        match kind % 5 {
            0 => format!("[-1,1,{size},{old}]"),
            1 | 2 => format!("[{a},2,{size},{old}]"),
            3 => format!("[{a},3,{},{old}],[{a},3,{size},{new}]", -size.cast_signed()),
            _ => format!("[{a},4,{},{old}]", -size.cast_signed()),
        }
    };
    json_list(script.iter().map(entry)).into_bytes()
}

/// With the pools, times and annotations that the pickled script lacks.
fn json_snapshot_of(script: &[[u8; 4]]) -> Vec<u8> {
    let [mut segments, mut entries, mut marks] = [(); 3].map(|()| Vec::new());
    for &[kind, a, b, c] in script {
        let ((address, size), pool) = (address_and_size(a, b), c % 3);
        match SNAPSHOT_ACTIONS.get(usize::from(kind % 10)) {
            Some(action) => entries.push(format!(
                r#"{{"action":"{action}","addr":{address},"size":{size},"time_us":{c}}}"#
            )),
            None if kind % 2 == 0 => segments.push(format!(
                r#"{{"address":{address},"total_size":{size},"segment_pool_id":[0,{pool}],"blocks":[]}}"#
            )),
            None => marks.push(format!(
                r#"{{"name":"{pool}","stage":"{}","time_us":{b}}}"#,
                ["START", "END"][usize::from(a % 2)]
            )),
        }
    }
    let [segments, entries, marks] = [segments, entries, marks].map(json_list);
    format!(
        r#"{{"segments":{segments},"device_traces":[{entries}],"external_annotations":{marks}}}"#
    )
    .into_bytes()
}

fn json_list(items: impl IntoIterator<Item = String>) -> String {
    format!("[{}]", Vec::from_iter(items).join(","))
}

const SNAPSHOT_ACTIONS: [&str; 8] = [
    "alloc",
    "free_requested",
    "free_completed",
    "segment_alloc",
    "segment_free",
    "segment_map",
    "segment_unmap",
    "oom",
];

fn snapshot_of(script: &[[u8; 4]]) -> Vec<u8> {
    let (mut segments, mut entries) = (Vec::new(), Vec::new());
    for &[kind, a, b, c] in script {
        let (address, size) = address_and_size(a, b);
        match SNAPSHOT_ACTIONS.get(usize::from(kind % 9)) {
            Some(action) => entries.push(entry(action, address, size)),
            None => segments.push(segment(0, address, &[(size, size >> (c % 64))])),
        }
    }
    snapshot(segments, vec![entries])
}

fn read(bytes: &[u8], name: &str, file_of: fn(&[[u8; 4]]) -> Vec<u8>) -> Counts {
    let scripted = (bytes.first() == Some(&0)).then(|| file_of(steps(bytes).1));
    let bytes = scripted.as_deref().unwrap_or(bytes);
    let mut counts = Counts::new();
    match Trace::read_devices(bytes, name, Devices::All) {
        Ok(traces) => {
            traces.iter().for_each(check);
            counts.add("traces", true);
            counts.add("events", traces[0].events.len() as u64);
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
    let is_live = |row: &&PlanRow| row.size > 0 && row.lifetime.start < row.lifetime.end;
    let rows = trace.problem.iter();
    assert!(trace.problem.is_empty() || rows.filter(is_live).count() == born);
    let events = trace.events.len();
    assert_eq!((trace.peak_live, trace.blocks.len()), (peak, born));
    assert!([0, events].contains(&trace.times_us.len()) && trace.peak_at <= events);
    assert!(trace.incidents.iter().all(|it| it.at <= events));
    assert!(trace.held.iter().all(|it| it.at <= events));
    assert!(trace.blocks_before <= trace.peak_at && trace.times_us.is_sorted());
    assert!([0, born].contains(&trace.addresses.len()));
    assert!([0, born].contains(&trace.block_pools.len()));
    assert!((trace.block_pools.iter()).all(|&pool| usize::from(pool) <= trace.pools.len()));
    assert!((trace.annotations.iter()).all(|it| it.from <= it.to && it.to <= events));
    assert!((trace.relabels.iter()).all(|it| it.at <= events && (it.block as usize) < born));
}

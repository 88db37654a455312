//! What a device records is what happened, and the command reads it back.

use std::{env, fs, path::Path, process::Command, thread};
use stowmem::{Budget, Device, Error, MIB, Recording, Request, host::Host, sim::Sim};
use stowmem_cli::trace::{IncidentKind, Op, Trace};

fn device(recording: Recording) -> Device {
    let sim = Sim::builder().capacity(64 * MIB).build().unwrap();
    Device::builder(sim).record(recording).build().unwrap()
}

fn read(path: &Path) -> Trace {
    Trace::open(path, None).unwrap()
}

/// Sizes, negative for frees.
fn changes(trace: &Trace) -> Vec<i64> {
    let change = |op| match op {
        Op::Allocate { size, .. } => size as i64,
        Op::Free { size, .. } => -(size as i64),
        Op::EmptyCache => 0,
    };
    trace.ops().map(change).collect()
}

/// Users keep such files, so this one must never be changed.
#[test]
fn a_recording_by_version_0_1_opens_whole() {
    let trace = read(Path::new("tests/stored/recording-0.1.csv"));
    assert_eq!(
        changes(&trace),
        [
            4 << 20,
            100,
            -4 << 20,
            5 << 20,
            -5 << 20,
            4 << 20,
            -100,
            -4 << 20
        ]
    );
    let marks = trace.incidents.iter();
    let marks = marks.map(|it| (it.kind, it.at, it.capacity, &*trace.labels[it.label].name));
    let marks = Vec::from_iter(marks);
    let weights = "weights, \"layer\" 1";
    assert_eq!(marks[0], (IncidentKind::Spill, 2, None, weights));
    let (kind, at, capacity, _) = marks[1];
    assert_eq!(
        (kind, at, capacity),
        (IncidentKind::Failure, 4, Some(8 * MIB))
    );
    assert_eq!(marks[2..], [(IncidentKind::Restore, 6, None, weights)]);
    assert_eq!(&*trace.labels[trace.blocks[1].label].name, "=SUM(A1)");
    assert_eq!(trace.recorded_peak_reserved(), Some(8 * MIB));
    assert_eq!(trace.notes, [""; 0]);
}

#[test]
fn every_way_to_allocate_and_free_is_recorded_once() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.csv");
    let device = device(Recording::to_file(&path));
    let (first, second) = (device.default_stream(), device.new_stream().unwrap());

    drop(first.alloc(100).unwrap());
    first.free(first.alloc(Request::new(200).zeroed()).unwrap());
    second.free(first.alloc(3_000_000).unwrap());
    let address = second.alloc_raw(400).unwrap();
    // SAFETY: the address is out, and ours.
    unsafe { second.free_raw(address, 400) }.unwrap();
    let address = first.alloc_raw(5_000_000).unwrap();
    // SAFETY: the address is out, and ours.
    drop(unsafe { device.buffer_from_raw(address) }.unwrap());
    drop(first.alloc(0).unwrap());

    let trace = read(&path);
    assert_eq!(
        changes(&trace),
        [
            100, -100, 200, -200, 3_000_000, -3_000_000, 400, -400, 5_000_000, -5_000_000
        ]
    );
    assert_eq!((trace.streams, trace.addresses[4]), (2, address));
    assert_eq!(
        trace.recorded_peak_reserved(),
        Some(device.stats().peak_held_bytes)
    );
    assert_eq!(trace.notes, [""; 0]);
    assert!(
        fs::read_to_string(path)
            .unwrap()
            .starts_with("Thread,Time,Action,Pointer,Size,Stream,")
    );
}

#[test]
fn spills_and_restores_are_marked() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.csv");
    let builder = Device::builder(Host::new())
        .limit(8 * MIB)
        .spill_to_host(8 * MIB);
    let device = builder.record(Recording::to_file(&path)).build().unwrap();
    let stream = device.default_stream();
    let weights = stream
        .alloc_spillable(Request::new(6 * MIB).tag("weights"))
        .unwrap();
    drop(weights.pin_mut(stream).unwrap());
    drop(stream.alloc(5 * MIB).unwrap());
    drop(weights.pin(stream).unwrap());

    let trace = read(&path);
    assert_eq!(
        changes(&trace),
        [6 << 20, -6 << 20, 5 << 20, -5 << 20, 6 << 20]
    );
    let marks: Vec<_> = trace
        .incidents
        .iter()
        .map(|mark| (mark.kind, mark.at))
        .collect();
    assert_eq!(
        marks,
        [(IncidentKind::Spill, 1), (IncidentKind::Restore, 5)]
    );
    assert_eq!(&*trace.labels[trace.incidents[0].label].name, "weights");
}

#[test]
fn a_full_tier_is_not_taken_for_the_size_of_the_device() {
    let builder = Device::builder(Host::new())
        .limit(8 * MIB)
        .spill_to_host(2 * MIB);
    let device = builder.record(Recording::latest(10)).build().unwrap();
    let stream = device.default_stream();
    let weights = stream.alloc_spillable(6 * MIB).unwrap();
    drop(weights.pin_mut(stream).unwrap());
    assert!(stream.alloc(4 * MIB).is_err());

    let mut log = Vec::new();
    device.write_recording(&mut log).unwrap();
    let trace = Trace::read(&log[..], "", None).unwrap();
    assert_eq!(trace.failures().next().unwrap().capacity, Some(8 * MIB));
}

#[test]
fn a_sparse_buffer_is_recorded_by_its_chunks() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.csv");
    let device = device(Recording::to_file(&path));
    let stream = device.default_stream();
    let mut buffer = stream.alloc_sparse_in_chunks(128 * MIB, 4 * MIB).unwrap();
    buffer.back(stream, ..5 * MIB).unwrap();
    assert!(buffer.back(stream, ..).is_err());
    drop(buffer);

    let trace = read(&path);
    assert_eq!(changes(&trace), [4 << 20, 4 << 20, -4 << 20, -4 << 20]);
    assert_eq!(trace.failures().next().unwrap().size, 120 * MIB);
}

#[test]
fn tags_survive_and_are_never_formulas() {
    let tags = [
        "kv",
        "a,b;c",
        "say \"hi\"",
        "two\nlines",
        "=1+1",
        " @x",
        "'quoted",
        "-",
        " é 重 ",
        "'=x",
    ];
    let device = device(Recording::latest(100));
    let _buffers = tags.map(|tag| {
        device
            .default_stream()
            .alloc(Request::new(1).tag(tag))
            .unwrap()
    });
    let mut log = Vec::new();
    device.write_recording(&mut log).unwrap();

    let trace = Trace::read(&log[..], "", None).unwrap();
    let read_back: Vec<&str> = trace
        .blocks
        .iter()
        .map(|block| &*trace.labels[block.label].name)
        .collect();
    assert_eq!(read_back, tags);
    let log = String::from_utf8(log).unwrap();
    assert!(log.contains(",'=1+1,") && log.contains(",' @x,"), "{log}");
}

#[test]
fn a_failure_dumps_the_latest_events_with_all_that_is_live() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("oom.csv");
    let device = device(Recording::dump_on_failure(4, &path));
    let stream = device.default_stream();
    let _weights = stream.alloc(Request::new(40 * MIB).tag("weights")).unwrap();
    for size in 1..=100 {
        drop(stream.alloc(size).unwrap());
    }
    assert!(!path.exists());
    assert!(stream.alloc(Request::new(30 * MIB).tag("logits")).is_err());

    let trace = read(&path);
    assert_eq!(changes(&trace), [40 << 20, 99, -99, 100, -100]);
    let failure = trace.failures().next().unwrap();
    assert_eq!((failure.size, failure.live), (30 * MIB, 40 * MIB));
    assert!(
        failure
            .capacity
            .is_some_and(|capacity| (40 * MIB..=64 * MIB).contains(&capacity))
    );
    assert_eq!(&*trace.labels[failure.label].name, "logits");
}

#[test]
fn only_a_failure_for_want_of_memory_reads_as_one() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.csv");
    let device = device(Recording::to_file(&path));
    let budget = Budget::new("a, \"tenant\"", 1024).unwrap();
    for request in [
        Request::new(5).align(3),
        Request::new(2048).budget(&budget),
        Request::new(65 * MIB),
    ] {
        assert!(device.default_stream().alloc(request).is_err());
    }
    let trace = read(&path);
    let capacities: Vec<_> = trace.failures().map(|failure| failure.capacity).collect();
    assert_eq!(capacities, [Some(1024), Some(64 * MIB)]);
    assert!(trace.notes[0].contains("alignment 3"), "{:?}", trace.notes);
}

#[test]
fn racing_threads_leave_a_consistent_log() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("run.csv");
    let device = device(Recording::to_file(&path));
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                (0..500).for_each(|round| {
                    drop(device.default_stream().alloc(1 << (round % 22)).unwrap())
                })
            });
        }
    });
    let trace = read(&path);
    assert_eq!((trace.events.len(), trace.notes.len()), (4000, 0));
}

#[test]
fn a_recording_that_cannot_be_written_says_so_and_spares_the_device() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("gone/run.csv");
    for recording in [
        Recording::to_file(&path),
        Recording::dump_on_failure(9, &path),
    ] {
        let error = Device::builder(Sim::new())
            .record(recording)
            .build()
            .unwrap_err();
        assert!(
            error.to_string().contains("its folder does not exist"),
            "{error}"
        );
    }
    let keeps_none = Device::builder(Sim::new())
        .record(Recording::latest(0))
        .build();
    assert!(matches!(keeps_none, Err(Error::InvalidArgument(_))));
    assert!(
        device(Recording::off())
            .write_recording(Vec::new())
            .is_err()
    );

    fs::create_dir(path.parent().unwrap()).unwrap();
    let device = device(Recording::dump_on_failure(9, &path));
    fs::remove_dir(path.parent().unwrap()).unwrap();
    device.check_recording().unwrap();
    assert!(matches!(
        device.default_stream().alloc(65 * MIB),
        Err(Error::NeverFits { .. })
    ));
    assert_eq!(
        device.check_recording().unwrap_err().kind(),
        std::io::ErrorKind::NotFound
    );
    device.default_stream().alloc(MIB).unwrap();
}

#[test]
fn the_environment_records_each_device_and_a_crash_loses_nothing() {
    const NAME: &str = "the_environment_records_each_device_and_a_crash_loses_nothing";
    if env::var_os("CRASHING_CHILD").is_some() {
        let devices = [(); 2].map(|()| {
            Device::builder(Sim::new())
                .spill_to_host(MIB)
                .build()
                .unwrap()
        });
        let _staging = devices[0]
            .host_memory()
            .unwrap()
            .default_stream()
            .alloc(1)
            .unwrap();
        let _kept = devices[0].default_stream().alloc(100).unwrap();
        drop(devices[1].default_stream().alloc(200).unwrap());
        assert!(devices[1].default_stream().alloc(u64::MAX).is_err());
        std::process::abort();
    }
    for (latest, files) in [("", 2), ("3", 1)] {
        let folder = tempfile::tempdir().unwrap();
        let mut child = Command::new(env::current_exe().unwrap());
        child.args(["--exact", NAME]).current_dir(&folder);
        child.envs([
            ("CRASHING_CHILD", "1"),
            ("STOWMEM_LOG", "run.csv"),
            ("STOWMEM_LOG_LATEST", latest),
        ]);
        assert!(!child.output().unwrap().status.success());

        let names = fs::read_dir(&folder)
            .unwrap()
            .map(|entry| entry.unwrap().path());
        assert_eq!(
            names
                .filter(|name| name.extension() == Some("csv".as_ref()))
                .count(),
            files
        );
        assert_eq!(
            changes(&read(&folder.path().join("run.1.csv"))),
            [200, -200]
        );
        if latest.is_empty() {
            assert_eq!(changes(&read(&folder.path().join("run.csv"))), [100]);
        }
    }
}

#[test]
fn a_replay_does_not_record_over_its_own_trace() {
    let folder = tempfile::tempdir().unwrap();
    let (path, log) = (
        folder.path().join("run.csv"),
        "Action,Pointer,Size\nallocate,1,5\n",
    );
    fs::write(&path, log).unwrap();
    let mut replay = Command::new(env!("CARGO_BIN_EXE_stowmem"));
    assert!(
        replay
            .arg("replay")
            .arg(&path)
            .env("STOWMEM_LOG", &path)
            .output()
            .unwrap()
            .status
            .success()
    );
    assert_eq!(fs::read_to_string(path).unwrap(), log);
}

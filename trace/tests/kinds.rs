//! A file of each kind, told by its content, and the kinds that are mistaken for them.

mod common;

use common::{LOG, gzip, zstd};
use std::{fs, thread};
use stowmem_trace::{Devices, Format, Trace};

fn file(name: &str) -> Vec<u8> {
    fs::read(format!("{}/tests/files/{name}", env!("CARGO_MANIFEST_DIR"))).unwrap()
}

#[track_caller]
fn is_refused(bytes: impl AsRef<[u8]>, cause: &str) {
    let error = Trace::read(bytes.as_ref(), "file", None).unwrap_err();
    assert!(error.cause.contains(cause), "{error}");
}

#[test]
fn each_kind_gives_its_figures_whatever_its_name() {
    use {Devices::*, Format::*};
    const TWO_GPUS: &str = "profiler_two_gpus.pt.trace.json.gz";
    for (name, devices, format, events, peak_live) in [
        ("profiler_trace.json", Cpu, ProfilerTrace, 10, 418_064),
        ("profiler_trace.json", First, ProfilerTrace, 40, 41_396_224),
        (TWO_GPUS, Cpu, ProfilerTrace, 10, 891_056),
        (TWO_GPUS, Numbered(0), ProfilerTrace, 27, 131_664_384),
        (TWO_GPUS, First, ProfilerTrace, 44, 143_819_264),
        (
            "timeline.raw.json.gz",
            First,
            MemoryTimeline,
            65,
            160_288_768,
        ),
        ("memory_viz.html", First, Snapshot, 43, 94_256_024),
        ("snapshot.json", First, Snapshot, 43, 64_444_148),
        ("snapshot.pt", First, Snapshot, 47, 64_808_772),
        ("minimalloc.csv", First, Problem, 60, 427_904),
        ("rmm_deallocate.csv", First, RmmLog, 50, 69_232_080),
    ] {
        let mut forms = vec![file(name)];
        if !name.ends_with(".gz") {
            forms.extend([gzip(&forms[0]), zstd(&forms[0])]);
        }
        for bytes in forms {
            let trace = &Trace::read_devices(&bytes[..], "x.pickle", devices).unwrap()[0];
            let figures = (trace.format, trace.events.len(), trace.peak_live);
            assert_eq!(figures, (format, events, peak_live), "{name}");
            assert_eq!((trace.on_cpu, trace.skipped_rows), (devices == Cpu, 0));
        }
    }
}

#[test]
fn a_file_that_is_cut_off_says_so() {
    for name in [
        "profiler_trace.json",
        "memory_viz.html",
        "snapshot.json",
        "snapshot.pt",
        "timeline.raw.json.gz",
    ] {
        let whole = file(name);
        is_refused(&whole[..whole.len() / 2], "cut off");
    }
}

#[test]
fn files_that_are_no_traces_are_named_for_what_they_are() {
    for (text, cause) in [
        (
            "[ 28581][10:15:42:003912][info  ] ----- RMM LOG BEGIN [PTDS DISABLED] -----\n",
            "RMM's debug log",
        ),
        ("[[1, 2], [[0, 5], [0, 6]]]", "totals by category"),
        (
            r#"{"traceEvents": [{"name": "add"}]}"#,
            "profile_memory=True",
        ),
        (r#"{"loss": 1}"#, "neither a profiler's"),
        ("<!DOCTYPE html><p>Hello", "no snapshot in it"),
    ] {
        is_refused(text, cause);
    }
    let mut renamed = file("snapshot.pt");
    while let Some(at) = renamed.windows(8).position(|text| text == b"data.pkl") {
        renamed[at] = b'x';
    }
    is_refused(renamed, "no data.pkl");
}

#[test]
fn code_inside_a_wrapper_is_refused() {
    // `cos\ngetcwd\n(tR.`
    let page = r#"<script>const local_files = [{"name": "x", "base64": "Y29zCmdldGN3ZAoodFIu"}]"#;
    is_refused(page, "names code (\"os.getcwd\")");
    let old_save =
        b"\x80\x02\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19.N.N.cos\ngetcwd\n(tR.";
    is_refused(old_save, "names code (\"os.getcwd\")");
}

#[test]
fn endless_json_is_refused() {
    use std::io::{Read, repeat};
    for (start, byte, cause) in [
        (r#"{"traceEvents": [{"name": ""#, b'x', "one JSON event"),
        (r#"{"other": "#, b'[', "one JSON event"),
        (r#"{"segments": "#, b'[', "recursion limit"),
        ("[[1, 2, 3, 4]", b' ', "one JSON event"),
    ] {
        let error = Trace::read(start.as_bytes().chain(repeat(byte)), "", None).unwrap_err();
        assert!(error.cause.contains(cause), "{start}: {error}");
    }
}

#[test]
fn a_timeline_matches_frees_by_size_and_follows_categories() {
    let text = "[[-1,1,8,0], [10,2,64,4], [11,2,64,3], [12,3,-64,4], [12,3,64,5], [15,4,-64,3]]";
    let trace = Trace::read(text.as_bytes(), "", None).unwrap();
    assert_eq!((trace.blocks_before, trace.events[3].block), (1, 2));
    let change = trace.relabels[0];
    let tag = &*trace.labels[change.label].tag;
    assert_eq!((change.at, change.block, tag), (3, 1, "gradient"));
    assert!(trace.addresses.is_empty() && trace.stream_handles.is_empty());
    assert!(trace.notes[0].contains("no addresses, streams"));
}

#[test]
fn a_profiler_trace_gives_stacks_steps_and_failures() {
    let call = |category: &str, name: &str, start: u32, length: u32| {
        format!(
            r#"{{"cat": "{category}", "name": "{name}", "tid": 1, "ts": {start}, "dur": {length}}}"#
        )
    };
    let change = |name: &str, time: u32, address: u32, bytes: i32, total: u32| {
        format!(
            r#"{{"name": "{name}", "tid": 1, "ts": {time}, "args": {{"Addr": {address}, "Bytes": {bytes},
            "Device Type": 1, "Device Id": 3, "Total Allocated": {total}, "Total Reserved": 900}}}}"#
        )
    };
    let events = [
        change("[OutOfMemory]", 30, 0, 5000, 100),
        // Of two at one time, the totals say which was first.
        change("[memory]", 25, 16, -40, 100),
        change("[memory]", 25, 16, 40, 140),
        change("[memory]", 12, 32, 70, 100),
        call("cpu_op", "aten::empty", 12, 1),
        call("cpu_op", "aten::mm", 11, 2),
        call("python_function", "train.py(4): step", 10, 30),
        call("user_annotation", "ProfilerStep#7", 20, 20),
    ];
    let text = format!(r#"{{"traceEvents": [{}]}}"#, events.join(","));
    let trace = Trace::read(text.as_bytes(), "", None).unwrap();
    assert_eq!(trace.live_bytes().collect::<Vec<_>>(), [30, 100, 140, 100]);
    let label = &trace.labels[trace.blocks[1].label];
    let stack = label.stack.join(" < ");
    assert_eq!(stack, "aten::empty < aten::mm < step (train.py:4)");
    assert_eq!(&*label.via, "aten::mm");
    let step = &trace.annotations[0];
    assert_eq!((&*step.name, step.from, step.to), ("ProfilerStep#7", 2, 4));
    let failure = trace.failures().next().unwrap();
    assert_eq!((failure.size, failure.held), (5000, Some(900)));
    assert_eq!(&*trace.labels[failure.label].name, "step (train.py:4)");
}

#[test]
fn a_spreadsheets_total_is_pointed_out() {
    let notes = |last: &str| {
        let text = format!("id,lower,upper,size\na,0,2,5\nb,1,3,6\n{last}\n");
        Trace::read(text.as_bytes(), "", None).unwrap().notes
    };
    assert!(notes("Total,1,5,11")[0].contains("total: 1, at line 4"));
    assert!(notes("total,1,5,4").is_empty() && notes("c,1,5,11").is_empty());
}

#[test]
fn held_bytes_below_live_ones_are_pointed_out() {
    let log = "Action,Pointer,Size,Stream,Held\nallocate,1,100,0,128\nallocate,2,100,0,128\n";
    let notes = Trace::read(log.as_bytes(), "", None).unwrap().notes;
    assert!(notes[0].contains("below its live ones, by 72 bytes at line 3"));
    let error = Trace::read_devices(LOG.as_bytes(), "", Devices::Cpu).unwrap_err();
    assert!(error.cause.contains("holds one device"));
}

#[test]
fn a_trace_can_be_read_on_one_thread_and_shared_among_others() {
    let reading = thread::spawn(|| Trace::read(LOG.as_bytes(), "", None));
    let trace = reading.join().unwrap().unwrap();
    thread::scope(|scope| _ = scope.spawn(|| assert_eq!(trace.peak_live, 3072)));
}

//! PyTorch memory snapshots.

mod common;

use common::{LOG, Py, dict, entry, frames, gzip, list, segment, snapshot, zstd};
use stowmem_trace::{Action, Devices, ReadError, Trace};

fn read(bytes: &[u8]) -> Result<Trace, ReadError> {
    Trace::read(bytes, "run.pickle", None)
}

#[track_caller]
fn is_refused(bytes: &[u8], cause: &str) {
    let error = read(bytes).unwrap_err();
    assert!(error.cause.contains(cause), "{error}");
}

fn mid_run() -> Vec<u8> {
    let entries = vec![
        entry("segment_alloc", 0x9000, 4096),
        entry("alloc", 0x9000, 4000),
        entry("free_requested", 0x1200, 300),
        entry("oom", 100, 700),
        entry("free_completed", 0x1200, 300),
        entry("free_completed", 0x9000, 4000),
        entry("segment_free", 0x9000, 4096),
    ];
    snapshot(
        vec![segment(0, 0x1000, &[(512, 500), (512, 0)])],
        vec![entries],
    )
}

#[test]
fn a_recording_that_begins_mid_run_counts_the_earlier_blocks() {
    for bytes in [mid_run(), gzip(&mid_run()), zstd(&mid_run())] {
        let trace = read(&bytes).unwrap();
        let sizes: Vec<_> = trace.blocks.iter().map(|block| block.size).collect();
        assert_eq!(sizes, [500, 300, 4000]);
        assert_eq!(
            (trace.events.len(), trace.blocks_before, trace.peak_live),
            (5, 2, 4800)
        );
        assert_eq!(trace.recorded_peak_reserved(), Some(5120));
        let failure = trace.failures().next().unwrap();
        assert_eq!(
            (failure.at, failure.live, failure.capacity),
            (3, 4800, Some(5220))
        );
    }
}

#[test]
fn a_block_is_named_after_the_innermost_frame_outside_torch() {
    let trace = read(&mid_run()).unwrap();
    let label = &trace.labels[trace.blocks[2].label];
    assert_eq!(&*label.name, "step (app/train.py:7)");
    assert_eq!(
        label.stack.join(" < "),
        "forward (nn/linear.py:7) < step (app/train.py:7)"
    );
}

#[test]
fn the_busiest_device_is_the_default_and_is_named() {
    let busy = vec![entry("alloc", 16, 5), entry("free_completed", 16, 5)];
    let bytes = snapshot(vec![], vec![vec![entry("alloc", 16, 9)], vec![], busy]);
    let trace = read(&bytes).unwrap();
    assert_eq!((trace.device, trace.peak_live), (Some(2), 5));
    assert!(trace.notes[0].contains("device 2, the busiest of devices 0, 2"));
    assert_eq!(Trace::read(&bytes[..], "", Some(0)).unwrap().peak_live, 9);
    let error = Trace::read(&bytes[..], "", Some(1)).unwrap_err();
    assert!(error.cause.contains("its devices are 0, 2"));
}

#[test]
fn a_device_that_ran_out_comes_before_a_busier_one() {
    let busy = vec![entry("alloc", 16, 5), entry("free_completed", 16, 5)];
    let bytes = snapshot(vec![], vec![busy, vec![entry("oom", 0, 9)]]);
    assert_eq!(read(&bytes).unwrap().device, Some(1));
    let all = Trace::read_devices(&bytes[..], "", Devices::All).unwrap();
    let devices: Vec<_> = all.iter().map(|trace| trace.device).collect();
    assert_eq!(devices, [Some(1), Some(0)]);
}

#[test]
fn a_deep_stack_is_whole_and_is_named_after_the_users_own_frame() {
    let mut stack = vec![("/env/site-packages/torch/nn/module.py", "call"); 200];
    stack[1] = ("/env/site-packages/models/llama.py", "attend");
    stack[199] = ("/home/app/train.py", "main");
    let allocation = dict([
        ("action", "alloc".into()),
        ("addr", 16.into()),
        ("size", 5.into()),
        ("frames", frames(&stack)),
    ]);
    let trace = read(&snapshot(vec![], vec![vec![allocation]])).unwrap();
    let label = &trace.labels[trace.blocks[0].label];
    assert_eq!(
        (&*label.name, &*label.via, label.stack.len()),
        ("main (app/train.py:7)", "attend (models/llama.py:7)", 200)
    );
}

#[test]
fn the_users_code_is_told_from_libraries_by_its_path() {
    let named = |stack: &[(&str, &str)]| {
        let pairs = [
            ("action", "alloc".into()),
            ("addr", 16.into()),
            ("size", 5.into()),
        ];
        let allocation = dict(pairs.into_iter().chain([("frames", frames(stack))]));
        let trace = read(&snapshot(vec![], vec![vec![allocation]])).unwrap();
        trace.labels[trace.blocks[0].label].name.to_string()
    };
    for library in [
        "/envs/torch/lib/python3.11/site-packages/timm/layers.py",
        "/envs/torch/lib/python3.11/copy.py",
        "C:\\Python\\Lib\\site-packages\\torch\\nn\\linear.py",
        "C:\\Program Files\\Python312\\Lib\\json\\decoder.py",
        "D:\\miniconda3\\envs\\work\\Lib\\pickle.py",
        "D:\\tools\\Lib\\contextlib.py",
        "/src/pytorch/torch/_tensor.py",
        "/tmp/torchinductor_me/ab/cab.py",
        "transformers/trainer.py",
    ] {
        let stack = [(library, "inner"), ("/home/torch/train.py", "main")];
        assert_eq!(named(&stack), "main (torch/train.py:7)", "{library}");
    }
    let torch = ("/env/site-packages/torch/nn/linear.py", "forward");
    for own in [
        "/home/u/bin/train",
        "./train",
        "/home/u/Lib/train.py",
        "C:\\Users\\u\\Lib\\train.py",
        "/home/u/library/python3_course/train.py",
    ] {
        assert!(named(&[torch, (own, "main")]).starts_with("main"), "{own}");
    }
    for native in [
        ("/usr/include/c++/13/functional", "std::invoke"),
        ("??", "main"),
    ] {
        assert!(named(&[torch, native]).starts_with("forward"));
    }
    let launched = [
        torch,
        ("/env/site-packages/vllm/engine.py", "step"),
        ("/env/bin/vllm", "<module>"),
    ];
    assert_eq!(named(&launched), "step (vllm/engine.py:7)");
    let profiled = [
        ("none", "<built-in function ones>"),
        ("none", "run.py(3): main"),
    ];
    assert_eq!(named(&profiled), "main (run.py:3)");
}

#[test]
fn state_without_events_is_its_live_blocks() {
    let history = list([dict([
        ("real_size", 70.into()),
        ("frames", frames(&[("old.py", "load")])),
    ])]);
    let old_block = dict([
        ("size", 512.into()),
        ("state", "active_allocated".into()),
        ("history", history),
    ]);
    let old = dict([
        ("address", 0.into()),
        ("total_size", 512.into()),
        ("blocks", list([old_block])),
    ]);
    let segments = vec![segment(0, 0x1000, &[(512, 500), (512, 0), (512, 30)]), old];
    for bytes in [
        snapshot(segments.clone(), vec![vec![]]),
        list(segments).pickle(),
    ] {
        let trace = read(&bytes).unwrap();
        assert_eq!((trace.events.len(), trace.peak_live), (3, 600));
        assert_eq!(
            &*trace.labels[trace.blocks[0].label].name,
            "load (old.py:7)"
        );
    }
}

#[test]
fn the_text_protocol_reads_too() {
    let bytes =
        b"(lp0\n(dp1\nVaddress\np2\nL139643513208832L\nsVtotal_size\np3\nI512\nsVblocks\np4\n\
        (lp5\n(dp6\nVsize\np7\nI512\nsVstate\np8\ng4\nsasa.";
    let trace = stowmem_trace::Trace::read(&bytes[..], "any name", None).unwrap();
    assert_eq!(trace.addresses[0], 139_643_513_208_832);
}

#[test]
fn a_pickle_that_names_code_is_refused() {
    is_refused(b"cos\ngetcwd\n(tR.", "names code (\"os.getcwd\")");
    is_refused(
        b"\x80\x04\x8c\x02os\x8c\x06getcwd\x93)R.",
        "names code (\"os.getcwd\")",
    );
    for opcode in *b"Rbo\x81\x82\x83\x84\x92PQi" {
        is_refused(&[0x80, 4, b'N', b'N', opcode, b'.'], "names code");
    }
}

#[test]
fn other_pickles_get_their_cause() {
    is_refused(
        &dict([("loss", 1.into())]).pickle(),
        "not a PyTorch memory snapshot",
    );
    is_refused(&snapshot(vec![], vec![]), "no allocations");
    is_refused(&mid_run()[..200], "cut off");
    is_refused(&[mid_run(), mid_run()].concat(), "more data follows");
    is_refused(b"\x80\x04]\x94h\x00a.", "a segment is not a dict");
    let sizeless = dict([("action", "alloc".into()), ("addr", 1.into())]);
    is_refused(
        &snapshot(vec![], vec![vec![sizeless]]),
        "trace entry 1: \"size\"",
    );
}

#[test]
fn pickles_past_the_limits_are_refused() {
    is_refused(&Py(b"](".repeat(1000)).pickle(), "levels of nesting");
    is_refused(
        b"\x80\x04\x8d\xff\xff\xff\xff\xff\xff\xff\x7f",
        "bytes in a string",
    );
    is_refused(b"\x80\x04Nr\xff\xff\xff\xff.", "out of order");

    // One list of 10,000 entries, as the trace of 10,000 devices.
    let again = || Py(b"h\0".to_vec());
    let shared = Py([list(vec![Py(b"N".to_vec()); 10_000]).0, vec![0x94]].concat());
    let traces = list([shared].into_iter().chain(vec![again(); 10_000]));
    is_refused(
        &dict([("segments", list([])), ("device_traces", traces)]).pickle(),
        "shared objects",
    );

    // Frames of one 128 KiB run each, whose bytes make strings of 8 MiB.
    let run = b"\x28\xb5\x2f\xfd\x00\x38\x03\x00\x10x".repeat(64);
    let string = [zstd(b"X\0\0\x80\0"), run].concat();
    is_refused(
        &[zstd(b"\x80\x04"), string.repeat(8)].concat(),
        "1000 times",
    );
}

#[test]
fn damaged_files_give_an_error_or_a_sound_trace() {
    let mut random = fastrand::Rng::with_seed(7);
    for clean in [mid_run(), LOG.into(), zstd(LOG.as_bytes())] {
        for _ in 0..500 {
            let mut bytes = clean.clone();
            for _ in 0..random.usize(1..4) {
                bytes[random.usize(..clean.len())] = random.u8(..);
            }
            let Ok(trace) = read(&bytes) else { continue };
            let mut slots = vec![None; trace.slots];
            for event in &trace.events {
                let slot = &mut slots[trace.blocks[event.block as usize].slot as usize];
                match event.action {
                    Action::Allocate => assert_eq!(slot.replace(event.block), None),
                    _ => assert_eq!(slot.take(), Some(event.block)),
                }
            }
        }
    }
}

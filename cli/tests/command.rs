//! The `stowmem` command, run as a user runs it.

#[path = "../../trace/tests/common/mod.rs"]
mod common;
mod run;

use common::{HEADER, LOG, entry, segment, snapshot, zstd};
use run::stowmem;
use serde_json::{Value, json};
use std::fmt::Write;

const MIB: u64 = 1 << 20;
const ALLOCATORS: [&str; 4] = ["heap", "buddy", "classes", "stack"];

/// A log of `blocks` blocks on three streams, some freed on another and some
/// never; and its peak of live bytes.
fn churn(blocks: u64) -> (String, u64) {
    let mut random = fastrand::Rng::with_seed(3);
    let (mut log, mut live, mut peak) = (format!("{HEADER}\n"), Vec::new(), 0);
    for address in 1..=blocks {
        let bits = random.u32(1..24);
        let size = random.u64(1..1 << bits);
        writeln!(
            log,
            "1,0:0:0,allocate,{address:#x},{size},{}",
            random.u8(..3)
        )
        .unwrap();
        live.push((address, size));
        peak = peak.max(live.iter().map(|block| block.1).sum());
        while live.len() > random.usize(20..60) {
            let (address, size) = live.swap_remove(random.usize(..live.len()));
            writeln!(log, "1,0:0:0,free,{address:#x},{size},{}", random.u8(..3)).unwrap();
        }
    }
    (log, peak)
}

#[test]
fn every_allocator_completes_on_simulated_and_real_memory() {
    let (log, peak_live) = churn(200);
    for allocator in ALLOCATORS {
        for (backend, stamps) in [("sim", 0), ("host", 200)] {
            let args = format!("replay --json --allocator {allocator} --backend {backend}");
            let ran = stowmem(&args, zstd(log.as_bytes()));
            let result = ran.json();
            assert_eq!(
                (ran.status, &result["completed"]),
                (0, &json!(true)),
                "{args}"
            );
            assert_eq!(result["ops"], log.lines().count() - 1);
            assert_eq!(result["peak_live"], peak_live);
            assert_eq!(result["capacity"], Value::Null);
            assert_eq!(result["stamps_checked"], stamps);
            assert!(result["peak_reserved"].as_u64().unwrap() >= peak_live);
        }
    }
}

#[test]
#[cfg(target_os = "linux")]
fn every_allocator_keeps_the_rules_of_the_stand_in_cuda_driver() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("trace");
    std::fs::write(&path, churn(100).0).unwrap();
    for allocator in ALLOCATORS {
        let mut command = stowmem_standin::command(env!("CARGO_BIN_EXE_stowmem"));
        command.args(["replay", "--backend", "cuda", "--allocator", allocator]);
        let output = command.arg(&path).output().unwrap();
        assert!(output.status.success(), "{output:?}");
        assert!(
            String::from_utf8(output.stdout)
                .unwrap()
                .contains("100 blocks checked")
        );
    }
}

#[test]
fn min_is_a_capacity_that_completes_and_is_kept_to() {
    let (log, peak_live) = churn(100);
    for allocator in ALLOCATORS {
        let result = stowmem(
            &format!("replay --json --capacity min --allocator {allocator}"),
            &log,
        )
        .json();
        let [held, capacity] =
            ["peak_reserved", "capacity"].map(|key| result[key].as_u64().unwrap());
        assert_eq!(result["completed"], true);
        assert!(
            peak_live <= held && held <= capacity && capacity <= held + held / 500,
            "{result}"
        );
    }
}

#[test]
fn a_trace_that_does_not_fit_exits_with_1_and_says_why() {
    let log = format!(
        "{HEADER}\n1,0:0:0,allocate,0x1,{0},0\n1,0:0:0,allocate,0x2,{0},0\n",
        64 * MIB
    );
    for backend in ["sim", "host"] {
        let ran = stowmem(
            &format!("replay --capacity 0.75x --backend {backend}"),
            &log,
        );
        assert_eq!(ran.status, 1);
        let why = "(line 3) asked for 64.00 MiB with 64.00 MiB live. That is 32.00 MiB more than";
        assert!(ran.out.contains(why), "{}", ran.out);
        let result = stowmem(
            &format!("replay --json --capacity 96MiB --backend {backend}"),
            &log,
        )
        .json();
        assert_eq!(
            [&result["completed"], &result["ops_done"]],
            [&json!(false), &json!(1)]
        );
        assert_eq!(result["capacity"], 96 * MIB);
    }
}

#[test]
fn extreme_sizes_and_capacities_do_not_fit_and_do_not_crash() {
    for size in [1 << 62, u64::MAX - 4096, u64::MAX] {
        let log = format!("{HEADER}\n1,0:0:0,allocate,{:#x},{size},0\n", u64::MAX);
        for allocator in ALLOCATORS {
            for more in ["--capacity min", "--backend host"] {
                let ran = stowmem(&format!("replay --allocator {allocator} {more}"), &log);
                assert_eq!(ran.status, 1, "{allocator} {more} {size}: {}", ran.err);
            }
        }
        assert_eq!(stowmem("report", &log).status, 0);
    }
    assert_eq!(stowmem("replay --capacity 0", LOG).status, 1);
    assert_eq!(
        stowmem("replay --backend host --capacity 4096", LOG).status,
        1
    );
    assert_eq!(
        stowmem(&format!("replay --capacity {}", u64::MAX), LOG).status,
        0
    );
}

#[test]
fn bad_input_and_missing_devices_exit_with_2_and_the_cause() {
    for (args, log, cause) in [
        (
            "replay",
            LOG.replace("2048", "2K\x1b"),
            "trace:3: Size \"2K\\u{1b}\"",
        ),
        (
            "replay --backend cuda --gpu 9999",
            LOG.into(),
            "the cuda backend: ",
        ),
        ("replay --gpu 1", LOG.into(), "needs --backend cuda"),
        ("replay --capacity lots", LOG.into(), "24GiB"),
        ("compare --device 1", LOG.into(), "one device"),
        ("report -o ./trace", LOG.into(), "overwrite its own trace"),
        (
            "report -o nowhere/page.html",
            LOG.into(),
            "nowhere/page.html: ",
        ),
    ] {
        let ran = stowmem(args, log);
        assert_eq!((ran.status, ran.out.as_str()), (2, ""), "{args}");
        assert!(ran.err.contains(cause), "{}", ran.err);
    }
}

#[test]
fn compare_gives_what_replay_gives_for_each_allocator() {
    let (log, _) = churn(100);
    let (result, table) = (
        stowmem("compare --json", &log).json(),
        stowmem("compare", &log).out,
    );
    for (index, allocator) in ALLOCATORS.into_iter().enumerate() {
        let replay = |more| {
            stowmem(
                &format!("replay --json --allocator {allocator}{more}"),
                &log,
            )
            .json()
        };
        let row = &result["allocators"][index];
        assert_eq!(row["allocator"], allocator);
        assert_eq!(row["peak_reserved"], replay("")["peak_reserved"]);
        assert_eq!(row["min_capacity"], replay(" --capacity min")["capacity"]);
        assert!(table.contains(&format!("\n{allocator} ")));
    }
}

#[test]
fn a_recorded_failure_is_put_down_to_bytes_or_to_fragmentation() {
    // Of 128 MiB held, 64 are live; the device has 8 more.
    let blocks = [(32 * MIB, 32 * MIB), (32 * MIB, 0)].repeat(2);
    for (request, cause, fits) in [(48, "fragmented", true), (73, "did_not_fit", false)] {
        let events = vec![entry("oom", 8 * MIB, request * MIB)];
        let result = stowmem(
            "compare --json",
            snapshot(vec![segment(0, 0, &blocks)], vec![events]),
        )
        .json();
        let failure = &result["failures"][0];
        assert_eq!(
            [&failure["cause"], &failure["fits"]],
            [&json!(cause), &json!(fits)]
        );
        assert_eq!(result["recorded_peak_reserved"], 128 * MIB);
    }
    // 512 bytes are live, and 3,072 were.
    for (args, request, cause) in [
        ("", 2560, "fragmented"),
        ("", 2561, "unknown"),
        (" --capacity 3072", 2561, "did_not_fit"),
        (" --capacity 3073", 2561, "fragmented"),
    ] {
        let log = format!("{LOG}7,10:00:01.0,allocate failure,(nil),{request},0\n");
        assert_eq!(
            stowmem(&format!("replay --json{args}"), log).json()["failures"][0]["cause"],
            cause
        );
    }
}

/// Scripts rely on these. A key may be added, but never renamed or removed.
#[test]
fn the_json_keeps_its_keys() {
    let log = format!("{LOG}7,10:00:01.0,allocate failure,(nil),2560,0\n");
    let [replay, compare] =
        ["replay --json", "compare --json"].map(|args| stowmem(args, &log).json());
    let trace = "trace format device ops streams peak_live recorded_peak_reserved recorded_ooms \
                 skipped_rows notes capacity failures";
    let run = "allocator backend completed reason ops_done peak_reserved stamps_checked";
    let allocator = "allocator completed peak_reserved min_capacity fits driver_calls";
    let failure =
        "cause ops_done requested live capacity fits min_capacity place headline explanation";
    for (object, keys) in [
        (&replay, trace),
        (&replay, run),
        (&compare, trace),
        (&compare["allocators"][0], allocator),
        (&compare["failures"][0], failure),
    ] {
        for key in keys.split(' ') {
            assert!(object.get(key).is_some(), "no {key} in {object}");
        }
    }
}

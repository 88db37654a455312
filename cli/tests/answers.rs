//! What the command says of a failure, of growth, of two files and of many ranks.

#[path = "../../trace/tests/common/mod.rs"]
mod common;
mod run;

use common::{entry, gzip, segment, snapshot};
use run::{stowmem, stowmem_on};
use serde_json::{Value, json};
use std::fmt::Write;

const MIB: u64 = 1 << 20;

fn frames(line: u64) -> Value {
    json!([
        { "filename": "/env/site-packages/torch/nn/functional.py", "name": "relu", "line": 9 },
        { "filename": "/home/app/train.py", "name": "step", "line": line },
    ])
}

/// A segment of 64 MiB, of which the first `used` are live and were allocated on `line`.
fn json_segment(index: u64, used: u64, line: u64, pool: u64) -> Value {
    let block = json!({ "size": used * MIB, "state": "active_allocated", "frames": frames(line) });
    json!({
        "address": index << 30, "total_size": 64 * MIB, "segment_pool_id": [0, pool], "blocks": [block],
    })
}

/// Of 128 MiB held, 48 are live, and 8 more are free when `request` fails.
fn failure(request: u64, expandable: bool, second_pool: u64) -> String {
    let oom = json!({ "action": "oom", "size": request * MIB, "device_free": 8 * MIB, "frames": frames(21) });
    let file = json!({
        "segments": [json_segment(1, 32, 5, 0), json_segment(2, 16, 6, second_pool)],
        "device_traces": [[oom]],
        "allocator_settings": { "expandable_segments": expandable },
    });
    file.to_string()
}

#[test]
fn a_failure_names_its_request_and_what_held_the_memory() {
    let ran = stowmem("report", failure(60, false, 0));
    ran.says("asked for 60.00 MiB with 48.00 MiB live")
        .says("asked for by step (app/train.py:21)")
        .says("32.00 MiB  67%  step (app/train.py:5)\n    16.00 MiB  33%  step (app/train.py:6)")
        .says("80.00 MiB that was idle")
        .says("lacked 52.00 MiB")
        .says("would have fitted this request in 136.00 MiB");
    assert!(ran.page.contains("step (app/train.py:21)"));
}

#[test]
fn only_advice_that_the_file_supports_is_given() {
    let rmm_log = "Action,Pointer,Size,Held,Capacity\nallocate,1,50331648,134217728,\n\
                   allocate failure,0,62914560,134217728,142606336\n";
    for (file, expected) in [
        (failure(60, false, 0), &[("expandable_segments", 80)][..]),
        (failure(60, true, 0), &[]),
        (failure(90, false, 0), &[("use_less", 2)]),
        // What is idle outside the pool is too little, and then enough.
        (failure(60, false, 1), &[("private_pools", 48)]),
        (
            failure(40, false, 1),
            &[("private_pools", 48), ("expandable_segments", 32)],
        ),
        (rmm_log.to_owned(), &[]),
    ] {
        let result = stowmem("compare --json", &file).json();
        let (ours, advice) = result["answer"]["advice"]
            .as_array()
            .unwrap()
            .split_last()
            .unwrap();
        let figure = |it: &Value| json!([it["kind"], it["bytes"].as_u64().unwrap() / MIB]);
        assert_eq!(
            advice.iter().map(figure).collect::<Value>(),
            json!(expected),
            "{file}"
        );
        assert_eq!(ours["kind"], "stowmem");
        assert_eq!(ours["bytes"], result["failures"][0]["min_capacity"]);
    }
}

#[test]
fn nothing_is_said_to_fit_without_the_request_that_failed() {
    for (capacity, fits) in [("100MiB", false), ("min", true), ("200MiB", true)] {
        let args = format!("compare --json --capacity {capacity}");
        let result = stowmem(&args, failure(60, false, 0)).json();
        assert_eq!(result["allocators"][0]["fits"], fits);
        assert_eq!(result["plan"]["fits"], fits);
        assert_eq!(result["peak_needed"], 108 * MIB);
        for row in result["allocators"].as_array().unwrap() {
            assert!(row["min_capacity"].as_u64().unwrap() >= 108 * MIB, "{row}");
        }
    }
    stowmem("replay --capacity 100MiB", failure(60, false, 0))
        .says("completed, without what failed");
}

#[test]
fn of_many_failures_the_last_is_explained() {
    let mut log = "Action,Pointer,Size,Tag\nallocate,1,100,weights\n".to_owned();
    (0..15).for_each(|batch| writeln!(log, "allocate failure,0,900,batch {batch}").unwrap());
    let ran = stowmem("report", log);
    ran.says("asked for by batch 14.")
        .says("the last of 15 failures");
}

/// Steps that each keep `kept(step)` MiB. They are marked if `marker` is given.
fn training(steps: u64, kept: impl Fn(u64) -> u64, marker: Option<&str>) -> String {
    let (mut events, mut marks) = (Vec::new(), Vec::new());
    for step in 0..steps {
        let start = 10 * step;
        let mut event = |action, address: u64, mib: u64, line| {
            let (size, frames) = (mib * MIB, frames(line));
            let time = start + 1;
            events.push(json!({ "action": action, "addr": address << 32, "size": size, "frames": frames, "time_us": time }));
        };
        (1..=4).for_each(|layer| event("alloc", layer, 10 * layer, 30));
        event("alloc", 100 + step, kept(step), 44);
        (1..=4).for_each(|layer| event("free_completed", layer, 10 * layer, 30));
        for (stage, time) in [("START", start), ("END", start + 2)] {
            marks.extend(
                marker.map(|name| json!({ "name": name, "stage": stage, "time_us": time })),
            );
        }
    }
    json!({ "segments": [], "device_traces": [events], "external_annotations": marks }).to_string()
}

#[test]
fn memory_that_grows_from_step_to_step_is_called_out() {
    let growth = |file| stowmem("compare --json", file).json()["answer"]["growth"].take();
    let marker = Some("Optimizer.step#Adam.step");
    for (steps, marker) in [(3, marker), (60, marker), (5, None), (60, None)] {
        let found = growth(training(steps, |_| 3, marker));
        let owners = json!([{ "owner": "step (app/train.py:44)", "bytes_per_step": 3 * MIB }]);
        assert_eq!(found["owners"], owners, "{found}");
        assert_eq!(found["steps"], steps - 1);
        assert_eq!(found["inferred"], marker.is_none());
    }
    // State that is made once is no leak, in whichever step.
    for once in [0, 1, 4] {
        let file = training(9, |step| if step == once { 50 } else { 0 }, marker);
        assert_eq!(growth(file), Value::Null);
    }
    // Nor does it add to the figure for one.
    for steps in [3, 4, 60] {
        let file = training(steps, |step| if step == 1 { 900 } else { 3 }, marker);
        assert_eq!(growth(file)["bytes_per_step"], 3 * MIB);
    }
    let mut log = "Action,Pointer,Size\n".to_owned();
    for step in 9..20 {
        log += &format!("allocate,1,7\nallocate,2,8\nallocate,{step},300\nfree,1,7\nfree,2,8\n");
    }
    assert_eq!(growth(log)["owners"][0]["owner"], "unnamed blocks of 300 B");
    assert_eq!(growth(training(2, |_| 3, marker)), Value::Null);
}

#[test]
fn steps_are_found_by_their_tags_when_every_size_changes() {
    let mut log = "Action,Pointer,Size,Tag\n".to_owned();
    for step in 10..16 {
        log += &format!("allocate,1,{step},scores\nallocate,2,{step}0,logits\n");
        log += &format!("allocate,{step},{step}00,cache\nfree,1,{step},\nfree,2,{step}0,\n");
    }
    (10..16).for_each(|step| writeln!(log, "free,{step},{step}00,").unwrap());
    stowmem("report", log).says(" each  cache\n");
}

#[test]
fn diff_says_what_grew_even_when_lines_have_moved() {
    let state = |segments: &[Value]| json!({ "segments": segments }).to_string();
    let before = state(&[json_segment(1, 32, 5, 0), json_segment(2, 16, 6, 0)]);
    let after = state(&[json_segment(1, 30, 5, 0), json_segment(2, 40, 8, 0)]);
    let files = [("a/run.json", before), ("b/run.json", after)];
    let ran = stowmem_on("diff", &files);
    ran.says("before  a/run.json, device 0")
        .says("48.00 MiB   70.00 MiB   +22.00 MiB")
        .says("+24.00 MiB  16.00 MiB  40.00 MiB  step (app/train.py)\n")
        .says("-2.00 MiB   32.00 MiB  30.00 MiB  step (app/train.py:5)\n");
    let result = stowmem_on("diff --json", &files).json();
    assert_eq!(result["after"]["end_live"], 70 * MIB);
    assert_eq!(result["at_end"][0]["bytes_after"], 40 * MIB);

    let log = |rest| format!("Action,Pointer,Size,Tag\nallocate,1,900,\x1b[2J\n{rest}");
    let files = [("a", log("free,1,900,\n")), ("b", log(""))];
    let ran = stowmem_on("diff", &files);
    ran.says("At the peak, every owner holds the same")
        .says("+900 B  0 B     900 B  \\u{1b}[2J");
}

#[test]
fn diff_sets_a_device_against_itself() {
    let busy = || vec![entry("alloc", 16, MIB), entry("alloc", 1 << 30, MIB)];
    let holding = |mib| entry("alloc", 16, mib * MIB);
    let before = snapshot(vec![], vec![busy(), vec![holding(10)]]);
    let failed = vec![holding(30), entry("oom", 0, 5 * MIB)];
    let after = snapshot(vec![], vec![busy(), failed]);
    let ran = stowmem_on("diff", &[("a", &before), ("b", &after)]);
    ran.says("before  a, device 1\nafter   b, device 1  ran out, asking for 5.00 MiB")
        .says("10.00 MiB  30.00 MiB  +20.00 MiB");
    let other_rank = snapshot(vec![], vec![busy()]);
    stowmem_on("diff", &[("a", &other_rank), ("b", &after)]).says("before  a, device 0");
}

#[test]
fn a_file_that_cannot_show_a_failure_does_not_deny_one() {
    let state = json!({ "segments": [json_segment(1, 32, 5, 0)] }).to_string();
    for (file, why) in [
        (state.as_str(), "held 64.00 MiB. The file has no history"),
        ("[[10, 2, 64, 4]]", "doesn't record failures"),
    ] {
        let ran = stowmem("report", file);
        assert!(!ran.says(why).out.contains("No request failed"));
    }
}

#[test]
fn the_worst_rank_and_device_come_first() {
    let holding = |mib| vec![entry("alloc", 16, mib * MIB)];
    let failed = vec![entry("oom", 0, 5 * MIB)];
    let held = vec![segment(1, 0, &[(2 * MIB, MIB)])];
    let files = [
        ("rank0", snapshot(vec![], vec![holding(20)])),
        ("rank1", gzip(&snapshot(vec![], vec![holding(30)]))),
        ("rank2", snapshot(held, vec![holding(10), failed])),
    ];
    let ran = stowmem_on("report", &files);
    let titles = ran.out.lines().skip(1).take(4).map(|line| &line[..15]);
    assert_eq!(
        titles.collect::<Vec<_>>().join("; "),
        "rank2, device 1; rank1, device 0; rank0, device 0; rank2, device 0"
    );
    ran.says("ran out, needing 6.00 MiB");
    let ran = stowmem_on("report --device 0", &files);
    ran.says("rank1, device 0\nNo request failed");
}

#[test]
fn every_command_takes_every_kind_of_file() {
    let folder = concat!(env!("CARGO_MANIFEST_DIR"), "/../trace/tests/files");
    let paths = std::fs::read_dir(folder)
        .unwrap()
        .map(|it| it.unwrap().path());
    for path in paths.filter(|path| !path.ends_with("README.md")) {
        let file = std::fs::read(&path).unwrap();
        stowmem("report", &file).says("What was live then");
        stowmem_on("diff", &[("a", &file), ("b", &file)]).says("holds the same");
    }
    let profile = std::fs::read(format!("{folder}/profiler_trace.json")).unwrap();
    let result = stowmem("replay --json --device cpu", profile).json();
    assert_eq!(
        [&result["device"], &result["peak_live"]],
        [&json!("cpu"), &json!(418_064)]
    );
}

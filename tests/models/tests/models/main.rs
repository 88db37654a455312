//! Each model from a few seeds, fault sweeps, and careless callers. Set `STOWMEM_SEEDS`
//! for a longer run.

mod careless;
mod poison;

use stowmem_models::{adapter, *};

fn seeds(usual: u64) -> std::ops::Range<u64> {
    0..std::env::var("STOWMEM_SEEDS").map_or(usual, |seeds| seeds.parse().unwrap())
}

fn total(seeds: std::ops::Range<u64>, run: impl Fn(u64) -> Counts) -> Counts {
    let mut counts = Counts::new();
    for seed in seeds {
        println!("seed {seed}");
        counts.merge(&run(seed));
    }
    println!("{counts}");
    counts
}

macro_rules! models {
    ($($test:ident: $target:ident, $seeds:literal, $reached:expr;)*) => {$(
        #[test]
        fn $test() {
            let counts = total(seeds($seeds), |seed| ($target.run)(&($target.seed)(seed)));
            for what in $reached {
                assert!(counts.get(what) > 0, "no run reached: {what}");
            }
        }
    )*};
}

const PLACED: [&str; 3] = ["allocations", "exhaustion", "reuse behind a wait"];

models! {
    the_heap_agrees_with_its_model: HEAP, 8, PLACED;
    the_buddy_agrees_with_its_model: BUDDY, 8, PLACED;
    the_stack_agrees_with_its_model: STACK, 8, PLACED;
    size_classes_agree_with_their_model: CLASSES, 8, PLACED;
    the_router_agrees_with_its_model: ROUTER, 8, PLACED;
    stacked_pools_agree_with_their_model: STACKED, 8, PLACED;
    swap_files_agree_with_their_model: SWAP, 8, ["exhaustion", "faults", "damage"];
    the_c_calls_agree_with_their_model: C_CALLS, 32, [
        "allocations", "exhaustion", "misuse", "stowmem_malloc", "settings that open a device",
        "pins", "sleeps", "launches", "contents checked", "bad handles and ranges",
        "calls from a callback", "backend faults", "questions", "announced captures",
        "reallocations that moved", "spillable sparse buffers", "plans",
    ];
    logs_give_an_error_or_a_sound_trace: RMM_LOG, 500, ["events"];
    snapshots_give_an_error_or_a_sound_trace: SNAPSHOT, 500, ["events"];
    profiles_give_an_error_or_a_sound_trace: PROFILER_TRACE, 100, ["events"];
    timelines_give_an_error_or_a_sound_trace: TIMELINE, 200, ["events"];
    wrapped_snapshots_give_an_error_or_a_sound_trace: WRAPPED_SNAPSHOT, 200, ["events"];
    problems_give_an_error_or_a_sound_trace: PROBLEM, 500, ["events", "refusals"];
    plans_agree_with_brute_force: PLANNER, 400, [
        "plans", "clashes", "bounds over the load", "proofs by search",
    ];
    the_adapter_agrees_with_its_model: ADAPTER, 24, [
        "exhaustion", "faults", "handler panics", "launches", "reuse across streams",
        "reuse behind a wait", "KiB spilled to the host", "KiB spilled to the file",
        "waits in line", "grants after a wait", "cancelled waits", "draws on a reservation",
        "allocations in line", "allocations on a worker", "cancelled allocations",
        "moves on a worker", "pins on a worker", "KiB borrowed for exchanges",
        "evictions for a budget", "sleeps of a graph pool", "sleeps of a sparse buffer",
    ];
}

#[test]
fn every_operation_survives_the_failure_of_each_of_its_calls() {
    let counts = total(seeds(1), |seed| {
        let script = |nth| stowmem_testkit::model::script(seed * 32 + nth, 80);
        adapter::sweep(&(0..32).map(script).collect::<Vec<_>>(), 16)
    });
    for (name, _) in adapter::ACTIONS {
        assert!(counts.get(name) > 0, "no fault struck {name}");
    }
}

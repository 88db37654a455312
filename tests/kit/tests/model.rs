//! Every placement against the model, with both kinds of storage. Set
//! `STOWMEM_SEEDS` for a longer run.

use stowmem_core::backend::{Region, Window};
use stowmem_core::internal::HeapTuning;
use stowmem_core::{
    Backend, Buddy, Budget, Budgets, Error, Fixed, Growing, Heap, KIB, Limit, LockedPool, MIB,
    Placement, Pool, Request, Router, SizeClasses, Stack, Storage,
};
use stowmem_sim::{Fault, Sim};
use stowmem_testkit::Failure;
use stowmem_testkit::model::{self, Plan, Summary};

const CAPACITY: u64 = 4 * MIB;
/// Small enough that each of its tables fills.
type Tight = Fixed<48, 6, 3>;
type Outcome = Result<Summary, Failure>;

fn sim(pages: bool) -> Sim {
    Sim::builder()
        .capacity(CAPACITY)
        .page_size(64 * KIB)
        .pages(pages)
        .build()
        .unwrap()
}

/// Neither its base nor its size is round, and it lies beyond 32 bits.
fn window() -> Window {
    Window::new((1 << 40) + 4352 + 17, CAPACITY - 12_345)
}

fn locked<P: Placement, B: Backend>(placement: P, backend: B) -> LockedPool<P, B> {
    LockedPool::new(placement, backend)
}

/// Runs many scripts, and makes sure that between them they allocate and run short.
fn for_each_seed(run: impl Fn(&Plan, &[u8]) -> Outcome) {
    let seeds = std::env::var("STOWMEM_SEEDS").map_or(2, |seeds| seeds.parse().unwrap());
    let (mut allocations, mut shortages) = (0, 0);
    for seed in 0..seeds {
        let plan = Plan::new(CAPACITY / 2).timelines([3, 0, 3, 1][seed as usize % 4]);
        let summary = run(&plan, &model::script(seed, 250))
            .unwrap_or_else(|why| panic!("seed {seed}, {why}"));
        allocations += summary.allocations;
        shortages += summary.refusals + summary.host_waits;
    }
    assert!(
        allocations > 25 * seeds && shortages > 0,
        "{allocations} allocations, {shortages} shortages"
    );
}

fn on_sim(pages: bool, run: impl FnOnce(&Sim) -> Outcome) -> Outcome {
    let sim = sim(pages);
    let summary = run(&sim)?;
    sim.assert_clean();
    Ok(summary)
}

fn heap<S: Storage>() -> Heap<S> {
    Heap::new().small_below(16 * KIB).region_bytes(256 * KIB)
}

fn buddy<S: Storage>() -> Buddy<S> {
    Buddy::new().region_bytes(MIB)
}

fn stack<S: Storage>() -> Stack<S> {
    Stack::new(CAPACITY / 2)
}

fn exact<S: Storage>() -> SizeClasses<S> {
    SizeClasses::exact()
}

fn classes<S: Storage>() -> SizeClasses<S> {
    SizeClasses::per_doubling(4).idle_limit(Limit::Bytes(MIB))
}

fn router<S: Storage>() -> Router<SizeClasses<S>, Heap<S>> {
    Router::new(8 * KIB, exact(), heap())
}

/// Grows, makes holes, asks for more than a hole, and trims, while every backend call
/// from the `call`th on fails. Says whether one did.
fn survives_an_outage<P: Placement>(placement: P, pages: bool, call: u64) -> bool {
    let sim = sim(pages);
    let mut pool = Pool::new(placement, &sim);
    sim.inject(Fault::nth(call).from_then_on());
    let mut live = Vec::new();
    for sizes in [[4, 192, 192, 192], [4, 320, 64, 320]] {
        live.extend(sizes.iter().flat_map(|size| pool.alloc(size * KIB)));
        for block in live.extract_if(.., |block| block.size() > 128 * KIB) {
            pool.free(block).unwrap();
        }
    }
    let _ = pool.trim(0);
    let struck = sim.clear_faults();

    pool.check().unwrap();
    assert_eq!(pool.stats().held_bytes.current, sim.held_bytes());
    for block in live {
        assert!(sim.is_backed(block.address(), block.size()));
        pool.free(block).unwrap();
    }
    let next = pool.alloc(192 * KIB).unwrap();
    pool.free(next).unwrap();
    pool.trim(0).unwrap();
    assert_eq!(sim.held_bytes(), 0);
    drop(pool);
    sim.assert_clean();
    struck
}

macro_rules! suite {
    ($($placement:ident: $check:path, $window:expr;)*) => {$(
        mod $placement {
            suite!(@storage growing, Growing, $placement, $check, $window);
            suite!(@storage fixed, Tight, $placement, $check, $window);
        }
    )*};
    (@storage $name:ident, $storage:ty, $placement:ident, $check:path, $window:expr) => {
        mod $name {
            use crate::*;

            #[test]
            fn keeps_its_promises_on_a_device() {
                for pages in [false, true] {
                    for_each_seed(|plan, script| {
                        on_sim(pages, |sim| $check(&mut Pool::new($placement::<$storage>(), sim), plan, script))
                    });
                }
            }

            #[test]
            fn keeps_its_promises_in_an_odd_window() {
                for_each_seed(|plan, script| $check(&mut Pool::new($placement::<$storage>(), $window), plan, script));
            }

            #[test]
            fn stays_within_its_budgets() {
                for_each_seed(|plan, script| {
                    let held: Budget = Budget::new("held", 3 * MIB).unwrap();
                    let out = Budget::new("out", 5 * MIB / 2).unwrap();
                    on_sim(true, |sim| {
                        let budgets = Budgets::both(held.clone(), out.clone());
                        let mut pool = Pool::with_budgets($placement::<$storage>(), sim, budgets);
                        let summary = $check(&mut pool, plan, script)?;
                        assert_eq!((held.used_bytes(), out.used_bytes()), (0, 0));
                        assert!(sim.peak_held_bytes() <= 3 * MIB && out.stats().peak_bytes <= 5 * MIB / 2);
                        Ok(summary)
                    })
                });
            }

            #[test]
            fn keeps_its_promises_as_a_child_and_as_a_parent() {
                for_each_seed(|plan, script| {
                    on_sim(true, |sim| {
                        let parent = locked(heap::<Growing>(), sim);
                        $check(&mut Pool::new($placement::<$storage>(), &parent), plan, script)
                    })?;
                    on_sim(false, |sim| {
                        let grandparent = locked(buddy::<Growing>(), sim);
                        let parent = locked($placement::<$storage>(), &grandparent);
                        model::check(&mut locked(classes::<Growing>(), &parent), plan, script)
                    })
                });
            }

            #[test]
            fn loses_nothing_whichever_backend_call_fails() {
                let script = model::script(1, 30);
                for call in 0.. {
                    let sim = sim(true);
                    let mut pool = Pool::new($placement::<$storage>(), &sim);
                    sim.inject(Fault::nth(call));
                    $check(&mut pool, &Plan::new(MIB), &script).unwrap_or_else(|why| panic!("call {call}, {why}"));
                    let struck = sim.clear_faults();
                    drop(pool);
                    sim.assert_clean();
                    if !struck {
                        assert!(call > 1, "no fault was exercised");
                        break;
                    }
                }
            }

            #[test]
            fn loses_nothing_when_the_backend_fails_from_any_call_on() {
                for pages in [false, true] {
                    let calls = (0..).find(|&call| !survives_an_outage($placement::<$storage>(), pages, call));
                    assert!(calls > Some(0), "no fault was exercised");
                }
            }
        }
    };
}

suite! {
    heap: model::check_heap, window();
    buddy: model::check, window();
    stack: model::check, window();
    exact: model::check, locked(buddy::<Growing>(), window());
    classes: model::check, locked(heap::<Growing>(), window());
    router: model::check, locked(heap::<Growing>(), window());
}

#[test]
fn a_router_of_two_pools_keeps_its_promises() {
    for_each_seed(|plan, script| {
        on_sim(true, |sim| {
            let small = locked(buddy::<Growing>(), Window::new(4096, MIB));
            let router = Router::new(5000, small, locked(heap::<Growing>(), sim));
            model::check(&mut Pool::new(classes::<Growing>(), router), plan, script)
        })
    });
}

#[test]
fn scripts_reach_waits_of_both_kinds_and_reshaping() {
    let mut pool = Pool::new(heap::<Growing>(), window());
    let summary =
        model::check_heap(&mut pool, &Plan::new(CAPACITY / 2), &model::script(0, 1000)).unwrap();
    assert!(
        summary.stream_waits > 0 && summary.host_waits > 0 && summary.reshapes > 0,
        "{summary:?}"
    );
}

/// Says that it keeps marks, and then gives memory out again whatever its mark.
struct Forgetful(LockedPool<Heap<Growing>, Window>);

// SAFETY: it isn't, on purpose, but nothing touches a window's memory.
unsafe impl Backend for Forgetful {
    fn acquire(&self, request: Request<'_>) -> Result<Region, Error> {
        self.0.acquire(request)
    }

    unsafe fn release(&self, mut region: Region) -> Result<(), Error> {
        region.mark = stowmem_core::Mark::IDLE;
        // SAFETY: the region is the inner pool's.
        unsafe { self.0.release(region) }
    }

    fn capabilities(&self) -> stowmem_core::backend::Capabilities {
        stowmem_core::backend::Capabilities::MARKS
    }
}

#[test]
fn the_model_catches_a_backend_that_forgets_marks() {
    let mut pool = Pool::new(classes::<Growing>(), Forgetful(locked(heap(), window())));
    let failure = model::check(&mut pool, &Plan::new(MIB), &model::script(0, 1000)).unwrap_err();
    assert!(
        failure.to_string().contains("went to Timeline"),
        "{failure}"
    );
}

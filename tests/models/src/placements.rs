//! Each placement, and stacked pools with budgets, against the test kit's model.

use crate::{Counts, Target, random_script, steps};
use stowmem::core::backend::Window;
use stowmem::core::internal::HeapTuning;
use stowmem::core::{
    Backend, Buddy, Budget, Budgets, Fixed, Growing, Heap, KIB, Limit, LockedPool, MIB, Placement,
    Pool, Router, SizeClasses, Stack, Storage,
};
use stowmem::sim::Sim;
use stowmem_testkit::Failure;
use stowmem_testkit::model::{self, Plan, Summary};

const CAPACITY: u64 = 4 * MIB;
/// Small enough that each of its tables fills.
type Tight = Fixed<48, 6, 3>;
type Parent<'a, P> = LockedPool<P, &'a dyn Backend>;

/// Runs `check` on the backend that the script's first step chooses: a simulated device
/// with pages or without, a window of odd size, or a heap on a device.
fn on_a_backend(
    script: &[u8],
    check: impl FnOnce(&dyn Backend, [u8; 2], &Plan, &[u8]) -> Result<Summary, Failure>,
) -> Counts {
    let ([backend, timelines, storage, tuning], steps) = steps(script);
    let device = Sim::builder().capacity(CAPACITY).page_size(64 * KIB);
    let device = device.pages(backend & 4 == 0);
    let sim = device.build().unwrap();
    let window = Window::new((1 << 40) + 4352 + 17, CAPACITY - 12_345);
    let parent = Parent::new(heap::<Growing>(0), &sim);
    let backends: [&dyn Backend; 4] = [&sim, &sim, &window, &parent];
    let plan = Plan::new(CAPACITY / 2).timelines(usize::from(timelines % 5));
    let backend = backends[usize::from(backend % 4)];
    let summary = check(backend, [storage, tuning], &plan, steps.as_flattened())
        .unwrap_or_else(|failure| panic!("{failure}"));
    drop(parent);
    sim.assert_clean();

    let mut counts = Counts::new();
    counts.add("allocations", summary.allocations);
    counts.add("exhaustion", summary.refusals);
    counts.add("reuse behind a wait", summary.stream_waits);
    counts.add("host waits", summary.host_waits);
    counts
}

fn heap<S: Storage>(tuning: u8) -> Heap<S> {
    (Heap::new().small_below((16 * KIB) << (tuning % 4)))
        .region_bytes(256 * KIB)
        .slack_percent(u32::from(tuning / 4 % 4) * 8)
        .wait_only_when_full(tuning >= 192)
}

fn buddy<S: Storage>(tuning: u8) -> Buddy<S> {
    Buddy::new().region_bytes((256 * KIB) << (tuning % 4))
}

fn stack<S: Storage>(tuning: u8) -> Stack<S> {
    Stack::new(u64::from(tuning) * 10_000)
}

fn classes<S: Storage>(tuning: u8) -> SizeClasses<S> {
    match tuning % 4 {
        0 => SizeClasses::exact(),
        steps => SizeClasses::per_doubling(1 << (steps - 1)),
    }
    .idle_limit(Limit::Bytes(u64::from(tuning / 4) * 100_000))
}

fn router<S: Storage>(tuning: u8) -> Router<SizeClasses<S>, Heap<S>> {
    Router::new(8 * KIB, classes(tuning), heap(tuning))
}

/// Runs `check` on `backend`, or on a heap in it if it is one window, which `needs_many` can't use.
fn with_regions<T>(
    backend: &dyn Backend,
    needs_many: bool,
    check: impl FnOnce(&dyn Backend) -> T,
) -> T {
    if needs_many && backend.capacity() == Some(CAPACITY - 12_345) {
        return check(&Parent::new(heap::<Growing>(0), backend));
    }
    check(backend)
}

macro_rules! targets {
    ($($name:ident: $placement:ident, $check:path, $needs_many:expr;)*) => {$(
        #[doc = concat!("The placement `", stringify!($placement), "`, with either kind of storage.")]
        pub static $name: Target = Target {
            run: |script| on_a_backend(script, |backend, [storage, tuning], plan, script| {
                with_regions(backend, $needs_many, |backend| match storage % 2 {
                    0 => $check(&mut Pool::new($placement::<Growing>(tuning), backend), plan, script),
                    _ => $check(&mut Pool::new($placement::<Tight>(tuning), backend), plan, script),
                })
            }),
            seed: random_script,
        };
    )*};
}

targets! {
    HEAP: heap, model::check_heap, false;
    BUDDY: buddy, model::check, false;
    STACK: stack, model::check, false;
    CLASSES: classes, model::check, true;
    ROUTER: router, model::check, true;
}

/// Size classes or a stack, under budgets, on a buddy or a heap.
pub static STACKED: Target = Target {
    run: |script| {
        on_a_backend(script, |backend, [shape, tuning], plan, script| {
            let buddy = Parent::new(buddy::<Growing>(tuning), backend);
            let heap = Parent::new(heap::<Growing>(tuning), backend);
            let parent: &dyn Backend = if shape & 1 == 0 { &buddy } else { &heap };
            match shape & 2 {
                0 => under_budgets(classes::<Growing>(tuning), parent, plan, script),
                _ => under_budgets(stack::<Growing>(tuning), parent, plan, script),
            }
        })
    },
    seed: random_script,
};

fn under_budgets(
    placement: impl Placement,
    parent: &dyn Backend,
    plan: &Plan,
    script: &[u8],
) -> Result<Summary, Failure> {
    let all: Budget = Budget::new("all", 3 * MIB).unwrap();
    let held = all.child("held", 4 * MIB).unwrap();
    let out = Budget::new("out", 5 * MIB / 2).unwrap();
    let budgets = Budgets::both(held, out.clone());
    let mut pool = Pool::with_budgets(placement, parent, budgets);
    let summary = model::check(&mut pool, plan, script)?;
    assert_eq!((all.used_bytes(), out.used_bytes()), (0, 0));
    assert!(pool.stats().held_bytes.peak <= 3 * MIB);
    assert!(pool.stats().handed_out_bytes.peak <= 5 * MIB / 2);
    Ok(summary)
}

use crate::{holds, on_every_backend, simulated};
use std::pin::{Pin, pin};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, mpsc};
use std::task::{Context, Poll, Wake, Waker};
use std::time::Duration;
use stowmem::{
    Budget, Device, Error, GIB, KIB, Limit, MIB, Request, Reservation, ScratchStack, Tier, Wait,
};
use stowmem_host::Host;

/// Counts its wakes, and reads a budget in each, which would hang under that budget's lock.
struct Bell(AtomicUsize, Budget);

impl Wake for Bell {
    fn wake(self: Arc<Self>) {
        self.1.used_bytes();
        self.0.fetch_add(1, Ordering::SeqCst);
    }
}

/// A wait that has taken its place in line.
struct Waiter {
    future: Pin<Box<dyn Future<Output = Result<Reservation, Error>>>>,
    bell: Arc<Bell>,
}

impl Waiter {
    fn start(budget: &Budget, bytes: u64) -> Result<Reservation, Self> {
        let mut waiter = Self {
            future: Box::pin(budget.reserve_async(bytes)),
            bell: Arc::new(Bell(AtomicUsize::new(0), budget.clone())),
        };
        match waiter.poll() {
            Poll::Ready(outcome) => Ok(outcome.unwrap()),
            Poll::Pending => Err(waiter),
        }
    }

    fn queued(budget: &Budget, bytes: u64) -> Self {
        Self::start(budget, bytes).expect_err("it should have to wait")
    }

    fn poll(&mut self) -> Poll<Result<Reservation, Error>> {
        let waker = Waker::from(self.bell.clone());
        self.future.as_mut().poll(&mut Context::from_waker(&waker))
    }

    fn is_woken(&self) -> bool {
        self.bell.0.load(Ordering::SeqCst) > 0
    }

    fn outcome(mut self) -> Result<Reservation, Error> {
        assert_eq!(self.bell.0.load(Ordering::SeqCst), 1, "it is woken once");
        match self.poll() {
            Poll::Ready(outcome) => outcome,
            Poll::Pending => panic!("it was woken for nothing"),
        }
    }
}

#[test]
fn waiters_are_served_in_order_and_nobody_barges() {
    let budget = Budget::new("queries", 100).unwrap();
    let mut held = budget.reserve(90).unwrap();
    let (large, small) = (Waiter::queued(&budget, 80), Waiter::queued(&budget, 5));
    let barger = budget.reserve(1).unwrap_err();
    assert!(matches!(
        barger,
        Error::OverLimit {
            used_bytes: 170,
            ..
        }
    ));
    held.shrink(60).unwrap();
    assert!(!large.is_woken() && !small.is_woken());
    held.shrink(10).unwrap();
    assert_eq!((small.is_woken(), budget.waiters()), (false, 1));
    drop(large.outcome().unwrap());
    assert_eq!(small.outcome().unwrap().bytes(), 5);
    assert_eq!((budget.used_bytes(), budget.stats().peak_bytes), (20, 100));
}

#[test]
fn a_cancelled_waiter_passes_its_turn_on_whether_or_not_it_was_served() {
    let budget = Budget::new("queries", 100).unwrap();
    let held = budget.reserve(50).unwrap();
    let [first, second, third] = [100, 50, 50].map(|bytes| Waiter::queued(&budget, bytes));
    drop(first);
    assert!(second.is_woken() && !third.is_woken());
    drop(second);
    drop((third.outcome().unwrap(), held));
    assert_eq!(budget.headroom_bytes(), 100);
}

#[test]
fn a_tenant_at_its_own_limit_holds_up_no_other() {
    let server = Budget::new("server", 100).unwrap();
    let [a, b] = ["a", "b"].map(|name| server.child(name, 60).unwrap());
    let of_a = a.reserve(50).unwrap();
    let at_its_limit = Waiter::queued(&a, 20);
    let of_b = b.reserve(50).unwrap();
    let at_the_servers = Waiter::queued(&b, 10);
    assert_eq!((a.waiters(), b.waiters(), server.waiters()), (1, 0, 1));
    drop(of_b);
    assert!(!at_its_limit.is_woken());
    let _of_b = at_the_servers.outcome().unwrap();
    drop(of_a);
    let _of_a = at_its_limit.outcome().unwrap();
    assert_eq!([&a, &b, &server].map(Budget::used_bytes), [20, 10, 30]);
}

#[test]
fn what_can_never_fit_fails_at_once_or_when_the_limit_falls() {
    let server = Budget::new("server", 100).unwrap();
    let query = server.child("query", Limit::Unlimited).unwrap();
    let _held = query.reserve(60).unwrap();
    for bytes in [101, u64::MAX] {
        let refusal = query.reserve_async(bytes).wait().unwrap_err();
        assert!(matches!(refusal, Error::OverLimit { budget, .. } if budget == "server"));
    }
    let (doomed, next) = (Waiter::queued(&query, 90), Waiter::queued(&query, 20));
    server.set_limit(70);
    assert!(!doomed.outcome().unwrap_err().is_shortage() && !next.is_woken());
    server.set_limit(80);
    assert_eq!(next.outcome().unwrap().bytes(), 20);
}

#[test]
fn a_wait_that_times_out_leaves_the_line() {
    let budget = Budget::new("queries", 100).unwrap();
    let held = budget.reserve(60).unwrap();
    let outcome = budget
        .reserve_async(50)
        .wait_timeout(Duration::from_millis(5));
    assert_eq!(outcome.unwrap_err(), Error::TimedOut);
    assert_eq!((budget.waiters(), budget.headroom_bytes()), (0, 40));
    std::thread::spawn(move || drop(held));
    let all = budget.reserve_async(100).wait_timeout(Duration::MAX);
    assert_eq!(all.unwrap().bytes(), 100);
}

#[test]
fn any_mix_of_waits_cancels_and_accounts_keeps_the_limits_and_drains() {
    for seed in 0..200 {
        let mut random = fastrand::Rng::with_seed(seed);
        let root = Budget::new("root", 200).unwrap();
        let tenant = root.child("tenant", 120).unwrap();
        let mut account =
            stowmem::core::internal::Account::new(tenant.reserve(40).unwrap(), "account").ok();
        let drawn = account.as_ref().unwrap().budget().clone();
        account.as_ref().unwrap().allow_overdraft(30);
        let budgets = [
            root.child("other", 120).unwrap(),
            drawn.child("step", 50).unwrap(),
            drawn,
            tenant,
            root,
        ];
        let (mut held, mut waiters) = (Vec::new(), Vec::<Waiter>::new());
        for step in 0..100 {
            match random.u8(..5) {
                0 | 1 => match Waiter::start(&budgets[random.usize(..5)], random.u64(..=40)) {
                    Ok(reservation) => held.push(reservation),
                    Err(waiter) => waiters.push(waiter),
                },
                2 if !held.is_empty() => drop(held.swap_remove(random.usize(..held.len()))),
                3 if !waiters.is_empty() => {
                    let waiter = waiters.swap_remove(random.usize(..waiters.len()));
                    held.extend(
                        (waiter.is_woken() && random.bool()).then(|| waiter.outcome().unwrap()),
                    );
                }
                _ if step > 70 => account = None,
                _ => {}
            }
            assert!(
                budgets[3].used_bytes() <= 120 && budgets[4].used_bytes() <= 200,
                "seed {seed}"
            );
        }
        drop((held, account));
        while !waiters.is_empty() {
            let woken = waiters.iter().position(Waiter::is_woken);
            let woken = woken.unwrap_or_else(|| panic!("seed {seed} is stuck"));
            drop(waiters.swap_remove(woken).outcome().unwrap());
        }
        assert_eq!(
            budgets.each_ref().map(Budget::used_bytes),
            [0; 5],
            "seed {seed}"
        );
        assert_eq!(
            budgets.each_ref().map(Budget::headroom_bytes),
            [120, 50, 120, 120, 200]
        );
    }
}

on_every_backend! {
    fn threads_that_contend_for_a_budget_all_finish(device, limit = 8 * MIB) {
        let budget = Budget::new("queries", 4 * MIB).unwrap();
        std::thread::scope(|threads| {
            for byte in 0..8 {
                let (stream, budget) = (device.new_stream().unwrap(), &budget);
                threads.spawn(move || {
                    for _ in 0..5 {
                        let request = Request::new(2 * MIB).budget(budget).tag("step");
                        let mut buffer = stream.alloc_async(request).wait().unwrap();
                        assert_eq!(buffer.charged_bytes(), 2 * MIB);
                        stream.fill(buffer.view_mut(..KIB).unwrap(), byte).unwrap();
                        stream.synchronize_async().wait().unwrap();
                        assert!(holds(&stream, buffer.view(..KIB).unwrap(), byte));
                    }
                });
            }
        });
        assert_eq!((budget.used_bytes(), budget.stats().peak_bytes <= 4 * MIB), (0, true));
    }
}

#[test]
fn finished_stream_work_wakes_a_waiter_whose_poll_did_not_block() {
    for cancels in [false, true] {
        let device = Device::builder(Host::new()).limit(4 * MIB).build().unwrap();
        let (busy, idle) = (device.new_stream().unwrap(), device.new_stream().unwrap());
        let mut sparse = busy.alloc_sparse(GIB).unwrap();
        sparse.back(&busy, ..4 * MIB).unwrap();
        let (resume, stalled) = mpsc::channel::<()>();
        busy.run(move || stalled.recv().unwrap()).unwrap();
        drop(sparse);

        let budget = Budget::new("query", GIB).unwrap();
        let mut waiting =
            Box::pin(idle.alloc_async(Request::new(4 * MIB).budget(&budget).zeroed()));
        let mut finished = pin!(busy.synchronize_async());
        let context = &mut Context::from_waker(Waker::noop());
        assert!(
            waiting.as_mut().poll(context).is_pending()
                && finished.as_mut().poll(context).is_pending()
        );
        let waiting = (!cancels).then_some(waiting);
        assert_eq!(budget.used_bytes(), if cancels { 0 } else { 4 * MIB });
        resume.send(()).unwrap();
        finished.wait().unwrap();
        if let Some(waiting) = waiting {
            assert!(holds(&idle, &waiting.wait().unwrap(), 0));
        }
    }
}

#[test]
fn an_async_allocation_spills_before_it_waits_in_line() {
    let device = Device::builder(Host::new())
        .spill_to_host(GIB)
        .build()
        .unwrap();
    let (stream, budget) = (
        device.new_stream().unwrap(),
        Budget::new("query", MIB).unwrap(),
    );
    let request = Request::new(MIB).budget(&budget);
    let table = stream.alloc_spillable(request).unwrap();
    let _buffer = stream.alloc_async(request).wait().unwrap();
    assert_eq!(table.tier(), Some(Tier::Host));
    let never = stream
        .alloc_async(Request::new(2 * MIB).budget(&budget))
        .wait();
    assert!(!never.unwrap_err().is_shortage());
}

#[test]
fn an_attached_reservation_is_drawn_on_refilled_and_overdrawn_only_by_leave() {
    let (_, _, stream) = simulated(GIB);
    let queries = Budget::new("queries", 8 * MIB).unwrap();
    let attachment = stream.attach(queries.reserve(4 * MIB).unwrap()).unwrap();
    let mut rival = stream
        .attach(queries.reserve(4 * MIB).unwrap())
        .unwrap_err()
        .value;
    let waiter = Waiter::queued(&queries, MIB);
    for _ in 0..3 {
        let address = stream.alloc_raw(4 * MIB).unwrap();
        let refusal = stream.alloc(1).unwrap_err();
        assert!(
            matches!(refusal, Error::OverLimit { budget, .. } if budget == "attached reservation")
        );
        // SAFETY: it was just allocated.
        unsafe { stream.free_raw(address, 4 * MIB) }.unwrap();
    }
    assert!(!waiter.is_woken(), "a free went past the reservation");
    drop(waiter);

    let mut sparse = stream.alloc_sparse(GIB).unwrap();
    sparse.back(&stream, ..2 * MIB).unwrap();
    let table = stream.alloc_spillable(MIB).unwrap();
    attachment.allow_overdraft(Limit::Unlimited);
    let refusal = stream.alloc(2 * MIB).unwrap_err();
    assert!(refusal.to_string().contains("queries"), "{refusal}");
    rival.shrink(3 * MIB).unwrap();
    let over = stream.alloc(2 * MIB).unwrap();
    assert_eq!(
        (attachment.overdrawn_bytes(), queries.used_bytes()),
        (MIB, 6 * MIB)
    );
    drop((over, table, rival));
    assert_eq!(queries.used_bytes(), 4 * MIB);

    drop(attachment);
    assert_eq!(
        (
            stream.alloc(9 * MIB).unwrap().charged_bytes(),
            queries.used_bytes()
        ),
        (0, 2 * MIB)
    );
    drop(sparse);
    assert_eq!(queries.used_bytes(), 0);
}

#[test]
fn a_forced_charge_passes_the_limit_and_stops_others() {
    let budget = Budget::new("queries", 100).unwrap();
    let mut held = budget.reserve(90).unwrap();
    held.force_grow(20).unwrap();
    assert!(matches!(
        held.force_grow(u64::MAX),
        Err(Error::SizeOverflow { .. })
    ));
    let waiter = Waiter::queued(&budget, 1);
    held.shrink(11).unwrap();
    assert_eq!(waiter.outcome().unwrap().bytes(), 1);
}

#[test]
fn a_pool_that_streams_share_never_grows_at_one_streams_expense() {
    let (_, device, stream) = simulated(GIB);
    let queries = Budget::new("queries", MIB).unwrap();
    let attachment = stream.attach(queries.reserve(MIB).unwrap()).unwrap();
    let scratch = ScratchStack::new(&device, 4 * MIB).unwrap();
    let _piece = scratch.alloc(&stream, 2 * MIB).unwrap();
    assert_eq!(attachment.budget().used_bytes(), 0);
}

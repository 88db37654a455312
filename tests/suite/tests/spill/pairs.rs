//! Every way of running short reaches every way of giving back.

use crate::rig::*;
use std::any::Any;
use std::time::Duration;
use stowmem::sim::Sim;
use stowmem::{
    Budget, ClassPool, Contents, Device, DeviceBuilder, Error, Request, ScratchStack, Tier, Wait,
};

const LIMIT: u64 = 16 * M;
const HOGGED: u64 = 12 * M;
const WANTED: u64 = 8 * M;
const SOON: Duration = Duration::from_secs(20);

/// Takes memory of a device that it could give back, and gives what must live meanwhile.
type Hog = fn(&Rig) -> Box<dyn Any>;

const IDLE: (&str, Hog) = ("idle memory", |rig| {
    drop(rig.stream.alloc(HOGGED).unwrap());
    Box::new(())
});

const HOGS: [(&str, Hog); 5] = [
    ("a class pool", |rig| {
        let pool = ClassPool::builder(&rig.device).build().unwrap();
        (rig.stream
            .fill(&mut pool.alloc(&rig.stream, HOGGED).unwrap(), 1))
        .unwrap();
        Box::new(pool)
    }),
    ("a stack", |rig| {
        let stack = ScratchStack::new(&rig.device, HOGGED).unwrap();
        (rig.stream
            .fill(&mut stack.alloc(&rig.stream, M).unwrap(), 1))
        .unwrap();
        Box::new(stack)
    }),
    ("spillable buffers", |rig| {
        Box::new([(); 3].map(|()| rig.stream.alloc_spillable(HOGGED / 3).unwrap()))
    }),
    ("small sleepers", |rig| {
        let request = Request::new(M / 2).keep_address().tag("t");
        Box::new([(); 24].map(|()| rig.stream.alloc_spillable(request).unwrap()))
    }),
    ("a sparse buffer", |rig| {
        let mut sparse = rig.stream.alloc_sparse(1024 * M).unwrap();
        sparse.back(&rig.stream, M..HOGGED).unwrap();
        Box::new(sparse.into_spillable().unwrap())
    }),
];

/// Gets `WANTED` bytes of the budget, by way of a device that is under it.
type Want = fn(&Rig, &Budget) -> Result<(), Error>;

const WANTS: [(&str, Want); 8] = [
    ("allocating", |rig, _| rig.stream.alloc(WANTED).map(drop)),
    ("backing", |rig, _| {
        rig.stream.alloc_sparse(WANTED)?.back(&rig.stream, ..)
    }),
    ("pinning", |rig, _| {
        rig.stream
            .spillable_zeros(WANTED)?
            .pin(&rig.stream)
            .map(drop)
    }),
    ("reserving", |_, budget| budget.reserve(WANTED).map(drop)),
    ("growing a reservation", |_, budget| {
        budget.reserve(1)?.grow(WANTED - 1)
    }),
    ("waiting to reserve", |_, budget| {
        budget.reserve_async(WANTED).wait_timeout(SOON).map(drop)
    }),
    ("waiting to allocate", |rig, _| {
        rig.stream.alloc_async(WANTED).wait_timeout(SOON).map(drop)
    }),
    ("lowering the limit", |_, budget| {
        budget.set_limit(LIMIT - WANTED);
        (budget.used_bytes() <= LIMIT - WANTED)
            .then_some(())
            .ok_or(Error::Pinned)
    }),
];

fn two_devices(under: impl Fn(DeviceBuilder) -> DeviceBuilder, test: impl FnOnce(&Rig, &Rig)) {
    let sims = [(); 2].map(|()| Sim::builder().lag(3).build().unwrap());
    let rig = |sim: &Sim| Rig::new(under(Device::builder(sim.clone()).spill_to_host(64 * M)));
    test(&rig(&sims[0]), &rig(&sims[1]));
    sims.iter().for_each(Sim::assert_no_violations);
}

#[test]
fn a_budget_reaches_the_memory_of_every_device_under_it() {
    for bounds_held in [true, false] {
        // Idle memory is charged only to a budget on held bytes.
        for (hogs, hog) in HOGS.into_iter().chain(bounds_held.then_some(IDLE)) {
            for ((wants, want), is_others) in
                WANTS.into_iter().flat_map(|it| [(it, false), (it, true)])
            {
                let budget = Budget::new("both", LIMIT).unwrap();
                let under = |it: DeviceBuilder| {
                    if bounds_held {
                        it.held_within(&budget)
                    } else {
                        it.budget(&budget)
                    }
                };
                two_devices(under, |own, other| {
                    let _kept = hog(if is_others { other } else { own });
                    assert_eq!(budget.used_bytes(), HOGGED, "{hogs}");
                    let outcome = want(own, &budget);
                    assert_eq!(
                        outcome,
                        Ok(()),
                        "{wants}, {hogs}, held: {bounds_held}, another's: {is_others}"
                    );
                });
            }
        }
    }
}

#[test]
fn a_trim_reaches_all_of_its_device_and_a_sleep_all_that_is_idle() {
    for (index, (hogs, hog)) in [IDLE].into_iter().chain(HOGS).enumerate() {
        two_devices(
            |it| it,
            |trimmed, asleep| {
                let _kept = [trimmed, asleep].map(hog);
                trimmed.device.trim(WANTED).unwrap();
                assert!(trimmed.device.stats().held_bytes <= WANTED, "{hogs}");
                trimmed.device.trim(0).unwrap();
                assert_eq!(trimmed.device.stats().held_bytes, 0, "{hogs}");
                asleep.device.sleep("another tag", Contents::Keep).unwrap();
                assert_eq!(
                    asleep.device.stats().held_bytes,
                    if index < 3 { 0 } else { HOGGED },
                    "{hogs}"
                );
            },
        );
    }
}

#[test]
fn host_memory_reaches_the_host_tier_and_the_tier_reaches_it() {
    on_sim(Sim::builder().host_capacity(LIMIT), |_, builder| {
        let rig = Rig::with_file(builder.spill_to_host(64 * M), 64 * M);
        let host = rig.device.host_memory().unwrap();
        let buffers = [0, 1, 2].map(|seed| rig.filled(4 * M, seed));
        let in_host = || {
            buffers
                .iter()
                .filter(|it| it.tier() == Some(Tier::Host))
                .count()
        };

        drop(host.default_stream().alloc(LIMIT).unwrap());
        (buffers.iter()).for_each(|it| it.move_to(Tier::Host).unwrap());
        assert_eq!(in_host(), 3);
        drop(host.default_stream().alloc(WANTED).unwrap());
        assert!(in_host() < 3);
        (0..3).for_each(|seed| rig.assert_holds(&buffers[seed], seed as u64));
    });
}

#[test]
fn an_owners_share_of_the_host_tier_reaches_the_file() {
    let rig = Rig::with_file(host().spill_to_host(64 * M), 64 * M);
    let tenant = Budget::new("tenant", 64 * M).unwrap();
    let owner = rig.device.spill_owner(&tenant).unwrap();
    let buffers = [0, 1].map(|seed| rig.filled(Request::new(M).budget(&tenant), seed));
    (buffers.iter()).for_each(|it| it.move_to(Tier::Host).unwrap());
    owner.host_budget().set_limit(M);
    assert_eq!(owner.file_budget().used_bytes(), M);
    let _share = owner.host_budget().reserve(M).unwrap();
    assert_eq!(owner.file_budget().used_bytes(), 2 * M);
    (0..2).for_each(|seed| rig.assert_holds(&buffers[seed], seed as u64));
}

#[test]
fn a_waiter_is_served_by_an_unpin_a_piece_or_a_free() {
    /// Gives what keeps the memory in use, and what is to outlive that.
    type Taker = fn(&Rig) -> (Box<dyn Any>, Box<dyn Any>);
    let takers: [Taker; 3] = [
        |rig| {
            let buffer = rig.filled(HOGGED, 0);
            (Box::new(buffer.pin(&rig.stream).unwrap()), Box::new(buffer))
        },
        |rig| {
            let pool = ClassPool::builder(&rig.device).build().unwrap();
            (
                Box::new(pool.alloc(&rig.stream, HOGGED).unwrap()),
                Box::new(pool),
            )
        },
        |rig| (Box::new(rig.stream.alloc(HOGGED).unwrap()), Box::new(())),
    ];
    for (take, bounds_held) in takers.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let budget = Budget::new("both", LIMIT).unwrap();
        let builder = if bounds_held {
            host().held_within(&budget)
        } else {
            host().budget(&budget)
        };
        let rig = Rig::new(builder.spill_to_host(LIMIT));
        let (in_use, _kept) = take(&rig);
        std::thread::scope(|scope| {
            let waiter = scope.spawn(|| budget.reserve_async(WANTED).wait_timeout(SOON));
            while budget.waiters() == 0 {
                std::thread::yield_now();
            }
            stowmem::internal::settle(&budget);
            assert_eq!(budget.waiters(), 1);
            drop(in_use);
            assert_eq!(waiter.join().unwrap().unwrap().bytes(), WANTED);
        });
    }
}

#[test]
fn devices_evict_together_or_not_at_all() {
    let budget = Budget::new("both", LIMIT).unwrap();
    two_devices(
        |it| it.held_within(&budget),
        |own, other| {
            let buffers = [own, other].map(|rig| rig.stream.alloc_spillable(6 * M).unwrap());
            let _plain = other.stream.alloc(2 * M).unwrap();
            let tiers = || buffers.each_ref().map(|it| it.tier().unwrap());
            assert!(own.stream.alloc(LIMIT).is_err() && budget.reserve(LIMIT).is_err());
            let refusal = own.stream.alloc(Request::new(14 * M).never_block());
            assert!(matches!(refusal, Err(Error::WouldBlock { .. })));
            assert!(budget.try_reserve(WANTED).is_err());
            assert_eq!(tiers(), [Tier::Device; 2]);
            own.stream.alloc(14 * M).unwrap();
            assert_eq!(tiers(), [Tier::Host; 2]);
        },
    );
}

#[test]
fn a_reservation_keeps_to_the_rules_on_tenants() {
    let server = Budget::new("server", LIMIT).unwrap();
    let rig = Rig::new(host().budget(&server).spill_to_host(64 * M));
    let [modest, greedy] = ["modest", "greedy"].map(|name| server.child(name, LIMIT).unwrap());
    let safe = rig.filled(Request::new(HOGGED).budget(&modest), 0);
    assert!(greedy.reserve(WANTED).is_err());
    assert_eq!(safe.tier(), Some(Tier::Device));
    drop(server.reserve(WANTED).unwrap());
    assert_eq!(safe.tier(), Some(Tier::Host));

    // What is paid from a reservation would only go back to it.
    let _attached = rig.stream.attach(server.reserve(HOGGED).unwrap()).unwrap();
    let prepaid = rig.filled(HOGGED, 1);
    assert!(server.reserve(WANTED).is_err());
    assert_eq!(prepaid.tier(), Some(Tier::Device));
}

#[test]
fn a_full_tier_ends_each_of_them() {
    let budget = Budget::new("both", LIMIT).unwrap();
    let rig = Rig::new(host().held_within(&budget).spill_to_host(2 * M));
    let buffer = rig.filled(HOGGED, 0);
    assert!(budget.reserve(WANTED).is_err());
    let waited = budget
        .reserve_async(WANTED)
        .wait_timeout(Duration::from_millis(30));
    assert_eq!(waited.unwrap_err(), Error::TimedOut);
    assert_eq!(rig.device.trim(0), Ok(0));
    budget.set_limit(WANTED);
    rig.assert_holds(&buffer, 0);
}

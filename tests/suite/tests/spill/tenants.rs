//! Whose buffers a request may evict, and who is charged for them.

use crate::rig::*;
use stowmem::{Budget, Error, Eviction, Limit, Request, Tier};

fn of(budget: &Budget) -> Request<'_> {
    Request::new(2 * M).budget(budget)
}

#[test]
fn a_budget_that_refuses_evicts_its_own_buffers_first() {
    let rig = Rig::with_file(host(), 64 * M);
    let server = Budget::new("server", 4 * M).unwrap();
    let [a, b] = ["a", "b"].map(|name| server.child(name, Limit::Unlimited).unwrap());
    let (outside, theirs, own) = (
        rig.filled(2 * M, 0),
        rig.filled(of(&b), 1),
        rig.filled(of(&a), 2),
    );
    own.hint(Eviction::Last);
    let tiers = || [&outside, &theirs, &own].map(|buffer| buffer.tier() == Some(Tier::Device));

    let _first = rig.stream.alloc(of(&a)).unwrap();
    assert_eq!(tiers(), [true, true, false]);
    let _second = rig.stream.alloc(of(&a)).unwrap();
    assert_eq!(tiers(), [true, false, false]);
    let error = rig.stream.alloc(of(&a)).unwrap_err();
    assert!(matches!(error, Error::OverLimit { budget, .. } if budget == "server"));
    assert_eq!(tiers(), [true, false, false]);
}

#[test]
fn a_tenant_within_its_limit_is_safe_from_another() {
    let rig = Rig::with_file(host(), 6 * M);
    let [modest, greedy] = ["modest", "greedy"].map(|name| Budget::new(name, 6 * M).unwrap());
    let query = modest.child("query", Limit::Unlimited).unwrap();
    let (safe, shared) = (
        [0, 1].map(|seed| rig.filled(of(&query), seed)),
        rig.filled(2 * M, 2),
    );
    let resident = || {
        safe.iter()
            .filter(|buffer| buffer.tier() == Some(Tier::Device))
            .count()
    };

    let _taken = rig.stream.alloc(of(&greedy)).unwrap();
    assert_eq!(shared.tier(), Some(Tier::File));
    assert!(
        rig.stream
            .alloc(of(&greedy))
            .unwrap_err()
            .is_out_of_memory()
    );
    assert_eq!(resident(), 2);

    modest.set_limit(2 * M);
    let _more = rig.stream.alloc(of(&greedy)).unwrap();
    assert!(rig.stream.alloc(of(&greedy)).is_err());
    assert_eq!(resident(), 1);
    // The runtime itself is no tenant.
    rig.assert_holds(&shared, 2);
    assert_eq!(resident(), 0);
}

#[test]
fn the_owner_is_charged_in_every_tier() {
    let rig = Rig::with_file(host().spill_to_host(16 * M), 64 * M);
    let tenant = Budget::new("tenant", 2 * M).unwrap();
    let query = tenant.child("query", Limit::Unlimited).unwrap();
    let owner = rig.device.spill_owner(&tenant).unwrap();
    owner.host_budget().set_limit(2 * M);
    owner.file_budget().set_limit(4 * M);
    let used = || [&tenant, owner.host_budget(), owner.file_budget()].map(Budget::used_bytes);

    let buffers = [0, 1, 2, 3].map(|seed| rig.filled(of(&query), seed));
    assert_eq!(used(), [2 * M, 2 * M, 4 * M]);
    let error = rig.stream.alloc(of(&query)).unwrap_err();
    assert!(
        matches!(error, Error::OverLimit { budget, limit_bytes, .. } if budget == "tenant" && limit_bytes == 4 * M)
    );
    owner.file_budget().set_limit(Limit::Unlimited);
    (0..4).for_each(|seed| rig.assert_holds(&buffers[seed], seed as u64));
    drop(buffers);
    assert_eq!(used(), [0; 3]);
}

#[test]
fn an_owner_with_no_room_below_does_not_stop_others_from_spilling() {
    let rig = Rig::with_file(host(), 4 * M);
    let stuck = Budget::new("stuck", Limit::Unlimited).unwrap();
    let (first, second) = (rig.filled(of(&stuck), 0), rig.filled(2 * M, 1));
    first.hint(Eviction::First);
    rig.device
        .spill_owner(&stuck)
        .unwrap()
        .file_budget()
        .set_limit(0);
    drop(rig.stream.alloc(2 * M).unwrap());
    assert_eq!(
        (first.tier(), second.tier()),
        (Some(Tier::Device), Some(Tier::File))
    );
}

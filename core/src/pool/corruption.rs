//! A pool's checks name each account that is falsified on purpose here.

use crate::backend::Window;
use crate::{Budget, BudgetCell, Budgets, Corruption, Fixed, Limit, Pool, Request, Stack, name};

type TestPool<'a> = Pool<Stack<Fixed<4>>, Window, Budgets<'a>>;

/// Damages a pool that has one tagged block of 256 bytes.
#[track_caller]
fn breaks(rule: &'static str, damage: fn(&mut TestPool<'_>, Budget<'_>)) {
    let cell = BudgetCell::new(name!("out"), Limit::Unlimited);
    let budgets = Budgets::handed_out(cell.budget());
    let mut pool = Pool::with_budgets(Stack::new(1024), Window::new(0, 1024), budgets);
    let _block = pool.alloc(Request::new(256).tag("tag")).unwrap();
    assert_eq!(pool.check(), Ok(()));
    damage(&mut pool, cell.budget());
    // Its drop would refund what the budget may no longer have.
    let pool = core::mem::ManuallyDrop::new(pool);
    let expected = Corruption::unless(false, rule).unwrap_err();
    assert_eq!(pool.check(), Err(expected));
}

#[test]
fn a_false_account_is_found() {
    breaks("P1: held bytes", |pool, _| {
        pool.source.accounts.held.rise(1)
    });
    breaks("P1: live blocks", |pool, _| {
        pool.source.accounts.requested.rise(1)
    });
    breaks("P1: live blocks", |pool, _| {
        pool.source.accounts.blocks.fall(1)
    });
    breaks("P1: tagged bytes", |pool, _| pool.tags.rise(1, 1, 0));
    breaks("P2: budgets", |_, budget| budget.cell().refund(1));
}

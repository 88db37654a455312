//! The stacks and class pools of one device that may have memory to give back. A shortage asks
//! only these, so its cost doesn't grow with the pools that have none.

use super::child::Lender;
use crate::Error;
use crate::device::{BudgetPath, Lack, Need, Reclaimer, path_of};
use crate::sys::Mutex;
use std::collections::BTreeMap;
use std::sync::{Arc, Weak};

/// The budget that a pool is charged to, and the pool's address.
pub(super) type PoolKey = (BudgetPath, usize);

/// Its lock comes after a pool's, and no pool is dropped under it.
#[derive(Default)]
pub(super) struct IdlePools(Mutex<BTreeMap<PoolKey, Weak<dyn Lender>>>);

impl IdlePools {
    pub fn list(&self, key: PoolKey, pool: Weak<dyn Lender>) {
        self.0.lock().insert(key, pool);
    }

    pub fn strike(&self, key: &PoolKey) {
        self.0.lock().remove(key);
    }

    /// Has the pools that are charged under a budget give up what is idle. Says whether any had some.
    fn empty(&self, within: BudgetPath, may_block: bool) -> Result<bool, Error> {
        let listed = self.0.lock();
        let under =
            (listed.range((within.clone(), 0)..)).take_while(|it| it.0.0.starts_with(&within));
        let pools: Vec<_> = under.map(|it| it.1.clone()).collect();
        drop(listed);
        let give_up = |any, pool: Arc<dyn Lender>| Ok(any | (pool.give_up(may_block)? > 0));
        pools
            .iter()
            .filter_map(Weak::upgrade)
            .try_fold(false, give_up)
    }
}

impl Reclaimer for IdlePools {
    /// If a budget refused, a pool that is charged elsewhere can't help, and its work is not worth a wait.
    fn reclaim(&self, need: &mut Need<'_>) -> Result<bool, Error> {
        let within = match need.lack {
            Lack::Charge(budget, _) => Some(budget),
            Lack::Room | Lack::Held(_) => None,
        };
        self.empty(path_of(within), need.may_block())
    }

    fn trim(&self) -> Result<(), Error> {
        self.empty(path_of(None), true).map(drop)
    }
}

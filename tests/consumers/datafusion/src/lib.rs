//! A stowmem budget behind DataFusion's `MemoryPool`, so that operators and device
//! buffers share one limit. Copy it into your engine.

use datafusion_common::{DataFusionError, Result};
use datafusion_execution::memory_pool::{MemoryLimit, MemoryPool, MemoryReservation};
use std::fmt;
use std::sync::{Mutex, MutexGuard, PoisonError};
use stowmem::{Budget, Error, Limit, Reservation};

/// Charges all that its consumers reserve to one budget.
#[derive(Debug)]
pub struct BudgetPool(Mutex<Reservation>);

impl BudgetPool {
    /// A pool with nothing reserved.
    pub fn new(budget: &Budget) -> Result<Self, Error> {
        Ok(Self(Mutex::new(budget.reserve(0)?)))
    }

    fn share(&self) -> MutexGuard<'_, Reservation> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl MemoryPool for BudgetPool {
    fn name(&self) -> &str {
        "stowmem"
    }

    fn grow(&self, _: &MemoryReservation, additional: usize) {
        let grown = self.share().force_grow(additional as u64);
        grown.expect("memory that is in use is less than 2⁶³ bytes");
    }

    fn shrink(&self, _: &MemoryReservation, shrink: usize) {
        let freed = self.share().split(shrink as u64);
        // Dropped with the lock released, since that wakes the budget's waiters.
        drop(freed.expect("DataFusion gives back only what it reserved"));
    }

    fn try_grow(&self, reservation: &MemoryReservation, additional: usize) -> Result<()> {
        self.share().grow(additional as u64).map_err(|error| {
            let consumer = reservation.consumer().name();
            DataFusionError::ResourcesExhausted(format!("{consumer}: {error}"))
        })
    }

    fn reserved(&self) -> usize {
        self.share().bytes() as usize
    }

    fn memory_limit(&self) -> MemoryLimit {
        match self.share().budget().limit() {
            Limit::Bytes(bytes) => MemoryLimit::Finite(bytes as usize),
            Limit::Unlimited => MemoryLimit::Infinite,
        }
    }
}

impl fmt::Display for BudgetPool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.share().budget().fmt(f)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use datafusion_execution::memory_pool::MemoryConsumer;
    use datafusion_execution::runtime_env::RuntimeEnvBuilder;
    use std::pin::pin;
    use std::sync::Arc;
    use std::task::{Context, Waker};
    use stowmem::{Device, KIB, Request, Wait, host::Host};

    #[test]
    fn operators_and_device_buffers_share_one_budget() {
        let query = Budget::new("query", 100 * KIB).unwrap();
        let pool = Arc::new(BudgetPool::new(&query).unwrap());
        let runtime = RuntimeEnvBuilder::new().with_memory_pool(pool);
        let pool = runtime.build().unwrap().memory_pool;
        assert!(matches!(pool.memory_limit(), MemoryLimit::Finite(102_400)));
        let stream = Device::new(Host::new()).unwrap().new_stream().unwrap();
        let request = Request::new(40 * KIB).budget(&query);
        let buffer = stream.alloc(request).unwrap();

        let sorter = MemoryConsumer::new("sorter").register(&pool);
        sorter.try_grow(60 << 10).unwrap();
        let refusal = sorter.try_grow(1).unwrap_err();
        assert!(
            matches!(&refusal, DataFusionError::ResourcesExhausted(why) if why.contains("\"query\""))
        );
        sorter.grow(10 << 10);
        assert_eq!((pool.reserved(), query.used_bytes()), (70 << 10, 110 * KIB));

        drop(buffer);
        let mut waiting = pin!(stream.alloc_async(request));
        assert!(
            waiting
                .as_mut()
                .poll(&mut Context::from_waker(Waker::noop()))
                .is_pending()
        );
        drop(sorter);
        let buffer = waiting.wait().unwrap();
        assert_eq!((pool.reserved(), query.used_bytes()), (0, buffer.len()));
    }
}

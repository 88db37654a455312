//! Opens the backend and builds the allocator that a run asks for.

use super::{Allocator, Fault, LARGEST_DEVICE, Memory, Outcome, Run};
use stowmem_core::{
    Backend, Block, Buddy, Budget, Budgets, Error, Growing, Heap, Placement, Pool, SizeClasses,
    Stack, Stats, backend::RawStream,
};
use stowmem_cuda::Cuda;
use stowmem_host::Host;
use stowmem_sim::Sim;

/// At most a quarter is lost to rounding.
const CLASSES_PER_DOUBLING: u32 = 4;

/// An allocator, as a replay uses it. Streams are the trace's numbers.
pub(super) trait Subject {
    type Block;
    /// Whether a block may be freed while work on the freeing stream still uses it.
    const FREES_IN_STREAM_ORDER: bool;

    fn alloc(&mut self, size: u64, stream: u16) -> Result<Self::Block, Error>;
    fn free(&mut self, block: Self::Block, stream: u16) -> Result<(), Error>;
    fn address(block: &Self::Block) -> u64;
    fn raw_stream(&self, stream: u16) -> RawStream;
    fn stats(&self) -> Stats;
}

pub(super) fn run(run: Run<'_, '_, '_>) -> Result<Outcome, Fault> {
    match run.replay.memory {
        // A simulated device has the size itself; real ones are held to it by a limit.
        Memory::Sim => {
            let sim = Sim::builder().capacity(run.capacity.unwrap_or(LARGEST_DEVICE));
            on(sim.lag(0).contents(false).build()?, None, run)
        }
        Memory::Host => on(Host::new(), run.capacity, run),
        Memory::Cuda(ordinal) => on(Cuda::open(ordinal)?, run.capacity, run),
    }
}

fn on<B>(backend: B, limit: Option<u64>, run: Run<'_, '_, '_>) -> Result<Outcome, Fault>
where
    B: Backend + Clone + Send + Sync + 'static,
{
    match run.replay.allocator {
        Allocator::Heap => pooled(Heap::<Growing>::new(), &backend, limit, run),
        Allocator::Buddy => pooled(Buddy::<Growing>::new(), &backend, limit, run),
        Allocator::Classes => pooled(
            SizeClasses::<Growing>::per_doubling(CLASSES_PER_DOUBLING),
            &backend,
            limit,
            run,
        ),
        Allocator::Stack => {
            let region = run
                .replay
                .trace
                .peak_live
                .min(run.capacity.unwrap_or(u64::MAX));
            pooled(Stack::<Growing>::new(region), &backend, limit, run)
        }
    }
}

fn pooled(
    placement: impl Placement,
    backend: &dyn Backend,
    limit: Option<u64>,
    run: Run<'_, '_, '_>,
) -> Result<Outcome, Fault> {
    let budget = limit
        .map(|bytes| Budget::new("capacity", bytes))
        .transpose()?;
    run.through(
        Pool::with_budgets(placement, backend, Budgets::new(budget, None)),
        backend,
    )
}

/// A pool has no streams of its own, so the whole trace runs on the default one.
impl<P: Placement, B: Backend> Subject for Pool<P, B, Budgets<'_>> {
    type Block = Block;
    const FREES_IN_STREAM_ORDER: bool = false;

    fn alloc(&mut self, size: u64, _: u16) -> Result<Block, Error> {
        Pool::alloc(self, size)
    }

    fn free(&mut self, block: Block, _: u16) -> Result<(), Error> {
        Pool::free(self, block).map_err(|rejected| rejected.error)
    }

    fn address(block: &Block) -> u64 {
        block.address()
    }

    fn raw_stream(&self, _: u16) -> RawStream {
        RawStream::DEFAULT
    }

    fn stats(&self) -> Stats {
        Pool::stats(self)
    }
}

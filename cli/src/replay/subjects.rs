//! Opens the backend and builds the allocator that a run asks for.

use super::{Allocator, Fault, LARGEST_DEVICE, Memory, Outcome, Run};
use stowmem::{
    Backend, Buffer, Device, Error, Limit, RawStream, Recording, Stream,
    core::{Block, Buddy, Budget, Budgets, Growing, Placement, Pool, SizeClasses, Stack},
    cuda::Cuda,
    host::Host,
    sim::{Call, Sim},
    vulkan::Vulkan,
};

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
    fn held_bytes(&self) -> u64;
    fn peak_held_bytes(&self) -> u64;
}

pub(super) fn run(run: Run<'_, '_, '_>) -> Result<Outcome, Fault> {
    match run.replay.memory {
        // A simulated device has the size itself; real ones are held to it by a limit.
        Memory::Sim => {
            let sim = Sim::builder().capacity(run.capacity.unwrap_or(LARGEST_DEVICE));
            let sim = sim.lag(0).contents(false).build()?;
            let outcome = on(sim.clone(), None, run)?;
            let calls = [Call::Acquire, Call::Create, Call::Map].map(|call| sim.calls(call));
            Ok(Outcome {
                driver_calls: calls.iter().sum(),
                ..outcome
            })
        }
        Memory::Host => on(Host::new(), run.capacity, run),
        Memory::Cuda(ordinal) => on(Cuda::open(ordinal)?, run.capacity, run),
        Memory::Vulkan(index) => on(Vulkan::open(index)?, run.capacity, run),
    }
}

fn on<B>(backend: B, limit: Option<u64>, run: Run<'_, '_, '_>) -> Result<Outcome, Fault>
where
    B: Backend + Clone + Send + Sync + 'static,
{
    match run.replay.allocator {
        Allocator::Heap => {
            let device = Streamed::new(backend.clone(), limit, run.replay.trace.streams)?;
            run.through(device, &backend)
        }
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
        Pool::with_budgets(
            placement,
            backend,
            budget.map_or_else(Budgets::default, Budgets::held),
        ),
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

    fn held_bytes(&self) -> u64 {
        self.stats().held_bytes.current
    }

    fn peak_held_bytes(&self) -> u64 {
        self.stats().held_bytes.peak
    }
}

/// A device, with a stream for each of the trace's. The first is the default stream.
struct Streamed {
    device: Device,
    streams: Vec<Stream>,
}

impl Streamed {
    fn new(
        backend: impl Backend + Send + Sync + 'static,
        limit: Option<u64>,
        streams: usize,
    ) -> Result<Self, Error> {
        // The environment may still name the very log that is being replayed.
        let device = Device::builder(backend).record(Recording::off()).build()?;
        // Not a setting of the builder: a capacity too small to be of use is an outcome too (R2).
        (device.held_budget()).set_limit(limit.map_or(Limit::Unlimited, Limit::Bytes));
        let others = (1..streams).map(|_| device.new_stream());
        let streams = [Ok(device.default_stream().clone())]
            .into_iter()
            .chain(others);
        let streams = streams.collect::<Result<_, _>>()?;
        Ok(Self { device, streams })
    }
}

impl Subject for Streamed {
    type Block = Buffer;
    const FREES_IN_STREAM_ORDER: bool = true;

    fn alloc(&mut self, size: u64, stream: u16) -> Result<Buffer, Error> {
        self.streams[usize::from(stream)].alloc(size)
    }

    fn free(&mut self, buffer: Buffer, stream: u16) -> Result<(), Error> {
        self.streams[usize::from(stream)].free(buffer);
        Ok(())
    }

    fn address(buffer: &Buffer) -> u64 {
        buffer.address()
    }

    fn raw_stream(&self, stream: u16) -> RawStream {
        self.streams[usize::from(stream)].raw()
    }

    fn held_bytes(&self) -> u64 {
        self.device.held_budget().used_bytes()
    }

    fn peak_held_bytes(&self) -> u64 {
        self.device.stats().peak_held_bytes
    }
}

//! The allocators, behind one loop.

use crate::workload::{Op, UNIT};
use buddy_system_allocator::FrameAllocator;
use std::hint::black_box;
use std::ops::Range;
use stowmem_core::backend::Window;
use stowmem_core::internal::Bare;
use stowmem_core::{
    Backend, BareHeap, Block, Buddy, Budget, Budgeting, Budgets, Growing, Heap, Lock, LockedPool,
    Placement, Pool, SizeClasses, Spin, Stack, Unshared,
};

trait Allocator {
    type Handle;
    /// Gives the handle and the address.
    fn take(&mut self, size: u64) -> Option<(Self::Handle, u64)>;
    fn put(&mut self, handle: Self::Handle);
    fn table_bytes(&self) -> Option<usize> {
        None
    }
}

macro_rules! ours {
    ($([$($generics:tt)*] $allocator:ty;)*) => {$(
        impl<$($generics)*> Allocator for $allocator {
            type Handle = Block;

            #[inline(always)]
            fn take(&mut self, size: u64) -> Option<(Block, u64)> {
                let block = self.alloc(size).ok()?;
                let address = block.address();
                Some((block, address))
            }

            #[inline(always)]
            fn put(&mut self, block: Block) {
                assert!(self.free(block).is_ok());
            }

            fn table_bytes(&self) -> Option<usize> {
                Some(self.bookkeeping_bytes())
            }
        }
    )*};
}

ours! {
    [] BareHeap<Growing>;
    [P: Placement, B: Backend] Bare<P, B>;
    [P: Placement, C: Budgeting] Pool<P, Window, C>;
}

impl Allocator for xalloc::SysTlsf<u64> {
    type Handle = xalloc::SysTlsfRegion;

    #[inline(always)]
    fn take(&mut self, size: u64) -> Option<(Self::Handle, u64)> {
        self.alloc(size / UNIT)
    }

    #[inline(always)]
    fn put(&mut self, region: Self::Handle) {
        assert!(self.dealloc(region).is_ok());
    }
}

impl Allocator for offset_allocator::Allocator {
    type Handle = offset_allocator::Allocation;

    #[inline(always)]
    fn take(&mut self, size: u64) -> Option<(Self::Handle, u64)> {
        let allocation = self.allocate((size / UNIT) as u32)?;
        Some((allocation, allocation.offset.into()))
    }

    #[inline(always)]
    fn put(&mut self, allocation: Self::Handle) {
        self.free(allocation);
    }
}

impl Allocator for range_alloc::RangeAllocator<u64> {
    type Handle = Range<u64>;

    #[inline(always)]
    fn take(&mut self, size: u64) -> Option<(Range<u64>, u64)> {
        let range = self.allocate_range(size / UNIT).ok()?;
        Some((range.clone(), range.start))
    }

    #[inline(always)]
    fn put(&mut self, range: Range<u64>) {
        self.free_range(range);
    }
}

impl Allocator for FrameAllocator {
    type Handle = (usize, usize);

    #[inline(always)]
    fn take(&mut self, size: u64) -> Option<(Self::Handle, u64)> {
        let count = (size / UNIT) as usize;
        self.alloc(count)
            .map(|start| ((start, count), start as u64))
    }

    #[inline(always)]
    fn put(&mut self, (start, count): Self::Handle) {
        self.dealloc(start, count);
    }
}

/// Does nothing, to show what the loop itself costs.
struct Nothing;

impl Allocator for Nothing {
    type Handle = u64;

    #[inline(always)]
    fn take(&mut self, size: u64) -> Option<(u64, u64)> {
        Some((size, size))
    }

    #[inline(always)]
    fn put(&mut self, handle: u64) {
        black_box(handle);
    }
}

/// An allocator and its live handles.
pub trait Runner {
    /// Stops, and says false, at the first request that fails.
    fn run(&mut self, ops: &[Op]) -> bool;
    /// The bytes of bookkeeping, for the allocators that say.
    fn table_bytes(&self) -> Option<usize>;
}

struct Rig<A: Allocator> {
    allocator: A,
    handles: Vec<Option<A::Handle>>,
}

impl<A: Allocator> Runner for Rig<A> {
    #[inline(never)]
    fn run(&mut self, ops: &[Op]) -> bool {
        let (handles, mut addresses) = (&mut self.handles[..], 0);
        for op in ops {
            let slot = &mut handles[op.slot as usize];
            if op.size > 0 {
                let Some((handle, address)) = self.allocator.take(op.size) else {
                    return false;
                };
                addresses ^= address;
                *slot = Some(handle);
            } else if let Some(handle) = slot.take() {
                self.allocator.put(handle);
            }
        }
        black_box(addresses);
        true
    }

    fn table_bytes(&self) -> Option<usize> {
        self.allocator.table_bytes()
    }
}

fn rig(allocator: impl Allocator + 'static, slots: usize) -> Box<dyn Runner> {
    let handles = (0..slots).map(|_| None).collect();
    Box::new(Rig { allocator, handles })
}

fn budget<L: Lock>(bytes: u64) -> Budget<'static, L> {
    Budget::new("bench", bytes).expect("the name is short")
}

/// The named allocator over a slab of `bytes`.
pub fn build(name: &str, bytes: u64, slots: usize) -> Option<Box<dyn Runner>> {
    let (units, window, heap) = (bytes / UNIT, Window::new(0, bytes), Heap::<Growing>::new());

    let parent = || LockedPool::<_, _>::new(Heap::<Growing>::new(), Window::new(0, 1 << 60));
    Some(match name {
        "loop" => rig(Nothing, slots),
        "heap" => {
            let mut heap = BareHeap::<Growing>::new();
            heap.add_range(0, bytes).ok()?;
            rig(heap, slots)
        }
        "stats" => rig(Pool::new(heap, window), slots),
        "held" => rig(
            Pool::with_budgets(heap, window, Budgets::held(budget::<Spin>(bytes))),
            slots,
        ),
        "out" => rig(
            Pool::with_budgets(heap, window, Budgets::handed_out(budget::<Unshared>(bytes))),
            slots,
        ),
        "out-spin" => rig(
            Pool::with_budgets(heap, window, Budgets::handed_out(budget::<Spin>(bytes))),
            slots,
        ),
        "buddy" => rig(Bare::new(Buddy::<Growing>::new(), window), slots),
        "stack" => rig(Bare::new(Stack::<Growing>::new(bytes), window), slots),
        "exact" => rig(Bare::new(SizeClasses::<Growing>::exact(), parent()), slots),
        "classes" => rig(
            Bare::new(SizeClasses::<Growing>::per_doubling(8), parent()),
            slots,
        ),
        "xalloc" => rig(xalloc::SysTlsf::with_capacity(units, 2 * slots + 2), slots),
        "offset" => rig(
            offset_allocator::Allocator::with_max_allocs(
                units.try_into().ok()?,
                2 * slots as u32 + 4,
            ),
            slots,
        ),
        "range" => rig(range_alloc::RangeAllocator::new(0..units), slots),
        "frame" => {
            let mut frames: FrameAllocator = FrameAllocator::new();
            frames.add_frame(0, units as usize);
            rig(frames, slots)
        }
        _ => return None,
    })
}

//! Firmware that shares out an accelerator's 64-bit memory window from a 32-bit
//! Cortex-M4. The main loop allocates a buffer for each job, and the interrupt
//! that signals a job's end frees it. It also runs a network from a plan.
//! There is no global allocator.

#![no_std]
#![no_main]

mod network;

use core::cell::RefCell;
use cortex_m::interrupt::{self, Mutex};
use cortex_m::peripheral::syst::SystClkSource;
use cortex_m_rt::{entry, exception};
use cortex_m_semihosting::{debug, hprintln};
use heapless::Deque;
use stowmem_core::backend::Window;
use stowmem_core::{
    Block, BudgetCell, Budgets, Error, Fixed, GIB, Heap, Limit, Lock, LockedPool, MIB, Request,
    name,
};

/// Keeps the interrupt out while the main loop is inside the pool or the budget.
struct Masking;

// SAFETY: there is one core, and no handler that uses the pool runs while interrupts are masked.
unsafe impl Lock for Masking {
    const UNLOCKED: Self = Self;

    fn with<R>(&self, section: impl FnOnce() -> R) -> R {
        interrupt::free(|_| section())
    }
}

const WINDOW: core::ops::Range<u64> = 0x80_0000_0000..0x80_0000_0000 + 16 * GIB;
const LIMIT_BYTES: u64 = 10 * GIB;
const JOBS: u64 = 2000;

type Memory<const BLOCKS: usize> =
    LockedPool<Heap<Fixed<BLOCKS, 4>>, Window, Budgets<'static, Masking>, Masking>;

static BUDGET: BudgetCell<Masking> = BudgetCell::new(name!("npu"), Limit::Bytes(LIMIT_BYTES));
static MEMORY: Memory<64> = LockedPool::with_budgets(
    Heap::new(),
    Window::new(WINDOW.start, WINDOW.end - WINDOW.start),
    Budgets::handed_out(BUDGET.budget()),
);
/// The buffers of the jobs that the accelerator has been given, oldest first.
static RUNNING: Mutex<RefCell<Deque<Block, 24>>> = Mutex::new(RefCell::new(Deque::new()));

/// The timer stands in for the accelerator's "job done" interrupt.
#[exception]
fn SysTick() {
    if let Some(buffer) = interrupt::free(|cs| RUNNING.borrow(cs).borrow_mut().pop_front()) {
        assert!(MEMORY.free(buffer).is_ok());
    }
}

fn overlap(a: &Block, b: &Block) -> bool {
    a.address() < b.address() + b.size() && b.address() < a.address() + a.size()
}

/// Sleeps until the interrupt has freed enough.
fn alloc_when_free(request: Request<'_>) -> Result<Block, Error> {
    loop {
        match MEMORY.alloc(request) {
            Err(error) if error.is_shortage() => cortex_m::asm::wfi(),
            outcome => return outcome,
        }
    }
}

fn submit(mut buffer: Block) {
    assert!(WINDOW.start <= buffer.address() && buffer.address() + buffer.size() <= WINDOW.end);
    while let Err(refused) = interrupt::free(|cs| {
        let mut running = RUNNING.borrow(cs).borrow_mut();
        assert!(!running.iter().any(|other| overlap(other, &buffer)));
        running.push_back(buffer)
    }) {
        buffer = refused;
        cortex_m::asm::wfi();
    }
}

fn run() -> Result<(), Error> {
    let weights = MEMORY.alloc(Request::new(5 * GIB).tag("weights").long_lived())?;
    assert!(matches!(
        MEMORY.alloc(6 * GIB),
        Err(Error::OverLimit { .. })
    ));
    for job in 0..JOBS {
        let buffer = alloc_when_free(Request::new(1 + job * 7919 % 1000 * MIB).tag("job"))?;
        assert!(!overlap(&buffer, &weights));
        submit(buffer);
    }
    while MEMORY.stats().blocks.current > 1 {
        cortex_m::asm::wfi();
    }
    MEMORY.free(weights)?;

    let budget = BUDGET.budget().stats();
    assert!(budget.used_bytes == 0 && budget.peak_bytes <= LIMIT_BYTES);
    assert!(MEMORY.stats().blocks.total == JOBS + 1);
    hprintln!("{}", BUDGET.budget());
    hprintln!("{} buffers freed from the interrupt", JOBS);
    let per_block = size_of::<Memory<65>>() - size_of::<Memory<64>>();
    hprintln!(
        "pool: {} bytes of RAM, {} for each block",
        size_of_val(&MEMORY),
        per_block
    );
    Ok(())
}

#[entry]
fn main() -> ! {
    let mut timer = cortex_m::Peripherals::take().unwrap().SYST;
    timer.set_clock_source(SystClkSource::Core);
    timer.set_reload(2500);
    timer.clear_current();
    timer.enable_interrupt();
    timer.enable_counter();
    if let Err(error) = run().and_then(|()| network::run()) {
        panic!("{error}");
    }
    exit(debug::EXIT_SUCCESS)
}

#[panic_handler]
fn panic(info: &core::panic::PanicInfo<'_>) -> ! {
    hprintln!("{}", info);
    exit(debug::EXIT_FAILURE)
}

fn exit(status: debug::ExitStatus) -> ! {
    loop {
        debug::exit(status);
    }
}

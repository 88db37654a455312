//! What a test can ask of the loaded driver.
//!
//! The driver is another copy of this crate, perhaps with another allocator, so only
//! plain values pass between them. Calls are named without their `_v2`.

use crate::Violation;
use std::time::Duration;

/// A test's hold on the stand-in. Devices are 0 and 1.
pub trait Standin: Sync {
    /// Sets a device's size. Do it before the device is opened.
    fn set_capacity(&self, device: usize, bytes: u64);

    /// Sets how much host memory may be pinned: 1 GiB at first.
    fn set_pinned_limit(&self, bytes: u64);

    /// Sets how long work waits in its queue before it may run.
    fn set_lag(&self, lag: Duration);

    /// Makes the devices deny having a feature.
    fn withhold(&self, feature: Feature);

    /// Makes the devices say that they have RDMA-capable memory. With a code, they refuse it all the same.
    fn offer_rdma(&self, refusal: Option<u32>);

    /// How many RDMA-capable chunks have been made.
    fn rdma_chunks(&self) -> u64;

    /// Sets how many addresses may be reserved, in all.
    fn set_address_limit(&self, bytes: u64);

    /// Makes calls fail, with no other effect.
    fn inject(&self, fault: Fault);

    /// Removes all faults, and says how many calls they failed.
    fn clear_faults(&self) -> u64;

    /// Ruins a device's context, as a kernel's stray store does. Its queued work is
    /// dropped, host functions included.
    fn ruin(&self, device: usize);

    /// The bytes of a device that are taken.
    fn held_bytes(&self, device: usize) -> u64;

    /// The bytes of host memory that are pinned.
    fn pinned_bytes(&self) -> u64;

    /// What has been made and not given back.
    fn live(&self) -> Live;

    /// How often a function, such as `cuMemMap`, has been called.
    fn calls(&self, name: &str) -> u64;

    /// Removes the oldest violation, so that it doesn't fail the test.
    fn take_violation(&self) -> Option<Violation>;

    #[doc(hidden)]
    fn close_gate(&self, stream: u64) -> Option<u64>;

    #[doc(hidden)]
    fn open_gate(&self, gate: u64);
}

impl dyn Standin {
    /// Holds back the work queued on a `CUstream` from now on, until the guard is
    /// dropped. Null is the default stream of the thread's context, or of device 0.
    ///
    /// # Panics
    /// If there is no such stream.
    pub fn stall(&'static self, stream: u64) -> Stall {
        Stall {
            standin: self,
            gate: self.close_gate(stream).expect("a live stream to stall"),
        }
    }
}

/// Keeps a stream stalled.
#[must_use = "the stream runs again when this is dropped"]
pub struct Stall {
    standin: &'static dyn Standin,
    gate: u64,
}

impl Drop for Stall {
    fn drop(&mut self) {
        self.standin.open_gate(self.gate);
    }
}

/// Something that not every device has.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Feature {
    /// `cuMemCreate` and its family.
    VirtualMemory,
    /// `cuMemAllocAsync`.
    MemoryPools,
    /// One device's use of the other's memory.
    PeerAccess,
}

/// Counts of what exists. The default value means that nothing has leaked.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Live {
    /// Unreleased holds on primary contexts.
    pub contexts: usize,
    /// Pieces of device or pinned memory.
    pub allocations: usize,
    /// Reserved address ranges.
    pub reservations: usize,
    /// Streams, not counting the built-in ones.
    pub streams: usize,
    /// Events.
    pub events: usize,
    /// Graphs and their instances.
    pub graphs: usize,
}

/// A failure to inject. By default it strikes once, with code 999 (unknown error).
#[derive(Clone, Copy, Debug)]
#[must_use]
pub struct Fault {
    pub(crate) call: Option<&'static str>,
    pub(crate) spared: u64,
    pub(crate) strikes: u64,
    pub(crate) code: u32,
}

impl Fault {
    /// Fails the next call of this function.
    pub fn on(call: &'static str) -> Self {
        Self {
            call: Some(call),
            ..Self::any()
        }
    }

    /// Fails the next call, other than those that only get or set the thread's own state.
    pub fn any() -> Self {
        Self {
            call: None,
            spared: 0,
            strikes: 1,
            code: 999,
        }
    }

    /// Lets this many such calls through first.
    pub fn after(self, spared: u64) -> Self {
        Self { spared, ..self }
    }

    /// Fails every such call from then on.
    pub fn lasting(self) -> Self {
        Self {
            strikes: u64::MAX,
            ..self
        }
    }

    /// Returns this `CUresult`; 2 is out of memory.
    pub fn code(self, code: u32) -> Self {
        Self { code, ..self }
    }
}

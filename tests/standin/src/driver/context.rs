//! Devices, their primary contexts, and each thread's stack of them.

use super::{Answer, NOT_SUPPORTED, Refusal, State, require};
use crate::{Feature, Rule};
use std::cell::Cell;

const FIRST_CONTEXT: u64 = 0xc0;
const ILLEGAL_ADDRESS: Refusal = Refusal::Code(700);

#[derive(Default)]
pub(super) struct Device {
    pub holds: usize,
    pub ruined: bool,
    /// Whether the other device may use this one's `cuMemAlloc` memory.
    pub shares_plain: bool,
    /// Whether the other device may use this one's pool.
    pub shares_pool: bool,
}

thread_local! {
    /// The stack, two bits an entry, with the top lowest: 0 for none, else the device
    /// plus one. It has no destructor, so other thread-locals' destructors can call in.
    static STACK: Cell<u128> = const { Cell::new(0) };
}

/// The device of the thread's current context.
pub(super) fn current() -> Option<usize> {
    (STACK.get() as usize & 3).checked_sub(1)
}

pub(super) fn handle_of(device: Option<usize>) -> u64 {
    device.map_or(0, |device| FIRST_CONTEXT + device as u64)
}

pub(super) fn pop() -> Option<usize> {
    let top = current();
    STACK.set(STACK.get() >> 2);
    top
}

pub(super) fn push(device: usize) {
    STACK.set(STACK.get() << 2 | (device as u128 + 1));
}

/// Checks a `CUdevice`.
pub(super) fn device(number: i32) -> Answer<usize> {
    require(matches!(number, 0 | 1), Rule::BadArgument).map(|()| number as usize)
}

impl State {
    /// The device of a context that is still held.
    pub fn context(&self, handle: u64) -> Answer<usize> {
        let device = handle.wrapping_sub(FIRST_CONTEXT) as usize;
        let is_held = self.devices.get(device).is_some_and(|it| it.holds > 0);
        require(is_held, Rule::NoContext).map(|()| device)
    }

    /// The device that the thread is bound to.
    pub fn bound(&self) -> Answer<usize> {
        self.context(handle_of(current()))
    }

    pub fn check_intact(&self, device: usize) -> Answer {
        require(!self.devices[device].ruined, ILLEGAL_ADDRESS)
    }

    pub fn release_context(&mut self, device: usize) -> Answer {
        let device = &mut self.devices[device];
        device.holds = device.holds.checked_sub(1).ok_or(Rule::NoContext)?;
        if device.holds == 0 {
            self.devices
                .iter_mut()
                .for_each(|it| it.shares_plain = false);
        }
        Ok(())
    }

    pub fn enable_peer_access(&mut self, owner: u64) -> Answer {
        let owner = self.context(owner)?;
        require(owner != self.bound()?, Rule::BadArgument)?;
        require(self.has(Feature::PeerAccess), NOT_SUPPORTED)?;
        let was_enabled = std::mem::replace(&mut self.devices[owner].shares_plain, true);
        require(!was_enabled, Refusal::Code(704))
    }
}

//! Giving memory back to the backend.

use super::{Lack, Need, Step};
use crate::{Device, Error, Request};

/// Other threads may go on pinning what a trim evicts.
const MAX_EVICTION_ROUNDS: u32 = 64;

impl Device {
    /// Gives memory back to the backend until at most `target_bytes` are held, or no more can go:
    /// first as [`Device::trim_idle`] does, and then by evicting unpinned spillable buffers.
    /// Other live buffers keep their addresses. Returns the bytes given back.
    ///
    /// # Errors
    /// The backend's or the scratch file's. What was refused is still held, and usable.
    pub fn trim(&self, target_bytes: u64) -> Result<u64, Error> {
        let (mut sum, held) = (self.trim_idle(target_bytes)?, self.held_budget());
        let notes = &mut None;
        for _ in 0..MAX_EVICTION_ROUNDS {
            let before = held.used_bytes();
            let Some(bytes @ 1..) = before.checked_sub(target_bytes) else {
                break;
            };
            let request = Request::new(bytes);
            let mut need = Need::of_runtime(&self.0, &request, Lack::Held(bytes), notes);
            need.takes_less = true;
            match need.put_to(Step::Spilling) {
                Ok(true) => self.trim_idle(target_bytes)?,
                Err(error) if !error.is_out_of_memory() => return Err(error),
                _ => break,
            };
            sum += before.saturating_sub(held.used_bytes());
        }
        Ok(sum)
    }

    /// As [`Device::trim`], but it evicts nothing. If it must, it waits for work on freed buffers.
    ///
    /// Whatever the target, all that is idle in stacks, class pools, the host tier and
    /// [`Device::host_memory`] goes back, and so does the space of freed copies in the scratch file.
    ///
    /// # Errors
    /// The backend's. What it refused is still held, and usable.
    pub fn trim_idle(&self, target_bytes: u64) -> Result<u64, Error> {
        let device = self.device_state();
        device.reclaimers().iter().try_for_each(|it| it.1.trim())?;
        let host = device.host.lock().clone();
        host.map(|host| host.trim_idle(0)).transpose()?;
        self.pool().trim(target_bytes, true)
    }
}

impl Need<'_> {
    /// Gives the backend idle memory towards a lack of held bytes, after `step` if that helps.
    /// Says whether fewer are held.
    pub(super) fn shed(&mut self, step: Option<Step>) -> bool {
        let (device, Lack::Held(bytes)) = (self.stream.device_state(), self.lack) else {
            return false;
        };
        let before = device.held.used_bytes();
        if step.is_none_or(|step| self.put_to(step) == Ok(true)) {
            // The budget's refusal is the error to report.
            let _ = device
                .pool
                .trim(before.saturating_sub(bytes), self.may_block());
        }
        device.held.used_bytes() < before
    }
}

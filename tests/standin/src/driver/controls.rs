//! The driver's side of [`Standin`].

use super::engine::Action;
use super::memory::HOST;
use super::{ENDED, QUEUED, context, lock};
use crate::{Fault, Feature, Live, Standin, Violation};
use std::time::Duration;

struct Controls;

#[unsafe(no_mangle)]
fn standin_control() -> &'static dyn Standin {
    &Controls
}

impl Standin for Controls {
    fn set_capacity(&self, device: usize, bytes: u64) {
        lock().memory.limits[..HOST][device] = bytes;
    }

    fn set_pinned_limit(&self, bytes: u64) {
        lock().memory.limits[HOST] = bytes;
    }

    fn set_lag(&self, lag: Duration) {
        lock().lag = lag;
    }

    fn withhold(&self, feature: Feature) {
        lock().withheld.push(feature);
    }

    fn offer_rdma(&self, refusal: Option<u32>) {
        let mut state = lock();
        (state.offers_rdma, state.rdma_refusal) = (true, refusal);
    }

    fn rdma_chunks(&self) -> u64 {
        lock().rdma_chunks
    }

    fn set_address_limit(&self, bytes: u64) {
        lock().address_limit = Some(bytes);
    }

    fn inject(&self, fault: Fault) {
        lock().faults.push(fault);
    }

    fn clear_faults(&self) -> u64 {
        let mut state = lock();
        state.faults.clear();
        std::mem::take(&mut state.faults_fired)
    }

    fn ruin(&self, device: usize) {
        let mut state = lock();
        state.devices[device].ruined = true;
        for stream in state.streams.iter_mut().filter(|it| it.device == device) {
            stream.queue.clear();
        }
        ENDED.notify_all();
        QUEUED.notify_all();
    }

    fn held_bytes(&self, device: usize) -> u64 {
        lock().memory.held[..HOST][device]
    }

    fn pinned_bytes(&self) -> u64 {
        lock().memory.held[HOST]
    }

    fn live(&self) -> Live {
        let state = lock();
        Live {
            contexts: state.devices.iter().map(|device| device.holds).sum(),
            allocations: state.memory.physicals.len(),
            reservations: state.memory.reservations.len(),
            streams: state.streams.by_handle.len(),
            events: state.events.len(),
            graphs: state.graphs.len(),
        }
    }

    fn calls(&self, name: &str) -> u64 {
        lock().calls.get(name).copied().unwrap_or(0)
    }

    fn take_violation(&self) -> Option<Violation> {
        lock().violations.pop_front()
    }

    fn close_gate(&self, stream: u64) -> Option<u64> {
        let mut state = lock();
        let stream = match stream {
            0 | 1 => context::current().unwrap_or(0),
            _ => state.stream(stream).ok()?,
        };
        let gate = state.new_handle();
        state.closed_gates.insert(gate);
        state.push(stream, Action::Gate(gate)).ok().map(|()| gate)
    }

    fn open_gate(&self, gate: u64) {
        lock().closed_gates.remove(&gate);
        QUEUED.notify_all();
    }
}

//! Reservations, and waiting for memory.

use crate::budget::{budget_of, limit_of, stowmem_budget};
use crate::buffer::{Memory, stowmem_buffer};
use crate::handle::{Kind, close, create, replace, with_mut};
use crate::memory::{request_of, stowmem_request};
use crate::status::{Failure, guard, stowmem_status};
use crate::stream::{stowmem_stream, stream_of};
use std::time::Duration;
use stowmem::{Attachment, Error, Reservation, Wait};

/// As a timeout: none.
pub const STOWMEM_FOREVER: u64 = 0xffff_ffff_ffff_ffff;

/// Bytes of a budget that nobody else can have until this is closed.
pub struct stowmem_reservation(Share);

enum Share {
    Held(Reservation),
    Attached { _attachment: Attachment },
}

impl Kind for stowmem_reservation {
    const NAME: &str = "the reservation";
}

pub(crate) fn wait_for<T>(future: impl Wait<T>, timeout_ms: u64) -> Result<T, Error> {
    match timeout_ms {
        STOWMEM_FOREVER => future.wait(),
        _ => future.wait_timeout(Duration::from_millis(timeout_ms)),
    }
}

fn already_attached() -> Failure {
    Failure::invalid("the reservation is attached to a stream, and can only be closed")
}

/// Reserves `bytes` of a budget, waiting in line for up to `timeout_ms`. With a timeout of 0
/// it waits only for evictions, and a refusal is `STOWMEM_OVER_LIMIT`; otherwise it is `STOWMEM_TIMED_OUT`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_reservation_create(
    budget: Option<&stowmem_budget>,
    bytes: u64,
    timeout_ms: u64,
    out: *mut *mut stowmem_reservation,
) -> stowmem_status {
    let reserve = || {
        let budget = budget_of(budget)?;
        Ok(stowmem_reservation(Share::Held(match timeout_ms {
            0 => budget.reserve(bytes),
            _ => wait_for(budget.reserve_async(bytes), timeout_ms),
        }?)))
    };
    // SAFETY: A3.
    unsafe { create(out, reserve) }
}

/// Gives the bytes back, but for those that live allocations have drawn. Null is ignored.
#[unsafe(no_mangle)]
pub extern "C" fn stowmem_reservation_close(
    reservation: *mut stowmem_reservation,
) -> stowmem_status {
    close(reservation)
}

/// Grows or shrinks the reservation to `bytes`. It never waits in line.
#[unsafe(no_mangle)]
pub extern "C" fn stowmem_reservation_resize(
    reservation: *const stowmem_reservation,
    bytes: u64,
) -> stowmem_status {
    guard(|| {
        with_mut(reservation, |reservation| match &mut reservation.0 {
            Share::Held(held) => Ok(held.resize(bytes)?),
            Share::Attached { .. } => Err(already_attached()),
        })
    })
}

/// Until the reservation is closed, every request on `stream` that names no budget draws on it,
/// and its free refills it. They may pass it by `overdraft_bytes`, if its budget has them.
#[unsafe(no_mangle)]
pub extern "C" fn stowmem_reservation_attach(
    reservation: *const stowmem_reservation,
    stream: Option<&stowmem_stream>,
    overdraft_bytes: u64,
) -> stowmem_status {
    guard(|| {
        let stream = stream_of(stream)?;
        replace(reservation, |stowmem_reservation(share)| {
            let (share, outcome) = match share {
                Share::Attached { .. } => (share, Err(already_attached())),
                Share::Held(held) => match stream.attach(held) {
                    Ok(_attachment) => {
                        _attachment.allow_overdraft(limit_of(overdraft_bytes));
                        (Share::Attached { _attachment }, Ok(()))
                    }
                    Err(rejected) => (Share::Held(rejected.value), Err(rejected.error.into())),
                },
            };
            (Some(stowmem_reservation(share)), outcome)
        })
    })
}

/// As `stowmem_buffer_alloc`, but it waits in line for the request's budget, for up to
/// `timeout_ms`. A request that can never fit fails at once. The stream must not be one of
/// your own, since another thread may use it: for those, wait for a reservation and attach it.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_buffer_alloc_waiting(
    stream: Option<&stowmem_stream>,
    bytes: usize,
    request: *const stowmem_request,
    timeout_ms: u64,
    out: *mut *mut stowmem_buffer,
) -> stowmem_status {
    // SAFETY: A3.
    unsafe {
        create(out, || {
            if stream.is_some_and(stowmem_stream::is_the_callers) {
                return Err(Failure::invalid(
                    "a borrowed or adopted stream can't wait for memory: attach a reservation",
                ));
            }
            let future = stream_of(stream)?.alloc_async(request_of(bytes, request)?);
            Ok(stowmem_buffer(Memory::Plain(wait_for(future, timeout_ms)?)))
        })
    }
}

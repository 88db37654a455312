//! The caller's own commands and submissions, in order with a stream.

use super::{VkCommandBuffer_T, VkSemaphore_T, from_c, to_c, vulkan_of, vulkan_stream};
use crate::args::{give, required};
use crate::callback::Callback;
use crate::device::stowmem_device;
use crate::status::{guard, stowmem_status};
use crate::stream::stowmem_stream;
use crate::work::stowmem_task;
use std::ffi::c_void;

/// Queues the commands that `record` records, before this returns. They come after the stream's
/// earlier work and before its later work, with no barrier from you. `record` leaves the command
/// buffer recording, and can't call stowmem: locate your memory first.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_vulkan_record(
    stream: Option<&stowmem_stream>,
    record: Option<unsafe extern "C" fn(context: *mut c_void, commands: *mut VkCommandBuffer_T)>,
    context: *mut c_void,
) -> stowmem_status {
    guard(|| {
        let ((vulkan, stream), record) =
            (vulkan_stream(stream)?, required(record, "the function")?);
        // SAFETY: the caller asks for just this call, and vouches for its commands.
        Ok(unsafe {
            vulkan.record(stream.raw(), |commands| {
                Callback::Sealed.run(|| record(context, to_c(commands)))
            })
        }?)
    })
}

/// Gives a timeline semaphore, and the value that it has once the stream's work so far has ended,
/// for a submission of your own to wait for. The semaphore lives as long as the stream.
/// It blocks while a host task holds the stream back.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_vulkan_signal(
    stream: Option<&stowmem_stream>,
    semaphore: *mut *mut VkSemaphore_T,
    value: *mut u64,
) -> stowmem_status {
    // SAFETY: A3.
    guard(|| unsafe {
        give(semaphore, || {
            let (vulkan, stream) = vulkan_stream(stream)?;
            let value = required(std::ptr::NonNull::new(value), "the value's pointer")?;
            let (semaphore, reached) = vulkan.signal(stream.raw())?;
            value.write(reached);
            Ok(to_c(semaphore))
        })
    })
}

/// Makes the stream's later work wait for a value of a timeline semaphore of yours. What signals
/// it is already submitted, and it outlives the wait.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_vulkan_wait(
    stream: Option<&stowmem_stream>,
    semaphore: *mut VkSemaphore_T,
    value: u64,
) -> stowmem_status {
    guard(|| {
        let (vulkan, stream) = vulkan_stream(stream)?;
        required((!semaphore.is_null()).then_some(()), "the semaphore")?;
        // SAFETY: the caller promises what that asks.
        Ok(unsafe { vulkan.wait(stream.raw(), from_c(semaphore), value) }?)
    })
}

/// Calls `task(context)` while stowmem keeps off the device's queues, so that it can submit or
/// present on them. It can't call stowmem.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_vulkan_with_queues(
    device: Option<&stowmem_device>,
    task: stowmem_task,
    context: *mut c_void,
) -> stowmem_status {
    guard(|| {
        let (vulkan, task) = (vulkan_of(device)?, required(task, "the task")?);
        // SAFETY: the caller asks for just this call.
        vulkan.with_queues(|_| Callback::Sealed.run(|| unsafe { task(context) }));
        Ok(())
    })
}

//! Memory for the caller's own images and buffers.

use super::{VkBuffer_T, VkImage_T, from_c, vulkan_stream};
use crate::args::read;
use crate::buffer::{Memory, stowmem_buffer};
use crate::handle::create;
use crate::memory::{STOWMEM_REQUEST_ZEROED, stowmem_request, with_options};
use crate::status::{Failure, stowmem_status};
use crate::stream::stowmem_stream;

/// Allocates what a `VkImage` or a `VkBuffer` of yours needs: pass one, and null for the other. Bind
/// it at the `memory` and `memory_offset` that `stowmem_vulkan_locate` gives. Don't fill, copy or
/// spill that memory through stowmem, and destroy the resource when you close it. The resource is
/// neither sparse nor disjoint, and `request` may be null.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn stowmem_vulkan_alloc_for(
    stream: Option<&stowmem_stream>,
    image: *mut VkImage_T,
    buffer: *mut VkBuffer_T,
    request: *const stowmem_request,
    out: *mut *mut stowmem_buffer,
) -> stowmem_status {
    // SAFETY: A3, and the caller vouches for the resource.
    unsafe {
        create(out, || {
            let (vulkan, stream) = vulkan_stream(stream)?;
            let options = read(request)?;
            if options.flags & STOWMEM_REQUEST_ZEROED != 0 || options.alignment != 0 {
                return Err(Failure::invalid(
                    "memory for a resource of yours can't be zeroed, and is aligned as its driver asks",
                ));
            }
            let needs = match (image.is_null(), buffer.is_null()) {
                (false, true) => vulkan.needs_of_image(from_c(image))?,
                (true, false) => vulkan.needs_of_buffer(from_c(buffer))?,
                _ => return Err(Failure::invalid("pass either an image or a buffer")),
            };
            let memory = stream.alloc(with_options(needs.request().into(), request)?)?;
            Ok(stowmem_buffer(Memory::Plain(memory)))
        })
    }
}

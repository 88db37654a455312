//! Copies within one buffer, and what a device that can't copy says.

use crate::on_sim;
use std::ptr::NonNull;
use stowmem::backend::{HostAccess, Region, Window};
use stowmem::{Backend, Device, Error, MIB, ScratchStack, Stream, core, host::Host};

fn copies_within(writer: &Stream, copier: &Stream) {
    let mut buffer = writer.alloc(8).unwrap();
    writer.upload(&mut buffer, b"abcdefgh").unwrap();
    copier.copy_within(&mut buffer, 1..4, 4).unwrap();
    copier
        .copy_within(buffer.view_mut(..2).unwrap(), 1.., 0)
        .unwrap();
    copier.copy_within(&mut buffer, 8.., 8).unwrap();

    let overlapping = copier.copy_within(&mut buffer, 1..4, 3);
    assert!(matches!(overlapping, Err(Error::InvalidArgument(_))));
    for (from, to) in [(0..3, 6), (6..9, 0), (0..1, u64::MAX)] {
        let outside = copier.copy_within(&mut buffer, from, to);
        assert!(matches!(outside, Err(Error::OutOfBounds { len: 8, .. })));
    }
    let mut bytes = [0u8; 8];
    writer.download(&mut bytes, &mut buffer).unwrap();
    assert_eq!(&bytes, b"bbcdbcdh");
}

/// Host memory, with no streams and no copies.
struct OnlyMemory(Host);

// SAFETY: the host keeps the promises.
unsafe impl Backend for OnlyMemory {
    fn acquire(&self, request: core::Request<'_>) -> Result<Region, Error> {
        self.0.acquire(request)
    }

    unsafe fn release(&self, region: Region) -> Result<(), Error> {
        unsafe { self.0.release(region) }
    }

    fn host_access(&self) -> Option<&dyn HostAccess> {
        Some(self)
    }
}

// SAFETY: as above.
unsafe impl HostAccess for OnlyMemory {
    fn pointer(&self, address: u64) -> NonNull<u8> {
        self.0.pointer(address)
    }
}

#[test]
fn a_copy_within_a_buffer_is_ordered_and_checked() {
    on_sim(8 * MIB, |_, _, a, b| copies_within(&a, &b));
    let device = Device::new(OnlyMemory(Host::new())).unwrap();
    copies_within(device.default_stream(), device.default_stream());
}

#[test]
fn a_device_that_cannot_copy_says_what_it_lacks() {
    let device = Device::new(Window::new(MIB, 8 * MIB)).unwrap();
    let stream = device.default_stream();
    let (mut to, from) = (stream.alloc(8).unwrap(), stream.alloc(8).unwrap());
    let lacking = Err(Error::Unsupported("copies"));
    assert_eq!(stream.fill(&mut to, 1), lacking);
    assert_eq!(stream.copy(&mut to, &from), lacking);
    assert_eq!(stream.copy_within(&mut to, ..4, 4), lacking);
    assert_eq!(stream.upload(&mut to, &[0u64]), lacking);
    assert_eq!(
        (device.capacity(), device.page_size()),
        (Some(8 * MIB), None)
    );
}

#[test]
fn a_piece_gives_slices_as_a_buffer_does() {
    let device = Device::new(Host::new()).unwrap();
    let (stream, stack) = (
        device.default_stream(),
        ScratchStack::new(&device, MIB).unwrap(),
    );
    let mut piece = stack.alloc(stream, 4).unwrap();
    piece.as_mut_slice::<u8>().unwrap().fill(1);
    stream.fill(piece.view_mut(1..3).unwrap(), 2).unwrap();
    assert_eq!(piece.as_slice::<u8>().unwrap(), [1, 2, 2, 1]);
}

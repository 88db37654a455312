//! A backend whose regions are wgpu's buffers.
//!
//! It needs no streams. wgpu has one queue and keeps a buffer alive while that uses it, so memory
//! may be freed and reused as soon as its last command has been submitted.

use std::collections::BTreeMap;
use std::sync::Mutex;
use stowmem::backend::Region;
use stowmem::{Backend, Buffer, Error, core::Request};
use wgpu::BufferUsages;

const GRANULE: u64 = 256;

pub struct WgpuBuffers {
    device: wgpu::Device,
    table: Mutex<Table>,
}

#[derive(Default)]
struct Table {
    /// wgpu has no addresses, so the regions are laid end to end in made-up ones.
    end: u64,
    by_address: BTreeMap<u64, wgpu::Buffer>,
    created: usize,
}

impl WgpuBuffers {
    pub fn new(device: &wgpu::Device) -> Self {
        Self {
            device: device.clone(),
            table: Mutex::default(),
        }
    }

    /// The wgpu buffer that is all `buffer`'s own. It may be somewhat longer.
    pub fn handle(&self, buffer: &Buffer) -> wgpu::Buffer {
        let (region, offset) = buffer.region().expect("the buffer is not empty");
        assert_eq!(offset, 0, "the device gives each buffer its own region");
        self.table.lock().unwrap().by_address[&region.address].clone()
    }

    /// How many times wgpu has made a buffer.
    pub fn created(&self) -> usize {
        self.table.lock().unwrap().created
    }
}

// SAFETY: each region is a new buffer of its size, at aligned addresses that no other has had.
unsafe impl Backend for WgpuBuffers {
    fn acquire(&self, request: Request<'_>) -> Result<Region, Error> {
        let (size, align) = (request.rounded_size(GRANULE)?, request.alignment());
        let capacity_bytes = self.device.limits().max_buffer_size;
        if size > capacity_bytes {
            return Err(Error::NeverFits {
                requested_bytes: size,
                capacity_bytes,
            });
        }
        if align > GRANULE {
            return Err(Error::BadAlignment { align });
        }
        let failures = self.device.push_error_scope(wgpu::ErrorFilter::OutOfMemory);
        let buffer = self.device.create_buffer(&wgpu::BufferDescriptor {
            label: None,
            size,
            usage: BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST,
            mapped_at_creation: false,
        });
        if pollster::block_on(failures.pop()).is_some() {
            return Err(Error::DeviceFull {
                requested_bytes: size,
                free_bytes: 0,
            });
        }
        let mut table = self.table.lock().unwrap();
        let address = table.end + GRANULE;
        table.by_address.insert(address, buffer);
        table.end = address + size;
        table.created += 1;
        Ok(Region::new(address, size))
    }

    unsafe fn release(&self, region: Region) -> Result<(), Error> {
        let buffer = self
            .table
            .lock()
            .unwrap()
            .by_address
            .remove(&region.address);
        buffer.map(drop).ok_or(Error::StaleHandle)
    }

    fn granule(&self) -> u64 {
        GRANULE
    }
}

//! Memory for tensors that can sleep.
//!
//! A tensor is known only by its address, so it lies in a **slab**: a spillable buffer that keeps its
//! address, and that is pinned whenever its tag is awake. Slabs take whole pages, so small tensors
//! share one, which is filled from the start and freed with the last of them.

use crate::error::Result;
use crate::lock;
use pyo3::prelude::*;
use std::cell::Cell;
use std::collections::BTreeMap;
use std::sync::Mutex;
use stowmem::{Contents, Device, MIB, Name, PinMut, Request, Spillable, Stream};

const SHARED_SLAB_BYTES: u64 = 2 * MIB;
const ALIGN: u64 = 256;

thread_local! {
    static TAG: Cell<Option<Name>> = const { Cell::new(None) };
}

pub fn thread_tag() -> Option<Name> {
    TAG.get()
}

/// Sets the tag of the tensors that this thread makes, and returns the one before.
#[pyfunction]
pub fn set_thread_tag(tag: Option<&str>) -> Result<Option<String>> {
    let before = TAG.replace(tag.map(Name::new).transpose()?);
    Ok(before.map(|tag| tag.as_str().into()))
}

struct Slab {
    pin: Option<PinMut>,
    memory: Spillable,
    tag: Name,
    filled_bytes: u64,
    tensors: usize,
}

#[derive(Default)]
struct State {
    by_address: BTreeMap<u64, Slab>,
    /// The address of the slab that small tensors go to, if it is still there.
    shared: u64,
}

/// The slabs of one device.
pub struct Slabs {
    device: Device,
    state: Mutex<State>,
    /// Made with the first slab. Waiting for it waits for none of the user's work.
    stream: Mutex<Option<Stream>>,
}

impl Slabs {
    pub fn new(device: &Device) -> Self {
        Self {
            device: device.clone(),
            state: Mutex::default(),
            stream: Mutex::default(),
        }
    }

    fn stream(&self) -> Result<Stream> {
        Ok(match &mut *lock(&self.stream) {
            Some(stream) => stream.clone(),
            none => none.insert(self.device.new_stream()?).clone(),
        })
    }

    /// Gives memory that any stream, and the host if it can, may use at once.
    pub fn alloc(&self, tag: Name, bytes: u64) -> Result<u64> {
        let is_small = bytes < SHARED_SLAB_BYTES / 2;
        let bytes = if is_small {
            bytes.max(1).next_multiple_of(ALIGN)
        } else {
            bytes
        };
        let State { by_address, shared } = &mut *lock(&self.state);
        if let Some(slab) = by_address.get_mut(shared)
            && is_small
            && slab.tag == tag
            && slab.pin.is_some()
            && slab.filled_bytes + bytes <= slab.memory.len()
        {
            slab.tensors += 1;
            slab.filled_bytes += bytes;
            return Ok(*shared + slab.filled_bytes - bytes);
        }
        let stream = self.stream()?;
        let request = Request::new(if is_small { SHARED_SLAB_BYTES } else { bytes });
        let memory = stream.alloc_spillable(request.tag(tag.as_str()).keep_address())?;
        let pin = memory.pin_mut(&stream)?;
        stream.synchronize()?;
        let address = pin.address();
        if is_small {
            *shared = address;
        }
        let slab = Slab {
            pin: Some(pin),
            memory,
            tag,
            filled_bytes: bytes,
            tensors: 1,
        };
        by_address.insert(address, slab);
        Ok(address)
    }

    /// Frees a tensor whose work has ended. An address in no slab is ignored.
    pub fn free(&self, address: u64) {
        let slabs = &mut lock(&self.state).by_address;
        if let Some((&start, slab)) = slabs.range_mut(..=address).next_back()
            && address - start < slab.filled_bytes
        {
            slab.tensors -= 1;
            if slab.tensors == 0 {
                slabs.remove(&start);
            }
        }
    }

    /// As [`Device::sleep`], for the tag's slabs too.
    pub fn sleep(&self, tag: &str, contents: Contents) -> Result<u64> {
        let is_awake = |slab: &Slab| slab.tag.as_str() == tag && slab.pin.is_some();
        if lock(&self.state).by_address.values().any(is_awake) {
            // Nobody tells us which streams use a tensor.
            self.device.synchronize()?;
        }
        let slabs = &mut lock(&self.state).by_address;
        let mut awake: Vec<_> = slabs.values_mut().filter(|slab| is_awake(slab)).collect();
        awake.iter_mut().for_each(|slab| slab.pin = None);
        let slept = self.device.sleep(tag, contents);
        if slept.is_err() {
            self.pin(awake)?;
        }
        Ok(slept?)
    }

    /// As [`Device::wake`], for the tag's slabs too.
    pub fn wake(&self, tag: &str) -> Result<()> {
        let slabs = &mut lock(&self.state).by_address;
        self.device.wake(tag)?;
        let is_asleep = |slab: &&mut Slab| slab.tag.as_str() == tag && slab.pin.is_none();
        self.pin(slabs.values_mut().filter(is_asleep).collect())
    }

    fn pin(&self, slabs: Vec<&mut Slab>) -> Result<()> {
        if slabs.is_empty() {
            return Ok(());
        }
        let stream = self.stream()?;
        for slab in slabs {
            slab.pin = Some(slab.memory.pin_mut(&stream)?);
        }
        Ok(stream.synchronize()?)
    }
}

//! Opening a device.

use crate::context::Context;
use crate::driver::{Driver, Failure, Properties, output, unavailable};
use crate::peers::Sharing;
use crate::pinned::Pinned;
use crate::streams::new_stream;
use std::collections::BTreeMap;
use std::ffi::CStr;
use std::fmt;
use std::sync::{Arc, Mutex, OnceLock, RwLock};
use stowmem_core::Error;

/// `CU_DEVICE_ATTRIBUTE_VIRTUAL_ADDRESS_MANAGEMENT_SUPPORTED`.
const HAS_VIRTUAL_MEMORY: u32 = 102;
/// `CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED`.
const HAS_MEMORY_POOLS: u32 = 115;
/// `CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED`.
const HAS_RDMA_PAGES: u32 = 110;
/// `CU_DEVICE_ATTRIBUTE_INTEGRATED`: its memory is the host's.
const IS_INTEGRATED: u32 = 18;

/// Which of the driver's allocators supplies the memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Source {
    /// Virtual memory, so that a heap can move idle pages to where they are needed.
    /// Whole regions still come from `cuMemAlloc`.
    Virtual,
    /// `cuMemAlloc` alone, as CUDA IPC and some RDMA libraries need.
    Plain,
    /// `cuMemAllocAsync`, to share the device's current pool with its other users.
    Async,
}

/// One CUDA device, as a [`Backend`](stowmem_core::Backend). Clones are cheap, and
/// are the same backend.
#[derive(Clone)]
pub struct Cuda(pub(crate) Arc<Device>);

pub(crate) struct Device {
    pub(crate) context: Arc<Context>,
    pub(crate) pinned: Pinned,
    pub(crate) capacity_bytes: u64,
    pub(crate) supply: Supply,
    pub(crate) headroom_bytes: u64,
    /// Whether chunks can be RDMA-capable. A device that says so is believed once it has granted one.
    pub(crate) grants_rdma: OnceLock<bool>,
    pub(crate) sharing: RwLock<Sharing>,
    /// The size of each mapping, by its address.
    pub(crate) mappings: Mutex<BTreeMap<u64, u64>>,
    pub(crate) is_integrated: bool,
    pub(crate) is_only_device: bool,
    name: String,
}

#[derive(Clone, Copy)]
pub(crate) enum Supply {
    Virtual {
        page_bytes: u64,
    },
    Plain,
    /// Only allocations and frees are queued on the stream.
    Async {
        stream: u64,
    },
}

impl Cuda {
    /// Opens a device, with virtual memory if it has that. Its context is made only when it is first used.
    ///
    /// # Errors
    /// An [`Error::Backend`] of kind `Unavailable` if there is no driver or no such device.
    pub fn open(ordinal: usize) -> Result<Self, Error> {
        Self::builder(ordinal).open()
    }

    /// Opens the device of a cudarc context, to work in that same context. For other
    /// settings, give [`Cuda::builder`] the context's ordinal.
    ///
    /// # Errors
    /// [`Error::Unsupported`] unless the context is its device's primary one, as that
    /// of `CudaContext::new` is; or as [`Cuda::open`].
    #[cfg(feature = "cudarc")]
    pub fn from_cudarc(context: &cudarc::driver::CudaContext) -> Result<Self, Error> {
        if !context.is_primary() {
            return Err(Error::Unsupported("contexts other than the primary one"));
        }
        Self::open(context.ordinal())
    }

    /// Starts to open a device with other settings.
    pub fn builder(ordinal: usize) -> CudaBuilder {
        CudaBuilder {
            ordinal,
            source: None,
            headroom_bytes: 0,
            peers: Vec::new(),
        }
    }

    /// How many devices there are. With no driver, or no device at all, the error says so.
    pub fn device_count() -> Result<usize, Error> {
        Ok(Driver::get()?.device_count()?)
    }

    /// The number that the device was opened by.
    pub fn ordinal(&self) -> usize {
        self.0.context.ordinal as usize
    }

    /// The device's product name.
    pub fn name(&self) -> &str {
        &self.0.name
    }

    /// Where its memory comes from.
    pub fn source(&self) -> Source {
        match self.0.supply {
            Supply::Virtual { .. } => Source::Virtual,
            Supply::Plain => Source::Plain,
            Supply::Async { .. } => Source::Async,
        }
    }

    /// The bytes that no process holds now. The driver needs the device's context to say.
    pub fn free_bytes(&self) -> Result<u64, Error> {
        // SAFETY: it only writes its outputs.
        let free = |cu: &Driver| output(|free| unsafe { cu.cuMemGetInfo(free, &mut 0) });
        Ok(self.0.context.relaxed(free)?)
    }
}

impl fmt::Debug for Cuda {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Cuda")
            .field("ordinal", &self.ordinal())
            .field("name", &self.name())
            .field("source", &self.source())
            .finish_non_exhaustive()
    }
}

/// Settings for opening a device. See [`Cuda::builder`].
#[derive(Clone, Debug)]
#[must_use]
pub struct CudaBuilder {
    ordinal: usize,
    source: Option<Source>,
    headroom_bytes: u64,
    peers: Vec<usize>,
}

impl CudaBuilder {
    /// Insists on one source of memory.
    pub fn source(mut self, source: Source) -> Self {
        self.source = Some(source);
        self
    }

    /// Takes no memory that would leave less than `bytes` free on the device, so that libraries
    /// which allocate for themselves, such as cuBLAS and NCCL, find some. The default is 0.
    /// It asks the driver first, so requests that grow at the same moment may together take some of it.
    pub fn headroom(mut self, bytes: u64) -> Self {
        self.headroom_bytes = bytes;
        self
    }

    /// Lets kernels on another device use this one's memory. Copies between devices
    /// work without it, though the driver may route them through the host.
    pub fn peer(mut self, ordinal: usize) -> Self {
        self.peers.push(ordinal);
        self
    }

    /// Opens the device.
    ///
    /// # Errors
    /// As [`Cuda::open`], and [`Error::Unsupported`] if the device lacks the source
    /// or a peer can't reach it.
    pub fn open(self) -> Result<Cuda, Error> {
        let driver = Driver::get()?;
        let count = driver.device_count()?;
        let context = Arc::new(context_of(driver, self.ordinal)?);
        let device = Device {
            // SAFETY: it only writes its output.
            capacity_bytes: output(|size| unsafe {
                driver.cuDeviceTotalMem(size, context.device)
            })?,
            name: name_of(&context)?,
            headroom_bytes: self.headroom_bytes,
            grants_rdma: if has(&context, HAS_RDMA_PAGES)? {
                OnceLock::new()
            } else {
                false.into()
            },
            sharing: RwLock::new(Sharing::alone(&context)),
            mappings: Mutex::default(),
            is_integrated: has(&context, IS_INTEGRATED)?,
            is_only_device: count == 1,
            // The last field that can fail, since only a whole `Device` frees it.
            supply: choose_supply(&context, self.source)?,
            pinned: Pinned(Arc::clone(&context)),
            context,
        };
        let cuda = Cuda(Arc::new(device));
        (self.peers.iter()).try_for_each(|&peer| cuda.add_peer(peer))?;
        Ok(cuda)
    }
}

pub(crate) fn context_of(driver: &'static Driver, ordinal: usize) -> Result<Context, Error> {
    match i32::try_from(ordinal) {
        Ok(number) if ordinal < driver.device_count()? => Ok(Context::of_device(driver, number)?),
        _ => Err(unavailable("there is no device with that number")),
    }
}

fn name_of(context: &Context) -> Result<String, Failure> {
    let mut name = [0_u8; 256];
    let Context { driver, device, .. } = *context;
    // SAFETY: the length is within the buffer.
    unsafe { driver.cuDeviceGetName(name.as_mut_ptr().cast(), 255, device) }?;
    let name = CStr::from_bytes_until_nul(&name).unwrap_or_default();
    Ok(name.to_string_lossy().into_owned())
}

fn has(context: &Context, attribute: u32) -> Result<bool, Failure> {
    let Context { driver, device, .. } = *context;
    // SAFETY: it only writes its output.
    Ok(output(|value| unsafe { driver.cuDeviceGetAttribute(value, attribute, device) })? != 0)
}

fn choose_supply(context: &Context, source: Option<Source>) -> Result<Supply, Error> {
    let driver = context.driver;
    match source {
        None | Some(Source::Virtual) if has(context, HAS_VIRTUAL_MEMORY)? => {
            let properties = Properties::on(context.ordinal);
            // SAFETY: it only writes its output. The 0 asks for the smallest size.
            let page_bytes = output(|size| unsafe {
                driver.cuMemGetAllocationGranularity(size, &properties, 0)
            })?;
            if !page_bytes.is_power_of_two() {
                return Err(Error::Unsupported("pages that are not a power of two"));
            }
            Ok(Supply::Virtual { page_bytes })
        }
        Some(Source::Async) if has(context, HAS_MEMORY_POOLS)? => Ok(Supply::Async {
            stream: new_stream(context, 0)?,
        }),
        None | Some(Source::Plain) => Ok(Supply::Plain),
        Some(Source::Virtual) => Err(Error::Unsupported("virtual memory on this device")),
        Some(Source::Async) => Err(Error::Unsupported("cuMemAllocAsync on this device")),
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        self.context.offer_leftovers();
        if let Supply::Async { stream } = self.supply {
            // SAFETY: the stream is this device's alone. Nothing can be done on failure.
            let _ = self
                .context
                .relaxed(|cu| unsafe { cu.cuStreamDestroy(stream) });
        }
    }
}

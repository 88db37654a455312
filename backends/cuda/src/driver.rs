//! The driver's entry points, looked up once.
//!
//! D1. Results are plain integers and structures are declared here, so nothing
//!     depends on a toolkit or its version, and a code from a newer driver is
//!     only a number.
//! D2. A missing library or symbol is an error, never a panic. A symbol is missed
//!     only when it is called.
//! D3. Handles, pointers to device memory and `size_t` are all `u64`: a table is
//!     never made on a narrower host.
//! D4. `.ci/steps/cuda-declarations.sh` compares every entry point, structure and 32-bit
//!     constant of this crate with cudarc's bindings. It finds a constant by the name
//!     that its comment starts with.

#[cfg(all(test, check_declarations))]
mod declarations;
mod library;

use libloading::Library;
use std::ffi::{CStr, c_char, c_void};
use std::sync::OnceLock;
use stowmem_core::backend::TaskFn;
use stowmem_core::{BackendError, BackendErrorKind, Error};

/// `CUDA_ERROR_OUT_OF_MEMORY`.
const OUT_OF_MEMORY: u32 = 2;
/// `CUDA_ERROR_NOT_READY`.
pub(crate) const NOT_READY: u32 = 600;
/// `CUDA_ERROR_PEER_ACCESS_ALREADY_ENABLED`.
pub(crate) const PEER_ACCESS_ALREADY_ENABLED: u32 = 704;
/// `CUDA_ERROR_STREAM_CAPTURE_IMPLICIT`: the legacy stream would wait for a capture.
const CAPTURE_IMPLICIT: u32 = 906;
/// `CU_STREAM_CAPTURE_MODE_RELAXED`.
pub(crate) const RELAXED: u32 = 2;
/// `CU_MEM_LOCATION_TYPE_DEVICE`.
const ON_A_DEVICE: u32 = 1;
/// `CU_MEM_ALLOCATION_TYPE_PINNED`: memory that doesn't migrate.
const RESIDENT: u32 = 1;
/// `CU_MEM_ACCESS_FLAGS_PROT_READWRITE`.
const READ_AND_WRITE: u32 = 3;

/// `CUmemLocation`, naming a device.
#[derive(Clone, Copy, Debug)]
#[repr(C)]
struct Location {
    kind: u32,
    ordinal: i32,
}

impl Location {
    fn device(ordinal: i32) -> Self {
        Self {
            kind: ON_A_DEVICE,
            ordinal,
        }
    }
}

/// `CUmemAllocationProp`, asking for ordinary memory on one device.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Properties {
    kind: u32,
    handle_kinds: u32,
    location: Location,
    windows_metadata: u64,
    flags: [u8; 8],
}

impl Properties {
    pub(crate) fn on(ordinal: i32) -> Self {
        Self {
            kind: RESIDENT,
            handle_kinds: 0,
            location: Location::device(ordinal),
            windows_metadata: 0,
            flags: [0; 8],
        }
    }

    /// Also asks that a network card can reach the memory, as NCCL and GPUDirect need.
    pub(crate) fn with_rdma(mut self) -> Self {
        // `allocFlags.gpuDirectRDMACapable`.
        self.flags[1] = 1;
        self
    }
}

/// `CUmemAccessDesc`, letting one device read and write.
#[derive(Debug)]
#[repr(C)]
pub(crate) struct Access {
    location: Location,
    flags: u32,
}

impl Access {
    pub(crate) fn for_device(ordinal: i32) -> Self {
        Self {
            location: Location::device(ordinal),
            flags: READ_AND_WRITE,
        }
    }
}

/// A call that the driver refused, or (with no code) doesn't have.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Failure {
    call: &'static str,
    code: Option<u32>,
}

impl Failure {
    pub(crate) fn is(self, code: u32) -> bool {
        self.code == Some(code)
    }

    /// For a call that takes memory. Under WSL2 a full device can answer "not ready".
    pub(crate) fn is_shortage(self) -> bool {
        self.is(OUT_OF_MEMORY) || self.is(NOT_READY)
    }
}

impl From<Failure> for Error {
    #[cold]
    fn from(Failure { call, code }: Failure) -> Self {
        let Some(code) = code else {
            return Self::Unsupported(call);
        };
        let kind = match code {
            CAPTURE_IMPLICIT => return Self::Capturing,
            // Shutting down, a stub or mismatched driver, a missing or busy device, or an
            // MPS server or a fabric that is not ready.
            3 | 4 | 34 | 46 | 100..=102 | 802..=809 | 919 => BackendErrorKind::Unavailable,
            // Hardware faults, a destroyed context, and kernels that trapped or timed out.
            214 | 220 | 226 | 700 | 702 | 709 | 710 | 714..=719 | 721 | 810 | 911 => {
                BackendErrorKind::Ruined
            }
            _ => BackendErrorKind::Failed,
        };
        let cause = TABLE.get().and_then(|driver| driver.describe(code));
        let cause = cause.unwrap_or("an error that the driver can't name");
        BackendError::new(kind, call, code.cast_signed(), cause).into()
    }
}

macro_rules! entry_points {
    ($($name:ident $($version:ident)? ($($argument:ident: $type:ty),*);)*) => {
        /// Each method is the driver's function of that name, and has its contract.
        #[allow(non_snake_case, reason = "the driver's own names")]
        pub(crate) struct Driver {
            $($name: Option<unsafe extern "C" fn($($type),*) -> u32>,)*
        }

        #[allow(non_snake_case, reason = "the driver's own names")]
        impl Driver {
            /// # Safety
            /// The library is the CUDA driver.
            unsafe fn look_up(library: &'static Library) -> Self {
                // SAFETY: the library is never unloaded. Each type is that of the symbol
                // in cuda.h, given D3.
                unsafe {
                    Self {$($name: {
                        let symbol = concat!(stringify!($name), $(stringify!($version),)? "\0");
                        library.get(symbol.as_bytes()).ok().map(|found| *found)
                    },)*}
                }
            }

            $(#[inline]
            pub(crate) unsafe fn $name(&self, $($argument: $type),*) -> Result<(), Failure> {
                // SAFETY: the caller keeps the function's contract.
                match self.$name.map(|function| unsafe { function($($argument),*) }) {
                    Some(0) => Ok(()),
                    code => Err(Failure { call: stringify!($name), code }),
                }
            })*
        }

        #[cfg(all(test, check_declarations))]
        declarations::compare! { $($name $($version)? ($($type),*);)* }
    };
}

entry_points! {
    cuInit(flags: u32);
    cuGetErrorString(code: u32, text: &mut *const c_char);
    cuDeviceGetCount(count: &mut i32);
    cuDeviceGet(device: &mut i32, ordinal: i32);
    cuDeviceGetName(name: *mut c_char, len: i32, device: i32);
    cuDeviceGetAttribute(value: &mut i32, attribute: u32, device: i32);
    cuDeviceTotalMem _v2(size: &mut u64, device: i32);
    cuDeviceCanAccessPeer(can: &mut i32, device: i32, owner: i32);
    cuDeviceGetMemPool(pool: &mut u64, device: i32);
    cuDevicePrimaryCtxGetState(device: i32, flags: &mut u32, active: &mut i32);
    cuDevicePrimaryCtxRetain(context: &mut u64, device: i32);
    cuDevicePrimaryCtxRelease _v2(device: i32);
    cuCtxGetCurrent(context: &mut u64);
    cuCtxPushCurrent _v2(context: u64);
    cuCtxPopCurrent _v2(context: &mut u64);
    cuCtxSynchronize();
    cuCtxEnablePeerAccess(owner: u64, flags: u32);
    cuThreadExchangeStreamCaptureMode(mode: &mut u32);

    cuMemGetInfo _v2(free: &mut u64, total: &mut u64);
    cuMemAlloc _v2(address: &mut u64, size: u64);
    cuMemFree _v2(address: u64);
    cuMemAllocAsync(address: &mut u64, size: u64, stream: u64);
    cuMemFreeAsync(address: u64, stream: u64);
    cuMemPoolSetAccess(pool: u64, access: *const Access, count: usize);
    cuMemHostAlloc(address: &mut u64, size: u64, flags: u32);
    cuMemFreeHost(address: u64);
    cuPointerGetAttribute(value: &mut i32, attribute: u32, address: u64);

    cuMemGetAllocationGranularity(size: &mut u64, properties: &Properties, which: u32);
    cuMemAddressReserve(address: &mut u64, size: u64, align: u64, hint: u64, flags: u64);
    cuMemAddressFree(address: u64, size: u64);
    cuMemCreate(handle: &mut u64, size: u64, properties: &Properties, flags: u64);
    cuMemRelease(handle: u64);
    cuMemMap(address: u64, size: u64, offset: u64, handle: u64, flags: u64);
    cuMemSetAccess(address: u64, size: u64, access: *const Access, count: usize);
    cuMemUnmap(address: u64, size: u64);

    cuStreamCreateWithPriority(stream: &mut u64, flags: u32, priority: i32);
    cuStreamDestroy _v2(stream: u64);
    cuStreamIsCapturing(stream: u64, status: &mut u32);
    cuStreamGetId(stream: u64, id: &mut u64);
    cuStreamQuery(stream: u64);
    cuStreamSynchronize(stream: u64);
    cuStreamWaitEvent(stream: u64, event: u64, flags: u32);
    cuLaunchHostFunc(stream: u64, task: TaskFn, data: *mut c_void);
    cuEventCreate(event: &mut u64, flags: u32);
    cuEventDestroy _v2(event: u64);
    cuEventRecord(event: u64, stream: u64);
    cuEventQuery(event: u64);
    cuEventSynchronize(event: u64);
    cuEventElapsedTime(milliseconds: &mut f32, start: u64, end: u64);

    cuMemsetD8Async(to: u64, byte: u8, size: u64, stream: u64);
    cuMemcpyHtoDAsync _v2(to: u64, from: *const u8, size: u64, stream: u64);
    cuMemcpyDtoHAsync _v2(to: *mut u8, from: u64, size: u64, stream: u64);
    cuMemcpyDtoDAsync _v2(to: u64, from: u64, size: u64, stream: u64);
    cuMemcpyPeerAsync(to: u64, to_context: u64, from: u64, from_context: u64, size: u64, stream: u64);

    cuStreamBeginCapture _v2(stream: u64, mode: u32);
    cuStreamEndCapture(stream: u64, graph: &mut u64);
    cuGraphInstantiateWithFlags(ready: &mut u64, graph: u64, flags: u64);
    cuGraphDestroy(graph: u64);
    cuGraphLaunch(ready: u64, stream: u64);
    cuGraphExecDestroy(ready: u64);
}

static TABLE: OnceLock<Driver> = OnceLock::new();

impl Driver {
    /// Loads and initialises the driver.
    pub(crate) fn get() -> Result<&'static Self, Error> {
        if usize::BITS != u64::BITS {
            return Err(unavailable("CUDA needs a 64-bit host"));
        }
        let driver = TABLE.get().map_or_else(Self::load, Ok)?;
        if driver.cuStreamGetId.is_none() {
            return Err(unavailable("the NVIDIA driver is older than CUDA 12.0"));
        }
        // SAFETY: it may be called at any time, and more than once.
        unsafe { driver.cuInit(0) }?;
        Ok(driver)
    }

    fn load() -> Result<&'static Self, Error> {
        let library = library::load().ok_or_else(|| {
            unavailable("no NVIDIA driver was found (libcuda.so.1, or nvcuda.dll on Windows)")
        })?;
        // SAFETY: it was found under the driver's name.
        Ok(TABLE.get_or_init(|| unsafe { Self::look_up(library) }))
    }

    pub(crate) fn device_count(&self) -> Result<usize, Failure> {
        // SAFETY: it only writes its output.
        let count = output(|count| unsafe { self.cuDeviceGetCount(count) })?;
        Ok(count.try_into().unwrap_or(0))
    }

    fn describe(&self, code: u32) -> Option<&'static str> {
        let mut text = std::ptr::null();
        // SAFETY: it takes any code, and gives null or a constant string of a library
        // that is never unloaded.
        unsafe {
            self.cuGetErrorString(code, &mut text).ok()?;
            CStr::from_ptr(text.as_ref().map(|_| text)?).to_str().ok()
        }
    }
}

/// Gives the value that a call writes.
#[inline]
pub(crate) fn output<T: Default>(
    call: impl FnOnce(&mut T) -> Result<(), Failure>,
) -> Result<T, Failure> {
    let mut value = T::default();
    call(&mut value).map(|()| value)
}

pub(crate) fn unavailable(cause: &'static str) -> Error {
    BackendError::new(BackendErrorKind::Unavailable, "opening CUDA", 0, cause).into()
}

//! A device's primary context, bound for the length of one call.
//!
//! C1. The calling thread's context stack and capture mode are restored, whether
//!     or not the call succeeds.
//! C2. The context is retained at the first call that needs it, since making one costs
//!     hundreds of MiB of the device.

use crate::driver::{Driver, Failure, RELAXED, output};
use crate::leftovers::Resource;
use std::sync::{Mutex, OnceLock};

pub(crate) struct Context {
    pub(crate) driver: &'static Driver,
    pub(crate) ordinal: i32,
    pub(crate) device: i32,
    handle: OnceLock<u64>,
    pub(crate) leftovers: Mutex<Vec<Resource>>,
}

impl Context {
    pub(crate) fn of_device(driver: &'static Driver, ordinal: i32) -> Result<Self, Failure> {
        // SAFETY: the driver checks the ordinal.
        let device = output(|device| unsafe { driver.cuDeviceGet(device, ordinal) })?;

        Ok(Self {
            driver,
            ordinal,
            device,
            handle: OnceLock::new(),
            leftovers: Mutex::default(),
        })
    }

    /// The driver's handle, which lives as long as `self`.
    #[inline]
    pub(crate) fn handle(&self) -> Result<u64, Failure> {
        self.handle
            .get()
            .map_or_else(|| self.retain(), |&handle| Ok(handle))
    }

    #[cold]
    fn retain(&self) -> Result<u64, Failure> {
        let Self { driver, device, .. } = *self;
        // SAFETY: the device is the driver's own.
        let handle = output(|handle| unsafe { driver.cuDevicePrimaryCtxRetain(handle, device) })?;
        if self.handle.set(handle).is_err() {
            self.release();
        }
        Ok(handle)
    }

    fn release(&self) {
        // SAFETY: each call undoes one retain. A ruined context or an exiting process
        // may refuse, and nothing is left to do then.
        let _ = unsafe { self.driver.cuDevicePrimaryCtxRelease(self.device) };
    }

    /// Whether the process is known to have no context on the device, and so no work there.
    pub(crate) fn is_absent(&self) -> bool {
        // SAFETY: it only writes its outputs.
        let is_active = |active: &mut i32| unsafe {
            self.driver
                .cuDevicePrimaryCtxGetState(self.device, &mut 0, active)
        };
        self.handle.get().is_none() && matches!(output(is_active), Ok(0))
    }

    /// Runs `call` with the context current. This suits calls that queue work.
    pub(crate) fn bound<T>(
        &self,
        call: impl FnOnce(&Driver) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let (driver, handle) = (self.driver, self.handle()?);
        // SAFETY: it only writes its output.
        if output(|current| unsafe { driver.cuCtxGetCurrent(current) })? == handle {
            return call(driver);
        }
        // SAFETY: `self` keeps the context alive.
        unsafe { driver.cuCtxPushCurrent(handle) }?;
        let result = call(driver);
        // SAFETY: it pops what was just pushed. If it failed, the result still holds.
        let _ = unsafe { driver.cuCtxPopCurrent(&mut 0) };
        result
    }

    /// Also relaxes the thread's capture mode. Without that, a call that allocates,
    /// frees, queries or waits would spoil a capture on any other stream.
    pub(crate) fn relaxed<T>(
        &self,
        call: impl FnOnce(&Driver) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        self.bound(|driver| {
            let mut mode = RELAXED;
            // SAFETY: it swaps a valid mode with the thread's.
            unsafe { driver.cuThreadExchangeStreamCaptureMode(&mut mode) }?;
            let result = call(driver);
            // SAFETY: it swaps them back. If it failed, the result still holds.
            let _ = unsafe { driver.cuThreadExchangeStreamCaptureMode(&mut mode) };
            result
        })
    }
}

impl Drop for Context {
    fn drop(&mut self) {
        if self.handle.get().is_some() {
            self.release();
        }
    }
}

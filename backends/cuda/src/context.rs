//! A device's primary context, bound for the length of one call.
//!
//! C1. The calling thread's context stack and capture mode are restored, whether
//!     or not the call succeeds.

use crate::driver::{Driver, Failure, RELAXED, output};
use crate::leftovers::Resource;
use std::sync::Mutex;

pub(crate) struct Context {
    pub(crate) driver: &'static Driver,
    pub(crate) ordinal: i32,
    pub(crate) device: i32,
    pub(crate) handle: u64,
    pub(crate) leftovers: Mutex<Vec<Resource>>,
}

impl Context {
    pub(crate) fn retain(driver: &'static Driver, ordinal: i32) -> Result<Self, Failure> {
        // SAFETY: the driver checks the ordinal.
        let device = output(|device| unsafe { driver.cuDeviceGet(device, ordinal) })?;
        // SAFETY: the device is the driver's own.
        let handle = output(|handle| unsafe { driver.cuDevicePrimaryCtxRetain(handle, device) })?;
        Ok(Self {
            driver,
            ordinal,
            device,
            handle,
            leftovers: Mutex::default(),
        })
    }

    /// Runs `call` with the context current. This suits calls that queue work.
    pub(crate) fn bound<T>(
        &self,
        call: impl FnOnce(&Driver) -> Result<T, Failure>,
    ) -> Result<T, Failure> {
        let driver = self.driver;
        // SAFETY: it only writes its output.
        if output(|current| unsafe { driver.cuCtxGetCurrent(current) })? == self.handle {
            return call(driver);
        }
        // SAFETY: `self` keeps the context alive.
        unsafe { driver.cuCtxPushCurrent(self.handle) }?;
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
        // SAFETY: this undoes `retain`, once. A ruined context or an exiting process
        // may refuse, and nothing is left to do then.
        let _ = unsafe { self.driver.cuDevicePrimaryCtxRelease(self.device) };
    }
}

//! Handles that are checked: all but those of devices, streams and budgets.
//!
//! K1. Such a handle is a number in a pointer's clothes, and is never dereferenced. No number
//!     is used twice, so a closed one, another kind's or any other pointer is found out.
//! K2. A call locks each object that it uses, several in order of their numbers, and holds no
//!     lock of the table meanwhile. A shortage handler only tries the lock, since the call
//!     around it may have it.

use crate::args::{give, required};
use crate::callback::is_in_handler;
use crate::process::{Birth, lock, process};
use crate::status::{Failure, STOWMEM_BAD_HANDLE, STOWMEM_IN_CALLBACK, guard, stowmem_status};
use std::any::Any;
use std::collections::BTreeMap;
use std::sync::{
    Arc, LockResult, Mutex, MutexGuard, PoisonError, RwLock, RwLockReadGuard, RwLockWriteGuard,
    TryLockError, TryLockResult,
};

/// Set in every handle. No host pointer has these bits.
const MARK: u64 = 0x5700 << 48;
const SHARDS: usize = 64;

/// An object that C knows by a checked handle.
pub(crate) trait Kind: Send + Sync + 'static {
    /// What messages call it.
    const NAME: &str;
}

type Slots = BTreeMap<Birth, Arc<dyn Any + Send + Sync>>;

/// Aligned so that threads on different shards share no cache line.
#[repr(align(64))]
struct Shard(Mutex<Slots>);

pub(crate) struct Table([Shard; SHARDS]);

impl Table {
    pub const fn new() -> Self {
        Self([const { Shard(Mutex::new(BTreeMap::new())) }; SHARDS])
    }
}

fn shard(birth: Birth) -> MutexGuard<'static, Slots> {
    lock(&process().handles.0[birth.0 as usize % SHARDS].0)
}

/// An object, until it is closed.
pub(crate) struct Slot<T> {
    birth: Birth,
    object: RwLock<Option<T>>,
}

#[cold]
pub(crate) fn not_open<T: Kind>() -> Failure {
    let name = T::NAME;
    let why = format!("{name} is not open: it was closed, or the handle is not of that kind");
    Failure::new(STOWMEM_BAD_HANDLE, why)
}

/// Takes a lock as K2 says.
fn acquire<T: Kind, G>(
    wait: impl FnOnce() -> LockResult<G>,
    attempt: impl FnOnce() -> TryLockResult<G>,
) -> Result<G, Failure> {
    match attempt() {
        Ok(guard) => Ok(guard),
        Err(TryLockError::Poisoned(poisoned)) => Ok(poisoned.into_inner()),
        Err(TryLockError::WouldBlock) if is_in_handler() => Err(Failure::new(
            STOWMEM_IN_CALLBACK,
            format!("{} is in use, and a shortage handler can't wait", T::NAME),
        )),
        Err(TryLockError::WouldBlock) => Ok(wait().unwrap_or_else(PoisonError::into_inner)),
    }
}

impl<T: Kind> Slot<T> {
    pub fn of(handle: *const T) -> Result<Arc<Self>, Failure> {
        required((!handle.is_null()).then_some(()), T::NAME)?;
        let birth = Birth(handle.addr() as u64 ^ MARK);
        birth.admit()?;
        let slot = shard(birth).get(&birth).cloned();
        (slot.and_then(|slot| slot.downcast().ok())).ok_or_else(not_open::<T>)
    }

    pub fn shared(&self) -> Result<RwLockReadGuard<'_, Option<T>>, Failure> {
        acquire::<T, _>(|| self.object.read(), || self.object.try_read())
    }

    pub fn alone(&self) -> Result<RwLockWriteGuard<'_, Option<T>>, Failure> {
        acquire::<T, _>(|| self.object.write(), || self.object.try_write())
    }
}

pub(crate) fn open<T: Kind>(object: T) -> *mut T {
    let birth = Birth::now();
    let object = RwLock::new(Some(object));
    shard(birth).insert(birth, Arc::new(Slot { birth, object }));
    std::ptr::without_provenance_mut((birth.0 ^ MARK) as usize)
}

/// The whole of a call that makes an object.
///
/// # Safety
/// `out` is null or valid.
pub(crate) unsafe fn create<T: Kind>(
    out: *mut *mut T,
    make: impl FnOnce() -> Result<T, Failure>,
) -> stowmem_status {
    // SAFETY: the caller's promise.
    guard(|| unsafe { give(out, || make().map(open)) })
}

pub(crate) fn with<T: Kind, R>(
    handle: *const T,
    call: impl FnOnce(&T) -> Result<R, Failure>,
) -> Result<R, Failure> {
    let slot = Slot::of(handle)?;
    call(slot.shared()?.as_ref().ok_or_else(not_open::<T>)?)
}

pub(crate) fn with_mut<T: Kind, R>(
    handle: *const T,
    call: impl FnOnce(&mut T) -> Result<R, Failure>,
) -> Result<R, Failure> {
    let slot = Slot::of(handle)?;
    call(slot.alone()?.as_mut().ok_or_else(not_open::<T>)?)
}

/// Gives `call` the object itself. It hands back whatever is to stand in its place: with
/// nothing, the handle is closed.
pub(crate) fn replace<T: Kind, R>(
    handle: *const T,
    call: impl FnOnce(T) -> (Option<T>, Result<R, Failure>),
) -> Result<R, Failure> {
    let slot = Slot::of(handle)?;
    let mut place = slot.alone()?;
    let (object, outcome) = call(place.take().ok_or_else(not_open::<T>)?);
    if object.is_none() {
        shard(slot.birth).remove(&slot.birth);
    }
    *place = object;
    outcome
}

/// The whole of a call that closes a handle.
pub(crate) fn close<T: Kind>(handle: *const T) -> stowmem_status {
    guard(|| match handle.is_null() {
        true => Ok(()),
        false => replace(handle, |object| (None, Ok(object))).map(drop),
    })
}

//! Checks on what C passes in: pointers, text and structs that carry their size.
//!
//! Each `unsafe` function here needs its pointer to be null or valid (A3).

use crate::status::Failure;
use std::ffi::{CStr, OsStr, c_char};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

/// No struct will ever be this large, so a greater size was never set.
const MAX_STRUCT_BYTES: usize = 4096;

#[inline]
pub(crate) fn required<T>(argument: Option<T>, name: &str) -> Result<T, Failure> {
    argument.ok_or_else(|| Failure::invalid(format!("{name} is null")))
}

/// Stores what `make` gives, or the default if it fails. With nowhere to store it, nothing is made.
#[inline]
pub(crate) unsafe fn give<T: Default>(
    out: *mut T,
    make: impl FnOnce() -> Result<T, Failure>,
) -> Result<(), Failure> {
    let out = required(std::ptr::NonNull::new(out), "the result's pointer")?;
    // SAFETY: it is not null, so it is valid.
    unsafe {
        out.write(T::default());
        out.write(make()?);
    }
    Ok(())
}

/// As [`give`], where null means that the caller doesn't want the result.
pub(crate) unsafe fn give_if_wanted<T: Default>(
    out: *mut T,
    make: impl FnOnce() -> Result<T, Failure>,
) -> Result<(), Failure> {
    match out.is_null() {
        true => make().map(drop),
        // SAFETY: the caller's promise is the same.
        false => unsafe { give(out, make) },
    }
}

/// As [`give`], for a new box.
pub(crate) unsafe fn give_handle<T>(
    out: *mut *mut T,
    make: impl FnOnce() -> Result<T, Failure>,
) -> Result<(), Failure> {
    // SAFETY: the caller's promise is the same.
    unsafe { give(out, || Ok(Box::into_raw(Box::new(make()?)))) }
}

pub(crate) unsafe fn text<'a>(text: *const c_char, name: &str) -> Result<Option<&'a str>, Failure> {
    // SAFETY: it is not null, so it is a C string.
    let text = (!text.is_null()).then(|| unsafe { CStr::from_ptr(text) }.to_str());
    text.transpose()
        .map_err(|_| Failure::invalid(format!("{name} is not UTF-8")))
}

pub(crate) unsafe fn path_of<'a>(path: *const c_char) -> Option<&'a Path> {
    // SAFETY: it is not null, so it is a C string.
    let bytes = (!path.is_null()).then(|| unsafe { CStr::from_ptr(path) }.to_bytes());
    bytes.map(|bytes| OsStr::from_bytes(bytes).as_ref())
}

/// Where an array of `count` starts. An empty one may be null.
fn start_of<T>(first: *const T, count: usize, name: &str) -> Result<*mut T, Failure> {
    if std::alloc::Layout::array::<T>(count).is_err() {
        return Err(Failure::invalid(format!(
            "{name} can't have {count} elements"
        )));
    }
    match count {
        0 => Ok(std::ptr::dangling_mut()),
        _ => required((!first.is_null()).then_some(first.cast_mut()), name),
    }
}

pub(crate) unsafe fn array<'a, T>(
    first: *const T,
    count: usize,
    name: &str,
) -> Result<&'a [T], Failure> {
    // SAFETY: it is empty, or not null and so valid.
    Ok(unsafe { std::slice::from_raw_parts(start_of(first, count, name)?, count) })
}

pub(crate) unsafe fn array_mut<'a, T>(
    first: *mut T,
    count: usize,
    name: &str,
) -> Result<&'a mut [T], Failure> {
    // SAFETY: it is empty, or not null and so valid.
    Ok(unsafe { std::slice::from_raw_parts_mut(start_of(first, count, name)?, count) })
}

/// A struct that keeps A4.
///
/// # Safety
/// It starts with its size as a `usize`, has no padding, and any bits make a valid one.
pub(crate) unsafe trait Growable: Default {}

pub(crate) fn checked_size(size: usize) -> Result<usize, Failure> {
    let word = size_of::<usize>();
    if (word..=MAX_STRUCT_BYTES).contains(&size) && size.is_multiple_of(word) {
        return Ok(size);
    }
    Err(Failure::invalid(format!(
        "a struct's size field is {size}: set it to sizeof the struct"
    )))
}

/// Copies the caller's struct. Null, and fields that it lacks, read as 0.
pub(crate) unsafe fn read<T: Growable>(from: *const T) -> Result<T, Failure> {
    let mut value = T::default();
    if from.is_null() {
        return Ok(value);
    }
    // SAFETY: the struct starts with its size, and has that many bytes.
    let bytes = unsafe {
        std::slice::from_raw_parts(
            from.cast::<u8>(),
            checked_size(from.cast::<usize>().read())?,
        )
    };
    let (known, newer) = bytes.split_at(bytes.len().min(size_of::<T>()));
    if newer.iter().any(|&byte| byte != 0) {
        return Err(Failure::invalid(
            "the struct sets a field that this version of the library doesn't know",
        ));
    }
    // SAFETY: no more than a `T` is copied, and any bits make one.
    unsafe {
        (&raw mut value)
            .cast::<u8>()
            .copy_from(known.as_ptr(), known.len())
    };
    Ok(value)
}

/// Fills the caller's struct, but for its size. Fields that we lack become 0.
pub(crate) unsafe fn write<T: Growable>(to: *mut T, value: &T) -> Result<(), Failure> {
    let to = required(std::ptr::NonNull::new(to), "the result's pointer")?.as_ptr();
    // SAFETY: the struct starts with its size, and has that many bytes.
    unsafe {
        let size = checked_size(to.cast::<usize>().read())?;
        to.cast::<u8>().write_bytes(0, size);
        (to.cast::<u8>()).copy_from(std::ptr::from_ref(value).cast(), size.min(size_of::<T>()));
        to.cast::<usize>().write(size);
    }
    Ok(())
}

pub(crate) fn known_flags(flags: u64, known: u64) -> Result<u64, Failure> {
    match flags & !known {
        0 => Ok(flags),
        unknown => Err(Failure::invalid(format!("unknown flags {unknown:#x}"))),
    }
}

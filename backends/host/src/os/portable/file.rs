//! Files, through the standard library alone. It has no call for holes or for the cache.

use crate::lock;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::mem::MaybeUninit;
use std::path::Path;
use std::sync::Mutex;

#[cfg(unix)]
use std::os::unix::fs::FileExt;
#[cfg(windows)]
use std::os::windows::fs::FileExt;

/// An empty, private file, which lasts only while it is open.
pub(crate) fn create_scratch(dir: &Path) -> io::Result<File> {
    tempfile::tempfile_in(dir)
}

/// Looks first, since opening a pipe would wait for a writer.
pub(crate) fn open_read_only(path: &Path) -> io::Result<File> {
    match fs::metadata(path)?.is_file() {
        true => File::open(path),
        false => Err(ErrorKind::IsADirectory.into()),
    }
}

pub(crate) fn disk_size(_file: &File) -> Option<u64> {
    None
}

/// Lengthens the file to hold a range. NTFS takes the space now, and APFS when it is written.
pub(crate) fn secure(file: &File, offset: u64, len: u64) -> io::Result<()> {
    // Or a thread that saw an old length could cut off another's range.
    static GROWING: Mutex<()> = Mutex::new(());
    let _alone = lock(&GROWING);
    match offset.saturating_add(len) {
        end if end > i64::MAX as u64 => Err(ErrorKind::FileTooLarge.into()),
        end if end > file.metadata()?.len() => file.set_len(end),
        _ => Ok(()),
    }
}

pub(crate) fn punch(_file: &File, _offset: u64, _len: u64) -> io::Result<()> {
    Ok(())
}

/// Calls `step` with the count of bytes so far, until it has moved `len` in all.
fn in_steps(
    len: usize,
    at_end: ErrorKind,
    mut step: impl FnMut(usize) -> io::Result<usize>,
) -> io::Result<()> {
    let mut done = 0;
    while done < len {
        match step(done) {
            Ok(0) => return Err(at_end.into()),
            Ok(count) => done += count,
            Err(error) if error.kind() == ErrorKind::Interrupted => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// Fills all of `out`, or fails with [`ErrorKind::UnexpectedEof`] or the system's error.
pub(crate) fn read_at(file: &File, offset: u64, out: &mut [MaybeUninit<u8>]) -> io::Result<()> {
    #[cfg(unix)]
    let read = File::read_at;
    #[cfg(windows)]
    let read = File::seek_read;
    out.fill(MaybeUninit::new(0));
    // SAFETY: the layouts agree, and every byte now has a value.
    let out = unsafe { &mut *(out as *mut [MaybeUninit<u8>] as *mut [u8]) };
    in_steps(out.len(), ErrorKind::UnexpectedEof, |done| {
        read(file, &mut out[done..], offset + done as u64)
    })
}

pub(crate) fn write_at(file: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
    #[cfg(unix)]
    let write = File::write_at;
    #[cfg(windows)]
    let write = File::seek_write;
    in_steps(bytes.len(), ErrorKind::WriteZero, |done| {
        write(file, &bytes[done..], offset + done as u64)
    })
}

pub(crate) fn prefetch(_file: &File, _offset: u64, _len: u64) -> io::Result<()> {
    Ok(())
}

pub(crate) fn drop_cache(_file: &File) -> io::Result<()> {
    Ok(())
}

//! Linux's calls on files.

use rustix::fs::{self, Advice, FallocateFlags, Mode, OFlags};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{Resource, getrlimit};
use std::fs::File;
use std::io;
use std::mem::MaybeUninit;
use std::num::NonZeroU64;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

/// An empty, private file with no name, which lasts only while it is open.
pub(crate) fn create_scratch(dir: &Path) -> io::Result<File> {
    let file = tempfile::tempfile_in(dir)?;
    fs::fchmod(&file, Mode::RUSR | Mode::WUSR)?;
    Ok(file)
}

/// Doesn't wait for a writer if the path is a pipe.
pub(crate) fn open_read_only(path: &Path) -> io::Result<File> {
    let flags = OFlags::RDONLY | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
    let file = retry_on_intr(|| fs::open(path, flags, Mode::empty()))?;
    // open(2) warns that reads of a regular file may come to honour the flag.
    fs::fcntl_setfl(&file, OFlags::empty())?;
    Ok(file.into())
}

/// A path to an open file that has no name.
pub(crate) fn path_of(file: &File) -> PathBuf {
    format!("/proc/{}/fd/{}", std::process::id(), file.as_raw_fd()).into()
}

/// The size of the file's whole file system, if it tells.
pub(crate) fn disk_size(file: &File) -> Option<u64> {
    let disk = fs::fstatvfs(file).ok()?;
    Some(disk.f_blocks.saturating_mul(disk.f_frsize)).filter(|&size| size > 0)
}

/// Takes disk space for a range that is not empty, and lengthens the file to hold it.
pub(crate) fn secure(file: &File, offset: u64, len: u64) -> io::Result<()> {
    // Past its limit on file size, the kernel would kill the process.
    let limit = getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX);
    if offset.saturating_add(len) > limit.min(i64::MAX as u64) {
        return Err(Errno::FBIG.into());
    }
    // ext4 fills the disk before it refuses, and other programs would see that.
    if let Ok(disk) = fs::fstatvfs(file)
        && disk.f_blocks > 0
        && len > disk.f_bfree.saturating_mul(disk.f_frsize)
    {
        return Err(Errno::NOSPC.into());
    }
    Ok(despite_signals(offset, len, |offset, len| {
        fs::fallocate(file, FallocateFlags::empty(), offset, len)
    })?)
}

/// Covers a range with calls that get shorter while they are interrupted. tmpfs undoes
/// an interrupted `fallocate`, so under a profiler's timer a long one would never end.
fn despite_signals(
    offset: u64,
    len: u64,
    mut call: impl FnMut(u64, u64) -> Result<(), Errno>,
) -> Result<(), Errno> {
    const LEAST_STEP: u64 = 64 << 10;
    let (mut done, mut step) = (0, len);
    while done < len {
        step = step.min(len - done);
        match call(offset + done, step) {
            Ok(()) => done += step,
            Err(Errno::INTR) => step = (step / 2).max(LEAST_STEP),
            Err(error) => return Err(error),
        }
    }
    Ok(())
}

/// Gives a range's disk space back, and drops its unwritten pages.
pub(crate) fn punch(file: &File, offset: u64, len: u64) -> io::Result<()> {
    let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
    Ok(retry_on_intr(|| fs::fallocate(file, flags, offset, len))?)
}

/// Fills all of `out`, or fails with [`io::ErrorKind::UnexpectedEof`] or the system's error.
pub(crate) fn read_at(
    file: &File,
    mut offset: u64,
    mut out: &mut [MaybeUninit<u8>],
) -> io::Result<()> {
    while !out.is_empty() {
        let count = retry_on_intr(|| Ok(rustix::io::pread(file, &mut *out, offset)?.0.len()))?;
        if count == 0 {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        offset += count as u64;
        out = &mut out[count..];
    }
    Ok(())
}

pub(crate) fn write_at(file: &File, offset: u64, bytes: &[u8]) -> io::Result<()> {
    file.write_all_at(bytes, offset)
}

/// Starts to read a range into the page cache.
pub(crate) fn prefetch(file: &File, offset: u64, len: u64) -> io::Result<()> {
    // The kernel reads no more than the device's read-ahead window for one call.
    const STEP: u64 = 128 << 10;
    for at in (offset..offset + len).step_by(STEP as usize) {
        fs::fadvise(
            file,
            at,
            NonZeroU64::new(STEP.min(offset + len - at)),
            Advice::WillNeed,
        )?;
    }
    Ok(())
}

/// Drops the file's clean pages from the page cache.
pub(crate) fn drop_cache(file: &File) -> io::Result<()> {
    Ok(fs::fadvise(file, 0, None, Advice::DontNeed)?)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn space_is_secured_though_every_long_call_is_interrupted() {
        let (start, len) = (4096, (100 << 20) + 1);
        let (mut secured_to, mut interruptions) = (start, 0);
        let result = despite_signals(start, len, |offset, len| {
            assert!(offset == secured_to && interruptions < 20);
            if len > 1 << 20 {
                interruptions += 1;
                return Err(Errno::INTR);
            }
            secured_to += len;
            Ok(())
        });
        assert_eq!((result, secured_to), (Ok(()), start + len));
    }
}

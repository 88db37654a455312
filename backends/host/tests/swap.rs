//! Swap files, swap spaces and weight files, on a healthy disk and a failing one.
#![cfg(target_os = "linux")]

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::sync::{Arc, mpsc};
use std::thread;
use stowmem_core::backend::{Copies, HostAccess, RawStream};
use stowmem_core::{Backend, Error, Growing, Heap, KIB, MIB, Pool, Request};
use stowmem_host::{
    IoCall, SwapBuffer, SwapError, SwapErrorKind as Kind, SwapFile, SwapSpace, WeightFile,
};

type Outcome = Result<(), Box<dyn std::error::Error>>;
type Getter = fn(&SwapFile, u64, u64) -> Result<SwapBuffer, SwapError>;
const DIR: &str = env!("CARGO_TARGET_TMPDIR");
const BY_READ_AND_BY_MMAP: [Getter; 2] = [SwapFile::get, SwapFile::map];

fn noise(seed: u64, len: u64) -> Vec<u8> {
    let mut bytes = vec![0; len as usize];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

fn kind<T>(result: Result<T, SwapError>) -> Option<Kind> {
    result.err().map(|error| error.kind())
}

fn reopen(path: impl AsRef<Path>) -> File {
    File::options().read(true).write(true).open(path).unwrap()
}

/// A hook that fails the `nth` call, and a count of the calls that it saw.
fn failing(
    nth: u32,
    lasting: bool,
) -> (
    impl Fn(IoCall) -> io::Result<()> + Send + Sync,
    Arc<AtomicU32>,
) {
    let calls = Arc::new(AtomicU32::new(0));
    let seen = calls.clone();
    let hook = move |_| match seen.fetch_add(1, Relaxed) {
        call if call == nth || (lasting && call > nth) => Err(io::Error::other("injected")),
        _ => Ok(()),
    };
    (hook, calls)
}

#[test]
fn a_scratch_file_is_private_nameless_secured_and_zero() -> Outcome {
    let dir = tempfile::tempdir_in(DIR)?;
    let (file, twin) = (SwapFile::create(&dir, MIB + 1)?, SwapFile::create(&dir, 1)?);
    twin.write_at(0, b"x")?;
    let metadata = fs::metadata(file.path())?;
    assert_eq!(
        (metadata.mode() & 0o777, metadata.nlink(), metadata.len()),
        (0o600, 0, MIB + 1)
    );
    assert!(metadata.blocks() * 512 > MIB, "the file is not sparse");
    assert_eq!((fs::read_dir(&dir)?.count(), file.dir()), (0, dir.path()));
    assert!(file.get(0, file.len())?.iter().all(|&byte| byte == 0));

    // A buffer keeps the file open, and the last to go closes it.
    let path = file.path();
    let is_open = || {
        fs::read_link(&path).is_ok_and(|target| target.starts_with(fs::canonicalize(&dir).unwrap()))
    };
    let buffer = file.map(0, 1)?;
    drop(file);
    assert!(is_open());
    buffer.put()?;
    assert!(!is_open());
    Ok(())
}

#[test]
fn a_bad_directory_or_length_is_named() {
    let error = SwapFile::create(Path::new(DIR).join("no\nsuch"), 1).unwrap_err();
    assert_eq!(error.io_error().unwrap().kind(), io::ErrorKind::NotFound);
    assert!(error.to_string().contains("no\\nsuch"), "{error}");
    assert!(Error::from(error).to_string().contains("no such file"));
    for len in [1 << 60, u64::MAX] {
        assert_eq!(kind(SwapFile::create(DIR, len)), Some(Kind::DiskFull));
    }
    assert!(
        SwapFile::create(DIR, 0)
            .unwrap()
            .map(0, 0)
            .unwrap()
            .is_empty()
    );
}

#[test]
fn any_range_can_be_put_back_or_discarded() -> Outcome {
    const LEN: u64 = 20_001;
    let file = SwapFile::create(DIR, LEN)?;
    let mut model = vec![0; LEN as usize];
    let mut rng = fastrand::Rng::with_seed(3);
    for round in 0..400 {
        let offset = rng.u64(..=LEN);
        let len = rng.u64(..=LEN - offset);
        let expected = &mut model[offset as usize..][..len as usize];
        let mut buffer = BY_READ_AND_BY_MMAP[rng.usize(..2)](&file, offset, len)?;
        assert!(*buffer == *expected && buffer.offset() == offset);
        let changed = noise(round, len / 3);
        buffer[..changed.len()].copy_from_slice(&changed);
        if rng.bool() {
            expected.copy_from_slice(&buffer);
            buffer.put()?;
        }
    }
    let mut whole = vec![1; LEN as usize];
    file.read_at(0, &mut whole)?;
    assert!(whole == model);
    Ok(())
}

#[test]
fn the_first_read_and_the_last_write_can_be_skipped() -> Outcome {
    let file = SwapFile::create(DIR, 8)?;
    file.write_at(0, b"original")?;
    let (tell, calls) = mpsc::channel();
    file.intercept(move |call| tell.send(call).map_err(io::Error::other));
    let blank = file.get_blank(0, 4)?;
    assert_eq!(*blank, [0; 4]);
    drop(blank);
    assert_eq!(calls.try_iter().collect::<Vec<_>>(), [IoCall::Map]);
    file.get_blank(4, 4)?.put()?;
    assert_eq!(&*file.get(0, 8)?, b"orig\0\0\0\0");
    Ok(())
}

#[test]
fn threads_load_and_unload_neighbouring_ranges_without_mixing_them() -> Outcome {
    const PART: u64 = 3001;
    let file = SwapFile::create(DIR, 8 * PART)?;
    let workers = (0..8).map(|part| {
        let file = file.clone();
        thread::spawn(move || {
            let get = BY_READ_AND_BY_MMAP[part as usize % 2];
            for round in 0..100 {
                let mut buffer = get(&file, part * PART, PART).unwrap();
                assert!(round == 0 || *buffer == noise(part * 100 + round - 1, PART));
                buffer.copy_from_slice(&noise(part * 100 + round, PART));
                buffer.put().unwrap();
            }
            file.prefetch(part * PART, PART).unwrap();
            get(&file, part * PART, PART).unwrap()
        })
    });
    for (part, worker) in (0..).zip(workers.collect::<Vec<_>>()) {
        assert!(*worker.join().unwrap() == noise(part * 100 + 99, PART));
    }
    Ok(())
}

#[test]
fn mapped_bytes_never_change_under_their_holder() -> Outcome {
    let file = SwapFile::create(DIR, 100)?;
    let (first, second) = (file.map(10, 10)?, file.map(19, 5)?);
    assert_eq!(kind(file.write_at(9, b"ab")), Some(Kind::InUse));
    assert_eq!(kind(file.write_at(23, b"ab")), Some(Kind::InUse));
    file.write_at(9, b"a")?;
    file.write_at(24, b"a")?;
    assert_eq!(
        file.get(10, 1)?.put().unwrap_err().error.kind(),
        Kind::InUse
    );
    let refused = first.put().unwrap_err();
    drop(second);
    refused.value.put()?;
    file.write_at(9, b"ab")?;

    let (tell, told) = mpsc::channel();
    let same = file.clone();
    file.intercept(move |call| {
        if call == IoCall::Write {
            tell.send(kind(same.map(50, 1))).unwrap();
        }
        Ok(())
    });
    file.write_at(50, b"a")?;
    file.intercept(|_| Ok(()));
    assert_eq!(
        told.recv()?,
        Some(Kind::InUse),
        "a range can't be mapped in mid-write"
    );
    Ok(())
}

#[test]
fn every_range_is_checked() -> Outcome {
    let named = tempfile::NamedTempFile::new_in(DIR)?;
    fs::write(&named, [0; 30])?;
    let (file, extent) = (
        SwapFile::create(DIR, 10)?,
        SwapSpace::create(DIR)?.alloc(10)?,
    );
    let weights = WeightFile::open(&named)?.slice(5, 10)?;
    let checksum = extent.write_checked(8, &[0; 2])?;
    for offset in [9, 11, 1 << 63, u64::MAX] {
        let out = &mut [0; 2];
        let kinds = [
            kind(file.read_at(offset, out)),
            kind(file.write_at(offset, out)),
            kind(file.get(offset, 2)),
            kind(file.get_blank(offset, 2)),
            kind(file.map(offset, 2)),
            kind(file.prefetch(offset, 2)),
            kind(extent.write_checked(offset, out)),
            kind(extent.read_checked(offset, out, checksum)),
            kind(weights.read_at(offset, out)),
            kind(weights.get(offset, 2)),
            kind(weights.prefetch(offset, 2)),
            kind(weights.table([(0, 1), (offset, 2)])),
            // SAFETY: nothing changes the file.
            kind(unsafe { weights.map(offset, 2) }),
        ];
        for kind in kinds {
            let named = matches!(kind, Some(Kind::OutOfBounds { offset: at, len: 2, available: 10, .. }) if at == offset);
            assert!(named, "{kind:?} at {offset}");
        }
    }
    assert!(matches!(
        kind(extent.read_checked(0, &mut [0; 3], checksum)),
        Some(Kind::Refused(_))
    ));
    assert_eq!(fs::metadata(file.path())?.len(), 10);
    Ok(())
}

#[test]
fn a_weight_file_is_never_created_changed_or_removed() -> Outcome {
    let dir = tempfile::tempdir_in(DIR)?;
    let (path, pipe) = (dir.path().join("weights"), dir.path().join("pipe"));
    assert_eq!(WeightFile::open(&path).unwrap_err().path(), path);
    assert!(!path.exists());
    rustix::fs::mkfifoat(rustix::fs::CWD, &pipe, rustix::fs::Mode::RWXU)?;
    assert_eq!(
        [kind(WeightFile::open(&dir)), kind(WeightFile::open(&pipe))],
        [Some(Kind::NotAFile); 2]
    );

    let bytes = noise(4, 10_000);
    fs::write(&path, &bytes)?;
    let entries = [(0, 10), (4095, 5000), (10_000, 0)];
    for (tensor, (offset, len)) in WeightFile::open(&path)?
        .table(entries)?
        .into_iter()
        .zip(entries)
    {
        tensor.prefetch(0, len)?;
        // SAFETY: nothing changes the file.
        for mut copy in [tensor.get(0, len)?, unsafe { tensor.map(0, len)? }] {
            assert!(*copy == bytes[offset as usize..][..len as usize]);
            copy.fill(0);
        }
    }
    assert!(fs::read(&path)? == bytes);
    Ok(())
}

#[test]
fn truncation_is_an_error_and_never_a_signal() -> Outcome {
    let named = tempfile::NamedTempFile::new_in(DIR)?;
    fs::write(&named, noise(5, 64 * KIB))?;
    let (weights, file, space) = (
        WeightFile::open(&named)?,
        SwapFile::create(DIR, 64 * KIB)?,
        SwapSpace::create(DIR)?,
    );
    let (extent, mut bytes) = (space.alloc(64 * KIB)?, noise(6, 64 * KIB));
    let checksum = extent.write_checked(0, &bytes)?;
    for path in [named.path(), &file.path(), &space.path()] {
        reopen(path).set_len(100)?;
    }
    let kinds = [
        kind(weights.read_at(0, &mut bytes)),
        // SAFETY: nothing changes the file from here on.
        kind(unsafe { weights.map(0, 101) }),
        kind(file.get(0, 101)),
        kind(file.map(8192, 1)),
        kind(extent.read_checked(0, &mut bytes, checksum)),
    ];
    assert_eq!(kinds, [Some(Kind::Truncated); 5]);
    // A later extent makes the file long again, with zeros where the data was.
    let _later = space.alloc(1)?;
    assert_eq!(
        kind(extent.read_checked(0, &mut bytes, checksum)),
        Some(Kind::Damaged)
    );
    Ok(())
}

#[test]
fn one_flipped_bit_anywhere_is_reported() -> Outcome {
    const LEN: u64 = 600 * KIB + 7;
    let (space, bytes) = (SwapSpace::create(DIR)?, noise(7, LEN));
    let (extent, raw) = (space.alloc(LEN)?, reopen(space.path()));
    let checksum = extent.write_checked(0, &bytes)?;
    let mut out = vec![0; LEN as usize];
    for at in [0, 256 * KIB - 1, 256 * KIB, LEN - 1] {
        raw.write_all_at(&[bytes[at as usize] ^ 0x10], at)?;
        let error = extent.read_checked(0, &mut out, checksum).unwrap_err();
        assert_eq!(error.kind(), Kind::Damaged);
        assert!(Error::from(error).to_string().contains("checksum"));
        raw.write_all_at(&[bytes[at as usize]], at)?;
    }
    space.flush()?;
    extent.prefetch()?;
    extent.read_checked(0, &mut out, checksum)?;
    assert!(out == bytes);
    Ok(())
}

#[test]
fn a_failed_call_leaks_no_space_and_a_retry_works() -> Outcome {
    let bytes = noise(8, 600 * KIB);
    let space = SwapSpace::with_capacity(DIR, 640 * KIB)?;
    let round_trip = || -> Result<bool, SwapError> {
        let (extent, mut out) = (space.alloc(600 * KIB)?, vec![0; bytes.len()]);
        extent.read_checked(0, &mut out, extent.write_checked(0, &bytes)?)?;
        Ok(out == bytes)
    };
    // One call secures the space, three write and three read.
    for (nth, lasting) in (0..=7).flat_map(|nth| [(nth, false), (nth, true)]) {
        let (hook, calls) = failing(nth, lasting);
        space.intercept(hook);
        assert_eq!(kind(round_trip()), (nth < 7).then_some(Kind::Io));
        assert_eq!(calls.load(Relaxed), (nth + 1).min(7));
        assert_eq!(
            (space.held_bytes(), fs::metadata(space.path())?.len()),
            (0, 0)
        );
        space.intercept(|_| Ok(()));
        assert!(round_trip()?);
    }

    let file = SwapFile::create(DIR, 4)?;
    for get in BY_READ_AND_BY_MMAP {
        file.write_at(0, b"old!")?;
        let mut buffer = get(&file, 0, 4)?;
        buffer.copy_from_slice(b"new!");
        file.intercept(failing(0, false).0);
        buffer.put().unwrap_err().value.put()?;
        file.intercept(failing(0, false).0);
        assert_eq!(kind(get(&file, 0, 4)), Some(Kind::Io));
        assert_eq!(&*get(&file, 0, 4)?, b"new!");
    }
    Ok(())
}

#[test]
fn the_capacity_is_exact_however_scattered_the_free_space() -> Outcome {
    let space = SwapSpace::with_capacity(DIR, MIB)?;
    let mut extents = (0..16)
        .map(|_| space.alloc(64 * KIB).map(Some))
        .collect::<Result<Vec<_>, _>>()?;
    assert!(matches!(
        kind(space.alloc(1)),
        Some(Kind::Refused(Error::DeviceFull { .. }))
    ));
    extents
        .iter_mut()
        .step_by(2)
        .for_each(|extent| *extent = None);
    assert!(
        fs::metadata(space.path())?.blocks() * 512 < 600 * KIB,
        "holes go back to the disk"
    );
    let _half = space.alloc(MIB / 2)?;
    for space in [
        space,
        SwapSpace::create(DIR)?,
        SwapSpace::with_capacity(DIR, u64::MAX)?,
        SwapSpace::with_capacity(DIR, 0)?,
    ] {
        let held = space.held_bytes();
        assert!(
            [0, 1 << 62, u64::MAX]
                .iter()
                .all(|&len| space.alloc(len).is_err())
        );
        assert!(space.acquire(Request::new(1).align(1 << 63)).is_err());
        assert_eq!(space.held_bytes(), held);
    }
    Ok(())
}

#[test]
fn the_files_size_levels_off_under_churn_from_many_threads() -> Outcome {
    const MOST_LIVE: u64 = 4 * 10 * 64 * KIB;
    let space = SwapSpace::create(DIR)?;
    let churn = |seed| {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (pattern, mut live) = (noise(seed, 128 * KIB), Vec::new());
        for _ in 0..400 {
            let bytes = &pattern[rng.usize(..64 << 10)..][..rng.usize(1..64 << 10)];
            let extent = space.alloc(bytes.len() as u64).unwrap();
            live.push((extent.write_checked(0, bytes).unwrap(), extent, bytes));
            if live.len() == 10 {
                let (checksum, extent, bytes) = live.swap_remove(rng.usize(..10));
                let mut out = vec![0; bytes.len()];
                extent.read_checked(0, &mut out, checksum).unwrap();
                assert!(out == bytes);
            }
            assert!(fs::metadata(space.path()).unwrap().len() <= MOST_LIVE);
        }
    };
    thread::scope(|scope| (0..4).for_each(|seed| drop(scope.spawn(move || churn(seed)))));
    let metadata = fs::metadata(space.path())?;
    assert_eq!(
        (space.held_bytes(), metadata.len(), metadata.blocks()),
        (0, 0, 0)
    );
    Ok(())
}

#[test]
fn a_pool_allocates_in_a_file() -> Outcome {
    let space = SwapSpace::with_capacity(DIR, 16 * MIB)?;
    let mut pool = Pool::new(Heap::<Growing>::new(), space.clone());
    let (a, b) = (
        pool.alloc(Request::new(3 * MIB).align(MIB))?,
        pool.alloc(100_000)?,
    );
    assert_eq!(a.address() % MIB, 0);
    let (stream, mut out) = (RawStream::DEFAULT, vec![0; 100_000]);
    // SAFETY: every range lies in a live block.
    unsafe {
        space.fill(stream, a.address(), b'.', 99_999)?;
        space
            .pointer(a.address())
            .copy_from(std::ptr::NonNull::from(b"by mmap").cast(), 7);
        space.upload(stream, a.address() + 7, b"!".as_ptr(), 1)?;
        space.copy(stream, b.address(), a.address(), 100_000)?;
        space.download(stream, out.as_mut_ptr(), b.address(), 100_000)?;
    }
    assert!(out.starts_with(b"by mmap!.") && out.ends_with(b".\0"));
    assert!(
        fs::read(space.path())?
            .windows(8)
            .any(|window| window == b"by mmap!")
    );
    assert!(pool.alloc(14 * MIB).unwrap_err().is_out_of_memory());
    drop(pool);
    assert_eq!(fs::metadata(space.path())?.len(), 0);
    Ok(())
}

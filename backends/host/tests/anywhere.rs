//! What the host and its files promise on every system. The other files but `streams` need Linux.

use std::io::Write;
use stowmem_core::{Backend, MIB};
use stowmem_host::{Host, SwapErrorKind, SwapFile, SwapSpace, WeightFile};
use stowmem_testkit::{check_backend, contract};

type Outcome = Result<(), Box<dyn std::error::Error>>;

fn noise(seed: u64, len: u64) -> Vec<u8> {
    let mut bytes = vec![0; len as usize];
    fastrand::Rng::with_seed(seed).fill(&mut bytes);
    bytes
}

#[test]
fn the_host_and_a_swap_space_keep_the_contract() -> Outcome {
    let host = Host::builder().capacity(64 * MIB).build()?;
    let space = SwapSpace::with_capacity(std::env::temp_dir(), 64 * MIB)?;
    for backend in [&host as &(dyn Backend + Sync), &space] {
        check_backend(backend)?;
        contract::check_shared(backend)?;
    }
    assert_eq!((host.held_bytes(), space.held_bytes()), (0, 0));
    assert!(
        Host::new()
            .acquire((1 << 62).into())
            .is_err_and(|it| it.is_out_of_memory())
    );
    Ok(())
}

#[test]
fn extents_keep_their_bytes_while_other_threads_grow_and_shrink_the_file() -> Outcome {
    let dir = tempfile::tempdir()?;
    let space = SwapSpace::create(&dir)?;
    let churn = |seed| {
        let bytes = noise(seed, 1 + fastrand::Rng::with_seed(seed).u64(..300_000));
        let extent = space.alloc(bytes.len() as u64).unwrap();
        let checksum = extent.write_checked(0, &bytes).unwrap();
        let mut found = vec![0; bytes.len()];
        extent.read_checked(0, &mut found, checksum).unwrap();
        assert!(found == bytes);
    };
    std::thread::scope(|scope| {
        for thread in 0..4 {
            scope.spawn(move || (0..20).for_each(|round| churn(thread * 20 + round)));
        }
    });
    space.flush()?;
    drop(space);
    assert_eq!(std::fs::read_dir(&dir)?.count(), 0);
    Ok(())
}

#[test]
fn a_mapped_range_at_any_offset_is_put_back_or_discarded() -> Outcome {
    let (file, bytes) = (
        SwapFile::create(std::env::temp_dir(), MIB)?,
        noise(1, 70_001),
    );
    let mut buffer = file.map(69_999, 70_001)?;
    assert!(buffer.iter().all(|&byte| byte == 0));
    buffer.copy_from_slice(&bytes);
    buffer.put()?;
    file.map(69_999, 5)?.fill(0);
    assert!(*file.get(69_999, 70_001)? == bytes);
    assert!(
        SwapFile::create(std::env::temp_dir(), u64::MAX)
            .is_err_and(|it| it.kind() == SwapErrorKind::DiskFull)
    );
    Ok(())
}

#[test]
fn a_weight_file_is_read_and_mapped_and_its_faults_are_named() -> Outcome {
    let (mut named, bytes) = (tempfile::NamedTempFile::new()?, noise(2, 200_000));
    named.write_all(&bytes)?;
    let weights = WeightFile::open(named.path())?;
    assert!(*weights.get(3, 150_000)? == bytes[3..150_003]);
    // SAFETY: the file is not changed until the mapping has gone.
    assert!(*unsafe { weights.map(70_001, 99) }? == bytes[70_001..70_100]);
    named.as_file().set_len(10)?;
    assert_eq!(
        weights.get(0, 11).unwrap_err().kind(),
        SwapErrorKind::Truncated
    );
    assert_eq!(
        WeightFile::open(std::env::temp_dir()).unwrap_err().kind(),
        SwapErrorKind::NotAFile
    );
    Ok(())
}

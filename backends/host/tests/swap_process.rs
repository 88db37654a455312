//! Faults that need a process of their own: each test runs itself again as a child.
#![cfg(target_os = "linux")]

use std::io::{BufRead, BufReader, Read};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs, io, thread};
use stowmem_core::backend::HostAccess;
use stowmem_core::{Backend, Error, MIB};
use stowmem_host::{Host, SwapErrorKind, SwapFile, SwapSpace};

type Outcome = Result<(), Box<dyn std::error::Error>>;
const CHILD_DIR: &str = "STOWMEM_TEST_CHILD_DIR";

fn child_dir() -> Option<PathBuf> {
    env::var_os(CHILD_DIR).map(PathBuf::from)
}

/// Makes `command` run the current test in `dir`, once the shell has run `setup`.
fn rerun(mut command: Command, setup: &str, dir: &Path) -> io::Result<Command> {
    let test = thread::current().name().unwrap().to_owned();
    command.args(["sh", "-c", &format!("{setup} && exec \"$@\""), "sh"]);
    command
        .arg(env::current_exe()?)
        .args(["--exact", &test, "--nocapture"])
        .env(CHILD_DIR, dir);
    Ok(command)
}

fn assert_passes(mut child: Command) -> Outcome {
    let output = child.output()?;
    assert!(
        output.status.success() && String::from_utf8_lossy(&output.stdout).contains("1 passed"),
        "{output:?}"
    );
    Ok(())
}

/// There is room for 4 MiB in `dir`, and no more.
fn runs_out_cleanly(dir: &Path) -> Outcome {
    let error = SwapFile::create(dir, 5 * MIB).unwrap_err();
    assert_eq!(error.kind(), SwapErrorKind::DiskFull);
    assert!(Error::from(error).to_string().contains("disk is full"));

    let (file, space) = (SwapFile::create(dir, MIB)?, SwapSpace::create(dir)?);
    let (extent, region) = (space.alloc(MIB)?, space.acquire(MIB.into())?);
    let rest: Vec<_> = (0..9).map_while(|_| space.alloc(MIB).ok()).collect();
    assert_eq!(
        space.alloc(MIB).unwrap_err().kind(),
        SwapErrorKind::DiskFull
    );
    assert!(matches!(
        space.acquire(MIB.into()),
        Err(Error::DeviceFull { .. })
    ));
    assert_eq!(space.held_bytes(), (2 + rest.len() as u64) * MIB);

    // All that was promised can still be written, by either route.
    let mut buffer = file.map(0, MIB)?;
    buffer.fill(1);
    let checksum = extent.write_checked(0, &buffer)?;
    extent.read_checked(0, &mut buffer, checksum)?;
    buffer.put()?;
    // SAFETY: the region is ours.
    unsafe { space.pointer(region.address).write_bytes(2, MIB as usize) };

    drop(extent);
    assert_eq!(space.alloc(MIB)?.len(), MIB);
    Ok(())
}

#[test]
fn a_really_full_disk_is_an_error_and_never_sigbus() -> Outcome {
    if let Some(dir) = child_dir() {
        return runs_out_cleanly(&dir);
    }
    let dir = tempfile::tempdir()?;
    let mount = format!("mount -t tmpfs -o size=4m tmpfs \"${CHILD_DIR}\"");
    let in_own_namespace = || {
        let mut unshare = Command::new("unshare");
        unshare.args(["--map-root-user", "--mount"]);
        unshare
    };
    let probe = in_own_namespace()
        .args(["sh", "-c", &mount])
        .env(CHILD_DIR, dir.path())
        .output();
    if !probe.is_ok_and(|probe| probe.status.success()) {
        // Straight to the stream, which the test harness does not hide.
        io::Write::write_all(
            &mut io::stderr(),
            b"SKIPPED the full-disk test: can't mount a private tmpfs\n",
        )?;
        return Ok(());
    }
    assert_passes(rerun(in_own_namespace(), &mount, dir.path())?)
}

#[test]
fn a_limit_on_file_size_is_an_error_and_never_sigxfsz() -> Outcome {
    match child_dir() {
        Some(dir) => runs_out_cleanly(&dir),
        None => assert_passes(rerun(
            Command::new("env"),
            "ulimit -f 8192",
            &env::temp_dir(),
        )?),
    }
}

#[test]
fn a_space_fits_under_a_limit_on_addresses_and_leaves_some() -> Outcome {
    let Some(dir) = child_dir() else {
        let limit = "ulimit -v 1048576";
        return assert_passes(rerun(Command::new("env"), limit, &env::temp_dir())?);
    };
    let space = SwapSpace::create(dir)?;
    assert_eq!(space.alloc(MIB)?.len(), MIB);
    Host::new().acquire((400 * MIB).into())?;
    Ok(())
}

#[test]
fn a_forked_child_leaves_its_parents_files_alone() -> Outcome {
    let Some(dir) = child_dir() else {
        return assert_passes(rerun(Command::new("env"), "true", &env::temp_dir())?);
    };
    let (file, space) = (SwapFile::create(&dir, 4)?, SwapSpace::create(&dir)?);
    let extent = space.alloc(4)?;
    let checksum = extent.write_checked(0, b"kept")?;
    // SAFETY: the only other thread is the harness's, which is waiting for this one.
    let child = unsafe { libc::fork() };
    if child == 0 {
        let refused = [
            file.write_at(0, b"lost").is_err(),
            extent.write_checked(0, b"lost").is_err(),
            space.alloc(4).is_err(),
        ];
        drop(extent);
        // SAFETY: it only ends the process.
        unsafe { libc::_exit(i32::from(refused != [true; 3])) };
    }
    let mut status = -1;
    // SAFETY: it only writes the status.
    assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
    extent.read_checked(0, &mut [0; 4], checksum)?;
    assert_eq!((status, &*file.get(0, 4)?), (0, &[0; 4][..]));
    Ok(())
}

#[test]
fn nothing_is_left_after_kill_9_whatever_the_umask() -> Outcome {
    if let Some(dir) = child_dir() {
        let (file, space) = (SwapFile::create(&dir, MIB)?, SwapSpace::create(&dir)?);
        let _extent = space.alloc(MIB)?;
        println!(
            "\nopen {}\nopen {}",
            file.path().display(),
            space.path().display()
        );
        io::stdin().read_to_end(&mut Vec::new())?;
        return Ok(());
    }
    let dir = tempfile::tempdir()?;
    let mut child = rerun(Command::new("env"), "umask 0", dir.path())?
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()?;
    let lines = BufReader::new(child.stdout.as_mut().unwrap())
        .lines()
        .map_while(Result::ok);
    let paths: Vec<_> = lines
        .filter_map(|line| line.strip_prefix("open ").map(PathBuf::from))
        .take(2)
        .collect();
    assert_eq!(paths.len(), 2);
    for path in &paths {
        use std::os::unix::fs::MetadataExt;
        let metadata = fs::metadata(path)?;
        assert_eq!(
            (metadata.len(), metadata.mode() & 0o777, metadata.nlink()),
            (MIB, 0o600, 0)
        );
    }
    child.kill()?;
    assert!(!child.wait()?.success());
    assert_eq!(fs::read_dir(&dir)?.count(), 0);
    assert!(paths.iter().all(|path| !path.exists()));
    Ok(())
}

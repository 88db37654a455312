//! Runs the command in a folder of its own.

#![allow(dead_code, reason = "each test file uses its own share")]

use serde_json::Value;
use std::{fs, process::Command};

pub struct Ran {
    pub status: i32,
    pub out: String,
    pub err: String,
    pub page: String,
}

impl Ran {
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.out).unwrap_or_else(|_| panic!("{}{}", self.out, self.err))
    }

    #[track_caller]
    pub fn says(&self, text: &str) -> &Self {
        assert!(self.out.contains(text), "{}{}", self.out, self.err);
        self
    }
}

/// `stowmem ARGS trace`.
pub fn stowmem(args: &str, trace: impl AsRef<[u8]>) -> Ran {
    stowmem_on(args, &[("trace", trace)])
}

/// `stowmem ARGS NAME...`, for files of (name, contents).
pub fn stowmem_on(args: &str, files: &[(&str, impl AsRef<[u8]>)]) -> Ran {
    let folder = tempfile::tempdir().unwrap();
    let mut command = Command::new(env!("CARGO_BIN_EXE_stowmem"));
    command.current_dir(&folder).args(args.split(' '));
    for (name, contents) in files {
        let path = folder.path().join(name);
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, contents).unwrap();
        command.arg(name);
    }
    let output = command.output().unwrap();
    Ran {
        status: output.status.code().unwrap(),
        out: String::from_utf8(output.stdout).unwrap(),
        err: String::from_utf8(output.stderr).unwrap(),
        page: fs::read_to_string(folder.path().join("report.html")).unwrap_or_default(),
    }
}

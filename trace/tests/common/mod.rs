//! Fixtures: a small log, and a pickler for snapshots.

#![allow(dead_code, reason = "each test file uses its own share")]

use std::io::Write;

pub const HEADER: &str = "Thread,Time,Action,Pointer,Size,Stream";

/// Five events on two streams, with a peak of 3,072 bytes.
pub const LOG: &str = "Thread,Time,Action,Pointer,Size,Stream
7,10:00:00.000001,allocate,0x7f00a000,1024,0x0
7,10:00:00.000002,allocate,0x7f00b000,2048,0x55d0
7,10:00:00.000003,free,0x7f00a000,1024,0x0
7,10:00:00.000004,allocate,0x7f00a000,512,0x0
7,10:00:00.000009,free,0x7f00b000,2048,0x55d0
";

pub fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    encoder.write_all(bytes).unwrap();
    encoder.finish().unwrap()
}

pub fn zstd(bytes: &[u8]) -> Vec<u8> {
    ruzstd::encoding::compress_to_vec(bytes, ruzstd::encoding::CompressionLevel::Fastest)
}

/// The opcodes that build one Python value.
#[derive(Clone)]
pub struct Py(pub Vec<u8>);

impl Py {
    pub fn pickle(self) -> Vec<u8> {
        [b"\x80\x04", &self.0[..], b"."].concat()
    }
}

impl From<u64> for Py {
    fn from(number: u64) -> Self {
        Self([b"\x8a\x09", &number.to_le_bytes()[..], b"\0"].concat())
    }
}

impl From<&str> for Py {
    fn from(text: &str) -> Self {
        Self(
            [
                b"X",
                &(text.len() as u32).to_le_bytes()[..],
                text.as_bytes(),
            ]
            .concat(),
        )
    }
}

pub fn list(items: impl IntoIterator<Item = Py>) -> Py {
    let items: Vec<u8> = items.into_iter().flat_map(|item| item.0).collect();
    Py([b"](", &items[..], b"e"].concat())
}

pub fn dict(pairs: impl IntoIterator<Item = (&'static str, Py)>) -> Py {
    let pairs = pairs
        .into_iter()
        .map(|(key, value)| [Py::from(key).0, value.0].concat());
    Py([b"}(", &pairs.flatten().collect::<Vec<u8>>()[..], b"u"].concat())
}

pub fn frames(frames: &[(&str, &str)]) -> Py {
    list(frames.iter().map(|&(file, name)| {
        dict([
            ("filename", file.into()),
            ("name", name.into()),
            ("line", 7.into()),
        ])
    }))
}

pub fn entry(action: &str, address: u64, size: u64) -> Py {
    let stack = [
        ("??", "torch::unwind::unwind()"),
        ("/lib/torch/nn/linear.py", "forward"),
        ("/src/app/train.py", "step"),
    ];
    dict([
        ("action", action.into()),
        (
            if action == "oom" {
                "device_free"
            } else {
                "addr"
            },
            address.into(),
        ),
        ("size", size.into()),
        ("stream", 0.into()),
        ("frames", frames(&stack)),
    ])
}

/// A segment whose blocks are (size, requested size); a request of 0 is a free block.
pub fn segment(device: u64, address: u64, blocks: &[(u64, u64)]) -> Py {
    let block = |&(size, requested): &(u64, u64)| {
        let state = if requested == 0 {
            "inactive"
        } else {
            "active_allocated"
        };
        dict([
            ("size", size.into()),
            ("requested_size", requested.into()),
            ("state", state.into()),
        ])
    };
    dict([
        ("device", device.into()),
        ("address", address.into()),
        (
            "total_size",
            blocks.iter().map(|block| block.0).sum::<u64>().into(),
        ),
        ("stream", 0.into()),
        ("blocks", list(blocks.iter().map(block))),
    ])
}

pub fn snapshot(segments: Vec<Py>, traces: Vec<Vec<Py>>) -> Vec<u8> {
    let traces = list(traces.into_iter().map(list));
    dict([("segments", list(segments)), ("device_traces", traces)]).pickle()
}

//! The objects behind checked handles, on the host backend or one in C, with every kind of bad handle.
//!
//! Of each memory's contents the model knows the first byte and the last, which are equal.

mod actions;
mod calls;
mod misuse;
mod questions;

use super::*;
use calls::*;
use std::ffi::CString;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

const WEIGHT: u8 = 0x77;
const WEIGHTS_BYTES: u64 = 5000;
const BUDGET_BYTES: u64 = MIB;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Kind {
    Plain,
    Piece,
    Sparse,
    ReadPin,
    WritePin,
    Spillable,
    Weights,
    Pending,
    Scratch,
    Event,
    Reservation,
    GraphPool,
    Graph,
    Announced,
}

const BUFFERS: &[Kind] = &[
    Kind::Plain,
    Kind::Piece,
    Kind::Sparse,
    Kind::ReadPin,
    Kind::WritePin,
];

#[derive(Clone, Copy)]
struct Object {
    handle: Handle,
    kind: Kind,
    /// Its place in [`World::contents`], which pins share with their buffer and a graph with its target.
    memory: usize,
    /// What a graph writes.
    byte: u8,
}

#[derive(Clone, Copy, Default)]
struct Contents {
    len: u64,
    byte: Option<u8>,
    /// What a spillable buffer holds once it is discarded.
    first_byte: u8,
    is_sparse: bool,
    is_unbacked: bool,
}

struct World {
    device: Handle,
    streams: [Handle; 2],
    /// That of another device.
    foreign_stream: Handle,
    budget: Handle,
    weights_path: CString,
    caller: Box<Caller>,
    is_custom: bool,
    /// Whether a wait has timed out, whose worker may still be evicting buffers for it.
    may_be_moving: bool,
    objects: Vec<Object>,
    closed: Vec<Handle>,
    contents: Vec<Contents>,
    counts: Counts,
}

impl Kind {
    fn close(self) -> unsafe extern "C" fn(Handle) -> i32 {
        match self {
            Self::Spillable => stowmem_spillable_close,
            Self::Weights => stowmem_weights_close,
            Self::Pending => stowmem_pending_close,
            Self::Scratch => stowmem_scratch_close,
            Self::Event => stowmem_event_close,
            Self::Reservation => stowmem_reservation_close,
            Self::GraphPool => stowmem_graph_pool_close,
            Self::Graph => stowmem_graph_close,
            Self::Announced => stowmem_capture_close,
            _ => stowmem_buffer_close,
        }
    }
}

fn c_path(path: &std::path::Path) -> CString {
    CString::new(path.as_os_str().as_encoded_bytes()).unwrap()
}

pub(super) fn run(script: &[u8]) -> Counts {
    static RUNS: AtomicU64 = AtomicU64::new(0);
    let ([_, _, _, backend], steps) = steps(script);
    let name = format!(
        "stowmem-weights-{}-{}",
        std::process::id(),
        RUNS.fetch_add(1, Relaxed)
    );
    let (dir, is_custom) = (c_path(&std::env::temp_dir()), backend % 4 == 3);
    let weights = std::env::temp_dir().join(name);
    std::fs::write(&weights, [WEIGHT; WEIGHTS_BYTES as usize]).unwrap();

    let caller = Box::<Caller>::default();
    let table = caller.backend();
    let mut options = [
        96,
        BACKEND_HOST,
        0,
        LIMIT / 2,
        0,
        0,
        0,
        0,
        MIB,
        dir.as_ptr() as u64,
        0,
        0,
    ];
    let foreign = open(|out| unsafe { stowmem_device_open(options.as_ptr(), out) });
    if is_custom {
        (options[1], options[8], options[11]) = (4, 0, table.as_ptr() as u64);
    }
    let device = open(|out| unsafe { stowmem_device_open(options.as_ptr(), out) });
    let stream = |device| open(|out| unsafe { stowmem_stream_create(device, 0, out) });
    let mut world = World {
        device,
        streams: [stream(device), stream(device)],
        foreign_stream: stream(foreign),
        budget: open(|out| unsafe {
            stowmem_budget_create(c"b".as_ptr(), BUDGET_BYTES, null_mut(), out)
        }),
        weights_path: c_path(&weights),
        caller,
        is_custom,
        may_be_moving: false,
        objects: Vec::new(),
        closed: Vec::new(),
        contents: vec![Contents::default()],
        counts: Counts::new(),
    };
    *world.caller.stream.lock().unwrap() = world.streams[0] as usize;
    let context = (&raw const *world.caller).cast();
    let status = unsafe { stowmem_device_set_shortage_handler(device, handler, context) };
    expect(status, &[OK]);
    steps.iter().for_each(|&step| world.step(step));
    std::fs::remove_file(weights).unwrap();
    expect(unsafe { stowmem_device_close(foreign) }, &[OK]);
    world.finish()
}

impl World {
    /// Closes the spillable buffers last, once there is room to read each one.
    fn finish(mut self) -> Counts {
        self.caller.calls_until_failure.store(0, Relaxed);
        self.objects
            .sort_by_key(|object| object.kind == Kind::Spillable);
        while let Some(&object) = self.objects.first() {
            if object.kind == Kind::Spillable {
                let pin = open(|out| unsafe {
                    stowmem_spillable_pin(object.handle, self.streams[0], 0, out)
                });
                self.check(
                    Object {
                        handle: pin,
                        ..object
                    },
                    0,
                );
                expect(unsafe { stowmem_buffer_close(pin) }, &[OK]);
            }
            self.close(object);
        }
        *self.caller.stream.lock().unwrap() = 0;
        for stream in [self.streams[0], self.streams[1], self.foreign_stream] {
            expect(unsafe { stowmem_stream_close(stream) }, &[OK]);
        }
        // A worker lets go of its buffer, and so of the device, just after it has told of its move.
        let patience = std::time::Instant::now() + std::time::Duration::from_secs(60);
        let wait_for = |is_done: &dyn Fn() -> bool| {
            while !is_done() {
                assert!(std::time::Instant::now() < patience, "memory was lost");
                std::thread::yield_now();
            }
        };
        wait_for(&|| self.used_bytes() == 0);
        expect(unsafe { stowmem_budget_close(self.budget) }, &[OK]);
        wait_for(&|| unsafe { stowmem_device_close(self.device) } == OK);
        wait_for(&|| self.caller.held_bytes.load(Relaxed) == 0);
        self.counts.add(
            "calls from a callback",
            self.caller.refused_calls.load(Relaxed),
        );
        self.counts
    }

    fn used_bytes(&self) -> u64 {
        figures::<3>(|out| unsafe { stowmem_budget_get_stats(self.budget, out) })[2]
    }

    fn pick(&self, kinds: &[Kind], nth: u8) -> Option<Object> {
        let all: Vec<_> = (self.objects.iter().filter(|it| kinds.contains(&it.kind))).collect();
        Some(*all[usize::from(nth).checked_rem(all.len())?])
    }

    fn has(&self, kind: Kind, memory: usize) -> bool {
        (self.objects.iter()).any(|object| (object.kind, object.memory) == (kind, memory))
    }

    fn new_memory(&mut self, len: u64, byte: Option<u8>) -> usize {
        self.contents.push(Contents {
            len,
            byte,
            ..Contents::default()
        });
        self.contents.len() - 1
    }

    /// Checks the status of a call that may run out of memory, and tells whether it succeeded.
    #[track_caller]
    fn served(&mut self, status: i32, others: &[i32]) -> bool {
        let lacks: &[_] = if self.is_custom {
            &[UNSUPPORTED, SYSTEM]
        } else {
            &[]
        };
        expect(
            status,
            &[&[OK, OUT_OF_MEMORY, OVER_LIMIT], lacks, others].concat(),
        );
        self.may_be_moving |= status == TIMED_OUT;
        self.counts.add("backend faults", status == SYSTEM);
        status == OK
    }

    /// As [`World::served`], for a call that makes an object.
    #[track_caller]
    fn make(
        &mut self,
        kind: Kind,
        memory: usize,
        others: &[i32],
        call: impl FnOnce(&mut Handle) -> i32,
    ) -> Option<Object> {
        let mut handle = self.device;
        let is_made = self.served(call(&mut handle), others);
        assert_eq!(is_made, !handle.is_null());
        is_made.then(|| self.keep(handle, kind, memory))
    }

    fn keep(&mut self, handle: Handle, kind: Kind, memory: usize) -> Object {
        assert!(!self.closed.contains(&handle));
        let object = Object {
            handle,
            kind,
            memory,
            byte: 0,
        };
        self.objects.push(object);
        object
    }

    fn forget(&mut self, object: Object) {
        self.objects.retain(|it| it.handle != object.handle);
        self.closed.push(object.handle);
    }

    fn close(&mut self, object: Object) {
        if BUFFERS.contains(&object.kind) {
            self.check(object, 1);
        }
        expect(unsafe { object.kind.close()(object.handle) }, &[OK]);
        self.forget(object);
    }

    /// Reads a buffer's first byte through the host's pointer, and its last by a download.
    fn check(&mut self, buffer: Object, stream: usize) {
        let Contents { len, byte, .. } = self.contents[buffer.memory];
        let [_, _, bytes] = figures(|out| unsafe { stowmem_buffer_get_info(buffer.handle, out) });
        assert_eq!(bytes, len);
        let Some(byte) = byte else { return };
        let (mut first, mut last) = (null(), !byte);
        unsafe {
            expect(
                stowmem_host_reads(Range(buffer.handle, 0, 1), &mut first),
                &[OK],
            );
            let end = Range(buffer.handle, len - 1, REST);
            expect(
                stowmem_stream_download(self.streams[stream], &mut last, end),
                &[OK],
            );
            assert_eq!([*first, last], [byte; 2], "in a {:?}", buffer.kind);
        }
        self.counts.add("contents checked", true);
    }
}

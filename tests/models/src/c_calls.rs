//! The C calls on the host backend, declared as `stowmem.h` has them, with good and bad arguments.
#![allow(
    clippy::undocumented_unsafe_blocks,
    reason = "every pointer passed is null or valid, and only live memory is touched"
)]

mod conf;
mod handles;
mod plan;

use crate::{Counts, Target, overlap, random_script, size, steps};
use std::ffi::{CStr, c_char, c_void};
use std::ptr::{null, null_mut};
use std::sync::{Mutex, MutexGuard, PoisonError};
use stowmem::MIB;

type Handle = *mut c_void;
/// Every struct is whole words, the first of which is its size.
type Words = *const u64;

unsafe extern "C" {
    fn stowmem_budget_create(name: *const c_char, limit: u64, up: Handle, out: &mut Handle) -> i32;
    fn stowmem_budget_close(budget: Handle) -> i32;
    fn stowmem_budget_set_limit(budget: Handle, limit: u64) -> i32;
    fn stowmem_budget_get_stats(budget: Handle, out: *mut u64) -> i32;
    fn stowmem_device_open(options: Words, out: &mut Handle) -> i32;
    fn stowmem_device_close(device: Handle) -> i32;
    fn stowmem_device_trim(device: Handle, target: u64, released: *mut u64) -> i32;
    fn stowmem_device_get_stats(device: Handle, out: *mut u64) -> i32;
    fn stowmem_stream_create(device: Handle, priority: i32, out: &mut Handle) -> i32;
    fn stowmem_stream_close(stream: Handle) -> i32;
    fn stowmem_stream_synchronize(stream: Handle) -> i32;
    fn stowmem_stream_alloc(stream: Handle, bytes: usize, request: Words, out: &mut u64) -> i32;
    fn stowmem_stream_free(stream: Handle, address: u64, bytes: usize) -> i32;
    fn stowmem_record_use(device: Handle, address: u64, stream: Handle) -> i32;
    fn stowmem_stream_borrow(device: Handle, raw: Handle, out: &mut Handle) -> i32;
    fn stowmem_stream_get_raw(stream: Handle, out: &mut Handle) -> i32;
    fn stowmem_plugin_device(ordinal: i32, out: &mut Handle) -> i32;
    fn stowmem_malloc(bytes: usize, ordinal: i32, raw: Handle) -> u64;
    fn stowmem_malloc_with(bytes: usize, ordinal: i32, raw: Handle, request: Words) -> u64;
    fn stowmem_calloc(count: usize, size: usize, ordinal: i32, raw: Handle) -> u64;
    fn stowmem_realloc(address: u64, bytes: usize, ordinal: i32, raw: Handle) -> u64;
    fn stowmem_stream_realloc(
        stream: Handle,
        address: &mut u64,
        bytes: usize,
        request: Words,
    ) -> i32;
    fn stowmem_free(address: u64, bytes: usize, ordinal: i32, raw: Handle);
    fn stowmem_clear_error();
    fn stowmem_last_status() -> i32;
    fn stowmem_last_error() -> *const c_char;
}

const OK: i32 = 0;
const INVALID_ARGUMENT: i32 = 1;
const OUT_OF_MEMORY: i32 = 2;
const OVER_LIMIT: i32 = 3;
const WOULD_BLOCK: i32 = 4;
const UNKNOWN_POINTER: i32 = 5;
const UNSUPPORTED: i32 = 7;
const NO_SLACK: u8 = 2;
const BACKEND_HOST: u64 = 3;
const ZEROED: u64 = 1;
const NEVER_BLOCK: u64 = 4;
const LIMIT: u64 = 16 * MIB;

/// Devices, streams, budgets and memory by address, from C: by handles, through
/// `stowmem_malloc`, and with the settings of `STOWMEM_CONF`. Then every other kind of handle.
pub static C_CALLS: Target = Target {
    run,
    seed: random_script,
};

struct Live {
    address: u64,
    len: u64,
    byte: u8,
    charged: bool,
}

struct World {
    device: Handle,
    /// Whether it is the device of `stowmem_malloc`.
    is_plugin: bool,
    /// Whether this step goes through `stowmem_malloc` and `stowmem_free`.
    by_ordinal: bool,
    streams: [Handle; 3],
    budget: Handle,
    limit: u64,
    live: Vec<Live>,
    /// The address that was freed last.
    freed: u64,
    counts: Counts,
}

#[track_caller]
fn expect(status: i32, allowed: &[i32]) {
    let message = unsafe { CStr::from_ptr(stowmem_last_error()) };
    assert!(allowed.contains(&status), "{status}: {message:?}");
    assert!(status == OK || (unsafe { stowmem_last_status() } == status && !message.is_empty()));
}

fn open(make: impl FnOnce(&mut Handle) -> i32) -> Handle {
    let mut handle = null_mut();
    expect(make(&mut handle), &[OK]);
    handle
}

fn figures<const N: usize>(get: impl FnOnce(*mut u64) -> i32) -> [u64; N] {
    let mut words = [8 * N as u64; N];
    expect(get(words.as_mut_ptr()), &[OK]);
    words
}

/// The device of `stowmem_malloc` lasts as long as the process, so runs take turns at it.
fn take_plugin() -> MutexGuard<'static, ()> {
    static TURN: Mutex<()> = Mutex::new(());
    let turn = TURN.lock().unwrap_or_else(PoisonError::into_inner);
    let conf = format!("backend=host,limit={LIMIT}");
    if std::env::var("STOWMEM_CONF").as_ref() != Ok(&conf) {
        // The models' other threads reach the environment only through `std`, which locks it.
        unsafe { std::env::set_var("STOWMEM_CONF", conf) };
    }
    turn
}

fn raw(stream: Handle) -> Handle {
    open(|out| unsafe { stowmem_stream_get_raw(stream, out) })
}

/// The status of a call that returns none.
fn status_of(call: impl FnOnce()) -> i32 {
    unsafe { stowmem_clear_error() };
    call();
    unsafe { stowmem_last_status() }
}

fn run(script: &[u8]) -> Counts {
    let ([flags, slack, family, _], steps) = steps(script);
    let slack = if flags & NO_SLACK == 0 { slack } else { 0 };
    let tuning = u64::from(flags % 4) | u64::from(slack) << 32;
    let options = [32, BACKEND_HOST, tuning, LIMIT];
    let plugin = (family % 2 == 1).then(take_plugin);
    let device = open(|out| match plugin {
        Some(_) => unsafe { stowmem_plugin_device(0, out) },
        None => unsafe { stowmem_device_open(options.as_ptr(), out) },
    });
    let mut world = World {
        device,
        is_plugin: plugin.is_some(),
        by_ordinal: false,
        streams: [
            open(|out| unsafe { stowmem_stream_borrow(device, null_mut(), out) }),
            open(|out| unsafe { stowmem_stream_create(device, 0, out) }),
            open(|out| unsafe { stowmem_stream_create(device, 0, out) }),
        ],
        budget: open(|out| unsafe { stowmem_budget_create(c"b".as_ptr(), MIB, null_mut(), out) }),
        limit: MIB,
        live: Vec::new(),
        freed: 256,
        counts: conf::run(script),
    };
    world.counts.merge(&handles::run(script));
    world.counts.merge(&plan::run(script));
    for &step in steps {
        world.step(step);
        world.compare();
    }
    let stream = world.streams[0];
    while !world.live.is_empty() {
        world.free(stream, 0, 0);
    }
    let mut all = 0;
    unsafe {
        expect(
            stowmem_stream_alloc(stream, LIMIT as _, null(), &mut all),
            &[OK],
        );
        expect(stowmem_stream_free(stream, all, 0), &[OK]);
        expect(stowmem_device_trim(device, 0, null_mut()), &[OK]);
        expect(stowmem_device_close(device), &[OK]);
        (world.streams.iter()).for_each(|&stream| expect(stowmem_stream_close(stream), &[OK]));
        expect(stowmem_budget_close(world.budget), &[OK]);
    }
    world.counts
}

impl Live {
    fn ends(&self) -> [*mut u8; 2] {
        [self.address, self.address + self.len - 1].map(|address| address as *mut u8)
    }
}

impl World {
    fn step(&mut self, [kind, a, b, c]: [u8; 4]) {
        let (device, at) = (self.device, usize::from(kind / 16 % 3));
        let stream = self.streams[at];
        self.by_ordinal = self.is_plugin && kind < 192;
        let chosen = usize::from(a).checked_rem(self.live.len());
        match (kind % 16, chosen) {
            (6, Some(index)) => self.realloc(stream, index, size(LIMIT / 2, b)),
            (0..=6, _) => self.alloc(stream, size(LIMIT / 2, a), b, c),
            (7..=10, Some(index)) => {
                let hint = [self.live[index].len, 0, u64::MAX, size(LIMIT, c)];
                self.free(stream, index, hint[usize::from(b % 4)]);
            }
            (11, Some(index)) => {
                let address = self.live[index].address;
                expect(
                    unsafe { stowmem_record_use(device, address, stream) },
                    &[OK],
                );
                let closing = if self.is_plugin { OK } else { INVALID_ARGUMENT };
                expect(unsafe { stowmem_device_close(device) }, &[closing]);
            }
            (12, _) => self.misuse(stream, a, b),
            (13, _) => {
                let target = size(LIMIT, a);
                let status = unsafe { stowmem_device_trim(device, target, null_mut()) };
                expect(status, &[OK]);
            }
            (14, _) => {
                self.limit = size(LIMIT, a);
                let status = unsafe { stowmem_budget_set_limit(self.budget, self.limit) };
                expect(status, &[OK]);
            }
            (15, _) if a < 64 => {
                expect(unsafe { stowmem_stream_close(stream) }, &[OK]);
                let priority = i32::from(b as i8) << (c % 25);
                self.streams[at] =
                    open(|out| unsafe { stowmem_stream_create(device, priority, out) });
            }
            _ => {}
        }
    }

    fn call_alloc(&self, stream: Handle, len: u64, request: Option<&[u64]>) -> (i32, u64) {
        let (len, words, mut address) = (len as usize, request.map_or(null(), <[_]>::as_ptr), 1);
        let status = match (self.by_ordinal, request) {
            (false, _) => unsafe { stowmem_stream_alloc(stream, len, words, &mut address) },
            (true, None) if len < 4096 && len % 2 == 1 => status_of(|| {
                address = unsafe { stowmem_calloc(len, 1, 0, raw(stream)) };
                assert!(address == 0 || unsafe { *(address as *const u8).add(len - 1) } == 0);
            }),
            (true, None) => status_of(|| address = unsafe { stowmem_malloc(len, 0, raw(stream)) }),
            (true, Some(_)) => {
                status_of(|| address = unsafe { stowmem_malloc_with(len, 0, raw(stream), words) })
            }
        };
        assert_eq!(status == OK, address != 0);
        (status, address)
    }

    fn call_free(&self, stream: Handle, address: u64, hint: u64) -> i32 {
        match self.by_ordinal {
            false => unsafe { stowmem_stream_free(stream, address, hint as _) },
            true => status_of(|| unsafe { stowmem_free(address, hint as _, 0, raw(stream)) }),
        }
    }

    fn charges(&self) -> u64 {
        let charged = self.live.iter().filter(|live| live.charged);
        charged.map(|live| live.len.next_multiple_of(256)).sum()
    }

    fn alloc(&mut self, stream: Handle, len: u64, how: u8, byte: u8) {
        let mut request = [40, 0, 0, 0, 0];
        match how % 8 {
            // Zeroing commits every page, which is slow.
            0 if len > MIB / 8 => request[1] = u64::from(how / 8 % 8) & !ZEROED,
            0 => request[1] = u64::from(how / 8 % 8),
            1 => request[2] = 1 << (how / 8 % 23),
            2 => request[3] = c"tag".as_ptr() as u64,
            3 => request[4] = self.budget as u64,
            _ => {}
        }
        let [_, flags, align, _, budget] = request;
        let charged = budget != 0;
        let (status, address) = self.call_alloc(stream, len, (how % 8 < 4).then_some(&request));
        if charged && self.charges() + len.next_multiple_of(256) > self.limit {
            return expect(status, &[OVER_LIMIT]);
        }
        if status != OK {
            let hasty = [OK, WOULD_BLOCK][usize::from(flags & NEVER_BLOCK != 0)];
            expect(status, &[OVER_LIMIT, hasty]);
            assert!(!self.live.is_empty() || status == WOULD_BLOCK);
            return self.counts.add("exhaustion", true);
        }
        assert_eq!(address % align.max(256), 0);
        assert!(self.is_free(address, len));
        let live = Live {
            address,
            len,
            byte,
            charged,
        };
        expect(unsafe { stowmem_stream_synchronize(stream) }, &[OK]);
        for end in live.ends() {
            assert!(flags & ZEROED == 0 || unsafe { *end } == 0);
            unsafe { *end = byte };
        }
        self.counts.add("allocations", true);
        self.counts.add("stowmem_malloc", self.by_ordinal);
        self.live.push(live);
    }

    /// The host looks at once, with no wait of its own.
    fn realloc(&mut self, stream: Handle, index: usize, len: u64) {
        let mut live = self.live.remove(index);
        let mut address = live.address;
        let status =
            match self.by_ordinal {
                false => unsafe { stowmem_stream_realloc(stream, &mut address, len as _, null()) },
                true => status_of(|| {
                    match unsafe { stowmem_realloc(address, len as _, 0, raw(stream)) } {
                        0 => {}
                        moved => address = moved,
                    }
                }),
            };
        expect(status, &[OK, OVER_LIMIT]);
        assert!(status == OK || address == live.address && len > live.len);
        self.counts
            .add("reallocations that moved", address != live.address);
        live.address = address;
        if status == OK {
            let kept = if len < live.len { 1 } else { 2 };
            assert!(
                live.ends()[..kept]
                    .iter()
                    .all(|&end| unsafe { *end } == live.byte)
            );
            live.len = len;
            unsafe { *live.ends()[1] = live.byte };
        }
        assert!(self.is_free(address, live.len));
        self.live.push(live);
    }

    fn is_free(&self, address: u64, len: u64) -> bool {
        let range = address..address + len;
        (self.live.iter()).all(|live| !overlap(&range, &(live.address..live.address + live.len)))
    }

    fn free(&mut self, stream: Handle, index: usize, hint: u64) {
        let live = self.live.remove(index);
        assert_eq!(live.ends().map(|end| unsafe { *end }), [live.byte; 2]);
        self.freed = live.address;
        expect(self.call_free(stream, self.freed, hint), &[OK]);
    }

    fn misuse(&mut self, stream: Handle, which: u8, detail: u8) {
        let alloc =
            |stream, bytes, request: [u64; 6]| self.call_alloc(stream, bytes, Some(&request)).0;
        let (detail, invalid) = (u64::from(detail), [INVALID_ARGUMENT]);
        let tagged = |tag: &CStr| alloc(stream, 1, [40, 0, 0, tag.as_ptr() as u64, 0, 0]);
        let too_much = [OUT_OF_MEMORY, OVER_LIMIT];
        match which % 10 {
            0 if self.by_ordinal => {
                let ordinal = [-1, 64, i32::MIN, i32::MAX][detail as usize % 4];
                let malloc = || assert_eq!(unsafe { stowmem_malloc(1, ordinal, null_mut()) }, 0);
                expect(status_of(malloc), &invalid);
                expect(self.call_free(stream, 0, detail), &[OK]);
            }
            0 => expect(alloc(null_mut(), 1, [8; 6]), &invalid),
            1 => expect(alloc(stream, 1, [detail * 8 + 1; 6]), &invalid),
            2 => expect(alloc(stream, 1, [48, 0, 0, 0, 0, 1]), &invalid),
            3 => expect(
                alloc(stream, 1, [16, 16 << (detail % 60), 0, 0, 0, 0]),
                &invalid,
            ),
            4 => expect(
                alloc(stream, 1, [24, 0, 3 << (detail % 63), 0, 0, 0]),
                &invalid,
            ),
            5 => expect(tagged(c"\xff"), &invalid),
            6 => expect(
                tagged(c"a tag of one byte more than the forty-seven kept"),
                &invalid,
            ),
            7 => expect(alloc(stream, u64::MAX >> (detail % 39), [8; 6]), &too_much),
            _ => {
                let address = self.freed + detail / 128 * detail;
                // `stowmem_free` prints each of these, so it is given few.
                self.by_ordinal &= detail % 16 == 0;
                if self.live.iter().all(|live| live.address != address) {
                    expect(self.call_free(stream, address, detail), &[UNKNOWN_POINTER]);
                    let status = unsafe { stowmem_record_use(self.device, address, stream) };
                    expect(status, &[UNKNOWN_POINTER]);
                    let status =
                        unsafe { stowmem_stream_realloc(stream, &mut { address }, 1, null()) };
                    expect(status, &[UNKNOWN_POINTER]);
                }
            }
        }
        self.counts.add("misuse", true);
    }

    fn compare(&self) {
        let [_, buffers, requested, out, cached, waiting, idle, held] =
            figures(|out| unsafe { stowmem_device_get_stats(self.device, out) });
        let lens = self.live.iter().map(|live| live.len);
        assert_eq!((buffers, requested), (lens.len() as u64, lens.sum()));
        assert!(held == out + cached + waiting + idle && held <= LIMIT);
        let [_, limit, used] = figures(|out| unsafe { stowmem_budget_get_stats(self.budget, out) });
        assert_eq!((limit, used), (self.limit, self.charges()));
    }
}

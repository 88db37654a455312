//! `STOWMEM_CONF`: settings whose meaning is known from how they were made, and any text at all.

use super::*;
use stowmem_capi_rlib::open_with_conf;

/// A unit and its bytes. One that has two readings has none.
const UNITS: [(&str, Option<u128>); 12] = [
    ("", Some(1)),
    ("B", Some(1)),
    ("KiB", Some(1 << 10)),
    (" MiB", Some(1 << 20)),
    ("gib", Some(1 << 30)),
    ("EiB", Some(1 << 60)),
    ("kB", Some(1_000)),
    ("GB", Some(1_000_000_000)),
    ("G", None),
    ("m", None),
    ("%", None),
    ("GiBB", None),
];

/// The other settings, and whether each is sound. Every run has set `backend` already.
const OTHERS: [(&str, &str, bool); 16] = [
    ("slack", "0", true),
    ("slack", "5%", true),
    ("slack", "4294967295", true),
    ("slack", "4294967296", false),
    ("slack", "-1", false),
    ("poison", "true", true),
    ("poison", "false", true),
    ("poison", "", false),
    ("wait_only_when_full", "true", true),
    ("wait_only_when_full", "true=true", false),
    ("peers", "0 + 63", true),
    ("peers", "64", false),
    ("peers", "0+", false),
    ("backend", "host", false),
    ("", "1", false),
    ("límit", "1GiB", false),
];

pub(super) fn run(script: &[u8]) -> Counts {
    let mut counts = Counts::new();
    for settings in steps(script).1.chunks(2).take(32) {
        counts.add("settings that open a device", check(settings));
    }
    let (status, device) = open_host(&String::from_utf8_lossy(script));
    expect(status, &[OK, INVALID_ARGUMENT, UNSUPPORTED]);
    expect(unsafe { stowmem_device_close(device) }, &[OK]);
    counts
}

fn open_host(text: &str) -> (i32, Handle) {
    let mut device = null_mut();
    let status = open_with_conf(&format!("backend=host,{text}"), &mut device);
    assert_eq!(status == OK, !device.is_null());
    (status, device.cast())
}

/// A size in halves of a unit, and its bytes if it is sound. A bare number must be whole.
fn limit(amount: u8, form: u8) -> (String, Option<u64>) {
    let (unit, scale) = UNITS[usize::from(form) % UNITS.len()];
    let halves = u128::from(amount % 16) << [0, 8, 24, 62][usize::from(amount / 64)];
    let text = format!("{}{}{unit}", halves / 2, ["", ".5"][halves as usize % 2]);
    let scale = scale.filter(|_| !unit.is_empty() || halves % 2 == 0);
    let bytes = scale.and_then(|scale| halves.checked_mul(scale)?.div_ceil(2).try_into().ok());
    (text, bytes.filter(|&bytes| bytes > 0))
}

/// Tells whether the settings opened a device.
fn check(settings: &[[u8; 4]]) -> bool {
    let (mut text, mut keys, mut fault) = (String::new(), Vec::new(), None);
    let mut limit_bytes = u64::MAX;
    for &[kind, a, b, spacing] in settings {
        let (key, value, is_sound) = if kind % 2 == 0 {
            let (value, bytes) = limit(a, b);
            limit_bytes = bytes.unwrap_or(0);
            ("limit", value, bytes.is_some())
        } else {
            let (key, value, is_sound) = OTHERS[usize::from(a % 16)];
            (key, value.into(), is_sound)
        };
        let gap = ["", " ", "\t", "\n"][usize::from(spacing % 4)];
        text += &format!("{gap}{key}{gap}={gap}{value}{gap},");
        if !is_sound || keys.contains(&key) {
            fault.get_or_insert(key);
        }
        keys.push(key);
    }
    let (status, device) = open_host(&text);
    let message = unsafe { CStr::from_ptr(stowmem_last_error()) }.to_string_lossy();
    match fault {
        Some(key) => assert!(
            status == INVALID_ARGUMENT
                && message.starts_with("STOWMEM_CONF: ")
                && message.contains(key),
            "{text:?} gave {status}"
        ),
        // Less than a page can hold nothing, and may be refused for that.
        None if limit_bytes < 2 * MIB && status == INVALID_ARGUMENT => {}
        None if keys.contains(&"peers") => expect(status, &[UNSUPPORTED]),
        None => {
            assert_eq!(status, OK, "{text:?}: {message}");
            let [.., limit]: [_; 9] =
                figures(|out| unsafe { stowmem_device_get_stats(device, out) });
            assert_eq!(limit, limit_bytes, "{text:?}");
            let stream = open(|out| unsafe { stowmem_stream_borrow(device, null_mut(), out) });
            let mut address = 0;
            let status = unsafe { stowmem_stream_alloc(stream, 1, null(), &mut address) };
            expect(status, &[if limit < 2 * MIB { OVER_LIMIT } else { OK }]);
            expect(unsafe { stowmem_stream_free(stream, address, 1) }, &[OK]);
            expect(unsafe { stowmem_stream_close(stream) }, &[OK]);
        }
    }
    expect(unsafe { stowmem_device_close(device) }, &[OK]);
    status == OK
}

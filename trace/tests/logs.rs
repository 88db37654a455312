//! RMM logs, as written and as people save them.

mod common;

use common::{HEADER, LOG, gzip, zstd};
use stowmem_trace::{IncidentKind, Op, ReadError, Trace};

fn read(bytes: impl AsRef<[u8]>) -> Result<Trace, ReadError> {
    Trace::read(bytes.as_ref(), "log.csv", None)
}

#[track_caller]
fn reads_as_the_clean_log(bytes: impl AsRef<[u8]>) -> Trace {
    let trace = read(bytes).unwrap();
    let allocate = |slot, size, stream| Op::Allocate { slot, size, stream };
    let free = |slot, size, stream| Op::Free { slot, size, stream };
    assert_eq!(
        trace.ops().collect::<Vec<_>>(),
        [
            allocate(0, 1024, 0),
            allocate(1, 2048, 1),
            free(0, 1024, 0),
            allocate(0, 512, 0),
            free(1, 2048, 1)
        ]
    );
    assert_eq!(
        (trace.peak_live, trace.peak_at, trace.streams),
        (3072, 2, 2)
    );
    assert_eq!(trace.times_us, [0, 1, 2, 3, 8]);
    trace
}

#[track_caller]
fn is_refused(bytes: impl AsRef<[u8]>, line: Option<u64>, cause: &str) {
    let error = read(bytes).unwrap_err();
    assert!(error.cause.contains(cause) && error.line == line, "{error}");
}

fn with_fields(change: impl Fn(&mut Vec<&str>)) -> String {
    let line = |line: &'static str| {
        let mut fields = line.split(',').collect();
        change(&mut fields);
        fields.join(",") + "\n"
    };
    LOG.lines().map(line).collect()
}

#[test]
fn every_version_of_the_log_reads_alike() {
    let decimal_streams = |log: &str| log.replace(",0x0\n", ",0\n").replace("0x55d0", "21968");
    let colon_times = |log: &str| log.replace("00.", "00:");
    let no_thread = with_fields(|fields| _ = fields.remove(0));
    for log in [
        decimal_streams(&colon_times(&no_thread)),
        decimal_streams(&colon_times(LOG)),
        colon_times(LOG),
        LOG.to_owned(),
        LOG.replacen(",0x0\n", ",0\n", 1),
    ] {
        assert_eq!(reads_as_the_clean_log(log).notes, [""; 0]);
    }
}

#[test]
fn files_as_people_save_them_give_the_clean_result() {
    let utf16 = format!("\u{feff}{LOG}")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect::<Vec<u8>>();
    reads_as_the_clean_log(utf16);
    for log in [
        LOG.replace('\n', "\r\n"),
        LOG.replace('\n', "\r"),
        format!("\u{feff}{LOG}"),
        LOG.replace('\n', "\n\n  \n,,,,,\n"),
        LOG.to_uppercase(),
        LOG.to_lowercase(),
        LOG.replace(',', ";"),
        LOG.replace(',', "\t"),
        LOG.replace(',', " , "),
        LOG.replace(",1024,", ",\"1024.0\","),
        LOG.trim_end().to_owned(),
        with_fields(|fields| fields.reverse()),
        with_fields(|fields| fields.insert(3, "\"a, note\"")),
    ] {
        assert_eq!(reads_as_the_clean_log(&log).notes, [""; 0], "{log}");
    }
}

#[test]
fn no_row_is_skipped_in_silence() {
    for (log, note) in [
        (
            format!("Run 7, Tuesday\n\n{LOG}"),
            "above the header: 1, at line 1",
        ),
        (
            format!("{LOG}{HEADER}\n"),
            "repeats of the header: 1, at line 7",
        ),
        (format!("{LOG}7,10:00:01.0,alloc"), "cut off: 1, at line 7"),
        (
            format!("{LOG}7,10:00:01.0,allocate,0x1,5,0x"),
            "cut off: 1, at line 7",
        ),
        (
            format!("{LOG}7,10:00:01.0,alocate,0x1,5,0\n"),
            "\"alocate\": 1, at line 7",
        ),
        (
            format!("{LOG}7,10:00:01.0,free,0x1,5,0\n"),
            "unknown blocks",
        ),
        (format!("{LOG}7,10:00:01.0,allocate,(nil),0,0\n"), "0 bytes"),
    ] {
        let trace = reads_as_the_clean_log(log);
        assert_eq!((trace.skipped_rows, trace.notes.len()), (1, 1));
        assert!(trace.notes[0].contains(note), "{:?}", trace.notes);
    }
}

#[test]
fn a_last_size_that_may_be_cut_short_is_pointed_out() {
    let trace = read("Action,Pointer,Stream,Size\nallocate,0x1,0,10").unwrap();
    assert!(trace.notes[0].contains("may be cut off"));
}

#[test]
fn a_stray_quote_swallows_no_rows_in_silence() {
    let log = "Action,Pointer,Size,Tag\nallocate,1,5,\"a\nallocate,2,5,b";
    is_refused(
        format!("{log}\n"),
        Some(4),
        "a quote on line 2 is never closed",
    );
    let trace = read(format!("{log}\"\n")).unwrap();
    assert!(trace.notes[1].contains("span several lines: 1, at line 2"));
}

#[test]
fn a_tag_that_is_not_utf8_is_pointed_out() {
    let trace = read(b"Action,Pointer,Size,Stream,Tag\nallocate,1,5,0,caf\xE9\n").unwrap();
    assert!(trace.notes[0].contains("not UTF-8"));
}

#[test]
fn bad_rows_are_named_by_line_and_cause() {
    for ending in ["\n", "\r\n", "\r"] {
        for (row, cause) in [
            ("7,1:0:0,allocate,0x1,1.000,0", "Size \"1.000\""),
            ("7,1:0:0,allocate,0x1,-4,0", "Size \"-4\""),
            ("7,1:0:0,allocate,0x1,18446744073709551616,0", "under 2^64"),
            ("7,1:0:0,allocate,0x1,18446744073709551615,0", "add up to"),
            ("7,1:0:0,allocate,0x1,1,024,0", "this row has 7"),
            ("7,1:0:0,allocate,1.4E+14,1,0", "Pointer \"1.4E+14\""),
            ("7,1:0:0,allocate,0x1", "this row has 4"),
            ("7,1:0:0,allocate,0x7f00a000,1,0", "while still live"),
        ] {
            is_refused(
                format!("{LOG}{row}\n").replace('\n', ending),
                Some(7),
                cause,
            );
        }
    }
    is_refused(format!("{LOG}\r\n\n\nx\n"), Some(10), "this row has 1");
    is_refused("", None, "empty");
    is_refused(HEADER, None, "no allocations");
    is_refused(LOG.replace("Size", "Bytes"), Some(1), "no Size column");
    is_refused(LOG.replace("Thread", "size"), Some(1), "two Size columns");
    is_refused(&LOG[HEADER.len()..], Some(1), "no header");
}

#[test]
fn failures_spills_and_tags_are_kept() {
    let trace = read(format!(
        "{HEADER},Tag,Held,Capacity
1,23:59:59.5,allocate,0x10,100,0,\"kv, \"\"cache\"\"\",4096,
1,00:00:00.0,allocate failure,(nil),900,0,logits,4096,950
1,00:00:00.1,spill,0x10,100,0,,4096,
1,00:00:00.5,free,0x10,100,0,,0,
"
    ))
    .unwrap();
    assert_eq!(&*trace.labels[trace.blocks[0].label].name, "kv, \"cache\"");
    let [failure, spill] = trace.incidents[..] else {
        panic!("{:?}", trace.incidents)
    };
    assert_eq!(
        (failure.at, failure.size, failure.live, failure.capacity),
        (1, 900, 100, Some(950))
    );
    assert_eq!(
        (failure.kind, spill.kind),
        (IncidentKind::Failure, IncidentKind::Spill)
    );
    assert_eq!(trace.recorded_peak_reserved(), Some(4096));
    assert_eq!(trace.times_us, [0, 1_000_000]);
}

#[test]
fn a_later_version_may_add_columns_and_actions() {
    let mut rows: Vec<_> = LOG.lines().map(|row| format!("{row},7\n")).collect();
    rows[0] = format!("{HEADER},Budget\n");
    rows.insert(2, "1,,sleep,,,,\n".into());
    let trace = reads_as_the_clean_log(rows.concat());
    assert_eq!(
        trace.notes,
        ["skipped rows with the unknown action \"sleep\": 1, at line 3"]
    );
}

#[test]
fn compressed_logs_read_whole_or_not_at_all() {
    let (first, rest) = LOG.as_bytes().split_at(70);
    for compress in [gzip, zstd] {
        let whole = compress(LOG.as_bytes());
        reads_as_the_clean_log(&whole);
        reads_as_the_clean_log([compress(first), compress(rest)].concat());
        is_refused(&whole[..whole.len() - 9], None, "damaged or cut off");
        let mut wrong = whole.clone();
        *wrong.last_mut().unwrap() ^= 1;
        is_refused(wrong, None, "damaged or cut off");
    }
    reads_as_the_clean_log(
        [
            b"\x50\x2a\x4d\x18\x01\0\0\0?".to_vec(),
            zstd(LOG.as_bytes()),
        ]
        .concat(),
    );
}

#[test]
fn endless_input_is_refused() {
    use std::io::{Read, repeat};
    for (byte, cause) in [(b'\n', "blank lines"), (b'x', "a row"), (b',', "columns")] {
        let error = Trace::read(LOG.as_bytes().chain(repeat(byte)), "", None).unwrap_err();
        assert!(
            error.cause.contains(cause) && error.cause.contains("limit"),
            "{error}"
        );
    }
}

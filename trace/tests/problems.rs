//! Planning problems that must not be misread.

use stowmem_trace::{ReadError, Trace};

fn read(bytes: impl AsRef<[u8]>) -> Result<Trace, ReadError> {
    Trace::read(bytes.as_ref(), "problem.csv", None)
}

#[track_caller]
fn is_refused(bytes: impl AsRef<[u8]>, words: &str) {
    let error = read(bytes).unwrap_err().to_string();
    assert!(error.contains(words), "{error}");
}

#[test]
fn a_stray_quote_drops_no_buffer() {
    let stray = "id,lower,upper,size,note\na,0,2,100,\"big one\nb,0,2,100,";
    for ending in ["\n", "\r\n", "\r"] {
        for (rest, words) in [
            ("", "a quote on line 2 is never closed"),
            ("x\n", "a quote on line 2 is never closed"),
            ("\"x\"\nc,0,2,100,\n", "a quote on line 2 is left open"),
        ] {
            is_refused(format!("{stray}{rest}").replace('\n', ending), words);
        }
    }
}

#[test]
fn a_cell_may_have_several_lines() {
    for ending in ["\n", ""] {
        let text = format!("id,lower,upper,size,note\na,0,2,100,\"big,\n2, or so\"{ending}");
        let trace = read(text).unwrap();
        assert_eq!(trace.problem.len(), 1);
        assert!(trace.notes[0].contains("several lines: 1, at line 2"));
    }
}

#[test]
fn gaps_are_limited_over_all_rows() {
    let row = |id| format!("{id},0,9,8,{}\n", "1-1 ".repeat(250_000));
    let rows: String = (0..4).map(row).collect();
    is_refused(
        format!("id,lower,upper,size,gaps\n{rows}last,0,9,8,1-2\n"),
        "line 6: the file is over the limit of 1000000 gaps",
    );
}

#[test]
fn only_ids_must_be_utf8() {
    let with = |row: &[u8]| [b"id,lower,upper,size,note\n", row].concat();
    for row in [&b"caf\xE9,0,2,8,\n"[..], b"\xCA\xE4\xC8\xEB,0,2,8,\n"] {
        is_refused(with(row), "save the file as UTF-8");
    }
    let trace = read(with(b"caf\xC3\xA9,0,2,8,caf\xE9\n")).unwrap();
    assert_eq!(&*trace.problem[0].id, "café");
}

#[test]
fn a_column_with_a_logs_name_is_ignored_like_any_other() {
    for name in ["action", "Pointer"] {
        let trace = read(format!("id,lower,upper,size,{name}\na,0,2,8,x\n")).unwrap();
        assert_eq!(trace.problem[0].size, 8);
    }
    is_refused("id,lower,size,action\n", "no upper column");
    is_refused("Action,Size\n", "no Pointer column");
}

#[test]
fn an_inclusive_end_before_its_start_is_backward() {
    is_refused("id,start,end,size\na,5,4,100\n", "ends before it starts");
    let trace = read("id,start,end,size,gaps\na,5,5,8,\nb,0,9,8,2-2 5-4\n").unwrap();
    assert_eq!(trace.problem[0].lifetime, 5..6);
    let gaps = trace.problem[1].gaps.iter();
    let times: Vec<_> = gaps.map(|(time, _)| (time.start, time.end)).collect();
    assert_eq!(times, [(2, 3), (5, 4)]);
}

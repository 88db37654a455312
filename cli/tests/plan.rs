//! `stowmem plan`, and planning problems in the other commands, run as a user runs them.

#[path = "../../trace/tests/common/mod.rs"]
mod common;

use common::{HEADER, gzip, zstd};
use serde_json::{Value, json};
use std::{
    fs,
    io::{BufRead, BufReader},
    process::{Command, Output, Stdio},
};
use tempfile::TempDir;

const CHAIN: &str = "id,lower,upper,size\nin,0,2,300\nmid,1,3,100\nout,2,4,200\n";
const CHAIN_PLAN: &str =
    "id,lower,upper,size,offset\nin,0,2,300,0\nmid,1,3,100,300\nout,2,4,200,0\n";

/// A folder that holds `problem.csv`.
struct Folder(TempDir);

impl Folder {
    fn with(problem: impl AsRef<[u8]>) -> Self {
        let folder = Self(tempfile::tempdir().unwrap());
        folder.write("problem.csv", problem);
        folder
    }

    fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), contents).unwrap();
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    fn command(&self, program: &str, args: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.0).args(args.split(' '));
        command
    }

    /// Runs `stowmem ARGS`, and gives what it printed on both outputs.
    fn run(&self, args: &str, status: i32) -> (String, String) {
        let mut command = self.command(env!("CARGO_BIN_EXE_stowmem"), args);
        printed(command.output().unwrap(), status)
    }

    fn json(&self, args: &str, status: i32) -> Value {
        serde_json::from_str(&self.run(&format!("{args} --json"), status).0).unwrap()
    }
}

fn printed(output: Output, status: i32) -> (String, String) {
    let [out, err] = [output.stdout, output.stderr].map(|it| String::from_utf8(it).unwrap());
    assert_eq!(output.status.code(), Some(status), "{out}{err}");
    (out, err)
}

/// Random buffers, whose best plan is far too hard to prove.
fn hard() -> String {
    let mut random = fastrand::Rng::with_seed(5);
    let row = |id| {
        let (lower, size, align) = (
            random.u32(..200),
            random.u32(1..5000),
            64 << random.u32(..4),
        );
        format!(
            "{id},{lower},{},{size},{align}\n",
            lower + random.u32(1..60)
        )
    };
    format!(
        "id,lower,upper,size,alignment\n{}",
        (0..300).map(row).collect::<String>()
    )
}

#[test]
fn a_problem_gives_the_same_plan_however_it_was_saved() {
    let spreadsheet = "\u{feff}Layers\r\n\r\nSize; ID ;Start;End\r\n300.0;in;0;1\r\n\
                       100;\"mid\";1;2\r\nSize;ID;Start;End\r\n200;out;2;3";
    let plain = CHAIN.as_bytes();
    for problem in [plain, &zstd(plain), &gzip(plain), spreadsheet.as_bytes()] {
        let folder = Folder::with(problem);
        let result = folder.json("plan problem.csv -o plan.csv", 0);
        assert_eq!(folder.read("plan.csv"), CHAIN_PLAN);
        for (key, value) in [
            ("format", json!("minimalloc_csv")),
            ("arena_bytes", json!(400)),
            ("lower_bound", json!(400)),
            ("proved_best", json!(true)),
            ("assumes_stream_order", json!(false)),
        ] {
            assert_eq!(result[key], value, "{key}");
        }
    }
}

#[test]
fn every_column_is_obeyed_and_a_plan_reads_back_as_itself() {
    let folder = Folder::with(
        "id,lower,upper,size,alignment,hint,offset,gaps,banks,uses\n\
         =kept,-2,9,64,16,-1,16,6-7@0:8 2-4,0,\n\
         \"guest, one\",2,4,80,1,5,,,,9\n\
         cold,2,4,80,8,-1,-1,,,1\n\
         never,5,5,8,1,-1,,,1,\n",
    );
    let result = folder.json("plan problem.csv --bank 80 --bank 1KiB -o plan.csv", 0);
    assert_eq!(result["bank_bytes"], json!([80, 80]));
    let expected = "id,lower,upper,size,offset,alignment,gaps,bank\n\
                    '=kept,-2,9,64,16,16,2-4 6-7@0:8,0\n\
                    \"guest, one\",2,4,80,0,1,,0\n\
                    cold,2,4,80,0,8,,1\n\
                    never,5,5,8,0,1,,1\n";
    assert_eq!(folder.read("plan.csv"), expected);
    folder.run("plan plan.csv --bank 80 --bank 1KiB -o again.csv", 0);
    assert_eq!(folder.read("again.csv"), expected);
}

#[test]
fn a_plan_keeps_the_alignment_that_an_option_gave() {
    let folder = Folder::with(CHAIN);
    folder.run("plan problem.csv --align 64 -o plan.csv", 0);
    folder.run("plan plan.csv -o plan.h", 0);
    assert!(folder.read("plan.h").contains("PLAN_BANK0_ALIGN 64\n"));
}

#[test]
fn a_very_long_id_is_cut_short_for_people() {
    let folder = Folder::with(CHAIN.replace("mid", &"x".repeat(70_000)));
    folder.write("other.csv", CHAIN);
    for (args, status) in [
        ("plan problem.csv --capacity 10", 1),
        ("diff other.csv problem.csv", 0),
        ("report problem.csv other.csv", 0),
    ] {
        let (out, _) = folder.run(args, status);
        assert!(out.contains("x…") && out.len() < 5000, "{args}");
    }
}

#[test]
fn a_bad_row_is_named() {
    for (rows, words) in [
        ("b,5,4,8,,", ":3: buffer \"b\": its lifetime ends before"),
        ("a,4,5,8,,", ":3: the id \"a\" is repeated: line 2"),
        (",4,5,8,,", ":3: the id is empty"),
        ("b,0,1,18446744073709551616,,", ":3: size \"1844"),
        ("b,0,1,18446744073709551615,,", ":3: the live blocks add up"),
        (
            "b,9,10,9223372036854775807,,",
            "line 3: buffer \"b\": with it, sizes",
        ),
        ("b,0,1.5,8,,", ":3: upper \"1.5\" is not a whole number"),
        ("b,0,1,-8,,", ":3: size \"-8\""),
        ("b,0,1", ":3: the header has 6 fields but this row has 3"),
        ("b,0,9,8,,3:4", ":3: gaps \"3:4\" is not a list"),
        (
            "b,0,9,8,,8-12",
            "line 3: buffer \"b\": a gap is backward, outside",
        ),
        (
            "b,3,9,8,7,",
            "line 3: buffer \"b\": at its fixed offset it overlaps buffer \"a\", of line 2, at moment 3",
        ),
    ] {
        let folder = Folder::with(format!(
            "id,lower,upper,size,offset,gaps\na,0,4,8,0,\n{rows}\n"
        ));
        let (_, err) = folder.run("plan problem.csv -o plan.csv", 2);
        assert!(err.contains(words), "{rows}: {err}");
        assert!(!folder.0.path().join("plan.csv").exists());
    }
    let (_, err) = Folder::with("id,lower,size\n").run("plan problem.csv", 2);
    assert!(err.contains(":1: the header has no upper column"), "{err}");
}

#[test]
fn a_capacity_is_met_or_the_buffers_in_the_way_are_named() {
    let folder = Folder::with(CHAIN);
    assert_eq!(
        folder.json("plan problem.csv --capacity 1x", 0)["fits"],
        true
    );
    let misfit = json!({
        "proved": true, "moment": 1, "banks": [0], "capacity": 399, "live": 400,
        "in_the_way": ["in", "mid"],
    });
    assert_eq!(
        folder.json("plan problem.csv --capacity 399", 1)["misfit"],
        misfit
    );
    let (out, _) = folder.run("plan problem.csv --capacity 399", 1);
    assert!(out.contains("(proved)") && out.contains("buffer in: 300 B, live from 0 to 2"));
    for output in ["problem.csv", "missing/plan.csv", "."] {
        let (_, err) = folder.run(&format!("plan problem.csv -o {output}"), 2);
        assert!(err.contains(output) && folder.read("problem.csv") == CHAIN);
    }
}

#[test]
fn a_run_that_is_timed_or_interrupted_can_be_repeated_by_its_steps() {
    let folder = Folder::with(hard());
    let steps = &folder.json("plan problem.csv --seconds 0.2 -o timed.csv", 0)["steps"];
    folder.run(&format!("plan problem.csv --steps {steps} -o again.csv"), 0);
    assert_eq!(folder.read("timed.csv"), folder.read("again.csv"));

    let args = "plan problem.csv --seconds 600 -o stopped.csv";
    let mut command = folder.command(env!("CARGO_BIN_EXE_stowmem"), args);
    let mut child = (command
        .stdout(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn())
    .unwrap();
    let mut lines = BufReader::new(child.stderr.take().unwrap()).lines();
    assert!(lines.next().unwrap().unwrap().starts_with("planning: "));
    let interrupt = format!("kill -INT {}", child.id());
    assert!(
        Command::new("sh")
            .args(["-c", &interrupt])
            .status()
            .unwrap()
            .success()
    );
    let (out, _) = printed(child.wait_with_output().unwrap(), 0);
    assert!(out.contains("x the lower bound"), "{out}");
    assert_eq!(folder.read("stopped.csv").lines().count(), 301);
}

#[test]
fn a_trace_is_planned_and_says_what_it_assumes_of_streams() {
    let folder = Folder::with(format!(
        "{HEADER}\n1,0:0:0,allocate,0x1,1000,0\n1,0:0:0,allocate,0x2,10,0\n\
         1,0:0:0,free,0x1,1000,0\n1,0:0:0,allocate,0x3,1024,7\n"
    ));
    let (out, err) = folder.run(
        "plan problem.csv -o plan.csv -o plan.h -o plan.rs -o plan.svg",
        0,
    );
    let rows = "id,lower,upper,size,offset,alignment\n\
                0,0,2,1000,0,256\n1,1,4,10,1024,256\n2,3,4,1024,0,256\n";
    assert_eq!(folder.read("plan.csv"), rows);
    let files = ["plan.h", "plan.rs", "plan.svg"].map(|name| folder.read(name));
    for output in files.iter().chain([&out, &err]) {
        assert!(
            output.contains("streams run in the order of the trace"),
            "{output}"
        );
    }
    assert_eq!(
        folder.json("plan problem.csv", 0)["assumes_stream_order"],
        true
    );
}

#[test]
fn the_other_commands_take_a_problem_and_compare_shows_its_plan() {
    let folder = Folder::with(CHAIN);
    let replay = folder.json("replay problem.csv", 0);
    assert_eq!(
        (&replay["ops_done"], &replay["peak_live"]),
        (&json!(6), &json!(400))
    );
    let compared = folder.json("compare problem.csv --capacity 400", 0);
    assert_eq!(compared["plan"], json!({"arena_bytes": 400, "fits": true}));
    let (out, _) = folder.run("compare problem.csv", 0);
    assert!(
        out.lines()
            .any(|line| line.starts_with("plan") && line.contains("400 B (1.000x)"))
    );
    folder.run("report problem.csv", 0);

    let unused = Folder::with("id,lower,upper,size\na,3,3,8\n");
    assert_eq!(unused.json("plan problem.csv", 0)["arena_bytes"], 8);
    for command in ["replay", "compare", "report"] {
        assert!(
            unused
                .run(&format!("{command} problem.csv"), 0)
                .1
                .contains("an empty lifetime")
        );
    }
}

#[test]
fn the_plan_that_compare_shows_serves_the_requests_that_failed() {
    let folder = Folder::with(
        "Action,Pointer,Size\nallocate,0x1,1024\nallocate failure,0,4096\n\
         allocate failure,0,2048\nfree,0x1,1024\nallocate,0x2,2048\n",
    );
    let compared = folder.json("compare problem.csv --capacity 4096", 0);
    let plan = json!({"arena_bytes": 5120, "fits": false});
    assert_eq!(compared["plan"], plan);
}

#[test]
fn ids_stay_text_in_source_and_drawings() {
    let id = "é\"); */ \\ ??/ </title>&\n1";
    let folder = Folder::with(CHAIN.replace("mid", &format!("\"{}\"", id.replace('"', "\"\""))));
    folder.run("plan problem.csv -o 2-net.h -o plan.rs -o plan.svg", 0);
    assert!(
        folder
            .read("plan.svg")
            .contains("??/ &lt;/title&gt;&amp;\\n1: 100 bytes at 300")
    );

    folder.write(
        "main.c",
        r#"#include <stdio.h>
           #include "2-net.h"
           int main(void) {
             const struct plan_2_net_slot *slot = &plan_2_net_slots[1];
             printf("%s %d %d", slot->id, (int)slot->offset, PLAN_2_NET_BANK0_BYTES);
           }"#,
    );
    folder.write(
        "main.rs",
        r#"pub struct Slot(u64);
           impl Slot { const fn new(_: u8, offset: u64, _: u64, _: u64) -> Self { Self(offset) } }
           include!("plan.rs");
           fn main() { print!("{} {} {}", IDS[1], SLOTS[1].0, BANK_BYTES[0]) }"#,
    );
    for (compiler, args) in [
        (
            "cc",
            "-std=c99 -pedantic -Wall -Wextra -Werror main.c -o program",
        ),
        ("rustc", "-Dwarnings main.rs -o program"),
    ] {
        printed(folder.command(compiler, args).output().unwrap(), 0);
        let output = Command::new(folder.0.path().join("program")).output();
        assert_eq!(printed(output.unwrap(), 0).0, format!("{id} 300 400"));
    }
}

#[test]
fn the_firmware_examples_table_is_what_the_command_writes() {
    let folder = Folder::with(include_str!("../../tests/firmware/network.csv"));
    folder.run("plan problem.csv -o plan.rs", 0);
    let table = include_str!("../../tests/firmware/src/network_plan.rs");
    assert_eq!(folder.read("plan.rs"), table);
}

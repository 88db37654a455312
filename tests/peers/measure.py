"""Builds the replay programs, and runs every allocator on every trace."""

import hashlib
import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import snapshot_to_csv

HERE = Path(__file__).resolve().parent
ROOT = HERE.parent.parent
TARGET = Path(os.environ.get("CARGO_TARGET_DIR", ROOT / "target")).resolve()


@dataclass(frozen=True)
class Allocator:
    argument: str
    conf: str = ""


@dataclass(frozen=True)
class Setup:
    """A capacity as replay.sh takes it, and the operations by which streams lag."""

    capacity: str
    lag: int
    uses_default_stream: bool = False


TORCH, EXPANDABLE, RMM = "PyTorch", "PyTorch expandable", "RMM pool on a slab"
PEERS = {
    TORCH: Allocator("torch"),
    EXPANDABLE: Allocator("torch-expandable"),
    RMM: Allocator("rmm-pool-slab"),
}

LAG = 500
ROOMY = Setup(str(80 << 30), LAG)
RUNS = {"roomy": ROOMY, "tight": Setup("1.05x", LAG), "smallest": Setup("min", 0)}
TIMED = {"timed": ROOMY, "timed_on_default": replace(ROOMY, uses_default_stream=True)}

# One line of replay.sh's output, or {"completed": False, "error": ...}.
Run = dict[str, Any]
# By allocator, then by trace, then by the name in RUNS or TIMED.
Results = dict[str, dict[str, dict[str, Run]]]


@dataclass(frozen=True)
class Trace:
    name: str
    log: Path
    digest: str


def build_kit(kit: Path) -> None:
    """Builds the replay programs, unless they are newer than their sources."""
    sources = [it for it in HERE.iterdir() if it.suffix in (".c", ".cpp", ".h", ".hpp", ".sh")]
    last = kit / "replay_stowmem"
    if not last.exists() or any(it.stat().st_mtime > last.stat().st_mtime for it in sources):
        print(f"building the peers in {kit} (the first time downloads 540 MB)", file=sys.stderr)
        subprocess.run([HERE / "build.sh", kit], check=True, stdout=sys.stderr)


def build_library() -> Path:
    subprocess.run(["cargo", "build", "--release", "-p", "stowmem-capi"], check=True, cwd=ROOT)
    return TARGET / "release" / "libstowmem_c.so"


def unpack(files: list[Path], directory: Path) -> list[Trace]:
    """Writes each file as a plain log. A trace that is given twice counts once."""
    traces: dict[str, Trace] = {}
    for file in files:
        if file.suffix == ".zst":
            command = ["zstd", "-dcq", "--", str(file)]
            log = subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout
        elif file.suffix in (".pickle", ".pkl"):
            log = snapshot_to_csv.convert(file)
        else:
            log = file.read_bytes()
        log = log.decode("utf-8-sig", "replace").encode()
        digest = hashlib.sha256(log).hexdigest()
        name = Path(file.name.removesuffix(".zst")).stem
        if any(trace.name == name for trace in traces.values()):
            name = str(file)
        traces.setdefault(digest, Trace(name, directory / f"{len(traces)}-{file.stem}", digest))
        traces[digest].log.write_bytes(log)
    return list(traces.values())


def replay(kit: Path, allocator: Allocator, log: Path, setup: Setup, passes: int) -> Run:
    """A crash, or a rule of the strict driver that is broken, is a result with an error."""
    env = {**os.environ, "STANDIN_LAG": str(setup.lag), "REPLAY_PASSES": str(passes)}
    env.update(STOWMEM_CONF=allocator.conf, REPLAY_NO_DEFAULT="1")
    if setup.uses_default_stream:
        del env["REPLAY_NO_DEFAULT"]
    done = subprocess.run(
        [str(HERE / "replay.sh"), str(kit), allocator.argument, str(log), setup.capacity],
        env=env,
        capture_output=True,
        text=True,
        errors="replace",
        check=False,
    )
    if done.returncode:
        return {"completed": False, "error": done.stderr.strip() or f"status {done.returncode}"}
    run: Run = json.loads(done.stdout)
    return run


def count(kit: Path, allocator: Allocator, trace: Trace) -> dict[str, Run]:
    """The untimed runs. A peer's never change, so they are kept until the kit is rebuilt."""
    built = (kit / "replay_stowmem").stat().st_mtime_ns
    key = repr((built, allocator, trace.digest, RUNS, os.environ.get("STANDIN_ADDRESSES")))
    kept = TARGET / "peer-counts" / hashlib.sha256(key.encode()).hexdigest()
    if kept.exists():
        runs: dict[str, Run] = json.loads(kept.read_text())
        return runs
    runs = {name: replay(kit, allocator, trace.log, setup, 0) for name, setup in RUNS.items()}
    if allocator in PEERS.values() and not any("error" in run for run in runs.values()):
        kept.parent.mkdir(parents=True, exist_ok=True)
        draft = kept.with_suffix(f".{os.getpid()}")
        draft.write_text(json.dumps(runs))
        draft.replace(kept)
    return runs


def progress(what: str, done: int, total: int) -> None:
    if sys.stderr.isatty() or done == total:
        print(f"\r{what}: {done}/{total}", end="\n" if done == total else "", file=sys.stderr)


def measure(
    kit: Path, allocators: dict[str, Allocator], traces: list[Trace], rounds: int, jobs: int
) -> Results:
    for trace in traces:
        # A bad file is the caller's error, and not every allocator's failure.
        if error := replay(kit, PEERS[RMM], trace.log, Setup("1", 0), 0).get("error"):
            raise ValueError(error.replace(str(trace.log), trace.name))

    pairs = [(name, trace) for trace in traces for name in allocators]
    results: Results = {name: {} for name in allocators}
    with ThreadPoolExecutor(jobs) as pool:
        counted = pool.map(lambda pair: count(kit, allocators[pair[0]], pair[1]), pairs)
        for done, ((name, trace), runs) in enumerate(zip(pairs, counted, strict=True), 1):
            results[name][trace.name] = runs
            progress("counting", done, len(pairs))

    # One at a time, with the allocators taking turns, so that noise falls on all alike.
    turns = [(name, trace, kind) for trace in traces for kind in TIMED for name in allocators]
    for done, (name, trace, kind) in enumerate(turns * rounds, 1):
        run = replay(kit, allocators[name], trace.log, TIMED[kind], 5)
        timed = results[name][trace.name].setdefault(kind, {**run, "rounds": []})
        if run.get("ns_per_op") is None:
            timed["completed"] = False
        else:
            timed["rounds"].append(run["ns_per_op"])
            timed["ns_per_op"] = min(timed["rounds"])
        progress("timing", done, len(turns) * rounds)
    return results

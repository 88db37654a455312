"""Runs stowmem's planner beside those that PyPI has, on problems or traces.

    pip install omnimalloc ethos-u-vela
    cargo build --release -p stowmem-cli
    python tests/bench/plans.py tests/traces/*.zst

Each cell is the arena over the most bytes live at once, and the CPU seconds. stowmem runs as the
command, with its default effort, so its time includes reading, checking and writing. Every plan of
a peer is checked too. The peers get no alignments, gaps or fixed offsets.
"""

import argparse
import contextlib
import csv
import json
import multiprocessing
import os
import random
import resource
import signal
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterable
from concurrent.futures import BrokenExecutor, ProcessPoolExecutor
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import omnimalloc
from ethosu.vela.hillclimb_allocation import HillClimbAllocator
from omnimalloc import allocators

Row = tuple[int, int, int]
"""A buffer's lower, upper and size."""
Peer = Callable[[list[Row], float], list[int]]
"""Gives offsets, in about so many seconds."""

MOST_FOR_PEERS = 30_000
"""Peers don't get larger problems than this, which would take them minutes or many gigabytes."""


def from_omnimalloc(make: Callable[[float], Any]) -> Peer:
    def run(rows: list[Row], seconds: float) -> list[int]:
        buffers = [omnimalloc.Allocation(i, size, a, b) for i, (a, b, size) in enumerate(rows)]
        placed = {it.id: it.offset for it in omnimalloc.allocate(buffers, make(seconds))}
        return [placed[i] for i in range(len(rows))]

    return run


def vela(rows: list[Row], seconds: float) -> list[int]:
    # It keeps a list for every moment, so moments are renumbered.
    rank = {at: i for i, at in enumerate(sorted({at for row in rows for at in row[:2]}))}
    ranges = [
        SimpleNamespace(start_time=rank[a], end_time=rank[b] - 1, size=n, get_alignment=lambda: 1)
        for a, b, n in rows
    ]
    signal.signal(signal.SIGPROF, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    offsets: list[int] = []
    with contextlib.suppress(KeyboardInterrupt):
        climber = HillClimbAllocator(ranges, None, 2**63)
        climber.memory_limit = climber.min_required_size
        with contextlib.suppress(KeyboardInterrupt):
            climber.allocate()
        offsets = getattr(climber, "allocated_addresses", [])
    signal.setitimer(signal.ITIMER_PROF, 0)
    return offsets


PEERS: dict[str, Peer] = {
    "Greedy by size": from_omnimalloc(lambda _: "greedy_by_size"),
    "Vela": vela,
    "Telamalloc": from_omnimalloc(lambda s: allocators.TelamallocAllocator(timeout=s)),
    "Supermalloc": from_omnimalloc(lambda s: allocators.SupermallocAllocator(s, num_threads=6)),
}


def in_child(name: str, rows: list[Row], seconds: float) -> tuple[list[int], float]:
    resource.setrlimit(resource.RLIMIT_CPU, (int(4 * seconds) + 1,) * 2)
    resource.setrlimit(resource.RLIMIT_AS, (8 << 30,) * 2)
    started = time.process_time()
    return PEERS[name](rows, seconds), time.process_time() - started


def write(path: Path, rows: Iterable[tuple[int, ...]], last_column: str = "") -> None:
    with path.open("w") as file:
        file.write(f"id,lower,upper,size{last_column}\n")
        file.writelines(f"{i},{','.join(map(str, row))}\n" for i, row in enumerate(rows))


class Bench:
    def __init__(self, options: argparse.Namespace, folder: Path) -> None:
        self.options, self.folder = options, folder

    def plan(self, *args: str | Path) -> dict[str, Any]:
        """What the command says, with its `seconds` and `peak_mib`."""
        command = [self.options.command, "plan", "--json", *args]
        with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
            assert child.stdout is not None
            printed = child.stdout.read()
            usage = os.wait4(child.pid, 0)[2]
        if not printed:
            raise SystemExit(f"{command} failed")
        cost = {"seconds": usage.ru_utime + usage.ru_stime, "peak_mib": usage.ru_maxrss >> 10}
        return dict(json.loads(printed), **cost)

    def peer(self, name: str, rows: list[Row], load: int) -> str:
        with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
            try:
                offsets, seconds = pool.submit(in_child, name, rows, self.options.seconds).result()
            except (BrokenExecutor, MemoryError):
                offsets = []
        if not offsets:
            return "no plan in time"
        path = self.folder / "peer.csv"
        write(path, [(*row, at) for row, at in zip(rows, offsets, strict=True)], ",offset")
        return f"{self.plan(path)['arena_bytes'] / load:.4f}, {seconds:.2f} s"

    def line(self, path: Path) -> list[str]:
        output, capacity = self.folder / "plan.csv", self.options.capacity
        ours = self.plan(path, "-o", output, *(["--capacity", capacity] if capacity else []))
        load = ours["peak_live"]
        result = f"{ours['arena_bytes'] / load:.4f}" if ours["fits"] else "no fit"
        cells = [path.name, f"{ours['buffers']:,}"]
        # A child's peak starts from its parent's, so a small one says nothing.
        is_own = ours["peak_mib"] > resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        memory = f", {ours['peak_mib']} MiB" if is_own else ""
        cells.append(f"{result}, {ours['seconds']:.2f} s{memory}")
        if self.options.alone or ours["buffers"] > MOST_FOR_PEERS:
            return cells
        with output.open() as file:
            rows = [
                (int(r["lower"]), int(r["upper"]), int(r["size"])) for r in csv.DictReader(file)
            ]
        return cells + [self.peer(name, rows, load) for name in PEERS]


def random_problems(count: int, folder: Path) -> list[Path]:
    """One with about 200 buffers live at a time, and one with up to half of them."""
    rng, paths = random.Random(1), []
    for name, longest in [("short-lived", 400), ("long-lived", count)]:
        starts = (rng.randrange(count) for _ in range(count))
        rows = ((at, at + rng.randint(1, longest), int(2 ** rng.uniform(4, 22))) for at in starts)
        paths.append(folder / name)
        write(paths[-1], rows)
    return paths


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("files", nargs="*", type=Path)
    parser.add_argument("--command", default="target/release/stowmem")
    parser.add_argument("--seconds", type=float, default=5, help="each peer's time for a problem")
    parser.add_argument("--capacity", help="only fit this size, which the peers can't be told to")
    parser.add_argument("--alone", action="store_true", help="leave the peers out")
    parser.add_argument("--random", type=int, help="add two random problems of this many buffers")
    options = parser.parse_args()
    options.alone |= options.capacity is not None
    columns = ["Problem", "Buffers", "stowmem", *([] if options.alone else PEERS)]
    print("|", " | ".join(columns), "|")
    print("|---" * len(columns) + "|")
    with tempfile.TemporaryDirectory() as folder:
        bench = Bench(options, Path(folder))
        made = random_problems(options.random, bench.folder) if options.random else []
        for path in options.files + made:
            print("|", " | ".join(bench.line(path)), "|", flush=True)


if __name__ == "__main__":
    main()

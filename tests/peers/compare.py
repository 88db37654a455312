#!/usr/bin/env python3
"""Compare stowmem with PyTorch's and RMM's allocators on allocation traces, with no GPU.

It builds what it needs. The exit status is 1 if an allocator crashed or broke a rule of the
strict driver, and 2 for bad input or a failed build.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import measure
import tables


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("traces", nargs="*", type=Path, help="RMM logs (plain or .zst) or snapshots (.pickle)")
    add("--only", action="store_true", help="leave out the bundled traces")
    add("--per-trace", action="store_true", help="also print each figure for each trace")
    add("--json", type=Path, metavar="FILE", help="write the summary and every run to FILE")
    add("--rounds", type=int, default=3, help="rounds of timing; 0 for none (default: 3)")
    add("--jobs", type=int, default=os.cpu_count() or 1, help="untimed replays at once")
    add("--kit", type=Path, metavar="DIR", help="use this finished output of build.sh")
    add("--library", type=Path, action="append", help="measure this build; may be repeated")
    add("--conf", action="append", help="a STOWMEM_CONF to measure too; may be repeated")
    options = parser.parse_args()
    if options.only and not options.traces:
        parser.error("--only needs a trace")
    if options.rounds < 0 or options.jobs < 1:
        parser.error("--rounds must be at least 0, and --jobs at least 1")
    if options.kit and not (options.kit / "replay_stowmem").exists():
        parser.error(f"{options.kit} is not the output of build.sh")
    return options


def compare(options: argparse.Namespace) -> int:
    bundled = [] if options.only else sorted((measure.ROOT / "tests/traces").glob("*.zst"))
    with tempfile.TemporaryDirectory() as directory:
        traces = measure.unpack(bundled + options.traces, Path(directory))
        kit = options.kit or measure.TARGET / "peers"
        if not options.kit:
            measure.build_kit(kit)
        libraries = options.library or [measure.build_library()]
        allocators = dict(measure.PEERS)
        for library in libraries:
            name = "stowmem" if len(libraries) == 1 else f"stowmem ({library})"
            argument = f"stowmem:{library.resolve(strict=True)}"
            for conf in ("", "streams=trusted", *(options.conf or [])):
                allocators[f"{name}, {conf}" if conf else name] = measure.Allocator(argument, conf)
        results = measure.measure(kit.resolve(), allocators, traces, options.rounds, options.jobs)

    text, summary = tables.report(results, options.per_trace)
    print(text)
    if options.json:
        options.json.write_text(json.dumps({"summary": summary, "runs": results}, indent=1) + "\n")
    errors = [
        f"{allocator} on {trace!r}, {name}: {run['error']}"
        for allocator, by_trace in results.items()
        for trace, runs in by_trace.items()
        for name, run in runs.items()
        if "error" in run
    ]
    for error in errors:
        print(error, file=sys.stderr)
    return 1 if errors else 0


if __name__ == "__main__":
    try:
        sys.exit(compare(parse()))
    except (OSError, ValueError, subprocess.CalledProcessError) as failure:
        print(f"compare.py: {failure}", file=sys.stderr)
        sys.exit(2)

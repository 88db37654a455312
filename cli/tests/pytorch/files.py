"""Has a real PyTorch write each kind of file, and checks the command's figures against its own.

Usage: python files.py STOWMEM FOLDER
"""

import gzip
import itertools
import json
import pickle
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch.cuda import _memory_viz
from torch.profiler import ProfilerActivity, profile, schedule

STOWMEM, FOLDER = sys.argv[1], Path(sys.argv[2])
STEPS, KEPT_BYTES = 4, 3 << 20


def keep_by_mistake(kept: list[Any]) -> None:
    kept.append(torch.zeros(KEPT_BYTES, dtype=torch.uint8))


def train() -> Any:
    model = torch.nn.Sequential(torch.nn.Linear(256, 512), torch.nn.ReLU(), torch.nn.Linear(512, 8))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
    kept: list[Any] = []
    with profile(
        activities=[ProfilerActivity.CPU],
        schedule=schedule(wait=0, warmup=1, active=STEPS, repeat=1),
        profile_memory=True,
        record_shapes=True,
        with_stack=True,
    ) as profiler:
        for _ in range(1 + STEPS):
            model(torch.ones(64, 256)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            keep_by_mistake(kept)
            profiler.step()
    return profiler


def stowmem(*args: str | Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run([STOWMEM, *args], capture_output=True, text=True, check=False)


def read(name: str, events: int, peak_live: int) -> Any:
    ran = stowmem("compare", "--json", FOLDER / name)
    assert ran.returncode == 0, ran.stderr
    result = json.loads(ran.stdout)
    assert (result["ops"], result["peak_live"]) == (events, peak_live), (name, events, peak_live, result)
    assert stowmem("report", FOLDER / name, "-o", FOLDER / f"{name}.report.html").returncode == 0
    print(f"{name}: {events} events, {peak_live} bytes at the peak")
    return result


def check_failure() -> None:
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler, suppress(RuntimeError):
        torch.ones(1 << 20, dtype=torch.uint8).repeat(1 << 40)
    profiler.export_chrome_trace(str(FOLDER / "failure.json.gz"))
    [failure] = read("failure.json.gz", 2, 1 << 20)["failures"]
    assert (failure["requested"], failure["live"], failure["requested_by"]) == (1 << 60, 1 << 20, "aten::repeat"), failure


def check_profiler_trace(profiler: Any) -> None:
    profiler.export_chrome_trace(str(FOLDER / "trace.json"))
    events = json.loads((FOLDER / "trace.json").read_text())["traceEvents"]
    changes = [event["args"] for event in events if event["name"] == "[memory]"]
    before = changes[0]["Total Allocated"] - changes[0]["Bytes"]
    result = read("trace.json", len(changes), max(change["Total Allocated"] for change in changes) - before)
    growth = result["answer"]["growth"]
    assert result["device"] == "cpu" and not growth["inferred"], result
    [owner] = growth["owners"]
    assert owner["owner"].startswith("keep_by_mistake (") and owner["owner"].endswith("→ aten::zeros"), owner
    assert owner["bytes_per_step"] == KEPT_BYTES, owner


def check_timelines(profiler: Any) -> None:
    for name in ["timeline.raw.json.gz", "totals.json"]:
        profiler.export_memory_timeline(str(FOLDER / name), device="cpu")
    entries = json.loads(gzip.decompress((FOLDER / "timeline.raw.json.gz").read_bytes()))
    sizes = [size for _, action, size, _ in entries if action != 3 and size]
    read("timeline.raw.json.gz", len(sizes), max(itertools.accumulate(sizes)))
    assert "totals by category" in stowmem("report", FOLDER / "totals.json").stderr


def check_snapshots(profiler: Any) -> None:
    # With no GPU, this is the only code of PyTorch's that makes a snapshot.
    snapshot = _memory_viz._profile_to_snapshot(profiler)
    (FOLDER / "snapshot.pickle").write_bytes(pickle.dumps(snapshot))
    (FOLDER / "snapshot.json").write_text(json.dumps(snapshot, indent=1))
    (FOLDER / "snapshot.html").write_text(_memory_viz.trace_plot(snapshot))
    torch.save(snapshot, FOLDER / "snapshot.pt")
    torch.save(snapshot, FOLDER / "snapshot.old.pt", _use_new_zipfile_serialization=False)
    signs = {"alloc": 1, "free_completed": -1}
    entries = snapshot["device_traces"][0]
    sizes = [signs[entry["action"]] * entry["size"] for entry in entries if entry["action"] in signs]
    # Tensors from before the profile have no entry of their own.
    timeline = profiler._memory_profile().timeline
    sizes[:0] = [size for _, action, _, size in timeline if action.name == "PREEXISTING"]
    for kind in ["pickle", "json", "html", "pt", "old.pt"]:
        result = read(f"snapshot.{kind}", len(sizes), max(itertools.accumulate(sizes)))
        assert result["answer"]["holders"][0]["owner"].startswith("keep_by_mistake ("), result
        assert result["recorded_peak_reserved"] is None, result

    torch.save({"weights": torch.ones(3)}, FOLDER / "checkpoint.pt")
    assert "nothing was run" in stowmem("report", FOLDER / "checkpoint.pt").stderr


FOLDER.mkdir(parents=True, exist_ok=True)
print(f"PyTorch {torch.__version__}")
trained = train()
for check in [check_profiler_trace, check_timelines, check_snapshots]:
    check(trained)
check_failure()

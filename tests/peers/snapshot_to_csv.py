#!/usr/bin/env python3
"""Convert a PyTorch memory snapshot to an RMM log.

There is an `allocate` row for each `alloc`, and a `free` row for each `free_completed`.
Blocks that were live before the recording began come first, in address order.
The pickle is loaded with every global refused, so it can't run code.
"""

import argparse
import pickle
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

Record = dict[str, Any]
FREES = ("free_completed", "free")


class Block(NamedTuple):
    size: int
    stream: int


class DataOnly(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError(f"global refused: {module}.{name}")


def final_blocks(segments: list[Record]) -> Iterator[tuple[int, Block]]:
    """The blocks that were not yet reusable when the snapshot was taken."""
    for segment in segments:
        address = segment["address"]
        for block in segment["blocks"]:
            if block["state"] != "inactive":
                history = block.get("history")
                size = history[0]["real_size"] if history else block["size"]
                size = block.get("requested_size", size)
                yield block.get("address", address), Block(size, segment["stream"])
            address += block["size"]


def initial_blocks(events: list[Record], segments: list[Record]) -> dict[int, Block]:
    """Blocks that are first seen being freed, or are live at the end and never seen."""
    first: dict[int, Block | None] = {}
    for event in events:
        if event["action"] == "alloc":
            first.setdefault(event["addr"], None)
        elif event["action"] in FREES:
            first.setdefault(event["addr"], Block(event["size"], event["stream"]))
    for address, block in final_blocks(segments):
        first.setdefault(address, block)
    return {address: block for address, block in sorted(first.items()) if block}


def row(microseconds: int, action: str, address: int, block: Block) -> str:
    seconds, fraction = divmod(microseconds, 1_000_000)
    time = f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}.{fraction:06}"
    return f"0,{time},{action},{address:#x},{block.size:d},{block.stream:#x}\n"


def rows(snapshot: Record, device: int | None) -> Iterator[str]:
    traces = snapshot["device_traces"]
    if device is None:
        device = max(range(len(traces)), key=lambda number: len(traces[number]))
    elif not 0 <= device < len(traces):
        raise ValueError(f"there is no device {device}")
    events = traces[device]
    segments = [it for it in snapshot["segments"] if it.get("device", 0) == device]
    live = initial_blocks(events, segments)

    yield "Thread,Time,Action,Pointer,Size,Stream\n"
    for address, block in live.items():
        yield row(0, "allocate", address, block)
    start = next((event["time_us"] for event in events if "time_us" in event), 0)
    for index, event in enumerate(events):
        if event["action"] not in ("alloc", *FREES):
            continue
        time = max(0, event["time_us"] - start) if "time_us" in event else index
        address, stream = event["addr"], event["stream"]
        # An allocation at a live address means that its free went unrecorded.
        if address in live:
            yield row(time, "free", address, Block(live.pop(address).size, stream))
        if event["action"] == "alloc":
            live[address] = Block(event["size"], stream)
            yield row(time, "allocate", address, live[address])


def convert(snapshot: Path, device: int | None = None) -> bytes:
    """The log of one device: by default, the one with the most events."""
    with snapshot.open("rb") as file:
        try:
            return "".join(rows(DataOnly(file).load(), device)).encode()
        except (pickle.UnpicklingError, EOFError, LookupError, TypeError, ValueError) as error:
            raise ValueError(f"{snapshot}: not a snapshot with a trace: {error!r}") from error


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("snapshot", type=Path)
    parser.add_argument("log", type=Path)
    parser.add_argument("--device", type=int, help="default: the one with the most events")
    options = parser.parse_args()
    try:
        options.log.write_bytes(convert(options.snapshot, options.device))
    except (OSError, ValueError) as error:
        print(error, file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())

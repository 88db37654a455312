"""Fine-tunes a language model on the CPU with PyTorch's own allocator, on stowmem, and under a limit
that holds a third of the activations. It fails unless the losses are exactly the same, and the limit
can be kept only by spilling. It prints each run's time and peak of resident memory."""

import argparse
import contextlib
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import stowmem
from stowmem import MIB

TEXT = Path(__file__).parents[1] / "LICENSE-APACHE"


@dataclass
class Run:
    """What one rank saw."""

    losses: list[float] = field(default_factory=list)
    wall_seconds: list[float] = field(default_factory=list)
    cpu_seconds: list[float] = field(default_factory=list)
    resident_bytes: int = 0
    ran_out: bool = False
    # On stowmem: what stays between steps, what the forward pass adds, and what went to the disk.
    resting_bytes: int = 0
    activation_bytes: int = 0
    spilled_bytes: int = 0


def train(options: argparse.Namespace, run: Run) -> None:
    import torch
    import transformers

    torch.set_num_threads(options.threads)
    device = None
    if options.mode != "stock":
        stowmem.torch.install("cpu", **({"limit": options.limit} if options.limit else {}))
        device = stowmem.torch.device()
    spills = options.mode == "spilled"
    saving = stowmem.torch.spill_activations if spills else contextlib.nullcontext

    rank = int(os.environ.get("RANK", "0"))
    torch.manual_seed(rank)
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(options.model).train()
    if options.ranks > 1:
        torch.distributed.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4)
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    tokens = torch.tensor(tokenizer.encode(TEXT.read_text(), verbose=False))
    windows = tokens.unfold(0, options.length, 1)
    chosen = windows[torch.randint(len(windows), (options.steps * options.batch,))]
    loader: Any = torch.utils.data.DataLoader(
        list(chosen),
        options.batch,
        num_workers=options.workers,
        multiprocessing_context="fork" if options.workers else None,
    )

    def live_bytes() -> int:
        return device.stats().requested_bytes if device else 0

    for batch in loader:
        wall, cpu = time.perf_counter(), time.process_time()
        run.resting_bytes = live_bytes()
        with saving():
            loss = model(batch, labels=batch, use_cache=False).loss
        run.activation_bytes = live_bytes() - run.resting_bytes
        loss.backward()
        optimizer.step()
        # The gradients stay, so that their room doesn't go to activations.
        optimizer.zero_grad(set_to_none=False)
        run.losses.append(loss.item())
        run.wall_seconds.append(time.perf_counter() - wall)
        run.cpu_seconds.append(time.process_time() - cpu)
    run.spilled_bytes = device.spill_stats().file.written_bytes if device else 0


def be_a_rank(options: argparse.Namespace) -> None:
    import torch

    run = Run()
    try:
        train(options, run)
    except torch.OutOfMemoryError:
        run.ran_out = True
    run.resident_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss << 10
    Path(options.results, os.environ.get("RANK", "0")).write_text(json.dumps(asdict(run)))
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


def launch(ranks: int, mode: str, limit: int = 0) -> list[Run]:
    """An allocator is chosen once for a process, so each run gets its own."""
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1"]
    launcher = [*torchrun, f"--nproc-per-node={ranks}", "--"] if ranks > 1 else []
    with tempfile.TemporaryDirectory() as results:
        own = ["--mode", mode, "--limit", str(limit), "--results", results]
        subprocess.run([sys.executable, *launcher, *sys.argv, *own], check=True)
        return [Run(**json.loads(it.read_text())) for it in sorted(Path(results).iterdir())]


def compare(options: argparse.Namespace) -> None:
    rounds: dict[str, list[list[Run]]] = {"stock": [], "stowmem": [], "spilled": []}
    for _ in range(options.rounds):
        rounds["stock"].append(launch(options.ranks, "stock"))
        rounds["stowmem"].append(launch(options.ranks, "stowmem"))
        unlimited = rounds["stowmem"][0][0]
        limit = unlimited.resting_bytes + unlimited.activation_bytes // 3
        rounds["spilled"].append(launch(options.ranks, "spilled", limit))
    if not all(run.ran_out for run in launch(options.ranks, "stowmem", limit)):
        sys.exit("the limit was kept with no spilling")

    print(
        f"{unlimited.resting_bytes // MIB} MiB stay between steps, and the activations are "
        f"{unlimited.activation_bytes // MIB}. Under {limit // MIB} it runs out unless it spills."
    )
    print("run       seconds a step   CPU seconds a step   peak resident MiB   spilled MiB a step")
    stock: list[float] = []
    for mode, launches in rounds.items():
        for runs in launches:
            if any(run.ran_out for run in runs):
                sys.exit(
                    f"{mode}: the limit leaves no room for a step's temporaries: raise --length"
                )
            if [run.losses for run in runs] != [run.losses for run in rounds["stock"][0]]:
                sys.exit(f"{mode}: the losses differ: {runs}")
        runs = [run for runs in launches for run in runs]
        # Others on the machine only ever add time, so each step counts at its fastest.
        figures = [
            sum(map(min, zip(*(run.wall_seconds for run in runs), strict=True))) / options.steps,
            sum(map(min, zip(*(run.cpu_seconds for run in runs), strict=True))) / options.steps,
            max(run.resident_bytes for run in runs) / MIB,
        ]
        stock = stock or figures
        cells = (f"{it:8.2f} ({it / base:.3f})" for it, base in zip(figures, stock, strict=True))
        print(
            f"{mode:7}", *cells, f"{runs[0].spilled_bytes / options.steps / MIB:17.0f}", sep="    "
        )
    print("The losses are the same:", *(f"{loss:.6f}" for loss in unlimited.losses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2", help="a name or a folder")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--batch", type=int, default=1)
    parser.add_argument("--length", type=int, default=1024, help="tokens in a sequence")
    parser.add_argument("--threads", type=int, default=1, help="of each rank")
    parser.add_argument("--ranks", type=int, default=1, help="more than one run under torchrun")
    parser.add_argument("--workers", type=int, default=0, help="forked by each rank's DataLoader")
    parser.add_argument("--rounds", type=int, default=3, help="how often to repeat each run")
    parser.add_argument("--mode", help=argparse.SUPPRESS)
    parser.add_argument("--limit", type=int, help=argparse.SUPPRESS)
    parser.add_argument("--results", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.steps < 2 or min(options.batch, options.threads, options.ranks, options.rounds) < 1:
        parser.error("there must be two steps, and at least one of everything but workers")
    (be_a_rank if options.mode else compare)(options)


if __name__ == "__main__":
    main()

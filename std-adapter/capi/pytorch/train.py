"""Trains one small transformer on varying lengths under PyTorch's two allocator modes and
under stowmem, checks that the losses agree, and prints step time and peak memory. With --graphs
each length has a CUDA graph of the whole step, and the graphs share a pool."""

import argparse
import ctypes
import json
import math
import os
import random
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from typing import TypedDict

import torch
from torch import nn

# Each mode's PYTORCH_ALLOC_CONF.
MODES = {"native": "", "expandable": "expandable_segments:True", "stowmem": ""}
VOCABULARY, WIDTH, LAYERS, MAX_LENGTH = 8192, 512, 6, 1024
GRAPH_LENGTHS = (MAX_LENGTH, 768, 512, 256, 64)
MIB = 1 << 20

Step = Callable[[torch.Tensor], torch.Tensor]


class Run(TypedDict):
    losses: list[float]
    step_ms: float
    peak_allocated: int
    peak_reserved: int


def loss_of(model: nn.ModuleDict, tokens: torch.Tensor) -> torch.Tensor:
    inputs, targets = tokens[:, :-1], tokens[:, 1:]
    length = inputs.shape[1]
    mask = nn.Transformer.generate_square_subsequent_mask(length, device=tokens.device)
    places = torch.arange(length, device=tokens.device)
    hidden = model["tokens"](inputs) + model["places"](places)
    logits = model["head"](model["layers"](hidden, mask, is_causal=True))
    return nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())


def captured(step: Step, batch: int, device: str) -> Step:
    """As `step`, for the lengths in GRAPH_LENGTHS."""
    inputs = {
        n: torch.zeros(batch, n, dtype=torch.long, device=device) for n in GRAPH_LENGTHS
    }
    stream, pool = torch.cuda.Stream(), torch.cuda.graph_pool_handle()
    stream.wait_stream(torch.cuda.current_stream())
    # The gradients, the optimizer's state and the libraries' workspaces must exist beforehand.
    with torch.cuda.stream(stream):
        for tokens in inputs.values():
            step(tokens)
    graphs, losses = {n: torch.cuda.CUDAGraph() for n in inputs}, {}
    for length, graph in graphs.items():
        with torch.cuda.graph(graph, pool, stream):
            losses[length] = step(inputs[length])

    def replay(tokens: torch.Tensor) -> torch.Tensor:
        length = tokens.shape[1]
        inputs[length].copy_(tokens)
        graphs[length].replay()
        return losses[length]

    return replay


def train(steps: int, batch: int, device: str, graphs: bool = False) -> Run:
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True)
    layer = nn.TransformerEncoderLayer(WIDTH, 8, 4 * WIDTH, 0.0, batch_first=True)
    model = nn.ModuleDict(
        {
            "tokens": nn.Embedding(VOCABULARY, WIDTH),
            "places": nn.Embedding(MAX_LENGTH, WIDTH),
            "layers": nn.TransformerEncoder(layer, LAYERS),
            "head": nn.Linear(WIDTH, VOCABULARY),
        }
    ).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, capturable=graphs)

    def step(tokens: torch.Tensor) -> torch.Tensor:
        loss = loss_of(model, tokens)
        optimizer.zero_grad(set_to_none=not graphs)
        torch.autograd.backward(loss)
        optimizer.step()
        return loss.detach()

    run_step = captured(step, batch, device) if graphs else step
    lengths = random.Random(0)
    losses, seconds = [], []
    for _ in range(steps):
        # Each row counts up from a random token, which gives the model something to learn.
        first = torch.randint(VOCABULARY, (batch, 1))
        length = (
            lengths.choice(GRAPH_LENGTHS) if graphs else lengths.randint(32, MAX_LENGTH)
        )
        tokens = (first + torch.arange(length)) % VOCABULARY
        start = time.perf_counter()
        losses.append(run_step(tokens.to(device)).item())  # waits for the step
        seconds.append(time.perf_counter() - start)
    return Run(
        losses=losses,
        step_ms=1000 * statistics.mean(seconds[steps // 5 :]),
        peak_allocated=torch.cuda.max_memory_allocated(),
        peak_reserved=torch.cuda.max_memory_reserved(),
    )


def run_apart(mode: str) -> Run:
    """An allocator is chosen once for a process, so each mode gets its own."""
    environment = os.environ | {
        "PYTORCH_ALLOC_CONF": MODES[mode],
        "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    }
    environment.pop("PYTORCH_CUDA_ALLOC_CONF", None)
    command = [sys.executable, *sys.argv, "--mode", mode]
    child = subprocess.run(
        command, env=environment, stdout=subprocess.PIPE, check=False
    )
    if child.returncode:
        sys.exit(f"the {mode} run failed")
    run: Run = json.loads(child.stdout)
    return run


def compare() -> None:
    runs = {mode: run_apart(mode) for mode in MODES}
    print("allocator   ms/step  peak allocated MiB  peak reserved MiB  last loss")
    for mode, run in runs.items():
        print(
            f"{mode:10} {run['step_ms']:8.2f} {run['peak_allocated'] // MIB:19} "
            f"{run['peak_reserved'] // MIB:18} {run['losses'][-1]:10.5f}"
        )
    for mode, run in runs.items():
        for step, (loss, native) in enumerate(
            zip(run["losses"], runs["native"]["losses"])
        ):
            if not math.isclose(loss, native, rel_tol=1e-4):
                sys.exit(f"{mode}: the loss at step {step} is {loss}, not {native}")
    print("The losses agree.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shim", help="the path of libstowmem_torch.so")
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--batch", type=int, default=16)
    parser.add_argument("--graphs", action="store_true", help="replay CUDA graphs")
    parser.add_argument("--mode", choices=MODES, help="run only this, and print JSON")
    arguments = parser.parse_args()
    if min(arguments.steps, arguments.batch) < 1:
        parser.error("--steps and --batch must be at least 1")
    if (
        arguments.mode == "stowmem"
        and not ctypes.CDLL(arguments.shim).stowmem_torch_install()
    ):
        sys.exit("CUDA was already in use")
    if not torch.cuda.is_available():
        sys.exit("this needs a CUDA GPU, and a build of PyTorch for it")
    if arguments.mode:
        run = train(arguments.steps, arguments.batch, "cuda", arguments.graphs)
        print(json.dumps(run))
    else:
        compare()


if __name__ == "__main__":
    main()

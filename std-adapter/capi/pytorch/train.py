"""Trains one small transformer on varying lengths under PyTorch's two allocator modes and
under stowmem, checks that the losses agree, and prints step time and peak memory."""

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
from typing import TypedDict

import torch
from torch import nn

# Each mode's PYTORCH_ALLOC_CONF.
MODES = {"native": "", "expandable": "expandable_segments:True", "stowmem": ""}
VOCABULARY, WIDTH, LAYERS, MAX_LENGTH = 8192, 512, 6, 1024
MIB = 1 << 20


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


def train(steps: int, batch: int, device: str) -> Run:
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
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    lengths = random.Random(0)
    losses, seconds = [], []
    for _ in range(steps):
        # Each row counts up from a random token, which gives the model something to learn.
        first = torch.randint(VOCABULARY, (batch, 1))
        tokens = (first + torch.arange(lengths.randint(32, MAX_LENGTH))) % VOCABULARY
        start = time.perf_counter()
        loss = loss_of(model, tokens.to(device))
        optimizer.zero_grad()
        torch.autograd.backward(loss)
        optimizer.step()
        losses.append(loss.item())  # waits for the step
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
        print(json.dumps(train(arguments.steps, arguments.batch, "cuda")))
    else:
        compare()


if __name__ == "__main__":
    main()

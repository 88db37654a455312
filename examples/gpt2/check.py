"""Runs the gpt2 example at several budgets, and checks its tokens, memory and reads.

usage: check.py PROGRAM MODEL_DIR [ROUNDS]

Times are printed, as the best of ROUNDS, and never checked.
"""

import json
import os
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

MIB = 1 << 20
BUDGETS_MIB = [None, 32, 33, 48, 64, 120, 256, 480]
OVERHEAD_MIB = 64
MOST_READ_AT_120 = 0.85


@dataclass
class Run:
    ids: list[int]
    bytes_written: int
    read_share: float
    resident_mib: float
    seconds: float
    cpu_seconds: float


def run(program: str, model: str, prompt: str, tokens: int, budget: int | None) -> Run:
    command = [program, "--model", model, "--prompt", prompt, "--json"]
    command += ["--tokens", str(tokens)]
    command += ["--budget", f"{budget}MiB"] if budget else []
    start = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE) as child:
        assert child.stdout
        output = child.stdout.read()
        _, status, usage = os.wait4(child.pid, 0)
    seconds = time.perf_counter() - start
    if status != 0:
        sys.exit(f"{command} failed")
    report = json.loads(output)
    share = report["bytes_read"] / tokens / report["weight_bytes"]
    resident_mib = usage.ru_maxrss * 1024 / MIB
    times = seconds, usage.ru_utime + usage.ru_stime
    return Run(report["ids"], report["bytes_written"], share, resident_mib, *times)


def main(program: str, model: str, rounds: str = "1") -> None:
    cases = json.loads(Path(__file__).with_name("greedy.json").read_text())
    runs: dict[int | None, list[Run]] = {budget: [] for budget in BUDGETS_MIB}
    faults = []
    # A budget's runs follow each other, since a virtual machine is slow to give out
    # pages that no process has used lately.
    for budget, results in list(runs.items()) * int(rounds):
        for case in cases:
            expected = case["greedy_ids"]
            result = run(program, model, case["prompt"], len(expected), budget)
            results.append(result)
            if result.ids != expected:
                faults.append(f"{budget} MiB: tokens {result.ids}, not {expected}")
            if budget and result.resident_mib > budget + OVERHEAD_MIB:
                faults.append(f"{budget} MiB: {result.resident_mib:.0f} MiB resident")
            if budget == 120 and result.read_share > MOST_READ_AT_120:
                faults.append(f"120 MiB: {result.read_share:.1%} read per token")

    # This prompt takes several batches, and its attention cache has to spill.
    long = "".join(case["prompt"] + case["greedy_text"] for case in cases) * 8
    tight, free = (run(program, model, long, 2, budget) for budget in (32, None))
    if tight.ids != free.ids or not tight.bytes_written:
        faults.append(f"a long prompt gave {tight} at 32 MiB, and {free} with no limit")
    if tight.resident_mib > 32 + OVERHEAD_MIB:
        faults.append(f"a long prompt: {tight.resident_mib:.0f} MiB resident at 32 MiB")

    unlimited = min(result.seconds for result in runs[None])
    print("budget MiB  peak resident MiB  weights read per token  seconds  ratio   CPU")
    for budget, results in runs.items():
        resident = max(result.resident_mib for result in results)
        share = max(result.read_share for result in results)
        seconds, cpu = min((result.seconds, result.cpu_seconds) for result in results)
        print(
            f"{budget or 'none':>10}  {resident:17.0f}  {share:22.1%}"
            f"  {seconds:7.2f}  {seconds / unlimited:5.2f}  {cpu:4.2f}"
        )
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main(*sys.argv[1:])

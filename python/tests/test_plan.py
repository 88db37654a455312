"""`stowmem.plan`, from the installed wheel."""

import doctest
import pickle
import random
import re
import signal
import threading
from pathlib import Path

import pytest

import stowmem
from stowmem.plan import Buffer, DoesNotFit, Gap, Misfit, check, solve

CHAIN = [Buffer(300, 0, 2), Buffer(100, 1, 3), Buffer(200, 2, 4)]
ROOT = Path(__file__).parents[2]


def hard(count=300):
    """Random buffers, whose best plan is far too hard to prove."""
    rng = random.Random(1)
    starts = (rng.randrange(count) for _ in range(count))
    return [
        Buffer(rng.randrange(1, 5000), at, at + rng.randrange(1, 90), align=64 << rng.randrange(4))
        for at in starts
    ]


def test_the_examples_run():
    assert doctest.testmod(stowmem.plan) == (0, 1)
    for page in ["python/README.md", "docs/planning.md"]:
        (block,) = re.findall(r"```python\n(.*?)```", (ROOT / page).read_text(), re.DOTALL)
        exec(block, {})  # noqa: S102


def test_every_field_is_obeyed():
    buffers = [
        Buffer(64, -2, 9, align=16, offset=16, gaps=[Gap(2, 4), Gap(6, 7, (0, 8))], banks=[0]),
        Buffer(80, 2, 4),
        Buffer(80, 2, 4, uses=9),
    ]
    plan = solve(iter(buffers), banks=[80, 1024, 5])
    assert (plan.offsets, plan.banks, plan.bank_bytes) == ([16, 0, 0], [0, 1, 0], [80, 80, 0])
    assert (plan.arena_bytes, plan.lower_bound, plan.proved_best) == (160, 160, True)
    check(buffers, plan.offsets, banks=[80, 1024], in_banks=plan.banks)


def test_a_misfit_says_what_is_in_the_way_and_survives_a_process_pool():
    with pytest.raises(DoesNotFit, match=r"^no plan fits in 399 bytes \(proved\)") as raised:
        solve(CHAIN, capacity=399)
    assert pickle.loads(pickle.dumps(raised.value)).misfit == Misfit(True, 1, [0], 399, 400, [0, 1])


@pytest.mark.parametrize(
    ("bad", "error", "words"),
    [
        (Buffer(8, 5, 4), ValueError, "its lifetime ends before"),
        (Buffer(-1, 0, 1), ValueError, "size"),
        (Buffer(2**64, 0, 1), ValueError, "size"),
        (Buffer(2**63, 0, 1), ValueError, "with it, sizes"),
        (Buffer(1.5, 0, 1), TypeError, "size"),
        (Buffer(8, 0, 1, banks=[32]), ValueError, "banks"),
        (Buffer(8, 0, 9, gaps=[(1, 2)]), TypeError, "'tuple'"),
        (Buffer(8, 0, 1, offset=7), ValueError, "at its offset it overlaps buffer 0"),
        (None, TypeError, "'NoneType'"),
    ],
)
def test_a_bad_buffer_is_named(bad, error, words):
    with pytest.raises(error, match=f"^buffer 1: {words}"):
        solve([Buffer(8, 0, 1, offset=0), bad])


def test_bad_settings_are_refused():
    for settings in [{"capacity": 1, "banks": [1]}, {"banks": []}, {"seconds": float("nan")}]:
        with pytest.raises(ValueError):
            solve(CHAIN, **settings)


def test_the_checker_refuses_wrong_plans():
    for offsets, words in [([0, 299, 0], "overlaps"), ([0, 301, 0], "inside"), ([0], "one offset")]:
        with pytest.raises(ValueError, match=words):
            check(CHAIN, offsets, capacity=400)


def test_a_stopped_run_is_repeated_by_its_steps():
    buffers = hard()
    for stop in [{"seconds": 0.05}, {"progress": lambda status: status.steps > 10**6}]:
        plan = solve(buffers, **stop)
        assert not plan.proved_best
        assert solve(buffers, steps=plan.steps) == plan


def test_other_threads_run_and_ctrl_c_interrupts():
    timer = threading.Timer(0.2, signal.raise_signal, [signal.SIGINT])
    with pytest.raises(KeyboardInterrupt):
        timer.start()
        solve(hard(), seconds=60)


def test_an_error_in_progress_comes_out():
    with pytest.raises(ZeroDivisionError):
        solve(hard(), progress=lambda status: 1 / 0)


def test_many_buffers():
    buffers = hard(30_000)
    plan = solve(buffers, steps=0)
    check(buffers, plan.offsets, capacity=plan.arena_bytes)
    assert plan.arena_bytes < 1.2 * plan.lower_bound

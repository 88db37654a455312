"""Offsets for buffers whose sizes and lifetimes are known ahead of time.

>>> solve([Buffer(300, lower=0, upper=2), Buffer(100, 1, 3), Buffer(200, 2, 4)]).offsets
[0, 300, 0]

A buffer is named by its index, in results and in errors.
"""

import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import KW_ONLY, dataclass

from . import _native
from .errors import Error, InvalidArgument

__all__ = ["Buffer", "DoesNotFit", "Gap", "Misfit", "Plan", "Status", "check", "solve"]

_UNBOUNDED = 2**64 - 1


@dataclass(frozen=True, slots=True)
class Gap:
    """From `lower` up to but not including `upper`, others may have the buffer's memory."""

    lower: int
    upper: int
    kept: tuple[int, int] = (0, 0)
    """The start and end of a window of the buffer's bytes that stays in use."""


@dataclass(frozen=True, slots=True)
class Buffer:
    """`size` bytes that are live from `lower` up to but not including `upper`."""

    size: int
    lower: int
    upper: int
    _: KW_ONLY
    align: int = 1
    offset: int | None = None
    """The offset that it must have."""
    gaps: Sequence[Gap] = ()
    """When it is idle, in order of time."""
    banks: Sequence[int] | None = None
    """The numbers of the banks that it may be in; by default, all."""
    uses: int = 1
    """How often it is read or written. The most used get the first banks."""


@dataclass(frozen=True, slots=True)
class Plan:
    """Where every buffer goes."""

    offsets: list[int]
    banks: list[int]
    """Each buffer's bank."""
    bank_bytes: list[int]
    """The bytes needed in each bank."""
    arena_bytes: int
    """Those together."""
    lower_bound: int
    """No plan needs fewer."""
    proved_best: bool
    steps: int
    """The work that it took. With these `steps`, `solve` makes this plan again."""


@dataclass(frozen=True, slots=True)
class Status:
    """How planning is going."""

    steps: int
    arena_bytes: int | None
    """The size of the best plan so far, if one fits."""
    lower_bound: int


@dataclass(frozen=True, slots=True)
class Misfit:
    """Where a problem doesn't fit."""

    proved: bool
    """Whether it is certain. If not, more effort may find a plan."""
    moment: int
    banks: list[int]
    """The banks that are short of room."""
    capacity_bytes: int
    live_bytes: int
    in_the_way: list[int]
    """The buffers that need those banks at that moment."""


class DoesNotFit(Error):
    """No plan was found within the capacity."""

    def __init__(self, message: str, misfit: Misfit) -> None:
        super().__init__(message, misfit)
        self.misfit = misfit

    def __str__(self) -> str:
        return str(self.args[0])


def solve(
    buffers: Iterable[Buffer],
    *,
    capacity: int | None = None,
    banks: Sequence[int] | None = None,
    steps: int | None = None,
    seconds: float | None = None,
    progress: Callable[[Status], bool | None] | None = None,
) -> Plan:
    """Finds the smallest plan that it can, or with a `capacity`, the first that fits.

    `banks` gives the capacities of several memories, the preferred first. `steps` limits the
    work, and gives the same plan on every machine; the default is a second or two. After
    `seconds`, or when `progress` returns True, the best plan so far is the answer. Other threads
    run meanwhile, and Ctrl-C interrupts it.

    Raises `DoesNotFit`, or an `InvalidArgument` or `TypeError` that names the buffer at fault.
    """
    if seconds is not None and not seconds >= 0:
        raise InvalidArgument("seconds must be 0 or more")
    if seconds is not None and steps is None:
        steps = _UNBOUNDED
    started = time.monotonic()

    def stop(status: Status) -> bool:
        is_late = seconds is not None and time.monotonic() - started >= seconds
        return (progress is not None and progress(status) is True) or is_late

    capacities = _capacities(capacity, banks)
    return _native.plan_solve(list(buffers), capacities, capacity is not None, steps, stop)


def check(
    buffers: Iterable[Buffer],
    offsets: Iterable[int],
    *,
    capacity: int | None = None,
    banks: Sequence[int] | None = None,
    in_banks: Iterable[int] | None = None,
) -> None:
    """Raises `InvalidArgument` unless `offsets`, from any planner, are a right plan for `buffers`.

    `capacity` and `banks` are as for `solve`, and `in_banks` gives each buffer's bank.
    """
    offsets = list(offsets)
    places = zip([0] * len(offsets) if in_banks is None else in_banks, offsets, strict=True)
    _native.plan_check(list(buffers), _capacities(capacity, banks), list(places))


def _capacities(capacity: int | None, banks: Sequence[int] | None) -> list[int]:
    if banks is None:
        return [_UNBOUNDED if capacity is None else capacity]
    if capacity is not None:
        raise InvalidArgument("give a capacity or banks, not both")
    return list(banks)

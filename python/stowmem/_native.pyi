from collections.abc import Callable, Sequence

from .plan import Buffer, Plan, Status

__version__: str

def plan_solve(
    buffers: Sequence[Buffer],
    capacities: Sequence[int],
    any_that_fits: bool,
    steps: int | None,
    stop: Callable[[Status], bool],
) -> Plan: ...
def plan_check(
    buffers: Sequence[Buffer], capacities: Sequence[int], places: Sequence[tuple[int, int]]
) -> None: ...

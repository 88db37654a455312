"""Turns the runs into figures, and the figures into Markdown tables."""

from collections.abc import Callable, Iterable
from operator import itemgetter
from statistics import geometric_mean

from measure import EXPANDABLE, LAG, RMM, TORCH, Results, Run

# A figure for each trace. It is None where the run that it needs didn't complete.
Figures = dict[str, float | None]
Summary = dict[str, float | None]

TITLES = {
    "warm_cost": "Warm cost, ns an operation",
    "warm_over_torch": "Warm cost over PyTorch's",
    "warm_over_rmm": "Warm cost over RMM's",
    "first_over_torch": "First pass's calls over PyTorch's",
    "peak_held": "Held after three passes",
    "default_over_torch": "Host time on the default stream over PyTorch's",
    "completed": "At 1.05x: traces completed",
    "tight_over_expandable": "At 1.05x: first pass's calls over expandable's",
    "host_waits": "At 1.05x: host waits",
    "stream_waits": "At 1.05x: stream waits",
    "smallest": "Smallest device that completes, with no lag",
    "errors": "Runs that crashed or broke a driver rule",
}
COUNTS = ("completed", "host_waits", "stream_waits", "errors")
NOTES = f"""\
Memory is over peak live bytes. Pairs are geometric mean / worst.
Unless a row says otherwise: 80 GiB, the caller's own streams, and work {LAG} operations late.
"(of N)" marks a figure that covers only the N traces on which its runs completed.
The drivers are stand-ins, not GPUs. Their calls are priced by a model: see README.md.\
"""


def warm_cost(run: Run) -> float:
    """Host time and the price of driver calls, in nanoseconds an operation."""
    return float(run["ns_per_op"] + 1000 * run["warm_us"] / run["ops"])


def figures_of(results: Results, allocator: str) -> dict[str, Figures]:
    traces = results[allocator]

    def each(name: str, figure: Callable[[Run], float], of: str = allocator) -> Figures:
        runs = {trace: results[of][trace].get(name, {}) for trace in traces}
        return {trace: figure(run) if run.get("completed") else None for trace, run in runs.items()}

    def over(peer: str, name: str, figure: Callable[[Run], float]) -> Figures:
        pairs = zip(each(name, figure).items(), each(name, figure, peer).values(), strict=True)
        return {
            trace: ours / theirs if ours and theirs else None for (trace, ours), theirs in pairs
        }

    held = each("roomy", lambda run: (run["warm_reserved"] or 0) / run["peak_live"])
    return {
        "warm_cost": each("timed", warm_cost),
        "warm_over_torch": over(TORCH, "timed", warm_cost),
        "warm_over_rmm": over(RMM, "timed", warm_cost),
        "first_over_torch": over(TORCH, "roomy", itemgetter("driver_us")),
        # A slab is the whole device, whatever the trace.
        "peak_held": {} if allocator == RMM else {it: held[it] or None for it in traces},
        "default_over_torch": over(TORCH, "timed_on_default", itemgetter("ns_per_op")),
        "completed": {trace: int(runs["tight"]["completed"]) for trace, runs in traces.items()},
        "tight_over_expandable": over(EXPANDABLE, "tight", itemgetter("driver_us")),
        "host_waits": each("tight", itemgetter("syncs")),
        "stream_waits": each("tight", itemgetter("waits")),
        "smallest": each("smallest", lambda run: run["capacity"] / run["peak_live"]),
        "errors": {it: sum("error" in run for run in runs.values()) for it, runs in traces.items()},
    }


def summarise(row: str, figures: Figures) -> Summary:
    values = [value for value in figures.values() if value is not None]
    summary: Summary = {"traces": len(values), "missing": len(figures) - len(values)}
    if values and row not in COUNTS:
        summary.update(geometric_mean=geometric_mean(values), worst=max(values))
    elif values:
        summary["total"] = sum(values)
    return summary


def number(row: str, value: float | None) -> str:
    decimals = 0 if row in COUNTS or row == "warm_cost" else 4 if row == "smallest" else 3
    return "-" if value is None else f"{value:,.{decimals}f}"


def cell(row: str, summary: Summary) -> str:
    parts = [
        number(row, summary[it]) for it in ("geometric_mean", "worst", "total") if it in summary
    ]
    partial = f" (of {summary['traces']})" if summary["missing"] else ""
    return " / ".join(parts) + partial if parts else "-"


def escape(text: str) -> str:
    """Keeps a file's name from acting on the table or the terminal."""
    plain = "".join(it if it.isprintable() else "?" for it in text)
    return "".join(f"\\{it}" if it in "\\|<[`" else it for it in plain)


def table(heading: list[str], body: Iterable[list[str]]) -> str:
    lines = [[escape(text) for text in line] for line in (heading, *body)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    padded = (map(str.ljust, line, widths) for line in lines)
    return "\n".join(f"| {' | '.join(line)} |" for line in padded)


def report(results: Results, per_trace: bool) -> tuple[str, dict[str, dict[str, Summary]]]:
    """The tables, and the figures of the last one by allocator and row."""
    figures = {name: figures_of(results, name) for name in results}
    traces = list(results[TORCH])
    parts = [
        table(
            [title, *results],
            ([it, *(number(row, of[row].get(it)) for of in figures.values())] for it in traces),
        )
        for row, title in TITLES.items()
        if per_trace
    ]
    summaries = {
        name: {row: summarise(row, of[row]) for row in TITLES} for name, of in figures.items()
    }
    body = (
        [title, *(cell(row, of[row]) for of in summaries.values())] for row, title in TITLES.items()
    )
    parts += [table([f"Traces: {len(traces)}", *results], body), NOTES]
    return "\n\n".join(parts), summaries

"""Turns the runs into figures, and the figures into Markdown tables."""

from collections.abc import Callable, Iterable
from statistics import geometric_mean

from measure import EXPANDABLE, LAG, RMM, TORCH, Results, Run

# A figure for each trace. It is None where the run that it needs didn't complete.
Figures = dict[str, float | None]
Summary = dict[str, float | None]

TITLES = {
    "smallest": "Smallest device that completes",
    "peak_held": "Peak held with no cap",
    "completed": "Traces completed at 1.05x",
    "map_calls": "Maps + unmaps at 1.05x *",
    "memory_calls": "Creates, releases, mallocs and frees at 1.05x *",
    "ns_per_op": "Nanoseconds per operation",
    "time_over_torch": "Time over PyTorch's",
    "time_over_rmm": "Time over RMM's",
    "ahead": "Traces faster than both",
    "lagging_uncapped": f"Lag {LAG}: traces completed with no cap",
    "lagging_completed": f"Lag {LAG}: traces completed at 1.05x",
    "host_waits": f"Lag {LAG}: host waits at 1.05x",
    "stream_waits": f"Lag {LAG}: stream waits at 1.05x",
    "errors": "Runs that crashed or broke a driver rule",
}
RATIOS = ("smallest", "peak_held", "time_over_torch", "time_over_rmm")
NOTES = """\
Memory is over peak live bytes. Pairs are geometric mean / worst.
* On the traces that PyTorch expandable completes at 1.05x.
"(of N)" marks a figure that covers only the N traces on which its run completed.
The drivers are stand-ins, not GPUs: times are host bookkeeping, and the peers' streams never lag.\
"""


def figures_of(results: Results, allocator: str) -> dict[str, Figures]:
    traces = results[allocator]

    def each(name: str, figure: Callable[[Run], float], of: str = allocator) -> Figures:
        runs = {trace: results[of][trace].get(name, {}) for trace in traces}
        return {trace: figure(run) if run.get("completed") else None for trace, run in runs.items()}

    def completes(name: str) -> Figures:
        return {trace: int(runs[name]["completed"]) for trace, runs in traces.items()}

    def calls(*names: str) -> Figures:
        counts = each("tight", lambda run: sum(run[name] for name in names))
        return {it: counts[it] for it in traces if results[EXPANDABLE][it]["tight"]["completed"]}

    def times(of: str) -> Figures:
        return each("timed", lambda run: run["ns_per_op"], of)

    def time_over(peer: str) -> Figures:
        pairs = zip(times(allocator).items(), times(peer).values(), strict=True)
        return {
            trace: ours / theirs if ours and theirs else None for (trace, ours), theirs in pairs
        }

    torch, rmm = time_over(TORCH), time_over(RMM)
    held = each("uncapped", lambda run: run["peak_reserved"] / run["peak_live"])
    return {
        "smallest": each("smallest", lambda run: run["capacity"] / run["peak_live"]),
        # A slab is the whole device, whatever the trace.
        "peak_held": {} if allocator == RMM else held,
        "completed": completes("tight"),
        "map_calls": calls("maps", "unmaps"),
        "memory_calls": calls("creates", "releases", "mallocs", "frees"),
        "ns_per_op": times(allocator),
        "time_over_torch": torch,
        "time_over_rmm": rmm,
        "ahead": {
            it: int(max(a, b) < 1) if (a := torch[it]) and (b := rmm[it]) else None for it in traces
        },
        "lagging_uncapped": completes("uncapped_lagging"),
        "lagging_completed": completes("tight_lagging"),
        "host_waits": each("tight_lagging", lambda run: run["syncs"]),
        "stream_waits": each("tight_lagging", lambda run: run["waits"]),
        "errors": {it: sum("error" in run for run in runs.values()) for it, runs in traces.items()},
    }


def summarise(row: str, figures: Figures) -> Summary:
    values = [value for value in figures.values() if value is not None]
    summary: Summary = {"traces": len(values), "missing": len(figures) - len(values)}
    if values and row in (*RATIOS, "ns_per_op"):
        summary.update(geometric_mean=geometric_mean(values), worst=max(values))
    elif values:
        summary["total"] = sum(values)
    return summary


def number(row: str, value: float | None) -> str:
    decimals = 3 if row in RATIOS else 1 if row == "ns_per_op" else 0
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

"""Prints the table of docs/performance.md and draws its plot, from the JSON of a run. Needs matplotlib."""

import argparse
import json
from collections.abc import Iterator, Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure

from .report import Row

PLOT = Path(__file__).parents[2] / "docs" / "performance.svg"
PEER = "humming"


def cell(times: dict[str, float]) -> str:
    text = f"{times['ours']:.1f} / {times[PEER]:.1f}"
    return f"**{text}**" if times["ours"] > times[PEER] else text


def table(rows: Sequence[Row], cases: Sequence[str]) -> Iterator[str]:
    times = {(row["case"], row["n"], row["k"], row["m"]): row["microseconds"] for row in rows}
    yield f"| N x K | M | cuBLAS bf16 | {' | '.join(cases)} |"
    yield "|---" + "|---:" * (2 + len(cases)) + "|"
    for n, k, m in dict.fromkeys(key[1:] for key in times if key[0] == cases[0]):
        cells = " | ".join(cell(times[case, n, k, m]) for case in cases)
        yield f"| {n}x{k} | {m} | {times[cases[0], n, k, m]['cublas']:.1f} | {cells} |"


def plot(rows: Sequence[Row], cases: Sequence[str], card: str) -> Figure:
    figure = Figure(figsize=(3 * len(cases), 3.4), layout="constrained")
    panels = figure.subplots(1, len(cases), sharey=True, squeeze=False)[0]
    for axes, case in zip(panels, cases, strict=True):
        own = [row for row in rows if row["case"] == case]
        for n, k in dict.fromkeys((row["n"], row["k"]) for row in own):
            points = {row["m"]: row["microseconds"] for row in own if (row["n"], row["k"]) == (n, k)}
            speedups = [times[PEER] / times["ours"] for times in points.values()]
            axes.plot(list(points), speedups, marker="o", markersize=3, label=f"{n}x{k}")
        axes.axhline(1, color="black", linewidth=1)
        axes.set(title=case, xlabel="M", xscale="log")
        axes.set_xticks(list(points), list(map(str, points)), fontsize=8)
        axes.minorticks_off()
    panels[0].set_ylabel("Humming's time over ours")
    panels[-1].legend(title="N x K", fontsize=8)
    figure.suptitle(f"{card}. Below the line, Humming is faster.")
    return figure


def main() -> None:
    parser = argparse.ArgumentParser("python -m maint.bench.publish", description=__doc__)
    parser.add_argument("json", type=Path, nargs="+", help="of one card; the first case must have cuBLAS too")
    runs = [json.loads(path.read_text()) for path in parser.parse_args().json]
    rows = [row for run in runs for row in run["gemms"] if PEER in row["microseconds"]]
    cases = list(dict.fromkeys(row["case"] for row in rows))
    print(*table(rows, cases), sep="\n")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "tl_blockscaled"}):
        plot(rows, cases, runs[0]["card"]).savefig(PLOT, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    main()

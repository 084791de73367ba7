"""Draw the docs' pictures, beside this file: python docs/pictures/draw.py"""

import json
from itertools import groupby
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

HERE = Path(__file__).resolve().parent
BLUE, ORANGE, GREEN, GREY = "#a6cee3", "#fdbf6f", "#b2df8a", "#f0f0f0"


def canvas(width: float, height: float, inches: float) -> tuple[Figure, Axes]:
    """A sheet on which y runs downwards, and a unit is this many inches."""
    figure = Figure(figsize=(width * inches, height * inches))
    axes = figure.add_axes((0, 0, 1, 1), xlim=(0, width), ylim=(height, 0))
    axes.axis("off")
    return figure, axes


def box(axes: Axes, x: float, y: float, width: float, colour: str, text: str = "") -> None:
    axes.add_patch(Rectangle((x, y), width, 1, facecolor=colour, edgecolor="#555555", lw=0.6))
    axes.text(x + width / 2, y + 0.5, text, ha="center", va="center")


def label(axes: Axes, x: float, y: float, text: str, bold: bool = False) -> None:
    axes.text(x, y + 0.5, text, va="center", weight="bold" if bold else "normal")


def cache() -> Figure:
    figure, axes = canvas(27, 9.5, 0.32)
    words = ["The", "best", "way", "to", "learn", "is"]
    label(axes, 0.5, 0.5, "slot", bold=True)
    for slot in range(7):
        axes.text(8.3 + 2.6 * slot, 1, str(slot), ha="center", va="center")
    passes = [("prefill", 0, 4), ("decode, pos = 4", 4, 5), ("decode, pos = 5", 5, 6)]
    for number, (name, first, end) in enumerate(passes):
        y = 1.7 + 1.8 * number
        label(axes, 0.5, y, name, bold=True)
        for slot in range(7):
            colour = BLUE if slot < first else ORANGE if slot < end else GREY
            box(axes, 7 + 2.6 * slot, y, 2.6, colour, words[slot] if slot < end else "")
    label(
        axes, 0.5, 6.6, "A slot holds one token's key and value. Each layer has slots of its own."
    )
    legend = [(0.5, ORANGE, "computed in this pass"), (9.5, BLUE, "only read"), (15, GREY, "empty")]
    for x, colour, meaning in legend:
        box(axes, x, 8, 1, colour)
        label(axes, x + 1.3, 8, meaning)
    return figure


def launches() -> Figure:
    figure, axes = canvas(30, 11, 0.29)
    kernels = ["norm", "qkv", "attend", "proj", "add"]
    label(axes, 0.5, 0.3, "Without a graph, the GPU waits for each launch", bold=True)
    label(axes, 0.5, 5.0, "With a graph, one launch starts them all", bold=True)
    for y in (1.5, 6.2):
        label(axes, 0.5, y, "Python")
        label(axes, 0.5, y + 1.4, "GPU")
    box(axes, 3.5, 6.2, 4.6, BLUE, "replay")
    for i, name in enumerate(kernels):
        box(axes, 3.5 + 4.6 * i, 1.5, 4.6, BLUE, f"launch {name}")
        box(axes, 8.1 + 4.6 * i, 2.9, 2.2, ORANGE, name)
        box(axes, 8.1 + 2.2 * i, 7.6, 2.2, ORANGE, name)
    axes.annotate("time", (12, 9.9), (3.5, 9.9), va="center", arrowprops={"arrowstyle": "->"})
    return figure


def rows() -> Figure:
    """The schedules that lessons/continuous_batching.py prints."""
    schedules = {
        "Static: the next batch waits for the longest text": [
            "A" * 25 + "D" * 5 + "-" * 16 + "G" * 8 + "-" * 9,
            "B" * 3 + "-" * 22 + "E" * 21 + "H" * 4 + "-" * 13,
            "C" * 7 + "-" * 18 + "F" * 2 + "-" * 19 + "I" * 17,
        ],
        "Continuous: the next text takes the first free row": [
            "A" * 25 + "-" * 14,
            "B" * 3 + "D" * 5 + "F" * 2 + "G" * 8 + "H" * 4 + "I" * 17,
            "C" * 7 + "E" * 21 + "-" * 11,
        ],
    }
    figure, axes = canvas(29, 11.7, 0.3)
    for number, (title, timeline) in enumerate(schedules.items()):
        top = 0.3 + 5 * number
        label(axes, 0.5, top, title, bold=True)
        for row, names in enumerate(timeline):
            y = top + 1.2 + row
            label(axes, 0.5, y, f"row {row}")
            x = 3.0
            for name, passes in groupby(names):
                width = 0.4 * len(list(passes))
                if name == "-":
                    box(axes, x, y, width, GREY)
                else:
                    colour = [BLUE, ORANGE, GREEN][(ord(name) - ord("A")) // 3]
                    box(axes, x, y, width, colour, name)
                x += width
    arrow = {"arrowstyle": "->"}
    axes.annotate("decode passes", (14, 10.6), (3, 10.6), va="center", arrowprops=arrow)
    for x, colour in [(15, BLUE), (16, ORANGE), (17, GREEN), (24, GREY)]:
        box(axes, x, 10.1, 1, colour)
    label(axes, 18.3, 10.1, "the static batches")
    label(axes, 25.3, 10.1, "empty")
    return figure


def roofline() -> Figure:
    """gpt2's decode step on the GPU, from the benchmark's results."""
    results = json.loads((HERE.parent / "results/gpt2/results.json").read_text())
    bandwidth = results["setup"]["ceilings"]["bytes_per_s"] / 1e12
    peak = results["setup"]["ceilings"]["flops_per_s"] / 1e12
    weights = 123.7e6  # that take part in a step, each with a multiplication and an addition

    figure = Figure(figsize=(8.6, 4.8), layout="constrained")
    axes = figure.subplots()
    axes.plot([0.5, peak / bandwidth, 3000], [0.5 * bandwidth, peak, peak], "k")
    axes.text(1.5, 40, f"memory-bound:\n{bandwidth:.1f} TB/s")
    axes.text(200, peak * 1.15, f"compute-bound: {peak:.0f} TFLOP/s")
    for engine, colour in [
        ("fused", "#d62728"),
        ("cuda_graphs", "#0044aa"),
        ("kv_cache", "#56b4e9"),
    ]:
        steps = [row for row in results["rows"] if row["engine"] == engine]
        flops = [2 * weights * row["decode_tokens_per_s"] for row in steps]  # a second
        x = [f / (row["gb_per_s"] * 1e9) for f, row in zip(flops, steps, strict=True)]
        y = [f / 1e12 for f in flops]
        axes.plot(x, y, "o-", color=colour, label=engine, ms=4)
    for row, point in zip(steps, zip(x, y, strict=True), strict=True):
        axes.annotate(f"batch {row['batch_size']}", point, (6, -10), textcoords="offset points")
    axes.set(xscale="log", yscale="log", xlim=(0.5, 3000), ylim=(0.03, 2000))
    axes.set(xlabel="FLOPs for each byte read", ylabel="TFLOP/s")
    axes.set_title(f"gpt2's decode pass on an {results['setup']['device_name']}")
    axes.legend(loc="lower right", frameon=False)
    axes.grid(alpha=0.3)
    return figure


def speed() -> Figure:
    """The README's table. transformers gets the better of its two ways."""
    figure = Figure(figsize=(10, 2.4), layout="constrained")
    cases = [("H100", "gpt2", 1), ("H100", "gpt2", 512), ("Two CPU cores", "cpu", 1)]
    names = ["baseline", "transformers", "kv_cache", "cuda_graphs", "fused"]
    for axes, (machine, folder, size) in zip(
        figure.subplots(1, 3, sharey=True), cases, strict=True
    ):
        results = json.loads((HERE.parent / f"results/{folder}/results.json").read_text())
        best = dict.fromkeys(names, 0.0)
        for row in results["rows"]:
            name = row["engine"].removesuffix("_static")
            if name in best and row["batch_size"] == size:
                best[name] = max(best[name], row["decode_tokens_per_s"])
        bars = axes.barh(names, list(best.values()), color=[BLUE] * 4 + [ORANGE])
        labels = [f"{value:,.0f}" if value else "needs a GPU" for value in best.values()]
        axes.bar_label(bars, labels, padding=3)
        axes.set(title=f"{machine}, batch {size}", xlabel="tokens/s", xticks=[], ylim=(4.6, -0.6))
        axes.margins(x=0.3)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    return figure


if __name__ == "__main__":
    for picture in (cache, launches, rows, roofline, speed):
        picture().savefig(HERE / f"{picture.__name__}.png", dpi=100)

"""The benchmark's results file, table and plot."""

import json
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from nanogpt_inference.backends.memory import is_out_of_memory
from nanogpt_inference.checks import Unavailable

COLUMNS = {  # key: heading, format
    "decode_tokens_per_s": ("tokens/s", ",.1f"),
    "gb_per_s": ("GB/s", ",.1f"),
    "step_us": ("step us", ",.0f"),
    "spread": ("spread", ".1%"),
    "floor_us": ("floor us", ",.0f"),
    "ttft_ms": ("first ms", ",.2f"),
    "peak_memory_gb": ("peak GB", ".2f"),
    "startup_s": ("start-up s", ".1f"),
}
NO_FIGURES: dict[str, Any] = dict.fromkeys(COLUMNS)
PANELS = {
    "decode_tokens_per_s": "Decode throughput (tokens/s)",
    "ttft_ms": "Time to first token (ms)",
    "peak_memory_gb": "Peak memory (GB)",
}
CEILING = "the hardware's ceiling"
COLOURS = {
    "baseline": "#999999",
    "kv_cache": "#56b4e9",
    "sampling": "#009e73",
    "cuda_graphs": "#0044aa",
    "traced": "#e377c2",
    "fused": "#d62728",
    "compiled": "#9467bd",
    "transformers": "#e69f00",
    "transformers_static": "#8c564b",
}


class Results:
    """Prints and saves each row as it comes, so that an interrupted sweep keeps what it has."""

    def __init__(self, folder: Path) -> None:
        self.path = folder / "results.json"
        self.rows: list[dict[str, Any]] = []
        try:
            folder.mkdir(parents=True, exist_ok=True)
            tempfile.TemporaryFile(dir=folder).close()
        except OSError as error:
            raise ValueError(
                f"cannot write in {folder} ({error.strerror}): change `results_dir`"
            ) from error

    def begin(self, setup: dict[str, Any]) -> None:
        """An earlier run's files stay, under a number."""
        self.setup = setup
        files = [self.path, self.path.with_name("bench.png")]
        n = 1
        while any(file.with_stem(f"{file.stem}-{n}").exists() for file in files):
            n += 1
        for file in filter(Path.exists, files):
            kept = file.rename(file.with_stem(f"{file.stem}-{n}"))
            warnings.warn(f"the earlier {file.name} is now {kept}", stacklevel=2)
        print(header(setup), flush=True)

    @contextmanager
    def row(self, engine: str, batch_size: int, floor_us: float) -> Iterator[dict[str, Any]]:
        """A row to fill in. If the engine cannot run or runs out of memory, its status says so."""
        row = {
            "engine": engine,
            "batch_size": batch_size,
            "status": "ok",
            **NO_FIGURES,
            "floor_us": floor_us,
        }
        try:
            yield row
        except Unavailable as error:
            row["status"] = f"skipped: {error}".removesuffix("; choose another")  # we go on anyway
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            row["status"] = "out of memory"
        self.rows.append(row)
        self._save(line(row))

    def has_figures(self, engine: str) -> bool:
        return {row["status"] for row in self.rows if row["engine"] == engine} == {"ok"}

    def add_ragged(self, job: dict[str, Any]) -> None:
        speed = f"{job['prompts']:,} prompts, {job['tokens_per_s']:,.1f} tokens/s"
        full = f"the batch was {job['kept_share']:.0%} full on average"
        self._save(f"a job of mixed lengths on {job['engine']}: {speed}; {full}", ragged=job)

    def _save(self, shown: str, **more: Any) -> None:
        self.path.write_text(
            json.dumps({"setup": self.setup, "rows": self.rows, **more}, indent=1) + "\n"
        )
        print(shown, flush=True)


def title(setup: dict[str, Any]) -> str:
    work, weights = setup["workload"], " (random weights)" if setup.get("random_weights") else ""
    dtype = setup["dtype"]
    if setup.get("half_weights"):
        dtype += " (fused reads float16 weights)"
    return (
        f"{setup['model']}{weights}, {dtype}, {setup['device_name']}: "
        f"{work['prompt_length']}-token prompts, {work['max_new_tokens']} new tokens"
    )


def header(setup: dict[str, Any]) -> str:
    headings = "".join(f"{heading:>12}" for heading, _ in COLUMNS.values())
    return f"{title(setup)}\n{'engine':<20}{'batch':>6}{headings}"


def line(row: dict[str, Any]) -> str:
    text = f"{row['engine']:<20}{row['batch_size']:>6}"
    if row["status"] != "ok":
        return f"{text}    {row['status']}"
    for key, (_, spec) in COLUMNS.items():
        text += f"{'-' if row.get(key) is None else format(row[key], spec):>12}"
    for part in row.get("profile", []):
        text += f"\n{part['us']:>14.1f} us {part['calls']:>7.2f} x  {part['kernel']}"
    return text


def plot(results: Path) -> None:
    """Draw bench.png beside a results file."""
    from matplotlib.figure import Figure

    try:
        saved = json.loads(results.read_text())
        heading, rows = title(saved["setup"]), sorted(saved["rows"], key=lambda r: r["batch_size"])
        # The floor is the least time for a step, so it gives the most tokens a second. Where the
        # engines' weights differ in size, that of the smallest counts.
        ceiling: dict[int, float] = {}
        for row in rows:
            size = row["batch_size"]
            ceiling[size] = max(ceiling.get(size, 0), size / row["floor_us"] * 1e6)
    except (KeyError, TypeError, ValueError) as error:
        raise ValueError(f"expected bench.py's results.json in {results}: {error!r}") from error

    figure = Figure(figsize=(13, 5), layout="constrained")
    panels = dict(zip(PANELS, figure.subplots(1, len(PANELS)), strict=True))
    if len(ceiling) == 1:
        figure.suptitle(f"{heading}, batch {rows[0]['batch_size']}")
        _draw_bars(panels, rows, ceiling)
    else:
        figure.suptitle(heading)
        _draw_lines(panels, rows, ceiling)
    throughput = panels["decode_tokens_per_s"]
    figure.legend(handles=throughput.lines[:], loc="outside lower center", ncols=5, frameon=False)
    figure.savefig(results.with_name("bench.png"), dpi=110)


def _draw_bars(panels: dict[str, Any], rows: list[dict], ceiling: dict[int, float]) -> None:
    """For one batch size: a bar for each engine."""
    panels["decode_tokens_per_s"].axvline(*ceiling.values(), color="k", ls=":", label=CEILING)
    for key, axes in panels.items():
        values = {r["engine"]: r[key] for r in rows if r[key]}
        colours = [COLOURS.get(engine, "black") for engine in values]  # a user may add an engine
        bars = axes.barh(list(values), list(values.values()), color=colours)
        _, spec = COLUMNS[key]
        axes.bar_label(bars, [format(value, spec) for value in values.values()], padding=3)
        axes.set_title(PANELS[key])
        axes.margins(x=0.2)
        axes.invert_yaxis()


def _draw_lines(panels: dict[str, Any], rows: list[dict], ceiling: dict[int, float]) -> None:
    """For several: a line for each engine, on logarithmic axes."""
    from matplotlib.ticker import FuncFormatter, LogLocator, NullFormatter

    sizes = list(ceiling)
    panels["decode_tokens_per_s"].plot(sizes, list(ceiling.values()), "k:", label=CEILING)
    for key, axes in panels.items():
        for engine in dict.fromkeys(row["engine"] for row in rows):
            colour = COLOURS.get(engine, "black")
            points = [(r["batch_size"], r[key]) for r in rows if r["engine"] == engine and r[key]]
            if points:
                style = "s--" if engine.startswith(("compiled", "transformers")) else "o-"
                axes.plot(*zip(*points, strict=True), style, color=colour, label=engine, ms=4)
        axes.set(title=PANELS[key], xlabel="Batch size", xscale="log", yscale="log")
        axes.set_xticks(sizes, [str(size) for size in sizes])
        axes.set_xticks([], minor=True)
        low, high = axes.get_ylim()
        axes.yaxis.set_major_locator(LogLocator(subs=(1,) if high > 300 * low else (1, 2, 3, 5)))
        axes.yaxis.set_major_formatter(FuncFormatter(lambda y, _: f"{y:,.7g}"))
        axes.yaxis.set_minor_formatter(NullFormatter())
        axes.grid(alpha=0.3)

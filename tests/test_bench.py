"""What the benchmark reports. How fast anything is, no test says."""

import json
import sys

import pytest
import torch
from helpers import CUDA, assert_refused
from matplotlib.figure import Figure

from nanogpt_inference import bench
from nanogpt_inference.benchmark import floor as bench_floor
from nanogpt_inference.benchmark import report as bench_report
from nanogpt_inference.model import GPT, GPTConfig

FIGURES = [
    "decode_tokens_per_s",
    "gb_per_s",
    "step_us",
    "floor_us",
    "ttft_ms",
    "peak_memory_gb",
    "spread",
    "startup_s",
]


@pytest.fixture
def sweep(cli, out_dir, tmp_path, monkeypatch):
    monkeypatch.setattr(
        bench_floor, "ceilings", lambda *_: {"bytes_per_s": 1e12, "flops_per_s": 1e15}
    )

    def run(*arguments):
        status, out, _ = cli(
            bench,
            f"--out_dir={out_dir}",
            f"--results_dir={tmp_path}",
            "--prompt_length=4",
            "--max_new_tokens=12",
            "--repeats=2",
            "--ragged=0",
            *arguments,
        )
        assert status == 0
        return out, json.loads((tmp_path / "results.json").read_text())

    return run


def test_results_table_and_plot(sweep, cli, tmp_path):
    out, results = sweep(
        "--engines=baseline,kv_cache,sampling,fused,transformers", "--batch_sizes=1,3"
    )
    assert {"device_name", "model", "dtype", "versions", "workload"} <= results["setup"].keys()
    assert len(results["rows"]) == len(out.splitlines()) - 2 == 10
    for row in results["rows"]:
        if row["engine"] == "sampling" and not CUDA:
            assert row["status"] == "skipped: engine sampling needs a CUDA GPU"
            assert row["step_us"] is None
        else:
            assert (
                row["status"] == "ok"
                and row["repeats"] == 2
                and all(row[key] > 0 for key in FIGURES)
            )
            assert row["decode_tokens_per_s"] == pytest.approx(
                row["batch_size"] / row["step_us"] * 1e6
            )
    drawn = (tmp_path / "bench.png").read_bytes()
    (tmp_path / "bench.png").unlink()
    assert cli(bench, f"--plot={tmp_path / 'results.json'}")[0] == 0
    assert (tmp_path / "bench.png").read_bytes() == drawn and drawn.startswith(b"\x89PNG")


def drawn(sizes, tmp_path, monkeypatch):
    """The panel of throughput for some made-up results, where `fused` has the lower floor."""
    figures = []
    monkeypatch.setattr(Figure, "savefig", lambda figure, *_, **__: figures.append(figure))
    rows = [
        dict.fromkeys(FIGURES, speed * size) | {"engine": name, "batch_size": size, "floor_us": us}
        for name, speed, us in [("kv_cache", 10, 8000), ("fused", 200, 4000), ("mine", 30, 8000)]
        for size in sizes
    ]
    workload = {"prompt_length": 4, "max_new_tokens": 9}
    setup = {"model": "tiny", "dtype": "float32", "device_name": "cpu", "workload": workload}
    (tmp_path / "results.json").write_text(json.dumps({"setup": setup, "rows": rows}))
    bench_report.plot(tmp_path / "results.json")
    return figures[0].axes[0]


def test_one_batch_size_gives_a_bar_for_each_engine(tmp_path, monkeypatch):
    panel = drawn([2], tmp_path, monkeypatch)
    names = [label.get_text() for label in panel.get_yticklabels()]
    assert names == ["kv_cache", "fused", "mine"]
    assert [bar.get_width() for bar in panel.patches] == [20, 400, 60]
    assert [line.get_xdata()[0] for line in panel.lines] == [500]


def test_several_give_a_line_for_each_engine(tmp_path, monkeypatch):
    panel = drawn([1, 8], tmp_path, monkeypatch)
    assert {line.get_label(): list(line.get_ydata()) for line in panel.lines} == {
        bench_report.CEILING: [250, 2000],
        "kv_cache": [10, 80],
        "fused": [200, 1600],
        "mine": [30, 240],
    }


DECODE = GPT.decode


def broken(monkeypatch, decode):
    monkeypatch.setattr(GPT, "decode", decode)


def test_a_wrong_engine_gets_no_speed(sweep, monkeypatch):
    # The position is frozen.
    broken(monkeypatch, lambda model, idx, pos, cache: DECODE(model, idx, pos * 0 + 4, cache))
    (row,) = sweep("--engines=kv_cache", "--batch_sizes=2")[1]["rows"]
    assert (row["status"], row["decode_tokens_per_s"]) == ("wrong tokens", None)


def test_out_of_memory_marks_a_row_and_the_sweep_goes_on(sweep, monkeypatch, tmp_path):
    def decode(model, idx, pos, cache):
        if len(idx) == 2:
            torch.empty(2**50, device=idx.device)
        assert json.loads((tmp_path / "results.json").read_text())["rows"]  # saved as they finish
        return DECODE(model, idx, pos, cache)

    broken(monkeypatch, decode)
    rows = sweep("--engines=kv_cache", "--batch_sizes=2,1")[1]["rows"]
    assert [row["status"] for row in rows] == ["out of memory", "ok"]


def test_profile(sweep):
    (row,) = sweep(
        f"--engines={'fused' if CUDA else 'kv_cache'}", "--batch_sizes=1", "--profile=True"
    )[1]["rows"]
    attention = [
        part
        for part in row["profile"]
        if "_attend" in part["kernel"] or "attention" in part["kernel"]
    ]
    assert {part["calls"] for part in attention} == {2} and attention[0]["us"] > 0


def test_a_cpus_profile_has_the_calls_into_c(sweep):
    _, results = sweep("--engines=fused", "--device=cpu", "--batch_sizes=1", "--profile=True")
    calls = {part["kernel"]: part["calls"] for part in results["rows"][0]["profile"]}
    assert calls["forward (C)"] == calls["sample (C)"] == 1


def test_the_ragged_job_runs_on_the_last_engine_that_ran(sweep):
    out, results = sweep("--engines=kv_cache,baseline", "--batch_sizes=1", "--ragged=30")
    job = results["ragged"]
    assert (job["engine"], job["prompts"], job["kept_share"]) == (
        "kv_cache",
        30,
        1,
    ) and "100% full" in out
    assert 30 < job["tokens"] < 30 * 8 and job["tokens_per_s"] > 0


def test_the_defaults_fit_a_short_window_and_an_earlier_run_is_kept(cli, sweep, out_dir, tmp_path):
    earlier = sweep("--engines=kv_cache", "--batch_sizes=1")[1]
    arguments = [
        f"--out_dir={out_dir}",
        f"--results_dir={tmp_path}",
        "--engines=kv_cache",
        "--batch_sizes=2",
        "--ragged=0",
    ]
    assert cli(bench, *arguments)[0] == 0
    workload = json.loads((tmp_path / "results.json").read_text())["setup"]["workload"]
    assert (workload["prompt_length"], workload["max_new_tokens"]) == (4, 12)
    assert (
        json.loads((tmp_path / "results-1.json").read_text()) == earlier
        and (tmp_path / "bench-1.png").exists()
    )
    assert_refused(cli(bench, *arguments, "--max_new_tokens=50"), "block_size")


@pytest.mark.skipif(sys.platform != "linux", reason="even root cannot write in /proc")
def test_a_read_only_folder_is_refused_before_the_model_loads(cli):
    assert_refused(cli(bench, "--results_dir=/proc", "--init_from=./absent"), "--results_dir")


def test_the_floor():
    with torch.device("meta"):
        model = GPT(GPTConfig(vocab_size=50257)).half()
    setup = {
        "dtype": "float16",
        "workload": {"prompt_length": 32, "max_new_tokens": 100},
        "ceilings": {"bytes_per_s": 4.22e12, "flops_per_s": 790e12},
    }
    assert [round(bench_floor.step_us(model, rows, setup)) for rows in (1, 512)] == [59, 425]
    setup["ceilings"]["flops_per_s"] = 1e12
    assert round(bench_floor.step_us(model, 1, setup)) == 247


@pytest.mark.parametrize(
    ("argument", "words"),
    [
        ("--engines=fast", "fast"),
        ("--batch_sizes=1,0", "batch_sizes"),
        ("--max_new_tokens=1", "at least"),
        ("--init_from=tiny", "gpt2-xl"),
        ("--plot=nowhere.json", "nowhere"),
    ],
)
def test_bad_settings(cli, tmp_path, argument, words):
    assert_refused(
        cli(bench, "--random_weights=True", f"--results_dir={tmp_path}", argument), words
    )


def test_lengths_that_were_given_are_obeyed_or_refused(cli, out_dir, tmp_path):
    flags = [f"--out_dir={out_dir}", f"--results_dir={tmp_path}"]
    assert_refused(cli(bench, *flags, "--prompt_length=32", "--max_new_tokens=100"), "block_size")

"""The command, as its users meet it."""

import dataclasses
import io
import os
import subprocess
import sys

import pytest
import torch
from helpers import (
    GPT2,
    ROOT,
    SEPARATOR,
    assert_refused,
    records,
    scripted_checkpoint,
)

from nanogpt_inference import sample
from nanogpt_inference.loading.hub import pretrained_file

SAMPLE = [sys.executable, str(ROOT / "sample.py")]
SHORT = ["--device=cpu", "--max_new_tokens=20"]


@pytest.mark.slow
def test_real_gpt2_from_another_folder(tmp_path):
    arguments = [
        "--start=The capital of France is",
        "--temperature=0",
        "--num_samples=2",
        "--max_new_tokens=8",
    ]
    arguments += [f"--init_from={GPT2}"] * (GPT2 != "gpt2")
    pretrained_file(GPT2, "model.safetensors")  # which fills the cache
    env = os.environ | {"HF_HUB_OFFLINE": "1"}
    done = subprocess.run(SAMPLE + arguments, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert (
        done.stdout
        == f"The capital of France is the capital of the French Republic, and{SEPARATOR}" * 2
    )
    *notices, last = done.stderr.splitlines()
    assert len([notice for notice in notices if "compiling" not in notice]) == 0
    assert last.startswith("engine fused: 16 tokens") and "first token" in last


def test_help_lists_every_setting(cli):
    status, out, _ = cli(sample, "--help")
    assert status == 0
    for field in dataclasses.fields(sample.Settings):
        assert f"--{field.name}={field.default!r}" in out and field.metadata["meaning"] in out
    listed = [line.split("=")[0].strip() for line in out.splitlines() if line.startswith("  --")]
    assert len(listed) == len(set(listed))
    assert listed[0] == "--init_from" and listed[listed.index("--compile") + 1] == "--engine"


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--temprature=1", "--temperature?"),
        ("--temperature=-1", "temperature"),
        ("--temperature=nan", "temperature"),
        ("--temperature=hot", "a number"),
        ("--top_p=1.5", "top_p"),
        ("--top_p=-0.1", "top_p"),
        ("--repetition_penalty=0", "repetition_penalty"),
        ("--logprobs --format=text", "JSON Lines"),
        ("--per_prompt", "--prompts"),
        ("--output=", "needs a file"),
        ("--output=. --engine=kv_cache", "regular file"),
        ("--output=no/such/folder/rows --engine=kv_cache", "cannot write"),
        ("--top_k=-1", "top_k"),
        ("--top_k", "needs a value"),
        ("--num_samples=0", "num_samples"),
        ("--max_new_tokens=1000001", "max_new_tokens"),
        ("--batch_size=0", "batch_size"),
        ("--stride=17", "block_size"),
        ("--seed=" + "9" * 30, "seed"),
        ("--device=cuda:99", "cannot run on cuda:99"),
        ("--device=tpu", "--device"),
        ("--dtype=int4", "--dtype"),
        ("--engine=fast", "--engine"),
        ("--engine=fused --dtype=float16", "float32"),
        ("--engine=sampling", "CUDA GPU"),
        ("--format=xml", "--format"),
        ("--compile=maybe", "True or False"),
        ("hello", "config file"),
        ("--start=", "end-of-text"),
        ("--start=aQ", "'Q'"),
        ("--start=FILE:nowhere", "nowhere"),
        ("--prompts=nowhere", "nowhere"),
        ("--prompts=", "needs a file"),
        ("--start=a --prompts=-", "only one"),
        ("--out_dir=./no/such/folder", "no folder"),
        ("--stop=\udcff", "--stop"),
    ],
)
def test_bad_settings(cli, out_dir, arguments, words):
    assert_refused(cli(sample, f"--out_dir={out_dir}", "--device=cpu", *arguments.split()), words)


def test_the_checkpoint_in_out_is_the_default(cli, out_dir, monkeypatch):
    monkeypatch.chdir(out_dir.parent)
    status, out, _ = cli(sample, "--max_new_tokens=5")
    assert status == 0 and [len(text) for text in out.split(SEPARATOR)] == [6] * 10 + [0]


def test_500_greedy_tokens_match_the_baseline_despite_dropout(cli, out_dir):
    arguments = [f"--out_dir={out_dir}", "--temperature=0", "--num_samples=1", "--dtype=float32"]
    best, baseline = (
        cli(sample, *arguments)[1],
        cli(sample, *arguments, "--engine=baseline", "--seed=2")[1],
    )
    assert best == baseline and len(best) == 501 + len(SEPARATOR)


def test_seeds(cli, out_dir):
    first, again, other = (
        cli(sample, f"--out_dir={out_dir}", *SHORT, f"--seed={s}")[1] for s in (1, 1, 2)
    )
    assert first == again != other


def test_jsonl_and_stop(cli, out_dir, tmp_path):
    (tmp_path / "p.txt").write_text("ab\n\n你好\n", encoding="utf-8")
    arguments = [f"--prompts={tmp_path / 'p.txt'}", "--format=jsonl", "--stop=a", "--temperature=9"]
    _, out, err = cli(sample, f"--out_dir={out_dir}", *SHORT, *arguments, "--batch_size=3")
    found = records(out)
    assert list(found[0])[:6] == [
        "prompt_index",
        "sample_index",
        "prompt",
        "text",
        "tokens",
        "finish_reason",
    ]
    assert [(r["prompt_index"], r["sample_index"], r["prompt"]) for r in found] == [
        (i, j, prompt) for i, prompt in enumerate(["ab", "你好"]) for j in range(10)
    ]
    assert {(r["finish_reason"], len(r["tokens"]) == 20) for r in found} == {
        ("stop", False),
        ("length", True),
    }
    assert not any("a" in r["text"] for r in found)
    assert f": {sum(len(r['tokens']) for r in found)} tokens" in err[-1]


def test_a_bad_line_stops_the_run_before_any_output(cli, out_dir, tmp_path):
    (tmp_path / "p.txt").write_text("ab\n\naQ\n")
    result = cli(
        sample, f"--out_dir={out_dir}", *SHORT, f"--prompts={tmp_path / 'p.txt'}", "--batch_size=1"
    )
    assert_refused(result, "line 3", "'Q'")


def test_overflow_names_the_dtype(cli, out_dir):
    saved = torch.load(out_dir / "ckpt.pt")
    saved["model"]["transformer.ln_f.weight"] *= 1e6
    torch.save(saved, out_dir / "ckpt.pt")
    assert_refused(
        cli(sample, f"--out_dir={out_dir}", "--dtype=float16", "--engine=kv_cache"), "float16"
    )
    assert cli(sample, f"--out_dir={out_dir}", *SHORT, "--dtype=bfloat16")[0] == 0


def test_interactive_survives_a_bad_prompt(cli, out_dir, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.StringIO("\ufeffab\nQ\ncd\r\n"))
    status, out, err = cli(sample, f"--out_dir={out_dir}", *SHORT, "--interactive=True")
    assert status == 0 and [(text[:2], len(text)) for text in out.split(SEPARATOR)[:-1]] == [
        ("ab", 22),
        ("cd", 22),
    ]
    assert sum("'Q'" in line for line in err) == 1


def test_a_new_seed_is_shown_and_repeats_the_run(cli, out_dir):
    (_, out, err), other = (
        cli(sample, f"--out_dir={out_dir}", *SHORT, "--seed=None") for _ in range(2)
    )
    assert (
        other[1]
        != out
        == cli(sample, f"--out_dir={out_dir}", *SHORT, f"--seed={err[-1].split('seed ')[1]}")[1]
    )


def test_stops_from_flags_and_files_and_a_typed_backslash(cli, out_dir, tmp_path):
    scripted_checkpoint(out_dir, "abc,def.")
    (tmp_path / "config.py").write_text('stop = [".", ","]')
    given = [
        f"--out_dir={out_dir}",
        "--start=a",
        "--num_samples=1",
        "--max_new_tokens=8",
        "--engine=kv_cache",
    ]
    for stops in (["--stop=,", "--stop=."], ["--stop=.", "--stop=,"], [tmp_path / "config.py"]):
        assert cli(sample, *given, *stops)[1] == "aabc" + SEPARATOR
    assert cli(sample, *given, tmp_path / "config.py", "--stop=e")[1] == "aabc,d" + SEPARATOR
    scripted_checkpoint(out_dir, "abc\ndef.")
    greedy = ["--top_p=0", "--temperature=1e6"]
    assert cli(sample, *given, "--stop=\\n", *greedy)[1] == "aabc" + SEPARATOR


def test_two_flags_that_name_two_models_are_refused(cli, out_dir):
    assert cli(sample, "--out_dir=elsewhere", f"--init_from={out_dir}", *SHORT)[0] == 0
    assert_refused(cli(sample, f"--out_dir={out_dir}", "--init_from=gpt2"), "--init_from=resume")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("settings.json", '{"top_k": 5, "compile": true}'),
        ("settings.yaml", "top_k: 5\nstart: Hello"),
        ("s.yml", "start: two words"),
        ("prompts.jsonl", '{"prompt": "a"}\n{"prompt": "b"}'),
        ("prompts.txt", "Hello"),
    ],
)
def test_data_is_no_config_file(cli, tmp_path, name, text):
    (tmp_path / name).write_text(text)
    assert_refused(cli(sample, tmp_path / name), name, "top_k = 50", "--prompts")


def test_a_switch_shows_the_traceback(cli, monkeypatch):
    monkeypatch.setenv("NANOGPT_TRACEBACK", "1")
    with pytest.raises(ValueError, match="top_k"):
        cli(sample, "--top_k=-1")


@pytest.mark.slow
def test_compile_without_a_compiler_is_refused(out_dir, tmp_path):
    env = os.environ | {"CXX": "no-such-compiler", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    arguments = [f"--out_dir={out_dir}", *SHORT, "--engine=kv_cache", "--compile"]
    done = subprocess.run(SAMPLE + arguments, env=env, capture_output=True, text=True)
    assert_refused((done.returncode, done.stdout, done.stderr.splitlines()), "--compile")


def test_a_misspelt_setting_in_a_config_file_is_refused(cli, out_dir, tmp_path):
    config = tmp_path / "config.py"
    config.write_text("prompt = 'ab'\nstart = prompt\nmax_iters = 5\nblock_size = 9\n")
    assert cli(sample, config, f"--out_dir={out_dir}", *SHORT)[0] == 0
    config.write_text("temprature = 0\n")
    assert_refused(cli(sample, config, f"--out_dir={out_dir}"), "did you mean temperature")


def test_the_last_line_gives_the_time_to_set_up_apart(cli, out_dir, monkeypatch):
    from nanogpt_inference.batching import runner
    from nanogpt_inference.terminal import output

    clock = [0.0]
    original = runner.ModelRunner.__init__

    def slowly(*arguments):
        clock[0] += 100
        original(*arguments)

    def now():
        clock[0] += 1e-4
        return clock[0]

    monkeypatch.setattr(runner.ModelRunner, "__init__", slowly)
    monkeypatch.setattr(output.time, "perf_counter", now)
    last = cli(sample, f"--out_dir={out_dir}", "--max_new_tokens=5")[2][-1]
    assert "50 tokens in 0.00 s" in last and "after 100.00 s to set up" in last


def test_the_last_line_says_how_the_weights_are_stored(cli, out_dir):
    def last_line(*arguments):
        return cli(sample, f"--out_dir={out_dir}", "--device=cpu", *arguments)[2][-1]

    assert "float16 weights" in last_line("--max_new_tokens=2")
    assert "float32 weights" in last_line("--max_new_tokens=2", "--dtype=float32")

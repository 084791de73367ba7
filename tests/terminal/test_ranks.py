"""Several ranks under torchrun."""

import os
import signal
import subprocess
import sys
import time

import pytest
import torch
from helpers import ROOT, SEPARATOR, records, tiny_model

from nanogpt_inference import load, sample

pytestmark = pytest.mark.slow
SAMPLE = [sys.executable, str(ROOT / "sample.py")]
SHORT = ["--device=cpu", "--max_new_tokens=20", "--engine=kv_cache"]
ALONE = ["--device=cpu", "--max_new_tokens=20", "--prompts=-", "--format=jsonl"]


def torchrun(*arguments, stdin=""):
    launcher = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc_per_node=2",
        "--rdzv_backend=c10d",
        "--rdzv_endpoint=127.0.0.1:0",
        "--local_addr=127.0.0.1",
        "--",
    ]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    command = [*launcher, SAMPLE[1], *arguments]
    return subprocess.run(
        command, input=stdin, env=env, capture_output=True, text=True, timeout=200
    )


def test_two_ranks_write_what_one_does_and_take_start(cli, out_dir):
    arguments = [
        f"--out_dir={out_dir}",
        *SHORT,
        "--start=ab",
        "--temperature=9",
        "--num_samples=9",
        "--batch_size=2",
    ]
    alone = cli(sample, *arguments)[1]
    assert torchrun(*arguments).stdout == alone and len(set(alone.split(SEPARATOR))) == 10


def test_two_ranks_share_starts_and_go_on_from_half_a_file(cli, out_dir, tmp_path):
    saved = torch.load(out_dir / "ckpt.pt")
    saved["model_args"]["block_size"] = 200
    saved["model"] = tiny_model(device="cpu", **saved["model_args"]).state_dict()
    torch.save(saved, out_dir / "ckpt.pt")
    prompts = ["abc"[i % 3] * 150 + "defgh"[i % 5] * (1 + i // 15) for i in range(45)]
    (tmp_path / "p.txt").write_text("\n".join(prompts))
    options = {"num_samples": 2, "max_new_tokens": 6, "temperature": 3, "seed": 1}
    arguments = [f"--{name}={value}" for name, value in options.items()]
    arguments += [f"--out_dir={out_dir}", f"--prompts={tmp_path / 'p.txt'}", "--dtype=float32"]
    arguments.append("--device=cpu")
    rows = tmp_path / "rows.jsonl"
    assert cli(sample, *arguments, f"--output={rows}")[0] == 0
    rows.write_text("".join(rows.read_text().splitlines(keepends=True)[:31]))
    assert torchrun(*arguments, f"--output={rows}", "--batch_size=8").returncode == 0

    gpt = load(out_dir, device="cpu", dtype="float32")
    job = gpt._job(prompts, dict(options))
    job.plan()
    assert all(job._prefixes)
    alone = [made.tokens for prompt in prompts for made in gpt.generate(prompt, **options)]
    assert [row["tokens"] for row in records(rows.read_text())] == alone


def test_two_ranks_go_on_after_sigkill(cli, out_dir, tmp_path):
    lines = "".join(f"{letter * (i + 1)}\n" for i, letter in enumerate("abcde")) * 60
    (tmp_path / "p.txt").write_text(lines)
    arguments = [
        f"--out_dir={out_dir}",
        *SHORT,
        "--dtype=float32",
        "--num_samples=2",
        "--temperature=3",
        "--stop=a",
    ]
    whole, cut = tmp_path / "whole.jsonl", tmp_path / "cut.jsonl"
    assert cli(sample, *arguments, f"--prompts={tmp_path / 'p.txt'}", f"--output={whole}")[0] == 0
    slowly = [f"--prompts={tmp_path / 'p.txt'}", f"--output={cut}", "--batch_size=1"]
    with subprocess.Popen([*SAMPLE, *arguments, *slowly]) as process:
        while not (cut.exists() and cut.stat().st_size) and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(signal.SIGSTOP)
        refusal = cli(sample, *arguments, f"--prompts={tmp_path / 'p.txt'}", f"--output={cut}")
        process.kill()
    assert (
        "another run is writing" in refusal[2][-1] and 0 < cut.stat().st_size < whole.stat().st_size
    )
    torchrun(*arguments, "--prompts=-", f"--output={cut}", stdin=lines)
    assert cut.read_bytes() == whole.read_bytes()


def test_ranks_refuse_together(out_dir):
    done = torchrun(f"--out_dir={out_dir}", *ALONE, stdin='{"text": "a"}\n')
    assert done.returncode and done.stderr.count("error: standard input line 1") == 1

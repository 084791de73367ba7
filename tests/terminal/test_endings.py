"""Signals, closed streams, terminals and the lack of memory."""

import os
import re
import select
import signal
import subprocess
import sys
import time

import pytest
import torch
from helpers import (
    ROOT,
    SEPARATOR,
    assert_refused,
    records,
    scripted_checkpoint,
)

from nanogpt_inference import sample
from nanogpt_inference.loading import checkpoint
from nanogpt_inference.terminal import command

SAMPLE = [sys.executable, str(ROOT / "sample.py")]
SHORT = ["--device=cpu", "--max_new_tokens=20", "--engine=kv_cache"]
ALONE = ["--device=cpu", "--max_new_tokens=20", "--prompts=-", "--format=jsonl"]


def start(*arguments, **options):
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    return subprocess.Popen(
        [*SAMPLE, *arguments],
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.default_int_handler),
        **pipes | options,
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("ending", "status"), [("pipe closes", 0), (signal.SIGINT, 130), (signal.SIGTERM, 143)]
)
def test_quiet_endings_with_a_slow_reader(out_dir, ending, status):
    prompt = "ab" * 3000  # so that a batch overfills the pipe, and each line takes several writes
    with start(
        f"--out_dir={out_dir}",
        *SHORT,
        *ALONE,
        "--num_samples=64",
        "--batch_size=64",
        env=os.environ | {"PYTHONUNBUFFERED": "1"},
    ) as process:
        process.stdin.write(f"{prompt}\n" * 300)
        process.stdin.close()
        first = process.stdout.readline()
        assert records(first)[0]["prompt"] == prompt
        if status:
            process.send_signal(ending)
            assert [row["sample_index"] for row in records(first + process.stdout.read())] == list(
                range(64)
            )
        process.stdout.close()
        # The one line is the notice of long prompts.
        assert (process.stderr.read().count("\n"), process.wait()) == (1, status)


@pytest.mark.slow
@pytest.mark.parametrize("redirection", ["2>&-", ">/dev/full"])
@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_closed_and_full_streams(cli, out_dir, redirection):
    arguments = [f"--out_dir={out_dir}", "--device=cpu", "--max_new_tokens=5"]
    done = subprocess.run(
        ["bash", "-c", f'"$@" {redirection}', "-", *SAMPLE, *arguments],
        capture_output=True,
        text=True,
    )
    if redirection == ">/dev/full":
        assert done.returncode == 2 and re.fullmatch(r"error: .*No space left.*\n", done.stderr)
    else:
        assert (done.returncode, done.stdout) == (0, cli(sample, *arguments)[1])


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="needs a pseudo-terminal")
def test_on_a_terminal_arrows_edit_and_ctrl_c_ends_one_answer(out_dir):
    scripted_checkpoint(out_dir, "b" * 16)
    ours, theirs = os.openpty()

    def read_until(file, text):
        seen, deadline = "", time.monotonic() + 120
        while text not in seen:
            assert select.select([file], [], [], deadline - time.monotonic())[0], seen
            seen += os.read(file, 4096).decode()
        return seen

    arguments = [f"--out_dir={out_dir}", *SHORT, "--interactive", "--max_new_tokens=1000000"]
    with start(
        *arguments, stdin=theirs, stderr=theirs, env=os.environ | {"TERM": "xterm"}
    ) as process:
        try:
            for typed, prompt in (("ad\x1b[Dc\n", "acd"), ("\x1b[Ae\n", "acde")):
                read_until(ours, "> ")
                os.write(ours, typed.encode())
                assert read_until(process.stdout.fileno(), "bbb").startswith(prompt + "b")
                process.send_signal(signal.SIGINT)
                read_until(process.stdout.fileno(), SEPARATOR)
            read_until(ours, "> ")
            os.write(ours, b"\x04")
            assert process.wait(60) == 0
        finally:
            process.kill()


def test_a_signal_after_the_last_check_is_not_dropped():
    with pytest.raises(command.Terminated), command.deferred_interrupts() as check:
        check()
        signal.raise_signal(signal.SIGTERM)


@pytest.mark.parametrize("allocate", [torch.empty, bytearray])
def test_running_out_of_memory_is_refused(allocate, cli, monkeypatch):
    monkeypatch.setattr(checkpoint, "load", lambda *_, **__: allocate(2**50))
    assert_refused(cli(sample), "out of memory", "smaller model")

"""The C kernel inside a process: its threads, forks, Ctrl-C and memory."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
from helpers import ROOT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="reads Linux's /proc"),
]

START = """
import os, re, signal, sys, threading, time, torch
from pathlib import Path
from nanogpt_inference import load
from nanogpt_inference.model import GPT, GPTConfig
torch.set_num_threads(2)
gpt = load(GPT(GPTConfig(1024, 4000, n_layer=4, n_head=4, n_embd=256)), device="cpu")
assert gpt.engine == "fused"
"""


def run(code, **env):
    command = [sys.executable, "-c", START + code]
    done = subprocess.run(
        command, cwd=ROOT, env=os.environ | env, capture_output=True, text=True, timeout=100
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.split()


def test_a_compiler_without_openmp_gets_torchs_threads_and_no_second_library(tmp_path):
    compiler = tmp_path / "cc"
    compiler.write_text('#!/bin/sh\ncase "$*" in *-fopenmp*) exit 1;; esac; exec cc "$@" -O0\n')
    compiler.chmod(0o755)
    code = """
threads = lambda: len(os.listdir("/proc/self/task"))
for count in (2, 7):
    torch.set_num_threads(count)
    before = threads()
    gpt.backend.recompute(torch.zeros(1, 4, dtype=torch.long))
libraries = set(re.findall(r"/lib.?omp\\S*", Path("/proc/self/maps").read_text()))
print(threads() - before, len(libraries))
"""
    assert run(code, CC=str(compiler), XDG_CACHE_HOME=str(tmp_path)) == ["5", "1"]


def test_a_forked_worker_runs_a_model_that_has_run_on_two_threads():
    code = """
import multiprocessing
def work(seed):
    made = gpt.generate([[1, 2]] * 20, max_new_tokens=4, seed=seed, top_logprobs=2)
    return [sample.tokens for sample in made], gpt.score(list(range(300)))[0].greedy
expected = [work(1), work(2)]
with multiprocessing.get_context("fork").Pool(2) as pool:
    print(pool.map_async(work, [1, 2]).get(60) == expected, torch.get_num_threads())
"""
    assert run(code) == ["True", "2"]


def test_ctrl_c_ends_a_long_call_before_its_work_is_done_and_the_next_call_works():
    code = """
from tests.kernels.cpu_properties import prefill
expected = gpt.generate([1, 2], max_new_tokens=4, seed=0)
cache = torch.stack(gpt.model.new_cache(64, 1024))

def interrupt_once_it_has_begun():
    while not cache[0][0, 0, 0, 0].any():
        time.sleep(0.001)
    os.kill(os.getpid(), signal.SIGINT)

signal.signal(signal.SIGINT, signal.default_int_handler)
threading.Thread(target=interrupt_once_it_has_begun).start()
try:
    prefill(gpt.backend, torch.ones(64, 1024, dtype=torch.long), torch.full((64,), 1023), cache)
except KeyboardInterrupt:
    print(cache[0][0, -1].any().item(), gpt.generate([1, 2], max_new_tokens=4, seed=0) == expected)
"""
    assert run(code) == ["False", "True"]


def test_one_long_prompt_does_not_cost_every_row_its_memory():
    code = """
resident = lambda: int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")
before = resident()
gpt.generate([[i, 1] for i in range(63)] + [list(range(800))], max_new_tokens=8)
print((resident() - before) / gpt.runner.cache.nbytes)
"""
    assert float(run(code)[0]) < 0.2

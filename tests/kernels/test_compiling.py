"""Compiling ahead, with a kernel that only notes what the compiler is asked for."""

import importlib
import os
import signal
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import nullcontext
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from helpers import ROOT, owner, tiny_model

from nanogpt_inference.batching.job import Job
from nanogpt_inference.batching.request import Request
from nanogpt_inference.common import generating

pytest.importorskip("triton")
compiling = importlib.import_module("nanogpt_inference.kernels.gpu.compiling")
launch = importlib.import_module("nanogpt_inference.kernels.gpu.launch").launch
SIGNAL_ITSELF = "import os, signal; signal.signal(2, signal.SIG_DFL); os.kill(os.getpid(), 2)"


class Kernel:
    """Size 1 compiles at once. The others take until `finish` is set."""

    __name__ = "kernel"

    def __init__(self):
        self.compiled = []
        self.finish = threading.Event()

    def warmup(self, pointer, SIZE, **options):
        assert SIZE == 1 or self.finish.wait(30)
        self.compiled.append((SIZE, pointer.data_ptr() % 16))
        return Mock()

    def step(self, tensor, size):
        launch(self, (1,), tensor, SIZE=size)

    def finish_all(self):
        self.finish.set()
        compiling._queue.shutdown()
        compiling._compilers.shutdown()


@pytest.fixture
def kernel(monkeypatch):
    compiling._queue.shutdown()  # earlier tests may have left work there
    compiling._queue = ThreadPoolExecutor(compiling.BACKGROUND_BUILDS)
    monkeypatch.setattr(compiling, "triton", Mock())
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    monkeypatch.setattr(compiling, "_builds", {})
    monkeypatch.setattr(compiling, "_compilers", ThreadPoolExecutor(6))
    monkeypatch.setattr(compiling, "_queue", ThreadPoolExecutor(4))
    return Kernel()


def test_a_slow_build_gets_a_notice_and_is_waited_for(kernel, monkeypatch):
    def time_out(builds, timeout):
        so_far = wait(builds, timeout=0)
        kernel.finish.set()
        return so_far

    monkeypatch.setattr(compiling, "wait", time_out)
    with pytest.warns(UserWarning, match="compiling GPU kernels"):
        compiling.compile_together(partial(kernel.step, torch.zeros(8), 2))
    assert kernel.compiled == [(2, 0)]


def test_a_kernel_for_now_does_not_wait_behind_those_for_later(kernel):
    tensor = torch.zeros(8)
    steps = [partial(kernel.step, tensor, size) for size in range(2, 20)]
    compiling.compile_ahead(steps[0], later=steps)
    compiling.compile_together(partial(kernel.step, tensor, 1))
    assert kernel.compiled == [(1, 0)]
    kernel.finish_all()
    assert sorted(kernel.compiled) == [(size, 0) for size in range(1, 20)]


def test_kernels_that_wait_keep_no_cache_alive(kernel):
    cache = torch.zeros(8)
    alive = weakref.ref(cache)
    compiling.compile_ahead(partial(kernel.step, cache, 2), [partial(kernel.step, cache[1:], 2)])
    del cache
    assert alive() is None
    kernel.finish_all()
    assert sorted(kernel.compiled) == [(2, 0), (2, 4)]


@pytest.mark.slow
def test_cache_keys_do_not_depend_on_which_kernel_came_first():
    code = """if True:
        from nanogpt_inference.kernels.gpu import decode_attention as attention
        from nanogpt_inference.kernels.gpu import gemv as held
        from nanogpt_inference.kernels.gpu import launch
        from nanogpt_inference.kernels.gpu import sampler
        kernels = [sampler._sample, sampler._maxima, attention._attend, held._skinny_gemm]
        for kernel in kernels[::{step}]:
            launch.hash_helpers_first(kernel)
        print([kernel.cache_key for kernel in kernels])
    """
    env = os.environ | {"TRITON_INTERPRET": "0"}
    forwards, backwards = (
        subprocess.check_output([sys.executable, "-c", code.format(step=step)], cwd=ROOT, env=env)
        for step in (1, -1)
    )
    assert forwards == backwards


def failing_once(kernel, error):
    warmup, errors = kernel.warmup, [error]

    def fail(*args, **options):
        if errors:
            raise errors.pop()
        return warmup(*args, **options)

    kernel.warmup = fail
    return partial(kernel.step, torch.zeros(8), 1)


def test_a_build_that_failed_is_made_again_by_the_next_call(kernel):
    step = failing_once(kernel, RuntimeError("ptxas was killed"))
    with pytest.raises(RuntimeError, match="killed"):
        compiling.compile_together(step)
    compiling.compile_together(step)
    assert kernel.compiled == [(1, 0)]


def test_pythons_race_between_two_parsers_costs_only_another_try(kernel):
    wrapped = RuntimeError("in a helper of the kernel")  # as Triton reports it
    wrapped.__cause__ = SystemError("AST constructor recursion depth mismatch")
    compiling.compile_together(failing_once(kernel, wrapped))
    assert kernel.compiled == [(1, 0)]


@pytest.mark.parametrize("ahead", [True, False])
def test_ctrl_c_does_not_reach_the_assembler(ahead, kernel, monkeypatch):
    statuses = []

    def assemble(*_, **__):
        statuses.append(subprocess.run([sys.executable, "-c", SIGNAL_ITSELF]).returncode)
        return Mock()

    kernel.warmup = assemble
    monkeypatch.setattr(Kernel, "__getitem__", lambda self, grid: assemble, raising=False)
    step = partial(kernel.step, torch.zeros(8), 1)
    compiling.compile_together(step) if ahead else step()
    assemble()  # and afterwards the signal is no longer blocked
    assert statuses == [0, -signal.SIGINT]


@pytest.mark.slow
def test_rehearsing_a_step_with_every_option_changes_no_sample(monkeypatch):
    """No kernel runs in a rehearsal, so torch's part of a step must not count on their results."""
    request = Request(1, 3, seed=0, top_logprobs=2, repetition_penalty=1.2, logit_bias={1: 2})

    def samples():
        return list(Job(owner("fused", tiny_model(n_layer=1)), [[1, 2], [3]], request))

    def rehearse(backend, step, rows, cache):
        with generating(backend.device):
            assert compiling._rehearse(partial(step, len(rows.pos)))

    plain = samples()
    monkeypatch.setattr("nanogpt_inference.backends.gpu.GpuBackend.prepare", rehearse)
    assert samples() == plain

"""Compiling ahead, with a kernel that only notes what the compiler is asked for."""

import importlib
import os
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from functools import partial
from unittest.mock import Mock

import pytest
import torch
from helpers import ROOT

pytest.importorskip("triton")
compiling = importlib.import_module("nanogpt_inference.kernels.compiling")
launch = importlib.import_module("nanogpt_inference.kernels.launch").launch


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


def test_cache_keys_do_not_depend_on_which_kernel_came_first():
    code = """if True:
        from nanogpt_inference.kernels import attention, held, launch, sampler
        kernels = [sampler._sample_rows, sampler._maxima, attention._attend, held._thin]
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

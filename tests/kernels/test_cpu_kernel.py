"""The C kernel against torch: as this CPU builds it, as others do, and under the sanitizers."""

import os
import platform
import subprocess
import sys

import cpu_properties
import pytest
import torch
from helpers import ROOT, tiny_model

from nanogpt_inference.backends.cpu import CpuBackend


@pytest.mark.parametrize("seed", cpu_properties.SEEDS)
def test_random_models_and_logits(seed):
    cpu_properties.check_a_model(seed)
    cpu_properties.check_a_float_matmul(seed)
    cpu_properties.check_an_int8_matmul(seed)
    cpu_properties.check_a_rounded_matmul(seed)
    cpu_properties.check_the_sampler(seed)


def run_with(compiler, **env):
    env = os.environ | {"CC": compiler, "PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "3"} | env
    command = [sys.executable, cpu_properties.__file__]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.stdout == "finished\n", done.stderr[-3000:]


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 CPU")
@pytest.mark.parametrize("without", ["avx512vnni", "avx512f", "avx"])
def test_the_builds_for_older_cpus(without):
    run_with(f"cc -mno-{without}")


@pytest.mark.slow
def test_the_sanitizers_find_nothing():
    runtime = subprocess.check_output(["cc", "-print-file-name=libasan.so"], text=True).strip()
    if not os.path.exists(runtime):
        pytest.skip("needs GCC's sanitizers")
    compiler = "cc -fsanitize=address,undefined -fno-sanitize-recover=all"
    run_with(compiler, LD_PRELOAD=runtime, ASAN_OPTIONS="detect_leaks=0")


@torch.no_grad()
@pytest.mark.parametrize("rounded", [False, True])
def test_the_number_of_threads_changes_no_bit(rounded):
    model, idx = tiny_model(device="cpu", n_embd=96), torch.arange(60).view(3, 20)
    backend = CpuBackend(model, int8=rounded)
    before, results = torch.get_num_threads(), []
    try:
        for threads in (1, 2, 7):
            torch.set_num_threads(threads)
            results.append(cpu_properties.prefill(backend, idx, torch.tensor([19, 4, 0]), None))
    finally:
        torch.set_num_threads(before)
    assert torch.equal(results[0], results[1]) and torch.equal(results[0], results[2])


@pytest.mark.parametrize(("token", "pos", "rows"), [(65, 0, 1), (-1, 0, 1), (0, 8, 1), (0, 0, 2)])
def test_what_is_out_of_range_is_an_error(token, pos, rows):
    backend = CpuBackend(tiny_model(device="cpu"), int8=False)
    cache = backend.cache_spec.zeros(1, 8, backend.device)
    with pytest.raises(ValueError, match="out of range"):
        cpu_properties.decode(backend, token, torch.full((rows,), pos), cache)

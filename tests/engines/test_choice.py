"""Which engine a machine gets. Those that the tests cannot have are played by mocks."""

import os
import sys
import sysconfig
import types
import warnings

import flashinfer_stand_in
import pytest
import torch
from helpers import collect, needs_gpu, owner, plain_greedy, tiny_model

from nanogpt_inference import load
from nanogpt_inference.checks import Unavailable
from nanogpt_inference.engines import choice
from nanogpt_inference.loading.devices import placement
from nanogpt_inference.terminal.command import notice

CPU = (torch.device("cpu"), torch.float32)


def chosen(name):
    return choice.for_machine(tiny_model(device="cpu"), choice.LoadOptions(engine=name))


def test_a_mac_gets_its_cpu_for_int8_and_is_told_of_it_otherwise(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.mps, "is_available", lambda: True)
    assert placement(dtype="int8") == CPU
    monkeypatch.setattr(choice, "device_of", lambda model: torch.device("mps"))
    assert chosen("auto").name == "kv_cache"
    notice(chosen("auto").why)
    assert "fused does not run on mps: use --device=cpu" in capsys.readouterr().err


@pytest.fixture
def t4(monkeypatch):
    """A GPU without the fused engine, and a FlashInfer that is not built yet."""
    build = types.SimpleNamespace(is_compiled=False)
    jit = types.SimpleNamespace(
        gen_sampling_module=lambda: warnings.warn("old", stacklevel=1) or build
    )
    monkeypatch.setitem(sys.modules, "flashinfer", flashinfer_stand_in)
    monkeypatch.setitem(sys.modules, "flashinfer.jit.sampling", jit)
    monkeypatch.setitem(sys.modules, "nanogpt_inference.backends.gpu", None)
    monkeypatch.delattr("nanogpt_inference.backends.gpu", raising=False)
    monkeypatch.setattr(choice, "device_of", lambda model: torch.device("cuda"))
    return build


def failing(monkeypatch, message):
    def top_k_mask_logits(logits, k):
        raise RuntimeError(message)

    monkeypatch.setattr(flashinfer_stand_in, "top_k_mask_logits", top_k_mask_logits)


def test_auto_takes_flashinfer_only_once_it_is_built(t4):
    first = chosen("auto")
    assert (first.name, first.engine.graphs) == ("kv_cache+graphs", True)
    assert "fused needs Triton" in first.why and "must first build FlashInfer" in first.why
    assert chosen("cuda_graphs").name == "cuda_graphs"
    t4.is_compiled = True
    assert chosen("auto").name == "cuda_graphs"


@pytest.mark.parametrize(
    ("has_header", "words"), [(False, "Python.h: install python3-dev"), (True, "no C compiler")]
)
def test_triton_that_cannot_start_gives_the_real_cause(
    has_header, words, t4, monkeypatch, tmp_path
):
    def obstacle(model):
        raise RuntimeError("no C compiler")

    forward = types.SimpleNamespace(obstacle=obstacle)
    monkeypatch.setitem(sys.modules, "nanogpt_inference.backends.gpu", forward)
    monkeypatch.setattr(sysconfig, "get_path", lambda name: str(tmp_path))
    if has_header:
        (tmp_path / "Python.h").touch()
    with pytest.raises(Unavailable, match=words):
        chosen("fused")


def test_the_probe_draws_a_token_with_top_k(t4, monkeypatch):
    failing(monkeypatch, "TopKMaskLogits failed with error code too many resources")
    with pytest.raises(Unavailable, match="0.6.4 or later.*too many resources"):
        chosen("sampling")


def test_a_failed_build_names_its_cause(t4, monkeypatch):
    log = ["Ninja build failed. Ninja output:", "[1/4] nvcc -Werror=all " + "-Iinclude " * 99]
    failing(
        monkeypatch, "\n".join([*log, "a.cu:1: fatal error: curand.h: No such file", "stopped"])
    )
    with pytest.raises(Unavailable, match="fatal error: curand.h: No such file"):
        chosen("sampling")


def test_flashinfer_finds_ninja_without_an_activated_environment(t4, monkeypatch):
    monkeypatch.setenv("PATH", "/nowhere")
    chosen("sampling")
    assert os.get_exec_path() == ["/nowhere", sysconfig.get_path("scripts")]


@needs_gpu
def test_heads_that_are_too_wide_for_the_kernels_step_down(monkeypatch):
    assert load(tiny_model()).engine == "fused"
    wide = tiny_model(n_head=1, n_embd=320)
    owner("cuda_graphs", wide)  # which builds FlashInfer
    with pytest.warns(UserWarning, match="cuda_graphs: fused serves heads up to 256"):
        assert load(wide).engine == "cuda_graphs"
    monkeypatch.setitem(sys.modules, "flashinfer.jit.sampling", None)
    with pytest.warns(UserWarning, match="needs FlashInfer") as notices:
        gpt = load(wide, dtype="float32")
        assert collect(gpt, [[1]], 5) == [plain_greedy(wide, [1], 5)]
    assert (gpt.engine, len(notices)) == ("kv_cache+graphs", 1)
    with pytest.raises(Unavailable, match="FlashInfer"):
        load(wide, engine="sampling")

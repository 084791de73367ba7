"""Machines that the tests cannot have, played by mocks."""

import errno
import os
import socket
import sys
import sysconfig
import types
import warnings

import flashinfer_stand_in
import huggingface_hub
import pytest
import torch
from helpers import assert_refused, collect, needs_gpu, owner, plain_greedy, records, tiny_model
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError
from torch.torch_version import TorchVersion

from nanogpt_inference import load, sample
from nanogpt_inference.checks import Unavailable
from nanogpt_inference.engines import choice
from nanogpt_inference.loading import checkpoint, hub
from nanogpt_inference.loading.devices import placement
from nanogpt_inference.terminal.command import notice

CPU = (torch.device("cpu"), torch.float32)


def chosen(name):
    return choice.for_machine(tiny_model(device="cpu"), choice.LoadOptions(engine=name))


@pytest.mark.parametrize(("version", "auto"), [("2.12.1", torch.float32), ("2.13.0", torch.half)])
def test_mps_runs_in_16_bits_only_where_its_mask_holds(version, auto, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    assert placement() == (torch.device("mps"), auto)
    if auto == torch.float32:
        with pytest.raises(ValueError, match="wrong on mps.*float32"):
            placement("mps", "bfloat16")


def test_a_mac_gets_its_cpu_for_int8_and_is_told_of_it_otherwise(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.mps, "is_available", lambda: True)
    assert placement(dtype="int8") == CPU
    monkeypatch.setattr(choice, "device_of", lambda model: torch.device("mps"))
    assert chosen("auto").name == "kv_cache"
    notice(chosen("auto").why)
    assert "fused does not run on mps: use --device=cpu" in capsys.readouterr().err


def card(monkeypatch, capability, builds="sm_75 sm_80 sm_86 sm_90 sm_100", driver=True):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: driver)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device=None: capability)
    monkeypatch.setattr(torch.cuda, "get_arch_list", builds.split)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [(((6, 0),), "no code"), (((12, 0),), "no code"), (((9, 0), "sm_90", False), "driver")],
)
def test_a_card_that_torch_cannot_drive_means_the_cpu(arguments, cause, monkeypatch):
    card(monkeypatch, *arguments)
    with pytest.warns(UserWarning, match=f"using the CPU: .*{cause}"):
        assert placement() == CPU
    with pytest.raises(ValueError, match=f"{cause}.*`device` to cpu"):
        placement("cuda")


@pytest.mark.parametrize(
    "arguments", [((8, 9),), ((12, 1), "sm_90 compute_90"), ((9, 0), "sm_90a"), ((9, 4), "gfx942")]
)
def test_a_card_that_torch_has_code_for_is_used(arguments, monkeypatch):
    card(monkeypatch, *arguments)
    assert placement()[0].type == "cuda"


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


def http_error(kind):
    return kind("no", response=types.SimpleNamespace(headers={}, request=None))


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (http_error(GatedRepoError), "gated.*hf auth login"),
        (http_error(RepositoryNotFoundError), "no public model.*check the name$"),
        (PermissionError(errno.EACCES, "Permission denied"), "Permission denied.*HF_HOME"),
        (OSError(errno.ENOSPC, "No space left"), "No space left.*HF_HOME"),
    ],
)
def test_the_hubs_real_cause_is_given(error, words, monkeypatch):
    def download(*_):
        raise error

    listing = huggingface_hub.ModelInfo(id="me/tiny", siblings=[{"rfilename": "config.json"}])
    monkeypatch.setattr(huggingface_hub, "model_info", lambda *_, **__: listing)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(ValueError, match=words):
        checkpoint.load("me/tiny", device="cpu")


def test_a_hub_that_stalls_is_given_up(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        api = huggingface_hub.HfApi(f"http://127.0.0.1:{silent.getsockname()[1]}", token=False)
        monkeypatch.setattr(huggingface_hub, "model_info", api.model_info)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(hub, "HUB_SECONDS", 0.2)
        with pytest.raises(ValueError, match="Timeout"):
            checkpoint.load("me/tiny", device="cpu")


def test_output_on_a_file_system_without_locks(cli, out_dir, tmp_path, monkeypatch):
    def lockf(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr(os, "lockf", lockf)
    file = tmp_path / "rows.jsonl"
    status, _, err = cli(sample, f"--out_dir={out_dir}", "--max_new_tokens=2", f"--output={file}")
    assert (status, len(records(file.read_text()))) == (0, 10)
    assert sum("cannot lock" in line for line in err) == 1


@pytest.mark.parametrize("allocate", [torch.empty, bytearray])
def test_running_out_of_memory_is_refused(allocate, cli, monkeypatch):
    monkeypatch.setattr(checkpoint, "load", lambda *_, **__: allocate(2**50))
    assert_refused(cli(sample), "out of memory", "smaller model")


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

"""The weights count, and not what a training script wrapped around them."""

import argparse
import dataclasses
import json
import shutil

import pytest
import torch
from helpers import assert_refused
from safetensors.torch import save_file

from nanogpt_inference import sample
from nanogpt_inference.loading import checkpoint


def prefixed(prefix, state):
    return {prefix + key: weight for key, weight in state.items()}


def assert_loads(path, state):
    model = checkpoint.load(path, device="cpu")[0]
    assert model.config.n_head == 2
    key = "transformer.h.1.attn.c_proj.weight"
    assert torch.equal(model.state_dict()[key], state[key])


WRAPPED = {
    "DDP": lambda state, args: {"model": prefixed("module.", state), "model_args": args},
    "DDP around compile": lambda state, args: {
        "model": prefixed("module._orig_mod.", state),
        "model_args": args,
    },
    "compiled blocks": lambda state, args: {
        "model": {key.replace(".mlp.", "._orig_mod.mlp."): w for key, w in state.items()},
        "model_args": args,
    },
    "Lightning": lambda state, args: {
        "state_dict": prefixed("net.gpt.", state),
        "hyper_parameters": {"lr": 0.1, "model": args},
    },
    "torch's tutorial": lambda state, args: {"model_state_dict": state, "config": args},
    "argparse": lambda state, args: {"net": state, "args": argparse.Namespace(**args, lr=0.1)},
    "beside an average": lambda state, args: {
        "ema": {key: 0 * weight for key, weight in state.items()},
        "model": state,
        "model_args": args,
    },
}


@pytest.mark.parametrize("how", WRAPPED)
def test_a_wrapped_state_dict_loads(out_dir, how):
    saved = torch.load(out_dir / "ckpt.pt")
    torch.save(WRAPPED[how](saved["model"], saved["model_args"]), out_dir / "ckpt.pt")
    assert_loads(out_dir, saved["model"])


@pytest.mark.parametrize("name", ["weights.pt", "model.safetensors", "pytorch_model.bin"])
def test_bare_weights_load_with_a_config_beside_them(out_dir, cli, name):
    state = torch.load(out_dir / "ckpt.pt")["model"]
    (out_dir / "ckpt.pt").unlink()
    bare = {key: weight.clone() for key, weight in prefixed("module.", state).items()}
    (save_file if name.endswith("safetensors") else torch.save)(bare, out_dir / name)
    assert_refused(cli(sample, f"--out_dir={out_dir}"), "2 layers of width 32", "n_head")
    (out_dir / "config.json").write_text(json.dumps({"n_head": 2}))
    assert_loads(out_dir, state)
    assert_loads(out_dir / name, state)


def test_hidden_files_are_no_checkpoints(out_dir):
    (out_dir / "ckpt.pt").rename(out_dir / "best.pt")
    shutil.copy(out_dir / "best.pt", out_dir / ".best.pt")
    (out_dir / "._best.pt").write_bytes(b"\0\5\26\7")
    assert_loads(out_dir, torch.load(out_dir / "best.pt")["model"])


def test_what_cannot_be_loaded_says_what_was_found(out_dir, cli):
    saved = torch.load(out_dir / "ckpt.pt")
    for content, words in [
        (saved | {"model_args": saved["model_args"] | {"rope": 1}}, ["rope", "--model"]),
        ({"model": {"tok_emb.weight": torch.ones(1)}}, ["wte.weight", "tok_emb.weight"]),
        ({"student": saved["model"], "teacher": saved["model"]}, ["several models"]),
    ]:
        torch.save(content, out_dir / "ckpt.pt")
        assert_refused(cli(sample, f"--out_dir={out_dir}"), *words)

    (out_dir / "ckpt.pt").unlink()
    (out_dir / "model_00001000.bin").write_bytes((20240326).to_bytes(4, "little") + bytes(1020))
    for path in (out_dir, out_dir / "model_00001000.bin"):
        assert_refused(cli(sample, f"--init_from={path}"), "llm.c", "export_hf.py")


@dataclasses.dataclass
class GPTConfig:
    n_head: int = 2
    bias: bool = False


@pytest.mark.parametrize("config", [GPTConfig(), argparse.Namespace(n_head=2, lr=0.1, eps=0.5)])
def test_nanogpts_config_or_a_runs_arguments_under_config(out_dir, config):
    expected = checkpoint.load(out_dir, "cpu").model.config
    saved = torch.load(out_dir / "ckpt.pt")
    torch.save({"model": dict(saved["model"]), "config": config}, out_dir / "ckpt.pt")
    found = checkpoint.load(out_dir, "cpu").model.config
    assert (found.n_head, found.gelu, found.eps) == (2, "exact", expected.eps)

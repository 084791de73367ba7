"""Training checkpoints, sound and broken."""

import argparse
import dataclasses
import os
import pickle
import random
import shutil
import subprocess
import sys
from contextlib import nullcontext
from datetime import datetime
from pathlib import Path, PureWindowsPath

import numpy as np
import pytest
import torch
from helpers import ALPHABET, GPT2, ROOT, assert_refused, copy_gpt2_vocabulary, tiny_model

from nanogpt_inference import sample
from nanogpt_inference.loading import checkpoint
from nanogpt_inference.model import GPT, GPTConfig


def resume(out_dir, init_from="resume"):
    return checkpoint.load(checkpoint.source_of(init_from, str(out_dir)), "cpu")[:2]


def rewrite(out_dir, change):
    saved = torch.load(out_dir / "ckpt.pt")
    torch.save(change(saved) or saved, out_dir / "ckpt.pt")


def test_compiled_keys_and_old_masks(out_dir):
    expected = resume(out_dir)[0].state_dict()
    rewrite(
        out_dir,
        lambda saved: saved.update(
            model={
                f"_orig_mod.{k}": v
                for k, v in (saved["model"] | {"transformer.h.0.attn.bias": torch.ones(4)}).items()
            }
        ),
    )
    model, tokens = resume(out_dir)
    torch.testing.assert_close(model.state_dict(), expected, atol=0, rtol=0)
    assert not model.training and model.config.gelu == "exact"
    assert tokens.decode(tokens.encode(ALPHABET)) == ALPHABET


def test_the_gelu_of_a_fine_tuned_gpt2(out_dir):
    rewrite(
        out_dir,
        lambda saved: saved.update(
            model=tiny_model(device="cpu", gelu="tanh", **saved["model_args"]).state_dict()
        ),
    )
    assert resume(out_dir)[0].config.gelu == "tanh"


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_optimizer_state_is_not_read(out_dir):
    rewrite(out_dir, lambda saved: saved.update(optimizer={"state": torch.ones(50_000_000)}))
    code = (
        "import bench, torch; from nanogpt_inference.loading import checkpoint\n"
        "peak = bench.watch_memory(torch.device('cpu')); before = peak()\n"
        f"checkpoint.load({str(out_dir)!r}, device='cpu'); print(peak() - before)"
    )
    # Less than half of the optimizer's state.
    assert int(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT)) < 100e6


@pytest.mark.parametrize("where", ["beside out_dir", "in the working folder"])
def test_meta_in_the_data_folder(out_dir, monkeypatch, tmp_path_factory, where):
    monkeypatch.chdir(tmp_path_factory.mktemp("elsewhere"))
    data = os.path.join(out_dir.parent if where == "beside out_dir" else ".", "data", "letters")
    os.makedirs(data)
    shutil.move(out_dir / "meta.pkl", data)
    assert len(resume(out_dir)[1].pieces) == len(ALPHABET)


@pytest.mark.parametrize(
    "meta", [None, {"vocab_size": 50257}, {"vocab_size": 50304, "stoi": {}, "itos": {}}, "kept"]
)
def test_a_padded_vocabulary(out_dir, meta):
    if meta is None:
        (out_dir / "meta.pkl").unlink()
    elif meta != "kept":
        (out_dir / "meta.pkl").write_bytes(pickle.dumps(meta))
    if GPT2 != "gpt2":
        copy_gpt2_vocabulary(out_dir)
    args = {"vocab_size": 50304, "n_embd": 8, "n_layer": 1, "n_head": 1, "block_size": 8}
    rewrite(
        out_dir,
        lambda saved: saved.update(
            model_args=args, model=tiny_model(device="cpu", **args).state_dict()
        ),
    )
    with (
        pytest.warns(UserWarning, match="using the 40 tokens") if meta == "kept" else nullcontext()
    ):
        model, tokens = resume(out_dir)
    n = len(ALPHABET) if meta == "kept" else 50257
    assert tokens.encode("ab") == ([2, 3] if meta == "kept" else [397])
    logits = model.prefill(torch.tensor([[1]]), torch.tensor([0]), None)[0]
    assert logits[:n].isfinite().all() and logits[n:].isneginf().all()


class Trap:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def drop(key):
    return lambda saved: saved["model"].__delitem__(key)


DAMAGE = {
    "no checkpoint": (lambda d: (d / "ckpt.pt").unlink(), "there is no"),
    "truncated": (lambda d: os.truncate(d / "ckpt.pt", 5000), "cut short"),
    "bare state dict": (lambda d: rewrite(d, lambda saved: saved["model"]), "model_args"),
    "other arguments": (
        lambda d: rewrite(d, lambda saved: saved["model_args"].update(rope=1)),
        "another model",
    ),
    "other shape": (
        lambda d: rewrite(d, lambda saved: saved["model_args"].update(n_embd=64)),
        "shape",
    ),
    "extra layer": (
        lambda d: rewrite(d, lambda saved: saved["model_args"].update(n_layer=1)),
        "h.1",
    ),
    "missing weight": (lambda d: rewrite(d, drop("transformer.wpe.weight")), "wpe"),
    "untied head": (
        lambda d: rewrite(d, lambda s: s["model"].update({"lm_head.weight": torch.ones(1)})),
        "tied",
    ),
    "code in ckpt": (
        lambda d: rewrite(d, lambda saved: saved.update(x=Trap(d / "ran"))),
        "run code",
    ),
    "code in meta": (
        lambda d: (d / "meta.pkl").write_bytes(pickle.dumps(Trap(d / "ran"))),
        "would run",
    ),
    "no meta": (lambda d: (d / "meta.pkl").unlink(), "needs its meta.pkl"),
    "empty meta": (lambda d: (d / "meta.pkl").write_bytes(b""), "stoi"),
    "words": (
        lambda d: (d / "meta.pkl").write_bytes(pickle.dumps({"stoi": {"the": 0}, "itos": ["the"]})),
        "does not tell how to split text",
    ),
    "small meta": (
        lambda d: (d / "meta.pkl").write_bytes(pickle.dumps({"stoi": {}, "itos": ["a"]})),
        "has 1 tokens",
    ),
}


@pytest.mark.parametrize("kind", DAMAGE)
def test_damaged_checkpoints_are_refused(cli, out_dir, kind):
    damage, words = DAMAGE[kind]
    damage(out_dir)
    assert_refused(cli(sample, f"--out_dir={out_dir}"), words)
    assert not (out_dir / "ran").exists()


def test_eps_and_n_inner_survive_nanogpts_train_py(out_dir):
    args = torch.load(out_dir / "ckpt.pt")["model_args"]
    tuned, idx = tiny_model(device="cpu", eps=0.1, n_inner=20, **args), torch.tensor([[1, 2, 3]])
    rewrite(out_dir, lambda saved: saved.update(model=tuned.state_dict()))
    resumed = GPT(GPTConfig(**args)).eval()  # as train.py resumes
    resumed.load_state_dict(torch.load(out_dir / "ckpt.pt")["model"])
    for model in (resumed, resume(out_dir)[0]):
        torch.testing.assert_close(model(idx)[0].log_softmax(2), tuned(idx)[0].log_softmax(2))


def test_a_file_or_folder_under_any_name_and_either_flag(out_dir):
    expected = resume(out_dir)[0].state_dict()
    file = (out_dir / "ckpt.pt").rename(out_dir / "ckpt_2000.pt")
    for given in (file, out_dir):
        for model, _ in (resume("out", init_from=given), resume(given)):
            torch.testing.assert_close(model.state_dict(), expected)
    shutil.copy(file, out_dir / "best.pt")
    with pytest.raises(ValueError, match="several checkpoints: name one of best.pt, ckpt_2000.pt"):
        resume(out_dir)
    model, _ = resume("elsewhere", init_from=file.rename(out_dir / "weights"))
    assert model.config.block_size == 16


@pytest.mark.parametrize("given", ["./absent", "absent/best.pt", "a/b/c", "notes.txt"])
@pytest.mark.parametrize("flag", ["init_from", "out_dir"])
def test_a_wrong_path_is_named(cli, tmp_path, monkeypatch, given, flag):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("hello")
    result = cli(sample, f"--{flag}={given}")
    assert_refused(result, given)
    assert "network" not in result[2][0]


@dataclasses.dataclass
class TheirConfig:
    block_size: int = 16
    vocab_size: int = len(ALPHABET)
    n_layer: int = 1
    n_head: int = 2
    n_embd: int = 8


def test_build_nanogpts_checkpoint_loads_and_its_class_does_not_run(out_dir, monkeypatch):
    theirs, idx = (
        tiny_model(device="cpu", gelu="tanh", **vars(TheirConfig())),
        torch.tensor([[1, 2, 3]]),
    )
    monkeypatch.setattr(sys.modules["__main__"], "GPTConfig", TheirConfig, raising=False)
    TheirConfig.__module__, TheirConfig.__qualname__ = "__main__", "GPTConfig"
    saved = {
        "model": dict(theirs.state_dict()),
        "config": TheirConfig(),
        "step": 500,
        "val_loss": 4.5,
    }
    torch.save(saved, out_dir / "model_00500.pt")
    monkeypatch.setattr(sys.modules["__main__"], "GPTConfig", None)
    model = resume(out_dir / "model_00500.pt")[0]
    torch.testing.assert_close(model(idx)[0].log_softmax(2), theirs(idx)[0].log_softmax(2))


def test_a_flipped_byte_anywhere_is_refused_or_changes_nothing(out_dir):
    file, expected = out_dir / "ckpt.pt", resume(out_dir)[0].state_dict()
    sound, pick, refused = file.read_bytes(), random.Random(0), 0
    for at in [*pick.sample(range(len(sound)), 20), *range(0, 3000, 150), *range(-1, -1500, -75)]:
        damaged = bytearray(sound)
        damaged[at] ^= 1 << at % 8
        file.unlink()
        file.write_bytes(damaged)
        try:  # the zip's padding and dates have no checksum, and no effect
            torch.testing.assert_close(resume(out_dir)[0].state_dict(), expected, atol=0, rtol=0)
        except ValueError as error:
            refused += "damaged" in str(error)
    assert refused >= 35


@pytest.mark.parametrize("kind", [np.float64, np.float32])
def test_numpy_numbers_paths_and_dates_beside_the_weights_load(kind, out_dir):
    def add(saved):
        saved["best_val_loss"] = kind(1.5)
        saved["model_args"]["n_head"] = np.int64(2)
        saved["args"] = argparse.Namespace(out=Path("a/b"), other=PureWindowsPath("C:/a"))
        saved["config"]["dataset"] = Path("letters")
        saved["more"] = [np.random.get_state(), np.str_("a"), datetime.now(), torch.__version__]

    expected = resume(out_dir)[0].state_dict()
    rewrite(out_dir, add)
    model, _, loss = checkpoint.load(out_dir, "cpu", "float32")
    torch.testing.assert_close(model.state_dict(), expected)
    assert loss == 1.5

    saved = torch.load(out_dir / "ckpt.pt", weights_only=False)
    torch.save(saved | {"x": np.array([Trap(out_dir / "ran")])}, out_dir / "ckpt.pt")
    with pytest.raises(ValueError, match="could run code"):
        resume(out_dir)
    assert not (out_dir / "ran").exists()

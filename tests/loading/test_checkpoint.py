"""nanoGPT checkpoints and Hugging Face folders, sound and broken."""

import json
import os
import pickle
import shutil
import subprocess
import sys

import pytest
import torch
from helpers import ALPHABET, GPT2, ROOT, assert_refused, tiny_model
from transformers import AutoTokenizer, GPT2Config, GPT2LMHeadModel

import sample
from model import GPT, pretrained_file
from nanogpt_inference.loading import checkpoint, tokenizer


def resume(out_dir):
    return checkpoint.load("resume", str(out_dir), "cpu")


def rewrite(out_dir, change):
    saved = torch.load(out_dir / "ckpt.pt")
    torch.save(change(saved) or saved, out_dir / "ckpt.pt")


def copy_gpt2_vocabulary(folder):
    for name in ("vocab.json", "merges.txt"):
        shutil.copy(pretrained_file(GPT2, name), folder)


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


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_the_optimizer_state_is_not_read(out_dir):
    rewrite(out_dir, lambda saved: saved.update(optimizer={"state": torch.ones(50_000_000)}))
    code = (
        "import bench, checkpoint, torch; peak = bench.watch_memory(torch.device('cpu')); before = peak()\n"
        f"checkpoint._resume(checkpoint.Path({str(out_dir)!r})); print(peak() - before)"
    )
    assert int(subprocess.check_output([sys.executable, "-c", code], cwd=ROOT)) < 100e6  # half the state


@pytest.mark.parametrize("where", ["beside out_dir", "in the working folder"])
def test_meta_in_the_data_folder(out_dir, monkeypatch, tmp_path_factory, where):
    monkeypatch.chdir(tmp_path_factory.mktemp("elsewhere"))
    data = os.path.join(out_dir.parent if where == "beside out_dir" else ".", "data", "letters")
    os.makedirs(data)
    shutil.move(out_dir / "meta.pkl", data)
    assert len(resume(out_dir)[1].pieces) == len(ALPHABET)


def test_a_padded_vocabulary_with_gpt2s_tokenizer(out_dir):
    (out_dir / "meta.pkl").unlink()
    if GPT2 != "gpt2":
        copy_gpt2_vocabulary(out_dir)
    args = {"vocab_size": 50304, "n_embd": 8, "n_layer": 1, "n_head": 1, "block_size": 8}
    rewrite(
        out_dir,
        lambda saved: saved.update(model_args=args, model=tiny_model(device="cpu", **args).state_dict()),
    )
    model, tokens = resume(out_dir)
    assert tokens.encode("Hello") == [15496]
    logits = model.prefill(torch.tensor([[1]]), torch.tensor([0]), None)[0]
    assert logits[:50257].isfinite().all() and logits[50257:].isneginf().all()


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
    "other shape": (lambda d: rewrite(d, lambda saved: saved["model_args"].update(n_embd=64)), "shape"),
    "extra layer": (lambda d: rewrite(d, lambda saved: saved["model_args"].update(n_layer=1)), "h.1"),
    "missing weight": (lambda d: rewrite(d, drop("transformer.wpe.weight")), "wpe"),
    "untied head": (
        lambda d: rewrite(d, lambda s: s["model"].update({"lm_head.weight": torch.ones(1)})),
        "tied",
    ),
    "code in ckpt": (lambda d: rewrite(d, lambda saved: saved.update(x=Trap(d / "ran"))), "run code"),
    "code in meta": (lambda d: (d / "meta.pkl").write_bytes(pickle.dumps(Trap(d / "ran"))), "would run"),
    "no meta": (lambda d: (d / "meta.pkl").unlink(), "needs its meta.pkl"),
    "empty meta": (lambda d: (d / "meta.pkl").write_bytes(b""), "stoi"),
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


@pytest.mark.parametrize("layout", ["single", "sharded", "pickled"])
def test_any_gpt2_folder(tmp_path, layout):
    torch.manual_seed(0)
    config = GPT2Config(
        vocab_size=99,
        n_positions=12,
        n_embd=24,
        n_layer=2,
        n_head=3,
        n_inner=40,
        layer_norm_epsilon=0.01,
        initializer_range=0.4,
        activation_function="gelu" if layout == "sharded" else "gelu_new",
    )
    theirs = GPT2LMHeadModel(config).eval()
    theirs.save_pretrained(tmp_path, max_shard_size="10KB" if layout == "sharded" else "1GB")
    if layout == "pickled":
        (tmp_path / "model.safetensors").unlink()
        torch.save(theirs.state_dict(), tmp_path / "pytorch_model.bin")
    ours, idx = GPT.from_pretrained(str(tmp_path), {"dropout": 0.1}).eval(), torch.randint(99, (2, 12))
    torch.testing.assert_close(ours(idx, idx)[0], theirs(idx).logits, atol=2e-5, rtol=1e-5)
    assert ours.config.dropout == 0.1


@pytest.mark.parametrize(
    ("config", "weights", "words"),
    [
        ({"model_type": "llama"}, None, "llama"),
        ({"scale_attn_weights": False}, None, "scale_attn"),
        ({"model_type": "gpt2"}, None, "model.safetensors"),
        ({"model_type": "gpt2"}, b"cut", "cannot be read"),
        ([], None, "config.json"),
    ],
)
def test_other_folders_are_refused(cli, tmp_path, config, weights, words):
    (tmp_path / "config.json").write_text(json.dumps(config))
    if weights:
        (tmp_path / "model.safetensors").write_bytes(weights)
    assert_refused(cli(sample, f"--init_from={tmp_path}"), "expected", words)


def test_a_tokenizer_with_its_own_ids_and_added_tokens(tmp_path):
    text = (ROOT / "LICENSE").read_text()
    theirs = AutoTokenizer.from_pretrained(GPT2).train_new_from_iterator([text], 400)
    theirs.add_tokens(["<|user|>"])
    theirs.save_pretrained(tmp_path)
    ours, text = tokenizer.from_pretrained(str(tmp_path)), f"<|user|>{text}🙂<|endoftext|>"
    assert ours.encode(text) == theirs.encode(text)
    assert ours.decode(ours.encode(text)) == text and ours.eot == theirs.eos_token_id


def test_added_tokens_and_the_models_own_end_of_text(tmp_path):
    copy_gpt2_vocabulary(tmp_path)
    (tmp_path / "added_tokens.json").write_text('{"<|end|>": 50257}')
    (tmp_path / "config.json").write_text('{"eos_token_id": 50257}')
    ours = tokenizer.from_pretrained(str(tmp_path))
    assert ours.encode("<|end|>") == [ours.eot] == [50257]


def test_vocab_and_merges_alone(tmp_path):
    copy_gpt2_vocabulary(tmp_path)
    assert tokenizer.from_pretrained(str(tmp_path)).encode("Hello #world<|endoftext|>") == [
        15496,
        1303,
        6894,
        50256,
    ]

import os
import pickle
import sys

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # must be set before any kernel is defined

from helpers import ALPHABET, tiny_model


@pytest.fixture(scope="session", autouse=True)
def loops_in_the_interpreter():
    """Triton 3.6's interpreter calls int() on a one-element array, which numpy 2.4 forbids."""
    try:
        from triton.runtime import interpreter
    except ImportError:
        return
    patch = interpreter._patch_lang_tensor

    def patched(tensor, scope):
        patch(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    interpreter._patch_lang_tensor = patched


@pytest.fixture
def out_dir(tmp_path):
    """A folder as nanoGPT's train.py leaves it, for a character model with block_size 16."""
    folder = tmp_path / "out"
    folder.mkdir()
    args = {
        "n_layer": 2,
        "n_head": 2,
        "n_embd": 32,
        "block_size": 16,
        "bias": False,
        "vocab_size": len(ALPHABET),
        "dropout": 0.2,
    }
    saved = {
        "model": tiny_model(device="cpu", **args).state_dict(),
        "model_args": args,
        "optimizer": {},
        "config": {"dataset": "letters"},
        "iter_num": 1,
        "best_val_loss": torch.tensor(1.0),
    }
    torch.save(saved, folder / "ckpt.pt")
    meta = {
        "vocab_size": len(ALPHABET),
        "itos": dict(enumerate(ALPHABET)),
        "stoi": {character: i for i, character in enumerate(ALPHABET)},
    }
    (folder / "meta.pkl").write_bytes(pickle.dumps(meta))
    return folder


@pytest.fixture
def cli(monkeypatch, capsys):
    """Run a command's main() in this process: (exit status, standard output, lines of standard error)."""

    def run(module, *arguments):
        monkeypatch.setattr(sys, "argv", [module.__name__, *map(str, arguments)])
        try:
            module.main()
            status = 0
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        return status, out, err.splitlines()

    return run

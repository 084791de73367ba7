import gc
import json
import os
import pickle
import sys
from concurrent.futures import wait
from dataclasses import replace
from importlib import import_module
from importlib.util import find_spec

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # must be set before any kernel is defined

import flashinfer_stand_in
import graph_stand_in
from cards import CARDS
from helpers import ALPHABET, CUDA, GPT2, tiny_model

from nanogpt_inference import load, sample

# Each worker has a core or a few, and so do the commands it starts.
if "PYTEST_XDIST_WORKER" in os.environ:
    threads = max(1, os.cpu_count() // int(os.environ["PYTEST_XDIST_WORKER_COUNT"]))
    torch.set_num_threads(threads)
    os.environ["OMP_NUM_THREADS"] = str(threads)


def pytest_collection_finish():
    if find_spec("triton"):  # now, or it would keep a constant that some test had patched
        import_module("nanogpt_inference.backends.gpu")
    if card := os.environ.get("TRITON_OVERRIDE_ARCH"):  # an older card's kernels, on this one
        tiles = import_module("nanogpt_inference.kernels.gpu.tiles")
        tiles.hardware = lambda device: tiles.Hardware(*CARDS[card])
    # Keep the collector from walking torch and transformers again and again.
    gc.freeze()
    gc.set_threshold(50_000)


@pytest.fixture(autouse=True)
def graphs_and_flashinfer_without_a_gpu(monkeypatch):
    if not CUDA:
        monkeypatch.setitem(sys.modules, "flashinfer", flashinfer_stand_in)
        graph_stand_in.install(monkeypatch.setattr)


@pytest.fixture(autouse=True)
def memory_for_the_other_workers():
    yield
    torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def no_notice_of_compiling(monkeypatch):
    """A slow build prints a notice, which would fail any test that counts lines of stderr."""
    if compiling := sys.modules.get("nanogpt_inference.kernels.gpu.compiling"):
        monkeypatch.setattr(compiling, "wait", lambda builds, timeout: wait(builds))


@pytest.fixture(scope="session")
def reference():
    """Always on the CPU, so that it shares no kernel with what runs on the GPU."""
    from transformers import GPT2LMHeadModel

    return GPT2LMHeadModel.from_pretrained(GPT2, dtype=torch.float32).eval()


@pytest.fixture(scope="session")
def gpt2():
    """In float32. All tests share it, so none may change it."""
    return load(GPT2, dtype="float32")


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

    # It also patches the language anew at every call within a kernel, which is most of its time.
    patch_language, launch, done = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    def once_a_launch(fn):
        if fn.__module__ not in done:
            done.add(fn.__module__)
            return patch_language(fn)

    # And it checks every integer operation for overflow, which only its debug mode would report.
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)
    interpreter._patch_lang = once_a_launch
    find_dtype, dtypes = interpreter._get_np_dtype, {}  # which builds its table at every call
    interpreter._get_np_dtype = lambda t: (
        dtypes[t.name] if t.name in dtypes else dtypes.setdefault(t.name, find_dtype(t))
    )
    interpreter.GridExecutor.__call__ = lambda *args, **kwargs: (
        done.clear() or launch(*args, **kwargs)
    )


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
    """Run a command's main() here: (exit status, standard output, lines of standard error)."""

    def run(module, *arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", [module.__name__, *map(str, arguments)])
        try:
            module.main()
            status = 0
        except SystemExit as stop:
            status = stop.code
        out, err = capsys.readouterr()
        return status, out, err.splitlines()

    return run


@pytest.fixture
def run(cli, out_dir, tmp_path):
    """Run sample.py on these JSON Lines."""

    def run(lines, *arguments):
        (tmp_path / "p.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        given = [
            f"--out_dir={out_dir}",
            f"--prompts={tmp_path / 'p.jsonl'}",
            "--dtype=float32",
            "--format=jsonl",
        ]
        return cli(
            sample, *given, "--num_samples=2", "--max_new_tokens=9", "--temperature=3", *arguments
        )

    return run

"""docs/steps holds the way from nanoGPT to today's files, and every stage on it runs."""

import ast
import importlib.util
import shutil
import subprocess
import sys

import pytest
import torch
from helpers import CUDA, DEVICE, ROOT, engine, plain_greedy, random_prompts, tiny_model

import sample
from nanogpt_inference.benchmark.runners import as_transformers

DIFFS = sorted((ROOT / "docs/steps").glob("*.diff"), reverse=True)
NANOGPT = {
    "LayerNorm": "__init__ forward",
    "CausalSelfAttention": "__init__ forward",
    "MLP": "__init__ forward",
    "Block": "__init__ forward",
    "GPTConfig": "",
    "GPT": "__init__ get_num_params _init_weights forward crop_block_size from_pretrained "
    "configure_optimizers estimate_mfu generate",
}


def stage(n, folder, monkeypatch):
    for name in ("model.py", "sample.py"):
        shutil.copy(ROOT / name, folder)
    subprocess.run(["git", "init", "-q"], cwd=folder, check=True)
    for diff in DIFFS[: 4 - n]:
        subprocess.run(["git", "apply", "-R", diff], cwd=folder, check=True)
    spec = importlib.util.spec_from_file_location("stage", folder / "model.py")
    module = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, "stage", module)
    spec.loader.exec_module(module)
    return module


@pytest.mark.parametrize("n", [1, 2, 3, 4])
def test_each_stage_gives_the_reference_logits_and_greedy_tokens(n, tmp_path, monkeypatch):
    today, prompts = tiny_model(), random_prompts([5, 5])
    theirs, expected = as_transformers(today), [p + plain_greedy(today, p, 25) for p in prompts]
    module = stage(n, tmp_path, monkeypatch)
    model = module.GPT(module.GPTConfig(24, 65, 2, 2, 64)).to(DEVICE).eval()
    model.load_state_dict(today.state_dict())
    idx, widths = torch.tensor(prompts, device=DEVICE), []
    torch.testing.assert_close(model(idx, idx)[0], theirs(idx).logits, atol=1e-4, rtol=1e-4)
    model.transformer.wte.register_forward_pre_hook(lambda _, args: widths.append(args[0].size(1)))
    assert model.generate(idx, 25, top_k=1).tolist() == expected
    assert widths[1] == 6 if n == 1 else 1 in widths
    source = (tmp_path / "model.py").read_text() + (tmp_path / "sample.py").read_text()
    assert [word in source for word in ("def decode", "flashinfer", "CUDAGraph")] == [
        n >= 2,
        n >= 3,
        n >= 4,
    ]
    if n == 3 and CUDA and engine("sampling", today):
        e = module.Engine(sample.sample_by_rejection)  # as step 3 adds it: step 4 leaves it alone
        assert model.generate(idx, 25, top_k=1, top_p=0.9, engine=e).tolist() == expected


def test_step_1_is_nanogpts_classes_and_methods_in_its_order(tmp_path, monkeypatch):
    stage(1, tmp_path, monkeypatch)
    classes = [
        node
        for node in ast.parse((tmp_path / "model.py").read_text()).body
        if isinstance(node, ast.ClassDef)
    ]
    assert [node.name for node in classes] == list(NANOGPT)
    for node in classes:
        methods, wanted = (
            [m.name for m in node.body if isinstance(m, ast.FunctionDef)],
            NANOGPT[node.name].split(),
        )
        assert methods[: len(wanted)] == wanted


def test_the_top_level_stays_small():
    lines = {file.stem: len(file.read_text().splitlines()) for file in ROOT.glob("*.py")}
    assert lines.keys() == {
        "model",
        "sample",
        "bench",
        "configurator",
        "checkpoint",
        "completion",
        "engines",
    }
    assert (
        lines["model"] <= 450
        and max(lines["checkpoint"], lines["completion"], lines["engines"]) < 12
    )

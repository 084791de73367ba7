"""The lesson: every stage runs and computes what model.py does, and the engines run its code."""

import importlib.util
import re
import shutil
import subprocess
import sys

import pytest
import torch
from helpers import (
    CUDA,
    DEVICE,
    ROOT,
    assert_fits,
    assert_refused,
    exact,
    owner,
    plain_greedy,
    random_prompts,
    tiny_model,
)

from nanogpt_inference.benchmark.runners import as_transformers
from nanogpt_inference.model import Sampling


def imported(file, name):
    spec = importlib.util.spec_from_file_location(name, file)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@pytest.fixture
def run_py(monkeypatch):
    """docs/steps/run.py. What it does to the imports is undone afterwards."""
    monkeypatch.setattr(sys, "path", [*sys.path])
    for name in ("model", "sample"):
        monkeypatch.setitem(sys.modules, name, importlib.import_module(name))
    return imported(ROOT / "docs/steps/run.py", "run_py")


@pytest.mark.parametrize("step", [1, 2, 3, 4])
def test_each_stage_gives_the_reference_logits_and_greedy_tokens(step, run_py, tmp_path):
    today = tiny_model(block_size=80)
    prompts = random_prompts([55, 55])  # 30 more tokens pass a width of 64, and then block_size
    expected = [prompt + plain_greedy(today, prompt, 30) for prompt in prompts]
    idx = torch.tensor(prompts, device=DEVICE)
    run_py.stage_in(tmp_path, step)
    model = run_py.as_stage(today)
    assert type(model).__module__ == "model" and type(model) is not type(today)
    logits = as_transformers(today)(idx).logits
    torch.testing.assert_close(model(idx, idx)[0], logits, atol=1e-4, rtol=1e-4)

    assert model.generate(idx, 30, top_k=1).tolist() == expected
    if step >= 3:
        owner("sampling", today)  # which skips the rest on a GPU without FlashInfer
    widths = []
    model.transformer.wte.register_forward_pre_hook(lambda _, args: widths.append(args[0].size(1)))
    options = run_py.engine_options(run_py.Settings(step, top_p=0.9))
    assert model.generate(idx, 30, top_k=1, **options).tolist() == expected
    assert widths.count(1) == [0, 25, 25, 4][step - 1]  # two graphs, each run and recorded


def logits_of_each_step(model, idx, n, graphs):
    """(n, B, V), noted in a way that a graph replays, and the greedy tokens."""
    stage = sys.modules[type(model).__module__]
    noted = torch.zeros(idx.size(1) + n, len(idx), model.config.vocab_size, device=DEVICE)

    def sampler(logits, sampling, batch):
        noted[batch.length[:1]] = logits[None]
        return stage.sample_by_sorting(logits, sampling, batch)

    engine = stage.Engine(cache=True, sampler=sampler, graphs=graphs)
    tokens = model.generate(idx, n, temperature=0, engine=engine)
    return noted[idx.size(1) :], tokens.tolist()


def test_the_last_stage_is_model_py_to_the_byte_and_has_sample_pys_sampler(run_py, tmp_path):
    run_py.build(4, tmp_path)
    assert (tmp_path / "model.py").read_bytes() == (ROOT / "model.py").read_bytes()
    _, heading, sampler = (tmp_path / "sample.py").read_text().partition("# ---- Sampling")
    assert heading and heading + sampler in (ROOT / "sample.py").read_text()


@pytest.mark.skipif(CUDA, reason="a real graph would read memory that has been freed")
@pytest.mark.parametrize(
    ("old", "new", "wrong_with_graphs"),
    [
        ("self.pos += 1", "self.pos = self.pos + 1", [True]),
        (".masked_fill_(is_later, -torch.inf)", "", [False, True]),
    ],
    ids=["a frozen position", "no mask"],
)
def test_step_4s_exercise_shows_without_a_gpu(old, new, wrong_with_graphs, run_py, tmp_path):
    today = tiny_model(block_size=80)
    idx = torch.tensor(random_prompts([5]))
    expected, _ = logits_of_each_step(today, idx, 9, graphs=False)
    run_py.stage_in(tmp_path, 4)
    file = tmp_path / "model.py"
    assert old in file.read_text()
    file.write_text(file.read_text().replace(old, new))
    model = run_py.as_stage(today)
    for graphs in (False, True):
        found, _ = logits_of_each_step(model, idx, 9, graphs)
        assert torch.allclose(found, expected, atol=1e-3) != (graphs in wrong_with_graphs)


@pytest.mark.parametrize("step", [1, 2, 3, 4])
def test_the_command_prints_text_and_figures(step, run_py, cli, out_dir):
    arguments = [f"--init_from={out_dir}", "--start=ab", "--max_new_tokens=20"]
    status, out, _ = cli(run_py, f"--step={step}", *arguments)
    text, figures = out.split("\n---------------\n")
    assert (status, text[:2], len(text)) == (0, "ab", 22)
    assert re.search(r"\d tokens/s\ntime to first token [\d,.]+ ms\npeak memory", figures)
    passes = 20 if step < 4 else 3 * 2  # the prompt, a decode step, a full window: run and recorded
    assert f"Python ran the model {passes} times" in figures
    if not CUDA:
        assert ("mean nothing" in figures) == (step >= 3)
        assert ("for CUDA graphs" in figures) == (step == 4)


def test_a_kept_stage_runs_as_it_is_edited_and_no_folder_is_overwritten(
    run_py, cli, out_dir, tmp_path
):
    folder = tmp_path / "stage"
    arguments = [f"--init_from={out_dir}", "--start=b", "--max_new_tokens=5", f"--folder={folder}"]
    assert not cli(run_py, "--step=2", *arguments)[1].startswith("baaaaa")
    source = (folder / "model.py").read_text()
    edited = source.replace("1), 1)[:, 0]\n", "1), 1)[:, 0] * 0 + 2\n")
    (folder / "model.py").write_text(edited)
    assert cli(run_py, "--step=2", *arguments)[1].startswith("baaaaa")
    (folder / "model.py").write_text(source.replace("q, k, v = qkv", "q, k = qkv"))
    with pytest.raises(ValueError, match="too many values"):  # with its traceback
        cli(run_py, "--step=2", *arguments)
    (folder / "model.py").write_text(edited)
    assert_refused(cli(run_py, "--step=1", *arguments), "not step 1")
    assert_refused(cli(run_py, "--step=5", *arguments), "--step", "1 to 4")
    assert (folder / "model.py").read_text() == edited


def test_the_walkthroughs_rejection_sampler_is_exact():
    page = (ROOT / "docs/walkthrough.md").read_text(encoding="utf-8")
    (code,) = re.findall(r"```python\n(import torch.*?def sample_top_p.*?)```", page, re.S)
    names = {}
    exec(code, names)
    torch.manual_seed(0)
    logits = torch.randn(30)
    tokens = [names["sample_top_p"](logits.softmax(0), 0.6) for _ in range(3000)]
    assert_fits(tokens, exact(logits, Sampling(1, None, 0.6)))


EDITS = {
    "forward": ("x = self.hidden(idx, **cached)", "x = self.hidden(idx * 0, **cached)"),
    "sample_by_sorting": ("x = logits.float() /", "x = -logits.float() /"),
    "sample_by_rejection": ("flashinfer.softmax(x,", "flashinfer.softmax(-logits,"),
}
COMMANDS = """
import contextlib, io, sys, torch
if not torch.cuda.is_available():
    import flashinfer_stand_in, graph_stand_in
    from nanogpt_inference.engines import choice
    sys.modules["flashinfer"] = flashinfer_stand_in
    graph_stand_in.install()
    choice.obstacle = lambda *_: None
import sample
flags = sys.argv[1:]
for name in ("baseline", "kv_cache", "sampling", "cuda_graphs"):
    sys.argv[1:] = [*flags, f"--engine={name}"]
    with contextlib.redirect_stdout(io.StringIO()) as out:
        sample.main()
    print(name, ascii(out.getvalue()))
"""


@pytest.mark.slow
def test_an_edit_to_the_lesson_shows_in_sample_py(out_dir, tmp_path):
    owner("sampling", tiny_model())  # which skips this on a GPU without FlashInfer

    def start(label, old="", new=""):
        folder = tmp_path / label
        shutil.copytree(ROOT / "nanogpt_inference", folder / "nanogpt_inference")
        for file in [*ROOT.glob("*.py"), *ROOT.glob("docs/steps/*_stand_in.py")]:
            (folder / file.name).write_text(file.read_text().replace(old, new))
        flags = [f"--out_dir={out_dir}", "--start=abcdef", "--max_new_tokens=8", "--top_p=0.9"]
        command = [sys.executable, "-c", COMMANDS, *flags]
        return subprocess.Popen(command, cwd=folder, stdout=subprocess.PIPE, text=True)

    runs = {label: start(label, *edit) for label, edit in (EDITS | {"unedited": ()}).items()}
    texts = {label: set(run.communicate()[0].splitlines()) for label, run in runs.items()}
    assert [len(lines) for lines in texts.values()] == [4] * 4
    changed = {
        label: {line.split()[0] for line in texts[label] - texts["unedited"]} for label in EDITS
    }
    assert changed == {
        "forward": {"baseline", "kv_cache", "sampling", "cuda_graphs"},
        "sample_by_sorting": {"baseline", "kv_cache"},
        "sample_by_rejection": {"sampling", "cuda_graphs"},
    }


def test_the_walkthrough_quotes_the_stages_own_lines(run_py, tmp_path):
    sections = (ROOT / "docs/walkthrough.md").read_text(encoding="utf-8").split("\n## ")
    for step in (1, 2, 3, 4):
        run_py.build(step, tmp_path / str(step))
        source = "".join(file.read_text() for file in (tmp_path / str(step)).glob("*.py"))
        quoted = "".join(re.findall(r"```py\n(.*?)```", sections[step], re.S)).splitlines()
        assert quoted and [line for line in quoted if line.strip() not in source] == []

"""What each release offered still works, and the package works beside a user's own files."""

import json
import os
import pickle
import shutil
import subprocess
import sys

import pytest
import torch
from helpers import GPT2, ROOT, engine, needs_gpu, records, tiny_model
from torch.utils._pytree import tree_leaves

import bench
import sample
from nanogpt_inference.loading import checkpoint

SAVED = ROOT / "tests/released"
(FIRST_ROW, _) = SAMPLES = (SAVED / "0.1.0/samples.jsonl").read_text().splitlines()
DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]
LOGPROBS = [-4.333704, -0.015001, -10.570752, -6.885907, -7.233404]  # that it gave after "abc"


def python(folder, *arguments):
    env = os.environ | {
        "PYTHONPATH": os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    }
    done = subprocess.run(
        [sys.executable, *arguments], cwd=folder, env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.parametrize("release", ["0.1.0", "0.2.0", "0.3.0"])
def test_released_names_exist_even_beside_data_folders(release, tmp_path):
    pytest.importorskip("triton")
    for name in ("prompts", "output"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "data.txt").touch()
    python(tmp_path, shutil.copy(SAVED / "check_names.py", tmp_path), SAVED / release / "names.txt")


def test_a_program_written_against_the_first_release(tmp_path):
    row, text = python(tmp_path, SAVED / "0.1.0/program.py", SAVED).split("\n", 1)
    assert list(json.loads(row)) == list(json.loads(FIRST_ROW))
    assert text == json.loads(FIRST_ROW)["text"] + "\n"


def test_a_program_on_load_prints_the_same_seeded_text(tmp_path):
    out = python(tmp_path, SAVED / "0.2.0/program.py", SAVED, "cpu", "auto", "baseline", "kv_cache")
    assert out == (SAVED / "0.2.0/cpu.txt").read_text()


@needs_gpu
def test_it_does_so_with_every_engine_on_a_gpu(tmp_path):
    engine("sampling", tiny_model())  # which skips this without FlashInfer
    engines = ["auto", "baseline", "kv_cache", "sampling", "cuda_graphs"]
    out = python(tmp_path, SAVED / "0.2.0/program.py", SAVED, "cuda", *engines)
    assert out == (SAVED / "0.2.0/cuda.txt").read_text()


@pytest.mark.parametrize("device", DEVICES)
def test_a_program_on_ids_choices_updates_and_int8_prints_the_same(device, tmp_path):
    out = python(tmp_path, SAVED / "0.3.0/program.py", SAVED, device)
    assert out == (SAVED / f"0.3.0/{device}.txt").read_text()


@pytest.mark.parametrize(
    ("dtype", "file"), [("auto", "0.2.0/gpt2.jsonl"), ("int8", "0.3.0/gpt2-int8.jsonl")]
)
def test_real_gpt2_gives_the_same_seeded_text(dtype, file, cli):
    arguments = ["--start=The sea", "--num_samples=3", "--max_new_tokens=24", "--top_p=0.9"]
    arguments.append(f"--dtype={dtype}")
    out = cli(sample, f"--init_from={GPT2}", "--device=cpu", "--format=jsonl", *arguments)[1]
    assert out == (SAVED / file).read_text()


@pytest.mark.parametrize("device", DEVICES)
def test_a_half_finished_output_file_goes_on_to_the_same_rows(device, cli, tmp_path):
    finished = (SAVED / f"0.2.0/rows-{device}.jsonl").read_bytes()
    file = tmp_path / "rows.jsonl"
    file.write_bytes(finished[: len(finished) // 2 - 50])
    status, _, err = cli(
        sample,
        f"--out_dir={SAVED}",
        f"--prompts={SAVED / '0.2.0/prompts.txt'}",
        f"--output={file}",
        f"--device={device}",
        "--num_samples=2",
        "--max_new_tokens=20",
        "--temperature=4",
    )
    assert status == 0 and any("already has 3 of its 8 rows" in line for line in err)
    assert file.read_bytes() == finished


def assert_same_rows(rows, expected):
    """Another machine may round a log-probability differently."""
    assert [list(row) for row in rows] == [list(row) for row in expected]
    leaves, expected_leaves = tree_leaves(rows), tree_leaves(expected)
    assert leaves == pytest.approx(expected_leaves, abs=0.02)


@pytest.mark.parametrize(
    ("kind", "device"),
    [("samples", "cpu"), ("scores", "cpu"), pytest.param("samples", "cuda", marks=needs_gpu)],
)
def test_a_half_finished_file_of_the_second_format_goes_on(kind, device, cli, tmp_path):
    finished = (SAVED / f"0.3.0/{kind}-{device}.jsonl").read_text()
    begun = "".join(finished.splitlines(keepends=True)[:3])
    file = tmp_path / "rows.jsonl"
    file.write_text(finished[: len(begun) + 200])
    arguments = [f"--out_dir={SAVED}", f"--prompts={SAVED / '0.3.0/prompts.jsonl'}", "--keep=topic"]
    if kind == "scores":
        arguments += ["--score"]
    else:
        arguments += ["--num_samples=2", "--max_new_tokens=20", "--temperature=4"]
        arguments += ["--logit_bias=0:1.5", "--stop=dd"]
    status, _, err = cli(sample, *arguments, f"--output={file}", f"--device={device}")
    assert status == 0 and any("already has 3 of its 8 rows" in line for line in err)
    assert file.read_text().startswith(begun)
    assert_same_rows(records(file.read_text()), records(finished))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ["auto", "int8"])
def test_a_pickled_gpt_gives_its_pickled_samples_and_scores(dtype, device):
    saved = pickle.loads((SAVED / f"0.3.0/objects-{device}.pkl").read_bytes())[dtype]

    def released_fields(results):
        return [{k: v for k, v in r.as_dict().items() if k != "logprob"} for r in results]

    assert released_fields(saved["samples"] + saved["scores"]) == saved["rows"]
    assert saved["scores"][0].logprob == sum(saved["scores"][0].logprobs)

    gpt = saved["gpt"]
    options = {"max_new_tokens": 20, "temperature": 4, "seed": 1, "repetition_penalty": 1.2}
    for _ in range(2):
        samples = gpt.generate(["ab", [2]], **options, top_logprobs=2, stop="dd")
        scores = gpt.score("ab", ["cd", [1, 1]], top_logprobs=1)
        assert_same_rows(released_fields(samples + scores), saved["rows"])
        assert gpt.engine == "fused"
        gpt.update(torch.load(SAVED / "ckpt.pt")["model"])


def test_a_pickled_int8_model_rounds_new_weights():
    model = torch.load(SAVED / "0.3.0/model-int8.pt", weights_only=False)
    weights = model.state_dict()
    codes = model.int8.transformer.h[0].mlp.c_fc.weight.clone()
    name = "transformer.h.0.mlp.c_fc.weight"
    model.load_state_dict(weights | {name: -weights[name]})
    assert torch.equal(model.int8.transformer.h[0].mlp.c_fc.weight, -codes)


@pytest.mark.parametrize(
    "file", ["0.1.0/model.pt", "0.2.0/model.pt", "0.2.0/model-packed.pt", "0.3.0/model.pt"]
)
def test_a_model_that_was_pickled_whole_runs(file):
    model = torch.load(SAVED / file, weights_only=False)
    logits = model(torch.tensor([[0, 1, 2]]))[0]
    assert logits.log_softmax(2)[0, 0].tolist() == pytest.approx(LOGPROBS, abs=0.01)
    assert "LayerNorm((8,)" in repr(model)
    made = model.generate(torch.tensor([[0, 1]]), 20, temperature=0)[0, 2:]
    assert made.tolist() == json.loads(FIRST_ROW)["tokens"]


def test_its_checkpoint_gives_the_same_numbers_and_rows(cli):
    model = checkpoint.load(SAVED, device="cpu")[0]
    assert model(torch.tensor([[0, 1, 2]]))[0].log_softmax(2)[0, 0].tolist() == pytest.approx(
        LOGPROBS, abs=1e-5
    )
    arguments = [
        "--start=ab",
        "--temperature=0",
        "--num_samples=2",
        "--max_new_tokens=20",
        "--format=jsonl",
    ]
    assert cli(sample, f"--out_dir={SAVED}", *arguments)[1].splitlines() == SAMPLES


def test_its_results_file_opens(cli, tmp_path):
    assert cli(bench, f"--plot={shutil.copy(SAVED / '0.1.0/results.json', tmp_path)}")[0] == 0
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")


def test_the_package_beside_a_users_own_files(tmp_path):
    for name in ("model", "sample", "configurator", "tokenizer", "bench"):
        (tmp_path / f"{name}.py").write_text(f"OWN = True\nprint('their {name}')\n")
    code = (
        "import model, checkpoint, engines, tokenizer, completion, pickle\n"
        "from nanogpt_inference import load\n"
        f"gpt = load({str(SAVED)!r}, engine='baseline')\n"
        "assert model.OWN and tokenizer.OWN and 'sampling' in engines.ENGINES\n"
        "assert pickle.loads(pickle.dumps(gpt.model.config)) == gpt.model.config\n"
        "print(gpt.generate('ab', max_new_tokens=20, temperature=0)[0].text)"
    )
    assert (
        python(tmp_path, "-c", code)
        == f"their model\ntheir tokenizer\n{json.loads(FIRST_ROW)['text']}\n"
    )


def test_any_top_level_file_brings_the_old_modules_and_no_import_hook(tmp_path):
    code = (
        "import sys, torch\n"
        "finders = [*sys.meta_path]\n"
        "import model, prompts, nanogpt_inference.terminal.prompts as new\n"
        "print(prompts is new, sys.meta_path == finders, sys.path[-1])"
    )
    assert (
        python(tmp_path, "-c", code)
        == f"True True {ROOT / 'nanogpt_inference/old_names/top_level'}\n"
    )

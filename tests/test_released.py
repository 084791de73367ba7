"""What users stored with any release opens, and a program on 218890a's docs gives what it gave.

Everything in tests/released was written by the release that its folder names.
"""

import json
import os
import pickle
import pickletools
import shutil
import subprocess
import sys

import pytest
import torch
from helpers import GPT2, LESSON, ROOT, assert_refused, needs_gpu, owner, records, tiny_model
from torch.utils._pytree import tree_leaves

from nanogpt_inference import bench, load, sample, upgrade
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


def assert_same(found, expected, rounding):
    """Another machine may round a log-probability differently."""
    assert [list(row) for row in found if isinstance(row, dict)] == [
        list(row) for row in expected if isinstance(row, dict)
    ]
    assert tree_leaves(found) == pytest.approx(tree_leaves(expected), abs=rounding)


@pytest.mark.parametrize("device", DEVICES)
def test_a_program_on_every_call_and_flag_prints_the_same(device, tmp_path):
    engines = ["auto", *LESSON[: 4 if device == "cuda" else 2]]
    if device == "cuda":
        owner("sampling", tiny_model())  # which skips this without FlashInfer
    out = python(tmp_path, SAVED / "218890a/program.py", ROOT / "sample.py", device, *engines)
    expected = dict(records((SAVED / f"218890a/{device}.jsonl").read_text()))
    assert list(dict(records(out))) == list(expected)
    for label, value in records(out):
        assert tree_leaves(value) == pytest.approx(tree_leaves(expected[label]), abs=1e-3), label


def test_real_gpt2_gives_the_same_seeded_text(cli):
    arguments = ["--start=The sea", "--num_samples=3", "--max_new_tokens=24", "--top_p=0.9"]
    out = cli(sample, f"--init_from={GPT2}", "--device=cpu", "--format=jsonl", *arguments)[1]
    assert out == (SAVED / "0.2.0/gpt2.jsonl").read_text()


# ---- Output files ----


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


def assert_goes_on(name, arguments, cli, file):
    finished = (SAVED / name).read_text()
    begun = "".join(finished.splitlines(keepends=True)[:3])
    file.write_text(finished[: len(begun) + 200])
    common = [f"--out_dir={SAVED}", f"--prompts={SAVED / '0.3.0/prompts.jsonl'}", "--keep=topic"]
    status, _, err = cli(sample, *common, *arguments, f"--output={file}")
    assert status == 0 and any("already has 3 of its 8 rows" in line for line in err), err
    assert file.read_text().startswith(begun)
    assert_same(records(file.read_text()), records(finished), 0.02)


WILD = ["--num_samples=2", "--max_new_tokens=20", "--temperature=4"]


@pytest.mark.parametrize("device", DEVICES)
def test_a_file_of_the_second_format_goes_on(device, cli, tmp_path):
    arguments = [*WILD, "--logit_bias=0:1.5", "--stop=dd", f"--device={device}"]
    assert_goes_on(f"0.3.0/samples-{device}.jsonl", arguments, cli, tmp_path / "rows")


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("dtype", ["auto", "float32", "int8"])
def test_a_file_of_the_third_format_goes_on(dtype, device, cli, tmp_path):
    arguments = [*WILD, "--repetition_penalty=1.5", f"--dtype={dtype}", f"--device={device}"]
    assert_goes_on(f"218890a/samples-{device}-{dtype}.jsonl", arguments, cli, tmp_path / "rows")


@pytest.mark.parametrize("name", ["0.3.0/scores-cpu.jsonl", "218890a/scores-cpu-auto.jsonl"])
def test_so_does_a_file_of_scores(name, cli, tmp_path):
    assert_goes_on(name, ["--score", "--device=cpu"], cli, tmp_path / "rows")


def test_an_old_file_is_refused_with_other_weights(cli, tmp_path):
    saved = torch.load(SAVED / "ckpt.pt")
    saved["model"]["transformer.wpe.weight"].neg_()
    torch.save(saved, tmp_path / "ckpt.pt")
    file = shutil.copy(SAVED / "218890a/scores-cpu-auto.jsonl", tmp_path)
    arguments = [f"--prompts={SAVED / '0.3.0/prompts.jsonl'}", f"--tokenizer={SAVED}", "--score"]
    arguments += [f"--out_dir={tmp_path}", "--keep=topic", "--device=cpu", f"--output={file}"]
    assert_refused(cli(sample, *arguments), "another model")


# ---- Pickles ----


@pytest.fixture
def upgraded(cli, tmp_path):
    def upgraded(name):
        new = tmp_path / name.replace("/", "-")
        assert cli(upgrade, SAVED / name, new) == (0, "", [])
        if name.endswith(".pkl"):
            return pickle.loads(new.read_bytes())
        return torch.load(new, weights_only=False)

    return upgraded


def test_pickled_samples_and_scores_open_as_they_are():
    saved = pickle.loads((SAVED / "218890a/results.pkl").read_bytes())
    assert [result.as_dict() for result in saved["samples"] + saved["scores"]] == saved["rows"]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("release", "dtype", "penalty"),
    [("0.3.0", "auto", 1.2), ("0.3.0", "int8", 1.2)]
    + [("218890a", dtype, 1.5) for dtype in ("auto", "float32", "int8")],
)
@pytest.mark.filterwarnings("ignore:going on without `draft`")
def test_an_upgraded_gpt_gives_its_pickled_samples_and_scores(
    release, dtype, penalty, device, upgraded
):
    """The penalty depends on each logit's sign, and so shows that `centre` was added back."""
    saved = upgraded(f"{release}/objects-{device}.pkl")[dtype]

    def its_fields(results):
        rows = zip([result.as_dict() for result in results], saved["rows"], strict=True)
        return [{name: row[name] for name in old} for row, old in rows]

    assert its_fields(saved["samples"] + saved["scores"]) == saved["rows"]
    assert saved["scores"][0].logprob == sum(saved["scores"][0].logprobs)

    gpt = saved["gpt"]
    assert (gpt.options.dtype, gpt.draft is not None) == (dtype, dtype == "float32")
    options = {"max_new_tokens": 20, "temperature": 4, "seed": 1, "repetition_penalty": penalty}
    for _ in range(2):
        samples = gpt.generate(["ab", [2]], **options, top_logprobs=2, stop="dd")
        scores = gpt.score("ab", ["cd", [1, 1]], top_logprobs=1)
        assert_same(its_fields(samples + scores), saved["rows"], 0.15 if dtype == "int8" else 0.02)
        assert gpt.engine == "fused"
        gpt.update(torch.load(SAVED / "ckpt.pt")["model"])


@pytest.mark.parametrize(
    "name",
    ["0.1.0/model.pt", "0.2.0/model.pt", "0.2.0/model-packed.pt", "0.3.0/model.pt"]
    + ["0.3.0/model-int8.pt", "218890a/model.pt"],
)
def test_an_upgraded_model_runs(name, upgraded):
    model = upgraded(name)
    if isinstance(model, dict):
        assert model["step"] == 7 and model["state"].keys() == model["model"].state_dict().keys()
        model = model["model"]
    logits = model(torch.tensor([[0, 1, 2]]))[0]
    rounding = 0.15 if "int8" in name else 0.01
    assert logits.log_softmax(2)[0, 0].tolist() == pytest.approx(LOGPROBS, abs=rounding)
    assert "LayerNorm((8,)" in repr(model)
    made = model.generate(torch.tensor([[0, 1]]), 20, temperature=0)[0, 2:]
    assert made.tolist() == json.loads(FIRST_ROW)["tokens"]
    assert load(model, device="cpu").engine == "fused"


def test_upgrade_overwrites_nothing_and_names_a_bad_file(cli, tmp_path):
    new = tmp_path / "new"
    assert_refused(cli(upgrade, SAVED / "0.2.0/prompts.txt", new), "cannot upgrade", "prompts.txt")
    assert_refused(cli(upgrade, tmp_path / "absent", new), "absent")
    assert_refused(cli(upgrade, new), "OLD NEW")
    assert not new.exists()
    new.write_text("mine")
    assert_refused(cli(upgrade, SAVED / "0.3.0/model.pt", new), "exists already")
    assert new.read_text() == "mine"


@pytest.mark.parametrize("dtype", ["auto", "int8"])
def test_a_pickled_gpt_holds_none_of_the_machinery(dtype):
    gpt = load(SAVED, dtype=dtype, draft=SAVED)
    expected = gpt.generate("ab", max_new_tokens=9, temperature=4, seed=0)
    with torch.inference_mode():
        data = pickle.dumps(gpt)
        opened = pickle.loads(data)
    modules = {word for _, word, _ in pickletools.genops(data) if isinstance(word, str)}
    assert {name for name in modules if name.startswith("nanogpt_inference.")} <= {
        f"nanogpt_inference.{name}"
        for name in ("api", "model", "loading.tokenizer", "backends.linear")
    }
    assert opened.generate("ab", max_new_tokens=9, temperature=4, seed=0) == expected


# ---- Checkpoints and results ----


def test_its_checkpoint_gives_the_same_numbers_and_rows(cli):
    model = checkpoint.load(SAVED, device="cpu").model
    logits = model(torch.tensor([[0, 1, 2]]))[0]
    assert logits.log_softmax(2)[0, 0].tolist() == pytest.approx(LOGPROBS, abs=1e-5)
    arguments = ["--start=ab", "--temperature=0", "--num_samples=2", "--max_new_tokens=20"]
    assert (
        cli(sample, f"--out_dir={SAVED}", *arguments, "--format=jsonl")[1].splitlines() == SAMPLES
    )


def test_its_results_file_opens(cli, tmp_path):
    assert cli(bench, f"--plot={shutil.copy(SAVED / '0.1.0/results.json', tmp_path)}")[0] == 0
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.slow
def test_the_package_beside_a_users_own_files(tmp_path):
    for name in ("model", "sample", "configurator", "tokenizer", "bench"):
        (tmp_path / f"{name}.py").write_text(f"OWN = True\nprint('their {name}')\n")
    code = (
        "import sys, torch, model, tokenizer, pickle\n"
        "before = [*sys.meta_path], [*sys.path], __import__\n"
        "from nanogpt_inference import load\n"
        f"gpt = load({str(SAVED)!r}, engine='baseline')\n"
        "assert model.OWN and tokenizer.OWN and sys.modules['model'] is model\n"
        "assert before == (sys.meta_path, sys.path, __import__)\n"
        "assert pickle.loads(pickle.dumps(gpt.model.config)) == gpt.model.config\n"
        "print(gpt.generate('ab', max_new_tokens=20, temperature=0)[0].text)"
    )
    text = json.loads(FIRST_ROW)["text"]
    assert python(tmp_path, "-c", code) == f"their model\ntheir tokenizer\n{text}\n"

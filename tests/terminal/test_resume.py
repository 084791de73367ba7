"""Output files that a run goes on with."""

import errno
import json
import pickle
import random

import pytest
import torch
from helpers import (
    ALPHABET,
    assert_refused,
    records,
)

from nanogpt_inference import sample
from nanogpt_inference.terminal.output_file import OutputFile

LINES = [{"prompt": prompt, "id": i} for i, prompt in enumerate(["ab", "你好", "ab", "cd e"])]


@pytest.mark.parametrize("more", [["--stop=a"], ["--seed=None"], ["--score"]], ids=str)
def test_a_run_cut_at_any_byte_ends_with_the_same_file(run, tmp_path, more):
    file = tmp_path / "rows.jsonl"
    _, out, err = run(LINES, f"--output={file}", *more)
    whole, first_line = file.read_bytes(), file.read_bytes().index(b"\n")
    assert out == "" and len(records(whole.decode())) == (4 if "--score" in more else 8)
    cuts = [
        first_line,
        first_line + 1,
        len(whole) - 1,
        len(whole),
        *random.Random(0).sample(range(30, len(whole)), 4),
    ]
    for cut in [*cuts, 0, 5, 11]:
        file.write_bytes(whole[:cut])
        status, _, again = run(LINES, f"--output={file}", *more, "--batch_size=3")
        if "--score" in more:  # whose last digits go with the batch
            assert [row["tokens"] for row in records(file.read_text())] == [
                row["tokens"] for row in records(whole.decode())
            ]
            assert again[-1].split("perplexity")[1] == err[-1].split("perplexity")[1]
        elif "--seed=None" in more and cut < 30:  # the seed is lost, so a new run begins
            assert (status, len(records(file.read_text()))) == (0, 8)
        else:
            assert (status, file.read_bytes()) == (0, whole)


SAVED = {  # how another program may save a row
    "as we do": lambda row: json.dumps(row) + "\n",
    "as pandas does": lambda row: json.dumps(row, separators=",:").replace("/", "\\/") + "\n",
    "sorted, in UTF-8": lambda row: json.dumps(row, sort_keys=True, ensure_ascii=False) + "\r\n",
    "with blank lines": lambda row: json.dumps(row) + "\n\n",
}


@pytest.mark.parametrize("how", SAVED)
@pytest.mark.parametrize("kept", [[0, 1, 3, 4, 5, 6, 7], [6, 1, 2], range(8)], ids=str)
def test_no_row_is_lost_and_only_the_missing_are_made(run, tmp_path, how, kept):
    file = tmp_path / "rows.jsonl"
    run(LINES, f"--output={file}", "--seed=None")
    rows = records(file.read_text())
    for i in kept:
        rows[i]["rating"] = f"好{i}"
    file.write_text("".join(SAVED[how](rows[i]) for i in kept).rstrip(), encoding="utf-8-sig")
    status, _, err = run(LINES, f"--output={file}", "--seed=None")
    assert status == 0 and f"{9 * (8 - len(kept))} tokens" in err[-1]
    assert records(file.read_text(encoding="utf-8-sig")) == rows
    assert [path.name for path in tmp_path.glob("rows*")] == ["rows.jsonl"]


@pytest.mark.parametrize("ending", [b"} # good", b', "r": RATE}', b', "r": "\xe9"}', b', "r": "a}'])
def test_a_last_row_with_a_slip_of_the_users_is_not_taken_for_a_torn_one(run, tmp_path, ending):
    file = tmp_path / "rows.jsonl"
    run(LINES, f"--output={file}")
    file.write_bytes(before := file.read_bytes()[:-2] + ending)
    assert_refused(run(LINES, f"--output={file}"), "line 8 is damaged")
    assert file.read_bytes() == before


def test_a_row_that_is_torn_within_a_text_with_braces(run, tmp_path):
    file = tmp_path / "rows.jsonl"
    run(LINES, f"--output={file}")
    whole = file.read_bytes()
    file.write_bytes(whole[: whole.rindex(b'"text": "') + 9] + b"}} x")
    assert (run(LINES, f"--output={file}")[0], file.read_bytes()) == (0, whole)


def test_a_blank_last_line(run, tmp_path):
    file = tmp_path / "rows.jsonl"
    run(LINES, f"--output={file}")
    whole = file.read_text()
    file.write_text("".join(whole.splitlines(keepends=True)[:3]) + "\n")
    assert (run(LINES, f"--output={file}")[0], file.read_text()) == (0, whole)


def test_a_file_whose_rows_a_mended_default_would_change_is_refused(run, tmp_path, monkeypatch):
    file = tmp_path / "rows.jsonl"
    with monkeypatch.context() as earlier:
        earlier.setattr("nanogpt_inference.terminal.flags.unescaped", lambda text: text)
        run(LINES, f"--output={file}", "--stop=\\n")
    file.write_bytes(before := file.read_bytes()[:-9])
    assert_refused(run(LINES, f"--output={file}", "--stop=\\n"), "before 0.4.0", "newline")
    assert file.read_bytes() == before


@pytest.mark.parametrize("more", [[], ["--score"]], ids=str)
def test_prompts_may_be_added_at_the_end(run, tmp_path, more):
    file = tmp_path / "rows.jsonl"
    for count in (1, 3, 4):
        before = file.read_bytes() if count > 1 else b""
        assert run(LINES[:count], f"--output={file}", *more)[0] == 0
        assert file.read_bytes().startswith(before)
    made, expected = records(file.read_text()), records(run(LINES, *more)[1])
    assert [(r["id"], r["tokens"]) for r in made] == [(r["id"], r["tokens"]) for r in expected]


@pytest.mark.parametrize(
    ("flag", "words"),
    [
        ("--seed=1", "--seed, 1337"),
        ("--temperature=2", "--temperature, 3.0"),
        ("--num_samples=3", "--num_samples, 2"),
        ("--stop=b", "--stop"),
        ("--logprobs", "--logprobs"),
        ("--score", "--score"),
        ("--repetition_penalty=2", "--repetition_penalty"),
        ("--window=8", "--window"),
        ("--logit_bias=1:2", "--logit_bias"),
        ("--dtype=bfloat16", "--dtype"),
        ("--keep=id,label", "prompts"),
    ],
)
def test_another_setting_is_refused_by_name(run, tmp_path, flag, words):
    file = tmp_path / "rows.jsonl"
    lines = [line | {"label": 0} for line in LINES]
    flags = [f"--output={file}", "--engine=kv_cache"]
    run(lines, *flags)
    file.write_bytes(before := file.read_bytes()[:-9])
    assert_refused(run(lines, *flags, flag), "rows.jsonl line 1", "another", words)
    assert file.read_bytes() == before


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("fewer", "list of 4 prompts"),
        ("reordered", "list of 4 prompts"),
        ("model", "another model"),
        ("tokenizer", "another tokenizer"),
        ("foreign", "another program"),
        ("damaged", "damaged"),
    ],
)
def test_another_runs_file_is_refused_and_left_untouched(run, out_dir, tmp_path, change, words):
    file = tmp_path / "rows.jsonl"
    run(LINES, f"--output={file}")
    whole = file.read_bytes()
    before = {"foreign": b"my notes", "damaged": whole.replace(b"]", b"", 1)}.get(
        change, whole[:-9]
    )
    file.write_bytes(before)
    if change == "model":
        saved = torch.load(out_dir / "ckpt.pt")
        saved["model"]["transformer.h.1.mlp.c_fc.weight"][0, 0] += 1
        torch.save(saved, out_dir / "ckpt.pt")
    if change == "tokenizer":  # in a character that no prompt has
        itos = dict(enumerate(ALPHABET.replace("z", "Z")))
        meta = {"itos": itos, "stoi": {character: i for i, character in itos.items()}}
        (out_dir / "meta.pkl").write_bytes(pickle.dumps(meta))
    lines = {"fewer": LINES[:3], "reordered": LINES[::-1]}.get(change, LINES)
    assert_refused(run(lines, f"--output={file}"), "rows.jsonl line 1", words)
    assert file.read_bytes() == before


@pytest.mark.parametrize("flag", ["--words", "--entropy", "--delimiter=a"])
@pytest.mark.parametrize("first_with_it", [False, True])
def test_another_setting_of_scores_is_refused_by_name(run, tmp_path, flag, first_with_it):
    lines = [line | {"continuation": " a"} for line in LINES]
    flags = [f"--output={tmp_path / 'rows.jsonl'}", "--score"]
    begun, resumed = ([flag], []) if first_with_it else ([], [flag])
    assert run(lines, *flags, *begun)[0] == run(lines, *flags, *begun)[0] == 0
    assert_refused(run(lines, *flags, *resumed), "another " + flag.partition("=")[0])


def test_a_file_that_another_run_is_writing_is_refused(cli, out_dir, tmp_path):
    folder = tmp_path / "rows"
    folder.mkdir()
    arguments = [f"--out_dir={out_dir}", "--max_new_tokens=2", f"--output={folder / 'a.jsonl'}"]
    with OutputFile(str(folder / "a.jsonl")):
        assert_refused(cli(sample, *arguments), "another run is writing")
    assert cli(sample, *arguments)[0] == 0
    assert [file.name for file in folder.iterdir()] == ["a.jsonl"]


def test_output_on_a_file_system_without_locks(cli, out_dir, tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOLCK, "No locks available")

    monkeypatch.setattr("fcntl.flock", flock)
    file = tmp_path / "rows.jsonl"
    status, _, err = cli(sample, f"--out_dir={out_dir}", "--max_new_tokens=2", f"--output={file}")
    assert (status, len(records(file.read_text()))) == (0, 10)
    assert sum("cannot lock" in line for line in err) == 1

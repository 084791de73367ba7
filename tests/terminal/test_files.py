"""Prompt files with more than prompts in them, scores, and output files that a run goes on with."""

import json
import math
import random

import pytest
import torch
from helpers import assert_refused, records

import sample


@pytest.fixture
def run(cli, out_dir, tmp_path):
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


def test_ids_and_another_prompt_field(run):
    lines = [{"text": "ab", "id": "x"}, {"Text": "c", "id": {"n": [1]}}, {"text": "d"}]
    rows = records(run(lines, "--prompt_field=text", "--logprobs")[1])
    assert [(row["prompt"], row.get("id")) for row in rows[::2]] == [
        ("ab", "x"),
        ("c", {"n": [1]}),
        ("d", None),
    ]
    assert all(len(row["logprobs"]) == len(row["tokens"]) == 9 for row in rows)
    assert_refused(run(lines), "line 1", "--prompt_field", "text, id")


def test_a_lines_own_settings_apply_only_when_asked(run):
    own = [
        {"max_new_tokens": 3.0},
        {"temperature": 0},
        {"top_k": 2, "seed": 5},
        {"top_p": 0.3},
        {"stop": ["a", "b"]},
    ]
    lines = [{"prompt": "abcde"[i], "top_k": None} | settings for i, settings in enumerate(own)]
    _, out, err = run(lines)
    assert out == run([{"prompt": line["prompt"]} for line in lines])[1]
    assert sum("--per_prompt" in line for line in err) == 1
    rows = records(run(lines, "--per_prompt")[1])
    flags = [
        ["--max_new_tokens=3"],
        ["--temperature=0"],
        ["--top_k=2", "--seed=5"],
        ["--top_p=0.3"],
        ["--stop=a", "--stop=b"],
    ]
    for i, alone in enumerate(flags):
        expected = records(run([{"prompt": lines[i]["prompt"]}], *alone)[1])
        assert [row["tokens"] for row in rows[2 * i : 2 * i + 2]] == [
            row["tokens"] for row in expected
        ]
    assert_refused(
        run([lines[0], {"prompt": "a", "top_k": "many"}], "--per_prompt"), "line 2", "top_k"
    )


def test_score(run):
    greedy = records(run([{"prompt": "ab"}], "--temperature=0", "--logprobs")[1])[0]
    _, out, err = run(
        [{"prompt": "ab", "continuation": greedy["text"], "id": 7}, {"prompt": "ab 你" * 9}],
        "--score",
    )
    first, second = records(out)
    assert (first["id"], first["tokens"], first["greedy"]) == (7, greedy["tokens"], True)
    assert first["logprobs"] == pytest.approx(greedy["logprobs"], abs=1e-4)
    assert (len(second["tokens"]), len(second["logprobs"]), second["greedy"]) == (35, 35, False)
    perplexity = math.exp(-sum(first["logprobs"] + second["logprobs"]) / 44)
    assert f"perplexity {perplexity:,.2f} a token, 50.00% of rows greedy" in err[-1]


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


def test_rows_that_ctrl_c_saved_after_a_gap_are_made_again_in_order(run, tmp_path):
    file = tmp_path / "rows.jsonl"
    run(LINES, f"--output={file}")
    lines = file.read_text().splitlines(keepends=True)
    file.write_text("".join(lines[:2] + lines[5:7]))
    assert any("gap at row 3" in line for line in run(LINES, f"--output={file}")[2])
    assert file.read_text() == "".join(lines)


@pytest.mark.parametrize(
    "change",
    [
        "--seed=1",
        "--temperature=2",
        "--num_samples=3",
        "--stop=b",
        "--logprobs",
        "--score",
        "--repetition_penalty=2",
        "prompts",
        "model",
        "foreign",
        "damaged",
    ],
)
def test_another_runs_file_is_refused_and_left_untouched(run, out_dir, tmp_path, change):
    file = tmp_path / "rows.jsonl"
    run(LINES, f"--output={file}", "--engine=kv_cache")
    before = {"foreign": b"my notes", "damaged": file.read_bytes().replace(b"]", b"", 1)}.get(
        change, file.read_bytes()[:-9]
    )
    file.write_bytes(before)
    if change == "model":
        saved = torch.load(out_dir / "ckpt.pt")
        saved["model"]["transformer.h.1.mlp.c_fc.weight"][0, 0] += 1
        torch.save(saved, out_dir / "ckpt.pt")
    flags = [change] if change.startswith("--") else []
    result = run(
        LINES[: 3 if change == "prompts" else 4], f"--output={file}", "--engine=kv_cache", *flags
    )
    assert_refused(result, "rows.jsonl line 1", "damaged" if change == "damaged" else "another")
    assert file.read_bytes() == before

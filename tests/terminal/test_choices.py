"""Multiple-choice data sets, as they are published."""

import re

import pytest
import torch
from helpers import GPT2, assert_refused, records

from nanogpt_inference import sample

TEXTS = ["ab", "cd", "ef", "gh"]
LETTERS = [*"ABCD"]
FIELD = "--continuation_field="
# For each layout: the record whose right choice is number i, and the flags that read it.
LAYOUTS = {
    "an index": (lambda i: {"continuation": TEXTS, "label": i}, []),
    "an index as text": (lambda i: {"continuation": TEXTS, "label": f"{i}.0"}, []),
    "a letter": (lambda i: {"continuation": TEXTS, "key": "abcd"[i]}, ["--label_field=key"]),
    "labels of their own": (
        lambda i: {"choices": {"text": TEXTS, "label": [*"DCBA"]}, "answerKey": "DCBA"[i]},
        [FIELD + "choices.text", "--label_field=answerKey"],
    ),
    "labels from 1": (
        lambda i: {"choices": {"text": TEXTS, "label": [*"1234"]}, "answerKey": str(i + 1)},
        [FIELD + "choices.text", "--label_field=answerKey"],
    ),
    "a path through a list": (
        lambda i: {
            "q": {"choices": [{"text": t, "label": n + 1} for n, t in enumerate(TEXTS)]},
            "a": {"key": i + 1},
        },
        [FIELD + "q.choices.text", "--label_field=a.key"],
    ),
    "by key": (
        lambda i: {"options": dict(zip("WXYZ", TEXTS, strict=True)), "label": "WXYZ"[i]},
        [FIELD + "options"],
    ),
    "a field each": (
        lambda i: dict(zip(LETTERS, TEXTS, strict=True)) | {"E": None, "label": LETTERS[i]},
        [FIELD + letter for letter in "ABCDE"],
    ),
    "the name of a field": (
        lambda i: dict(zip("DCBA", TEXTS, strict=True)) | {"label": "DCBA"[i]},
        [FIELD + letter for letter in "DCBA"],
    ),
    "one right and a list of wrong": (
        lambda i: {"right": TEXTS[0], "wrong": TEXTS[1:], "label": i},
        [FIELD + "right", FIELD + "wrong"],
    ),
}


def accuracy_in(line):
    found = re.search(r"accuracy (\S+)% by sum", line)
    return found and float(found[1])


@pytest.mark.parametrize("layout", LAYOUTS)
def test_each_layout_gives_the_same_choices_and_accuracy(run, layout):
    record, flags = LAYOUTS[layout]
    rows = records(run([{"prompt": "x", "continuation": TEXTS}], "--score")[1])
    best = max(range(4), key=lambda i: rows[i]["logprob"])
    labels = [best, best, best, (best + 1) % 4]
    status, out, err = run([{"prompt": "x"} | record(i) for i in labels], "--score", *flags)
    assert [row["continuation"] for row in records(out)] == TEXTS * 4
    assert (status, len(err), accuracy_in(err[-1])) == (0, 1, 75)


def test_a_table_with_a_column_for_each_choice(cli, out_dir, tmp_path):
    (tmp_path / "p.csv").write_text("prompt,one,two,three,label\nx,ab,cd,ef,2\nx,ab,cd,,B\n")
    flags = [f"--out_dir={out_dir}", f"--prompts={tmp_path / 'p.csv'}", "--score"]
    _, out, err = cli(sample, *flags, FIELD + "one", FIELD + "two", FIELD + "three")
    assert [row["choice_index"] for row in records(out)] == [0, 1, 2, 0, 1]
    assert accuracy_in(err[-1]) is not None


def test_choices_whose_label_is_not_found_get_a_notice(run):
    line = {"prompt": "x"} | LAYOUTS["labels of their own"][0](1)
    status, _, err = run([line], "--score", FIELD + "choices.text")
    assert status == 0 and "--label_field" in err[0] and accuracy_in(err[-1]) is None


@pytest.mark.parametrize("label", [-1, "-1", "", None])
def test_a_test_split_has_scores_and_no_accuracy(run, label):
    status, out, err = run([{"prompt": "x", "continuation": TEXTS, "label": label}], "--score")
    assert (status, len(records(out)), len(err), accuracy_in(err[-1])) == (0, 4, 1, None)


@pytest.mark.parametrize(
    ("record", "flags", "words"),
    [
        ({"continuation": TEXTS, "label": "E"}, [], "from 0 to 3, or one of A, B, C, D"),
        ({"continuation": TEXTS, "label": True}, [], "not True"),
        ({"c": {"t": TEXTS, "label": [*"1234"]}, "label": 0}, [FIELD + "c.t"], "one of 1, 2, 3"),
        ({"continuation": TEXTS}, ["--label_field=answer"], "a field answer"),
        ({"a": "x", "c": "y"}, [FIELD + "a", FIELD + "b"], "has no b"),
        ({"a": "x", "b": None, "c": "y"}, [FIELD + name for name in "abc"], "has no b"),
        ({"a": 1, "b": 2}, [FIELD + "a", FIELD + "b"], "must be a string"),
        ({"c": [{"t": 1}, {"t": 2}]}, [FIELD + "c.t"], "must be a string"),
        ({"c": [{"t": "a"}, {"u": "b"}]}, [FIELD + "c.t"], "has no c.t"),
        ({"c": {"text": TEXTS, "label": LETTERS}}, [FIELD + "c"], "like c.text"),
        ({"c": [{"text": "a"}, {"text": "b"}]}, [FIELD + "c"], "like c.text"),
        ({"a": "x", "b": "y"}, [FIELD + "a,b"], "repeat that flag"),
    ],
)
def test_what_could_be_misread_is_refused(run, record, flags, words):
    assert_refused(run([{"prompt": "x"} | record], "--score", *flags), words)


def test_an_empty_label_field_ignores_labels(run):
    line = {"prompt": "x", "continuation": TEXTS, "label": "cd"}
    status, _, err = run([line], "--score", "--label_field=")
    assert (status, len(err), accuracy_in(err[-1])) == (0, 1, None)


def test_numbers_with_a_label_are_refused(run):
    line = {"prompt": "ab", "continuation": [1, 2], "label": 1}
    assert_refused(run([line], "--score"), "token ids", "--label_field=")
    assert records(run([line], "--score", "--label_field=")[1])[0]["tokens"] == [1, 2]


@pytest.mark.parametrize(
    "fields",
    [
        {"completion": "c"},
        {"anything": ["c"]},
        {"answer0": "c", "answer1": "d", "label": 0},
        {"option_a": "c", "option_b": "d"},
        {"A": "c", "B": "d"},
    ],
    ids=min,
)
def test_what_may_be_a_continuation_is_refused_until_a_flag_settles_it(run, fields):
    lines = [{"prompt": "ab"} | fields]
    assert_refused(run(lines, "--score"), min(fields), "--continuation_field=")
    (alone,) = records(run(lines, "--score", "--continuation_field=")[1])
    (named,) = records(
        run(lines, "--score", f"--continuation_field={min(fields)}", "--label_field=")[1]
    )
    assert (alone["tokens"], named["tokens"]) == ([3], [4])


def test_a_list_of_objects_may_hold_choices_too(run):
    assert_refused(run([{"prompt": "a", "choices": [{"text": "b"}]}], "--score"), "has choices")


def test_a_corpus_is_scored_with_no_flag(run):
    line = {"text": "ab", "url": "x", "sha256": "y", "meta": {"source": "z"}, "tags": []}
    assert records(run([line], "--score", "--prompt_field=text")[1])[0]["tokens"] == [3]


def test_whole_sentences_are_choices_after_an_empty_prompt(cli, tmp_path, reference):
    pair = ["The cats are asleep.", "The cats is asleep."]
    (tmp_path / "p.csv").write_text("good,bad\n" + ",".join(pair))
    flags = ["--prompt_field=", "--continuation_field=good", "--continuation_field=bad"]
    flags += [f"--init_from={GPT2}", f"--prompts={tmp_path / 'p.csv'}", "--dtype=float32"]
    rows = records(cli(sample, "--score", *flags)[1])
    assert [row["continuation"] for row in rows] == pair
    for row in rows:
        ids = torch.tensor([[50256, *row["tokens"]]])
        loss = reference(ids, labels=ids).loss.item()
        assert row["logprob"] == pytest.approx(-loss * len(row["tokens"]), abs=2e-3)


@pytest.mark.parametrize(
    ("record", "flag"),
    [
        ({"prompt": "a", "target_scores": {"b": 1, "c": 0}}, "--continuation_field=target_scores"),
        ({"options": ["a", "b"], "continuation": "c"}, "--prompt_field=options"),
    ],
)
def test_choices_that_only_the_harness_can_score(run, record, flag):
    assert_refused(run([record], "--score", flag), "lm-evaluation-harness")


def test_a_typed_backslash_n_as_the_delimiter_is_a_newline(run):
    out = run([{"prompt": "a", "continuation": "b"}], "--score", "--delimiter=\\n")[1]
    assert records(out)[0]["continuation"] == "\nb"


def test_a_kept_column_wins_over_a_new_field_unless_that_was_asked_for(run):
    line = {"prompt": "ab c", "words": 2, "entropy": "high"}
    (row,) = records(run([line], "--score", "--keep=words", "--keep=entropy")[1])
    assert row.items() >= line.items()
    assert_refused(run([line], "--score", "--keep=words", "--words"), "a field words")
    assert_refused(run([line | {"logprob": 1}], "--score", "--keep=logprob"), "a field logprob")


@pytest.mark.parametrize("flag", ["--words", "--bos", "--entropy", "--delimiter=a"])
def test_a_setting_of_scores_needs_score(run, flag):
    assert_refused(run([{"prompt": "ab"}], flag), "add --score")

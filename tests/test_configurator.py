import sys

import pytest
from helpers import ROOT

from configurator import parse
from sample import Settings


@pytest.mark.parametrize(
    ("arguments", "given"),
    [
        (["--start=x=2"], {"start": "x=2"}),
        (["--start=123"], {"start": "123"}),
        (["--start=None"], {"start": "None"}),
        (["--start", "-h"], {"start": "-h"}),
        (["--start="], {"start": ""}),
        (["--top_p", "0.9", "--seed", "-1"], {"top_p": 0.9, "seed": -1}),
        (["--top-p=0.9"], {"top_p": 0.9}),
        (["--temperature=1"], {"temperature": 1.0}),
        (["--compile=false"], {"compile": False}),
        (["--compile", "--top_k=None"], {"compile": True, "top_k": None}),
        (["--compile", "False"], {"compile": False}),
    ],
)
def test_flags(arguments, given):
    assert repr(parse(Settings, arguments)) == repr(given)


def test_config_files_apply_in_order(tmp_path, capsys):
    file = tmp_path / "config.py"
    file.write_text("top_k = seed + top_k\ntemperature = 2\nseed = 1\nlearning_rate = 0.1\n")
    assert parse(Settings, ["--seed=5", str(file), "--seed=9"]) == {
        "top_k": 205,
        "temperature": 2,
        "seed": 9,
    }
    assert "ignored: learning_rate" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("text", "words"), [("seed = 'x'", "seed must be a whole"), ("seed =", "SyntaxError")]
)
def test_bad_config_files(tmp_path, text, words):
    (tmp_path / "config.py").write_text(text)
    with pytest.raises(ValueError, match=words):
        parse(Settings, [str(tmp_path / "config.py")])


def test_a_config_file_is_one_namespace_and_paths_expand(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    (tmp_path / "config.py").write_text(
        "n = 2\nstart = ''.join('~' * n for _ in 'ab')\nout_dir = '~/out'"
    )
    assert parse(Settings, [str(tmp_path / "config.py")]) == {
        "start": "~~~~",
        "out_dir": "/home/me/out",
    }


def test_nanogpts_exec(tmp_path, monkeypatch):
    (tmp_path / "config.py").write_text("batch_size *= 2\nname = 'run'\n")
    scope = {"__name__": "__main__", "batch_size": 4, "rate": 0.1, "name": "", "compile": True}
    arguments = [str(tmp_path / "config.py"), "--rate=1", "--compile=False"]
    monkeypatch.setattr(sys, "argv", ["train.py", *arguments])
    exec((ROOT / "configurator.py").read_text(), scope)
    assert [scope[k] for k in ("batch_size", "rate", "name", "compile")] == [8, 1.0, "run", False]
    monkeypatch.setattr(sys, "argv", ["train.py", "--batchsize=1"])
    with pytest.raises(SystemExit, match="2"):
        exec((ROOT / "configurator.py").read_text(), scope)

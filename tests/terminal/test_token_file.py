"""Scoring nanoGPT's val.bin."""

import io
import re
import tracemalloc

import numpy as np
import pytest
import torch
from helpers import assert_refused, records

from nanogpt_inference import sample
from nanogpt_inference.model import GPT, GPTConfig
from nanogpt_inference.scoring.options import ScoringOptions
from nanogpt_inference.scoring.token_file import FileRequests, TokenFile

IDS = np.random.default_rng(0).integers(40, size=16 * 5 + 1).astype(np.uint16)


def llmc(ids):
    return bytes(np.array([20240520, 1, len(ids)] + [0] * 253, "<i4")) + bytes(ids)


def npy(ids):
    np.save(file := io.BytesIO(), ids)
    return file.getvalue()


@pytest.fixture
def score(cli, out_dir, tmp_path):
    def score(data, *arguments, name="val.bin"):
        (tmp_path / name).write_bytes(bytes(data))
        given = [f"--out_dir={out_dir}", f"--prompts={tmp_path / name}", "--dtype=float32"]
        return cli(sample, *given, "--score", *arguments)

    return score


def loss_in(line):
    return float(re.search(r"loss (\S+)", line)[1])


def test_the_loss_is_train_pys_and_stands_beside_the_recorded_one(score, out_dir):
    saved = torch.load(out_dir / "ckpt.pt")
    model = GPT(GPTConfig(**saved["model_args"])).eval()
    model.load_state_dict(saved["model"])
    ids = torch.from_numpy(IDS.astype(np.int64))
    loss = model(ids[:-1].view(5, 16), ids[1:].view(5, 16))[1].detach()

    _, out, err = score(IDS)
    assert len(records(out)) == 5
    assert loss_in(err[-1]) == pytest.approx(loss.item(), abs=2e-4)
    assert "(the checkpoint recorded 1.0000)" in err[-1] and "far from the 1.00" in err[-2]

    torch.save(saved | {"best_val_loss": loss + 0.02}, out_dir / "ckpt.pt")
    assert not any("far from" in line for line in score(IDS)[2])


@pytest.mark.parametrize("flags", [[], ["--overlap=5"], ["--window=7", "--overlap=6"]], ids=str)
@pytest.mark.parametrize("length", [2, 17, 18, 75])
def test_every_token_but_the_first_is_scored_once(score, flags, length):
    rows = records(score(IDS[:length], *flags)[1])
    assert [token for row in rows for token in row["tokens"]] == IDS[1:length].tolist()


def test_with_no_rows_the_last_line_is_the_same(score, tmp_path):
    status, out, err = score(IDS, "--format=none")
    assert (status, out) == (0, "")
    assert err[-1].partition("tokens/s")[2] == score(IDS)[2][-1].partition("tokens/s")[2] != ""
    assert_refused(score(IDS, "--format=none", f"--output={tmp_path / 'rows'}"), "--format")


def test_it_resumes_unless_the_file_changed(score, tmp_path):
    file = tmp_path / "rows.jsonl"
    loss = loss_in(score(IDS, f"--output={file}")[2][-1])
    file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
    assert_refused(score(IDS[::-1].copy(), f"--output={file}"), "another list")
    err = score(IDS, f"--output={file}")[2]
    assert any("already has 2 of its 5 rows" in line for line in err)
    assert loss_in(err[-1]) == pytest.approx(loss, abs=2e-4)


def test_a_file_of_gigabytes_is_not_read(tmp_path):
    with open(tmp_path / "train.bin", "wb") as file:
        file.write(bytes(IDS))
        file.truncate(2**32)
    tracemalloc.start()
    windows = FileRequests(
        GPTConfig(), TokenFile(str(tmp_path / "train.bin")), ScoringOptions(1024, 0)
    )
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(windows) == 2**21 and peak < 1e6


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (bytes(IDS)[:-1], "not two or more uint16"),
        (b"", "not two or more uint16"),
        (IDS + 50, "its own data set"),
        (IDS.astype(np.int32), "as uint16"),
        (np.array([20240520, 1, 1], np.int32), "llm.c"),
        (llmc(IDS)[:-2], "llm.c"),
    ],
    ids=["odd", "empty", "other ids", "int32", "a header cut short", "ids cut short"],
)
def test_another_kind_of_file_is_refused(score, data, words):
    assert_refused(score(data), "val.bin", words)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("val.bin", llmc(IDS)),
        ("shard.npy", npy(IDS)),
        ("shard.NPY", npy(IDS.astype(np.int64))),
        ("shard.npy", npy(IDS.astype(">u4"))),
    ],
    ids=["llm.c", "uint16", "int64", "big-endian"],
)
def test_other_trainers_files_are_scored_as_val_bin_is(score, name, data):
    assert score(data, name=name)[1] == score(IDS)[1] != ""


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (npy(IDS.reshape(9, 9)), "one dimension"),
        (npy(IDS.astype(np.float32)), "integers"),
        (npy(IDS.astype(np.int64) - 1), "token id -1"),
        (npy(IDS)[:-4], "no whole array"),
        (npy(IDS[:1]), "fewer than two"),
        (npy(np.array([{}, {}])), "no whole array"),
        (bytes(IDS), "no whole array"),
    ],
    ids=["2-D", "floats", "negative", "cut short", "one id", "pickled", "no header"],
)
def test_another_kind_of_npy_is_refused(score, data, words):
    assert_refused(score(data, name="shard.npy"), "shard.npy", words)


@pytest.mark.parametrize("flag", ["--words", "--bos", "--delimiter=a"])
def test_settings_for_texts_are_refused(score, flag):
    assert_refused(score(IDS, flag), flag.partition("=")[0])


@pytest.mark.parametrize("dtype", [np.uint16, np.uint32])
def test_a_header_is_known_by_its_count_of_ids(score, dtype):
    header = np.zeros(256, np.int32)
    header[:3] = 7, 7, len(IDS)
    assert score(header.tobytes() + np.array(IDS, dtype).tobytes())[1] == score(llmc(IDS))[1] != ""


def test_a_damaged_byte_in_a_npy_header_gives_no_traceback(score):
    data = npy(np.array(IDS))
    statuses = {
        score(data[:i] + b"(" + data[i + 1 :], name="shard.npy")[0] for i in range(0, 72, 3)
    }
    assert 2 in statuses and statuses <= {0, 2}

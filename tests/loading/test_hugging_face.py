"""Saved models and tokenizers: the same as in transformers, or refused with the cause."""

import io
import json
import pickle
import random
import shutil
import subprocess
import sys

import huggingface_hub
import pytest
import tokenizers
import torch
from helpers import (
    GPT2,
    GREEDY,
    ROOT,
    assert_refused,
    copy_gpt2_vocabulary,
    owner,
    records,
    tiny_model,
)
from safetensors.torch import load_file, save_file
from transformers import (
    AutoTokenizer,
    GPT2Config,
    GPT2LMHeadModel,
    GPT2Tokenizer,
    PreTrainedTokenizerFast,
)

from nanogpt_inference import load, sample
from nanogpt_inference.batching.job import Job
from nanogpt_inference.batching.request import Request
from nanogpt_inference.benchmark.runners import as_transformers
from nanogpt_inference.loading import checkpoint, hub, tokenizer
from nanogpt_inference.model import GPT
from nanogpt_inference.scoring.scoring import Scoring

TEXT = (ROOT / "LICENSE").read_text()
TEXTS = [
    "Hi there",
    " Zorbs  Zorb<|user|> the Software</s>",
    "<s>THE café 🙂\r\n\n<|endoftext|>it 's .",
    TEXT[:300],
]


def edit(file, **changes):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | changes))


def save_model(folder, shard="1GB", **config):
    torch.manual_seed(0)
    sizes = {
        "vocab_size": 99,
        "n_positions": 12,
        "n_embd": 24,
        "n_layer": 2,
        "n_head": 3,
        "initializer_range": 0.4,
    }
    model = GPT2LMHeadModel(
        GPT2Config(**sizes | {"bos_token_id": 0, "eos_token_id": 0} | config)
    ).eval()
    model.save_pretrained(folder, max_shard_size=shard)
    return model


def reads_old_pickles():
    """Later torches refuse the format from before 1.6, unless code may run."""
    file = io.BytesIO()
    torch.save({}, file, _use_new_zipfile_serialization=False)
    try:
        return torch.load(io.BytesIO(file.getvalue()), weights_only=True) == {}
    except pickle.UnpicklingError:
        return False


def assert_same_logits(ours, folder):
    theirs, idx = (
        GPT2LMHeadModel.from_pretrained(folder, dtype=torch.float32),
        torch.randint(99, (2, 12)),
    )
    torch.testing.assert_close(ours.eval()(idx, idx)[0], theirs(idx).logits, atol=2e-5, rtol=1e-5)


@pytest.mark.parametrize("seed", range(16))
def test_models_with_varied_settings(tmp_path, seed):
    pick, activations = random.Random(seed), sorted(hub.ACTIVATIONS)
    layout = [
        "single",
        "sharded",
        "pickled",
        "old pickle",
        "head only",
        "no prefix",
        "half",
        "aliases",
    ][seed % 8]
    model = save_model(
        tmp_path,
        "10KB" if layout == "sharded" else "1GB",
        activation_function=activations[seed % len(activations)],
        n_inner=pick.choice([None, 40]),
        layer_norm_epsilon=pick.choice([1e-5, 0.01]),
        reorder_and_upcast_attn=pick.random() < 0.5,
        add_cross_attention=seed % 5 == 0,
    )
    file = tmp_path / "model.safetensors"
    if "pickle" in layout:
        file.unlink()
        torch.save(
            model.state_dict(),
            tmp_path / "pytorch_model.bin",
            _use_new_zipfile_serialization=seed % 8 == 2,
        )
    elif layout == "aliases":
        edit(tmp_path / "config.json", num_attention_heads=4, hidden_size=24, n_embd=48)
    elif layout != "sharded":
        old, new = {
            "head only": ("transformer.wte", "lm_head"),
            "no prefix": ("transformer.", ""),
        }.get(layout, ("", ""))
        dtype = torch.half if layout == "half" else torch.float32
        weights = {k.replace(old, new): w.to(dtype, copy=True) for k, w in load_file(file).items()}
        save_file(weights, file, {"format": "pt"})
    if layout == "old pickle" and not reads_old_pickles():
        with pytest.raises(ValueError, match="zip format.*save it again"):
            hub.read_model(str(tmp_path))
        return
    assert_same_logits(hub.read_model(str(tmp_path)), tmp_path)
    if (
        model.config.activation_function in ("gelu", "gelu_new")
        and not model.config.add_cross_attention
    ):
        ours = GPT.from_pretrained(str(tmp_path), {"dropout": 0.1})
        assert_same_logits(ours, tmp_path)
        assert ours.config.dropout == 0.1


@pytest.mark.parametrize(
    ("config", "words"),
    [
        ({"model_type": "llama"}, "llama"),
        ({"scale_attn_weights": False}, "scale_attn"),
        ({"scale_attn_by_inverse_layer_idx": True}, "inverse_layer"),
        ({"activation_function": "relu"}, "relu"),
        ({"tie_word_embeddings": False}, "tie_word"),
        ({"is_causal": False}, "is_causal"),
        ({"quantization_config": {"bits": 4}}, "quantization"),
        ({"n_layer": 3}, "h.2"),
        ({"n_layer": "two"}, "sizes"),
    ],
)
def test_other_models_are_refused(cli, tmp_path, config, words):
    save_model(tmp_path)
    edit(tmp_path / "config.json", **config)
    assert_refused(cli(sample, f"--init_from={tmp_path}"), "expected", words)
    if config.keys() & {
        "scale_attn_weights",
        "activation_function",
        "tie_word_embeddings",
        "n_layer",
    }:
        with pytest.raises(ValueError, match="expected|gelu"):
            GPT.from_pretrained(str(tmp_path))


@pytest.mark.parametrize(
    ("config", "file", "content", "words"),
    [
        ({}, "notes.txt", b"", "model.safetensors"),
        ({}, "model.safetensors", b"cut", "cannot be read"),
        ({}, "adapter_config.json", b"{}", "adapter"),
        (
            {},
            "pytorch_model.bin",
            b"\x80\x02cargparse\nNamespace\nq\x00.",
            "argparse.Namespace" if reads_old_pickles() else "zip format",
        ),
        ([], "notes.txt", b"", "config.json"),
    ],
)
def test_other_folders_are_refused(cli, tmp_path, config, file, content, words):
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / file).write_bytes(content)
    assert_refused(cli(sample, f"--init_from={tmp_path}"), "expected", words)


def save_own_bpe(folder, pick):
    bpe, level = tokenizers.Tokenizer(tokenizers.models.BPE()), tokenizers.pre_tokenizers.ByteLevel
    bpe.pre_tokenizer, bpe.decoder = (
        level(add_prefix_space=pick.random() < 0.3),
        tokenizers.decoders.ByteLevel(),
    )
    if pick.random() < 0.3:
        bpe.normalizer = tokenizers.normalizers.Lowercase()
    alphabet = level.alphabet() if pick.random() < 0.5 else []
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=330,
        special_tokens=["<s>", "</s>"],
        initial_alphabet=alphabet,
        show_progress=False,
    )
    bpe.train_from_iterator([TEXT], trainer)
    if pick.random() < 0.3:
        bpe.enable_truncation(5)
    if pick.random() < 0.3:  # the files of a slow tokenizer
        bpe.model.save(str(folder))
        return edit(
            folder / "special_tokens_map.json", bos_token="<s>", eos_token="</s>", unk_token="<s>"
        )
    options = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": pick.random() < 0.3}
    if pick.random() < 0.5:
        saved = PreTrainedTokenizerFast(tokenizer_object=bpe, **options)
    else:
        model = json.loads(bpe.to_str())["model"]
        saved = GPT2Tokenizer(
            model["vocab"], list(map(tuple, model["merges"])), unk_token="<s>", **options
        )
    words = pick.sample(["Zorb", "Zorbs", "<|user|>", "the", "café", "two words"], 3)
    saved.add_tokens(
        [
            tokenizers.AddedToken(w, lstrip=pick.random() < 0.3, single_word=pick.random() < 0.3)
            for w in words
        ]
    )
    saved.save_pretrained(folder)


@pytest.mark.parametrize("seed", range(16))
def test_tokenizers_with_varied_settings(tmp_path, seed):
    pick = random.Random(seed)
    save_own_bpe(tmp_path, pick)
    edit(tmp_path / "config.json", model_type="gpt2")
    edit(
        tmp_path / "tokenizer_config.json",
        **pick.choice([{}, {"add_prefix_space": True}, {"split_special_tokens": True}]),
    )
    ours, theirs = tokenizer.from_pretrained(str(tmp_path)), AutoTokenizer.from_pretrained(tmp_path)
    for text in TEXTS:
        ids = theirs.encode(text) + pick.choices(range(len(theirs)), k=50)
        assert ours.encode(text) == ids[:-50] and ours.decode(ids) == theirs.decode(ids)
    assert ours.ends == (theirs.eos_token_id,) == (1,)


@pytest.mark.parametrize(
    ("files", "text", "ids", "ends"),
    [
        ({}, "Hello #world<|endoftext|>", [15496, 1303, 6894, 50256], (50256,)),
        ({"added_tokens": {"Zorb": 50257, "Zorbs": 50258}}, "Zorbs", [50258], (50256,)),
        ({"added_tokens": {"Hello": 15496}}, "Hello there", [15496, 612], (50256,)),
        ({"tokenizer_config": {"add_prefix_space": True}}, "Hi there", [15902, 612], (50256,)),
        (
            {"added_tokens": {"<|end|>": 50257}, "config": {"eos_token_id": 50257}},
            "<|end|>",
            [50257],
            (50257,),
        ),
        (
            {"config": {"eos_token_id": 13}, "generation_config": {"eos_token_id": [198, 0]}},
            "a",
            [64],
            (198, 0),
        ),
        (
            {"config": {"eos_token_id": 50256}, "tokenizer_config": {"eos_token": "<e>"}},
            "<e>",
            [50257],
            (50257, 50256),
        ),
    ],
)
def test_gpt2s_vocabulary_with_changes(tmp_path, files, text, ids, ends):
    copy_gpt2_vocabulary(tmp_path)
    for name, content in files.items():
        edit(tmp_path / f"{name}.json", **content)
    ours = tokenizer.from_pretrained(str(tmp_path))
    assert (ours.encode(text), ours.ends) == (ids, ends) and len(repr(ours)) < 60


def test_a_tokenizer_that_is_not_byte_level_is_refused(tmp_path):
    words = tokenizers.Tokenizer(tokenizers.models.WordPiece({"[UNK]": 0, "a": 1, "##b": 2}))
    words.decoder = tokenizers.decoders.WordPiece()
    PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="byte-level.*WordPiece"):
        tokenizer.from_pretrained(str(tmp_path))


def test_a_whole_model_stops_and_scores_as_in_transformers(tmp_path):
    save_own_bpe(tmp_path, random.Random(3))
    edit(tmp_path / "tokenizer_config.json", add_bos_token=True, add_prefix_space=True)
    their_tokenizer = AutoTokenizer.from_pretrained(tmp_path)
    theirs = save_model(tmp_path, vocab_size=len(their_tokenizer), n_positions=40)
    prompt = torch.tensor([their_tokenizer.encode("the")])
    free = theirs.generate(prompt, max_new_tokens=9)[0, prompt.size(1) :].tolist()
    last_new = max(set(free), key=free.index)
    edit(tmp_path / "generation_config.json", eos_token_id=[0, last_new], no_repeat_ngram_size=9)
    with pytest.warns(UserWarning, match="not applied: no_repeat_ngram_size"):
        model, ours, _ = checkpoint.load(tmp_path / "model.safetensors", device="cpu")
    gpt = owner("kv_cache", model, ours)
    (made,) = Job(gpt, ["the"], Request(1, 9, GREEDY))
    assert (made.tokens, made.finish_reason) == (free[: free.index(last_new)], "stop")
    (score,) = Scoring(gpt, ["the"], [" Software"])
    assert prompt[0].tolist() + score.tokens == their_tokenizer.encode("the Software")


@pytest.fixture
def fake_hub(tmp_path, monkeypatch):
    """A hub with one model: an empty cache, the list of requests, and the files that fail."""
    remote, cache, requests, failing = tmp_path / "remote", tmp_path / "cache", [], set()
    save_model(remote)
    copy_gpt2_vocabulary(remote)
    edit(remote / "added_tokens.json", Zorb=50257)
    snapshot = cache / "models--me--tiny/snapshots/1"

    def download(name, file):
        requests.append(file)
        if file in failing:
            raise OSError("500 Internal Server Error")
        if not (remote / file).exists():
            (absent := snapshot.parent.parent / ".no_exist/1").mkdir(parents=True, exist_ok=True)
            (absent / file).touch()
            raise huggingface_hub.errors.EntryNotFoundError(file)
        snapshot.mkdir(parents=True, exist_ok=True)
        (snapshot.parent.parent / "refs").mkdir(exist_ok=True)
        (snapshot.parent.parent / "refs/main").write_text("1")
        return shutil.copy(remote / file, snapshot)

    def model_info(name, timeout):
        requests.append("list")
        files = [{"rfilename": file.name} for file in remote.iterdir()]
        return huggingface_hub.ModelInfo(id=name, siblings=files)

    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(
        huggingface_hub,
        "model_info",
        model_info,
    )
    return requests, failing


def test_a_failing_hub_is_refused_and_a_cached_model_makes_no_request(fake_hub):
    requests, failing = fake_hub
    failing.add("added_tokens.json")
    for _ in range(2):  # what the first try left in the cache must not pass for the whole
        with pytest.raises(ValueError, match="did not supply it"):
            checkpoint.load("me/tiny", device="cpu")
    failing.clear()
    assert checkpoint.load("me/tiny", device="cpu")[1].encode("Zorb") == [50257]
    requests.clear()
    assert checkpoint.load("me/tiny", device="cpu")[1].encode("Zorb") == [50257] and not requests


def test_a_cached_model_that_has_no_tokenizer_files_makes_no_request(fake_hub, tmp_path):
    requests, _ = fake_hub
    for name in ("tokenizer.json", "vocab.json"):
        (tmp_path / "remote" / name).unlink(missing_ok=True)
    for asks in (True, False):
        requests.clear()
        with pytest.raises(ValueError, match="has no tokenizer.json"):
            checkpoint.load("me/tiny", device="cpu")
        assert bool(requests) == asks


def test_a_tied_head_under_another_key(tmp_path):
    save_model(tmp_path, vocab_size=50257)
    state = load_file(tmp_path / "model.safetensors")
    head = state["transformer.wte.weight"].clone()
    save_file(state | {"lm_head.decoder.weight": head}, tmp_path / "other.safetensors")
    model = checkpoint.load(tmp_path / "other.safetensors", "cpu", tokenizer=GPT2).model
    assert_same_logits(model, tmp_path)
    save_file(state | {"lm_head.decoder.weight": -head}, tmp_path / "other.safetensors")
    with pytest.raises(ValueError, match="lm_head.decoder.weight"):
        checkpoint.load(tmp_path / "other.safetensors", "cpu", tokenizer=GPT2)


@pytest.mark.slow
def test_the_default_run_does_not_import_transformers_or_change_global_state():
    code = (
        "import sys, warnings, torch, numpy, tqdm; "
        "state = lambda: (sys.excepthook, warnings.showwarning, "
        "[*warnings.filters], torch.get_num_threads(), torch.is_grad_enabled()); before = state()\n"
        "import sample, bench; from nanogpt_inference import load; assert state() == before\n"
        f"gpt = load({GPT2!r}, device='cpu')\n"
        "print(gpt.generate('The capital of France is', max_new_tokens=2, temperature=0)[0].text,"
        " {'transformers', 'flashinfer', 'matplotlib'} & set(sys.modules))"
    )
    assert (
        subprocess.check_output([sys.executable, "-c", code], cwd=ROOT, text=True)
        == " the capital set()\n"
    )


@pytest.mark.parametrize("file", ["", "adapter_model.safetensors"])
def test_a_folder_with_only_an_adapter_is_refused(file, cli, tmp_path):
    (tmp_path / "adapter_config.json").write_text("{}")
    weights = {"base_model.model.transformer.h.0.attn.c_attn.lora_A.weight": torch.ones(2, 2)}
    save_file(weights, tmp_path / "adapter_model.safetensors")
    assert_refused(cli(sample, f"--init_from={tmp_path / file}"), "merge_and_unload")


@pytest.mark.skipif(GPT2 != "gpt2", reason="needs the hub's gpt2")
def test_a_folder_without_a_tokenizer_gets_gpt2s_or_the_one_that_is_named(cli, tmp_path, out_dir):
    def saved(vocab_size):
        theirs = as_transformers(tiny_model(device="cpu", vocab_size=vocab_size, n_embd=8))
        theirs.save_pretrained(tmp_path / str(vocab_size))
        return [f"--init_from={tmp_path / str(vocab_size)}", "--score", "--start=a b"]

    status, out, err = cli(sample, *saved(50257))
    assert status == 0 and records(out)[0]["tokens"] == [275]
    assert "using GPT-2's: --tokenizer can name another" in err[0]
    small = saved(40)
    assert_refused(cli(sample, *small), "--tokenizer")
    assert records(cli(sample, *small, f"--tokenizer={out_dir}")[1])[0]["tokens"] == [1, 3]


@pytest.mark.parametrize("kind", ["characters", "transformers", "none"])
def test_gpt_pickles_with_any_tokenizer(kind, out_dir, tmp_path):
    copy_gpt2_vocabulary(tmp_path)
    (tmp_path / "added_tokens.json").write_text('{"<new>": 50257}')
    tokenizer = {"characters": out_dir, "transformers": tmp_path, "none": None}[kind]
    model = tiny_model(vocab_size=50258 if kind == "transformers" else 40, n_embd=8)
    gpt = load(model, tokenizer=tokenizer)
    prompt = "ab" if tokenizer else [1, 2]
    expected = gpt.generate(prompt, max_new_tokens=5, seed=0)
    assert pickle.loads(pickle.dumps(gpt)).generate(prompt, max_new_tokens=5, seed=0) == expected

"""A model in memory: loading it, checking that we compute what it computes, and updating."""

import copy
import pickle

import pytest
import torch
import torch.distributed as dist
from helpers import (
    CACHED,
    CUDA,
    DEVICE,
    FUSED,
    GPT2,
    NUMBERS,
    graphs_of,
    owner,
    plain_greedy,
    tiny_model,
)
from their_model import TheirGPT, training

from nanogpt_inference import load
from nanogpt_inference.benchmark.runners import as_transformers
from nanogpt_inference.checks import Unavailable

pytestmark = pytest.mark.filterwarnings("ignore:using engine")
IDS = [5, 8, 11, 1, 30, 2, 2, 39, 7, 10, 13]


def trained(edit=None, steps=20, **sizes):
    torch.manual_seed(0)
    model = TheirGPT(edit, **sizes).to(DEVICE)
    list(training(model, steps))
    return model


@torch.no_grad()
def own_logprobs(model, ids):
    idx = torch.tensor([ids], device=DEVICE)
    logits = copy.deepcopy(model).float().eval()(idx, idx)[0][0, :-1]
    return logits.log_softmax(1).gather(1, idx[0, 1:, None])[:, 0].tolist()


def assert_scores_as(model, gpt, tolerance=1e-4):
    assert gpt.score(IDS)[0].logprobs == pytest.approx(own_logprobs(model, IDS), abs=tolerance)


@pytest.mark.parametrize("kind", ["theirs", "with biases", "tanh", "bfloat16", "ours", "loaded"])
def test_a_live_model_scores_as_it_does_itself(kind):
    model = {
        "theirs": trained,
        "with biases": lambda: trained(bias=True),
        "tanh": lambda: trained("tanh"),
        "bfloat16": lambda: trained().bfloat16(),
        "ours": lambda: tiny_model(gelu="tanh", eps=1e-3),
        "loaded": lambda: load(tiny_model(), dtype="float32").model,
    }[kind]()
    assert_scores_as(model, load(model, dtype="float32"))


def test_inside_compile_and_ddp(tmp_path):
    model = trained()
    dist.init_process_group("gloo", f"file://{tmp_path}/rendezvous", world_size=1, rank=0)
    try:
        wrapped = torch.nn.parallel.DistributedDataParallel(torch.compile(model))
        gpt = load(wrapped, dtype="float32")
        assert_scores_as(model, gpt)
        for source in (wrapped, wrapped.state_dict()):
            model.transformer.wpe.weight.data.normal_(std=0.1)
            gpt.update(source)
            assert_scores_as(model, gpt)
    finally:
        dist.destroy_process_group()


def test_their_model_its_mode_and_the_random_state_are_untouched():
    model = trained().train()
    model.transformer.h[0].eval()
    modes = [part.training for part in model.modules()]
    weights = copy.deepcopy(model.state_dict())
    states = [torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if CUDA else [])]
    with torch.autocast(DEVICE, torch.bfloat16):
        gpt = load(model)
        gpt.update(model)
        inside = gpt.generate(IDS, max_new_tokens=9, seed=0, logprobs=True)
    assert gpt.generate(IDS, max_new_tokens=9, seed=0, logprobs=True) == inside
    assert [part.training for part in model.modules()] == modes
    torch.testing.assert_close(model.state_dict(), weights, atol=0, rtol=0)
    now = [torch.get_rng_state(), *(torch.cuda.get_rng_state_all() if CUDA else [])]
    assert all(map(torch.equal, states, now))
    list(training(model, 1))  # it still trains
    assert not torch.equal(model.lm_head.weight, weights["lm_head.weight"])


def test_what_is_no_language_model_is_refused():
    with pytest.raises(ValueError, match="this Linear .* has no config.block_size"):
        load(torch.nn.Linear(2, 2))


@pytest.mark.parametrize("dtype", ["float32", "auto"])
@pytest.mark.parametrize("name", CACHED)
def test_rollouts_between_optimizer_steps(name, dtype):
    model = trained(steps=0)
    try:
        gpt = load(model, engine=name.removesuffix("_cpu"), dtype=dtype)
    except Unavailable as error:
        pytest.skip(str(error))
    options = {"num_samples": 2, "max_new_tokens": 8, "seed": 0, "logprobs": True}
    options |= {"repetition_penalty": 1.1, "temperature": 0}
    gpt.generate([1, 4], **options)
    graphs = dict(graphs_of(gpt))
    addresses = [p.data_ptr() for p in gpt.model.parameters()]
    for step in training(model, 120):
        if step % 40 == 39:
            gpt.update(model)
            made = gpt.generate([1, 4], **options)[0]
            expected = own_logprobs(model, [1, 4, *made.tokens])[1:]
            assert made.logprobs == pytest.approx(expected, abs=1e-4 if dtype != "auto" else 2e-2)
    assert made.tokens == list(range(7, 31, 3))  # it has learnt to count
    assert graphs_of(gpt) == graphs
    assert [p.data_ptr() for p in gpt.model.parameters()] == addresses


def test_an_update_gives_what_a_new_load_gives_with_a_penalty():
    gpt = load(tiny_model(0), dtype="float32")
    options = {"max_new_tokens": 20, "temperature": 0, "repetition_penalty": 1.5}
    gpt.generate(IDS, **options)
    other = tiny_model(1)
    other.lm_head.weight.data += torch.randn(64, device=DEVICE)
    gpt.update(other.state_dict())
    assert gpt.generate(IDS, **options) == load(other, dtype="float32").generate(IDS, **options)


def test_an_update_drops_the_padding_that_earlier_releases_gave_a_state_dict_on_a_gpu():
    gpt, other = load(tiny_model(0), dtype="float32"), tiny_model(1)
    state = other.state_dict()
    padded = torch.nn.functional.pad(state["lm_head.weight"], (0, 0, 0, 128 - 65))
    gpt.update(state | {"transformer.wte.weight": padded, "lm_head.weight": padded})
    assert_scores_as(other, gpt)


def test_weights_that_do_not_fit_change_nothing():
    model = trained()
    gpt = load(model, dtype="float32")
    zeros = {key: torch.zeros_like(weight) for key, weight in model.state_dict().items()}
    short = {key: weight for key, weight in zeros.items() if "ln_f" not in key}
    for wrong, words in [
        (short, "ln_f.weight"),
        (zeros | {"transformer.gate": torch.ones(1)}, "transformer.gate"),
        (TheirGPT(C=64), "of shape"),
        ({"model": zeros}, "has the keys model"),
    ]:
        with pytest.raises(ValueError, match=words):
            gpt.update(wrong)
    assert_scores_as(model, gpt)


def untied():
    model = trained(steps=0)
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    return model


def with_four_heads():
    model = trained(steps=0)
    model.config.n_head = 4
    return model


def steered():
    model = trained(steps=0)
    model.transformer.h[0].mlp.c_proj.register_forward_hook(lambda _, x, y: y.flip(-1) * 9)
    return model


def ours(**config):
    return tiny_model(block_size=32, vocab_size=40, n_embd=32, bias=False, **config)


def under_peft():
    """As `get_peft_model` leaves it, with the same keys."""
    model = trained(steps=0)
    attn = model.transformer.h[0].attn
    lora = torch.nn.ModuleDict({"default": torch.nn.Linear(2, 2)})
    attn.c_attn = torch.nn.ModuleDict({"base_layer": attn.c_attn, "lora_A": lora})
    wrapped = torch.nn.ModuleDict({"base_model": torch.nn.ModuleDict({"model": model})})
    wrapped.config = model.config
    return wrapped


def with_last(change):
    state = trained(steps=0).state_dict()
    return state | {"transformer.ln_f.weight": change(state["transformer.ln_f.weight"])}


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (lambda: untied().state_dict(), "tied"),
        (with_four_heads, "n_head=4"),
        (lambda: ours(gelu="tanh"), "gelu=tanh"),
        (lambda: ours(eps=0.1).state_dict(), "eps=0.1"),
        (under_peft, "merge_and_unload"),
        (lambda: under_peft().state_dict(), "merge_and_unload"),
        (lambda: {"base_model.model.h.0.attn.c_attn.ia3_l": torch.ones(1)}, "merge_and"),
        (lambda: with_last(lambda weight: weight.to("meta")), "plain floats"),
        (lambda: with_last(lambda weight: weight.char()), "plain floats"),
        (lambda: {"_flat_param": torch.ones(9)}, "full state dict"),
    ],
)
def test_update_refuses_what_is_another_model_and_takes_nothing(source, words):
    model = trained()
    gpt = load(model, dtype="float32")
    with pytest.raises(ValueError, match=words):
        gpt.update(source())
    assert_scores_as(model, gpt)


def test_load_refuses_an_adapter_too():
    with pytest.raises(ValueError, match="merge_and_unload"):
        load(under_peft())


@pytest.mark.parametrize(
    "source", [untied, steered, lambda: trained("relu2"), lambda: trained("rotary")]
)
def test_what_has_gpt2s_tensors_and_computes_something_else_runs_as_it_is(source):
    model, gpt = source(), load(trained(steps=0), dtype="float32")
    gpt.update(model)
    assert_scores_as(model, gpt)
    assert_scores_as(model, load(model, dtype="float32"))


def test_a_source_whose_hooks_only_watch_is_taken():
    gpt, model = load(trained(steps=0), dtype="float32"), trained()
    model.transformer.ln_f.register_forward_hook(lambda *_: None)
    gpt.update(model)
    assert_scores_as(model, gpt)


def test_a_model_under_fsdp_is_refused_and_its_full_state_dict_taken(tmp_path):
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict
    from torch.distributed.fsdp import fully_shard

    gpt, model = load(trained(steps=0), dtype="float32"), trained()
    backend = "nccl" if CUDA else "gloo"
    dist.init_process_group(backend, f"file://{tmp_path}/rendezvous", world_size=1, rank=0)
    try:
        sharded = fully_shard(copy.deepcopy(model))
        for take, source in (
            (load, sharded),
            (gpt.update, sharded),
            (gpt.update, sharded.state_dict()),
        ):
            with pytest.raises(ValueError, match="full state dict"):
                take(source)
        gpt.update(get_model_state_dict(sharded, options=StateDictOptions(full_state_dict=True)))
    finally:
        dist.destroy_process_group()
    assert_scores_as(model, gpt)


def test_transformers_model_in_memory():
    model = tiny_model(gelu="tanh", eps=1e-3)
    gpt = load(as_transformers(model).train(), dtype="float32")
    assert_scores_as(model, gpt)
    other = tiny_model(1, gelu="tanh", eps=1e-3)
    theirs = as_transformers(other)
    gpt.update(theirs)
    assert_scores_as(other, gpt)
    theirs.config.scale_attn_by_inverse_layer_idx = True
    for take in (load, gpt.update):
        with pytest.raises(ValueError, match="scale_attn_by_inverse_layer_idx"):
            take(theirs)


@pytest.mark.parametrize("dtype", ["auto", "float32", "int8"])
@pytest.mark.parametrize("source", ["module", "folder", "pickle"])
def test_a_model_loaded_in_inference_mode_updates_outside_it(source, dtype, out_dir):
    old = load(out_dir, dtype="float32").model
    with torch.inference_mode():
        gpt = load(old if source == "module" else out_dir, dtype=dtype)
        gpt = pickle.loads(pickle.dumps(gpt)) if source == "pickle" else gpt
        gpt.generate(IDS, max_new_tokens=2)
    new = tiny_model(1, n_embd=32, block_size=16, bias=False, vocab_size=40)
    gpt.update(new)
    assert gpt.score(IDS)[0].logprobs == load(new, dtype=dtype).score(IDS)[0].logprobs


def test_new_weights_outside_float16s_range_stay_in_float32():
    model = tiny_model(device="cpu")
    gpt = load(model, device="cpu")
    model.transformer.h[0].mlp.c_fc.weight.data[0, 0] = 1e5
    gpt.update(model)
    assert gpt.score(IDS) == load(model, device="cpu").score(IDS)


def test_a_model_whose_head_has_moved_keeps_its_logits_for_the_penalty():
    options = {"max_new_tokens": 20, "temperature": 0, "repetition_penalty": 1.5}
    source, gpt = (load(tiny_model(seed), dtype="float32") for seed in (0, 1))
    source.model.lm_head.weight.data += torch.randn(64, device=DEVICE)
    gpt.update(source.model)
    assert gpt.generate(IDS, **options) == source.generate(IDS, **options)


@pytest.mark.slow
def test_the_tokenizer_of_a_live_model(out_dir):
    model = trained(steps=0)
    for named in (out_dir, out_dir / "meta.pkl"):
        assert load(model, tokenizer=named).score("ab")[0].tokens == [3]

    bare = load(model)
    (made,) = bare.generate([1, 2], max_new_tokens=3)
    assert (made.prompt, made.text, made.prompt_ids, len(made.tokens)) == ("", "", [1, 2], 3)
    for call in (bare.generate, bare.score, bare.stream):
        with pytest.raises(ValueError, match="tokenizer"):
            call("ab")

    padded = trained(steps=0, vocab_size=50304, C=8)
    gpt = load(padded, tokenizer=None if GPT2 == "gpt2" else GPT2)
    assert gpt.score("Hello world")[0].tokens == [995]
    gpt.update(padded)
    assert max(gpt.generate("a", max_new_tokens=30, top_k=None)[0].tokens) < 50257


@pytest.mark.parametrize("name", ["cuda_graphs", FUSED])
def test_a_stream_goes_on_after_an_update_with_nothing_that_the_old_weights_made(name):
    gpt, new = owner(name, tiny_model(0, block_size=64)), tiny_model(1, block_size=64)
    pieces = gpt.stream(IDS, max_new_tokens=50, temperature=0, stop_at_eot=False)
    shown = NUMBERS.encode(next(pieces))
    gpt.update(new)
    assert NUMBERS.encode("".join(pieces)) == plain_greedy(new, IDS + shown, 50 - len(shown))

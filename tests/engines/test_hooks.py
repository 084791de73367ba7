"""A hook sees what it would see in transformers, and the weights are those that were stored."""

import threading

import pytest
import torch
from helpers import DEVICE, GPT2, own_logprobs, random_prompts, tiny_model
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from nanogpt_inference import load
from nanogpt_inference.benchmark.runners import as_transformers

pytestmark = pytest.mark.filterwarnings("ignore:using engine")
PROMPTS = random_prompts([3, 9, 3, 1, 12, 5], vocab_size=64)
GREEDY = {"temperature": 0, "stop_at_eot": False}


def far_from_zero(seed=0, **sizes):
    """Its rows of wte have much in common, as GPT-2's have."""
    model = tiny_model(seed, device="cpu", **sizes)
    model.transformer.wte.weight.data += torch.linspace(0, 1, 64)
    return model


def steer_the_last(module, inputs, output):
    hidden = output[0] if isinstance(output, tuple) else output
    hidden[:, -1, :] += torch.linspace(-3, 3, 64).to(hidden)


HOOKS = {
    "h.0": steer_the_last,
    "h.1.mlp": steer_the_last,
    "wte": steer_the_last,
    "wpe": lambda module, inputs, output: 0 * output,
}


@pytest.mark.parametrize("batch_size", [1, 4, None])
@pytest.mark.parametrize("place", HOOKS)
@torch.no_grad()
def test_tokens_and_scores_are_those_of_transformers_on_each_prompt_alone(place, batch_size):
    theirs = as_transformers(far_from_zero())
    gpt = load(far_from_zero(), device=DEVICE, dtype="float32")
    for model in (theirs, gpt.model):
        model.transformer.get_submodule(place).register_forward_hook(HOOKS[place])

    made = gpt.generate(PROMPTS, num_samples=2, max_new_tokens=7, batch_size=batch_size, **GREEDY)
    for sample in made:
        prompt = PROMPTS[sample.prompt_index]
        expected = theirs.generate(torch.tensor([prompt]), max_new_tokens=7, do_sample=False)
        assert prompt + sample.tokens == expected[0].tolist()
    for prompt, score in zip(PROMPTS, gpt.score(PROMPTS, [[7, 8]] * 6), strict=True):
        table = theirs(torch.tensor([[*prompt, 7, 8]])).logits[0, -3:-1].log_softmax(1)
        assert score.logprobs == pytest.approx(table[[0, 1], [7, 8]].tolist(), abs=1e-3)


def test_it_sees_whole_prompts_and_then_one_token_for_each_sample_that_goes_on():
    gpt, seen = load(tiny_model()), []
    gpt.model.transformer.wte.register_forward_pre_hook(lambda _, ids: seen.append(ids[0].tolist()))
    made = gpt.generate(PROMPTS[:3], max_new_tokens=3, **GREEDY)
    steps = [[[sample.tokens[step]] for sample in made] for step in (0, 1)]
    assert seen == [[PROMPTS[0], PROMPTS[2]], [PROMPTS[1]], *steps]


@pytest.mark.parametrize("place", ["", "transformer.h.0"])
def test_under_model_generate_a_hook_runs_once_for_each_token(place):
    model, calls = tiny_model(block_size=64), []
    model.get_submodule(place).register_forward_hook(lambda *_: calls.append(1))
    model.generate(torch.tensor([[1, 2]], device=DEVICE), 50)
    assert len(calls) == 50


def test_a_hook_on_the_model_itself_applies_in_both_loops():
    def only_seven(module, inputs, output):
        return output[0].index_fill(2, torch.tensor([7], device=DEVICE), 1000), output[1]

    gpt = load(tiny_model())
    gpt.model.register_forward_hook(only_seven)
    assert gpt.generate([1], max_new_tokens=4)[0].tokens == [7] * 4
    assert gpt.model.generate(torch.tensor([[1]], device=DEVICE), 4).tolist() == [[1, 7, 7, 7, 7]]
    assert gpt.score([1, 7, 7])[0].logprobs == [0, 0]


@pytest.mark.slow
@pytest.mark.parametrize("dtype", ["auto", "float32", "int8"])
def test_real_weights_are_the_stored_ones(dtype, reference):
    gpt = load(GPT2, dtype=dtype)
    gpt.generate("The sea", max_new_tokens=2)
    state = gpt.model.state_dict()
    assert state.keys() == reference.state_dict().keys()
    for name, stored in reference.state_dict().items():
        stored = stored.t() if ".c_" in name else stored
        assert torch.equal(state[name].cpu(), stored.to(state[name].dtype)), name
    rows = gpt.model.transformer.wte(torch.tensor([464, 5417], device=DEVICE)).float().cpu()
    expected = F.cosine_similarity(*reference.transformer.wte.weight[[464, 5417]], dim=0)
    assert F.cosine_similarity(*rows, dim=0).item() == pytest.approx(expected.item(), abs=1e-3)


@pytest.mark.parametrize("change", ["another hook", "the hook's own state", "no hook"])
def test_a_cached_prompt_is_not_used_under_another_hook(change):
    gpt, vector = load(tiny_model(), dtype="float32"), torch.linspace(-3, 3, 64, device=DEVICE)
    block = gpt.model.transformer.h[0]
    options = {"max_new_tokens": 3, "logprobs": True, "cache_prompt": True, **GREEDY}
    hook = block.register_forward_hook(lambda _, x, y: y + vector)
    gpt.generate(PROMPTS[1], **options)
    if change == "the hook's own state":
        vector.neg_()
    else:
        hook.remove()
    if change == "another hook":
        block.register_forward_hook(lambda _, x, y: y - vector)
    (made,) = gpt.generate([*PROMPTS[1], 4], **options)
    expected = own_logprobs(gpt.model, [*PROMPTS[1], 4, *made.tokens])[-3:]
    assert made.logprobs == pytest.approx(expected, abs=1e-3)


@pytest.mark.parametrize("outer", ["generate", "score"])
@pytest.mark.parametrize("inner", ["generate", "iterate", "update"])
def test_a_hook_may_not_generate_with_or_change_its_own_model(outer, inner):
    gpt, argument = load(tiny_model()), tiny_model(seed=1) if inner == "update" else [1]
    before = gpt.generate([1], max_new_tokens=5, **GREEDY)
    hook = gpt.model.transformer.h[0].register_forward_hook(
        lambda *_: getattr(gpt, inner)(argument) and None
    )
    with pytest.raises(ValueError, match="a hook .* its own model"):
        getattr(gpt, outer)([1, 2])
    hook.remove()
    assert gpt.generate([1], max_new_tokens=5, **GREEDY) == before


@pytest.mark.parametrize("call", ["score", "generate", "iterate"])
def test_an_update_from_another_thread_never_mixes_two_sets_of_weights(call):
    models = [far_from_zero(seed, block_size=128, n_layer=1) for seed in (0, 1)]
    (prefix,) = random_prompts([100])
    prompts = [[*prefix, i % 65, i // 65] for i in range(600)]
    options = {"max_new_tokens": 12, "batch_size": 50, "logprobs": True, **GREEDY}

    def results(gpt):
        made = gpt.score(prompts) if call == "score" else getattr(gpt, call)(prompts, **options)
        return torch.tensor([result.logprobs[-12:] for result in made])

    expected = torch.stack([results(load(m, device=DEVICE, dtype="float32")) for m in models])
    gpt, done, updates = load(models[0], device=DEVICE, dtype="float32"), threading.Event(), []

    def keep_updating():
        while not done.wait(0.01) and len(updates) < 25:
            gpt.update(models[(len(updates) + 1) % 2])
            updates.append(1)

    thread = threading.Thread(target=keep_updating)
    thread.start()
    try:
        found = results(gpt)
        while not updates:
            found = results(gpt)
    finally:
        done.set()
        thread.join()
    matches = (found - expected).abs().amax(2) < 2e-3  # (set of weights, result)
    assert matches.any(0).all() if call == "iterate" else matches.all(1).any()


def test_an_update_between_two_samples_of_iterate_makes_the_running_ones_again():
    old, new = far_from_zero(0, block_size=64), far_from_zero(1, block_size=64)
    options = {"max_new_tokens": 50, "temperature": 9, "seed": 0, "stop_token_ids": [4, 9]}
    gpt, other = (load(model, device=DEVICE, dtype="float32") for model in (old, new))
    before, after = gpt.generate(PROMPTS * 3, **options), other.generate(PROMPTS * 3, **options)
    made = []
    for sample in gpt.iterate(PROMPTS * 3, batch_size=6, **options):
        made.append(sample)
        if len(made) == 1:
            gpt.update(new)
    assert all(sample in pair for sample, *pair in zip(made, before, after, strict=True))
    assert made[0] == before[0] and made[-6:] == after[-6:] != before[-6:]


def test_a_penalty_copies_nothing_as_large_as_the_head():
    gpt, sizes = load(tiny_model(device="cpu", vocab_size=5000), device="cpu"), []

    class Sizes(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            sizes.append(getattr(result, "nbytes", 0) * (not op.is_view))
            return result

    gpt.generate([1], max_new_tokens=1, repetition_penalty=1.2)
    with Sizes():
        gpt.generate([1], max_new_tokens=1, repetition_penalty=1.2)
    assert 0 < max(sizes) < gpt.model.lm_head.weight.nbytes / 4

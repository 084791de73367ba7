"""A user's function on the logits, against transformers' `generate`."""

from functools import partial

import pytest
import torch
from helpers import (
    CACHED,
    CUDA,
    DEVICE,
    ENGINES,
    FUSED,
    assert_fits,
    graphs_of,
    owner,
    random_prompts,
    tiny_model,
)
from transformers import (
    LogitsProcessorList,
    MinNewTokensLengthLogitsProcessor,
    MinPLogitsWarper,
    NoRepeatNGramLogitsProcessor,
    PrefixConstrainedLogitsProcessor,
    RepetitionPenaltyLogitsProcessor,
    SuppressTokensAtBeginLogitsProcessor,
)

from nanogpt_inference import load
from nanogpt_inference.batching.job import Job
from nanogpt_inference.batching.request import Request
from nanogpt_inference.batching.sequence import window_size
from nanogpt_inference.benchmark.runners import as_transformers
from nanogpt_inference.model import Sampling

pytestmark = pytest.mark.filterwarnings("ignore:using engine")
PROMPTS = random_prompts([3, 9, 3, 1, 9, 5], vocab_size=64)


def far_from_zero():
    """A model with such logits, as GPT-2's are, so that a shift would show."""
    model = tiny_model(device="cpu")
    model.transformer.wte.weight.data += torch.linspace(0, 1, 64)
    theirs = as_transformers(model)
    return model.to(DEVICE), theirs


def samples_of(gpt, prompts=PROMPTS, n=8, sampling=None, **options):
    request = Request(1, n, sampling or Sampling(0), seed=0, **options)
    return list(Job(gpt, prompts, request))


def allowed(batch_id, ids):
    return [token for token in range(64) if (token + int(ids.sum()) + len(ids)) % 5 == 0]


PROCESSORS = {
    "n-grams": NoRepeatNGramLogitsProcessor(1),
    "prefix": PrefixConstrainedLogitsProcessor(allowed, 1),
    "all": LogitsProcessorList(
        [
            PrefixConstrainedLogitsProcessor(allowed, 1),
            NoRepeatNGramLogitsProcessor(2),
            MinPLogitsWarper(0.2),
        ]
    ),
}


@pytest.mark.parametrize("name", ENGINES)
@pytest.mark.parametrize("kind", PROCESSORS)
def test_transformers_own_processors_give_its_tokens(name, kind):
    slow = name == "fused" and not CUDA
    if slow and kind != "all":
        pytest.skip("too slow in the interpreter")
    model, theirs = far_from_zero()
    processor, n = PROCESSORS[kind], 2 if slow else 8
    options = {"repetition_penalty": 1.3}
    made = samples_of(
        owner(name, model),
        PROMPTS[: 2 if slow else None],
        n,
        logits_processor=processor,
        batch_size=4,
        **options,
    )
    for prompt, sample in zip(PROMPTS, made, strict=False):
        expected = theirs.generate(
            torch.tensor([prompt]),
            max_new_tokens=n,
            do_sample=False,
            logits_processor=processor if kind == "all" else LogitsProcessorList([processor]),
            eos_token_id=64,
            **options,
        )
        assert sample.tokens == [t for t in expected[0, len(prompt) :].tolist() if t != 64]


@pytest.mark.parametrize("name", CACHED)
def test_min_p_gives_transformers_distribution(name):
    model, theirs = far_from_zero()
    warper = MinPLogitsWarper(0.1)
    out = theirs.generate(
        torch.tensor(PROMPTS[:1]),
        max_new_tokens=1,
        do_sample=True,
        temperature=2.0,
        top_k=0,
        logits_processor=LogitsProcessorList([warper]),
        output_scores=True,
        return_dict_in_generate=True,
    )
    p = out.scores[0][0].double().softmax(0)
    assert 1 < (p > 0).sum() < 60
    request = Request(600, 1, Sampling(2.0), stop_at_eot=False, seed=0, logits_processor=warper)
    assert_fits([s.tokens for s in Job(owner(name, model), PROMPTS[:1], request)], p)


@pytest.mark.parametrize("name", CACHED)
@pytest.mark.parametrize("stride", [1, 5])
@torch.no_grad()
def test_it_sees_each_text_once_with_the_models_own_logits(name, stride):
    model, theirs = far_from_zero()
    gpt, seen = owner(name, model), []

    def note(input_ids, scores):
        assert (scores.dtype, scores.size(1)) == (torch.float32, 65)
        seen.extend(zip(input_ids, scores, strict=True))
        return scores

    options = {"n": 30, "sampling": Sampling(3), "stride": stride, "batch_size": 4}
    options |= {"stop": "7 ", "stop_token_ids": [5], "include_stop": True, "logprobs": True}
    prompts = [*PROMPTS, *random_prompts([24, 22], vocab_size=64)]
    made = samples_of(gpt, prompts, logits_processor=note, logit_bias={3: 2}, **options)
    assert len(seen) == sum(len(sample.tokens) for sample in made)
    assert {sample.stop for sample in made} > {"7 "}
    for ids, scores in seen:
        window = ids[len(ids) - window_size(len(ids), 24, stride) :]
        expected = theirs(window[None].cpu()).logits[0, -1] + 2 * (torch.arange(65) == 3)
        torch.testing.assert_close(scores.cpu(), expected, atol=2e-3, rtol=0)
    if name != "sampling" and not (CUDA and name == "cuda_graphs"):  # FlashInfer's go by the step
        plain = samples_of(gpt, prompts, logit_bias={3: 2}, **options)
        assert [s.tokens for s in made] == [s.tokens for s in plain]


@pytest.mark.parametrize("name", CACHED)
def test_logprobs_stay_the_models_own(name):
    model, theirs = far_from_zero()

    def force(input_ids, scores):
        return scores.fill_(-torch.inf).index_fill_(1, input_ids[0, :1], 0)

    (made,) = samples_of(owner(name, model), [[9, 2]], 3, logits_processor=force, logprobs=True)
    expected = theirs(torch.tensor([[9, 2, 9, 9]])).logits[0, 1:].log_softmax(1)[:, 9]
    assert made.tokens == [9] * 3 and made.logprobs == pytest.approx(expected.tolist(), abs=1e-3)


def test_the_models_pass_replays_and_another_function_needs_no_new_graph():
    gpt = owner("fused" if CUDA else "cuda_graphs", tiny_model())
    samples_of(gpt, logits_processor=lambda ids, scores: scores)
    graphs = dict(graphs_of(gpt))
    assert {"_decode_rows", "_draw_rows"} <= {key[0] for key in graphs}
    made = samples_of(gpt, logits_processor=lambda ids, scores: -scores)
    assert graphs_of(gpt) == graphs and made[0].tokens != samples_of(gpt)[0].tokens


def ban_all_after_nine_tokens(input_ids, scores):
    return scores - torch.inf if input_ids.size(1) == 9 else scores


@pytest.mark.parametrize("name", CACHED)
@pytest.mark.parametrize(
    ("function", "error", "words"),
    [
        (lambda ids, scores: scores[:, 1:], ValueError, r"`logits_processor` must .* \(2, 64\)"),
        (lambda ids, scores: scores[0], ValueError, "`logits_processor` must return"),
        (lambda ids, scores: None, ValueError, "not NoneType"),
        (lambda ids, scores: scores > 0, ValueError, "not torch.bool"),
        (ban_all_after_nine_tokens, ValueError, "prompt 1: `logits_processor` left no token"),
        (lambda ids, scores: scores * torch.nan, ValueError, "prompt 0: `logits_processor`"),
        (lambda ids, scores: 1 / 0, ZeroDivisionError, "by zero"),
        ("min_p", ValueError, "`logits_processor` must be a function"),
    ],
)
def test_a_function_that_fails_leaves_the_model_usable(name, function, error, words):
    gpt = owner(name, tiny_model())
    before = samples_of(gpt, n=3)
    with pytest.raises(error, match=words):
        samples_of(gpt, n=3, logits_processor=function)
    assert samples_of(gpt, n=3) == before


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_the_models_own_overflow_is_not_blamed_on_it():
    model = tiny_model()
    model.transformer.wpe.weight.data[4] = torch.inf
    with pytest.raises(FloatingPointError, match="prompt 0"):
        samples_of(owner(FUSED, model), logits_processor=lambda ids, scores: scores)


def test_it_may_score_with_its_own_model_but_not_generate():
    gpt = load(tiny_model(), dtype="float32")
    options = {"max_new_tokens": 3, "temperature": 0}
    scoring = gpt.generate([1], logits_processor=lambda i, s: gpt.score([1, 2]) and s, **options)
    assert scoring == gpt.generate([1], **options)
    with pytest.raises(ValueError, match="its own model"):
        gpt.generate([1], logits_processor=lambda i, s: gpt.generate([2], **options) and s)


class Counting:
    """It changes its mind once, late."""

    def __init__(self):
        self.calls = 0

    def __call__(self, input_ids, scores):
        self.calls += 1
        return -scores if self.calls == 4 else scores


def counting_in_a_list():
    calls = []
    return lambda ids, scores: calls.append(1) or (scores if len(calls) < 3 else -scores)


class FindsTheStart:
    start = None

    def __call__(self, input_ids, scores):
        self.start = self.start or input_ids.size(1)
        return -scores if input_ids.size(1) == self.start + 2 else scores


def by_row(prompts):
    """The rows' constraints differ only at their third token."""

    def allowed(batch_id, ids):
        return [10 + batch_id] if int(ids[-1]) == 8 else [8] if int(ids[-1]) == 7 else [7]

    return PrefixConstrainedLogitsProcessor(allowed, 1)


def longest(prompts):
    return max(map(len, prompts))


IMPURE = {
    "batch_id": by_row,
    "a tensor by row": lambda p: (
        lambda ids, x: x.roll(1, 1).where(x.new_ones(len(x), 1).cumsum(0) < 2, x)
    ),
    "begin_index": lambda p: SuppressTokensAtBeginLogitsProcessor(range(60), longest(p), DEVICE),
    "a length to skip": lambda p: MinNewTokensLengthLogitsProcessor(
        longest(p), 2, list(range(60)), DEVICE
    ),
    "the batch's ids": lambda p: lambda ids, x: x + x.new_ones(len(p), 1).view(len(x), 1),
    "an attribute": lambda p: Counting(),
    "a list": lambda p: counting_in_a_list(),
    "its first call": lambda p: FindsTheStart(),
}


@pytest.mark.parametrize("kind", IMPURE)
@pytest.mark.parametrize(
    ("lengths", "batch_size"), [([4, 4, 4], None), ([4, 4, 4], 1), ([2, 6, 4], None)], ids=str
)
def test_one_that_knows_its_batch_gives_transformers_text_or_is_refused(kind, lengths, batch_size):
    model = tiny_model()
    prompts = random_prompts(lengths, vocab_size=7)
    ids = torch.tensor([[63] * (max(lengths) - len(p)) + p for p in prompts], device=DEVICE)
    expected = as_transformers(model).generate(
        ids,
        attention_mask=(ids != 63).long(),
        max_new_tokens=6,
        do_sample=False,
        logits_processor=LogitsProcessorList([IMPURE[kind](prompts)]),
    )
    options = {"logits_processor": IMPURE[kind](prompts), "batch_size": batch_size}
    try:
        made = samples_of(owner(FUSED, model), prompts, 6, stop_at_eot=False, **options)
    except ValueError as error:
        assert "one prompt and one sample" in str(error)
        assert batch_size or len(set(lengths)) > 1
    else:
        assert [sample.tokens for sample in made] == expected[:, max(lengths) :].tolist()


def test_a_pure_function_is_never_refused():
    gpt = owner(FUSED, tiny_model())
    prompts = random_prompts([3, 9, 3, 1, 9, 5] * 4, vocab_size=64)
    pure = [RepetitionPenaltyLogitsProcessor(1.5), NoRepeatNGramLogitsProcessor(9)]
    pure.append(partial(lambda top, ids, x: x + x.topk(top).values[:, -1:], 9))
    together = samples_of(gpt, prompts, logits_processor=pure, batch_size=7)
    for prompt, made in zip(prompts[:6], together, strict=False):
        assert made.tokens == samples_of(gpt, [prompt], logits_processor=pure)[0].tokens


@pytest.mark.parametrize("stride", [1, 5])
@pytest.mark.filterwarnings("ignore:prompt 1")
def test_it_gets_the_whole_text_past_the_window(stride):
    def spell_the_length(input_ids, scores):
        tokens = (input_ids.size(1) + input_ids[:, :1]) % 64
        return torch.full_like(scores, -torch.inf).scatter(1, tokens, 0)

    prompts = random_prompts([20, 31, 3], vocab_size=64)
    options = {"stride": stride, "logits_processor": spell_the_length, "batch_size": 2}
    for prompt, made in zip(
        prompts, samples_of(owner(FUSED, tiny_model()), prompts, 30, **options), strict=True
    ):
        assert made.tokens == [(len(prompt) + i + prompt[0]) % 64 for i in range(30)]


@pytest.mark.parametrize("name", CACHED)
def test_the_largest_float_forces_its_token(name):
    def force(input_ids, scores):
        scores[:, 17] = torch.finfo(scores.dtype).max
        scores[:, 5] = torch.finfo(scores.dtype).max / 2
        return scores

    made = samples_of(
        owner(name, tiny_model()), n=3, sampling=Sampling(0.3, 9), logits_processor=force
    )
    assert [sample.tokens for sample in made] == [[17] * 3] * len(PROMPTS)

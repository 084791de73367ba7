"""A fork gets the fastest engine that gives what its own `forward` gives."""

import a_fork
import pytest
import torch
from fork_helpers import FORKS, assert_generates_as, fork, notices, stepwise
from helpers import CUDA, DEVICE, graphs_of, needs_triton, random_prompts, tiny_model
from torch import nn

from nanogpt_inference import load
from nanogpt_inference.backends import tracing
from nanogpt_inference.backends.traced import TracedBackend
from nanogpt_inference.engines import choice
from nanogpt_inference.fork import Fork
from nanogpt_inference.loading import forks
from nanogpt_inference.model import Engine

pytestmark = pytest.mark.filterwarnings("ignore:using engine")
IDS = [5, 8, 0, 1, 30, 2, 2, 39, 7]


@pytest.fixture
def traces(monkeypatch):
    """Each that is made from now on."""
    made, make = [], tracing.Trace
    monkeypatch.setattr(tracing, "Trace", lambda model: made.append(1) or make(model))
    return made


@pytest.mark.parametrize("edits", FORKS)
def test_a_fork_gives_its_own_results_with_one_notice(edits):
    model = fork(edits)
    with notices() as said:
        gpt = load(model, dtype="float32")
        assert_generates_as(model, gpt)
        (score,) = gpt.score(IDS)
        assert_generates_as(model, gpt, max_new_tokens=2)
    assert gpt.engine == FORKS[edits] and type(gpt.model) is a_fork.GPT
    assert len(said) == 1 and said[0].startswith(f"using engine {FORKS[edits]}: ")
    assert bool(graphs_of(gpt)) == (CUDA and gpt.engine == "traced")
    if edits != "cap when sampling":
        assert score.logprobs == pytest.approx(stepwise(model, IDS[:1], IDS[1:]), abs=1e-3)


@pytest.mark.slow
@pytest.mark.skipif(CUDA, reason="the test above then runs both")
@pytest.mark.parametrize("edits", ["rotary, grouped", "learnt bias"])
@pytest.mark.parametrize("how", ["graphs", pytest.param("kernels", marks=needs_triton)])
def test_a_gpus_graphs_and_kernels_on_stand_ins(edits, how, monkeypatch):
    def as_on_a_gpu(trace, model, *_):
        engine = Engine(cache=True, graphs=how == "graphs")
        return TracedBackend(model, trace, engine, gpu_kernels=how == "kernels")

    monkeypatch.setattr(choice, "_traced_backend", as_on_a_gpu)
    model = fork(edits, n_layer=1, n_head=2)
    gpt = load(model, dtype="float32")
    assert_generates_as(model, gpt, num_samples=1, max_new_tokens=7)
    assert gpt.engine == "traced" and bool(graphs_of(gpt)) == (how == "graphs")


@pytest.mark.slow
def test_a_compiled_step():
    model = fork("rotary, relu2", n_layer=1)
    gpt = load(model, dtype="float32", compile=True)
    assert_generates_as(model, gpt)
    assert gpt.engine == "traced"


@pytest.mark.parametrize(
    "options",
    [
        {"repetition_penalty": 1.4, "logit_bias": {3: 2.0}, "top_logprobs": 2},
        {"stop_token_ids": [4, 9, 20], "include_stop": True},
        {"logits_processor": lambda ids, scores: scores.scatter(1, ids[:, -3:], -torch.inf)},
        {"window": 9, "stride": 4},
        {"num_samples": 3, "batch_size": 2},
    ],
    ids=lambda options: next(iter(options)),
)
def test_a_seeds_tokens_are_those_of_the_uncached_loop(options):
    prompts = random_prompts([2, 8, 5, 8], 40)
    options = {"max_new_tokens": 30, "temperature": 2, "top_p": 0.9, "seed": 3} | options
    gpt = load(fork("rotary, window"), dtype="float32")
    cached = [sample.tokens for sample in gpt.generate(prompts, **options)]
    assert gpt.engine == "traced"
    gpt.model.register_forward_hook(lambda *_: None)
    assert [sample.tokens for sample in gpt.generate(prompts, **options)] == cached
    assert gpt.engine == "baseline"


def set_edits(*edits):
    return lambda model, _: setattr(model.config, "edits", edits)


CHANGES = {  # and whether each needs a new trace
    "a weight": (lambda m, _: m.lm_head.weight.data.mul_(0.5), False),
    "a weight of a table": (lambda m, _: m.transformer.wpe.weight.data[7:].neg_(), False),
    "a layer": (lambda m, _: setattr(m.transformer.h[0], "mlp", nn.Tanh()), True),
    "a flag": (set_edits("window", "qk norm"), True),
    "a number that shows late": (lambda m, _: setattr(m.config, "window", 17), True),
    "a global": (lambda _, patch: patch.setattr(a_fork, "LOUDNESS", 2.0), True),
    "the window": (lambda m, _: setattr(m.config, "block_size", 12), True),
}


@pytest.mark.parametrize("name", CHANGES)
def test_the_next_call_follows_a_change(name, traces, monkeypatch):
    gpt = load(fork("window", window=16), dtype="float32")
    assert_generates_as(gpt.model, gpt)
    graphs = dict(graphs_of(gpt))
    change, needs_a_trace = CHANGES[name]
    change(gpt.model, monkeypatch)
    with notices():
        assert_generates_as(gpt.model, gpt)
    assert (gpt.engine, len(traces)) == ("traced", 1 + needs_a_trace)
    assert needs_a_trace or graphs.items() <= graphs_of(gpt).items()


def test_the_engine_follows_changes_that_come_and_go(traces):
    gpt = load(fork("relu2", dropout=0.5), dtype="float32")
    for edits, engine in [("shift", "baseline"), ("shift", "baseline"), ("relu2", "traced")]:
        gpt.model.config.edits = (edits,)
        assert_generates_as(gpt.model, gpt)
        assert gpt.engine == engine
    assert len(traces) == 2

    gpt.model.train()
    made = gpt.generate([1], num_samples=6, max_new_tokens=2, temperature=0, logprobs=True)
    assert gpt.engine == "baseline" and len({sample.logprobs[-1] for sample in made}) == 6
    gpt.model.eval()
    calls = []
    with gpt.model.lm_head.register_forward_hook(lambda *_: calls.append(1)):
        gpt.generate(IDS, max_new_tokens=5)
    assert (gpt.engine, len(calls)) == ("baseline", 5)
    assert_generates_as(gpt.model, gpt)
    assert gpt.engine == "traced"


def test_iterate_follows_a_flag():
    gpt = load(fork("window"), dtype="float32")
    options = {"max_new_tokens": 9, "logprobs": True, "batch_size": 1, "seed": 0}
    for made in gpt.iterate(IDS, num_samples=4, **options):
        assert made.logprobs == pytest.approx(stepwise(gpt.model, IDS, made.tokens), abs=1e-3)
        gpt.model.config.window = 2


def test_a_flag_that_was_off_when_the_fork_passed_for_gpt2():
    gpt = load(fork("causal mask"), dtype="float32")
    assert gpt.engine == "fused"
    gpt.model.config.edits = ("relu2",)
    assert_generates_as(fork("relu2"), gpt)


@pytest.mark.parametrize(("edits", "line"), [("documents", "mask(idx)"), ("checked", "isfinite")])
def test_the_notice_shows_the_line_that_cannot_be_traced(edits, line):
    with notices() as said:
        load(fork(f"{edits}, relu2")).generate(IDS, max_new_tokens=1)
    assert line in said[0]


def test_scoring_makes_no_trace(traces):
    load(fork("relu2")).score(IDS)
    assert not traces


@pytest.mark.parametrize("name", ["export", "ExportedProgram"])
def test_if_torch_cannot_trace_the_answer_is_baseline(name, monkeypatch, capfd):
    if name == "export":
        monkeypatch.delattr(torch.export, name)
    else:
        monkeypatch.setattr(torch.export.ExportedProgram, "module", lambda *_, **__: nn.Tanh())
    model = fork("relu2")
    gpt = load(model, dtype="float32")
    assert_generates_as(model, gpt)
    assert gpt.engine == "baseline" and capfd.readouterr().err == ""


def test_plain_gpt2_can_be_traced_too():
    model = tiny_model(vocab_size=64, n_tokens=40)
    gpt = load(model, engine="traced", dtype="float32")
    assert_generates_as(model, gpt)
    assert isinstance(gpt.backend, TracedBackend)


@pytest.mark.parametrize(
    ("edits", "options", "words"),
    [
        ("shift", {"engine": "traced"}, "traced would be wrong"),
        ("relu2", {"engine": "kv_cache"}, "kv_cache would be wrong"),
        ("relu2", {"engine": "fused"}, "only plain GPT-2"),
        ("relu2", {"dtype": "int8"}, "int8 needs fused"),
        ("relu2", {"dtype": "int8", "engine": "traced"}, "cannot run int8"),
        ("relu2", {"draft": "gpt2"}, "`draft` needs the fused engine"),
        ("sees ahead", {}, "not causal"),
    ],
)
def test_what_would_be_wrong_is_refused(edits, options, words):
    with pytest.raises(ValueError, match=words):
        load(fork(edits), **options).generate(IDS)


def test_a_forks_padding_is_never_drawn(out_dir):
    with pytest.warns(UserWarning, match="using the 40 tokens"):
        gpt = load(fork("relu2", vocab_size=64), tokenizer=out_dir, dtype="float32")
    (made,) = gpt.generate("ab", max_new_tokens=200, temperature=9, top_k=None, seed=0)
    assert 30 < max(made.tokens) < 40 and gpt.engine == "traced"


def test_baseline_by_name():
    model = fork("rotary")
    assert_generates_as(model, load(model, engine="baseline", dtype="float32"))


def test_auto_is_float32_on_a_cpu_and_float16_on_a_gpu():
    model = fork("rotary, rms", size=1)
    gpt = load(model)
    assert_generates_as(model, gpt, 0.05 if CUDA else 1e-4)
    assert {p.dtype for p in gpt.model.parameters()} == {torch.half if CUDA else torch.float32}
    assert gpt.engine == "traced"


@pytest.mark.parametrize(
    ("offset", "wanted"), [(0, torch.float16), (3e3, torch.float32), (1e5, torch.float32)]
)
def test_a_fork_that_float16_blurs_or_overflows_gets_float32(offset, wanted):
    model = fork("relu2", size=1)
    model.transformer.wpe.weight.data += offset  # the norms take it off again
    ready = forks.prepared(Fork(model), torch.device(DEVICE), torch.float16, is_auto=True)
    assert {p.dtype for p in ready.parameters()} == {wanted}

"""A fork that is being trained: `load(model)` at the start, and `update` later."""

import copy
import pickle

import pytest
import torch
from fork_helpers import assert_generates_as, fork
from helpers import DEVICE, graphs_of

from nanogpt_inference import load

pytestmark = pytest.mark.filterwarnings("ignore:using engine")


def train(model, steps=3):
    optimizer = torch.optim.AdamW(model.parameters(), 0.03)
    text = torch.randint(40, (4, 25), device=DEVICE)
    for _ in range(steps):
        output = model(text[:, :-1], text[:, 1:].contiguous())
        model.last_loss = output if torch.is_tensor(output) else output[1]
        model.last_loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    return model


@pytest.mark.parametrize("edits", ["rotary, swiglu", "learnt bias, untied, only logits", "shift"])
@pytest.mark.parametrize("as_state_dict", [False, True])
def test_update_gives_the_forks_own_results_and_keeps_the_graphs(edits, as_state_dict):
    model = train(fork(edits))
    gpt = load(torch.compile(model), dtype="float32")
    before = copy.deepcopy(gpt.model)
    assert_generates_as(model, gpt)
    backend, graphs = gpt.backend, dict(graphs_of(gpt))
    train(model)
    assert_generates_as(before, gpt)  # it has a copy
    gpt.update(torch.compile(model).state_dict() if as_state_dict else model)
    assert_generates_as(model, gpt)
    assert gpt.backend is backend and graphs.items() <= graphs_of(gpt).items()


class Merging(torch.nn.Linear):
    """As LoRA's layers: outside training, its update is part of its weight."""

    def __init__(self):
        super().__init__(32, 32)
        self.update = torch.nn.Parameter(torch.randn(32, 32) / 8)
        self.is_merged = False

    def train(self, mode=True):
        if self.is_merged == mode:
            self.weight.data += -self.update if mode else self.update
            self.is_merged = not mode
        return super().train(mode)

    def forward(self, x):
        return super().forward(x) + (0 if self.is_merged else x @ self.update.T)


def test_a_layer_that_merges_its_weights_outside_training():
    model = fork("relu2")
    model.transformer.h[0].attn.c_proj = Merging().to(DEVICE)
    gpt = load(model.train(), dtype="float32")
    gpt.update(train(model).state_dict())
    assert_generates_as(model, gpt)


def grown(model):
    model.load_state_dict(fork(", ".join(model.config.edits), size=6).state_dict())
    return model


@pytest.mark.parametrize("options", [{}, {"dtype": "int8"}, {"engine": "fused"}], ids=str)
@pytest.mark.parametrize("as_state_dict", [False, True])
def test_an_edit_that_shows_only_later_ends_no_training_run(options, as_state_dict):
    model = fork("cap", size=0.05)
    gpt = load(model, **options)
    gpt.update(model)
    gpt.generate([1], max_new_tokens=2)
    assert gpt.engine == "fused"
    grown(model)
    gpt.update(model.state_dict() if as_state_dict else model)
    assert_generates_as(model, gpt, 1e-3 if gpt.model.lm_head.weight.itemsize == 4 else 0.3)
    assert gpt.engine == "traced"


@pytest.mark.parametrize("edits", ["window", "documents"])
def test_attention_that_begins_at_zero_hides_no_edit_for_long(edits):
    model = fork(edits, window=22)
    for block in model.transformer.h:
        block.attn.c_proj.weight.data.zero_()
    gpt = load(model, dtype="float32")
    assert gpt.engine == "fused"
    gpt.update(train(model))
    assert_generates_as(model, gpt)
    assert gpt.engine != "fused"


def test_update_follows_the_sources_python_too():
    model = fork("window")
    gpt = load(model, dtype="float32")
    for field, value, engine in [("window", 9, "traced"), ("edits", (), "fused")]:
        setattr(model.config, field, value)
        gpt.update(model)
        assert_generates_as(model, gpt)
        assert gpt.engine == engine


@pytest.mark.parametrize(
    ("source", "words"),
    [
        (lambda: fork("relu2, swiglu", 1), "c_fc.weight is \\(128, 32\\)"),
        (lambda: fork("relu2, learnt bias", 1).state_dict(), "has no .*by_distance"),
        (lambda: fork("relu2, untied", 1).state_dict(), "tied"),
        (lambda: fork("relu2, sees ahead", 1), "not causal"),
    ],
)
def test_update_refuses_what_does_not_fit_and_takes_nothing(source, words):
    model = fork("relu2")
    gpt = load(model, dtype="float32")
    with pytest.raises(ValueError, match=words):
        gpt.update(source())
    assert_generates_as(model, gpt)


def test_the_source_and_the_random_state_are_untouched():
    model = fork("rotary", dropout=0.3).train()
    state = torch.get_rng_state()
    gpt = load(model)
    gpt.update(model)
    gpt.generate([1], max_new_tokens=3, seed=0)
    assert model.training and torch.equal(state, torch.get_rng_state())
    assert {type(m) for m in model.modules()} >= {torch.nn.Linear}
    assert train(model).last_loss.isfinite()


def test_a_pickle_holds_no_trace():
    model = fork("rotary")
    gpt = load(model, dtype="float32")
    samples = assert_generates_as(model, gpt)
    stored = pickle.dumps(gpt)
    assert b"torch.fx" not in stored
    assert assert_generates_as(model, pickle.loads(stored)) == samples

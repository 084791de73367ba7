"""FlashInfer's seed and offset must move at every step, also while a graph replays."""

import sys

import flashinfer_stand_in
import pytest
import torch
from helpers import DEVICE, owner, tiny_model

from nanogpt_inference.batching.job import Job
from nanogpt_inference.batching.request import Request
from nanogpt_inference.engines import choice
from nanogpt_inference.model import Sampling
from nanogpt_inference.sample import ENGINES

pytestmark = pytest.mark.parametrize("name", ["sampling", "cuda_graphs"])


@pytest.fixture
def calls(monkeypatch):
    """A function that gives the (seed, offset) of each call so far. Replays are logged too."""
    log = torch.zeros(200, 2, dtype=torch.long, device=DEVICE)
    count = log.new_zeros(1)

    def logged(probs, p, seed, offset):
        log.index_copy_(0, count, torch.stack([seed, offset], dim=1))
        count.add_(1)
        return probs.argmax(1)

    monkeypatch.setitem(sys.modules, "flashinfer", flashinfer_stand_in)
    monkeypatch.setattr(flashinfer_stand_in, "top_p_sampling_from_probs", logged)
    return lambda: [tuple(call) for call in log[: count.item()].tolist()]


def test_the_loop_keeps_its_seed_and_moves_its_offset_even_as_the_window_slides(name, calls):
    model, idx = tiny_model(), torch.tensor([[1, 2, 3], [4, 5, 6]], device=DEVICE)
    for seed in (1, 2, 1):
        torch.manual_seed(seed)
        model.generate(idx, 30, top_k=9, top_p=0.9, engine=ENGINES[name])
    first, second, third = (calls()[start : start + 30] for start in (0, 30, 60))
    seeds, offsets = zip(*first, strict=True)
    assert len(set(seeds)) == 1 and list(offsets) == [1024 * length for length in range(3, 33)]
    assert first == third and second[0][0] != seeds[0]


def test_a_job_never_repeats_a_seed_and_offset_as_rows_come_and_go(name, calls, monkeypatch):
    monkeypatch.setattr(choice, "obstacle", lambda *_: None)
    gpt = owner(ENGINES[name], tiny_model())
    request = Request(3, 30, Sampling(1, 9, 0.9), stop_at_eot=False, batch_size=2, seed=0)
    list(Job(gpt, ["1 2", "1 2"], request))
    assert len(set(calls())) == len(calls()) == 90

"""Several threads that call one model, or several models on one GPU."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from helpers import CUDA, owner, plain_greedy, random_prompts, spelled, tiny_model

from nanogpt_inference import common

pytestmark = pytest.mark.filterwarnings("ignore:using engine")


@pytest.mark.parametrize("name", ["kv_cache"] + ["cuda_graphs", "fused"] * CUDA)
@pytest.mark.parametrize("models", [1, 2])
def test_threads_score_and_generate_while_others_capture(name, models):
    gpts = [owner(name, tiny_model(seed, block_size=200)) for seed in range(models)]
    prompts = spelled(random_prompts([9, 30, 2]))
    scores = gpts[-1].score(prompts)
    greedy = plain_greedy(gpts[0].model, [1, 2], 5)
    settings = torch.backends.cuda.cudnn_sdp_enabled()

    def generate():
        options = {"max_new_tokens": 5, "temperature": 0, "stop_at_eot": False}
        for rows in range(1, 12):  # each batch size makes a new runner, and captures again
            assert gpts[0].generate("1 2", num_samples=rows, **options)[0].tokens == greedy

    def score():
        for _ in range(30):
            assert gpts[-1].score(prompts) == scores

    def generate_with_the_last():
        for rows in range(1, 12):
            list(gpts[-1].iterate(prompts, num_samples=rows, max_new_tokens=5, top_k=9))

    with ThreadPoolExecutor(4) as pool:
        for done in [pool.submit(f) for f in (generate, score, score, generate_with_the_last)]:
            done.result()
    assert torch.backends.cuda.cudnn_sdp_enabled() == settings


def test_two_threads_leave_torchs_attention_setting_as_it_was(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device", nullcontext)
    second_is_in, first_is_out = threading.Event(), threading.Event()

    def second():
        with common.generating(torch.device("cuda")):
            second_is_in.set()
            first_is_out.wait()

    thread = threading.Thread(target=second)
    with common.generating(torch.device("cuda")):
        thread.start()
        assert not second_is_in.wait(0.1) and not torch.backends.cuda.cudnn_sdp_enabled()
    first_is_out.set()
    thread.join()
    assert torch.backends.cuda.cudnn_sdp_enabled()

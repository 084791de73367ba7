"""A hub that refuses or stalls."""

import errno
import socket
import types

import huggingface_hub
import pytest
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

from nanogpt_inference.loading import checkpoint, hub


def http_error(kind):
    return kind("no", response=types.SimpleNamespace(headers={}, request=None))


@pytest.mark.parametrize(
    ("error", "words"),
    [
        (http_error(GatedRepoError), "gated.*hf auth login"),
        (http_error(RepositoryNotFoundError), "no public model.*check the name$"),
        (PermissionError(errno.EACCES, "Permission denied"), "Permission denied.*HF_HOME"),
        (OSError(errno.ENOSPC, "No space left"), "No space left.*HF_HOME"),
    ],
)
def test_the_hubs_real_cause_is_given(error, words, monkeypatch):
    def download(*_):
        raise error

    listing = huggingface_hub.ModelInfo(id="me/tiny", siblings=[{"rfilename": "config.json"}])
    monkeypatch.setattr(huggingface_hub, "model_info", lambda *_, **__: listing)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    with pytest.raises(ValueError, match=words):
        checkpoint.load("me/tiny", device="cpu")


def test_a_hub_that_stalls_is_given_up(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        api = huggingface_hub.HfApi(f"http://127.0.0.1:{silent.getsockname()[1]}", token=False)
        monkeypatch.setattr(huggingface_hub, "model_info", api.model_info)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setattr(hub, "HUB_SECONDS", 0.2)
        with pytest.raises(ValueError, match="Timeout"):
            checkpoint.load("me/tiny", device="cpu")

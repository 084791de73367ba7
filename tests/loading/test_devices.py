"""Devices that the tests cannot have, played by mocks."""

import pytest
import torch
from torch.torch_version import TorchVersion

from nanogpt_inference.loading.devices import placement

CPU = (torch.device("cpu"), torch.float32)


@pytest.mark.parametrize(("version", "auto"), [("2.12.1", torch.float32), ("2.13.0", torch.half)])
def test_mps_runs_in_16_bits_only_where_its_mask_holds(version, auto, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    monkeypatch.setattr(torch.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch, "__version__", TorchVersion(version))
    assert placement() == (torch.device("mps"), auto)
    if auto == torch.float32:
        monkeypatch.setattr(torch, "ones", lambda size, device: None)
        with pytest.raises(ValueError, match="wrong on mps.*float32"):
            placement("mps", "bfloat16")


def test_a_card_that_torch_cannot_drive_means_the_cpu(monkeypatch):
    def ones(size, device):
        raise RuntimeError("CUDA error: no kernel image is available\nFor debugging, consider")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch, "ones", ones)
    with pytest.warns(UserWarning, match="using the CPU: .*no kernel image"):
        assert placement() == CPU
    with pytest.raises(ValueError, match="no kernel image is available.: .*set it to cpu"):
        placement("cuda")


@pytest.mark.parametrize("name", ["gpu", "meta", "cuda:x", "cuda:99"])
def test_a_device_that_is_not_there_is_refused(name):
    with pytest.raises(ValueError, match=f"(?=.*`device`).*{name}"):
        placement(name)

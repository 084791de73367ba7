"""The layers of a model on a CPU."""

import pytest
import torch

from nanogpt_inference.backends.linear import ONEDNN, Linear


@pytest.mark.skipif(not ONEDNN, reason="needs oneDNN")
@pytest.mark.parametrize(("width", "most"), [(128, 0), (512, 32)])
@torch.no_grad()
def test_onednn_sees_no_small_model_and_few_shapes(width, most, monkeypatch):
    product, shapes = torch.ops.mkldnn._linear_pointwise, set()

    def spy(x, *rest):
        shapes.add(x.shape)
        return product(x, *rest)

    monkeypatch.setattr(torch.ops.mkldnn, "_linear_pointwise", spy)
    layer = Linear(width, width)
    for rows in range(1, 200):
        x = torch.randn(1, rows, width)
        torch.testing.assert_close(layer(x), x @ layer.weight.T + layer.bias)
    assert most / 2 <= len(shapes) <= most

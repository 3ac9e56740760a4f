import pytest
import torch

from crossfeed.models.upload import fill


@pytest.mark.gpu
@pytest.mark.parametrize("shape", [(), (0, 3), (7,), (1000, 13), (3, 40, 50)], ids=str)
def test_a_view_arrives_converted_and_in_pieces(shape, monkeypatch):
    monkeypatch.setattr("crossfeed.models.upload._PIECE_BYTES", 1000)
    stored = torch.randn(*shape, 2)[..., 1]
    target = torch.empty(shape, dtype=torch.bfloat16, device="cuda")
    assert torch.equal(fill(target, stored).cpu(), stored.bfloat16())

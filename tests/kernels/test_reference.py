import torch

from sdcli.kernels import reference


def test_chunked_attention_matches_unchunked(monkeypatch):
    kernels, inputs = reference.Kernels(torch.float32), torch.randn(3, 2, 50, 16)
    expected = kernels.attention(*inputs, num_heads=2)
    monkeypatch.setattr(reference, "UNFUSED_ATTENTION_DEVICES", {"cpu"})
    monkeypatch.setattr(reference, "MAX_SCORE_ELEMENTS", 1500)
    torch.testing.assert_close(kernels.attention(*inputs, num_heads=2), expected)

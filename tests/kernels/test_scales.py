import pytest
import torch
from torch.testing import assert_close

from dev.compare import compute_psnr
from sdcli.kernels.reference import AffineParameters, Kernels
from sdcli.kernels.weight import Weight


@pytest.mark.parametrize("flags", [("--linear-scale", 0.0078125), ("--attn-scale", 0.003), ("--linear-scale", 3)])
@pytest.mark.parametrize("size", [64, 256])
def test_scale_flags_preserve_the_image(sdcli, sdxl, flags, size):
    model_flags = ("-m", sdxl, "-W", size)
    assert compute_psnr(sdcli.render_image(*model_flags, *flags), sdcli.render_image(*model_flags)) > 60


def test_scale_flags_reach_every_component(sdcli, sd1):
    """A scale too small for f16 underflows the inputs to zero, so the image shows whether it was applied."""
    model_flags = ("-m", sd1, "--dtype", "f16")
    unscaled = sdcli.render_image(*model_flags)
    assert compute_psnr(sdcli.render_image(*model_flags, "--linear-scale", 1), unscaled) == float("inf")
    for flag in ("--linear-scale", "--attn-scale"):
        assert compute_psnr(sdcli.render_image(*model_flags, flag, 1e-7), unscaled) < 40


def test_linear_scale_prevents_matmul_overflow():
    x, layer = (
        torch.full((1, 2), 3e38),
        AffineParameters(Weight.from_tensor(torch.tensor([[4.0, -3.5]])), torch.ones(1)),
    )
    assert not Kernels(torch.float32).linear(x, layer).isfinite().any()
    assert_close(Kernels(torch.float32, linear_scale=1 / 128).linear(x, layer), torch.tensor([[1.5e38]]))


def test_attention_scale_prevents_score_overflow():
    q, v = torch.full((1, 2, 64), 3e18), torch.randn(1, 2, 64)
    assert not Kernels(torch.float32).attention(q, q, v, 1).isfinite().all()
    actual = Kernels(torch.float32, attention_scale=1 / 128).attention(q, q, v, 1)
    assert_close(actual, v.mean(1, keepdim=True).expand_as(v))


@pytest.mark.parametrize("value", ["-1", "nan", "inf", "1e39", "1e-40", "0.5x", ""])
@pytest.mark.parametrize("flag", ["--linear-scale", "--attn-scale"])
def test_invalid_scale_is_rejected(sdcli, flag, value):
    assert flag in sdcli.expect_failure("-m", "demo", flag, value)


def test_scale_too_small_for_f16_logs_a_warning(sdcli):
    assert (
        "degrades the image"
        in sdcli.expect_success("-m", "demo", "--dtype", "f16", "--attn-scale", 1e-8, "--dry-run").err
    )

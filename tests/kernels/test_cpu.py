"""Tests of the CPU kernels against the reference kernels in double precision."""

import itertools
import random
import zlib

import pytest
import torch
from torch.utils._pytree import tree_map_only

from sdcli.chunking import iter_slices
from sdcli.kernels.cpu import backend as cpu
from sdcli.kernels.cpu import winograd
from sdcli.kernels.cpu.backend import CpuKernels
from sdcli.kernels.reference import AffineParameters, GroupNorm, Kernels
from sdcli.kernels.weight import Weight


@pytest.fixture(params=["blas", "onednn"])
def matmul_library(request, monkeypatch):
    if request.param == "onednn" and not torch.backends.mkldnn.is_available():
        pytest.skip("torch was built without oneDNN")
    monkeypatch.setattr(cpu, "PREFER_ONEDNN", request.param == "onednn")


def make_random_layer(*shape, bias=True):
    weight = torch.randn(shape) / torch.Size(shape[1:]).numel() ** 0.5
    dtype = torch.float16 if torch.rand(()) < 0.7 else torch.float32
    return AffineParameters(Weight.from_tensor(weight.to(dtype)), torch.randn(shape[0]) if bias else None)


def make_random_group_norm(channels):
    return GroupNorm(8, torch.randn(channels), torch.randn(channels), 1e-5)


@pytest.fixture(autouse=True)
def torch_seed(request):
    torch.manual_seed(zlib.crc32(request.node.name.encode()))


def assert_matches_reference(operation, *arguments, **options):
    f64_arguments, f64_options = tree_map_only(torch.Tensor, torch.Tensor.double, (arguments, options))
    expected = getattr(Kernels(torch.float64), operation)(*f64_arguments, **f64_options)
    actual = getattr(CpuKernels(torch.float32), operation)(*arguments, **options)
    assert actual.shape == expected.shape and actual.is_contiguous()
    assert (actual - expected).abs().max() < 3e-5 * expected.abs().max()


@pytest.mark.parametrize("seed", range(60))
def test_conv2d_matches_reference(seed):
    rng = random.Random(seed)
    batch_size, height, width = rng.choice([1, 2, 3]), rng.choice([1, 4, 8, 13, 32, 70]), rng.choice([2, 8, 16, 27, 96])
    in_channels, out_channels = rng.choice([8, 64, 136]), rng.choice([3, 64, 200])
    options = rng.choice([{}, {"upsample": True}, {"norm": make_random_group_norm(in_channels)}, {"stride": 2}])
    if "norm" in options:
        residual_shape = rng.choice(
            [(batch_size, height, width), (1, 1, 1), (batch_size, 1, 1), (2 if batch_size == 1 else 1, 1, 1)]
        )
        options["residual"] = torch.randn(*residual_shape, out_channels)
    assert_matches_reference(
        "conv2d",
        torch.randn(batch_size, height, width, in_channels) + 1,
        make_random_layer(out_channels, in_channels, 3, 3),
        **options,
    )


@pytest.mark.parametrize("tile_size", winograd.TILE_SIZES)
@pytest.mark.parametrize("upsample", [False, True])
@pytest.mark.parametrize("max_cached_bytes", [0, 1 << 30])
@pytest.mark.parametrize("shape", [(1, 1, 1), (5, 7, 5), (2, 37, 23)])
def test_winograd_matches_reference_for_each_tile_size_in_bands_and_chunks(
    monkeypatch, tile_size, upsample, max_cached_bytes, shape
):
    limits = {"BAND_BYTES": 0, "LARGE_BAND_LIMITS": [(9, 1 << 30)], "WEIGHT_CHUNK_BYTES": 1 << 18}
    for name, value in (limits | {"TILE_SIZES": (tile_size,), "MAX_CACHED_WEIGHT_BYTES": max_cached_bytes}).items():
        monkeypatch.setattr(winograd, name, value)
    x, conv = torch.randn(*shape, 72) + 1, make_random_layer(200, 72, 3, 3)
    assert_matches_reference("conv2d", x, conv, upsample=upsample, residual=torch.randn(len(x), 1, 1, 200))


@pytest.mark.parametrize(
    ("image_size", "upsample", "stride"), [(6, False, 1), (30, True, 1), (8, False, 2), (40, False, 2)]
)
def test_conv2d_is_bit_identical_for_streamed_and_resident_weights(image_size, upsample, stride):
    kernels, x, weight = (
        CpuKernels(torch.float32),
        torch.randn(2, image_size, image_size, 64),
        torch.randn(96, 64, 3, 3).half(),
    )
    layers = (AffineParameters(Weight.from_tensor(tensor), None) for tensor in (weight, kernels.convert_layout(weight)))
    assert torch.equal(*(kernels.conv2d(x, conv, upsample=upsample, stride=stride) for conv in layers))


@pytest.mark.parametrize("thread_count", [1, 3, 16])
def test_linear_matches_reference_for_any_thread_count(monkeypatch, thread_count):
    monkeypatch.setattr(cpu, "PREFER_ONEDNN", False)
    monkeypatch.setattr(torch, "get_num_threads", lambda: thread_count)
    for in_features, out_features in [(64, 40), (64, 1000), (20_000, 300)]:
        assert_matches_reference(
            "linear", torch.randn(9, in_features), make_random_layer(out_features, in_features, bias=False)
        )
        assert_matches_reference(
            "linear",
            torch.randn(9, in_features),
            make_random_layer(out_features, in_features),
            residual=torch.randn(9, out_features),
        )


def test_group_norm_matches_reference_with_large_mean():
    assert_matches_reference("group_norm", torch.randn(2, 200, 130, 32) + 50, make_random_group_norm(32))


@pytest.mark.parametrize("row_count", [1, 77, 300, 2500])
@pytest.mark.parametrize(("in_features", "out_features"), [(4, 4), (72, 200), (1280, 1400)])
def test_linear_matches_reference(matmul_library, row_count, in_features, out_features):
    x = torch.randn(2, row_count, in_features)
    assert_matches_reference("linear", x, make_random_layer(out_features, in_features, bias=False))
    assert_matches_reference(
        "linear", x, make_random_layer(out_features, in_features), residual=torch.randn(2, row_count, out_features)
    )
    assert_matches_reference(
        "linear",
        x,
        make_random_layer(out_features, in_features, 1, 1),
        residual=torch.randn(1, row_count, out_features),
    )


@pytest.mark.parametrize(("row_count", "hidden_size"), [(5, 16), (2500, 64), (20, 400)])
def test_geglu_feed_forward_matches_reference(matmul_library, row_count, hidden_size):
    x, residual = torch.randn(2, 2, row_count, hidden_size)
    assert_matches_reference(
        "apply_geglu_feed_forward",
        x,
        make_random_layer(8 * hidden_size, hidden_size),
        make_random_layer(hidden_size, 4 * hidden_size),
        residual,
    )


def test_banded_half_precision_conv2d_matches_reference(monkeypatch):
    monkeypatch.setattr(cpu, "HALF_PRECISION_BAND_ELEMENTS", 1)
    x, conv = torch.randn(2, 37, 9, 8), make_random_layer(16, 8, 3, 3)
    torch.testing.assert_close(
        cpu.HalfCpuKernels(torch.float32).conv2d(x, conv), Kernels(torch.float32).conv2d(x, conv)
    )


@pytest.mark.parametrize("gated", [False, True])
def test_activation_matches_reference(gated):
    x = torch.randn(700, 1600).mul_(4)[:, 100:]
    expected = Kernels(torch.float64).apply_activation(x.double(), gated).float()
    out = torch.empty(700, 2000)[:, : expected.shape[1]]
    CpuKernels(torch.float32).apply_activation(x.clone(), gated, out)
    torch.testing.assert_close(out, expected)
    torch.testing.assert_close(CpuKernels(torch.float32).apply_activation(x, gated), expected)


def test_qk_norm_and_rope_matches_reference():
    x, norm_weight, rope_cos_sin = torch.randn(700, 1536)[:, 512:1024], torch.randn(32), torch.randn(700, 16, 2)
    Kernels(torch.float64).apply_qk_norm_and_rope(expected := x.double(), 32, norm_weight, 1e-6, rope_cos_sin, True)
    CpuKernels(torch.float32).apply_qk_norm_and_rope(x, 32, norm_weight, 1e-6, rope_cos_sin, True)
    torch.testing.assert_close(x, expected.float())


def test_iter_slices_covers_length_with_aligned_bounded_slices():
    for length, max_length, alignment in itertools.product([0, 1, 15, 77, 27648], [0, 5, 16, 1365], [1, 16]):
        chunks = list(iter_slices(length, max_length, alignment))
        assert [index for chunk in chunks for index in range(chunk.start, chunk.stop)] == list(range(length))
        assert all(0 < chunk.stop - chunk.start <= max(max_length, 1) for chunk in chunks)
        assert alignment > max_length or all(chunk.start % alignment == 0 for chunk in chunks)


@pytest.mark.parametrize("magnitude", [1e-9, 1, 1e6])
def test_rms_norm_matches_reference_at_any_magnitude(magnitude):
    assert_matches_reference("rms_norm", torch.randn(2, 30, 96) * magnitude, torch.randn(96), 1e-24)

"""Tests of the int8 matmuls that --fast uses on a CPU."""

import platform

import pytest
import torch

from sdcli.kernels.cpu import int8_matmul
from sdcli.kernels.cpu.backend import CpuKernels
from sdcli.kernels.reference import AffineParameters
from sdcli.kernels.weight import StorageFormat, Weight
from sdcli.quantization.row_scaled import apply_hadamard_rotation

pytestmark = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="int8 matmuls require x86")


def enable_int8(weight, rotation_size):
    weight.storage_format, weight.rotation_size = StorageFormat.REQUANTIZED_8BIT, rotation_size


def measure_relative_error(x, matrix, rotation_size=256, bias=None):
    weight = Weight.from_tensor(matrix)
    enable_int8(weight, rotation_size)
    actual = CpuKernels(torch.float32).linear(x, AffineParameters(weight, bias))
    expected = torch.nn.functional.linear(x, matrix, bias)
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize(
    ("row_count", "in_features", "out_features", "rotation_size"),
    [(1, 48, 16, 16), (700, 320, 3200, 64), (9, 4096, 1040, 256)],
)
def test_linear_error_is_within_quantization_error(row_count, in_features, out_features, rotation_size):
    assert (
        measure_relative_error(
            torch.randn(2, row_count, in_features),
            torch.randn(out_features, in_features),
            rotation_size,
            torch.randn(out_features),
        )
        < 0.025
    )


def test_maximum_codes_do_not_saturate():
    assert measure_relative_error(torch.ones(4, 256), torch.ones(16, 256)) < 1e-5


def test_outlier_channel_preserves_precision_of_other_channels():
    x, matrix = torch.randn(64, 1024), torch.randn(64, 1024)
    x[:, 5], matrix[:, 5] = 100, 0
    assert measure_relative_error(x, matrix) < 0.06


def test_nan_input_propagates_to_output():
    x = torch.randn(4, 256)
    x[1, 2] = torch.nan
    assert measure_relative_error(x, torch.randn(16, 256)) != measure_relative_error(x, torch.randn(16, 256))


@torch.no_grad()
def test_linear_error_is_small_on_trained_layers_with_outliers():
    import transformers

    try:
        model = transformers.T5EncoderModel.from_pretrained("google/flan-t5-base")
        tokenizer = transformers.AutoTokenizer.from_pretrained("google/flan-t5-base")
    except OSError as error:
        pytest.skip(f"flan-t5-base cannot be downloaded: {error}")
    errors = []
    for layer in (module for module in model.modules() if isinstance(module, torch.nn.Linear)):
        layer.register_forward_pre_hook(
            lambda layer, inputs: errors.append(measure_relative_error(inputs[0], layer.weight))
        )
    prompt = "A quiet harbour at dawn, with small red boats, wet stones and gulls; oil on canvas."
    model(**tokenizer(prompt, return_tensors="pt"))
    print(f"mean {sum(errors) / len(errors):.4f}, worst {max(errors):.4f}")
    assert len(errors) == 84 and sum(errors) / len(errors) < 0.02 and max(errors) < 0.05


def test_geglu_feed_forward_is_close_to_f32():
    layers = [
        AffineParameters(Weight.from_tensor(torch.randn(shape) / 8), torch.randn(shape[0]))
        for shape in ((512, 64), (64, 256))
    ]
    kernels, x = CpuKernels(torch.float32), torch.randn(2, 1500, 64)
    expected = kernels.apply_geglu_feed_forward(x, *layers, x)
    for layer in layers:
        enable_int8(layer.weight, layer.weight.shape[1])
    assert 0 < (kernels.apply_geglu_feed_forward(x, *layers, x) - expected).norm() / expected.norm() < 0.04


@pytest.mark.parametrize("options", [{}, {"upsample": True}, {"residual": torch.ones(2, 1, 1, 48)}])
@pytest.mark.parametrize(("height", "width"), [(1, 1), (5, 8), (31, 19)])
def test_conv2d_is_close_to_f32_and_identical_when_prepacked(height, width, options, monkeypatch):
    monkeypatch.setattr(int8_matmul, "WEIGHT_CHUNK_ELEMENTS", 16 * 256 * 9)
    layer = AffineParameters(Weight.from_tensor(torch.randn(48, 256, 3, 3) / 48), torch.randn(48) / 8)
    kernels, x = CpuKernels(torch.float32), torch.randn(2, height, width, 256)
    expected = kernels.conv2d(x, layer, **options)
    enable_int8(layer.weight, 256)
    actual = kernels.conv2d(x, layer, **options)
    assert actual.is_contiguous() and 0 < (actual - expected).norm() / expected.norm() < 0.025
    prepacked_layer = layer._replace(weight=int8_matmul.PrepackedWeight(layer.weight))
    assert torch.equal(kernels.conv2d(x, prepacked_layer, **options), actual)


@pytest.mark.parametrize(("column_count", "rotation_size"), [(48, 16), (320, 64), (1280, 256)])
def test_hadamard_rotation_is_orthogonal_with_uniform_magnitudes(column_count, rotation_size):
    matrix = apply_hadamard_rotation(torch.eye(column_count), rotation_size)
    torch.testing.assert_close(matrix @ matrix.T, torch.eye(column_count))
    assert matrix.abs().unique().tolist() == [0, rotation_size**-0.5]

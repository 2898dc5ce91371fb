import hashlib

import pytest
import torch
from torch import nn

from sdcli.quantization import orbit
from tests.quantization.test_quantize import DISTRIBUTIONS, make_weights

# The positive levels and the squared error of the optimal Gaussian quantizers (Max, 1960), which long rows approach.
GAUSSIAN_LEVELS = {2: (0.4528, 1.510), 3: (0.2451, 0.7560, 1.344, 2.152)}
GAUSSIAN_ERRORS = {2: 0.1175, 3: 0.03454, 4: 0.009497, 8: 2.72 / 4**8}


def measure_relative_error(values, expected):
    return float((values - expected).norm() / expected.norm())


def round_trip_rows(rows, bits):
    """Return `rows` after quantization and dequantization, in the rotated basis."""
    return orbit.dequantize_rows(*orbit.quantize_rows(orbit.rotate_rows(rows), bits), bits)


def round_to_nearest(rows, bits=4):
    """Return `rows` after uniform quantization with one scale per row."""
    step = rows.abs().amax(-1, keepdim=True).clamp(min=1e-30) / (2 ** (bits - 1) - 1)
    return (rows / step).round() * step


@pytest.mark.parametrize("bits", GAUSSIAN_LEVELS)
def test_codebook_of_large_dim_matches_the_gaussian_codebook(bits):
    assert (orbit.get_codebook(4096, bits)[1 << bits - 1 :] * 64).tolist() == pytest.approx(
        GAUSSIAN_LEVELS[bits], rel=1e-3
    )


@pytest.mark.parametrize("bits", GAUSSIAN_ERRORS)
def test_quantization_error_is_optimal_for_any_distribution(bits):
    for rows in map(make_weights, DISTRIBUTIONS):
        assert (
            measure_relative_error(orbit.unrotate_rows(round_trip_rows(rows, bits)), rows)
            < 1.05 * GAUSSIAN_ERRORS[bits] ** 0.5
        )


@pytest.mark.parametrize("dim", [8, 40, 640, 2048])
def test_rotation_is_orthogonal(dim):
    rotated = orbit.rotate_rows(torch.eye(dim)[:64])
    torch.testing.assert_close(rotated @ rotated.T, torch.eye(len(rotated)))
    torch.testing.assert_close(orbit.unrotate_rows(rotated), torch.eye(dim)[:64])


def test_signed_permutation_matches_stored_files():
    assert hashlib.sha256(orbit.get_signed_permutation(640).numpy().tobytes()).hexdigest()[:16] == "52125fef42b6ec7b"


def test_zero_rows_stay_zero_and_a_nan_stays_in_its_row():
    rows = torch.randn(3, 64)
    rows[0], rows[1, 5] = 0, torch.nan
    for values in (round_trip_rows(rows, 3), orbit.transform_activations(rows, 4)):
        assert not values[0].any() and values[1].isnan().all() and values[2].isfinite().all()


@pytest.mark.parametrize("bits", [2, 3, 4])  # the package takes minutes to compute an 8-bit codebook
def test_quantized_layer_matches_the_orbitquant_package(bits):
    package = pytest.importorskip("orbitquant")
    config = package.OrbitQuantConfig(weight_bits=bits, activation_bits=4, runtime_mode="dequant_bf16")
    for distribution in DISTRIBUTIONS:
        layer, x = nn.Linear(640, 64, bias=False).requires_grad_(False), torch.randn(64, 640)
        layer.weight.copy_(make_weights(distribution)[:, :640])
        reference = package.OrbitQuantLinear.from_linear(layer, config=config, module_name="layer")(x)
        actual = orbit.transform_activations(x, 4) @ round_trip_rows(layer.weight, bits).T
        assert measure_relative_error(actual, layer(x)) == pytest.approx(
            measure_relative_error(reference, layer(x)), rel=0.01
        )
        # The rotation and the codes are identical, except for ties.
        assert measure_relative_error(actual, reference) < 0.2 * measure_relative_error(reference, layer(x))


@pytest.mark.full_size
def test_w4a4_error_is_below_round_to_nearest_on_a_trained_encoder():
    from transformers import AutoTokenizer, T5EncoderModel

    name, errors = "google/flan-t5-base", []
    model = T5EncoderModel.from_pretrained(name)

    def record_errors(layer, inputs, expected):
        x, expected = inputs[0][0], expected[0]
        actual, baseline = (
            orbit.transform_activations(x, 4) @ round_trip_rows(layer.weight, 4).T,
            round_to_nearest(x) @ round_to_nearest(layer.weight).T,
        )
        errors.append((measure_relative_error(actual, expected), measure_relative_error(baseline, expected)))
        weight_error = measure_relative_error(orbit.unrotate_rows(round_trip_rows(layer.weight, 4)), layer.weight)
        assert weight_error < measure_relative_error(round_to_nearest(layer.weight), layer.weight)

    for layer in (module for module in model.modules() if isinstance(module, nn.Linear)):
        layer.register_forward_hook(record_errors)
    text = "A lighthouse on a cliff at dusk, waves breaking below, gulls overhead, painted in thick oils."
    with torch.inference_mode():
        model(**AutoTokenizer.from_pretrained(name)(text, return_tensors="pt"))
    actual, baseline = torch.tensor(errors).T
    print(
        f"output error: {actual.mean():.3f} against {baseline.mean():.3f}; lower in {(actual < baseline).sum()} layers"
    )
    assert len(errors) == 84 and actual.mean() < baseline.mean() and actual.max() < baseline.max()

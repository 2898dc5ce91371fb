import gguf
import numpy as np
import pytest
import torch

from sdcli.checkpoints.formats import FORMATS
from sdcli.quantization.quantize import SUPPORTED_FORMATS, quantize_blocks
from tests.quantization.blocks import dequantize_with_reference

for_each_format = pytest.mark.parametrize(
    "block_format", [FORMATS[name] for name in sorted(SUPPORTED_FORMATS)], ids=lambda block_format: block_format.name
)

DISTRIBUTIONS = ("gaussian", "heavy tails", "outlier columns", "nonzero mean", "small magnitude")
# The relative RMS error of ggml_quantize_chunk on each of DISTRIBUTIONS, with sd-cli's importance weights of 1.
GGML_ERRORS = {
    "Q4_0": (0.0819, 0.1216, 0.1278, 0.05993, 0.0819),
    "Q4_1": (0.06985, 0.08783, 0.09325, 0.03268, 0.06987),
    "Q5_0": (0.04072, 0.06319, 0.08804, 0.03007, 0.04073),
    "Q5_1": (0.03384, 0.04359, 0.04745, 0.01575, 0.03397),
    "Q2_K": (0.2693, 0.3065, 0.2198, 0.14, 0.2693),
    "Q3_K": (0.1447, 0.1802, 0.1171, 0.1063, 0.1448),
    "Q4_K": (0.07069, 0.08984, 0.0957, 0.03293, 0.08015),
    "Q5_K": (0.03545, 0.04607, 0.05025, 0.01623, 0.05119),
    "Q6_K": (0.01745, 0.02554, 0.03388, 0.0134, 0.1151),
}


def make_weights(distribution):
    rng, shape = np.random.RandomState(0), (64, 1024)  # the legacy generator's stream is frozen
    values = rng.standard_t(3, shape) if distribution == "heavy tails" else rng.standard_normal(shape)
    if distribution == "outlier columns":
        values[:, ::97] *= 30
    if distribution == "nonzero mean":
        values += 2
    return torch.from_numpy(values * (1e-4 if distribution == "small magnitude" else 0.02)).float()


def make_edge_case_blocks():
    """Return zeros, constants, single signs, opposite extrema, and values at and near Q8_0's rounding ties."""
    ties = torch.arange(-128, 128) + 0.5
    ties[::32] = 127
    near_ties = [torch.nextafter(ties, torch.tensor(direction)) for direction in (0.0, 127.0)]
    ramp, alternating = torch.linspace(1, 2, 256), torch.tensor([1.0, -1.0]).repeat(128)
    return torch.stack([ramp * 0, ramp * 0 + 3, ramp * 0 - 3, ramp, -ramp, alternating, -alternating, ties, *near_ties])


def measure_relative_error(block_format, values, packed):
    return float(
        (dequantize_with_reference(block_format, packed) - values.flatten()).double().norm() / values.double().norm()
    )


def test_q8_0_bytes_equal_those_of_gguf():
    for values in (
        *map(make_weights, DISTRIBUTIONS),
        make_weights("gaussian").bfloat16().float(),
        make_edge_case_blocks(),
    ):
        expected = gguf.quants.quantize(values.numpy(), gguf.GGMLQuantizationType.Q8_0)
        np.testing.assert_array_equal(quantize_blocks(FORMATS["Q8_0"], values).numpy(), expected.ravel())


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
@pytest.mark.parametrize("name", GGML_ERRORS)
def test_quantization_error_is_within_5_percent_of_ggml(name, distribution):
    block_format, values = FORMATS[name], make_weights(distribution)
    assert (
        measure_relative_error(block_format, values, quantize_blocks(block_format, values))
        <= 1.05 * GGML_ERRORS[name][DISTRIBUTIONS.index(distribution)]
    )


@pytest.mark.parametrize("name", GGML_ERRORS)
def test_edge_case_error_is_below_gaussian_error(name):
    block_format = FORMATS[name]
    zeros, *nonzero_blocks = make_edge_case_blocks()
    assert not dequantize_with_reference(block_format, quantize_blocks(block_format, zeros)).any()
    for values in nonzero_blocks:
        assert (
            measure_relative_error(block_format, values, quantize_blocks(block_format, values)) < GGML_ERRORS[name][0]
        )


@for_each_format
def test_bytes_do_not_depend_on_chunks_or_threads(block_format, monkeypatch):
    values = torch.cat(
        [*(make_weights(distribution).view(-1, 256) for distribution in DISTRIBUTIONS), make_edge_case_blocks()]
    )
    original, thread_count = values.clone(), torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        expected = quantize_blocks(block_format, values)
        torch.set_num_threads(1)
        chunks = values.tensor_split([0, 1, 2, 9, 40, 333, len(values) - 1])
        assert torch.equal(torch.cat([quantize_blocks(block_format, rows) for rows in chunks]), expected)
        monkeypatch.setattr("sdcli.quantization.quantize._CHUNK_ELEMENTS", 37 * 256)
        assert torch.equal(quantize_blocks(block_format, values.flatten()), expected)
    finally:
        torch.set_num_threads(thread_count)
    assert torch.equal(values, original)


@for_each_format
@pytest.mark.parametrize("non_finite", [torch.nan, torch.inf, -torch.inf])
def test_non_finite_value_affects_only_its_block(block_format, non_finite):
    values = make_weights("gaussian")[0]
    finite_blocks = quantize_blocks(block_format, values)
    values[5] = non_finite
    packed = quantize_blocks(block_format, values)
    assert not dequantize_with_reference(block_format, packed)[5].isfinite()
    assert torch.equal(packed[block_format.block_bytes :], finite_blocks[block_format.block_bytes :])


def test_quantize_rejects_unwritable_format_and_partial_blocks():
    with pytest.raises(ValueError, match="IQ4_NL cannot be written"):
        quantize_blocks(FORMATS["IQ4_NL"], torch.zeros(32))
    with pytest.raises(ValueError, match="rows of 320"):
        quantize_blocks(FORMATS["Q4_K"], torch.zeros(4, 320))

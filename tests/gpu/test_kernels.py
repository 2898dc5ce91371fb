"""Tests of the Triton kernels against the reference: on a GPU if one is available, otherwise in the interpreter."""

import pytest
import torch

from sdcli.kernels.reference import AffineParameters, GroupNorm, Kernels
from sdcli.kernels.weight import Weight
from tests.quantization.test_triton_dequantize import run_in_subprocess

pytest.importorskip("triton")

from sdcli.kernels.cuda import activations, fp8, normalization, rope
from sdcli.kernels.cuda.backend import CudaKernels

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
DTYPES = (torch.float32, torch.float16, torch.bfloat16) if DEVICE == "cuda" else (torch.float32, torch.float16)


@pytest.fixture(params=DTYPES, ids=str)
def dtype(request):
    return request.param


def assert_matches_reference(dtype, run_operator, *inputs):
    """Compare `run_operator` with the f64 reference, allowing the rounding error of a few operations in `dtype`."""
    inputs = [x.to(DEVICE, dtype) for x in inputs]
    expected = run_operator(Kernels(torch.float64), *(x.double() for x in inputs))
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        actual = run_operator(CudaKernels(dtype), *inputs)
    assert actual.dtype == dtype and actual.shape == expected.shape
    assert (actual - expected).norm() / expected.norm() < max(2 * torch.finfo(dtype).eps, 2e-6)


@pytest.mark.parametrize("gated", [False, True])
def test_activation_matches_reference_on_strided_input_and_output(dtype, gated):
    def run_operator(kernels, x, out):
        kernels.apply_activation(x[:, 16:], gated, out[:, -300 * (2 - gated) :])
        return out

    assert_matches_reference(dtype, run_operator, 4 * torch.randn(11, 616), torch.randn(11, 700))


def test_geglu_feed_forward_matches_reference(dtype):
    def run_operator(kernels, x, up_weight, down_weight):
        return kernels.apply_geglu_feed_forward(
            x,
            AffineParameters(Weight.from_tensor(up_weight), None),
            AffineParameters(Weight.from_tensor(down_weight), None),
            x,
        )

    assert_matches_reference(
        dtype, run_operator, torch.randn(2, 9, 32), torch.randn(96, 32) / 4, torch.randn(32, 48) / 8
    )


@pytest.mark.parametrize(("has_norm", "has_rope"), [(True, True), (True, False), (False, True)])
@pytest.mark.parametrize(("head_dim", "interleaved"), [(128, True), (80, False)])
def test_qk_norm_and_rope_matches_reference(dtype, has_norm, has_rope, head_dim, interleaved):
    angles = torch.randn(5, head_dim // 2, device=DEVICE)
    rope_cos_sin = torch.stack([angles.cos(), angles.sin()], -1) if has_rope else None

    def run_operator(kernels, x, norm_weight):
        kernels.apply_qk_norm_and_rope(
            x[:, head_dim:-head_dim], head_dim, norm_weight if has_norm else None, 1e-6, rope_cos_sin, interleaved
        )
        return x

    assert_matches_reference(dtype, run_operator, 3 * torch.randn(5, 12 * head_dim), torch.randn(head_dim))


@pytest.mark.parametrize(("shape", "offset"), [((2, 9, 11, 80), 0), ((1, 1, 1, 16), 0), ((1, 20, 8, 8), 5)])
def test_group_norm_matches_reference(dtype, shape, offset):
    def run_operator(kernels, x, weight, bias):
        return kernels.group_norm(x, GroupNorm(4, weight, bias, 1e-5))

    assert_matches_reference(
        dtype, run_operator, torch.randn(shape) + torch.randn(shape[-1]) + offset, *torch.randn(2, shape[-1])
    )


@pytest.mark.parametrize("residual_shape", [(), (2, 6, 7, 24), (1, 6, 7, 24), (2, 1, 1, 24), (1, 1, 1, 24)], ids=str)
def test_conv2d_with_norm_and_residual_matches_reference(dtype, residual_shape):
    def run_operator(kernels, x, weight, bias, norm_weight, residual):
        layer, norm = (
            AffineParameters(Weight.from_tensor(weight), bias),
            GroupNorm(4, norm_weight, norm_weight / 2, 1e-5),
        )
        return kernels.conv2d(x, layer, norm=norm, residual=residual if residual_shape else None)

    shapes = (2, 6, 7, 16), (24, 16, 3, 3), (24,), (16,), residual_shape
    assert_matches_reference(dtype, run_operator, *map(torch.randn, shapes))


def test_scale_rows_equals_torch(dtype):
    rows, scales = torch.randint(-127, 128, (9, 300), dtype=torch.int8).to(DEVICE), torch.rand(9, 1).to(DEVICE)
    assert torch.equal(CudaKernels(dtype).scale_rows(rows, scales, dtype), (rows * scales).to(dtype))


def test_fp8_quantization_preserves_small_values_in_a_row_with_an_outlier(dtype):
    x = torch.randn(3, 300).to(DEVICE, dtype)
    x[0, 7], x[1] = 1000, 0
    codes, scales = fp8.quantize_rows(x)
    dequantized = codes.float() * scales
    assert dequantized[1].eq(0).all() and (dequantized - x)[:, 8:].norm() / x[:, 8:].float().norm() < 0.06


def check_compilation():
    """Compile each kernel for the sizes of a real model, without running it."""
    import triton
    from triton.backends.compiler import GPUTarget
    from triton.runtime.jit import JITFunction, mangle_type

    def compile_only(kernel, *arguments, grid, warmup, **options):
        bound_arguments = list(zip(kernel.params, arguments, strict=True))
        constants = {
            parameter.name: value for parameter, value in bound_arguments if parameter.is_constexpr or value is None
        }
        signature = {
            parameter.name: "constexpr" if parameter.name in constants else mangle_type(value)
            for parameter, value in bound_arguments
        }
        source = triton.compiler.ASTSource(kernel, signature, constants)
        assert triton.compile(source, GPUTarget("cuda", capability, 32), options).asm["cubin"]

    JITFunction.run = compile_only
    x, image, vector = (torch.zeros(shape, dtype=torch.bfloat16) for shape in ((4, 3072), (2, 4, 4, 320), 320))
    for capability in (80, 90):
        for activation in ("gelu", "swiglu", "geglu"):
            activations.apply_activation(x, activation)
        rope.apply_qk_norm_and_rope(x, 128, vector, 1e-6, torch.zeros(4, 64, 2), capability == 90)
        folded_norm = normalization.fold_group_norm(image, GroupNorm(32, vector, vector, 1e-5))
        normalization.apply_folded_norm(image, folded_norm, silu=True)
        activations.add_bias_and_residual(image, vector, image)
        fp8.scale_rows(x.char(), torch.ones(4, 1), x.dtype)
    fp8.quantize_rows(x)


def test_kernels_compile_for_ampere_and_hopper():
    run_in_subprocess(check_compilation, interpret=False)

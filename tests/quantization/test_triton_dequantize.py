"""Tests of the Triton dequantization kernel: on a CUDA GPU if one is available, otherwise in Triton's interpreter."""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from sdcli.checkpoints.formats import FORMATS
from tests.quantization.blocks import assert_identical, dequantize_with_reference, make_random_blocks

if importlib.util.find_spec("triton") is None:
    pytest.skip("needs Triton", allow_module_level=True)

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def check_values():
    from sdcli.kernels.cuda.dequantize import SUPPORTED_FORMATS, dequantize_blocks

    # The interpreter does not round to bf16 as a GPU does, and f16 takes the same path through the kernel.
    dtypes = [torch.float32, torch.float16] + [torch.bfloat16] * (DEVICE == "cuda")
    format_names = [
        name for name in sorted(SUPPORTED_FORMATS) if name != "NF4" or importlib.util.find_spec("bitsandbytes")
    ]
    for block_format in (FORMATS[name] for name in format_names):
        print(block_format.name)
        for block_count, offset in ((1, 0), (3, 1), (8192 // block_format.block_values + 1, block_format.block_bytes)):
            data = make_random_blocks(block_format, block_count)
            offset_data = torch.cat([data.new_zeros(offset), data]).to(DEVICE)[offset:]
            for dtype in dtypes:
                assert_identical(
                    dequantize_blocks(block_format, offset_data, dtype),
                    dequantize_with_reference(block_format, data).to(dtype),
                )
        assert dequantize_blocks(block_format, offset_data[:0], torch.float16).shape == (0,)
    with pytest.raises(ValueError, match="IQ4_NL"):
        dequantize_blocks(FORMATS["IQ4_NL"], offset_data[:18], torch.float16)


def check_compilation():
    import triton
    from triton.backends.compiler import GPUTarget

    from sdcli.kernels.cuda import dequantize

    for name in sorted(dequantize.SUPPORTED_FORMATS):
        for capability, dtype, triton_dtype in ((80, torch.float32, "fp32"), (90, torch.bfloat16, "bf16")):
            constants = dequantize._get_kernel_constants(FORMATS[name], dtype)
            signature = {"data": "*u8", "out": f"*{triton_dtype}", "levels": "*fp32", "block_count": "i32"}
            signature |= dict.fromkeys(constants, "constexpr")
            aligned_out = {(1,): [["tt.divisibility", 16]]}
            source = triton.compiler.ASTSource(dequantize._dequantize_kernel, signature, constants, aligned_out)
            kernel = triton.compile(source, GPUTarget("cuda", capability, 32), {"num_warps": dequantize._NUM_WARPS})
            assert "st.global.v4" in kernel.asm["ptx"], name
            assert kernel.metadata.shared == 0, f"{name} moves values between threads"


def run_in_subprocess(check, *, interpret):
    """Run `check` in a new process: Triton selects its interpreter at import, and may already be imported here."""
    result = subprocess.run(
        [sys.executable, "-c", f"from {check.__module__} import {check.__name__} as check; check()"],
        cwd=Path(__file__).parents[2],
        env=os.environ | {"TRITON_INTERPRET": str(int(interpret))},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr


@pytest.mark.skipif(DEVICE == "cuda", reason="the GPU runs the kernels")
def test_dequantized_values_equal_the_reference_in_the_interpreter():
    run_in_subprocess(check_values, interpret=True)


@pytest.mark.gpu
@pytest.mark.skipif(DEVICE != "cuda", reason="needs CUDA")
def test_dequantized_values_equal_the_reference_on_cuda():
    run_in_subprocess(check_values, interpret=False)


def test_kernels_compile_to_vectorized_stores_without_shared_memory():
    run_in_subprocess(check_compilation, interpret=False)

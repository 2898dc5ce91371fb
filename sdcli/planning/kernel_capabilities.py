"""The properties of each kernel backend that affect a plan. The backends import torch; this module does not."""

from collections.abc import Sequence
from typing import NamedTuple

from sdcli.checkpoints.formats import FORMATS, Format
from sdcli.planning.hardware_probe import Device


class KernelCapabilities(NamedTuple):
    # Norms and activations are fused into convolutions, and weights are upcast in slices, so no full-size
    # temporaries are allocated.
    fuses_operations: bool = False
    matmul_8bit_format: str = ""  # the format of its 8-bit matmul, if it has one


REFERENCE_CAPABILITIES = KernelCapabilities()
CPU_F32_CAPABILITIES = KernelCapabilities(fuses_operations=True, matmul_8bit_format="I8")
GPU_BF16_CAPABILITIES = KernelCapabilities(matmul_8bit_format="F8_E4M3")  # torch's fp8 matmul returns bf16


def get_kernel_capabilities(device: Device, dtype: str, is_row_split: bool) -> KernelCapabilities:
    """Return the capabilities of the backend that computes in `dtype` on `device`."""
    if is_row_split:
        return REFERENCE_CAPABILITIES
    if device.is_gpu:
        return GPU_BF16_CAPABILITIES if dtype == "bf16" else REFERENCE_CAPABILITIES
    return CPU_F32_CAPABILITIES if dtype == "f32" else REFERENCE_CAPABILITIES


def find_8bit_format(devices: Sequence[Device], dtype: str, is_row_split: bool) -> Format | None:
    """Return the 8-bit format that both the hardware and the backend of all `devices` accelerate, if there is one."""
    names = {device.accelerated_8bit_format for device in devices}
    names |= {get_kernel_capabilities(device, dtype, is_row_split).matmul_8bit_format for device in devices}
    return FORMATS[names.pop()] if len(names) == 1 and all(names) else None

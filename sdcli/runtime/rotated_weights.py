"""OrbitQuant weights, which stay quantized and rotated. Each input is rotated into the same basis."""

import torch
from torch import Tensor

from sdcli.chunking import iter_slices
from sdcli.kernels.weight import StorageFormat
from sdcli.planning.placement import DEQUANTIZE_CHUNK_VALUES
from sdcli.planning.weight_layout import WeightEntry
from sdcli.quantization.orbit import transform_activations, unrotate_rows
from sdcli.runtime.lora_merge import LoadedPatch, add_patches
from sdcli.runtime.packed_weights import PackedWeight
from sdcli.runtime.tensor_reading import view_unmerged_patches

CPU_CHUNK_ELEMENTS = 1 << 18  # of an input; small enough that the temporaries stay in the CPU's cache


def can_stay_rotated(entry: WeightEntry) -> bool:
    """Return whether all rows of `entry` are OrbitQuant with the same activation bits. If not, they are unrotated."""
    activation_bits = {row_group.format.activation_bits for row_group in entry.row_groups}
    return len(activation_bits) == 1 and 0 not in activation_bits


def _are_low_rank(patches: list[LoadedPatch]) -> bool:
    return all(
        patch.delta.kind == "plain" and len(terms) == 2 and not patch.delta.magnitude for patch, terms in patches
    )


class RotatedWeight(PackedWeight):
    """A weight in OrbitQuant's rotated basis.

    A LoRA needs the unrotated input, so it is appended to the input and to the weight as extra columns, and one matmul
    computes both terms.
    """

    storage_format = StorageFormat.ORBIT_ROTATED

    def transform_input(self, x: Tensor) -> Tensor:
        rows, bits = x.reshape(-1, self.row_length), self.layout.row_groups[0].format.activation_bits
        patches = view_unmerged_patches(self.fetch(), self.layout) if self.layout.patches else []
        lora_inputs = [rows @ down.T for _, (_, down) in patches] if _are_low_rank(patches) else [rows]
        extended = rows.new_empty(len(rows), self.row_length + sum(inputs.shape[1] for inputs in lora_inputs))
        for chunk in iter_slices(
            len(rows), (CPU_CHUNK_ELEMENTS if x.is_cpu else DEQUANTIZE_CHUNK_VALUES) // self.row_length
        ):
            extended[chunk, : self.row_length] = transform_activations(rows[chunk], bits, self.kernels.to_device)
        if lora_inputs:
            extended[:, self.row_length :] = lora_inputs[0] if len(lora_inputs) == 1 else torch.cat(lora_inputs, 1)
        return extended.view(*x.shape[:-1], extended.shape[1])

    def get_rows(self, rows: slice, dtype: torch.dtype) -> Tensor:
        rotated = self._get_unpatched_rows(rows, dtype)
        if not self.layout.patches:
            return rotated
        patches = view_unmerged_patches(self.fetch(), self.layout)
        if not _are_low_rank(patches):  # such a delta may depend on the base weight
            base = unrotate_rows(rotated, self.kernels.to_device).to(dtype)
            patched = base.clone()
            add_patches(patched, rows.start, patches)
            return torch.cat([rotated, patched.sub_(base)], 1)
        column_blocks = [rotated]
        for patch, (up, _) in patches:
            lora_columns, overlap = up.new_zeros(len(rotated), up.shape[1]), patch.slice_rows(rows.start, rows.stop)
            if overlap.rows:
                up_rows = up[overlap.delta_row_offset - patch.delta_row_offset :][: len(overlap.rows)]
                lora_columns[overlap.rows.start : overlap.rows.stop] = up_rows * patch.delta.strength
            column_blocks.append(lora_columns)
        return torch.cat(column_blocks, 1)

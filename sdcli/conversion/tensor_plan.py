"""Plans the output tensors: the name, requested format and source of each."""

import logging
import math
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate

from sdcli.checkpoints.formats import FORMATS, Format
from sdcli.checkpoints.tensors import Checkpoint, FusedTensor, Shape, TensorRef
from sdcli.conversion.sources import ConversionInputs
from sdcli.conversion.tensor_names import can_rename_tensors, get_default_prefix, iter_renamed_tensors
from sdcli.errors import ModelLoadError
from sdcli.families.prefixes import NON_NETWORK_TENSORS, find_role_prefix
from sdcli.families.registry import ROLES
from sdcli.families.weight_types import WeightTypeSelector
from sdcli.options.models import ModelOptions
from sdcli.specs.model_part import ModelPart

log = logging.getLogger(__name__)

MARKER_NAME = re.compile(r"v_pred|ztsnr|edm_(vpred\..*|mean|std)")  # tensors that declare a denoiser's prediction type


@dataclass(frozen=True)
class OutputTensor:
    name: str
    component: str
    tensor: FusedTensor
    shape: Shape
    requested_format: Format | None = None
    format: Format = FORMATS["F16"]  # set by `resolve_formats`
    is_copied: bool = False

    @property
    def element_count(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.format.count_bytes(self.element_count)

    @property
    def scale_shape(self) -> Shape | None:
        """The shape of the separate tensor of norms or scales, or None if there is none."""
        if self.format.is_orbit:
            return self.shape[:1]
        if not self.is_copied:
            return () if self.format.is_fp8 else None
        scales = self.tensor.pieces[0].scales
        if not scales:
            return None
        return () if scales.values.element_count == 1 else (self.shape[0], 1)

    @property
    def scale_format(self) -> Format:
        return FORMATS["BF16" if self.format.is_orbit else "F32"]

    @property
    def scale_bytes(self) -> int:
        return 0 if self.scale_shape is None else self.scale_format.count_bytes(math.prod(self.scale_shape))

    @property
    def is_quantized(self) -> bool:
        return self.format.is_packed or self.format.is_fp8 or self.scale_shape is not None


def plan_output_tensors(inputs: ConversionInputs, options: ModelOptions, rename: bool) -> list[OutputTensor]:
    """Return every tensor to write. `rename` is the value of `--convert-name`."""
    type_selector = WeightTypeSelector(options, inputs.parts)
    network_tensors: dict[str, OutputTensor] = {}
    extra_tensors: dict[str, OutputTensor] = {}
    for part in inputs.parts.values():
        used_tensors, unused_tensors = _plan_part_tensors(
            part, inputs, type_selector, rename and can_rename_tensors(part)
        )
        for output in used_tensors:
            if network_tensors.setdefault(output.name, output) is not output:
                raise ModelLoadError(f"two of the parts contain {output.name}; convert them separately")
        extra_tensors |= {output.name: output for output in unused_tensors}
    extra_tensors |= {output.name: output for output in _plan_unrecognized_tensors(inputs, type_selector)}
    type_selector.warn_unused_rules()
    return [
        *network_tensors.values(),
        *(output for name, output in extra_tensors.items() if name not in network_tensors),
    ]


def _should_keep_tensor(name: str) -> bool:
    return name.endswith("__index_timestep_zero__") or not NON_NETWORK_TENSORS.search(name)


def _get_output_prefix(part: ModelPart, inputs: ConversionInputs, rename: bool) -> str:
    role, source = part.role, part.source
    prefix = find_role_prefix(role, source) or ""
    if rename:
        return role.prefixes[0] if role.component == "vae" else get_default_prefix(role, ())
    if source.path.is_dir():
        # sd-cli recognizes a UNet with diffusers' names only under this prefix.
        return prefix if prefix == "unet." else get_default_prefix(role, ())
    if prefix or inputs.sources.keys() == {"model"}:
        return prefix
    return get_default_prefix(role, source.tensors)


def _concatenate_slices(slices: Sequence[FusedTensor]) -> FusedTensor:
    """Concatenate `slices` along the first axis, offsetting the rows of their patches."""
    row_offsets = accumulate((row_slice.shape[0] for row_slice in slices), initial=0)
    patches = (
        patch._replace(rows=range(patch.rows.start + row_offset, patch.rows.stop + row_offset))
        for row_slice, row_offset in zip(slices, row_offsets, strict=False)
        for patch in row_slice.patches
    )
    return replace(
        slices[0], pieces=tuple(ref for row_slice in slices for ref in row_slice.pieces), patches=tuple(patches)
    )


def _iter_source_tensors(
    part: ModelPart, source_tensors: Mapping[str, TensorRef]
) -> Iterator[tuple[str, str, FusedTensor]]:
    """Yield the source name, the internal name and the tensor in its source layout, with its patches.

    This undoes the key map, which may have fused, split or transposed a tensor, or swapped its halves.
    """
    slices_by_name: dict[str, tuple[str, list[FusedTensor]]] = {}
    for internal_name, tensor in part.tensors.items():
        row_offset = 0
        for piece in tensor.pieces:
            _, slices = slices_by_name.setdefault(piece.name, (internal_name, []))
            slices.append(tensor.slice_rows(row_offset, row_offset + piece.shape[0]))
            row_offset += piece.shape[0]
    for name, (internal_name, slices) in slices_by_name.items():
        tensor = _concatenate_slices(
            sorted(slices, key=lambda row_slice: (row_slice.pieces[0].offset, row_slice.pieces[0].element_offset))
        )
        if tensor.pieces[0].strides in (None, source_tensors[name].strides):
            yield name, internal_name, tensor
        elif tensor.patches:  # under the internal name it need not be transposed back
            yield internal_name, internal_name, tensor
        else:
            yield name, internal_name, FusedTensor((replace(source_tensors[name], name=name),))


def _plan_part_tensors(
    part: ModelPart, inputs: ConversionInputs, type_selector: WeightTypeSelector, rename: bool
) -> tuple[list[OutputTensor], list[OutputTensor]]:
    """Return the tensors that `part` uses, and the unused ones under its prefix, such as T5's decoder."""
    source_prefix, output_prefix = (
        find_role_prefix(part.role, part.source) or "",
        _get_output_prefix(part, inputs, rename),
    )
    source_tensors = {
        name.removeprefix(source_prefix): ref
        for name, ref in part.source.tensors.items()
        if name.startswith(source_prefix)
    }
    output_tensors = []
    named_tensors = iter_renamed_tensors(part) if rename else _iter_source_tensors(part, source_tensors)
    for name, internal_name, tensor in named_tensors:
        first_piece, shape = tensor.pieces[0], tensor.shape
        has_source_layout = first_piece.strides in (None, source_tensors[first_piece.name].strides)
        if has_source_layout and source_tensors[first_piece.name].element_count == math.prod(shape):
            shape = source_tensors[first_piece.name].shape
        requested_format = type_selector.select_format(first_piece, internal_name, part, (output_prefix + name,), shape)
        if requested_format and requested_format.is_orbit:
            shape = tensor.shape  # a 1x1 convolution becomes a matrix
        output_tensors.append(OutputTensor(output_prefix + name, part.role.component, tensor, shape, requested_format))
    siblings = (sibling for sibling in inputs.parts.values() if sibling.source.path == part.source.path)
    used_locations = {
        (ref.file, ref.offset) for sibling in siblings for tensor in sibling.tensors.values() for ref in tensor.pieces
    }
    unused_tensors = [
        _plan_raw_tensor(output_prefix + name, part.role.component, ref, type_selector)
        for name, ref in source_tensors.items()
        if (ref.file, ref.offset) not in used_locations and _should_keep_tensor(source_prefix + name)
    ]
    return output_tensors, unused_tensors


def _plan_raw_tensor(name: str, component: str, ref: TensorRef, type_selector: WeightTypeSelector) -> OutputTensor:
    if not ref.format.is_readable:
        raise ModelLoadError(f"{ref.file}: {name} is quantized as {ref.format.name}, which is not supported")
    is_convertible = ref.format.is_float or ref.format.is_packed or ref.scales
    requested_format = None
    if is_convertible and not MARKER_NAME.fullmatch(name):
        requested_format = type_selector.select_format(replace(ref, name=name), name, None, (name,))
    return OutputTensor(
        name, component, FusedTensor((replace(ref, shape=ref.shape or (1,)),)), ref.shape, requested_format
    )


def _plan_unrecognized_tensors(inputs: ConversionInputs, type_selector: WeightTypeSelector) -> Iterator[OutputTensor]:
    """Yield the tensors that belong to no recognized network."""
    for field, source in inputs.sources.items():
        parts = [part for part in inputs.parts.values() if part.source.path == source.path]
        if not parts or any(part.role.name == "diffusion_model" for part in parts):
            yield from (
                _plan_raw_tensor(name, "other", ref, type_selector)
                for name, ref in source.tensors.items()
                if MARKER_NAME.fullmatch(name)
            )
        if parts and (field != "model" or source.path.is_dir()):
            continue
        role = ROLES.get(field)
        prefix = get_default_prefix(role, source.tensors) if role else ""
        assigned_prefixes = () if role else _list_assigned_prefixes(inputs, source)
        for name, ref in source.tensors.items():
            if not name.startswith(assigned_prefixes) and _should_keep_tensor(name):
                yield _plan_raw_tensor(
                    prefix + name.removeprefix(prefix), role.component if role else "other", ref, type_selector
                )


def _list_assigned_prefixes(inputs: ConversionInputs, checkpoint: Checkpoint) -> tuple[str, ...]:
    """Return the prefixes in `checkpoint` of the recognized networks, whether they are used or replaced."""
    prefixes = {part.role: find_role_prefix(part.role, checkpoint) for part in inputs.parts.values()}
    is_unprefixed = any(
        part.source.path == checkpoint.path and not prefixes[part.role] for part in inputs.parts.values()
    )
    return ("",) if is_unprefixed else tuple(filter(None, prefixes.values()))

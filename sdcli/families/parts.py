"""Reads one network from a checkpoint's header, and validates its tensor names and shapes against its config."""

import logging
import math
import re
from collections.abc import Collection
from dataclasses import replace
from itertools import islice

from sdcli.checkpoints.tensors import Checkpoint, Settings, Shape, TensorIndex, TensorRef
from sdcli.errors import ModelLoadError, SdcliError
from sdcli.families.detection import describe_unsupported, identify_checkpoint
from sdcli.families.prefixes import NON_NETWORK_TENSORS, find_role_prefix, select_tensors
from sdcli.families.unsupported import DENOISER_CLASS, find_unsupported_model
from sdcli.specs.model_part import ComponentName, ModelPart, NetworkRole, RoleName
from sdcli.specs.variants import VariantError

log = logging.getLogger(__name__)

MAX_MISSING_TENSORS = 100_000  # so that a corrupt size or layer index does not enumerate millions of tensors
# Quantization parameters and adapters. Ignoring one would give its weight wrong values.
WEIGHT_MODIFIERS = re.compile(r"scale|quant|absmax|zero|lora|hada_|lokr_|SCB|weight[._]|qweight")
# Values of `quant_method` whose files contain everything needed to dequantize, in tensors that the reader checks.
SUPPORTED_QUANT_METHODS = re.compile(r"bitsandbytes(_[48]bit)?|(fbgemm_)?fp8|compressed-tensors|modelopt|gguf")


def describe_checkpoint(source: Checkpoint) -> str:
    return identify_checkpoint(source).description


def summarize_names(names: Collection[str]) -> str:
    return min(names) + (f" and {len(names) - 1} more" if len(names) > 1 else "")


def _select_settings(role: NetworkRole, source: Checkpoint, prefix: str) -> Settings:
    """A configuration without a section applies to a file's only network, or to a denoiser of the class it names."""
    section, unsectioned = source.settings.get(role.subdirectory, {}), source.settings.get("", {})
    if not unsectioned:
        return section
    is_only_network = all(name.startswith(prefix) or NON_NETWORK_TENSORS.search(name) for name in source.tensors)
    is_denoiser_config = role.name == RoleName.DIFFUSION_MODEL and DENOISER_CLASS.fullmatch(
        str(unsectioned.get("_class_name"))
    )
    return {**unsectioned, **section} if is_only_network or is_denoiser_config else section


def _check_quantization_config(settings: Settings, index: TensorIndex) -> None:
    config = settings.get("quantization_config")
    if not config or all(ref.format.is_float and not ref.format.is_fp8 for ref in index.values()):
        return  # a dequantized copy may keep its source's configuration
    method = str(config.get("quant_method", "bitsandbytes"))  # its oldest configurations have no such key
    if not SUPPORTED_QUANT_METHODS.fullmatch(method):
        raise ModelLoadError(f"its quantization_config sets quant_method to {method!r}, which is not supported")
    if config.get("transform_config"):
        raise ModelLoadError("its quantization_config has a transform_config, which is not supported")


def read_part(role: NetworkRole, source: Checkpoint) -> ModelPart:
    """Return the network of `role` in `source`, with its inferred config. `validate_part` checks its tensors."""
    prefix, config_class = find_role_prefix(role, source) or "", role.config_class
    index, subject = select_tensors(prefix, source), f"{source.path}: its {config_class.title}"
    settings = _select_settings(role, source, prefix)
    if model := find_unsupported_model({name: ref.shape for name, ref in index.items()}, settings, source.name):
        raise VariantError(describe_unsupported(source, model))
    tensors = config_class.get_key_map(index).apply(index)
    # Checked before any shape is used, since packing changes shapes.
    for piece in (piece for tensor in tensors.values() for piece in tensor.pieces if not piece.format.is_readable):
        raise ModelLoadError(
            f"{subject} is quantized as {piece.format.name} (see {piece.name}), which is not supported"
        )
    try:
        _check_quantization_config(settings, index)
        shapes = {name: tensor.shape for name, tensor in tensors.items()}
        config = config_class.infer_config(shapes, {**settings, **config_class.infer_settings(index)})
        max_tensor_count = len(tensors) + MAX_MISSING_TENSORS
        if sum(1 for _ in islice(config.iter_tensor_shapes(), max_tensor_count + 1)) > max_tensor_count:
            raise ModelLoadError("its sizes imply far more tensors than it has")
    except (SdcliError, LookupError, ValueError, TypeError, AttributeError, ZeroDivisionError) as error:
        error_message = (
            f"lacks the tensor {error.args[0]}" if isinstance(error, KeyError) else f"cannot be used: {error}"
        )
        if role.component != ComponentName.DIFFUSION and not prefix:  # most likely another model's
            error_message += f". It is {describe_checkpoint(source)}; {role.flag} needs this model's own"
        raise ModelLoadError(f"{subject} {error_message}") from error
    return ModelPart(role, config, tensors, settings, source)


def _is_reshapable(stored: Shape, expected: Shape) -> bool:
    """Return whether the `stored` shape is a known alternative layout of `expected`.

    Files add or omit dimensions of size 1, store a patch embedding as a convolution, or fold five dimensions into four.
    """
    if len(stored) == 4 and len(expected) in (2, 3, 5) and math.prod(stored) == math.prod(expected):
        # The output channels are folded with the input channels, which a patch embedding's matrix does not separate.
        if len(expected) == 2:
            is_folded = stored[0] % expected[0] == 0
        else:
            is_folded = stored[0] in (expected[0] * expected[1], expected[0] * 3)
        if is_folded:
            return True
    stored, expected = (tuple(size for size in shape if size != 1) for shape in (stored, expected))
    return expected in (stored, (*stored[:1], math.prod(stored[1:])))


def _has_decodable_values(ref: TensorRef) -> bool:
    return ref.format.is_float or ref.format.is_packed or (ref.format.name == "I8" and ref.scales is not None)


def validate_part(part: ModelPart) -> ModelPart:
    """Return `part` with only the tensors that its config lists, in the listed shapes. Raises ModelLoadError."""
    expected, subject = dict(part.config.iter_tensor_shapes()), f"{part.source.path}: its {part.config.title}"
    unknown = part.tensors.keys() - expected.keys()
    if modifiers := set(filter(WEIGHT_MODIFIERS.search, unknown)):
        raise ModelLoadError(
            f"{subject} is quantized or patched in a way that is not supported: see {summarize_names(modifiers)}"
        )
    if missing := expected.keys() - part.tensors.keys():
        raise ModelLoadError(f"{subject} lacks the tensor {summarize_names(missing)}; the file is incomplete")
    if unknown:
        log.warning("%s does not use %s; ignoring it, as sd-cli does", subject, summarize_names(unknown))
    tensors = {}
    for name, shape in expected.items():
        tensor = part.tensors[name]
        for piece in (piece for piece in tensor.pieces if not _has_decodable_values(piece)):
            raise ModelLoadError(f"{subject} is quantized ({name} is {piece.format.name}), which is not supported")
        if tensor.shape != shape and not _is_reshapable(tensor.shape, shape):
            raise ModelLoadError(f"{subject} has {name} of shape {list(tensor.shape)}, not {list(shape)}")
        tensors[name] = tensor if tensor.shape == shape else tensor.reshape(shape)
    return replace(part, tensors=tensors)

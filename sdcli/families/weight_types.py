"""--type and --tensor-type-rules: the storage format of each weight, by sd-cli's rules."""

import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace

from sdcli.checkpoints.formats import FORMATS, Format
from sdcli.checkpoints.tensors import Shape, TensorRef
from sdcli.options.models import ModelOptions
from sdcli.specs.layer_kinds import MODULATION, is_token_projection
from sdcli.specs.model_part import DENOISER_COMPONENTS, ComponentName, ModelPart

log = logging.getLogger(__name__)

PROTECTED_WEIGHTS = re.compile(
    r"(img_in|txt_in|time_in|vector_in|guidance_in|final_layer|[xty]_embedder|context_embedder|time_embed|label_emb)\."
    r"|pos_embed|embedding"
)
MIN_MODULATION_BITS = 4


class WeightTypeSelector:
    """Selects the storage format of each weight, and tracks the rules that have not matched any."""

    def __init__(self, options: ModelOptions, parts: Mapping[str, ModelPart]) -> None:
        self.options = options
        self.unused_patterns = {pattern for pattern, _ in options.tensor_type_rules}
        self.has_denoiser = any(part.role.component in DENOISER_COMPONENTS for part in parts.values())

    def select_format(
        self, ref: TensorRef, name: str, part: ModelPart | None, aliases: Sequence[str] = (), output_shape: Shape = ()
    ) -> Format | None:
        """Return the format for the tensor `ref` with the canonical `name`, or None to keep its stored format.

        A conversion passes the names that it will write as `aliases`, and the shape as `output_shape`.
        """
        if len(ref.shape) < 2 or PROTECTED_WEIGHTS.search(name):
            return None
        names = list(aliases)
        if part:
            names += [part.role.prefixes[0] + ref.name, part.role.prefixes[0] + name]
        rules = (rule for rule in self.options.tensor_type_rules if any(map(rule[0].search, names)))
        pattern, requested_type = next(rules, (None, self.options.type))
        if requested_type is None:
            return None
        target = FORMATS[requested_type.upper()]
        shape = ref.shape if target.is_orbit else output_shape or ref.shape
        if shape[-1] % target.block_values:
            return None
        if target.is_orbit or target.is_fp8:  # their scales are named after the weight
            if len(ref.shape) > 2 or not (aliases[0] if aliases else ref.name).endswith(".weight"):
                return None
            if part and (re.match(part.config.lookup_table_pattern, name) or part.role.component == ComponentName.VAE):
                return None
        if target.is_orbit:
            if not part or not is_token_projection(part, name):
                return None
            if not pattern and self.has_denoiser and part.role.component not in DENOISER_COMPONENTS:
                return None
            if not pattern and MODULATION.search(name):
                target = FORMATS[f"ORBIT_W{max(target.block_bytes, MIN_MODULATION_BITS)}A16"]
        self.unused_patterns.discard(pattern)
        return target

    def warn_unused_rules(self) -> None:
        for pattern in self.unused_patterns:
            log.warning("--tensor-type-rules: '%s' matches no weight that can take its type", pattern.pattern)


def apply_weight_types(parts: Mapping[str, ModelPart], options: ModelOptions) -> Mapping[str, ModelPart]:
    """Return `parts` with the target format of every tensor set according to `options`."""
    if not options.type and not options.tensor_type_rules:
        return parts
    selector, updated_parts = WeightTypeSelector(options, parts), {}
    for role_name, part in parts.items():
        tensors = {}
        for name, tensor in part.tensors.items():
            pieces = tuple(replace(ref, target_format=selector.select_format(ref, name, part)) for ref in tensor.pieces)
            tensors[name] = replace(tensor, pieces=pieces)
        updated_parts[role_name] = replace(part, tensors=tensors)
    selector.warn_unused_rules()
    return updated_parts

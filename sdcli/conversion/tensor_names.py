"""The tensor names in the output file."""

import re
from collections.abc import Collection, Iterator
from functools import reduce

from sdcli.checkpoints.tensors import FusedTensor
from sdcli.networks.autoencoder_kl.config import VaeConfig
from sdcli.networks.clip.config import ClipConfig
from sdcli.networks.mmdit.config import MMDiTConfig
from sdcli.networks.unet.config import UNetConfig
from sdcli.specs.model_part import ModelPart, NetworkRole

# Maps the MMDiT's internal names to those of Stability AI's SD3 checkpoints.
SD3_RENAME_RULES = (
    (r"^img_in", "x_embedder.proj"),
    (r"^txt_in", "context_embedder"),
    (r"^time_in", "t_embedder"),
    (r"^vector_in", "y_embedder"),
    (r"in_layer", "mlp.0"),
    (r"out_layer", "mlp.2"),
    (r"double_blocks", "joint_blocks"),
    (r"_mod\.lin", "_adaLN_modulation.1"),
    (r"_mlp\.0", "_mlp.fc1"),
    (r"_mlp\.2", "_mlp.fc2"),
    (r"\.img_", ".x_block."),
    (r"\.txt_", ".context_block."),
    (r"norm\.(.)\w+_norm", r"ln_\1"),
)


def get_default_prefix(role: NetworkRole, names: Collection[str]) -> str:
    """Return the prefix for a network whose tensor `names` have none.

    sd-cli expects OpenCLIP's names, and no others, under `model.`.
    """
    if role.component == "vae":
        return "vae."
    is_open_clip = "positional_embedding" in names
    matching_prefixes = (prefix for prefix in role.prefixes if prefix and prefix.endswith(".model.") == is_open_clip)
    return next(matching_prefixes, role.prefixes[0])


def can_rename_tensors(part: ModelPart) -> bool:
    """Return whether `--convert-name` applies to `part`.

    The other networks have one naming convention, or several that sd-cli reads equally.
    """
    config = part.config
    if type(config) is MMDiTConfig:
        return not config.has_text_norm
    return type(config) in (UNetConfig, ClipConfig) or (type(config) is VaeConfig and bool(config.norm_num_groups))


def iter_renamed_tensors(part: ModelPart) -> Iterator[tuple[str, str, FusedTensor]]:
    """Yield sd-cli's (upstream) name, the internal name and the tensor, with fused projections split."""
    config = part.config
    for internal_name, tensor in part.tensors.items():
        if isinstance(config, MMDiTConfig):
            rules = SD3_RENAME_RULES if config.pos_embed_size else ((r"(_norm|norms\.\d+)\.weight", r"\1.scale"),)
            yield reduce(lambda name, rule: re.sub(rule[0], rule[1], name), rules, internal_name), internal_name, tensor
            continue
        name = (
            f"text_model.{internal_name}"
            if isinstance(config, ClipConfig) and "text_projection" not in internal_name
            else internal_name
        )
        if not (fused_match := re.search("q?kv", name)):
            yield name, internal_name, tensor
            continue
        row_count = tensor.shape[0] // len(fused_match[0])
        for index, letter in enumerate(fused_match[0]):
            yield (
                name.replace(fused_match[0], letter),
                internal_name,
                tensor.slice_rows(index * row_count, (index + 1) * row_count),
            )

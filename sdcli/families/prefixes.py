"""Locates a network among the tensor names of a checkpoint."""

import re
from collections.abc import Iterator

from sdcli.checkpoints.tensors import Checkpoint, TensorIndex
from sdcli.specs.model_part import DENOISER_PREFIXES, NetworkRole

# Training state, markers and vocabularies.
NON_NETWORK_TENSORS = re.compile(
    r"^(model_ema\.|betas$|(sqrt_|log_)?\w*alphas_cumprod|posterior_|logvar$|lvlb_weights$|scale_factor$|denoiser\.sigmas$"
    r"|v_pred$|ztsnr$|edm_vpred\.|edm_(mean|std)$)"
    r"|(\.position_ids|logit_scale|__index_timestep_zero__|(tekken|spiece)_model|tokenizer_json|comfy_attention\.config)$"
)
# Further prefixes that sd-cli or ComfyUI accepts. They are ambiguous, so one applies only if the tensors under it have
# the network's signature.
DENOISER_ALIASES = ("unet.", "transformer.", "diffusion.", "net.", "model.", "model.model.")
# By role name. `cond_stage_model.1.` is what sd-cli's `--convert-name` writes for a second CLIP.
ROLE_ALIASES = {
    "clip_l": (
        *("te.", "te1.", "clip_l.", "clip_l.transformer."),
        *("cond_stage_model.transformer.", "conditioner.embedders.0.open_clip.model."),
    ),
    "clip_g": (
        *("te.1.", "te.2.", "te2.", "text_encoder.2.", "clip_g.", "clip_g.transformer."),
        *("cond_stage_model.1.transformer.", "cond_stage_model.1.model."),
    ),
    "t5xxl": ("te3.", "t5xxl.transformer."),
    "clip_vision": ("cond_stage_model.transformer.", "cond_stage_model.model."),
    "taesd": ("tae.",),
}


def _iterate_names(prefix: str, source: Checkpoint) -> Iterator[str]:
    return (name for name in source.tensors if name.startswith(prefix) and not NON_NETWORK_TENSORS.search(name))


def select_tensors(prefix: str, source: Checkpoint) -> TensorIndex:
    """Return the network tensors of `source` under `prefix`, with the prefix removed from their names."""
    return {name.removeprefix(prefix): source.tensors[name] for name in _iterate_names(prefix, source)}


def find_role_prefix(role: NetworkRole, source: Checkpoint) -> str | None:
    """Return the prefix under which `source` stores the network of `role`, or None if it uses none of them."""
    prefixes = [prefix for prefix in (*role.prefixes, f"{role.subdirectory}.") if any(_iterate_names(prefix, source))]
    if not any(prefixes) and (alias := _find_prefix_alias(role, source)):
        return alias
    if len(prefixes) > 1:  # a merged file can contain stray tensors of another network under a second prefix
        for prefix in prefixes:
            if role.config_class.matches_tensor_names(select_tensors(prefix, source)):
                return prefix
    return prefixes[0] if prefixes else None


def _find_prefix_alias(role: NetworkRole, source: Checkpoint) -> str | None:
    aliases = DENOISER_ALIASES if DENOISER_PREFIXES[0] in role.prefixes else ROLE_ALIASES.get(role.name, ())
    candidates = [name for name in source.tensors if name.startswith(aliases)]
    if not candidates:
        return None
    for alias in aliases:
        if role.config_class.matches_tensor_names(
            name.removeprefix(alias) for name in candidates if name.startswith(alias)
        ):
            return alias
    return None


def contains_network(role: NetworkRole, source: Checkpoint) -> bool:
    """Return whether `source` has the signature tensors of the network of `role`."""
    prefix = find_role_prefix(role, source) or ""
    return role.config_class.matches_tensor_names(
        name.removeprefix(prefix) for name in source.tensors if name.startswith(prefix)
    )

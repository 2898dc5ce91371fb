"""Reads the transformers or llama.cpp configuration of a decoder-only language model."""

from typing import Any

from sdcli.checkpoints.tensors import Settings
from sdcli.errors import ModelLoadError
from sdcli.specs.network_config import require_settings

MIN_SLIDING_WINDOW = 32768  # a prompt is always shorter, so a window of this many tokens masks nothing
SUPPORTED_SETTINGS = {
    "hidden_act": ("silu",),
    "rope_type": ("default", "mrope", "none", None),
    "type": ("default", "mrope", None),  # the older name of rope_type
    "factor": (None, 0, 1),
    "partial_rotary_factor": (None, 1),
    "is_causal": (True,),
    "use_bidirectional_attention": (None, False),
    "attention_multiplier": (None, 0),
    "attn_logit_softcapping": (None, 0),
    "embedding_multiplier": (None, 0, 1),
    "residual_multiplier": (None, 0, 1),
    "mlp_bias": (None, False),
}


def flatten_language_settings(settings: Settings) -> dict[str, Any]:
    """Return `settings` with the keys of `text_config`, `rope_parameters` and `rope_scaling` at the top level."""
    flattened = {**settings, **(settings.get("text_config") or {})}
    return flattened | (flattened.get("rope_parameters") or {}) | (flattened.get("rope_scaling") or {})


def check_language_settings(settings: Settings, head_dim: int, num_kv_heads: int) -> None:
    """Reject flattened `settings` that change the computation or contradict `head_dim` or `num_kv_heads`."""
    require_settings(settings, SUPPORTED_SETTINGS)
    require_settings(settings, {"head_dim": (None, head_dim), "rotary_dim": (None, head_dim)})
    require_settings(settings, {"num_key_value_heads": (None, num_kv_heads)})
    sliding_window = settings.get("sliding_window") if settings.get("use_sliding_window", True) else None
    if sliding_window and sliding_window < MIN_SLIDING_WINDOW:
        raise ModelLoadError(f"its configuration sets sliding_window to {sliding_window!r}, which is not supported")

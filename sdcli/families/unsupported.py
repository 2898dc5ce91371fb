"""Detection of unsupported networks, so that they are not loaded as a similar supported architecture."""

import re
from bisect import bisect_left
from collections.abc import Mapping
from typing import NamedTuple

from sdcli.checkpoints.tensors import Checkpoint, Settings
from sdcli.families import unsupported_signatures
from sdcli.families.unsupported_signatures import Dimension, Signature
from sdcli.specs.checkpoint_signature import CheckpointSignature
from sdcli.specs.network_config import Shapes

SIGNATURES_BY_KIND: Mapping[str, Mapping[str, Signature]] = {
    "diffusion": unsupported_signatures.DENOISERS,
    "controlnet": unsupported_signatures.CONTROL_NETS,
    "text_encoder": unsupported_signatures.TEXT_ENCODERS,
    "vae": unsupported_signatures.VAES,
}
NETWORK_PREFIX = re.compile(r"(?:(?:model|diffusion_model|transformer|unet|net|wan)\.)*")
DENOISER_CLASS = re.compile(r"\w+(Transformer[23]DModel|UNet\w*Model)|UNet\w+Model")
KNOWN_DENOISER_CLASS = re.compile(
    r"(UNet2DCondition|(SD3|Flux2?|Chroma|QwenImage|LongCatImage|ZImage)Transformer2D|(Wan(VACE)?|LTX2Video)Transformer3D)"
    r"Model$"
)
# ComfyUI's keys in a header's `config` that select another network for the same tensors.
DENOISERS_BY_SETTING = {
    ("image_model", "ming_image"): "Ming-Image",
    ("model_type", "flow_rvs"): "FlowRVS",
    ("causal_ar", True): "causal autoregressive Wan",
}
MING_NAME = re.compile(r"(?<![a-z])ming(image|(?![a-z]))", re.IGNORECASE)
QWEN3_VL_NAME = re.compile(r"qwen[-_ .]?3[-_ .]?vl", re.IGNORECASE)
QWEN3_NORM_NAMES = "layers.0.self_attn.q_norm.|blk.0.attn_q_norm."


class UnsupportedModel(NamedTuple):
    kind: str  # a key of SIGNATURES_BY_KIND
    identifier: str
    title: str


class TensorTable:
    """Prefix queries over tensor names, by binary search because every model is checked before it loads."""

    def __init__(self, shapes: Shapes) -> None:
        self.shapes = {NETWORK_PREFIX.sub("", name, count=1): shape for name, shape in shapes.items()}
        self.names = sorted(self.shapes)

    def has_marker(self, marker: str) -> bool:
        for prefix in filter(None, marker.split("|")):
            index = bisect_left(self.names, prefix)
            if index < len(self.names) and self.names[index].startswith(prefix):
                return True
        return False

    def has_dimension(self, dimension: Dimension) -> bool:
        shapes = (self.shapes.get(name, ()) for name in dimension.tensor_name.split("|"))
        return any(shape[dimension.axis :][:1] == (dimension.size,) for shape in shapes)

    def matches_signature(self, signature: Signature) -> bool:
        return (
            all(map(self.has_marker, signature.markers))
            and not self.has_marker(signature.excluded_marker)
            and all(map(self.has_dimension, signature.dimensions))
        )


def find_unsupported_model(shapes: Shapes, settings: Settings, file_name: str = "") -> UnsupportedModel | None:
    """Return the unsupported model that `shapes` and `settings` identify, if any.

    Both describe one network, or `shapes` covers a whole checkpoint and `settings` configures its denoiser.
    """
    table = TensorTable(shapes)
    for kind, signatures in SIGNATURES_BY_KIND.items():
        for identifier, signature in signatures.items():
            if table.matches_signature(signature):
                return UnsupportedModel(kind, identifier, signature.title)
    if _is_qwen3_vl(table, settings, file_name):
        return UnsupportedModel("text_encoder", "qwen3-vl", unsupported_signatures.TEXT_ENCODERS["qwen3-vl"].title)
    if title := _find_declared_denoiser(table, settings, file_name):
        return UnsupportedModel("diffusion", re.sub(r"\W+", "-", title.lower()), title)
    return None


def match_unsupported_lora(signature: CheckpointSignature) -> str | None:
    """Return the identifier of the unsupported family that the LoRA `signature` is for, if there is one."""
    patterns = unsupported_signatures.LORA_PATTERNS
    return next((identifier for identifier, pattern in patterns.items() if signature.has_tensor(pattern)), None)


def get_main_settings(source: Checkpoint) -> Settings:
    """Return the denoiser's configuration, or that of the file's only network."""
    sections = ["transformer", "unet", ""]
    if not any(name.startswith(("transformer.", "unet.", "model.diffusion_model.")) for name in source.tensors):
        sections.append("text_encoder")
    return next((source.settings[section] for section in sections if source.settings.get(section)), {})


def _is_qwen3_vl(table: TensorTable, settings: Settings, file_name: str) -> bool:
    """Detect Qwen3-VL, which without its vision encoder has the tensors of Qwen3 but a different RoPE base."""
    if table.has_marker("language_model.layers.0.self_attn.q_norm.") and not table.has_marker(
        "language_model.layers.0.post_feedforward_layernorm."  # Gemma
    ):
        return True
    if not table.has_marker(QWEN3_NORM_NAMES):
        return False
    return bool(QWEN3_VL_NAME.search(str(settings.get("model_type") or file_name)))


def _find_declared_denoiser(table: TensorTable, settings: Settings, file_name: str) -> str | None:
    # Ming-Image has Z-Image's tensors except for the padding tokens, which some Z-Image files omit too.
    if MING_NAME.search(file_name) and table.has_marker("cap_embedder.") and not table.has_marker("x_pad_token"):
        return unsupported_signatures.DENOISERS["ming-image"].title
    for (key, value), title in DENOISERS_BY_SETTING.items():
        if settings.get(key) == value:
            return title
    class_name = str(settings.get("_class_name"))
    return class_name if DENOISER_CLASS.fullmatch(class_name) and not KNOWN_DENOISER_CLASS.search(class_name) else None

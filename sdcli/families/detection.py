"""Identifies a model file from its tensor names and shapes, including files that sdcli cannot run."""

import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from sdcli.checkpoints.tensors import Checkpoint, Settings, Shape, TensorIndex
from sdcli.families import unsupported_ltx2, unsupported_signatures
from sdcli.families.registry import FAMILIES
from sdcli.families.unsupported import (
    UnsupportedModel,
    find_unsupported_model,
    get_main_settings,
    match_unsupported_lora,
)
from sdcli.specs.checkpoint_signature import CheckpointSignature
from sdcli.specs.family_spec import FamilySpec, VaeFormat
from sdcli.specs.network_config import Shapes


class TextEncoderInfo(NamedTuple):
    variant: str
    flag: str
    unsupported_family: str | None = None  # a family that uses it but has no spec


FAMILY_TITLES = {
    **{family.name: family.shared_title or family.title for family in FAMILIES},
    unsupported_ltx2.NAME: unsupported_ltx2.TITLE,
    **{identifier: signature.title for identifier, signature in unsupported_signatures.DENOISERS.items()},
}
VIDEO_FAMILIES = {unsupported_ltx2.NAME, *(family.name for family in FAMILIES if family.generates_video)}
FAMILIES_BY_EMBEDDING_DIM = {size: family.name for family in FAMILIES for size in family.embedding_dims}
KIND_TITLES = {
    "checkpoint": "checkpoint",
    "diffusion": "denoiser",
    "text_encoder": "text encoder",
    "vae": "VAE",
    "lora": "LoRA",
    "controlnet": "ControlNet",
    "embedding": "embedding",
    "upscaler": "upscaler",
    "other": "part",
}
# The published text encoders, by the shape of their token embedding.
TEXT_ENCODERS: dict[Shape, TextEncoderInfo] = {
    (49408, 768): TextEncoderInfo("clip_l", "--clip_l"),
    (49408, 1024): TextEncoderInfo("clip_h", "--clip_l"),
    (49408, 1280): TextEncoderInfo("clip_g", "--clip_g"),
    (32128, 4096): TextEncoderInfo("t5xxl", "--t5xxl"),
    (256384, 4096): TextEncoderInfo("umt5xxl", "--t5xxl"),
    (151936, 2560): TextEncoderInfo("qwen3-4b", "--llm"),
    (151936, 4096): TextEncoderInfo("qwen3-8b", "--llm"),
    (151936, 1024): TextEncoderInfo("qwen3-0.6b", "--llm", "anima"),
    (131072, 3072): TextEncoderInfo("ministral3-3b", "--llm", "ernie-image"),
    (152064, 3584): TextEncoderInfo("qwen2.5-vl-7b", "--llm"),
    (131072, 5120): TextEncoderInfo("mistral-small", "--llm"),
    (262208, 3840): TextEncoderInfo("gemma3-12b", "--llm", unsupported_ltx2.NAME),
}
TEXT_ENCODER_FLAGS = {encoder.variant: encoder.flag for encoder in TEXT_ENCODERS.values()}
CLIP_G_HIDDEN_SIZE = 1280
COMPONENT_PREFIXES = {
    "vae": r"first_stage_model\.|vae\.",
    "te": r"cond_stage_model\.|conditioner\.|text_encoder(s|_\d)?\.|te\d?\.|clip_[lg]\.",
    "other": r"model_ema\.|audio_vae\.|vocoder\.|edm_|[^.]*(alphas|betas|posterior|logvar|lvlb|v_pred|ztsnr)[^.]*$",
}
COMPONENT_PATTERN = re.compile("|".join(f"(?P<{name}>{pattern})" for name, pattern in COMPONENT_PREFIXES.items()))
ADAPTER_PATTERNS = {
    "loha": r"hada_w1_a",
    "lokr": r"lokr_w1",
    "dora": r"dora_scale",
    "lora": r"lora_(up|down|A|B|linear)",
}
TOKEN_EMBEDDING_PATTERN = r"(token_embedding|embed_tokens|shared|token_embd)_weight$"


@dataclass(frozen=True)
class CheckpointIdentity:
    kind: str  # a key of KIND_TITLES
    families: list[str]  # the names of the families that it may belong to
    variant: str | None = None
    flag: str | None = None  # the flag that accepts the file
    missing: list[str] = field(default_factory=list)  # the flags of the required parts that it lacks
    components: Mapping[str, list[str]] = field(default_factory=dict)  # tensor names by component
    unsupported_title: str | None = None  # set if it is a known network that sdcli does not run

    @property
    def family(self) -> str | None:
        return self.families[0] if len(self.families) == 1 else None

    @property
    def description(self) -> str:
        if self.unsupported_title and self.kind == "text_encoder":
            return f"a text encoder ({self.unsupported_title})"
        if self.unsupported_title:
            return f"a {KIND_TITLES[self.kind]} for {self.unsupported_title}"
        if self.kind == "other" and not self.families:
            return "not a model that sdcli recognises"
        noun = KIND_TITLES[self.kind] + (f" ({self.variant})" if self.variant not in (None, self.kind) else "")
        article = "an" if noun[0] in "eu" else "a"
        titles = ", ".join(FAMILY_TITLES[family] for family in self.families)
        return f"{article} {noun} for {titles}" if titles else f"{article} {noun}"


class DenoiserMatch(NamedTuple):
    families: list[str]
    variant: str | None = None
    required_flags: tuple[str, ...] = ()


def match_families(signature: CheckpointSignature, candidates: Iterable[FamilySpec] = FAMILIES) -> list[FamilySpec]:
    """Return the `candidates` that match `signature`. More than one means that the file is ambiguous."""
    return [family for family in candidates if family.match_checkpoint(signature)]


def list_vae_families(vae_format: VaeFormat) -> list[str]:
    """Return the names of the families whose VAE has `vae_format`."""
    if vae_format in unsupported_ltx2.VAE_FORMATS:
        return [unsupported_ltx2.NAME]
    return _list_names(family for family in FAMILIES if vae_format in family.vae_formats)


def identify_checkpoint(source: Checkpoint) -> CheckpointIdentity:
    return identify_tensors(get_tensor_shapes(source.tensors), get_main_settings(source), source.name)


def get_tensor_shapes(index: TensorIndex) -> Shapes:
    return {name: ref.shape for name, ref in index.items()}


def find_unsupported_source(source: Checkpoint) -> UnsupportedModel | None:
    return find_unsupported_model(get_tensor_shapes(source.tensors), get_main_settings(source), source.name)


def describe_unsupported(source: Checkpoint, model: UnsupportedModel) -> str:
    description = _identify_unsupported(model, {}).description
    return f"{source.path} is {description}, which is not supported; docs/models.md lists the models that sdcli runs"


def identify_tensors(shapes: Shapes, settings: Settings | None = None, file_name: str = "") -> CheckpointIdentity:
    """Identify the file with the tensors `shapes`. `settings` is the configuration of its main network."""
    signature, names = CheckpointSignature(shapes), list(shapes)
    for variant, pattern in ADAPTER_PATTERNS.items():
        if signature.has_tensor(pattern):
            families = _list_lora_families(signature)
            return CheckpointIdentity("lora", families, variant, "--lora-model-dir", components={"lora": names})
    if model := find_unsupported_model(shapes, settings or {}, file_name):
        return _identify_unsupported(model, shapes)
    if signature.has_tensor("input_hint_block|controlnet_"):
        families = _match_denoiser(signature).families
        return CheckpointIdentity("controlnet", families, flag="--control-net", components={"controlnet": names})
    if signature.has_tensor("rdb1_conv1|RDB1_conv1"):
        # The smaller scales apply a pixel unshuffle to their input.
        variant = {12: "esrgan-x2", 48: "esrgan-x1"}.get(signature.get_in_features("conv_first") or 0, "esrgan-x4")
        return CheckpointIdentity("upscaler", [], variant, "--upscale-model", components={"upscaler": names})
    vector_sizes = {shape[-1] for shape in shapes.values() if len(shape) in (1, 2)}
    if 0 < len(shapes) <= 2 and vector_sizes and vector_sizes <= FAMILIES_BY_EMBEDDING_DIM.keys():
        families = [FAMILIES_BY_EMBEDDING_DIM[max(vector_sizes)]]
        return CheckpointIdentity("embedding", families, flag="--embd-dir", components={"embedding": names})
    return _identify_denoiser(shapes, settings, signature) or _identify_standalone_part(signature, names)


def _list_names(families: Iterable[FamilySpec]) -> list[str]:
    return list(dict.fromkeys(family.name for family in families))


def _match_denoiser(signature: CheckpointSignature) -> DenoiserMatch:
    """Match a denoiser, or a LoRA or ControlNet for one."""
    if unsupported_ltx2.match_checkpoint(signature):
        variant = unsupported_ltx2.detect_variant(signature)
        return DenoiserMatch([unsupported_ltx2.NAME], variant, unsupported_ltx2.REQUIRED_FLAGS)
    families = match_families(signature)
    if len(families) != 1:
        return DenoiserMatch(_list_names(families))
    [family] = families
    flags = [TEXT_ENCODER_FLAGS[variant] for variant in family.text_encoder_variants]
    if family.vae_formats:
        flags.append("--vae")
    return DenoiserMatch([family.name], family.detect_variant(signature), tuple(dict.fromkeys(flags)))


def _list_lora_families(signature: CheckpointSignature) -> list[str]:
    if identifier := match_unsupported_lora(signature):
        return [identifier]
    if families := _match_denoiser(signature).families:
        return families
    # It may patch only CLIP. Trainers call CLIP-G `te2`.
    hidden_size = CLIP_G_HIDDEN_SIZE if signature.has_tensor("lora_te2") else signature.get_in_features("k_proj")
    return [FAMILIES_BY_EMBEDDING_DIM[hidden_size]] if hidden_size in FAMILIES_BY_EMBEDDING_DIM else []


def _identify_unsupported(model: UnsupportedModel, shapes: Shapes) -> CheckpointIdentity:
    if model.kind == "text_encoder":
        return CheckpointIdentity(
            model.kind, [], model.identifier, components={"te": list(shapes)}, unsupported_title=model.title
        )
    components = _split_components(shapes) if model.kind == "diffusion" else {model.kind: list(shapes)}
    return CheckpointIdentity(model.kind, [model.identifier], components=components, unsupported_title=model.title)


def _split_components(names: Collection[str]) -> dict[str, list[str]]:
    components: dict[str, list[str]] = {}
    for name in names:
        match = COMPONENT_PATTERN.match(name)
        components.setdefault(str(match.lastgroup) if match else "diffusion", []).append(name)
    return components


def _identify_denoiser(
    shapes: Shapes, settings: Settings | None, file_signature: CheckpointSignature
) -> CheckpointIdentity | None:
    """Identify a denoiser, alone or in a checkpoint with other parts. Return None if the file has no denoiser."""
    components = _split_components(shapes)

    def get_signature(component: str) -> CheckpointSignature:
        return CheckpointSignature({name: shapes[name] for name in components.get(component, ())}, settings, shapes)

    signature = get_signature("diffusion")
    families, variant, required_flags = _match_denoiser(signature)
    if not families and not signature.has_tensor(r"(input|down)_blocks_\d+_\w*attn2"):
        return None
    embedding_shapes = get_signature("te").find_shapes(TOKEN_EMBEDDING_PATTERN)
    present_flags = {TEXT_ENCODERS[shape].flag for shape in embedding_shapes if shape in TEXT_ENCODERS}
    if "vae" in components:
        present_flags.add("--vae")
    bundled_patterns = unsupported_ltx2.BUNDLED_PART_PATTERNS
    present_flags.update(flag for flag, pattern in bundled_patterns.items() if file_signature.has_tensor(pattern))
    missing_flags = [flag for flag in required_flags if flag not in present_flags]
    is_checkpoint = "te" in components or "vae" in components or (len(families) == 1 and not required_flags)
    kind, flag = ("checkpoint", "--model") if is_checkpoint else ("diffusion", "--diffusion-model")
    return CheckpointIdentity(kind, families, variant, flag, missing_flags, components)


def _identify_standalone_part(signature: CheckpointSignature, names: list[str]) -> CheckpointIdentity:
    if decoder_input_shapes := signature.find_shapes(r"decoder_(conv_in(_conv)?|conv1)_weight$"):
        shape = decoder_input_shapes[0]
        channels = shape[1] if len(shape) > 1 else 0
        is_audio = channels == unsupported_ltx2.AUDIO_VAE_CHANNELS
        variant, flag = ("audio", "--audio-vae") if is_audio else (f"{channels}-channel", "--vae")
        families = list_vae_families(VaeFormat(channels, is_temporal=len(shape) == 5))
        return CheckpointIdentity("vae", families, variant, flag, components={"vae": names})
    if embedding_shapes := signature.find_shapes(TOKEN_EMBEDDING_PATTERN):
        encoder = TEXT_ENCODERS.get(embedding_shapes[0])
        if encoder is None:
            return CheckpointIdentity("text_encoder", [], components={"te": names})
        families = _list_encoder_families(encoder.variant)
        if encoder.unsupported_family:
            families.append(encoder.unsupported_family)
        return CheckpointIdentity("text_encoder", families, encoder.variant, encoder.flag, components={"te": names})
    if signature.has_tensor("^v_blk_0_ffn_gate"):
        families = _list_encoder_families("qwen2.5-vl-7b")
        return CheckpointIdentity("other", families, "vision tower", "--llm_vision", components={"te": names})
    for network in unsupported_ltx2.AUXILIARY_NETWORKS:
        if signature.has_tensor(network.pattern):
            families = [unsupported_ltx2.NAME]
            return CheckpointIdentity("other", families, network.variant, network.flag, components={"other": names})
    return CheckpointIdentity("other", [], components={"other": names})


def _list_encoder_families(variant: str) -> list[str]:
    return _list_names(family for family in FAMILIES if variant in family.text_encoder_variants)

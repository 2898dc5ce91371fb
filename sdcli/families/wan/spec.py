"""Wan 2.1 and 2.2, with their upstream defaults."""

import re
from dataclasses import replace
from typing import ClassVar, Literal, NamedTuple

from sdcli.errors import ModelLoadError
from sdcli.families.flow_schedule import apply_flow_config
from sdcli.families.flow_spec import FLOW_PREDICTIONS, describe_autoencoder, make_constant_shift, make_euler_sampling
from sdcli.families.latent_config import apply_latent_statistics
from sdcli.families.name_hints import get_name_hints
from sdcli.families.prefixes import find_role_prefix
from sdcli.families.roles import CLIP_VISION, T5, VAE
from sdcli.families.wan import negative_prompts
from sdcli.families.wan.config import Umt5Config, WanConfig
from sdcli.families.wan.experts import find_expert_mismatch
from sdcli.families.wan.latent_space import (
    WAN21_PROJECTION,
    WAN22_MEAN,
    WAN22_PROJECTION,
    WAN22_STD,
    WAN_MEAN,
    WAN_STD,
)
from sdcli.media.header import Size
from sdcli.networks.clip_vision.config import ClipVisionConfig
from sdcli.networks.wan_vae.config import WanVaeConfig
from sdcli.options.models import ModelOptions
from sdcli.options.sampling_settings import SamplingSettings
from sdcli.options.speed import TeaCachePolynomial
from sdcli.options.video import VideoSettings
from sdcli.specs.checkpoint_signature import CheckpointSignature
from sdcli.specs.family_spec import FamilySpec, ModelParts, VaeFormat, describe_unsupported_channels
from sdcli.specs.latent_format import LatentFormat
from sdcli.specs.model_part import DENOISER_PREFIXES, ComponentName, ModelPart, NetworkRole, RoleName
from sdcli.specs.traits import Capabilities, GenerationDefaults, ModelTraits, TextEncoding

STATISTICS_BY_CHANNELS = {16: (WAN_MEAN, WAN_STD), 48: (WAN22_MEAN, WAN22_STD)}
UMT5_VOCABULARY_SIZE = 256300
UMT5_TOKENIZER_BYTES = 224 << 20
DEFAULT_MAX_TOKENS = 512
SD_CLI_SHIFT = 5
MAX_480P_HIDDEN_SIZE = 1536
SIZE_480P, SIZE_720P = (832, 480), (1280, 720)

# A diffusers directory has the high-noise expert in transformer/ and the low-noise expert in transformer_2/.
LOW_NOISE_PREFIX = "transformer_2."
DENOISER = NetworkRole(
    RoleName.DIFFUSION_MODEL,
    ComponentName.DIFFUSION,
    WanConfig,
    "transformer",
    (*DENOISER_PREFIXES, LOW_NOISE_PREFIX),
    overflows_f16=True,
)
HIGH_NOISE = replace(
    DENOISER,
    name=RoleName.HIGH_NOISE_DIFFUSION_MODEL,
    component=ComponentName.HIGH_NOISE,
    subdirectory="high_noise_model",
    prefixes=("model.high_noise_diffusion_model.",),
    optional=True,
    standalone_layout=DENOISER,
)
UMT5 = replace(
    T5,
    config_class=Umt5Config,
    subdirectory="text_encoder",
    prefixes=(*T5.prefixes, "text_encoders.umt5xxl.transformer."),
)
COMMON_COMPANION_ROLES = (CLIP_VISION, UMT5, replace(VAE, config_class=WanVaeConfig))


class WanVariant(NamedTuple):
    name: str
    conditioning: Literal["text", "frames", "start", "control"]
    size: Size = SIZE_720P
    steps: int = 50
    cfg_scale: float = 5
    shift: float = 5
    frame_count: int = 81
    fps: int = 16
    expert_boundary: float = 0.875
    high_noise_cfg_scale: float | None = None  # set if it has two experts
    negative_prompt: str = negative_prompts.WAN


def _select_variant(parts: ModelParts) -> WanVariant:
    denoiser = parts[DENOISER.name]
    config, name_hints = denoiser.get_config(WanConfig), get_name_hints(denoiser)
    size = SIZE_480P if config.hidden_size <= MAX_480P_HIDDEN_SIZE or "480" in name_hints else SIZE_720P
    if config.vace_layers:
        return WanVariant("VACE", "control", size, shift=16)
    if parts[VAE.name].get_config(WanVaeConfig).has_shortcuts:
        return WanVariant("2.2 TI2V", "start", (1280, 704), frame_count=121, fps=24)
    if config.num_image_positions:
        return WanVariant("2.1 FLF2V", "frames", size, shift=16, negative_prompt=negative_prompts.WAN21_FLF2V)
    if config.image_dim:
        shift = 3 if size == SIZE_480P else 5
        return WanVariant("2.1 I2V", "frames", size, steps=40, shift=shift, negative_prompt=negative_prompts.WAN21_I2V)
    if config.in_channels != config.out_channels:
        return WanVariant(
            "2.2 I2V", "frames", size, steps=40, cfg_scale=3.5, expert_boundary=0.9, high_noise_cfg_scale=3.5
        )
    if HIGH_NOISE.name in parts or re.search(r"a14b|(low|high).?noise", name_hints):
        return WanVariant("2.2 T2V", "text", size, steps=40, cfg_scale=3, shift=12, high_noise_cfg_scale=4)
    return WanVariant("2.1 T2V", "text", size)


def _make_video_defaults(variant: WanVariant, parts: ModelParts, sampling: SamplingSettings) -> VideoSettings:
    denoiser = parts[DENOISER.name]
    config = denoiser.get_config(WanConfig)
    high_noise_sampling = replace(sampling, cfg_scale=variant.high_noise_cfg_scale or variant.cfg_scale)
    return VideoSettings(
        conditioning_mode=variant.conditioning,
        clip_frame_count=bool(config.image_dim) + bool(config.num_image_positions),
        frame_count=variant.frame_count,
        fps=variant.fps,
        frame_stride=parts[VAE.name].get_config(WanVaeConfig).frame_stride,
        boundary=denoiser.get_positive_setting("pipeline", "boundary_ratio", variant.expert_boundary),
        high_noise=high_noise_sampling if HIGH_NOISE.name in parts else None,
    )


def _find_unsupported_reason(parts: ModelParts, frame_stride: int) -> str | None:
    denoiser = parts[DENOISER.name]
    config = denoiser.get_config(WanConfig)
    # Without transformer_2/, the high-noise expert would be used as the low-noise expert.
    is_expert_missing = HIGH_NOISE.name not in parts or find_role_prefix(DENOISER, denoiser.source) == "transformer."
    if is_expert_missing and denoiser.get_positive_setting("pipeline", "boundary_ratio", 0):
        return (
            "its directory is for two experts; it needs both transformer/ and transformer_2/, "
            "or both --diffusion-model and --high-noise-diffusion-model"
        )
    has_frame_inputs = config.in_channels == 2 * config.out_channels + frame_stride and not config.vace_layers
    if not has_frame_inputs and (config.in_channels != config.out_channels or config.image_dim):
        return describe_unsupported_channels(config.in_channels)
    if config.image_dim and CLIP_VISION.name not in parts:
        return "it encodes its first frame with CLIP; add --clip_vision"
    return None


class WanSpec(FamilySpec):
    name = "wan"
    title = "Wan"
    pipeline_path = "wan:WanPipeline"
    denoiser = DENOISER
    companion_roles = (HIGH_NOISE, *COMMON_COMPANION_ROLES)
    predictions = FLOW_PREDICTIONS
    model_arg_keys = ("text_length",)
    generates_video = True
    teacache_polynomial = TeaCachePolynomial()
    text_encoder_variants = ("umt5xxl",)
    vae_formats = (VaeFormat(16, is_temporal=True), VaeFormat(48, is_temporal=True))
    latent_means = (WAN_MEAN, WAN22_MEAN)
    preview_projections = (WAN21_PROJECTION, WAN22_PROJECTION)

    has_expert_directories: ClassVar[bool] = False

    def match_checkpoint(self, signature: CheckpointSignature) -> bool:
        is_wan = signature.has_tensor(r"blocks_\d+_cross_attn_k_(?!proj|norm)|condition_embedder_|blocks_\d+_ffn_net")
        return is_wan and signature.has_file_prefix(LOW_NOISE_PREFIX) == self.has_expert_directories

    def detect_variant(self, signature: CheckpointSignature) -> str | None:
        if signature.has_tensor("vace_blocks"):
            return "vace"
        in_channels = signature.get_dimension("patch_embedding_weight", 1)
        return {16: "t2v", 36: "i2v", 48: "ti2v"}.get(in_channels or 0)

    def list_conditional_roles(self, denoiser: ModelPart) -> tuple[NetworkRole, ...]:
        return (CLIP_VISION,) if denoiser.get_config(WanConfig).image_dim else ()

    def find_mismatch(self, part: ModelPart, denoiser: ModelPart, accepted_parts: ModelParts) -> str | None:
        config, transformer = part.config, denoiser.get_config(WanConfig)
        if isinstance(config, WanConfig):
            if config != transformer:
                return "its shapes differ from those of --diffusion-model"
            return find_expert_mismatch(denoiser, part)
        if isinstance(config, WanVaeConfig):
            actual = describe_autoencoder(not config.norm_num_groups, config.latent_channels)
            return self.describe_mismatch(actual, describe_autoencoder(True, transformer.out_channels))
        if isinstance(config, Umt5Config):
            kind = "UMT5" if config.vocab_size >= UMT5_VOCABULARY_SIZE else "T5"
            return self.describe_mismatch(f"{kind}, {config.hidden_size} wide", f"UMT5, {transformer.text_dim} wide")
        if not transformer.image_dim:
            return "only the image-to-video models of Wan 2.1 take one; remove it"
        vision = part.get_config(ClipVisionConfig)
        return self.describe_mismatch(f"{vision.hidden_size} wide", f"{transformer.image_dim} wide")

    def infer_traits(self, parts: ModelParts, options: ModelOptions) -> ModelTraits:
        denoiser, vae, variant = parts[DENOISER.name], parts[VAE.name].get_config(WanVaeConfig), _select_variant(parts)
        config = denoiser.get_config(WanConfig)
        if vae.latent_channels not in STATISTICS_BY_CHANNELS:
            raise ModelLoadError(f"{denoiser.source.path}: no Wan model has {vae.latent_channels} latent channels")
        latent = LatentFormat(
            vae.latent_channels, vae.stride, *STATISTICS_BY_CHANNELS[vae.latent_channels], samples_posterior=False
        )
        flow = make_constant_shift(variant.shift)._replace(shift=SD_CLI_SHIFT)
        sampling = make_euler_sampling(variant.steps, variant.cfg_scale, flow)
        sampling = apply_flow_config(sampling, denoiser, options.prediction)
        assumptions: tuple[str, ...] = ()
        if variant.high_noise_cfg_scale and HIGH_NOISE.name not in parts:
            assumptions = (
                "this is one of Wan 2.2's two experts; alone it runs every step, so add --high-noise-diffusion-model",
            )
        return ModelTraits(
            defaults=GenerationDefaults(size=variant.size, sampling=sampling, negative_prompt=variant.negative_prompt),
            capabilities=Capabilities(
                size_multiple=2 * vae.stride,
                video=_make_video_defaults(variant, parts, sampling),
                skippable_layer_count=config.num_layers,
                teacache_polynomial=self.teacache_polynomial,
            ),
            latent=apply_latent_statistics(latent, denoiser),
            text=TextEncoding(
                context_dim=config.text_dim,
                max_tokens=options.model_args.text_length or DEFAULT_MAX_TOKENS,
                tokenizer_bytes=UMT5_TOKENIZER_BYTES,
            ),
            prediction="flow",
            variant=variant.name,
            model_args=options.model_args,
            assumptions=assumptions,
            unsupported_reason=_find_unsupported_reason(parts, vae.frame_stride),
        )


class WanTwoDirectorySpec(WanSpec):
    """Wan 2.2 as a diffusers directory, whose transformer/ is the high-noise expert instead of the main denoiser."""

    companion_roles = (replace(HIGH_NOISE, subdirectory="transformer"), *COMMON_COMPANION_ROLES)
    has_expert_directories = True

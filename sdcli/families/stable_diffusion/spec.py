"""The UNet families: SD 1.x, SD 2.x, SDXL and its refiner."""

import math
import re
from collections.abc import Mapping
from dataclasses import replace
from typing import ClassVar

from sdcli.checkpoints.tensors import Checkpoint, Settings
from sdcli.families.latent_config import get_image_vae_config, read_scaled_latent
from sdcli.families.stable_diffusion.latent_space import (
    SD1_LATENT_SPACE,
    SD1_PROJECTION,
    SDXL_LATENT_SPACE,
    SDXL_PROJECTION,
)
from sdcli.families.stable_diffusion.markers import merge_marker_settings
from sdcli.families.stable_diffusion.schedule import FINE_TUNED_FLOWS, read_sampling, resolve_prediction
from sdcli.networks.autoencoder_kl.config import VaeConfig
from sdcli.networks.clip.config import ClipConfig
from sdcli.networks.unet.config import UNetConfig
from sdcli.options.models import ModelOptions
from sdcli.options.noise import EDM_PREDICTIONS
from sdcli.specs.checkpoint_signature import CheckpointSignature
from sdcli.specs.config_section import ConfigSection
from sdcli.specs.family_spec import FamilySpec, ModelParts, VaeFormat, describe_unsupported_channels
from sdcli.specs.latent_format import LatentSpace
from sdcli.specs.model_part import DENOISER_PREFIXES, ComponentName, ModelPart, NetworkRole, RoleName
from sdcli.specs.traits import Capabilities, ConcatConditioning, GenerationDefaults, ModelTraits, TextEncoding

UNET = NetworkRole(RoleName.DIFFUSION_MODEL, ComponentName.DIFFUSION, UNetConfig, "unet", DENOISER_PREFIXES)
VAE = NetworkRole(RoleName.VAE, ComponentName.VAE, VaeConfig, "vae", ("first_stage_model.",))
XL_VAE = replace(VAE, overflows_f16=True)

FIRST_EMBEDDER_PREFIXES = ("conditioner.embedders.0.transformer.", "conditioner.embedders.0.model.")
SD1_CLIP_PREFIX = "cond_stage_model.transformer."
SD2_CLIP_PREFIX = "cond_stage_model.model."
NAMED_CLIP_PREFIX = "text_encoders.clip_l.transformer."
# In each role, the prefix of the family's published checkpoints comes first.
CLIP_L = NetworkRole(
    RoleName.CLIP_L,
    ComponentName.TEXT_ENCODER,
    ClipConfig,
    "text_encoder",
    (SD1_CLIP_PREFIX, SD2_CLIP_PREFIX, *FIRST_EMBEDDER_PREFIXES, NAMED_CLIP_PREFIX),
)
CLIP_H = replace(CLIP_L, prefixes=(SD2_CLIP_PREFIX, *FIRST_EMBEDDER_PREFIXES, SD1_CLIP_PREFIX, NAMED_CLIP_PREFIX))
XL_CLIP_L = replace(CLIP_L, prefixes=(*FIRST_EMBEDDER_PREFIXES, NAMED_CLIP_PREFIX, SD1_CLIP_PREFIX))
CLIP_G = NetworkRole(
    RoleName.CLIP_G,
    ComponentName.TEXT_ENCODER,
    ClipConfig,
    "text_encoder_2",
    ("conditioner.embedders.1.model.", "conditioner.embedders.1.transformer.", "text_encoders.clip_g.transformer."),
)
REFINER_CLIP_G = replace(CLIP_G, prefixes=(*FIRST_EMBEDDER_PREFIXES, *CLIP_G.prefixes))

OPEN_CLIP_H_LAYERS = 24
DISTILLED_MODEL_NAME = re.compile(r"turbo|lightning|hyper|lcm|dmd", re.IGNORECASE)
VERSIONS_BY_CONTEXT_DIM = {768: "sd1", 1024: "sd2", 1280: "refiner", 2048: "sdxl"}
SIZE_EMBEDDING_KEY, DEFAULT_SIZE_EMBEDDING_DIM = "addition_time_embed_dim", 256


def _detect_version(signature: CheckpointSignature) -> str | None:
    """Return the `version` of the spec that `signature` belongs to, or None if it is no known UNet."""
    if not signature.has_tensor(r"(input|output|middle|down|up|mid)_blocks?_\w*attn2_to_k"):
        return None
    context_dim = signature.get_in_features("attn2_to_kv?") or 0
    if vector_dim := signature.get_dimension("(label_emb_0_0|add_embedding_linear_1)_weight", 1):
        # The vector is the pooled text and six embedded sizes. The refiner's has five, and its context_dim is CLIP-G's.
        size_embedding_dim = signature.settings.get(SIZE_EMBEDDING_KEY)
        if not isinstance(size_embedding_dim, int | float):  # `infer_traits` rejects an invalid value
            size_embedding_dim = DEFAULT_SIZE_EMBEDDING_DIM
        return "refiner" if vector_dim == context_dim + 5 * size_embedding_dim else "sdxl"
    version = VERSIONS_BY_CONTEXT_DIM.get(context_dim)
    is_adapter = not signature.has_tensor("(time_embed_0|time_embedding_linear_1)_weight$")
    if is_adapter or version in ("sd1", "sd2"):
        return version
    if not signature.settings:
        return None
    return "sd2" if signature.settings.get("use_linear_projection") else "sd1"


def _get_unet_setting(denoiser: ModelPart, key: str, default: float) -> float:
    return denoiser.get_positive_setting("unet" if "unet" in denoiser.source.settings else "", key, default)


class UNetFamilySpec(FamilySpec):
    denoiser = UNET
    predictions = ("eps", "v", "x0", *EDM_PREDICTIONS, *FINE_TUNED_FLOWS)
    supports_circular_padding = True
    vae_formats = (VaeFormat(4),)
    latent_space: ClassVar[LatentSpace] = SD1_LATENT_SPACE
    preview_projections = (SD1_PROJECTION,)

    version: ClassVar[str]
    default_side: ClassVar[int] = 512
    default_clip_skip: ClassVar[int] = 2

    def match_checkpoint(self, signature: CheckpointSignature) -> bool:
        return _detect_version(signature) == self.version

    def detect_variant(self, signature: CheckpointSignature) -> str | None:
        in_channels = signature.get_dimension("(input_blocks_0_0|conv_in)_weight", 1)
        if in_channels in (8, 9):
            return "inpaint" if in_channels == 9 else "pix2pix"
        has_marker = signature.has_file_tensor("v_pred") or signature.has_file_tensor("edm_vpred.sigma_max")
        return "v-prediction" if has_marker else None

    def merge_settings(self, denoiser: Checkpoint, base: Checkpoint) -> Mapping[str, Settings]:
        return merge_marker_settings(denoiser, base)

    def find_mismatch(self, part: ModelPart, denoiser: ModelPart, accepted_parts: ModelParts) -> str | None:
        unet = denoiser.get_config(UNetConfig)
        if isinstance(part.config, VaeConfig):
            actual, expected = part.config.latent_channels, unet.out_channels
            return None if actual == expected else f"it has {actual} latent channels, and {self.title} needs {expected}"
        clip = part.get_config(ClipConfig)
        if part.role.name == RoleName.CLIP_G and not clip.projection_dim:
            return f"it has no text_projection, which {self.title} needs"
        if part.role.name == RoleName.CLIP_G and clip.projection_dim != clip.hidden_size:
            return f"it projects to {clip.projection_dim} channels, and {self.title} needs {clip.hidden_size}"
        if part.role.name == RoleName.CLIP_L and unet.vector_dim:
            return (
                self.describe_mismatch(f"{clip.hidden_size} wide", "768 wide")
                if unet.cross_attention_dim == 2048
                else None
            )
        remaining_dim = unet.cross_attention_dim - sum(
            config.hidden_size for config in _list_clip_configs(accepted_parts)
        )
        return self.describe_mismatch(f"{clip.hidden_size} wide", f"{remaining_dim} wide")

    def infer_traits(self, parts: ModelParts, options: ModelOptions) -> ModelTraits:
        denoiser = parts[RoleName.DIFFUSION_MODEL]
        unet, vae = denoiser.get_config(UNetConfig), get_image_vae_config(parts)
        is_xl = bool(unet.vector_dim)
        if is_xl:
            _get_unet_setting(denoiser, SIZE_EMBEDDING_KEY, DEFAULT_SIZE_EMBEDDING_DIM)
        prediction = resolve_prediction(denoiser, options.prediction) or self._get_default_prediction(denoiser)
        sampling = read_sampling(denoiser, prediction, can_clip=is_xl)

        if sample_size := _get_unet_setting(denoiser, "sample_size", 0):
            side, assumptions = int(sample_size * vae.stride), tuple[str, ...]()
        else:
            side, assumptions = self._get_default_side(denoiser, prediction)
        if match := DISTILLED_MODEL_NAME.search(denoiser.source.name):
            assumptions += (f"assuming a base model; a {match[0]} model needs few --steps and --cfg-scale near 1",)

        downsampler_count = sum(layer.kind == "down" for block in unet.down_blocks for layer in block)
        extra_channels = unet.in_channels - unet.out_channels
        conditioning_by_extra_channels: dict[int, ConcatConditioning | None] = {
            0: None,
            unet.out_channels: "edit" if is_xl else "pix2pix",
            unet.out_channels + 1: "inpaint",
        }
        is_supported = extra_channels in conditioning_by_extra_channels
        return ModelTraits(
            defaults=GenerationDefaults(size=(side, side), sampling=replace(sampling, ays_table=self.name)),
            capabilities=Capabilities(
                size_multiple=math.lcm(64, vae.stride << downsampler_count),
                concat_conditioning=conditioning_by_extra_channels.get(extra_channels),
                supports_timestep_shift=is_xl and not sampling.flow,
            ),
            latent=read_scaled_latent(denoiser, vae.latent_channels, vae.stride, self.latent_space.scaling_factor),
            text=self._infer_text_encoding(denoiser, _list_clip_configs(parts)),
            prediction=prediction,
            assumptions=assumptions,
            unsupported_reason=None if is_supported else describe_unsupported_channels(unet.in_channels),
        )

    def _infer_text_encoding(self, denoiser: ModelPart, clips: list[ClipConfig]) -> TextEncoding:
        layer_count, omitted_count = min(clip.num_layers for clip in clips), self._count_omitted_layers(clips[0])
        return TextEncoding(
            context_dim=denoiser.get_config(UNetConfig).cross_attention_dim,
            uses_clip_chunks=True,
            default_clip_skip=self.default_clip_skip,
            clip_skip_range=range(1 + omitted_count, layer_count + omitted_count + 1),
            omitted_clip_layers=omitted_count,
            zeroes_empty_negative=ConfigSection(denoiser, "pipeline").get_boolean("force_zeros_for_empty_prompt", True),
        )

    def _count_omitted_layers(self, clip: ClipConfig) -> int:
        return 0

    def _get_default_prediction(self, denoiser: ModelPart) -> str | None:
        return "eps"

    def _get_default_side(self, denoiser: ModelPart, prediction: str | None) -> tuple[int, tuple[str, ...]]:
        """Return the image side for a configuration without `sample_size`, and any assumption that it rests on."""
        return self.default_side, ()


def _list_clip_configs(parts: ModelParts) -> list[ClipConfig]:
    return [part.config for part in parts.values() if isinstance(part.config, ClipConfig)]


class Sd1Spec(UNetFamilySpec):
    name = version = "sd1"
    title = "SD 1.x"
    pipeline_path = "stable_diffusion:Sd1Pipeline"
    companion_roles = (CLIP_L, VAE)
    text_encoder_variants = ("clip_l",)
    embedding_dims = (768,)
    default_clip_skip = 1


class Sd2Spec(UNetFamilySpec):
    name = version = "sd2"
    title = "SD 2.x"
    pipeline_path = "stable_diffusion:Sd2Pipeline"
    companion_roles = (CLIP_H, VAE)
    text_encoder_variants = ("clip_h",)
    embedding_dims = (1024,)

    def _count_omitted_layers(self, clip: ClipConfig) -> int:
        # Diffusers stores this encoder without its last layer, which the default --clip-skip never uses.
        return int(clip.num_layers != OPEN_CLIP_H_LAYERS and not clip.projection_dim)

    def _get_default_prediction(self, denoiser: ModelPart) -> str | None:
        # Both kinds were published with the same tensors, so the network is probed as in sd-cli.
        # Zero terminal SNR implies v-prediction.
        return "v" if ConfigSection(denoiser, "scheduler").get_boolean("rescale_betas_zero_snr") else None

    def _get_default_side(self, denoiser: ModelPart, prediction: str | None) -> tuple[int, tuple[str, ...]]:
        header_values = (denoiser.source.metadata.get(key, "") for key in ("modelspec.resolution", "general.name"))
        names = " ".join([*header_values, denoiser.source.name])
        side = 768 if "768" in names or (prediction == "v" and "512" not in names) else 512
        return side, (f"SD 2.x has 512 and 768 pixel models with identical shapes; assuming {side}",)


class SdxlSpec(UNetFamilySpec):
    name = version = "sdxl"
    title = shared_title = "SDXL"
    pipeline_path = "stable_diffusion:SdxlPipeline"
    companion_roles: ClassVar[tuple[NetworkRole, ...]] = (XL_CLIP_L, CLIP_G, XL_VAE)
    text_encoder_variants: ClassVar[tuple[str, ...]] = ("clip_l", "clip_g")
    embedding_dims = (1280, 2048)
    latent_space = SDXL_LATENT_SPACE
    preview_projections = (SDXL_PROJECTION,)
    default_side = 1024


class SdxlRefinerSpec(SdxlSpec):
    version = "refiner"
    title = "the SDXL refiner"
    pipeline_path = "stable_diffusion:SdxlRefinerPipeline"
    companion_roles = (REFINER_CLIP_G, XL_VAE)
    text_encoder_variants = ("clip_g",)

    def detect_variant(self, signature: CheckpointSignature) -> str | None:
        return "refiner"

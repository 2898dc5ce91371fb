"""FLUX.1: schnell, dev, Kontext, Fill and Control."""

import math
from dataclasses import replace

from sdcli.families import mmdit_signatures, reference_sizes
from sdcli.families.flow_spec import (
    FlowFamilySpec,
    FlowVariant,
    make_euler_sampling,
)
from sdcli.families.flux1.latent_space import FLUX1_LATENT_SPACE, FLUX1_PROJECTION
from sdcli.families.roles import CLIP_L, T5, VAE
from sdcli.media.header import Size
from sdcli.networks.mmdit.config import MMDiTConfig
from sdcli.options.models import ModelOptions
from sdcli.options.sampling_settings import FlowConfig
from sdcli.options.speed import TeaCachePolynomial
from sdcli.specs.checkpoint_signature import CheckpointSignature
from sdcli.specs.family_spec import VaeFormat, describe_unsupported_channels
from sdcli.specs.model_part import ModelPart
from sdcli.specs.traits import ReferenceImageSpec

FLUX_FLOW = FlowConfig(math.exp(1.15), (0.5, 1.15), flag_is_exponent=True)
UNGUIDED_FLUX_FLOW = FLUX_FLOW._replace(shift=math.e)
# TeaCache's published fit, as collected by vLLM-Omni.
FLUX1_POLYNOMIAL = TeaCachePolynomial((498.651651, -283.781631, 55.8554382, -3.82021401, 0.264230861))
FLUX1_FALLBACK_POLYNOMIAL = FLUX1_POLYNOMIAL._replace(fitted_family="FLUX.1")
FILL_MASK_FEATURES = 256  # one per image pixel of a token
KONTEXT_SIDES = (672, 688, 720, 752, 800, 832, 880, 944, 1024, 1104, 1184, 1248, 1328, 1392, 1456, 1504, 1568)
KONTEXT_SIZES = tuple(zip(KONTEXT_SIDES, reversed(KONTEXT_SIDES), strict=True))


def get_kontext_size(size: Size, area: int) -> Size:
    """Return the training size with the nearest aspect ratio, or `size` scaled to an `area` that is not the default."""
    if area != reference_sizes.DEFAULT_AREA:
        return reference_sizes.scale_to_area(size, area, 16)
    return min(KONTEXT_SIZES, key=lambda candidate: abs(size[0] / size[1] - candidate[0] / candidate[1]))


class Flux1Spec(FlowFamilySpec):
    name = "flux1"
    title = "FLUX.1"
    pipeline_path = "flux1:Flux1Pipeline"
    companion_roles = (CLIP_L, T5, VAE)
    text_encoder_variants = ("clip_l", "t5xxl")
    vae_formats = (VaeFormat(16),)
    latent_space = FLUX1_LATENT_SPACE
    preview_projections = (FLUX1_PROJECTION,)
    teacache_polynomial = FLUX1_POLYNOMIAL

    def match_checkpoint(self, signature: CheckpointSignature) -> bool:
        return mmdit_signatures.has_flux1_blocks(signature) and mmdit_signatures.has_pooled_text_input(signature)

    def detect_variant(self, signature: CheckpointSignature) -> str | None:
        in_features = signature.get_in_features("(img_in|x_embedder)")
        if in_features in (128, 384):
            return "fill" if in_features == 384 else "control"
        return "dev" if mmdit_signatures.has_guidance_embedder(signature) else "schnell"

    def select_variant(self, denoiser: ModelPart, name_hints: str, options: ModelOptions) -> FlowVariant:
        config = denoiser.get_config(MMDiTConfig)
        dev_sampling = make_euler_sampling(28, 1, FLUX_FLOW, "flux", guidance=3.5 if config.has_guidance else None)
        if config.in_dim == 2 * config.out_dim + FILL_MASK_FEATURES:
            return FlowVariant(replace(dev_sampling, steps=50, guidance=30), "Fill", concat_conditioning="fill")
        if config.in_dim == 2 * config.out_dim:
            sampling = replace(dev_sampling, steps=50, guidance=10 if "depth" in name_hints else 30)
            return FlowVariant(sampling, "Control", concat_conditioning="control")
        if config.in_dim != config.out_dim:
            return FlowVariant(dev_sampling, unsupported_reason=describe_unsupported_channels(config.in_dim))
        if not config.has_guidance:
            sampling = make_euler_sampling(4, 1, UNGUIDED_FLUX_FLOW._replace(mu_range=(0, 0)))
            return FlowVariant(sampling, "schnell", max_tokens=256)
        kontext = ReferenceImageSpec("flux_kontext", "fixed", get_kontext_size, replace(dev_sampling, guidance=2.5))
        if "kontext" in name_hints:
            return FlowVariant(kontext.sampling, "Kontext", reference_images=kontext)
        return FlowVariant(dev_sampling, "dev", reference_images=kontext)

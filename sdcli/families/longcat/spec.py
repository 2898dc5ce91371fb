"""LongCat-Image: FLUX.1's transformer with Qwen2.5-VL as its only text encoder."""

import math

from sdcli.families import mmdit_signatures, reference_sizes
from sdcli.families.flow_spec import (
    FlowFamilySpec,
    FlowVariant,
    make_euler_sampling,
)
from sdcli.families.flux1.latent_space import FLUX1_LATENT_SPACE, FLUX1_PROJECTION
from sdcli.families.flux1.spec import FLUX_FLOW
from sdcli.families.roles import LLM, LLM_VISION, VAE
from sdcli.media.header import Size
from sdcli.options.models import ModelOptions
from sdcli.options.speed import TeaCachePolynomial
from sdcli.specs.checkpoint_signature import CheckpointSignature
from sdcli.specs.family_spec import VaeFormat
from sdcli.specs.model_part import ModelPart
from sdcli.specs.traits import ReferenceImageSpec


def _get_vae_size(size: Size, area: int) -> Size:
    """Return `size` scaled to `area`, with each side rounded up to a multiple of 16."""
    width, height = (math.ceil(side / 16) * 16 for side in reference_sizes.compute_scaled_sides(size, area))
    return width, height


def _get_vision_sizes(size: Size, vae_size: Size) -> tuple[Size, ...]:
    return vae_size, (vae_size[0] // 2, vae_size[1] // 2)


class LongCatSpec(FlowFamilySpec):
    name = "longcat"
    title = "LongCat-Image"
    pipeline_path = "longcat:LongCatPipeline"
    companion_roles = (LLM_VISION, LLM, VAE)
    text_encoder_variants = ("qwen2.5-vl-7b",)
    vae_formats = (VaeFormat(16),)
    latent_space = FLUX1_LATENT_SPACE
    preview_projections = (FLUX1_PROJECTION,)
    llm_kind = "Qwen2.5"
    teacache_polynomial = TeaCachePolynomial(
        (652.598, -424.1615, 84.5526, -4.5923, 0.1694)
    )  # as collected by vLLM-Omni

    def match_checkpoint(self, signature: CheckpointSignature) -> bool:
        return mmdit_signatures.has_flux1_blocks(signature) and not mmdit_signatures.has_pooled_text_input(signature)

    def select_variant(self, denoiser: ModelPart, name_hints: str, options: ModelOptions) -> FlowVariant:
        flow = FLUX_FLOW._replace(shift=math.exp(3))
        if "turbo" in name_hints:
            sampling = edit_sampling = make_euler_sampling(8, 1, flow)
        else:
            sampling = make_euler_sampling(50, 4, flow, cfg_norm="limit")
            edit_sampling = make_euler_sampling(50, 4.5, flow)
        reference_images = ReferenceImageSpec(
            "longcat", "increase", _get_vae_size, edit_sampling, get_vision_sizes=_get_vision_sizes
        )
        return FlowVariant(sampling, size=(1344, 768), reference_images=reference_images)

"""Chroma: FLUX.1 without CLIP, with one small network that computes every modulation."""

from dataclasses import replace

from sdcli.families import mmdit_signatures
from sdcli.families.flow_spec import (
    FlowFamilySpec,
    FlowVariant,
    make_euler_sampling,
)
from sdcli.families.flux1.latent_space import FLUX1_LATENT_SPACE, FLUX1_PROJECTION
from sdcli.families.flux1.spec import FLUX1_FALLBACK_POLYNOMIAL, UNGUIDED_FLUX_FLOW
from sdcli.families.roles import T5, VAE
from sdcli.options.models import ModelOptions
from sdcli.specs.checkpoint_signature import CheckpointSignature
from sdcli.specs.family_spec import VaeFormat
from sdcli.specs.model_part import ModelPart


class ChromaSpec(FlowFamilySpec):
    name = "chroma"
    title = "Chroma"
    pipeline_path = "chroma:ChromaPipeline"
    companion_roles = (replace(T5, subdirectory="text_encoder"), VAE)
    model_arg_keys = ("text_length", "chroma_use_dit_mask", "chroma_use_t5_mask", "chroma_t5_mask_pad")
    text_encoder_variants = ("t5xxl",)
    vae_formats = (VaeFormat(16),)
    latent_space = FLUX1_LATENT_SPACE
    preview_projections = (FLUX1_PROJECTION,)
    teacache_polynomial = FLUX1_FALLBACK_POLYNOMIAL

    def match_checkpoint(self, signature: CheckpointSignature) -> bool:
        return mmdit_signatures.has_approximator(signature)

    def select_variant(self, denoiser: ModelPart, name_hints: str, options: ModelOptions) -> FlowVariant:
        return FlowVariant(make_euler_sampling(40, 3, UNGUIDED_FLUX_FLOW, "flux"))

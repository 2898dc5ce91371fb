"""Qwen-Image and Qwen-Image-Edit."""

import re

from sdcli.families import mmdit_signatures, reference_sizes
from sdcli.families.flow_spec import (
    FlowFamilySpec,
    FlowVariant,
    make_euler_sampling,
)
from sdcli.families.latent_config import ImageVaeConfig, apply_latent_statistics
from sdcli.families.qwen_image import negative_prompts
from sdcli.families.roles import LLM, LLM_VISION, VAE
from sdcli.families.wan.latent_space import WAN21_PROJECTION, WAN_MEAN, WAN_STD
from sdcli.media.header import Size
from sdcli.options.models import ModelOptions
from sdcli.options.sampling_settings import FlowConfig
from sdcli.options.speed import TeaCachePolynomial
from sdcli.specs.checkpoint_signature import CheckpointSignature
from sdcli.specs.family_spec import VaeFormat
from sdcli.specs.latent_format import LatentFormat
from sdcli.specs.model_part import ModelPart
from sdcli.specs.traits import ReferenceImageSpec

# TeaCache's published fit, as collected by vLLM-Omni.
QWEN_IMAGE_POLYNOMIAL = TeaCachePolynomial((-450, 280, -45, 3.2, -0.02))
QWEN_IMAGE_FALLBACK_POLYNOMIAL = QWEN_IMAGE_POLYNOMIAL._replace(fitted_family="Qwen-Image")
VISION_INPUT_AREA = 384**2


class QwenImageSpec(FlowFamilySpec):
    name = "qwen-image"
    title = "Qwen-Image"
    pipeline_path = "qwen_image:QwenImagePipeline"
    companion_roles = (LLM_VISION, LLM, VAE)
    model_arg_keys = ("text_length", "qwen_image_zero_cond_t")
    text_encoder_variants = ("qwen2.5-vl-7b",)
    vae_formats = (VaeFormat(16, is_temporal=True),)
    latent_means = (WAN_MEAN,)
    preview_projections = (WAN21_PROJECTION,)
    uses_wan_vae = True
    llm_kind = "Qwen2.5"
    teacache_polynomial = QWEN_IMAGE_POLYNOMIAL

    def match_checkpoint(self, signature: CheckpointSignature) -> bool:
        if mmdit_signatures.has_flux_blocks(signature):
            return False
        if mmdit_signatures.has_qwen_image_blocks(signature):
            return True
        adapter_depth = mmdit_signatures.get_attention_adapter_depth(signature)
        return adapter_depth is not None and adapter_depth > mmdit_signatures.MAX_SD3_DEPTH

    def count_skippable_layers(self, denoiser: ModelPart) -> int:
        return 0

    def read_latent_format(self, denoiser: ModelPart, vae: ImageVaeConfig) -> LatentFormat:
        return apply_latent_statistics(LatentFormat(vae.latent_channels, vae.stride, WAN_MEAN, WAN_STD), denoiser)

    def select_variant(self, denoiser: ModelPart, name_hints: str, options: ModelOptions) -> FlowVariant:
        sampling = make_euler_sampling(
            50, 4, FlowConfig(3, (0.5, 0.9), max_image_seq_len=8192, terminal=0.02), cfg_norm="match"
        )
        has_marker = any(name.endswith("__index_timestep_zero__") for name in denoiser.source.tensors)
        uses_zero_timestep = has_marker or bool(denoiser.settings.get("zero_cond_t", "2511" in name_hints))
        is_edit = uses_zero_timestep or "edit" in name_hints
        # The original Edit model takes one image, and its vision encoder receives that at the VAE's size.
        is_original_edit = is_edit and not uses_zero_timestep and not re.search(r"plus|25\d\d|26\d\d", name_hints)
        override = options.model_args.qwen_image_zero_cond_t

        def get_vision_sizes(size: Size, vae_size: Size) -> tuple[Size, ...]:
            return (vae_size if is_original_edit else reference_sizes.scale_to_area(size, VISION_INPUT_AREA),)

        reference_images = ReferenceImageSpec(
            "qwen",
            "increase",
            reference_sizes.scale_to_area,
            sampling,
            get_vision_sizes=get_vision_sizes,
            uses_zero_timestep=uses_zero_timestep if override is None else override,
        )
        is_2512 = "2512" in name_hints and not is_edit
        return FlowVariant(
            sampling,
            name="Edit" if is_original_edit else "Edit Plus" if is_edit else "",
            size=(1328, 1328),
            reference_images=reference_images,
            negative_prompt=negative_prompts.QWEN_IMAGE_2512 if is_2512 else negative_prompts.QWEN_IMAGE,
        )

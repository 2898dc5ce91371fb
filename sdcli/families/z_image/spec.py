"""Z-Image and Z-Image Turbo."""

import re
from dataclasses import replace

from sdcli.families.flow_spec import (
    FlowFamilySpec,
    FlowVariant,
    describe_assumption,
    make_constant_shift,
    make_euler_sampling,
)
from sdcli.families.flux1.latent_space import FLUX1_LATENT_SPACE, FLUX1_PROJECTION
from sdcli.families.qwen_image.spec import QWEN_IMAGE_FALLBACK_POLYNOMIAL
from sdcli.families.roles import LLM, MMDIT, VAE
from sdcli.families.z_image.config import ZImageConfig
from sdcli.options.models import ModelOptions
from sdcli.specs.checkpoint_signature import CheckpointSignature
from sdcli.specs.family_spec import VaeFormat
from sdcli.specs.model_part import ModelPart

PUBLISHED_HIDDEN_SIZE = 3840


class ZImageSpec(FlowFamilySpec):
    name = "z-image"
    title = "Z-Image"
    pipeline_path = "z_image:ZImagePipeline"
    denoiser = replace(MMDIT, config_class=ZImageConfig)
    companion_roles = (LLM, VAE)
    text_encoder_variants = ("qwen3-4b",)
    vae_formats = (VaeFormat(16),)
    latent_space = FLUX1_LATENT_SPACE
    preview_projections = (FLUX1_PROJECTION,)
    llm_kind = "Qwen3"
    llm_state_indices = (-2,)
    teacache_polynomial = QWEN_IMAGE_FALLBACK_POLYNOMIAL

    def match_checkpoint(self, signature: CheckpointSignature) -> bool:
        if signature.has_tensor("cap_embedder_1_weight$") and signature.has_tensor(
            "noise_refiner_0_adaLN_modulation_0_weight$"
        ):
            return True
        # Lumina 2 has the same layer names, so an adapter is identified by its hidden size.
        has_layers = signature.has_tensor(r"cap_embedder_|layers_\d+_attention_(qkv|to_k)")
        return has_layers and signature.get_in_features("attention_(qkv|to_k)") == PUBLISHED_HIDDEN_SIZE

    def get_context_dim(self, denoiser: ModelPart) -> int:
        return denoiser.get_config(ZImageConfig).text_dim

    def get_latent_channels(self, denoiser: ModelPart) -> int:
        return denoiser.get_config(ZImageConfig).out_dim // 4

    def count_skippable_layers(self, denoiser: ModelPart) -> int:
        return 0

    def select_variant(self, denoiser: ModelPart, name_hints: str, options: ModelOptions) -> FlowVariant:
        shift = denoiser.get_positive_setting("scheduler", "shift", 0)
        if "turbo" in name_hints or shift == 3 or not (shift or re.search(r"base|z.?image", name_hints)):
            assumption = describe_assumption("Turbo", "the base model needs --steps 50 --cfg-scale 5 --flow-shift 6")
            return FlowVariant(make_euler_sampling(8, 1, make_constant_shift(3)), "Turbo", assumption=assumption)
        assumption = describe_assumption("the base model", "Turbo needs --steps 8 --cfg-scale 1 --flow-shift 3")
        return FlowVariant(make_euler_sampling(50, 5, make_constant_shift(6)._replace(shift=3)), assumption=assumption)

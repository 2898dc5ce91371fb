"""FLUX.2 dev and klein, which differ in their text encoders."""

from dataclasses import replace

from sdcli.families import mmdit_signatures, reference_sizes
from sdcli.families.flow_spec import (
    FlowFamilySpec,
    FlowVariant,
    describe_assumption,
    make_euler_sampling,
)
from sdcli.families.flux1.spec import FLUX1_FALLBACK_POLYNOMIAL, FLUX_FLOW, UNGUIDED_FLUX_FLOW
from sdcli.families.flux2.latent_space import FLUX2_MEAN, FLUX2_PROJECTION, FLUX2_STD
from sdcli.families.latent_config import ImageVaeConfig
from sdcli.families.qwen_image.spec import QWEN_IMAGE_FALLBACK_POLYNOMIAL
from sdcli.families.roles import LLM, VAE
from sdcli.networks.mmdit.config import MMDiTConfig
from sdcli.options.models import ModelOptions
from sdcli.specs.checkpoint_signature import CheckpointSignature
from sdcli.specs.config_section import ConfigSection
from sdcli.specs.family_spec import VaeFormat
from sdcli.specs.latent_format import LatentFormat
from sdcli.specs.model_part import ModelPart
from sdcli.specs.traits import ReferenceImageSpec

MISTRAL_CONTEXT_DIM = 3 * 5120  # three hidden states, concatenated
VARIANTS_BY_HIDDEN_SIZE = {3072: "klein-4b", 4096: "klein-9b", 6144: "dev"}


def _is_dev_model(signature: CheckpointSignature) -> bool:
    if not mmdit_signatures.has_base_weights(signature):
        return VARIANTS_BY_HIDDEN_SIZE.get(mmdit_signatures.get_hidden_size(signature)) == "dev"
    context_dim = signature.get_in_features(mmdit_signatures.TEXT_PROJECTION)
    return mmdit_signatures.has_guidance_embedder(signature) or context_dim == MISTRAL_CONTEXT_DIM


class Flux2Spec(FlowFamilySpec):
    name = "flux2"
    shared_title = "FLUX.2"
    companion_roles = (LLM, VAE)
    vae_formats = (VaeFormat(32),)
    preview_projections = (FLUX2_PROJECTION,)

    def detect_variant(self, signature: CheckpointSignature) -> str | None:
        return VARIANTS_BY_HIDDEN_SIZE.get(mmdit_signatures.get_hidden_size(signature))

    def read_latent_format(self, denoiser: ModelPart, vae: ImageVaeConfig) -> LatentFormat:
        ConfigSection(denoiser, "vae").get_choice("batch_norm_eps", (1e-4,))  # the statistics assume this value
        return LatentFormat(vae.latent_channels, vae.stride, FLUX2_MEAN, FLUX2_STD, patch=2, samples_posterior=False)

    def select_variant(self, denoiser: ModelPart, name_hints: str, options: ModelOptions) -> FlowVariant:
        if denoiser.get_config(MMDiTConfig).has_guidance:
            variant = FlowVariant(make_euler_sampling(50, 1, FLUX_FLOW, "flux2", guidance=4))
        elif "distilled" not in name_hints and ("base" in name_hints or "kleinpipeline" in name_hints):
            assumption = describe_assumption("the base model", "the distilled one needs --steps 4 --cfg-scale 1")
            variant = FlowVariant(
                make_euler_sampling(50, 4, UNGUIDED_FLUX_FLOW, "flux2"), "base", assumption=assumption
            )
        else:
            assumption = describe_assumption("the distilled model", "the base one needs --steps 50 --cfg-scale 4")
            variant = FlowVariant(make_euler_sampling(4, 1, UNGUIDED_FLUX_FLOW, "flux2"), assumption=assumption)
        reference_images = ReferenceImageSpec(
            "flux2", "increase", reference_sizes.limit_to_area, variant.sampling, crops=True
        )
        return replace(variant, reference_images=reference_images)


class Flux2KleinSpec(Flux2Spec):
    title = "FLUX.2 klein"
    pipeline_path = "flux2:Flux2KleinPipeline"
    text_encoder_variants = ("qwen3-4b", "qwen3-8b")
    llm_kind = "Qwen3"
    llm_state_indices = (9, 18, 27)
    teacache_polynomial = FLUX1_FALLBACK_POLYNOMIAL

    def match_checkpoint(self, signature: CheckpointSignature) -> bool:
        return mmdit_signatures.has_flux2_blocks(signature) and not _is_dev_model(signature)


class Flux2DevSpec(Flux2Spec):
    title = "FLUX.2 dev"
    pipeline_path = "flux2:Flux2DevPipeline"
    text_encoder_variants = ("mistral-small",)
    llm_kind = "Mistral"
    llm_state_indices = (10, 20, 30)
    teacache_polynomial = QWEN_IMAGE_FALLBACK_POLYNOMIAL

    def match_checkpoint(self, signature: CheckpointSignature) -> bool:
        return mmdit_signatures.has_flux2_blocks(signature) and _is_dev_model(signature)

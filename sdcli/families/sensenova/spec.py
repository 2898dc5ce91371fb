"""SenseNova U1.5, with its upstream defaults."""

from dataclasses import replace

from sdcli.families.flow_schedule import apply_flow_config
from sdcli.families.flow_spec import make_constant_shift, make_euler_sampling
from sdcli.families.sensenova.config import (
    IMAGE_TOKENS,
    TOKEN_SIZE,
    BackboneConfig,
    ImageGeneratorConfig,
    UnderstandingConfig,
)
from sdcli.options.models import ModelOptions
from sdcli.options.speed import TeaCachePolynomial
from sdcli.specs.checkpoint_signature import CheckpointSignature
from sdcli.specs.family_spec import FamilySpec, ModelParts
from sdcli.specs.generation_config import GenerationSettings
from sdcli.specs.latent_format import LatentFormat
from sdcli.specs.model_part import DENOISER_PREFIXES, ComponentName, ModelPart, NetworkRole, RoleName
from sdcli.specs.traits import Capabilities, GenerationDefaults, ModelTraits, TextEncoding

GENERATION = NetworkRole(
    RoleName.DIFFUSION_MODEL,
    ComponentName.DIFFUSION,
    ImageGeneratorConfig,
    "transformer",
    ("", *DENOISER_PREFIXES),
    overflows_f16=True,
)
UNDERSTANDING = replace(
    GENERATION,
    name=RoleName.LLM,
    component=ComponentName.TEXT_ENCODER,
    config_class=UnderstandingConfig,
    shares_file_with="model",
)


def _describe_kv_cache(config: BackboneConfig) -> str:
    return f"{config.num_layers} layers of {config.num_kv_heads} key heads, {config.head_dim} wide"


class SenseNovaSpec(FamilySpec):
    name = "sensenova-u1"
    title = "SenseNova U1.5"
    pipeline_path = "sensenova:SenseNovaPipeline"
    denoiser = GENERATION
    companion_roles = (UNDERSTANDING,)
    predictions = ("sensenova_u1_flow",)
    # TeaCache's published fit, as collected by vLLM-Omni.
    teacache_polynomial = TeaCachePolynomial((90728.193, -21769.9186, 1839.4099, -63.0339273, 0.761309272))

    def match_checkpoint(self, signature: CheckpointSignature) -> bool:
        return signature.has_tensor("_mot_gen_|fm_modules_")

    def find_mismatch(self, part: ModelPart, denoiser: ModelPart, accepted_parts: ModelParts) -> str | None:
        config = part.get_config(UnderstandingConfig)
        if config.vocab_size <= max(IMAGE_TOKENS.values()):
            return f"its vocabulary of {config.vocab_size} tokens is truncated"
        actual, expected = _describe_kv_cache(config), _describe_kv_cache(denoiser.get_config(ImageGeneratorConfig))
        return None if actual == expected else f"it has {actual}, and the generation half has {expected}"

    def infer_traits(self, parts: ModelParts, options: ModelOptions) -> ModelTraits:
        denoiser = parts[RoleName.DIFFUSION_MODEL]
        config = denoiser.get_config(ImageGeneratorConfig)
        sampling = make_euler_sampling(50, 4, make_constant_shift(3, noise_scaling=config.noise))
        sampling = apply_flow_config(sampling, denoiser, options.prediction, can_invert=False)
        return ModelTraits(
            defaults=GenerationDefaults(size=(2048, 2048), sampling=sampling),
            capabilities=Capabilities(
                size_multiple=TOKEN_SIZE,
                skippable_layer_count=config.num_layers,
                teacache_polynomial=self.teacache_polynomial,
            ),
            latent=LatentFormat(3, 1, (0.0,), (1.0,), samples_posterior=False),  # it denoises RGB pixels
            text=TextEncoding(context_dim=config.kv_cache_dim),
            prediction="flow",
        )

    def count_prompt_tokens(self, settings: GenerationSettings) -> list[int]:
        from sdcli.families.sensenova.prompt_template import tokenize_branches  # imports the tokenizers library

        return list(map(len, tokenize_branches(settings)))

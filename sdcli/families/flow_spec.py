"""The base class and helpers of the flow-matching transformer families."""

import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, ClassVar

from sdcli.families.flow_schedule import apply_flow_config
from sdcli.families.latent_config import ImageVaeConfig, get_image_vae_config, read_scaled_latent
from sdcli.families.name_hints import get_name_hints
from sdcli.families.roles import MMDIT
from sdcli.media.header import Size
from sdcli.networks.autoencoder_kl.config import VaeConfig
from sdcli.networks.clip.config import ClipConfig
from sdcli.networks.llm.config import LlmConfig, VisionConfig
from sdcli.networks.mmdit.config import MMDiTConfig
from sdcli.networks.t5.config import T5Config
from sdcli.options.models import ModelOptions
from sdcli.options.sampling_settings import FlowConfig, SamplingSettings
from sdcli.specs.family_spec import FamilySpec, ModelParts
from sdcli.specs.latent_format import LatentFormat
from sdcli.specs.model_part import ModelPart, RoleName
from sdcli.specs.network_config import NetworkConfig
from sdcli.specs.traits import (
    Capabilities,
    ConcatConditioning,
    GenerationDefaults,
    ModelTraits,
    ReferenceImageSpec,
    TextEncoding,
)

FLOW_PREDICTIONS = ("sd3_flow", "flux_flow")  # sd-cli's two names for flow prediction
PUBLISHED_LAYER_COUNTS = {("Qwen3", 2560): 36}  # by LLM kind and hidden size
MIN_VOCABULARY_SIZES = {"Qwen3": 151669, "Qwen2.5": 151665, "Mistral": 131072}
MAX_T5_VOCABULARY_SIZE = 200_000  # UMT5's is larger


def make_constant_shift(shift: float, **flow_fields: Any) -> FlowConfig:
    """Return a flow whose timestep `shift` is the same at every image size."""
    return FlowConfig(shift, (math.log(shift), math.log(shift)), **flow_fields)


def make_euler_sampling(
    steps: int, cfg_scale: float, flow: FlowConfig, scheduler: str = "publisher", **sampling_fields: Any
) -> SamplingSettings:
    return SamplingSettings(
        steps=steps, sampler="euler", scheduler=scheduler, cfg_scale=cfg_scale, flow=flow, **sampling_fields
    )


def describe_autoencoder(is_wan_vae: bool, latent_channels: int) -> str:
    return ("Wan's" if is_wan_vae else "a KL") + f" autoencoder with {latent_channels} latent channels"


def describe_assumption(variant: str, alternative: str) -> str:
    """Return the log message for a `variant` that was guessed from the model's name."""
    return f"assuming {variant}, by its name; {alternative}"


@dataclass(frozen=True)
class FlowVariant:
    """The traits that differ between flow models. `FlowFamilySpec.infer_traits` derives the others."""

    sampling: SamplingSettings
    name: str = ""
    size: Size = (1024, 1024)
    max_side: int | None = None
    max_tokens: int = 512
    default_clip_skip: int | None = None
    negative_prompt: str = ""
    concat_conditioning: ConcatConditioning | None = None
    reference_images: ReferenceImageSpec | None = None
    assumption: str | None = None
    unsupported_reason: str | None = None


class FlowFamilySpec(FamilySpec):
    """An image family with a KL autoencoder and a transformer over 2x2 latent patches."""

    denoiser = MMDIT
    predictions = FLOW_PREDICTIONS
    model_arg_keys: ClassVar[tuple[str, ...]] = ("text_length",)
    supports_circular_padding = True

    uses_wan_vae: ClassVar[bool] = False
    llm_kind: ClassVar[str | None] = None
    # The LLM hidden states that are concatenated, as transformers indexes them. Empty selects the final, normed state.
    llm_state_indices: ClassVar[tuple[int, ...]] = ()

    @abstractmethod
    def select_variant(self, denoiser: ModelPart, name_hints: str, options: ModelOptions) -> FlowVariant:
        """Return the upstream defaults for `denoiser`. `name_hints` is the result of `get_name_hints`."""

    def get_context_dim(self, denoiser: ModelPart) -> int:
        return denoiser.get_config(MMDiTConfig).text_dim

    def get_latent_channels(self, denoiser: ModelPart) -> int:
        return denoiser.get_config(MMDiTConfig).out_dim // 4

    def count_skippable_layers(self, denoiser: ModelPart) -> int:
        config = denoiser.get_config(MMDiTConfig)
        return config.num_double_blocks + config.num_single_blocks

    def find_mismatch(self, part: ModelPart, denoiser: ModelPart, accepted_parts: ModelParts) -> str | None:
        config, context_dim = part.config, self.get_context_dim(denoiser)
        if isinstance(config, VaeConfig):
            actual = describe_autoencoder(not config.norm_num_groups, config.latent_channels)
            expected = describe_autoencoder(self.uses_wan_vae, self.get_latent_channels(denoiser))
        elif isinstance(config, T5Config):
            actual = "UMT5" if config.vocab_size > MAX_T5_VOCABULARY_SIZE else f"T5, {config.hidden_size} wide"
            expected = f"T5, {context_dim} wide"
        elif isinstance(config, LlmConfig):
            actual = f"{config.kind}, {config.hidden_size} wide" + (
                "" if self._is_llm_complete(config) else " but truncated"
            )
            expected = f"{self.llm_kind}, {context_dim // max(len(self.llm_state_indices), 1)} wide"
        elif isinstance(config, VisionConfig):
            actual, expected = f"for a model {config.out_dim} wide", f"for a model {context_dim} wide"
        else:
            actual = f"{part.get_config(ClipConfig).hidden_size} wide"
            expected = f"{denoiser.get_config(MMDiTConfig).vector_dim} wide"
        return self.describe_mismatch(actual, expected)

    def _is_llm_complete(self, config: LlmConfig) -> bool:
        has_layers = config.num_layers >= max(self._resolve_state_indices(config), default=0)
        has_output = bool(self.llm_state_indices) or config.has_final_norm
        return has_layers and has_output and config.vocab_size >= MIN_VOCABULARY_SIZES.get(config.kind, 0)

    def specialize_config(self, part: ModelPart) -> NetworkConfig:
        config = part.config
        if not isinstance(config, LlmConfig):
            return config
        return replace(config, hidden_state_indices=self._resolve_state_indices(config))

    def _resolve_state_indices(self, config: LlmConfig) -> tuple[int, ...]:
        """Return `llm_state_indices` as non-negative indices. A file of a published size may omit unused layers."""
        layer_count = PUBLISHED_LAYER_COUNTS.get((config.kind, config.hidden_size), config.num_layers)
        return tuple(index if index >= 0 else layer_count + 1 + index for index in self.llm_state_indices)

    def read_latent_format(self, denoiser: ModelPart, vae: ImageVaeConfig) -> LatentFormat:
        """A family without a `latent_space` must override this."""
        assert self.latent_space
        scale, shift = self.latent_space.scaling_factor, self.latent_space.shift_factor
        return read_scaled_latent(denoiser, vae.latent_channels, vae.stride, scale, shift)

    def infer_traits(self, parts: ModelParts, options: ModelOptions) -> ModelTraits:
        denoiser, vae = parts[RoleName.DIFFUSION_MODEL], get_image_vae_config(parts)
        variant = self.select_variant(denoiser, get_name_hints(denoiser), options)
        latent = self.read_latent_format(denoiser, vae)
        apply_config = partial(apply_flow_config, denoiser=denoiser, requested_prediction=options.prediction)
        reference_images = variant.reference_images
        if reference_images:
            reference_images = reference_images._replace(sampling=apply_config(reference_images.sampling))
        clip_depths = [part.config.num_layers for part in parts.values() if isinstance(part.config, ClipConfig)]
        return ModelTraits(
            defaults=GenerationDefaults(
                size=variant.size, sampling=apply_config(variant.sampling), negative_prompt=variant.negative_prompt
            ),
            capabilities=Capabilities(
                size_multiple=2 * vae.stride,
                max_side=variant.max_side,
                concat_conditioning=variant.concat_conditioning,
                reference_images=reference_images,
                skippable_layer_count=self.count_skippable_layers(denoiser),
                teacache_polynomial=self.teacache_polynomial,
            ),
            latent=latent,
            text=TextEncoding(
                context_dim=self.get_context_dim(denoiser),
                max_tokens=options.model_args.text_length or variant.max_tokens,
                default_clip_skip=variant.default_clip_skip,
                clip_skip_range=range(1, min(clip_depths, default=0) + 1),
            ),
            prediction="flow",
            variant=variant.name,
            model_args=options.model_args,
            assumptions=(variant.assumption,) if variant.assumption else (),
            unsupported_reason=variant.unsupported_reason,
        )

"""The interface between the engine and a family's pipeline."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from sdcli.errors import NonFiniteError
from sdcli.kernels.reference import Kernels
from sdcli.media.header import Size
from sdcli.media.image_io import InputImage
from sdcli.networks.autoencoder_kl.config import VaeConfig
from sdcli.networks.autoencoder_kl.model import build_decoder, build_encoder
from sdcli.nn.scope import Scope
from sdcli.options.prompt import Prompt
from sdcli.options.sampling_settings import SamplingSettings
from sdcli.planning.memory_strategies import MemoryStrategy
from sdcli.sampling.guidance import ForwardPass
from sdcli.sampling.loop import PredictFunction
from sdcli.specs.family_spec import Model
from sdcli.specs.generation_config import GenerationSettings
from sdcli.specs.model_part import ModelPart
from sdcli.specs.network_config import Bands

PartLoader = Callable[[ModelPart], Scope]
COMPONENT_TITLES = {
    "te": "the text encoder (te)",
    "diffusion": "the diffusion model",
    "vae": "the VAE",
    "clipvision": "the CLIP vision encoder",
}


def check_finite(x: Tensor, component: str, message_suffix: str = "") -> Tensor:
    """Return `x`, an output of `component`, or raise `NonFiniteError`."""
    if not x.isfinite().all():
        raise NonFiniteError(f"{COMPONENT_TITLES[component]} gave NaN or infinity{message_suffix}")
    return x


def copy_to_host(kernels: Kernels, x: Tensor, component: str = "te") -> Tensor:
    """Return `x`, an output of `component`, on the host in f32. Raise `NonFiniteError` if it is not finite."""
    return check_finite(kernels.to_host(x).float(), component)


def apply_token_weights(kernels: Kernels, hidden_states: Tensor, weights: Sequence[Sequence[float]]) -> Tensor:
    """Scale each token by its weight and restore each chunk's mean. Return the concatenated chunks, on the host."""
    hidden_states = copy_to_host(kernels, hidden_states)
    if all(weight == 1 for chunk in weights for weight in chunk):
        return hidden_states.flatten(0, 1)
    scaled_states = hidden_states * torch.tensor(weights)[..., None]
    original_mean = hidden_states.mean((1, 2), keepdim=True, dtype=torch.float64)
    scaled_mean = scaled_states.mean((1, 2), keepdim=True, dtype=torch.float64)
    ratio = original_mean / scaled_mean
    return (scaled_states * torch.where(ratio.isfinite(), ratio, 1).float()).flatten(0, 1)


class Condition(NamedTuple):
    """The inputs of one guidance branch."""

    text: Tensor  # [tokens, hidden_size]
    vector: Tensor | None = None
    concat_conditioning: Tensor | None = None  # channels that are concatenated to the latent
    references: tuple[Tensor, ...] = ()  # latents


class ImageConditioning(NamedTuple):
    """The image inputs that all branches share."""

    control: Tensor | None = None  # pixels from -1 to 1, or their latent
    image_embeds: Tensor | None = None  # from the CLIP vision encoder, for each image


@dataclass(frozen=True, eq=False)
class Conditioning:
    settings: GenerationSettings
    branches: Sequence[Condition]
    image_conditioning: ImageConditioning = field(default_factory=ImageConditioning)


@dataclass(frozen=True)
class EncodedInputs:
    """The input images of one pass, as latents and masks."""

    init_latent: Tensor | None = None
    denoise_mask: Tensor | None = None  # 1 where the latent may change
    concat_pair: tuple[Tensor, Tensor] | None = None  # the concatenated channels with the image, and without it
    reference_latents: tuple[Tensor, ...] = ()
    image_conditioning: ImageConditioning = field(default_factory=ImageConditioning)

    def build_conditioning(self, settings: GenerationSettings, text_conditions: Sequence[Condition]) -> Conditioning:
        """Return these inputs combined with `text_conditions`, one for each of `settings.branch_kinds`."""
        branches = []
        for condition, kind in zip(text_conditions, settings.branch_kinds, strict=True):
            is_imageless = kind == "imageless"
            concat_conditioning = self.concat_pair[is_imageless] if self.concat_pair else None
            references = () if is_imageless else self.reference_latents
            branches.append(condition._replace(concat_conditioning=concat_conditioning, references=references))
        return Conditioning(settings, branches, self.image_conditioning)


class FrameEncoder(NamedTuple):
    """The engine's functions for encoding a video's input images. Tensors are [frames, H, W, C], on the host."""

    load_image: Callable[[InputImage], Tensor]  # to pixels at the output size
    load_control_image: Callable[[InputImage], Tensor]  # likewise, but its values are data and not colors
    encode_pixels: Callable[[Tensor], Tensor]  # to a normalized latent


class Denoiser:
    """`bind` copies a conditioning to the device and returns its predictor. Only the latest predictor is retained."""

    def __init__(self, bind: Callable[[Conditioning], PredictFunction], prediction: str | None) -> None:
        self.bind, self.prediction = bind, prediction
        self.predictors: dict[Conditioning, PredictFunction] = {}

    def get_predictor(self, conditioning: Conditioning) -> PredictFunction:
        if conditioning not in self.predictors:
            self.predictors.clear()
            self.predictors[conditioning] = self.bind(conditioning)
        return self.predictors[conditioning]

    def get_output_size(self, conditioning: Conditioning) -> Size:
        """Return the image size. A model that chooses its own size overrides this."""
        return conditioning.settings.width, conditioning.settings.height

    def predict(self, conditioning: Conditioning, x: Tensor, timestep: float, passes: Sequence[ForwardPass]) -> Tensor:
        return self.get_predictor(conditioning)(x, timestep, passes)


class SamplingStage(NamedTuple):
    """A denoiser that runs a consecutive range of a schedule's steps."""

    component: str  # its name in the plan
    load_denoiser: Callable[[PartLoader, MemoryStrategy], Denoiser]
    get_sampling: Callable[[GenerationSettings], SamplingSettings] = lambda settings: settings.sampling
    # Returns how many steps it runs, given the remaining sigmas.
    count_steps: Callable[[GenerationSettings, Sequence[float]], int] = lambda settings, sigmas: len(sigmas) - 1


TextEncoder = Callable[[GenerationSettings], list[Condition]]


def make_text_encoder(encode_prompt: Callable[[Prompt], Condition]) -> TextEncoder:
    """Return an encoder that calls `encode_prompt` once for each distinct prompt."""
    encode_prompt = cache(encode_prompt)
    return lambda settings: list(map(encode_prompt, settings.branch_prompts))


class Pipeline(ABC):
    """Each `load_` method loads one stage's networks, whose lifetime is its result's. Stages exchange CPU tensors."""

    def __init__(self, model: Model) -> None:
        self.parts, self.traits, self.circular_padding = model.parts, model.traits, model.circular_padding

    @abstractmethod
    def load_text_encoder(self, load: PartLoader, batch_settings: Sequence[GenerationSettings], /) -> TextEncoder:
        """Return an encoder for the guidance branches of any of `batch_settings`. It encodes a repeated prompt once."""

    @abstractmethod
    def load_denoiser(self, load: PartLoader, strategy: MemoryStrategy, /) -> Denoiser: ...

    def load_autoencoder(self, scope: Scope, bands: Bands | None, is_decoder: bool, /) -> Callable[[Tensor], Tensor]:
        """Return the VAE's decoder or encoder, which takes and returns tensors on the device."""
        return (build_decoder if is_decoder else build_encoder)(scope, self.parts["vae"].get_config(VaeConfig), bands)

    def list_sampling_stages(self) -> list[SamplingStage]:
        """Return the stages in execution order. The last one runs all remaining steps, and the pass of --hires."""
        return [SamplingStage("diffusion", self.load_denoiser)]

    def count_total_steps(self, settings: GenerationSettings) -> int:
        """Return the step count of the schedule that the sampling stages share."""
        return settings.sampling.steps

    def encode_video_inputs(self, settings: GenerationSettings, encoder: FrameEncoder) -> EncodedInputs:
        """Return the conditioning for the input images of a video. A text-to-video model has none."""
        return EncodedInputs()

"""The defaults, capabilities and input formats that a family infers for one model."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from sdcli.media.header import Size
from sdcli.options.sampling_settings import SamplingSettings
from sdcli.options.speed import TeaCachePolynomial
from sdcli.options.video import VideoSettings
from sdcli.options.weights import ModelArgs
from sdcli.specs.latent_format import LatentFormat

# What is concatenated to the latent's channels. `pix2pix` is `edit` with an encoding that is not normalized.
ConcatConditioning = Literal["inpaint", "fill", "edit", "pix2pix", "control"]


class ReferenceImageSpec(NamedTuple):
    """How a model is conditioned on reference images."""

    preset: str
    index_mode: str
    get_vae_size: Callable[[Size, int], Size]  # from the image's size and the target area
    sampling: SamplingSettings  # the defaults for a request with reference images
    crops: bool = False
    # From the image's size and its VAE size: the successive sizes that it is resized to for the vision encoder.
    get_vision_sizes: Callable[[Size, Size], tuple[Size, ...]] | None = None
    uses_zero_timestep: bool | None = None  # for the reference tokens; None if the denoiser does not support that


@dataclass(frozen=True, kw_only=True)
class GenerationDefaults:
    """The upstream values of the options that a request omits."""

    size: Size
    sampling: SamplingSettings
    negative_prompt: str = ""


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """The sizes, inputs and features that a model supports."""

    size_multiple: int
    max_side: int | None = None
    size_buckets: tuple[Size, ...] = ()  # if not empty, the only supported sizes
    predicts_size: bool = False  # selects a bucket unless a flag sets the size; none exceeds the default size's area
    concat_conditioning: ConcatConditioning | None = None
    reference_images: ReferenceImageSpec | None = None
    video: VideoSettings | None = None
    skippable_layer_count: int = 0
    supports_timestep_shift: bool = False
    teacache_polynomial: TeaCachePolynomial | None = None  # None if the denoiser does not support TeaCache

    @property
    def concatenates_reference(self) -> bool:
        return self.concat_conditioning in ("edit", "pix2pix")


@dataclass(frozen=True, kw_only=True)
class TextEncoding:
    """How prompts are tokenized and encoded."""

    context_dim: int  # values per token that the denoiser receives
    max_tokens: int | None = None  # longer prompts are truncated; None if they never are
    uses_clip_chunks: bool = False  # prompts are encoded only by CLIP, in chunks, and may contain embeddings
    tokenizer_bytes: int = 0  # resident RAM of a tokenizer that exceeds the planner's margins
    default_clip_skip: int | None = None  # None if --clip-skip does not apply
    clip_skip_range: range = range(0)
    omitted_clip_layers: int = 0  # final layers that the file lacks, which --clip-skip still counts
    zeroes_empty_negative: bool = True  # for a pipeline that can encode an empty negative prompt as zeros

    def require_max_tokens(self) -> int:
        """Return `max_tokens`, for a pipeline whose family always sets it."""
        if self.max_tokens is None:
            raise ValueError("max_tokens is None, but the pipeline truncates prompts")
        return self.max_tokens


@dataclass(frozen=True, kw_only=True)
class ModelTraits:
    """Everything that a family infers from one model's parts and options."""

    defaults: GenerationDefaults
    capabilities: Capabilities
    latent: LatentFormat
    text: TextEncoding
    prediction: str | None  # None if the denoiser must be probed
    variant: str = ""
    model_args: ModelArgs = field(default_factory=ModelArgs)
    assumptions: tuple[str, ...] = ()  # log messages for what was guessed instead of read
    unsupported_reason: str | None = None  # why the model, although recognized, cannot generate

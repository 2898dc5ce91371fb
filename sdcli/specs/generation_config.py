"""The settings of a generation request, with the model's defaults applied."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from sdcli.media.header import Size
from sdcli.options.devices import PrecisionOptions
from sdcli.options.prompt import Prompt
from sdcli.options.sampling_settings import GuidanceBranch, SamplingSettings
from sdcli.options.speed import CacheSettings
from sdcli.options.upscale import LATENT_UPSCALERS
from sdcli.options.video import VideoSettings

if TYPE_CHECKING:
    from sdcli.media.image_io import InputImage


class Reference(NamedTuple):
    image: "InputImage"
    size: Size | None  # at which it is encoded for the denoiser; None if it is not
    should_crop: bool  # to the aspect ratio of `size`, instead of stretching
    vision_sizes: tuple[Size, ...]  # the successive sizes to which it is resized for the vision encoder

    @property
    def sized_image(self) -> "InputImage":
        """`image` with a size limit that includes `size`, which a second pass may have replaced."""
        sizes = list(filter(None, (self.image.min_size, self.size)))
        return self.image.limit_size(*sizes)


@dataclass(frozen=True)
class Inputs:
    requested_size: Size = (0, 0)  # before rounding to the model's size multiple
    is_size_deferred: bool = False  # the denoiser chooses the size; the settings' size is only used for planning
    init_image: "InputImage | None" = None
    strength: float = 1
    mask: "InputImage | None" = None
    mask_composite: bool = True  # pixels outside the mask are copied from `init_image`
    seed: int | None = None  # for sampling the VAE posterior, if it differs from the batch's first seed
    references: tuple[Reference, ...] = ()
    index_mode: str = "increase"
    clean_references: bool = False  # the references are conditioned on timestep 0
    control_image: "InputImage | None" = None
    canny: bool = False
    control_strength: float = 1
    control_mode: int = 0
    encodes_control: bool = False
    ip_adapter_image: "InputImage | None" = None
    ip_adapter_strength: float = 1
    end_image: "InputImage | None" = None  # a video's last frame
    control_frames: tuple["InputImage", ...] = ()  # of --control-video

    @property
    def images(self) -> dict[str, list["InputImage"]]:
        """The input images, by flag."""
        images_by_flag: dict[str, list[InputImage | None]] = {
            "--init-img": [self.init_image],
            "--mask": [self.mask],
            "--ref-image": [reference.image for reference in self.references],
        }
        images_by_flag |= {
            "--control-image": [self.control_image],
            "--ip-adapter-image": [self.ip_adapter_image],
            "--end-img": [self.end_image],
        }
        return {flag: list(filter(None, images)) for flag, images in images_by_flag.items()}

    def list_sized_images(self, requested_size: Size) -> list["InputImage"]:
        """Return every image with the size limit at which a pass of `requested_size` decodes it."""
        resized_images = filter(
            None, (self.init_image, self.mask, self.control_image, self.end_image, *self.control_frames)
        )
        references = (reference.sized_image for reference in self.references)
        return [
            *(image.limit_size(requested_size) for image in resized_images),
            *references,
            *filter(None, [self.ip_adapter_image]),
        ]


class Hires(NamedTuple):
    settings: "GenerationSettings"  # of the second pass
    upscaler: str
    steps: int
    strength: float

    @property
    def is_pixel_space(self) -> bool:
        return self.upscaler not in LATENT_UPSCALERS


@dataclass(frozen=True)
class GenerationSettings:
    prompt: Prompt
    negative_prompt: Prompt
    clip_skip: int | None
    width: int
    height: int
    seeds: range
    rng: str
    sampler_rng: str
    sampling: SamplingSettings
    prediction: str | None  # None if it is detected by running the denoiser
    precision: PrecisionOptions
    inputs: Inputs = field(default_factory=Inputs)
    recorded_flags: tuple[
        tuple[str, str], ...
    ] = ()  # the label and value of each given flag that is embedded in the output
    hires: Hires | None = None
    video: VideoSettings | None = None
    caching: CacheSettings | None = None

    def resolve_size(self, size: Size) -> "GenerationSettings":
        """Return these settings with the `size` that the denoiser chose, if the size was deferred."""
        if not self.inputs.is_size_deferred:
            return self
        return replace(self, width=size[0], height=size[1], inputs=replace(self.inputs, requested_size=size))

    @property
    def passes(self) -> tuple["GenerationSettings", ...]:
        return (self, self.hires.settings) if self.hires else (self,)

    @property
    def frames(self) -> int:
        return self.video.frame_count if self.video else 1

    @property
    def reference_frame_count(self) -> int:
        """The number of leading latent frames that encode a reference image and are not decoded."""
        return int(bool(self.video and self.video.conditioning_mode == "control" and self.inputs.init_image))

    @property
    def latent_frames(self) -> int:
        return self.reference_frame_count + (self.video.latent_frames if self.video else 1)

    @property
    def encodes_output_size(self) -> bool:
        has_frame_conditioning = self.video and self.video.conditioning_mode in ("frames", "control")
        return bool(self.inputs.init_image or self.inputs.encodes_control or has_frame_conditioning)

    @property
    def branch_kinds(self) -> tuple[GuidanceBranch, ...]:
        """The guidance branches that any of the model's denoisers runs."""
        high_noise_branches = self.video.high_noise.branches if self.video and self.video.high_noise else ()
        return tuple(dict.fromkeys((*self.sampling.branches, *high_noise_branches)))

    @property
    def branch_prompts(self) -> tuple[Prompt, ...]:
        """The prompt of each of `branch_kinds`."""
        return tuple(self.prompt if kind == "prompt" else self.negative_prompt for kind in self.branch_kinds)

    @property
    def embedding_files(self) -> list[Path]:
        embeddings = (embedding for prompt in self.branch_prompts for embedding in prompt.embeddings)
        return sorted({embedding.file for embedding in embeddings if not embedding.is_bundled})

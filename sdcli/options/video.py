"""The flags of -M vid_gen, and the settings that result from applying them to a model's defaults."""

import logging
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from sdcli.options.flag import (
    Flag,
    ValueParser,
    make_number_parser,
    make_optional_int_parser,
    parse_fraction,
    parse_path,
    parse_scale,
)
from sdcli.options.sampler_names import AUTO
from sdcli.options.sampling import (
    MAX_STEPS,
    SAMPLERS,
    ExtraSampleArgs,
    parse_extra_sample_args,
    parse_layer_indices,
    parse_sampler,
)
from sdcli.options.sampling_settings import SamplingSettings
from sdcli.options.scopes import (
    VIDEO,
    FlagScope,
)

log = logging.getLogger(__name__)

MAX_FRAMES, MAX_FPS = 4093, 240  # the limits of Wan's position embedding and of the video containers
HIGH_NOISE = "high_noise_"


def _make_high_noise_flag(
    name: str, metavar: str = "", parser: ValueParser = str, choices: tuple[str, ...] = (), joins_values: bool = False
) -> Flag:
    return Flag(
        f"--high-noise-{name}",
        f"Overrides --{name} for the high-noise model; {AUTO} is that model's default.",
        metavar,
        lambda text: AUTO if text.lower() == AUTO else parser(text),
        choices and (*choices, AUTO),
        joins_values=joins_values,
        label=f"High noise {name.replace('-', ' ')}",
    )


@dataclass(frozen=True)
class VideoOptions:
    """Video"""

    SCOPE: ClassVar[FlagScope] = VIDEO

    video_frames: Annotated[
        int | None,
        Flag(
            "--video-frames", "Rounded down to 4n+1. Default: the model's.", "N", make_number_parser(int, 1, MAX_FRAMES)
        ),
    ] = None
    fps: Annotated[int | None, Flag("--fps", "Default: the model's.", "N", make_number_parser(int, 1, MAX_FPS))] = None
    end_img: Annotated[str | None, Flag("--end-img", "The last frame; -i is the first.", "IMAGE")] = None
    control_video: Annotated[
        Path | None, Flag("--control-video", "Frames for VACE to follow, sorted by name.", "DIR", parse_path)
    ] = None
    vace_strength: Annotated[
        float | None,
        Flag("--vace-strength", "Default: 1.", "X", make_number_parser(float, 0, 100), label="VACE strength"),
    ] = None
    moe_boundary: Annotated[
        float | None,
        Flag(
            "--moe-boundary",
            "The sigma below which the low-noise model runs.",
            "X",
            parse_fraction,
            label="MoE boundary",
        ),
    ] = None
    high_noise_steps: Annotated[
        int | None,
        Flag(
            "--high-noise-steps",
            "Steps of the high-noise model, added to --steps. Default: --steps is split at --moe-boundary.",
            "N",
            make_optional_int_parser(MAX_STEPS),
            label="High noise steps",
        ),
    ] = None
    high_noise_sampling_method: Annotated[
        str | None, _make_high_noise_flag("sampling-method", parser=parse_sampler, choices=SAMPLERS)
    ] = None
    high_noise_cfg_scale: Annotated[float | str | None, _make_high_noise_flag("cfg-scale", "X", parse_scale)] = None
    high_noise_eta: Annotated[float | str | None, _make_high_noise_flag("eta", "X", parse_scale)] = None
    high_noise_slg_scale: Annotated[
        float | str | None, _make_high_noise_flag("slg-scale", "X", make_number_parser(float, -1000, 1000))
    ] = None
    high_noise_skip_layers: Annotated[
        tuple[int, ...] | str | None, _make_high_noise_flag("skip-layers", "LIST", parse_layer_indices)
    ] = None
    high_noise_skip_layer_start: Annotated[
        float | str | None, _make_high_noise_flag("skip-layer-start", "X", parse_fraction)
    ] = None
    high_noise_skip_layer_end: Annotated[
        float | str | None, _make_high_noise_flag("skip-layer-end", "X", parse_fraction)
    ] = None
    high_noise_extra_sample_args: Annotated[
        ExtraSampleArgs | str | None,
        _make_high_noise_flag("extra-sample-args", "KEY=VALUE,...", parse_extra_sample_args, joins_values=True),
    ] = None

    @property
    def high_noise_overrides(self) -> dict[str, Any]:
        """The high-noise sampling flags that were given, by field of `SamplingOptions`. A value may be AUTO."""
        values = {name: getattr(self, HIGH_NOISE + name) for name in HIGH_NOISE_SAMPLING_FIELDS}
        return {name: value for name, value in values.items() if value is not None}


# --high-noise-steps is added to --steps, and does not override it.
HIGH_NOISE_SAMPLING_FIELDS = tuple(
    field.name.removeprefix(HIGH_NOISE)
    for field in fields(VideoOptions)
    if field.name.startswith(HIGH_NOISE) and field.name != "high_noise_steps"
)


@dataclass(frozen=True)
class VideoSettings:
    """A model's default video settings, or the resolved settings of one generation."""

    # The conditioning images: none ("text"), a first or last frame as extra channels ("frames"), a first frame that
    # replaces part of the latent ("start"), or VACE's inputs ("control").
    conditioning_mode: Literal["text", "frames", "start", "control"] = "text"
    frame_count: int = 81
    fps: int = 16
    frame_stride: int = 4  # video frames per latent frame, after the first
    clip_frame_count: int = 0  # how many of the first and last frames are also encoded by CLIP
    control_strength: float = 1
    boundary: float = 0.875  # the high-noise model runs the steps that start at this sigma or above
    high_noise: SamplingSettings | None = None  # None if there is no high-noise model
    high_noise_steps: int | None = None  # None: `boundary` splits the steps

    @property
    def latent_frames(self) -> int:
        return 1 + (self.frame_count - 1) // self.frame_stride

    def apply_options(self, options: VideoOptions) -> "VideoSettings":
        """Return these settings overridden by `options`, with the frame count rounded down to a supported value."""
        requested_count = options.video_frames or self.frame_count
        frame_count = requested_count - (requested_count - 1) % self.frame_stride
        if frame_count != requested_count:
            log.warning(
                "--video-frames %d is rounded down to %d: this model generates %dn+1 frames",
                requested_count,
                frame_count,
                self.frame_stride,
            )
        strength = self.control_strength if options.vace_strength is None else options.vace_strength
        boundary = self.boundary if options.moe_boundary is None else options.moe_boundary
        return replace(
            self, frame_count=frame_count, fps=options.fps or self.fps, control_strength=strength, boundary=boundary
        )

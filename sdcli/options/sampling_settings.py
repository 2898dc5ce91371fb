"""Sampling settings: a model's defaults, or the result of applying the sampling flags to them."""

import math
import struct
from dataclasses import dataclass
from typing import Literal, NamedTuple

from sdcli.options.noise import SpacingConfig, TrainingSchedule
from sdcli.options.sampling import ExtraSampleArgs

GuidanceBranch = Literal["prompt", "negative", "imageless"]


def round_to_float32(value: float) -> float:
    """Return `value` rounded to float32, to match sd-cli wherever it truncates a float32 product to an integer."""
    return struct.unpack("f", struct.pack("f", value))[0]


def count_steps(steps: int, strength: float) -> int:
    """Return how many of a schedule's last steps run. As in sd-cli, it is one more than `strength` suggests."""
    return min(int(round_to_float32(steps * round_to_float32(strength))) + 1, steps) if strength else 0


class NoiseScaling(NamedTuple):
    """Noise whose standard deviation is proportional to the image's side: 1 at `base_area`, and at most `max_std`."""

    base_area: float  # in latent pixels
    max_std: float

    def compute_std(self, area: int) -> float:
        return min(math.sqrt(area / self.base_area), self.max_std)


class FlowConfig(NamedTuple):
    """How a flow model's schedules are shifted toward high noise."""

    shift: float  # the shift factor of sd-cli's timestep-based schedulers
    # The `publisher` scheduler's mu, the log of the shift factor, at `base_image_seq_len` and at `max_image_seq_len`.
    # It is interpolated linearly.
    mu_range: tuple[float, float]
    max_image_seq_len: int = 4096
    terminal: float = 0  # if nonzero, the schedule is stretched so that its last step starts at this sigma
    ends_at_sigma_min: bool = False  # true for SD3; other schedules end at 1 / steps, before the shift
    flag_is_exponent: bool = False  # sd-cli reads --flow-shift as the factor's log for this family
    base_image_seq_len: int = 256
    noise_scaling: NoiseScaling | None = None  # None: the noise has unit variance
    is_dynamic: bool = False  # the configuration sets use_dynamic_shifting
    has_linear_shift: bool = False  # `mu_range` contains the factor itself, not its log
    has_fitted_shift: bool = False  # the `flux2` scheduler's formula replaces `mu_range`
    is_inverted: bool = False  # the network's time runs from 0 at pure noise to 1, and it predicts clean - noise


class SkipLayerGuidance(NamedTuple):
    """Guidance away from the prediction that the denoiser makes without the blocks in `layers`."""

    scale: float
    layers: frozenset[int]
    start: float
    end: float

    def get_active_steps(self, step_count: int) -> range:
        """Return the numbers, counted from 1, of the steps to which this guidance applies."""
        start, end = (
            int(round_to_float32(round_to_float32(fraction) * (step_count + 1))) for fraction in (self.start, self.end)
        )
        return range(start + 1, end)


@dataclass(frozen=True)
class SamplingSettings:
    """A model's default sampling settings, or the resolved settings of one generation."""

    steps: int = 20
    sampler: str = "euler_a"
    scheduler: str = "discrete"
    cfg_scale: float = 7
    guidance: float | None = None  # the distilled guidance scale; None if the denoiser has no such input
    eta: float = 0
    sigmas: tuple[float, ...] = ()
    flow: FlowConfig | None = None
    fixed_shift: float | None = None  # the factor from --flow-shift, which overrides every schedule's shift
    # Rescales each 2x2 patch of the guided output to the norm of the conditional output; "limit" only scales down.
    cfg_norm: Literal["match", "limit"] | None = None
    ays_table: str = "sd1"  # the key of the model's Align Your Steps table; an unknown key selects "sd1"
    img_cfg_scale: float = 1
    timestep_shift: int = 0
    skip_layers: SkipLayerGuidance | None = None
    extra_args: ExtraSampleArgs = ExtraSampleArgs()  # noqa: RUF009 (it is frozen)
    training: TrainingSchedule = TrainingSchedule()  # noqa: RUF009 (it is immutable)
    spacing: SpacingConfig | None = None  # None: the model has no scheduler configuration
    # Descriptions of configuration keys that are errors unless a flag replaces the default sampler or scheduler.
    unsupported_sampler_setting: str | None = None
    unsupported_schedule_setting: str | None = None

    @property
    def branches(self) -> tuple[GuidanceBranch, ...]:
        """The guidance branches to evaluate. `imageless` is the negative prompt without the input images."""
        is_required_by_branch: dict[GuidanceBranch, bool] = {
            "prompt": True,
            # Its weight in the guided output is the difference of the two scales.
            "negative": {self.cfg_scale, *self.extra_args.guidance_schedule} != {self.img_cfg_scale},
            "imageless": self.img_cfg_scale != 1,
        }
        return tuple(branch for branch, is_required in is_required_by_branch.items() if is_required)

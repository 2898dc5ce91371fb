"""Guidance: selects the forward passes of a step and combines their outputs.

Classifier-free guidance (CFG) is from Ho and Salimans (2022), "Classifier-Free Diffusion Guidance". The separate image
scale is from Brooks et al. (2023), "InstructPix2Pix". Skip-layer guidance follows Stability AI's SD3.5 code.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sdcli.nn.block_cache import BlockCache
from sdcli.options.sampling_settings import SamplingSettings

# The L2 norm of a unit-variance SDXL latent at 1024 px. It makes `apg_norm_threshold` independent of the image size.
APG_REFERENCE_NORM = 256


class ForwardPass(NamedTuple):
    """One evaluation of the denoiser."""

    branch_index: int  # into `SamplingSettings.branches`
    skipped_layers: frozenset[int] = frozenset()
    block_cache: BlockCache | None = None


# Runs the passes, and returns their outputs concatenated along the frame dimension.
RunPasses = Callable[[Sequence[ForwardPass]], Tensor]


class StepRange(NamedTuple):
    """The position of one sampler run in a schedule that several denoisers share."""

    start_step: int
    total_steps: int


class Guider:
    """Computes the guided output of each step. An instance serves one sampler run, since it stores APG's momentum."""

    def __init__(self, settings: SamplingSettings, step_count: int, step_range: StepRange | None = None) -> None:
        self.step_range = step_range or StepRange(0, step_count)
        self.settings, self.step_count = settings, step_count
        self.momentum_buffer: Tensor | None = None

    def __call__(self, run_passes: RunPasses, step_number: int, is_predictor: bool) -> tuple[Tensor, Tensor]:
        """Return the guided output and the output of the least conditioned branch. `step_number` starts at 1."""
        branches, slg = self.settings.branches, self.settings.skip_layers
        passes = [ForwardPass(index) for index in range(len(branches))]
        # As in sd-cli, the first call of a two-call step has no skip-layer guidance.
        if slg and (is_predictor or step_number not in slg.get_active_steps(self.step_count)):
            slg = None
        if slg and self.settings.extra_args.slg_uncond and "negative" in branches:
            passes[1] = ForwardPass(1, slg.layers)
        if slg and slg.scale:
            passes.append(ForwardPass(0, slg.layers))
        outputs = run_passes(passes).chunk(len(passes))
        guided = self._apply_cfg(dict(zip(branches, outputs, strict=False)), self._get_cfg_scale(step_number))
        if slg and slg.scale:
            guided = guided + slg.scale * (outputs[0] - outputs[-1])
        return guided, outputs[len(branches) - 1]

    def _get_cfg_scale(self, step_number: int) -> float:
        """Return a step's scale. As in sd-cli, `guidance_schedule` is read backward from its second-to-last entry."""
        scales = self.settings.extra_args.guidance_schedule
        start_step, total_steps = self.step_range
        entry_count = total_steps + (len(scales) == total_steps + 1)
        index = max(entry_count - 1 - start_step - step_number, 0)
        return scales[index] if index < len(scales) else self.settings.cfg_scale

    def _apply_cfg(self, outputs: dict[str, Tensor], cfg_scale: float) -> Tensor:
        """Combine `outputs`, which are keyed by branch."""
        args, image_scale = self.settings.extra_args, self.settings.img_cfg_scale
        cond = outputs["prompt"]
        if len(outputs) == 1:
            return cond
        uncond = outputs["negative" if "negative" in outputs else "imageless"]
        guided = torch.lerp(uncond, cond, cfg_scale)
        if len(outputs) == 3:
            guided += (image_scale - 1) * (uncond - outputs["imageless"])
        if "negative" in outputs:
            base, gain = cond, cfg_scale - 1 or image_scale - 1
        else:
            base, gain = uncond, cfg_scale
        if gain and (args.apg_eta != 1 or args.apg_momentum or args.apg_norm_threshold):
            guided = base + gain * self._apply_apg((guided - base) / gain, cond)
        if self.settings.cfg_norm:
            return _rescale_to_cond_norm(guided, cond, only_reduce=self.settings.cfg_norm == "limit")
        return guided

    def _apply_apg(self, update: Tensor, cond: Tensor) -> Tensor:
        """Add momentum to `update`, clip its norm, and scale its component parallel to `cond` by `apg_eta`.

        This is adaptive projected guidance, from Sadat et al. (2024), "Eliminating Oversaturation and Artifacts of High
        Guidance Scales in Diffusion Models".
        """
        args = self.settings.extra_args
        if self.momentum_buffer is not None:
            update = update + args.apg_momentum * self.momentum_buffer
        self.momentum_buffer = update
        if args.apg_norm_threshold and (norm := APG_REFERENCE_NORM * math.sqrt(update.square().mean())):
            ratio, smoothing = args.apg_norm_threshold / norm, args.apg_norm_threshold_smoothing
            smoothing_divisor = (1 + min(ratio, 1 / ratio) ** (1 / smoothing)) ** smoothing if smoothing else 1
            update = update * (min(ratio, 1) / smoothing_divisor)
        projection = (update * cond).sum() / cond.square().sum().clamp(min=1e-30)
        return update + (args.apg_eta - 1) * projection * cond


def _rescale_to_cond_norm(guided: Tensor, cond: Tensor, only_reduce: bool) -> Tensor:
    """Scale each token (2x2 latent pixels) of `guided` to the norm of that token in `cond`."""
    cond_norm, guided_norm = (F.avg_pool2d(output.square().sum(-1), 2).sqrt() for output in (cond, guided))
    ratio = (cond_norm / guided_norm.clamp(min=1e-8)).clamp(max=1 if only_reduce else torch.inf)
    return guided * ratio.repeat_interleave(2, 1).repeat_interleave(2, 2)[..., None]

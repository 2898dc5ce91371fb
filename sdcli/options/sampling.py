"""The sampling flags and their parsers."""

import re
from dataclasses import dataclass
from itertools import pairwise
from typing import Annotated, ClassVar, get_type_hints

from sdcli.options.flag import Flag, make_key_value_parser, make_number_parser, parse_bool, parse_fraction, parse_scale
from sdcli.options.sampler_names import AUTO, parse_sampler_name, parse_scheduler_name
from sdcli.options.scopes import (
    GENERATION,
    Capability,
    FlagScope,
    require_capability,
)

MAX_STEPS = 10_000
SAMPLERS = (
    *("euler", "euler_a", "heun", "dpm2", "dpm++2s_a", "dpm++2m", "dpm++2mv2", "ipndm", "ipndm_v", "lcm"),
    *("ddim_trailing", "tcd", "res_multistep", "res_2s", "er_sde", "euler_cfg_pp", "euler_a_cfg_pp", "euler_ge"),
    *("dpm++2m_sde", "dpm++2m_sde_bt", "lms"),
)
STOCHASTIC_SAMPLERS = ("euler_a", "dpm++2s_a", "er_sde", "euler_a_cfg_pp", "dpm++2m_sde", "dpm++2m_sde_bt")
ETA_SAMPLERS = (*STOCHASTIC_SAMPLERS, "ddim_trailing", "tcd", "res_multistep", "res_2s", "euler_ge")
TABLE_SCHEDULERS = ("ays", "gits")
FLOW_SCHEDULERS = ("ltx2", "logit_normal", "flux", "flux2", "publisher")
DYNAMIC_SHIFT_SCHEDULERS, STRETCHED_SCHEDULERS = ("flux", "ltx2", "publisher"), ("ltx2", "publisher")
SCHEDULERS = (
    *("discrete", "normal", "karras", "exponential", "sgm_uniform", "simple", "smoothstep", "kl_optimal", "lcm"),
    *("bong_tangent", "beta", *TABLE_SCHEDULERS, *FLOW_SCHEDULERS),
)


def _split_list(text: str) -> list[str]:
    return re.findall(r"[^][,\s]+", text)


def parse_sigmas(text: str) -> tuple[float, ...]:
    sigmas = tuple(map(make_number_parser(float, 0, 1e6), _split_list(text)))
    if not 2 <= len(sigmas) <= MAX_STEPS + 1 or min(sigmas[:-1]) < 1e-9:
        raise ValueError("expected at least two sigmas, of which only the last may be 0")
    if sigmas[0] == sigmas[-1] or any(sigma_next > sigma for sigma, sigma_next in pairwise(sigmas)):
        raise ValueError("expected decreasing sigmas, such as 1,0.6,0")
    return sigmas


def parse_sampler(text: str) -> str | None:
    """Return the sampler that `text` names, or None for the model's default."""
    sampler, _ = parse_sampler_name(text)
    return None if sampler == AUTO else sampler


def parse_scheduler(text: str) -> str | None:
    scheduler = parse_scheduler_name(text)
    return None if scheduler == AUTO else scheduler


def parse_layer_indices(text: str) -> tuple[int, ...]:
    return tuple(map(make_number_parser(int, 0, 9999), _split_list(text)))


def parse_guidance_schedule(text: str) -> tuple[float, ...]:
    scales: list[float] = []
    for item in text.removesuffix("+").split("+"):
        scale, separator, count = item.partition("x")
        if not separator or len(scales) > MAX_STEPS:
            raise ValueError(f"expected SCALExCOUNT items joined by +, such as 3x5+7x15, for at most {MAX_STEPS} steps")
        scales += [parse_scale(scale)] * make_number_parser(int, 1, MAX_STEPS)(count)
    return tuple(scales)


@dataclass(frozen=True)
class ExtraSampleArgs:
    """The keys of --extra-sample-args, each annotated with its parser and the name of its precondition."""

    guidance_schedule: Annotated[tuple[float, ...], parse_guidance_schedule, ""] = ()
    apg_eta: Annotated[float, make_number_parser(float, -100, 100), "guidance"] = 1
    apg_momentum: Annotated[float, make_number_parser(float, -1, 1), "guidance"] = 0
    apg_norm_threshold: Annotated[float, make_number_parser(float, 0, 1e6), "guidance"] = 0
    apg_norm_threshold_smoothing: Annotated[float, make_number_parser(float, 0, 100), "threshold"] = 0
    slg_uncond: Annotated[bool, parse_bool, "negative"] = False
    noise_clip_std: Annotated[float, make_number_parser(float, 0, 100), "lcm"] = 0
    noise_scale_start: Annotated[float, make_number_parser(float, 0, 100), "lcm"] = 1
    noise_scale_end: Annotated[float | None, make_number_parser(float, 0, 100), "lcm"] = None
    gamma: Annotated[float, make_number_parser(float, -100, 100), "euler_ge"] = 2
    lms_max_order: Annotated[int, make_number_parser(int, 1, 32), "lms"] = 4
    lms_shift: Annotated[int, make_number_parser(int, 0, 32), "lms"] = 1
    lms_divisions: Annotated[int, make_number_parser(int, 1, 100_000), "lms"] = 1000
    base_shift: Annotated[float | None, make_number_parser(float, -10, 10), "ramp"] = None
    max_shift: Annotated[float | None, make_number_parser(float, -10, 10), "ramp"] = None
    stretch: Annotated[bool, parse_bool, "stretching"] = True
    terminal: Annotated[float | None, make_number_parser(float, 0.001, 0.99), "stretch"] = None
    alpha: Annotated[float, make_number_parser(float, 0.01, 100), "beta"] = 0.6
    beta: Annotated[float, make_number_parser(float, 0.01, 100), "beta"] = 0.6
    mu: Annotated[float, make_number_parser(float, -10, 10), "logit_normal"] = 0
    std: Annotated[float, make_number_parser(float, 0.01, 10), "logit_normal"] = 1.75
    logsnr_min: Annotated[float, make_number_parser(float, -40, 0), "logit_normal"] = -15
    logsnr_max: Annotated[float, make_number_parser(float, 0, 40), "logit_normal"] = 18
    resolution_aware: Annotated[bool, parse_bool, "logit_normal"] = True
    strength_as_noise_level: Annotated[bool, parse_bool, "image"] = False
    force_first_sigma: Annotated[bool, parse_bool, "noise level"] = False


EXTRA_KEYS = {name: hint.__metadata__ for name, hint in get_type_hints(ExtraSampleArgs, include_extras=True).items()}
parse_extra_sample_args = make_key_value_parser(
    ExtraSampleArgs, **{name: parser for name, (parser, _) in EXTRA_KEYS.items()}
)


@dataclass(frozen=True)
class SamplingOptions:
    """Sampling"""

    SCOPE: ClassVar[FlagScope] = GENERATION

    steps: Annotated[
        int | None, Flag("--steps", "Default: the model's.", "N", make_number_parser(int, 1, MAX_STEPS))
    ] = None
    sampling_method: Annotated[
        str | None,
        Flag("--sampling-method", "Default: euler_a for UNets, else euler.", parser=parse_sampler, choices=SAMPLERS),
    ] = None
    scheduler: Annotated[
        str | None,
        Flag("--scheduler", "Default: the model's. normal means discrete.", parser=parse_scheduler, choices=SCHEDULERS),
    ] = None
    sigmas: Annotated[
        tuple[float, ...],
        Flag(
            "--sigmas",
            "A custom schedule, such as 1,0.6,0.",
            "LIST",
            parse_sigmas,
            joins_values=True,
            label="Custom Sigmas",
        ),
    ] = ()
    cfg_scale: Annotated[
        float | None,
        Flag("--cfg-scale", "The CFG scale; 1 skips the negative prompt. Default: the model's.", "X", parse_scale),
    ] = None
    img_cfg_scale: Annotated[
        float | None,
        Flag(
            "--img-cfg-scale",
            "The CFG scale of an edit model's image. Default: 1.",
            "X",
            parse_scale,
            label="Image CFG scale",
        ),
    ] = None
    guidance: Annotated[
        float | None,
        Flag(
            "--guidance",
            "For models that take guidance as an input.",
            "X",
            parse_scale,
            scope=require_capability(Capability.GUIDANCE),
        ),
    ] = None
    eta: Annotated[float | None, Flag("--eta", "Scale of the noise that a sampler adds.", "X", parse_scale)] = None
    flow_shift: Annotated[
        float | None,
        Flag(
            "--flow-shift",
            "Shifts a flow model's schedule.",
            "X",
            make_number_parser(float, -50, 50),
            label="Flow shift",
            scope=require_capability(Capability.FLOW),
        ),
    ] = None
    timestep_shift: Annotated[
        int,
        Flag(
            "--timestep-shift",
            "For NitroFusion: 250 or 500.",
            "N",
            make_number_parser(int, 0, 1000),
            label="Timestep shift",
            scope=require_capability(Capability.TIMESTEP_SHIFT),
        ),
    ] = 0
    slg_scale: Annotated[
        float,
        Flag(
            "--slg-scale",
            "Skip-layer guidance; 2.5 suits SD3.5 Medium.",
            "X",
            make_number_parser(float, -1000, 1000),
            label="SLG scale",
            scope=require_capability(Capability.SKIP_LAYERS),
        ),
    ] = 0
    skip_layers: Annotated[
        tuple[int, ...] | None,
        Flag(
            "--skip-layers",
            "The blocks that it skips. Default: 7,8,9.",
            "LIST",
            parse_layer_indices,
            label="Skip layers",
            scope=require_capability(Capability.SKIP_LAYERS),
        ),
    ] = None
    skip_layer_start: Annotated[
        float | None,
        Flag(
            "--skip-layer-start",
            "The fraction of steps at which it starts. Default: 0.01.",
            "X",
            parse_fraction,
            label="Skip layer start",
            scope=require_capability(Capability.SKIP_LAYERS),
        ),
    ] = None
    skip_layer_end: Annotated[
        float | None,
        Flag(
            "--skip-layer-end",
            "The fraction of steps at which it ends. Default: 0.2.",
            "X",
            parse_fraction,
            label="Skip layer end",
            scope=require_capability(Capability.SKIP_LAYERS),
        ),
    ] = None
    extra_sample_args: Annotated[
        ExtraSampleArgs | None,
        Flag(
            "--extra-sample-args",
            "See docs/sampling.md.",
            "KEY=VALUE,...",
            parse_extra_sample_args,
            joins_values=True,
            label="Extra sample args",
        ),
    ] = None


def get_default_eta(sampler: str | None) -> float:
    return float(sampler in STOCHASTIC_SAMPLERS)

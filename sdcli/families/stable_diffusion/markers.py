"""The sampling settings of a single-file UNet checkpoint, translated to diffusers' configuration keys.

The sources are marker tensors, header metadata, and the original YAML configuration beside the file.
"""

import math
import re
from contextlib import suppress
from itertools import pairwise
from typing import Any

from sdcli.checkpoints.tensors import Checkpoint, Settings
from sdcli.checkpoints.values import read_floats
from sdcli.options.noise import DEFAULT_EDM_PARAMETERS, NUM_TRAIN_TIMESTEPS, compute_alphas_cumprod, compute_betas

Sections = dict[str, dict[str, Any]]

PLAYGROUND_MEAN, PLAYGROUND_STD = [-1.6574, 1.886, -1.383, 2.5155], [8.4927, 5.9022, 6.5498, 5.2299]
PLAYGROUND_SCALING_FACTOR = 0.5
PREDICTION_HEADER_KEYS = ("modelspec.prediction_type", "modelspec.predict_key", "prediction_type")
YAML_KEYS = {"linear_start": "beta_start", "linear_end": "beta_end"}
MAX_YAML_CHARACTERS = 1 << 16
BF16_PRECISION = 2**-8
MIN_BETA = 1e-6  # separates timesteps whose cumulative alphas were rounded to one value


def merge_marker_settings(denoiser: Checkpoint, base: Checkpoint) -> Sections:
    """Return both files' settings with their markers applied. Those of `base` apply only if `denoiser` has none."""
    sections = {name: dict(section) for name, section in {**base.settings, **denoiser.settings}.items()}
    for name, section in (_read_sections(denoiser) or _read_sections(base)).items():
        sections[name] = sections.get(name, {}) | section
    return sections


def _read_sections(source: Checkpoint) -> Sections:
    """In increasing precedence: the header, the YAML file, tensor values, the configuration, a prediction marker."""

    def get_configured(section: str) -> Settings:
        return {key: value for key, value in source.settings.get(section, {}).items() if value is not None}

    scheduler = _read_header(source) | _read_yaml(source) | _read_trained_betas(source)
    sections: Sections = {}
    prediction = None
    if {"edm_mean", "edm_std"} <= source.tensors.keys():
        scheduler |= DEFAULT_EDM_PARAMETERS["edm"]._asdict()
        sections["vae"] = {**_read_edm_statistics(source), **get_configured("vae")}
        prediction = "epsilon"
    elif "edm_vpred.sigma_max" in source.tensors:
        scheduler |= _read_edm_v_range(source) | {"sigma_schedule": "exponential"}
        prediction = "v_prediction"
    elif "v_pred" in source.tensors:
        prediction = "v_prediction"
    scheduler |= get_configured("scheduler")
    if prediction:
        scheduler["prediction_type"] = prediction
    if "ztsnr" in source.tensors:
        scheduler["rescale_betas_zero_snr"] = True
    return sections | ({"scheduler": scheduler} if scheduler else {})


def _read_header(source: Checkpoint) -> dict[str, Any]:
    def get_text(key: str) -> str:
        text = source.metadata.get(key, "").strip().lower()
        return "" if text in ("none", "null") else text

    settings: dict[str, Any] = {}
    if prediction := next(filter(None, map(get_text, PREDICTION_HEADER_KEYS)), None):
        settings["prediction_type"] = prediction
    elif get_text("ss_v_parameterization") in ("true", "1") or get_text("modelspec.architecture").endswith("768-v"):
        settings["prediction_type"] = "v_prediction"
    if get_text("ss_zero_terminal_snr") in ("true", "1"):
        settings["rescale_betas_zero_snr"] = True
    return settings


def _read_yaml(source: Checkpoint) -> dict[str, Any]:
    """Match a few scalar keys as text. Nothing that the file names is imported."""
    if not source.path.is_file() or not (path := source.path.with_suffix(".yaml")).is_file():
        return {}
    with path.open(encoding="utf-8", errors="replace") as file:
        text = file.read(MAX_YAML_CHARACTERS)
    scalars = dict(re.findall(r"""^[ \t]*(\w+):[ \t]*["']?([\w.+-]+)""", text, re.MULTILINE))
    settings: dict[str, Any] = {key: scalars[name] for name, key in YAML_KEYS.items() if name in scalars}
    for key, value in settings.items():
        with suppress(ValueError):  # a value that stays a string is rejected with the rest of the configuration
            settings[key] = float(value)
    if "parameterization" in scalars:
        settings["prediction_type"] = scalars["parameterization"]
    elif re.search(r"^[ \t]*target:.*\.VScaling\b", text, re.MULTILINE):  # SDXL's configuration format
        settings["prediction_type"] = "v_prediction"
    return settings


def _read_trained_betas(source: Checkpoint) -> dict[str, Any]:
    """Read `alphas_cumprod`, unless it is invalid, or is Stable Diffusion's table rounded to the file's precision."""
    if "alphas_cumprod" not in source.tensors:
        return {}
    alphas = read_floats(source.tensors["alphas_cumprod"])
    is_decreasing = all(earlier >= later >= 0 for earlier, later in pairwise([1, *alphas]))
    if len(alphas) != NUM_TRAIN_TIMESTEPS or not is_decreasing or alphas[-2] == 0:
        return {}
    standard_alphas = compute_alphas_cumprod(compute_betas())
    if all(math.isclose(*pair, rel_tol=BF16_PRECISION) for pair in zip(alphas, standard_alphas, strict=True)):
        return {}
    return {"trained_betas": [max(1 - later / earlier, MIN_BETA) for earlier, later in pairwise([1, *alphas])]}


def _read_edm_statistics(source: Checkpoint) -> dict[str, Any]:
    """Tensors without usable values are only markers, and imply Playground 2.5's statistics."""
    mean, std = (read_floats(source.tensors[name]) for name in ("edm_mean", "edm_std"))
    if not (len(mean) == len(std) == len(PLAYGROUND_MEAN) and math.isfinite(sum(mean + std)) and min(std) > 0):
        mean, std = PLAYGROUND_MEAN, PLAYGROUND_STD
    return {"latents_mean": mean, "latents_std": std, "scaling_factor": PLAYGROUND_SCALING_FACTOR}


def _read_edm_v_range(source: Checkpoint) -> dict[str, Any]:
    """A tensor without one positive value is only a marker, and leaves the default."""
    settings = DEFAULT_EDM_PARAMETERS["edm_v"]._asdict()
    for key in ("sigma_min", "sigma_max"):
        ref = source.tensors.get(f"edm_vpred.{key}")
        values = read_floats(ref) if ref else []
        if len(values) == 1 and 0 < values[0] < math.inf:
            settings[key] = float(f"{values[0]:.7g}")  # the decimal number that was stored as float32
    return settings

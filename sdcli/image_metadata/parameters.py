"""Formats the parameters text: sd-cli's fields, in the layout that A1111-style readers parse."""

import json
import os
import re
from collections.abc import Iterable, Mapping

from sdcli import __version__
from sdcli.options.table import FIELDS
from sdcli.specs.generation_config import GenerationSettings, Hires

# A prompt that a parser would split or trim. Surrounding whitespace is significant to a language model.
AMBIGUOUS_PROMPT = re.compile(r"^Negative prompt:|\A\{\s*\"|\A\s|\s\Z|\r", re.MULTILINE)
RAW_LABELS = ("Raw prompt", "Raw negative prompt")
# By flag. sd-cli's name for every text encoder is TE.
FILE_LABELS = {
    "--clip_l": "TE",
    "--clip_g": "TE",
    "--t5xxl": "TE",
    "--llm": "TE",
    "--llm_vision": "TE",
    "--diffusion-model": "Unet",
    "--high-noise-diffusion-model": "High noise Unet",
    "--vae": "VAE",
    "--taesd": "TAESD",
    "--control-net": "ControlNet model",
    "--ip-adapter": "IP-Adapter",
    "--clip_vision": "CLIP vision",
    "--upscale-model": "Upscaler",
}
IMAGE_LABELS = {
    "--init-img": "Init image",
    "--mask": "Mask image",
    "--ref-image": "Reference image",
    "--control-image": "Control image",
    "--ip-adapter-image": "IP-Adapter image",
    "--end-img": "End image",
}


def format_parameters(
    settings: GenerationSettings,
    seed: int,
    files: Mapping[str, str],
    model_hash: str | None,
    extra_fields: Mapping[str, str | None],
) -> str:
    """Return the parameters text of the image that `settings` and `seed` generate.

    `files` maps each model option's field name to a base name. `extra_fields` are appended by label, except those that
    are None.
    """
    sampling, inputs, size = settings.sampling, settings.inputs, (settings.width, settings.height)
    video = settings.video
    file_names = {flag: files[FIELDS[flag]] for flag in FILE_LABELS if FIELDS[flag] in files}
    encoders = [flag[2:] for flag in file_names if FILE_LABELS[flag] == "TE"]
    images = [(IMAGE_LABELS[flag], image) for flag, flag_images in inputs.images.items() for image in flag_images]
    encoding_seed = settings.seeds[0] if inputs.seed is None else inputs.seed
    fields: list[tuple[str, object]] = [
        ("Steps", sampling.steps),
        ("CFG scale", _format_float(sampling.cfg_scale)),
        ("Guidance", None if sampling.guidance is None else _format_float(sampling.guidance)),
        ("Eta", _format_float(sampling.eta)),
        ("Seed", seed),
        ("Size", "{}x{}".format(*size)),
        ("Model hash", model_hash),
        ("Model", files.get("model")),
        ("RNG", settings.rng),
        ("Sampler RNG", settings.sampler_rng if settings.sampler_rng != settings.rng else None),
        ("Sampler", f"{sampling.sampler} {sampling.scheduler}"),
        *((FILE_LABELS[flag], name) for flag, name in file_names.items()),
        ("TE role", " ".join(encoders) if encoders != ["clip_l", "clip_g"][: len(encoders)] else None),
        ("Clip skip", settings.clip_skip),
        ("Prediction", None if settings.prediction == "flow" else settings.prediction),
        *((label, os.path.basename(image.name)) for label, image in images),
        ("Image hashes", " ".join(image.digest for _, image in images) or None),
        ("Control video", " ".join(image.digest for image in inputs.control_frames) or None),
        ("Denoising strength", inputs.strength if inputs.init_image and not video else None),
        ("Mask composite", ("on" if inputs.mask_composite else "off") if inputs.mask else None),
        *(_build_hires_fields(settings.hires, bool(inputs.init_image)) if settings.hires else ()),
        ("Video frames", video and video.frame_count),
        ("FPS", video and video.fps),
        (
            "Encoding seed",
            encoding_seed if settings.encodes_output_size and not video and encoding_seed != seed else None,
        ),
        ("Asked size", "{}x{}".format(*inputs.requested_size) if images and inputs.requested_size != size else None),
        *settings.recorded_flags,
        *extra_fields.items(),
        ("Linear scale", settings.precision.linear_scale or None),
        ("Attention scale", settings.precision.attn_scale or None),
    ]
    prompts = settings.prompt.text, settings.negative_prompt.text
    if any(AMBIGUOUS_PROMPT.search(prompt) for prompt in prompts):
        fields += zip(RAW_LABELS, prompts, strict=True)
    lines = [settings.prompt.text]
    if settings.negative_prompt.text:
        lines.append(f"Negative prompt: {settings.negative_prompt.text}")
    return "\n".join([*lines, format_fields(fields)])


def format_fields(fields: Iterable[tuple[str, object]]) -> str:
    """Return the settings line of the `fields` that are not None, followed by sdcli's version."""
    fields = (*fields, ("Version", f"sdcli {__version__}"))
    return ", ".join(f"{key}: {_quote_value(str(value))}" for key, value in fields if value is not None)


def _build_hires_fields(hires: Hires, has_init: bool) -> list[tuple[str, object]]:
    return [
        ("Hires upscaler", hires.upscaler),
        ("Hires resize", f"{hires.settings.width}x{hires.settings.height}"),
        ("Hires steps", hires.steps),
        ("Hires denoising strength" if has_init else "Denoising strength", hires.strength),
    ]


def _format_float(value: float) -> str:
    """Format `value` with six decimals, as sd-cli does, unless that would lose precision."""
    return f"{value:f}" if float(f"{value:f}") == value else repr(value)


def _quote_value(value: str) -> str:
    value = re.sub("[\ud800-\udfff]", "\ufffd", value)  # a file name may be invalid Unicode
    return json.dumps(value, ensure_ascii=False) if re.search(r'[,:"\n\r]|^[\[{\s]|\s$', value) else value

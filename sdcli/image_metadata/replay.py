"""From an image's settings to flags. Only flags that shape a picture can come out, and files only as bare names."""

import math
import re
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import takewhile

from sdcli.errors import SdcliError
from sdcli.image_metadata.generation import Generation
from sdcli.image_metadata.lora_lists import append_lora_tags
from sdcli.image_metadata.parameters import FILE_LABELS, IMAGE_LABELS, RAW_LABELS
from sdcli.image_metadata.payloads import parse_json_list
from sdcli.image_metadata.prompt_tags import confine_prompt_tags, escape_non_lora_tags
from sdcli.image_metadata.settings_line import repeats
from sdcli.options.sampler_names import AUTO, parse_sampler_name, parse_scheduler_name
from sdcli.options.sampling import default_eta
from sdcli.options.table import FIELDS, FLAGS
from sdcli.options.tags import LORA_TAG, PATH_SEPARATOR
from sdcli.options.video import HIGH_NOISE, HIGH_NOISE_SAMPLING_FIELDS

# What A1111 chooses for a sampler.
AUTOMATIC = {"dpm++2m": "karras", "dpm++2s_a": "karras", "dpm2": "karras", "dpm++2m_sde": "exponential"}
TORCH_NOISE = ("ComfyUI", "SwarmUI", "InvokeAI", "Fooocus")
RNGS = {"gpu": "cuda", "nv": "cuda"}
SAME_FLAGS = ("sdcli", "stable-diffusion.cpp")
OWN_FIELDS = {
    "Sampler RNG": "--sampler-rng",
    "Prediction": "--prediction",
    "Linear scale": "--linear-scale",
    "Attention scale": "--attn-scale",
    "VAE tile size": "--vae-tile-size",
    "VAE tile overlap": "--vae-tile-overlap",
    "Encoding seed": "--encoding-seed",
    "Mask composite": "--mask-composite",
    "Video frames": "--video-frames",
    "FPS": "--fps",
} | {flag.label: flag.name for flag in FLAGS.values() if flag.label}
FILE_FIELDS = {label: flag for flag, label in FILE_LABELS.items() if label != "TE"} | {"vae": "--vae"}
# sd-cli's field does not say which kind of encoder it is, so that goes by its name.
ENCODER_NAMES = {
    "--clip_g": r"clip.?g",
    "--clip_l": "clip|vit.?l",
    "--t5xxl": "t5",
    "--llm_vision": "mmproj",
    "--llm": "qwen|m(in)?istral|gemma|llama",
}
# ComfyUI's text encoder types for the families whose --flow-shift is the logarithm of the factor.
LOGARITHMIC_SHIFT_TYPES = ("flux", "chroma", "longcat_image")
T5_TYPES = ("wan", "chroma")
GUIDANCE_FIELDS = ("guidance", "Distilled CFG Scale", "fluxguidancescale")  # ComfyUI and InvokeAI, Forge, SwarmUI
# Fields that describe a run without shaping its picture.
REMARKS = re.compile(
    r"version|hash|^app$|date|time|civitai|metadata|operations|pipeline|backend|^(images|imageformat|aspectratio)$"
    r"|request_type|n_samples|generation_mode|^type$|^full_|^Compute type$",
    re.IGNORECASE,
)
NEUTRAL = ("0", "0.0", "false", "none", "null", "automatic", "default (model)", "inf", "[]", "{}")
MAX_NAMED = 12


@dataclass
class Replay:
    flags: dict[str, str | None] = field(default_factory=dict)  # None for a switch
    files: list[tuple[str, str]] = field(default_factory=list)  # flags and base names
    dropped: list[str] = field(default_factory=list)

    def add(self, flag: str, value: object) -> None:
        if value is not None and not FLAGS[FIELDS[flag]].takes_value:
            self.flags[flag] = None
        elif value is not None:
            try:
                FLAGS[FIELDS[flag]].value(str(value))
                self.flags[flag] = str(value)
            except ValueError:
                self.dropped.append(f"{flag} {str(value)[:40]}")

    def add_file(self, flag: str, name: str | None) -> None:
        base = PATH_SEPARATOR.split(name or "")[-1]
        if base.strip(".") and base.isprintable() and base.lower() not in NEUTRAL:
            self.files.append((flag, base))

    @property
    def complaint(self) -> str:
        more = f" and {len(self.dropped) - MAX_NAMED} more" * (len(self.dropped) > MAX_NAMED)
        return f"these settings cannot be honoured: {', '.join(self.dropped[:MAX_NAMED])}{more}"


def replay(found: Generation | None) -> Replay:
    if found is None or found == Generation(found.writer):
        raise SdcliError("it holds no generation settings")
    result, other = Replay(), dict(found.other)
    _add_prompts(result, found, other)
    if embeddings := re.findall(r"(?<![^,:])([^,:]+):", other.get("TI hashes", "")):
        result.dropped.append(f"--embd-dir (for {','.join(embeddings)[:80]})")
    numbers = {
        "--seed": found.seed,
        "--steps": found.steps,
        "--cfg-scale": found.cfg_scale,
        "--clip-skip": found.clip_skip,
    }
    for flag, value in (numbers | {"--width": found.width, "--height": found.height}).items():
        result.add(flag, value)
    result.dropped += ["the size (not recorded)"] * (found.width is None)
    _add_sampling(result, found)
    rng = other.pop("RNG", None) or other.pop("rand_device", None) or ("cpu" if found.writer in TORCH_NOISE else None)
    result.add("--rng", rng and RNGS.get(rng.lower(), rng.lower()))

    _add_files(result, found, other)
    _add_hires(result, other)
    if found.writer in SAME_FLAGS:
        for name, flag in OWN_FIELDS.items():
            result.add(flag, other.pop(name, None))
        result.add("--mode", "vid_gen" if "--video-frames" in result.flags else None)
        result.flags |= {"--vae-tiling": None} if "--vae-tile-size" in result.flags else {}
        # sd-cli writes infinity, or whatever was in memory, for an eta that was not given.
        eta = other.pop("Eta", "")
        # The sampler's own default is left out too, so that it does not cling to another sampler.
        if re.fullmatch(r"\d{1,3}(\.\d+)?(e-\d+)?", eta) and float(eta) != default_eta(
            result.flags.get("--sampling-method")
        ):
            result.add("--eta", eta)
        # sd-cli writes a guidance for every model.
        if (guidance := other.pop("Guidance", None)) and (found.writer == "sdcli" or "Unet" in found.other):
            result.add("--guidance", guidance)
    else:
        for name in GUIDANCE_FIELDS:
            result.add("--guidance", other.pop(name, None))
    if found.writer == "ComfyUI":
        _add_comfyui_settings(result, found, other)
    if found.writer == "sdcli":
        types = re.findall(r"=(\w+)", other.get("Compute type", ""))
        _pin_unrecorded_settings(result, found)
        result.add("--dtype", next((name for name in ("f16", "bf16") if name in types), "f32"))
    result.dropped += [
        key[:40] for key, value in other.items() if not REMARKS.search(key) and value.lower() not in NEUTRAL
    ]
    return result


def _is_version_0_1(found: Generation) -> bool:
    return found.other.get("Version", "").startswith("sdcli 0.1.")


def _pin_unrecorded_settings(result: Replay, found: Generation) -> None:
    """Add the flags that keep a model's default or an inherited value from replacing a setting that was not used."""
    if found.clip_skip is None and found.cfg_scale != 1:  # only families without CLIP have a default negative prompt
        result.flags.setdefault("--negative-prompt", "")
    if not _is_version_0_1(found):
        return
    if "--strength" in result.flags and not float(result.flags["--strength"] or 0):
        result.add("--strength", 0.00001)  # that version ran one step
    if found.other.keys() & {"Canny", "IP-Adapter"}:
        result.dropped.append("version 0.1's processing of the control or IP-Adapter image")
    if "--video-frames" in result.flags:
        for name in HIGH_NOISE_SAMPLING_FIELDS:  # in that version the high-noise expert inherited nothing
            if FLAGS[name].name in result.flags:
                result.flags.setdefault(FLAGS[HIGH_NOISE + name].name, AUTO)


def _add_prompts(result: Replay, found: Generation, other: dict[str, str]) -> None:
    prompt = other.pop(RAW_LABELS[0], found.prompt or "")
    negative = other.pop(RAW_LABELS[1], found.negative_prompt or "")
    if _is_version_0_1(found):
        prompt, negative = (escape_non_lora_tags(text, found.clip_skip is not None) for text in (prompt, negative))
    if found.writer not in SAME_FLAGS:
        prompt = append_lora_tags(prompt, other, result.dropped)
    if '"lora"' in other.get("Civitai resources", "") and not LORA_TAG.search(prompt):
        result.dropped.append("the LoRAs in Civitai resources (no file names are recorded)")
    result.add("--prompt", confine_prompt_tags(prompt, result.dropped) if prompt else None)
    negative = confine_prompt_tags(negative, result.dropped)
    result.dropped += LORA_TAG.findall(negative)
    result.add("--negative-prompt", LORA_TAG.sub("", negative) if negative else None)


def _guess_encoder_flag(file_name: str) -> str:
    base_name = PATH_SEPARATOR.split(file_name)[-1]
    return next((flag for flag, pattern in ENCODER_NAMES.items() if re.search(pattern, base_name, re.IGNORECASE)), "")


def _add_comfyui_settings(result: Replay, found: Generation, other: dict[str, str]) -> None:
    encoder_type = other.pop("text_encoder_type", "")
    encoders = [str(name) for name in parse_json_list(other.pop("text_encoders", ""))]
    default_flag = "" if len(encoders) > 1 else "--t5xxl" if encoder_type in T5_TYPES else "--llm"
    for name in encoders:
        flag = _guess_encoder_flag(name) or default_flag
        if flag and flag not in dict(result.files):
            result.add_file(flag, name)
        else:
            result.dropped.append(f"text encoder {PATH_SEPARATOR.split(name)[-1][:80]}")

    shift = other.pop("shift", None)
    is_logarithmic = encoder_type.startswith(LOGARITHMIC_SHIFT_TYPES) if encoder_type else "--guidance" in result.flags
    with suppress(ValueError):  # `add` reports a shift that is not a number
        shift = shift and f"{math.log(float(shift)) if is_logarithmic else float(shift):g}"
    result.add("--flow-shift", shift)
    result.add("--sigmas", other.pop("sigmas", None))
    result.add("--eta", other.pop("eta", None))

    if frame_count := other.pop("length", None):
        result.add("--mode", "vid_gen")
        result.add("--video-frames", frame_count)
        result.add("--fps", other.pop("fps").removesuffix(".0") if "fps" in other else None)
    if (high_noise_steps := other.pop("high_noise_steps", None)) and found.steps:
        result.add_file("--high-noise-diffusion-model", other.pop("high_noise_unet_name", None))
        result.add("--high-noise-steps", high_noise_steps)
        result.add("--steps", found.steps - int(result.flags.get("--high-noise-steps") or 0))
        result.add("--high-noise-cfg-scale", other.pop("high_noise_cfg_scale", None))
        _add_sampler(result, "--high-noise-sampling-method", other.pop("high_noise_sampler", None))


def _add_files(result: Replay, found: Generation, other: dict[str, str]) -> None:
    def taken(label: str) -> list[str]:
        return [other.pop(name) for name in takewhile(other.__contains__, repeats(label))]

    is_diffusion_model = found.writer == "ComfyUI" and other.pop("unet_name", None) is not None
    result.add_file("--diffusion-model" if is_diffusion_model else "--model", found.model)
    if found.writer == "stable-diffusion.cpp" and other.get("VAE") == found.model:
        other.pop("VAE", None)  # sd-cli repeats the checkpoint when it was given no --vae
    for label, flag in FILE_FIELDS.items():
        result.add_file(flag, other.pop(label, None))
    roles = [f"--{role}" for role in other.pop("TE role", "clip_l clip_g").split()] if found.writer == "sdcli" else []
    for name in taken("TE"):
        flag = roles.pop(0) if roles else _guess_encoder_flag(name)
        result.add_file(flag, name) if flag in ENCODER_NAMES else result.dropped.append(f"TE {name[:40]}")
    if found.writer != "sdcli":
        return
    for flag, label in IMAGE_LABELS.items():
        for name in taken(label):
            result.add_file(flag, name) if name != "-" else result.dropped.append(f"{flag} (from stdin)")
    if other.pop("Control video", None):
        result.dropped.append("--control-video (its folder is not recorded)")
    if any(flag == "--mask" for flag, _ in result.files):
        other.setdefault("Mask composite", "off")  # version 0.1 neither composited nor recorded it
    if any(flag == "--init-img" for flag, _ in result.files):
        result.add("--strength", other.pop("Denoising strength", None))
    for flag, side in zip(("--width", "--height"), other.pop("Asked size", "").split("x"), strict=False):
        result.add(flag, side or None)


def _add_hires(result: Replay, other: dict[str, str]) -> None:
    """`Hires upscale` is a factor to A1111, and the upscaler's name to sd-cli."""
    either = other.pop("Hires upscale", "")
    is_factor = bool(re.fullmatch(r"[\d.]+", either))
    if not (upscaler := other.pop("Hires upscaler", "" if is_factor else either)) and not is_factor:
        return
    result.add("--hires", True)
    result.add("--hires-upscaler", upscaler or None)
    result.add("--hires-scale", either if is_factor else other.pop("Hires scale", None))
    for flag, side in zip(("--hires-width", "--hires-height"), other.pop("Hires resize", "").split("x"), strict=False):
        result.add(flag, side or None)
    result.add("--hires-steps", other.pop("Hires steps", None))
    strength = other.pop("Hires denoising strength", None) or other.pop("Denoising strength", None)
    result.add("--hires-denoising-strength", strength)


def _add_sampling(result: Replay, found: Generation) -> None:
    scheduler = _add_sampler(result, "--sampling-method", found.sampler)
    if found.scheduler and found.scheduler.lower() == "automatic":
        scheduler = scheduler or AUTOMATIC.get(result.flags.get("--sampling-method") or "")
    elif found.scheduler:
        try:
            scheduler = parse_scheduler_name(found.scheduler)
        except ValueError:
            result.dropped.append(f"--scheduler {found.scheduler[:40]}")
    result.add("--scheduler", None if scheduler == AUTO else scheduler)


def _add_sampler(result: Replay, flag: str, name: str | None) -> str | None:
    """Add `flag` for the sampler `name`, and return the scheduler that the name implies."""
    if not name:
        return None
    try:
        sampler, scheduler = parse_sampler_name(name)
    except ValueError:
        result.dropped.append(f"{flag} {name[:40]}")
        with suppress(ValueError):  # as in `DPM++ SDE Karras`
            return parse_scheduler_name(name.rpartition(" ")[2])
        return None
    result.add(flag, None if sampler == AUTO else sampler)
    return scheduler

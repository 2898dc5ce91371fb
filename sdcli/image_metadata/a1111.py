"""Parses A1111's parameters text, which Forge, SD.Next, Civitai, sd-cli and sdcli also write: prompts, then fields."""

import re
from dataclasses import replace
from typing import Any

from sdcli.image_metadata.generation import Generation, build_generation
from sdcli.image_metadata.parameters import RAW_LABELS
from sdcli.image_metadata.payloads import parse_json_object
from sdcli.image_metadata.settings_line import NEGATIVE_LABEL, SettingsLine, find_settings_line

NEGATIVE_PROMPT_LINE = re.compile(rf"^{NEGATIVE_LABEL}: ?", re.MULTILINE)
INLINE_NEGATIVE_PROMPT = re.compile(rf"[, ] ?{NEGATIVE_LABEL}: ?")
# As in `euler_a karras`. A1111's names, such as `Euler a`, are capitalized.
SAMPLER_AND_SCHEDULER = re.compile(r"([a-z]\S*) (\S+)")
FIELD_LABELS = {
    "seed": "Seed",
    "steps": "Steps",
    "cfg_scale": "CFG scale|CFG Scale|Guidance Scale",
    "sampler": "Sampler|SDCPP Sampler",
    "scheduler": "Schedule type|SDCPP Schedule|Scheduler",
    "clip_skip": "Clip skip|CLIP Skip|CLiP-skip",
    "model": "Model",
}


def _detect_writer(fields: dict[str, Any]) -> str:
    version = fields.get("Version", "")
    if version.startswith("sdcli"):
        return "sdcli"
    if version.startswith("stable-diffusion.cpp"):
        return "stable-diffusion.cpp"
    if "App" in fields:
        return fields["App"]
    if any(key.startswith("Civitai") for key in fields):
        return "Civitai"
    if "Seed Mode" in fields:
        return "Draw Things"
    if version_match := re.match(r"\w*(Fooocus|ComfyUI)\w*", version):
        return version_match[0]
    return "Forge" if re.match(r"f\d|classic|neo", version) else "A1111"


def _split_prompts(text: str, settings: SettingsLine | None) -> tuple[str, str]:
    """Return the prompt and the negative prompt, which may be before, on or after the settings line."""
    before, after = (text[: settings.start], text[settings.end :]) if settings else (text, "")
    separator = NEGATIVE_PROMPT_LINE
    if settings and settings.shares_line:
        before = before.rstrip().removesuffix(",")
        separator = NEGATIVE_PROMPT_LINE if NEGATIVE_PROMPT_LINE.search(before) else INLINE_NEGATIVE_PROMPT
    prompt, *negative = separator.split(before, maxsplit=1)
    return prompt, "".join(negative or NEGATIVE_PROMPT_LINE.split(after, maxsplit=1)[1:])


def parse_parameters(text: str) -> Generation | None:
    """Return the settings in `text`, or None if it has neither a settings line nor a negative prompt."""
    text = text.replace("\r\n", "\n")
    settings = find_settings_line(text)
    if not settings and not NEGATIVE_PROMPT_LINE.search(text):
        return None
    fields = settings.fields if settings else {}
    prompt, negative = _split_prompts(text, settings)
    negative = negative or fields.pop(NEGATIVE_LABEL, "")
    writer = _detect_writer(fields)
    sampler_match = SAMPLER_AND_SCHEDULER.fullmatch(fields.get("Sampler", ""))
    if sampler_match and writer in ("sdcli", "stable-diffusion.cpp"):
        fields["Sampler"], fields["Scheduler"] = sampler_match.groups()
    # Some writers repeat the prompts in an unambiguous field, or as they were typed.
    recorded_prompts = parse_json_object(fields.pop("SDCPP", None)).get("prompt")
    if isinstance(recorded_prompts, dict) and "<lora:" not in prompt:
        prompt, negative = recorded_prompts.get("positive", prompt), recorded_prompts.get("negative", negative)
    raw_prompts = {label: fields.pop(label, "") for label in RAW_LABELS} if RAW_LABELS[0] in fields else {}
    prompt, negative = raw_prompts.values() or (prompt, negative)
    generation = build_generation(writer, fields | {"prompt": prompt, "negative_prompt": negative}, **FIELD_LABELS)
    untrimmed_prompts = {
        label: text for label, text in raw_prompts.items() if writer == "sdcli" and text != text.strip()
    }
    return replace(generation, other={**generation.other, **untrimmed_prompts})

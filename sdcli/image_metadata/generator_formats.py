"""Detects which generator wrote an image's metadata, and parses the formats that use JSON."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from itertools import takewhile
from typing import Any, BinaryIO

from sdcli.image_metadata import a1111, comfyui
from sdcli.image_metadata.comfyui_workflow import convert_workflow
from sdcli.image_metadata.containers import ContainerListing
from sdcli.image_metadata.generation import Generation, build_generation
from sdcli.image_metadata.payloads import Record, parse_json_object
from sdcli.image_metadata.settings_line import iterate_numbered_keys
from sdcli.image_metadata.texts import Texts, extract_texts, read_alpha_channel_text

# In order of precedence: a generator that writes several of these puts its complete record in the first.
PRIMARY_TEXT_KEYS = ("parameters", "invokeai_metadata", "sd-metadata", "prompt", "usercomment", "comment")
SECONDARY_TEXT_KEYS = ("xpcomment", "imagedescription", "description", "makernote")
DGL_ENTRY_POINT = re.compile(r"^fn main\(", re.MULTILINE)
DREAM_FLAGS = {"s": "steps", "S": "seed", "W": "width", "H": "height", "C": "cfg_scale", "A": "sampler"}


def read_generation(listing: ContainerListing, file: BinaryIO) -> Generation | None:
    """Return the settings in the entries of `listing`, or else in the alpha channel of `file`; None if absent."""
    generation = parse_generation_texts(extract_texts(listing.metadata))
    if generation is None and listing.has_alpha and (alpha_text := read_alpha_channel_text(file)):
        return parse_generation_texts({"parameters": alpha_text})
    return generation


def parse_generation_texts(texts: Texts) -> Generation | None:
    """Return the settings in the first of `texts`, by precedence, that has a known format; None if none has."""
    for name in (*PRIMARY_TEXT_KEYS, *SECONDARY_TEXT_KEYS):
        for key in takewhile(texts.__contains__, iterate_numbered_keys(name)):
            if record := _parse_nested_json(texts[key]):
                generation = next(filter(None, _iterate_json_candidates(record, texts)), None)
            else:
                generation = None if _is_dgl_program(name, texts[key]) else a1111.parse_parameters(texts[key])
            if generation:
                return generation
    if "dream" in texts:
        return _parse_invokeai_command(texts["dream"])
    return _read_comfyui_workflow(texts.get("workflow"))


def _parse_nested_json(value: Any) -> Record:
    """Return the object in a value that is encoded as JSON up to twice, as in ComfyUI's video tags."""
    if isinstance(value, str) and value.startswith('"{'):
        with suppress(ValueError):
            value = json.loads(value, strict=False)
    return value if isinstance(value, dict) else parse_json_object(value)


def _is_dgl_program(name: str, text: str) -> bool:
    """Return whether `text` is the program that some versions of sd-cli write to a video's comment tag.

    An sdcli prompt may quote such a program.
    """
    return name == "comment" and bool(DGL_ENTRY_POINT.search(text)) and text.rstrip().endswith("}")


def _read_comfyui_workflow(value: Any) -> Generation | None:
    workflow = _parse_nested_json(value)
    if "nodes" not in workflow:
        return None
    return comfyui.parse_api_graph(convert_workflow(workflow)) or Generation("ComfyUI")


def _iterate_json_candidates(record: Record, texts: Texts) -> Iterator[Generation | None]:
    """Yield the result of each parser that may apply to `record`, from the most specific to the most generic."""
    if isinstance(swarm_fields := record.get("sui_image_params"), dict):
        yield build_generation("SwarmUI", swarm_fields, negative_prompt="negativeprompt", cfg_scale="cfgscale")
    if "positive_prompt" in record or "generation_mode" in record:
        fields = record | {"model": _get_model_name(record.get("model")), "vae": _get_model_name(record.get("vae"))}
        yield build_generation(
            "InvokeAI", fields, prompt="positive_prompt", sampler="scheduler", scheduler="", clip_skip=""
        )
    if "app_id" in record and isinstance(image := record.get("image"), dict):
        yield _parse_legacy_invokeai(image, record.get("model_weights"))
    if "c" in record and ("v2" in record or "seed_mode" in record or "scale" in record):
        fields = {key: value for key, value in record.items() if key not in ("v2", "profile")}
        yield build_generation("Draw Things", fields, prompt="c", negative_prompt="uc", cfg_scale="scale")
    if comment := parse_json_object(record.get("Comment")):  # NovelAI's PNG chunks, combined into one text
        comment.pop("Comment", None)
        yield from _iterate_json_candidates(
            comment, {key.lower(): value for key, value in record.items() if isinstance(value, str)}
        )
    if "NovelAI" in texts.get("software", "") or ("uc" in record and "scale" in record):
        fields = {"prompt": texts.get("description"), "model": texts.get("source")} | record
        yield build_generation("NovelAI", fields, negative_prompt="uc", cfg_scale="scale", scheduler="noise_schedule")
    if civitai_fields := parse_json_object(record.get("extraMetadata")):  # beside a ComfyUI graph
        yield build_generation(
            "Civitai", civitai_fields, negative_prompt="negativePrompt", cfg_scale="cfgScale", clip_skip="clipSkip"
        )
    yield comfyui.parse_api_graph(record)
    for nested_graph in (record.get("prompt"), record.get("Prompt")):
        yield comfyui.parse_api_graph(_parse_nested_json(nested_graph))
    yield _read_comfyui_workflow(record.get("workflow"))
    yield _parse_generic_json(record, texts)


def _get_model_name(model: Any) -> Any:
    return model.get("name", model.get("model_name")) if isinstance(model, dict) else model


def _parse_generic_json(record: Record, texts: Texts) -> Generation | None:
    """Parse the JSON of Fooocus, its forks, and any other generator that uses the common field names."""
    if not {"prompt", "Prompt"} & record.keys():
        return None
    writer_match = re.search(
        r"\b\w*Fooocus\w*", " ".join(str(record.get(key)) for key in ("version", "Version", "software"))
    )
    is_fooocus = "fooocus_scheme" in texts or {"sharpness", "Sharpness", "full_prompt"} & record.keys()
    default_writer = "Fooocus" if is_fooocus else "unknown"
    return build_generation(
        writer_match[0] if writer_match else default_writer,
        record,
        prompt="prompt|Prompt",
        negative_prompt="negative_prompt|Negative|Negative Prompt|negativePrompt",
        seed="seed|Seed",
        steps="steps|Steps|num_inference_steps",
        cfg_scale="guidance_scale|cfg|cfg_scale|cfgScale|Guidance Scale",
        sampler="sampler|sampler_name|Sampler",
        scheduler="scheduler|Scheduler",
        model="base_model|base_model_name|Base Model|model|use_stable_diffusion_model",
    )


def _split_bracketed_prompt(prompt: str) -> Record:
    """Return both prompts. Early versions of InvokeAI wrote the negative one in square brackets inside `prompt`."""
    negatives = re.findall(r"\[([^\[\]]*)\]", prompt)
    return {"prompt": re.sub(r"\[[^\[\]]*\]", "", prompt), "negative_prompt": " ".join(negatives)}


def _parse_legacy_invokeai(image: Record, model: Any) -> Generation:
    prompt = image.get("prompt")
    if isinstance(prompt, list):
        prompt = " ".join(str(part.get("prompt", "")) for part in prompt if isinstance(part, dict))
    return build_generation("InvokeAI", image | _split_bracketed_prompt(str(prompt or "")) | {"model": model})


def _parse_invokeai_command(command: str) -> Generation:
    prompt, *flags = re.split(r" -([A-Za-z]) ?(?=\S)", command)
    fields = {DREAM_FLAGS.get(flag, flag): value for flag, value in zip(flags[::2], flags[1::2], strict=True)}
    return build_generation("InvokeAI", fields | _split_bracketed_prompt(prompt.strip('" ')))

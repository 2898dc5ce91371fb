"""`--from-image`: the flags that reproduce an image, and the check that its input files are unchanged."""

import logging
import os
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path

from sdcli.adapters.file_search import find_embedding_file, resolve_lora_file
from sdcli.checkpoints.directories import DEMO_NAME
from sdcli.checkpoints.sources import open_checkpoint
from sdcli.errors import InvalidMediaError, InvalidRequestError, SdcliError
from sdcli.generation.fingerprint import EMBEDDING, LORA, NEGATIVE_EMBEDDING, InputHashes, has_recorded_embeddings
from sdcli.generation.validated_request import ValidatedRequest
from sdcli.image_metadata.containers import list_entries
from sdcli.image_metadata.generation import Generation
from sdcli.image_metadata.generator_formats import read_generation
from sdcli.image_metadata.parameters import IMAGE_LABELS
from sdcli.image_metadata.replay import ReplaySettings, build_replay_settings
from sdcli.media.image_io import open_image_file
from sdcli.options.prompt import MAX_CHARACTERS
from sdcli.options.table import FIELDS, FLAGS, RawArguments
from sdcli.options.tags import EMBEDDING_TAG, LORA_TAG, parse_tag
from sdcli.options.upscale import BUILT_IN_UPSCALERS, find_upscaler_file
from sdcli.options.video import HIGH_NOISE, HIGH_NOISE_SAMPLING_FIELDS

log = logging.getLogger(__name__)

MODEL_SUFFIXES = ("", ".safetensors", ".ckpt")
MODEL_FIELDS = ("model", "diffusion_model")
PROMPT_FIELDS = ("prompt", "prompt_file")
NEGATIVE_PROMPT_FIELDS = ("negative_prompt", "negative_prompt_file")
# For each role that is not simply a flag's field: the flags with which a user chooses its file.
SELECTING_FIELDS = {
    **dict.fromkeys(MODEL_FIELDS, MODEL_FIELDS),
    LORA: PROMPT_FIELDS,
    EMBEDDING: PROMPT_FIELDS,
    NEGATIVE_EMBEDDING: NEGATIVE_PROMPT_FIELDS,
}
REMEDIES = {
    LORA: "pass --lora-model-dir with the original, or -p",
    EMBEDDING: "pass --embd-dir with the original, or -p",
    NEGATIVE_EMBEDDING: "pass --embd-dir with the original, or -n",
    "tokenizer": "pass --tokenizer",
}


@dataclass(frozen=True)
class SourceImage:
    name: str
    generation: Generation
    flags: RawArguments  # that its parameters translate to
    explicit_fields: Collection[str]  # of the flags that the user gave

    def verify_inputs(self, validated: ValidatedRequest, hashes: InputHashes, job_fields: Collection[str] = ()) -> None:
        """Raise if a file of `validated` differs from the recorded one, unless the user or the job chose that file."""

        def is_overridden(role: str) -> bool:
            return any(field in self.explicit_fields or field in job_fields for field in _list_selecting_fields(role))

        for role, error_message in hashes.find_changed_files(
            self.generation, validated.model, validated.settings, is_overridden
        ):
            remedy = REMEDIES.get(role) or f"pass {FLAGS[role].name}, or --model-dir"
            raise InvalidRequestError(f"--from-image {self.name}: {error_message}; {remedy}")


def read_source_image(name: str, explicit_flags: RawArguments, model_directory: Path) -> SourceImage:
    """Translate the parameters of the image `name`. Its files are searched in `model_directory` and nowhere else."""
    with open_image_file(name) as file:
        replayed = build_replay_settings(generation := read_generation(list_entries(file), file))
    assert generation is not None
    is_sdcli_image = generation.writer == "sdcli"
    is_model_replaced = is_sdcli_image and _is_model_replaced(generation, replayed, explicit_flags)
    if is_model_replaced:
        replayed.flags.pop("--prediction", None)
        replayed.flags.pop("--clip-skip", None)
        log.info("%s was made with another model; using the given model's prediction and clip skip", name)
    replayed.flags.setdefault("--negative-prompt", "")  # instead of the model's default
    for field in explicit_flags.keys() & HIGH_NOISE_SAMPLING_FIELDS:  # the user's flag is for both experts
        replayed.flags.pop(FLAGS[HIGH_NOISE + field].name, None)
    files = _find_files(name, replayed, explicit_flags, model_directory)
    _find_loras(name, replayed, explicit_flags, model_directory)
    _find_hires_upscaler(replayed, explicit_flags, model_directory)
    _find_embeddings(replayed, explicit_flags, model_directory, has_recorded_embeddings(generation))
    replayed.dropped = [item for item in replayed.dropped if FIELDS.get(item.partition(" ")[0]) not in explicit_flags]
    # Another program's image is only approximated in any case, but one of ours is reproduced or rejected.
    required_prefixes = ("<",) if is_model_replaced else ("<", "--")  # another model may not need the recorded parts
    if is_sdcli_image and any(item.startswith(required_prefixes) for item in replayed.dropped):
        raise InvalidRequestError(
            f"--from-image {name}: {replayed.dropped_message}; pass those flags, -p or --model-dir"
        )
    if replayed.dropped:
        log.warning("%s: %s", name, replayed.dropped_message)
    flags: RawArguments = {
        FIELDS[flag]: True if value is None else [value] for flag, value in replayed.flags.items()
    } | files
    return SourceImage(name, generation, flags, explicit_flags.keys())


def _list_selecting_fields(role: str) -> tuple[str, ...]:
    return SELECTING_FIELDS.get(role, (role,))


def _is_model_replaced(generation: Generation, replayed: ReplaySettings, explicit_flags: RawArguments) -> bool:
    """Return whether the user named a model that has neither the recorded name nor the recorded contents."""
    arguments = explicit_flags.get("diffusion_model") or explicit_flags.get("model")
    if not isinstance(arguments, list):
        return False
    argument = FLAGS["model"].parse_value(arguments[-1])
    if (DEMO_NAME if argument == "demo" else Path(argument).name) in (file_name for _, file_name in replayed.files):
        return False
    is_local = argument == "demo" or os.path.exists(argument)
    return not (is_local and InputHashes().is_recorded_model(generation, open_checkpoint("-m", argument)))


def _find_files(
    name: str, replayed: ReplaySettings, explicit_flags: RawArguments, directory: Path
) -> dict[str, list[str]]:
    """Return the paths of the recorded models and images, by field, apart from those that `explicit_flags` replaces."""
    files: dict[str, list[str]] = {}
    for flag, file_name in replayed.files:
        field = FIELDS[flag]
        if any(selecting_field in explicit_flags for selecting_field in _list_selecting_fields(field)):
            continue
        candidates = (directory / (file_name + suffix) for suffix in MODEL_SUFFIXES)
        if path := next(filter(_is_file_or_model_directory, candidates), None):
            files.setdefault(field, []).append(os.path.abspath(path))
        elif (flag, file_name) == ("--model", DEMO_NAME):
            replayed.flags[flag] = "demo"
        elif field in MODEL_FIELDS or flag in IMAGE_LABELS:
            remedy = f"pass {'-m' if field in MODEL_FIELDS else flag}, or --model-dir"
            raise InvalidRequestError(f"{name} was made with {file_name}, which is not in '{directory}'; {remedy}")
        else:
            replayed.dropped.append(f"{flag} {file_name} (not in '{directory}')")
    return files


def _is_file_or_model_directory(path: Path) -> bool:
    return any(map(os.path.isfile, (path, path / "model_index.json", path / "config.json")))


def _find_loras(name: str, replayed: ReplaySettings, explicit_flags: RawArguments, model_directory: Path) -> None:
    """Set the LoRA directory in `replayed`, and move the tags of missing LoRAs from its prompt to its dropped items."""
    prompt = "" if explicit_flags.keys() & PROMPT_FIELDS else replayed.flags.get("--prompt") or ""
    if len(prompt) > MAX_CHARACTERS:
        raise InvalidMediaError(
            f"{name}: its prompt has more than {MAX_CHARACTERS:,} characters; give a shorter one with -p"
        )
    if not LORA_TAG.search(prompt):
        return
    directory = str(_get_search_directory(explicit_flags, "lora_model_dir", model_directory))

    def drop_missing_tag(tag: re.Match[str]) -> str:
        try:
            resolve_lora_file(parse_tag(tag[0]).name, directory)
        except (SdcliError, ValueError):
            replayed.dropped.append(f"{tag[0][:80]} (not in '{directory}')")
            return ""
        return tag[0]

    replayed.flags |= {"--lora-model-dir": directory, "--prompt": LORA_TAG.sub(drop_missing_tag, prompt)}


def _find_embeddings(
    replayed: ReplaySettings, explicit_flags: RawArguments, model_directory: Path, uses_embeddings: bool
) -> None:
    """Set the embedding directory in `replayed`, and move the tags of missing embeddings to its dropped items."""
    directory = _get_search_directory(explicit_flags, "embd_dir", model_directory)

    def drop_missing_tag(tag: re.Match[str]) -> str:
        if find_embedding_file(tag["path"], directory):
            replayed.flags["--embd-dir"] = str(directory)
            return tag[0]
        replayed.dropped.append(f"<embedding:{tag['path'][:80]}> (not in '{directory}')")
        return tag[1]

    for flag, fields in (("--prompt", PROMPT_FIELDS), ("--negative-prompt", NEGATIVE_PROMPT_FIELDS)):
        if (prompt := replayed.flags.get(flag)) and not explicit_flags.keys() & fields:
            replayed.flags[flag] = EMBEDDING_TAG.sub(drop_missing_tag, prompt)
    if uses_embeddings:  # `SourceImage.verify_inputs` reports any that are missing
        replayed.flags["--embd-dir"] = str(directory)
        replayed.dropped = [item for item in replayed.dropped if not item.startswith("--embd-dir")]


def _get_search_directory(explicit_flags: RawArguments, field: str, model_directory: Path) -> Path:
    arguments = explicit_flags.get(field)
    return Path(FLAGS[field].parse_value(arguments[-1])) if isinstance(arguments, list) else model_directory


def _find_hires_upscaler(replayed: ReplaySettings, explicit_flags: RawArguments, directory: Path) -> None:
    upscaler = replayed.flags.get("--hires-upscaler")
    if not upscaler or upscaler in BUILT_IN_UPSCALERS:
        return
    replayed.flags["--hires-upscalers-dir"] = str(directory)
    if not explicit_flags.keys() & {"hires_upscaler", "hires_upscalers_dir"} and not find_upscaler_file(
        upscaler, directory
    ):
        replayed.dropped.append(f"--hires-upscaler {upscaler[:80]} (not in '{directory}')")
        replayed.flags["--hires-upscaler"] = "Lanczos"

"""`--resume`: finds the outputs that already contain what their job would write."""

import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from sdcli.checkpoints.hashes import CacheEntry, compute_sha256
from sdcli.errors import SdcliError
from sdcli.generation.fingerprint import ADAPTER_LABELS, FINGERPRINT_LABEL, InputHashes, describe_numerics, shift_seeds
from sdcli.generation.validated_request import ValidatedRequest
from sdcli.image_metadata import a1111
from sdcli.image_metadata.containers import list_entries
from sdcli.image_metadata.generation import Generation
from sdcli.image_metadata.generator_formats import read_generation
from sdcli.image_metadata.parameters import RAW_LABELS, format_parameters
from sdcli.image_metadata.texts import extract_texts
from sdcli.planning.planner import Plan

IGNORED_LABELS = ("Version", "Model hash", *ADAPTER_LABELS.values(), *RAW_LABELS)  # hashes are checked separately


def find_finished_images(validated: ValidatedRequest, plan: Plan, hashes: InputHashes) -> set[int]:
    """Return the indices of the images of `validated` whose files are complete and have the expected fingerprint."""
    finished_indices: set[int] = set()
    if validated.request.output.expect:  # the comparison is part of the job
        return finished_indices
    for index in range(len(validated.paths)):
        with suppress(OSError, SdcliError):
            if all(_is_finished(path, validated, index, plan, hashes) for path in validated.list_files(index)):
                finished_indices.add(index)
    return finished_indices


def store_resume_record(paths: Sequence[Path], seed: int, fingerprint: str) -> None:
    """Record in the user's cache how the files at `paths`, which embed no metadata, were generated."""
    for path in paths:
        with suppress(OSError):
            _get_resume_record_entry(path).write_text(f"{compute_sha256(path)} {seed} {fingerprint}")


def _is_finished(path: Path, validated: ValidatedRequest, index: int, plan: Plan, hashes: InputHashes) -> bool:
    recorded = (
        _read_resume_record(path)
        if validated.request.output.disable_image_metadata
        else _read_embedded_parameters(path)
    )
    if recorded is None or recorded.seed is None or recorded.writer != "sdcli":
        return False
    if validated.has_random_seed:  # any random seed is acceptable, including the earlier run's
        validated = replace(validated, settings=shift_seeds(validated.settings, recorded.seed - index))
    model, settings, seed = validated.model, validated.settings, validated.settings.seeds[index]
    if FINGERPRINT_LABEL in recorded.other:
        is_same_job = recorded.other[FINGERPRINT_LABEL] == hashes.compute_fingerprint(model, settings, seed, plan)
    else:
        is_same_job = _matches_without_fingerprint(recorded, validated, seed, plan, hashes)
    return is_same_job and not any(hashes.find_changed_files(recorded, model, settings))


def _matches_without_fingerprint(
    recorded: Generation, validated: ValidatedRequest, seed: int, plan: Plan, hashes: InputHashes
) -> bool:
    """Compare the parameters of an image from version 0.1, whose `Model hash` covers only one weight file."""
    model, settings = validated.model, validated.settings
    is_verifiable = len(hashes.list_weight_files(model, settings)) == 1 and "Model hash" in recorded.other
    # With a random seed, regenerating would replace a finished image with an unrelated one.
    if not (is_verifiable or validated.has_random_seed) or not settings.inputs.strength:  # 0.1 ran a step at strength 0
        return False
    settings = replace(settings, prediction=settings.prediction or recorded.other.get("Prediction"))
    expected = a1111.parse_parameters(
        format_parameters(settings, seed, model.source_names, None, describe_numerics(plan))
    )
    return expected is not None and _drop_ignored_fields(expected) == _drop_ignored_fields(recorded)


def _drop_ignored_fields(generation: Generation) -> Generation:
    fields = {label: value for label, value in generation.other.items() if label not in IGNORED_LABELS}
    return replace(generation, other=fields)


def _read_embedded_parameters(path: Path) -> Generation | None:
    with path.open("rb") as file:
        listing = list_entries(file)
        is_upscaled = "postprocessing" in extract_texts(listing.metadata)  # -M upscale keeps its input's fingerprint
        return None if listing.parse_error or is_upscaled else read_generation(listing, file)


def _read_resume_record(path: Path) -> Generation | None:
    match _get_resume_record_entry(path).read_text().split():
        case [file_hash, seed, fingerprint] if seed.isdecimal() and file_hash == compute_sha256(path):
            return Generation("sdcli", seed=int(seed), other={FINGERPRINT_LABEL: fingerprint})
    return None


def _get_resume_record_entry(path: Path) -> CacheEntry:
    return CacheEntry("outputs", os.path.realpath(path))

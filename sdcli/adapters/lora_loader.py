"""Attaches the prompt's LoRAs to a model's tensors. Only headers are read here."""

import logging
import os
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import replace
from pathlib import Path

from sdcli.adapters.alphas import find_peft_config
from sdcli.adapters.file_search import resolve_lora_file
from sdcli.adapters.key_matching import LayerLocator
from sdcli.adapters.layer_matching import INPUT_PROJECTION_KEY, Match, MatchResult, match_layers
from sdcli.adapters.lora_parser import read_layers
from sdcli.checkpoints.directories import get_sidecar_name
from sdcli.checkpoints.sources import open_checkpoint
from sdcli.checkpoints.tensors import Checkpoint, FusedTensor, Patch
from sdcli.checkpoints.weight_delta import get_matrix_shape
from sdcli.errors import InvalidRequestError, ModelLoadError
from sdcli.families.detection import FAMILY_TITLES, identify_checkpoint
from sdcli.options.adapters import AdapterOptions
from sdcli.options.models import ModelOptions
from sdcli.options.tags import LoraTag
from sdcli.options.weights import ModelArgs
from sdcli.specs.family_spec import FamilySpec, Model
from sdcli.specs.model_part import ModelPart, NetworkRole
from sdcli.specs.traits import ModelTraits

log = logging.getLogger(__name__)

HIGH_NOISE_ROLE = "high_noise_diffusion_model"

Parts = Mapping[str, ModelPart]  # by role name
Loras = tuple[Checkpoint, ...]


def attach_loras(model: Model, tags: Collection[LoraTag], options: AdapterOptions) -> Model:
    """Return `model` with the LoRAs of `tags` attached to its tensors as patches."""
    omitted_roles = [role for role in model.family.companion_roles if role.optional and role.name not in model.parts]
    parts, loras = patch_parts(model.family, model.parts, tags, options, omitted_roles)
    traits = model.traits
    if has_added_input_channels(model.family, parts):
        parts, traits = reconfigure_denoiser(model.family, parts, loras, traits.model_args)
    lora_paths = {tag.name: resolve_lora_file(tag.name, options.lora_model_dir) for tag in tags}
    return replace(model, parts=parts, traits=traits, loras=loras, lora_paths=lora_paths) if loras else model


def list_lora_files(tags: Iterable[LoraTag], options: AdapterOptions) -> set[Path]:
    """Return the files that `tags` name, at any strength, and the configurations that are read with them."""
    paths = {resolve_lora_file(tag.name, options.lora_model_dir) for tag in tags}
    sidecars = filter(Path.is_file, (path.with_name(get_sidecar_name(path.name)) for path in paths))
    return {*paths, *sidecars, *filter(None, map(find_peft_config, paths))}


def patch_parts(
    family: FamilySpec,
    parts: Parts,
    tags: Iterable[LoraTag],
    options: AdapterOptions,
    omitted_roles: Collection[NetworkRole] = (),
) -> tuple[Parts, Loras]:
    """Return `parts`, which may be a subset of the family's, with patches attached, and the LoRAs that were applied.

    A layer of one of `omitted_roles` is skipped; one of any other missing part is an error.
    """
    tags_by_file: dict[tuple[Path, bool], list[LoraTag]] = {}
    paths_by_real_path: dict[str, Path] = {}
    for tag in tags:
        path = resolve_lora_file(tag.name, options.lora_model_dir)
        key = paths_by_real_path.setdefault(os.path.realpath(path), path), tag.high_noise
        tags_by_file.setdefault(key, []).append(tag)
    matches, applied_loras = [], {}
    for (path, high_noise), file_tags in sorted(tags_by_file.items()):
        if high_noise and HIGH_NOISE_ROLE not in parts:
            raise InvalidRequestError(
                f"the LoRA {path} is for a high-noise model, and there is none; remove |high_noise|"
            )
        source = open_checkpoint("LoRA", os.path.join(os.curdir, path))  # so `demo` is a file name
        match_result = _match_lora(
            source, parts, HIGH_NOISE_ROLE if high_noise else family.denoiser.name, omitted_roles
        )
        _report_matches(match_result, source, family, options)
        for match in (match for layers in match_result.matches.values() for match in layers):
            is_encoder = parts[match.location.role].role.component == "te"
            if strength := sum(tag.encoder_strength if is_encoder else tag.strength for tag in file_tags):
                delta = replace(match.delta, strength=strength, may_merge=options.may_merge_loras)
                matches.append(match._replace(delta=delta))
                applied_loras[path] = source
    return _attach_patches(parts, matches) if matches else parts, tuple(applied_loras.values())


def _match_lora(source: Checkpoint, parts: Parts, denoiser: str, omitted_roles: Collection[NetworkRole]) -> MatchResult:
    adapter = read_layers(source)
    if not adapter.is_adapter:
        identity = identify_checkpoint(source)
        description = identity.description
        if identity.kind in ("other", "lora") or not adapter.modules:
            detail = "".join(f" ({name} {reason})" for name, reason in sorted(adapter.errors.items())[:1])
            description = f"not a supported LoRA type{detail}"
        raise ModelLoadError(f"{source.path} is {description}; a <lora:> tag takes a LoRA, DoRA or LyCORIS file")
    return match_layers(adapter, LayerLocator(parts, denoiser, adapter.modules.keys(), omitted_roles), parts)


def _report_matches(match_result: MatchResult, source: Checkpoint, family: FamilySpec, options: AdapterOptions) -> None:
    """Log the counts. Raises ModelLoadError if no layer matches, or if some do not and `--lora-partial` is not set."""
    errors, layer_counts = (
        match_result.errors,
        Counter(layers[0].location.role for layers in match_result.matches.values()),
    )
    match_summary = f"{layer_counts.total()} of {layer_counts.total() + len(errors)} layers"
    if errors:
        trained_family = identify_checkpoint(source).family
        is_other_family = trained_family not in (None, family.name)
        origin = f"; it appears to be trained for {FAMILY_TITLES[str(trained_family)]}" if is_other_family else ""
        name = min(errors)
        message = f"{source.path}: {match_summary} fit {family.title} ({name} {errors[name]}){origin}"
        if not layer_counts:
            raise ModelLoadError(f"{message}; remove its tag, or use the model that it was trained on")
        if not options.lora_partial:
            raise ModelLoadError(f"{message}; pass --lora-partial to apply only the matching layers")
        log.warning("%s; applying only the matching layers", message)
    elif not layer_counts:
        raise ModelLoadError(f"{source.path} changes only layers that this {family.title} does not run; remove its tag")
    role_counts = ", ".join(f"{role} {layer_count}" for role, layer_count in sorted(layer_counts.items()))
    skipped_counts = {"not run by this model": match_result.unused_count, "stored twice": match_result.duplicate_count}
    skipped = "".join(f", {layer_count} {reason}" for reason, layer_count in skipped_counts.items() if layer_count)
    log.info(
        "LoRA %s: %s matched (%s), %d unmatched%s", source.path.name, match_summary, role_counts, len(errors), skipped
    )


def _iter_patches(match: Match, tensor: FusedTensor) -> Iterator[Patch]:
    rows, half_row_count = match.rows, len(match.rows) // 2
    sections = (rows[half_row_count:], rows[:half_row_count]) if match.location.target.swap_halves else (rows,)
    pieces = tuple(ref for section in sections for ref in tensor.slice_rows(section.start, section.stop).pieces)
    delta = replace(match.delta, base=FusedTensor(pieces, padding=tensor.padding))
    for section_index, section in enumerate(sections):
        for applied in match.applied_rows:
            if overlap := range(max(section.start, applied.start), min(section.stop, applied.stop)):
                yield Patch(delta, overlap, section_index * half_row_count + overlap.start - section.start)


def _attach_patches(parts: Parts, matches: Iterable[Match]) -> Parts:
    tensors = {role: dict(part.tensors) for role, part in parts.items()}
    for match in matches:
        part_tensors, name = tensors[match.location.role], match.location.target.name
        added_column_count = max(match.delta.shape[1] - get_matrix_shape(part_tensors[name].shape)[1], 0)
        tensor = replace(part_tensors[name], padding=part_tensors[name].padding + added_column_count)
        part_tensors[name] = replace(tensor, patches=(*tensor.patches, *_iter_patches(match, tensor)))
    return {role: replace(part, tensors=tensors[role]) for role, part in parts.items()}


def has_added_input_channels(family: FamilySpec, parts: Parts) -> bool:
    """Return whether a LoRA adds input channels to the denoiser in `parts`."""
    input_projection = parts[family.denoiser.name].tensors.get(INPUT_PROJECTION_KEY)
    return bool(input_projection and input_projection.padding)


def reconfigure_denoiser(family: FamilySpec, parts: Parts, loras: Loras, args: ModelArgs) -> tuple[Parts, ModelTraits]:
    """Return the parts and traits of the variant that results when `loras` add input channels to the denoiser.

    The variant's defaults may depend on the LoRA's name.
    """
    role, names = family.denoiser, " ".join(source.name for source in loras)
    part = parts[role.name]
    config = role.config_class.infer_config(
        {name: tensor.shape for name, tensor in part.tensors.items()}, part.settings
    )
    source = replace(part.source, metadata={**part.source.metadata, "general.name": names})
    parts = {**parts, role.name: replace(part, config=config, source=source)}
    traits = family.infer_traits(parts, ModelOptions(model_args=args))
    if traits.unsupported_reason or not traits.capabilities.concat_conditioning:
        raise ModelLoadError(f"{names}: this adds input channels to {family.title} that are not supported")
    return parts, traits

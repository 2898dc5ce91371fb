"""Builds a `Model` from the model options, by reading file headers and validating every tensor name and shape."""

import logging
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace

from sdcli.checkpoints.directories import get_sidecar_name
from sdcli.checkpoints.sources import open_checkpoint
from sdcli.checkpoints.tensors import Checkpoint
from sdcli.errors import TROUBLESHOOTING, InvalidRequestError, ModelLoadError
from sdcli.families.addons import TAESD, read_tiny_vae
from sdcli.families.detection import (
    describe_unsupported,
    find_unsupported_source,
    get_tensor_shapes,
    identify_checkpoint,
    match_families,
)
from sdcli.families.latent_spaces import check_latent_space
from sdcli.families.parts import describe_checkpoint, read_part, summarize_names, validate_part
from sdcli.families.prefixes import NON_NETWORK_TENSORS, contains_network, find_role_prefix, select_tensors
from sdcli.families.registry import FAMILIES, ROLES
from sdcli.families.weight_types import apply_weight_types
from sdcli.options.models import ModelOptions
from sdcli.specs.checkpoint_signature import CheckpointSignature
from sdcli.specs.family_spec import FamilySpec, Model, ModelParts
from sdcli.specs.model_part import ComponentName, ModelPart, NetworkRole, RoleName
from sdcli.specs.variants import VariantError

log = logging.getLogger(__name__)

Sources = Mapping[str, Checkpoint]  # by ModelOptions field


def recognize_model(options: ModelOptions) -> Model:
    """Return the model that `options` selects, without its add-ons and LoRAs."""
    sources = _open_sources(options)
    family, denoiser, base = read_main_denoiser(sources, addon_fields=[RoleName.CLIP_VISION])
    family.check_options(options)
    role_sources = {role: find_role_source(role, sources, base) for role in family.companion_roles}
    if options.taesd and not options.taesd_preview_only:
        role_sources = {role: source for role, source in role_sources.items() if role.component != ComponentName.VAE}
        sources.pop(RoleName.VAE, None)
        sources[TAESD.name] = open_checkpoint(TAESD.flag, options.taesd)
    if missing := [role.flag for role, source in role_sources.items() if source is None and not role.optional]:
        raise ModelLoadError(f"{base.path} is {family.title} without all of its parts; add {' and '.join(missing)}")

    parts: dict[str, ModelPart] = {family.denoiser.name: denoiser}
    for role, source in role_sources.items():
        if source:
            parts[role.name] = read_companion_part(role, source, family, parts)
    if TAESD.name in sources:
        parts[RoleName.VAE] = read_tiny_vae(sources[TAESD.name], family, denoiser)
    _warn_unused_tensors(base, family.roles)
    _warn_unassigned_settings(base, parts.values())
    traits = family.infer_traits(parts, options)
    return Model(family, apply_weight_types(parts, options), traits, sources)


def _open_sources(options: ModelOptions) -> dict[str, Checkpoint]:
    if not options.model and not options.diffusion_model:
        raise InvalidRequestError(
            "no model was given; pass -m FILE, or -m demo for the bundled one (--help lists the flags)"
        )
    arguments = {name: value for name in ROLES if (value := getattr(options, name))}
    # From a diffusers repository on the Hub, only the networks that no other flag supplies are downloaded.
    remaining_roles = ROLES.keys() - arguments.keys()
    sources = {"model": open_checkpoint("-m", options.model, remaining_roles)} if options.model else {}
    for name, argument in arguments.items():
        is_main_source = name == RoleName.DIFFUSION_MODEL and not options.model
        required_roles = {name, *remaining_roles} if is_main_source else {name}
        sources[name] = open_checkpoint(ROLES[name].flag, argument, required_roles)
    return sources


def read_main_denoiser(
    sources: Sources, addon_fields: Collection[str] = ()
) -> tuple[FamilySpec, ModelPart, Checkpoint]:
    """Return the family, its validated denoiser, and the base checkpoint that supplies parts without a flag.

    Raises InvalidRequestError for a source that fills none of the family's roles and is not in `addon_fields`.
    """
    family, denoiser = find_family(sources.get(RoleName.DIFFUSION_MODEL) or sources["model"])
    if unused_fields := sources.keys() - {"model", *addon_fields, *(role.name for role in family.roles)}:
        raise InvalidRequestError(f"{family.title} does not use {ROLES[min(unused_fields)].flag}; remove it")
    # A complete checkpoint that is passed as --diffusion-model supplies its other parts too.
    base = sources.get("model", denoiser.source)
    # A replaced denoiser keeps the base model's schedule and latent scale, unless it configures them itself.
    source = replace(denoiser.source, settings=family.merge_settings(denoiser.source, base))
    return family, replace(validate_part(denoiser), source=source), base


def find_role_source(role: NetworkRole, sources: Sources, base: Checkpoint) -> Checkpoint | None:
    """Return the checkpoint that supplies `role`: its entry in `sources`, or else a file that also contains it."""
    if role.name in sources:
        source, layout = sources[role.name], role.standalone_layout
        # A second expert's file uses the first expert's prefix, which in a complete checkpoint would mean the first.
        if layout and not contains_network(role, source) and (prefix := find_role_prefix(layout, source)):
            tensors = {
                name.removeprefix(prefix): ref for name, ref in source.tensors.items() if name.startswith(prefix)
            }
            settings = {role.subdirectory: source.settings.get(layout.subdirectory, {}), **source.settings}
            return replace(source, tensors=tensors, settings=settings)
        return source
    if role.shares_file_with:
        source = sources.get(role.shares_file_with, base)
        return source if contains_network(role, source) else None
    return None if find_role_prefix(role, base) is None else base


def find_family(source: Checkpoint) -> tuple[FamilySpec, ModelPart]:
    """Return the one family whose spec matches the denoiser in `source`, and that denoiser, not yet validated."""
    if model := find_unsupported_source(source):
        raise VariantError(describe_unsupported(source, model))
    denoiser_roles = dict.fromkeys(family.denoiser for family in FAMILIES)
    denoisers = [read_part(role, source) for role in denoiser_roles if contains_network(role, source)]
    matches = [(family, denoiser) for denoiser in denoisers for family in _match_denoiser_families(denoiser)]
    if len(matches) == 1:
        return matches[0]
    if matches:
        titles = " and ".join(family.title for family, _ in matches)
        raise ModelLoadError(f"{source.path} matches both {titles}; pass a file that contains one denoiser")
    if denoisers:
        error_message = "has a denoiser of unusual widths; it needs its configuration beside it"
        raise ModelLoadError(f"{source.path} {error_message} ({TROUBLESHOOTING})")
    identity = identify_checkpoint(source)
    error_message = f"is {identity.description}"
    if identity.kind in ("diffusion", "checkpoint") and any(family.name == identity.family for family in FAMILIES):
        error_message = f"resembles {identity.description}, but is incomplete or an unsupported architecture"
    raise ModelLoadError(f"{source.path} {error_message}; docs/models.md lists the models that sdcli runs")


def _match_denoiser_families(denoiser: ModelPart) -> list[FamilySpec]:
    role, source = denoiser.role, denoiser.source
    shapes = get_tensor_shapes(select_tensors(find_role_prefix(role, source) or "", source))
    signature = CheckpointSignature(shapes, denoiser.settings, source.tensors)
    return match_families(signature, (family for family in FAMILIES if family.denoiser == role))


def read_companion_part(role: NetworkRole, source: Checkpoint, family: FamilySpec, parts: ModelParts) -> ModelPart:
    """Return the validated network of `role` in `source`, after checking that it is compatible with `parts`."""
    title, denoiser = role.config_class.title, parts[family.denoiser.name]
    if role.component == TAESD.component and find_role_prefix(TAESD, source) and contains_network(TAESD, source):
        return read_tiny_vae(source, family, denoiser, role.flag)  # some checkpoints contain only a tiny autoencoder
    if not contains_network(role, source):
        raise ModelLoadError(
            f"{role.flag}: {source.path} is {describe_checkpoint(source)}; {family.title} needs a {title} there"
        )
    try:
        part = read_part(role, source)
    except VariantError as error:
        raise error.add_prefix(f"{role.flag}: ") from error
    if reason := family.find_mismatch(part, denoiser, parts):
        if (identity := identify_checkpoint(source)).kind == "text_encoder" and identity.variant:
            reason += f". The file is {identity.description}"
        raise ModelLoadError(f"{source.path} has the wrong {title} for {role.flag}: {reason}")
    if role.component == ComponentName.VAE:
        check_latent_space(role.flag, part, family, denoiser)
    return replace(validate_part(part), config=family.specialize_config(part))


def _warn_unassigned_settings(source: Checkpoint, parts: Iterable[ModelPart]) -> None:
    unsectioned = source.settings.get("", {})
    has_sidecar = source.path.parent / get_sidecar_name(source.path.name) in source.files
    if has_sidecar and not any(unsectioned.keys() <= part.settings.keys() for part in parts):
        log.warning(
            '%s is not used: it does not say which network it configures; put it in a section, as in {"unet": {...}}',
            get_sidecar_name(source.path.name),
        )


def _warn_unused_tensors(source: Checkpoint, roles: Sequence[NetworkRole]) -> None:
    if not find_role_prefix(roles[0], source):
        return  # the file is a single network, all of whose tensors were validated
    prefixes = tuple(prefix for role in roles if (prefix := find_role_prefix(role, source)))
    unused = [name for name in source.tensors if not name.startswith(prefixes) and not NON_NETWORK_TENSORS.search(name)]
    if unused:
        log.warning("%s: ignoring %s, which no network of this model uses", source.path, summarize_names(unused))

"""Opens the inputs of a conversion. Unlike generation, it accepts any subset of a model's parts, and unknown files."""

import json
import logging
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from sdcli.adapters.alphas import find_peft_config
from sdcli.adapters.lora_loader import has_added_input_channels, patch_parts, reconfigure_denoiser
from sdcli.adapters.lora_parser import read_layers
from sdcli.checkpoints.sources import open_checkpoint
from sdcli.checkpoints.tensors import SETTINGS_KEY, Checkpoint, Settings
from sdcli.conversion.privacy import find_user_names, sanitize_metadata, sanitize_settings, sanitize_text
from sdcli.errors import InvalidRequestError, SdcliError
from sdcli.families.detection import find_unsupported_source, identify_checkpoint
from sdcli.families.model_loader import find_role_source, read_companion_part, read_main_denoiser
from sdcli.families.name_hints import get_name_hints
from sdcli.families.parts import read_part, validate_part
from sdcli.families.prefixes import contains_network, find_role_prefix
from sdcli.families.registry import FAMILIES, ROLES
from sdcli.options.adapters import AdapterOptions
from sdcli.options.models import ModelOptions
from sdcli.options.tags import LoraTag
from sdcli.options.weights import ModelArgs
from sdcli.specs.family_spec import FamilySpec
from sdcli.specs.model_part import ModelPart

log = logging.getLogger(__name__)

LATENT_SCALE = re.compile(r"(scaling|shift)_factor|latents_")
ALL_ROLES = tuple(dict.fromkeys(role for family in FAMILIES for role in family.roles))


@dataclass(frozen=True)
class ConversionInputs:
    sources: Mapping[str, Checkpoint]  # by ModelOptions field
    family: FamilySpec | None
    parts: Mapping[str, ModelPart]  # by role name
    loras: tuple[Checkpoint, ...] = ()

    @property
    def settings(self) -> dict[str, Settings]:
        """The configuration, by section, that the output must embed for each network to be built identically."""
        main_source = self.parts[self.family.denoiser.name].source if self.family else self.sources.get("model")
        sections = dict(main_source.settings) if main_source else {}
        # A network that sdcli cannot run keeps its configuration, so that it is still rejected after conversion.
        for source in () if self.family else self.sources.values():
            if not any(part.source.path == source.path for part in self.parts.values()):
                sections = {**source.settings, **sections}
        # A part's section depends on the family that it is loaded with, which the output may not determine.
        candidate_families = [family for family in FAMILIES if not self.family or family.name == self.family.name]
        roles = dict.fromkeys(role for family in candidate_families for role in family.roles)
        sections |= {role.subdirectory: self.parts[role.name].settings for role in roles if role.name in self.parts}
        sections |= {part.role.subdirectory: part.settings for part in self.parts.values()}
        if main_source and self.family:  # the model's latent scale applies even if its VAE is replaced
            latent_scale = {
                key: value for key, value in main_source.settings.get("vae", {}).items() if LATENT_SCALE.search(key)
            }
            vae_settings = {
                key: value for key, value in sections.get("vae", {}).items() if not LATENT_SCALE.search(key)
            }
            sections["vae"] = vae_settings | latent_scale
        return {section: settings for section, settings in sections.items() if settings}

    @property
    def metadata(self) -> dict[str, str]:
        denoiser = self.parts[self.family.denoiser.name] if self.family else None
        source = denoiser.source if denoiser else next(iter(self.sources.values()))
        user_names = find_user_names([*self.sources.values(), *self.loras])
        metadata = sanitize_metadata(source.metadata, user_names)
        if not self.parts and find_peft_config(source.path):  # a LoRA, whose alpha the output must embed
            metadata |= read_layers(source).scales.export_header()
        if denoiser:  # some variants are distinguished only by name
            names = (sanitize_text(name, user_names) for name in json.loads(get_name_hints(denoiser)))
            metadata["general.name"] = " ".join(filter(None, names))
        if settings := self.settings:
            metadata[SETTINGS_KEY] = json.dumps(
                {name: sanitize_settings(section) for name, section in settings.items()}
            )
        return metadata


def open_inputs(options: ModelOptions) -> ConversionInputs:
    arguments = {name: value for name in ROLES if (value := getattr(options, name))}
    sources = {"model": open_checkpoint("-m", options.model, ROLES.keys() - arguments.keys())} if options.model else {}
    sources |= {name: open_checkpoint(ROLES[name].flag, value, {name}) for name, value in arguments.items()}
    if not sources:
        raise InvalidRequestError(
            "-M convert needs a model; pass -m FILE, or parts such as --diffusion-model or --t5xxl"
        )
    main_source = sources.get("diffusion_model") or sources.get("model")
    if (
        main_source
        and not find_unsupported_source(main_source)
        and any(contains_network(family.denoiser, main_source) for family in FAMILIES)
    ):
        return _read_family_parts(sources)
    standalone_parts = (_read_standalone_parts(field, source) for field, source in sources.items())
    return ConversionInputs(sources, None, {name: part for parts in standalone_parts for name, part in parts.items()})


def _read_family_parts(sources: Mapping[str, Checkpoint]) -> ConversionInputs:
    family, denoiser, full_checkpoint = read_main_denoiser(sources)
    parts = {family.denoiser.name.value: denoiser}
    for role in family.companion_roles:
        if source := find_role_source(role, sources, full_checkpoint):
            # CLIP-G's hidden size is validated together with CLIP-L's, which may be absent.
            if role.name == "clip_g" and "clip_l" not in parts:
                parts[role.name] = validate_part(read_part(role, source))
            else:
                parts[role.name] = read_companion_part(role, source, family, parts)
    return ConversionInputs(sources, family, parts)


def _read_standalone_parts(field: str, source: Checkpoint) -> dict[str, ModelPart]:
    """Return the networks in `source`, the value of option `field`, that any family recognizes.

    If there are none, its tensors are converted by their names and shapes alone.
    """
    parts, errors = dict[str, ModelPart](), list[SdcliError]()
    candidate_roles = (
        role for role in ALL_ROLES if field in ("model", role.name) or field == role.shares_file_with == "llm"
    )
    # Roles whose prefix contains their name, as sd-cli's prefixes do, take precedence.
    for role in sorted(candidate_roles, key=lambda role: role.name not in role.prefixes[0]):
        similar_roles = (part.role for part in parts.values() if part.role.config_class is role.config_class)
        if role.name in parts or any(
            find_role_prefix(similar_role, source) == find_role_prefix(role, source) for similar_role in similar_roles
        ):
            continue
        try:
            parts |= {role.name: validate_part(read_part(role, source))} if contains_network(role, source) else {}
        except SdcliError as error:
            errors.append(error)
    if not parts and field != "model":
        identity = identify_checkpoint(source)
        if identity.flag not in (None, flag := ROLES[field].flag):
            raise InvalidRequestError(f"{flag}: {source.path} is {identity.description}; pass it as -m")
    if not parts and errors:
        log.warning("%s; converting it by tensor names and shapes", errors[0])
    return parts


def attach_input_loras(inputs: ConversionInputs, tags: Sequence[LoraTag], options: AdapterOptions) -> ConversionInputs:
    """Return `inputs` with the LoRAs of `tags` attached, to be merged when the tensors are written."""
    if not tags:
        return inputs
    if not inputs.family:
        raise InvalidRequestError(
            f"<lora:{tags[0].name}> can be merged only into a model that sdcli runs; pass its denoiser"
        )
    family = inputs.family
    parts, loras = patch_parts(family, inputs.parts, tags, options)
    if has_added_input_channels(family, parts):
        if missing_flags := [
            role.flag for role in family.companion_roles if not role.optional and role.name not in parts
        ]:
            raise InvalidRequestError(
                f"a LoRA that adds inputs merges only into a whole model; add {' and '.join(missing_flags)}"
            )
        parts, _ = reconfigure_denoiser(family, parts, loras, ModelArgs())
    return replace(inputs, parts=parts, loras=loras)

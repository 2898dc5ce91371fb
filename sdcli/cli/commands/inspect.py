"""`-M inspect`: reports what a model file is, which parts it lacks, and a command that runs it."""

import math
from dataclasses import replace
from typing import NamedTuple

from sdcli.checkpoints.sources import open_checkpoint
from sdcli.checkpoints.tensors import Checkpoint
from sdcli.cli.result_printer import ResultPrinter
from sdcli.errors import InvalidRequestError, SdcliError
from sdcli.families.addons import CONTROL_NET, CONTROL_NETS, IP_ADAPTER, TAESD, UPSCALER, read_addon
from sdcli.families.detection import (
    FAMILIES_BY_EMBEDDING_DIM,
    VIDEO_FAMILIES,
    CheckpointIdentity,
    identify_checkpoint,
    list_vae_families,
)
from sdcli.families.model_loader import find_family, recognize_model
from sdcli.families.parts import validate_part
from sdcli.families.prefixes import contains_network
from sdcli.families.registry import FAMILIES, ROLES
from sdcli.families.roles import CLIP_VISION
from sdcli.networks.controlnet.config import FluxControlNetConfig
from sdcli.networks.esrgan.config import EsrganConfig
from sdcli.networks.ip_adapter.config import IpAdapterConfig
from sdcli.networks.taesd.config import TinyVaeConfig
from sdcli.options.models import ModelOptions
from sdcli.options.table import FIELDS
from sdcli.quoting import escape_line, format_shell_command
from sdcli.specs.family_spec import VaeFormat
from sdcli.specs.model_part import NetworkRole

SUPPORTED_FAMILIES = {family.name for family in FAMILIES}
ADDON_KINDS = {
    **dict.fromkeys(CONTROL_NETS, "controlnet"),
    UPSCALER: "upscaler",
    TAESD: "vae",
    IP_ADAPTER: "other",
    CLIP_VISION: "other",
}
DESCRIPTIONS_BY_FLAG: dict[str | None, str] = {IP_ADAPTER.flag: "an IP-Adapter", CLIP_VISION.flag: "CLIP's image tower"}
INPUT_FIELDS = {"model", *ROLES, CONTROL_NET.name, TAESD.name, IP_ADAPTER.name, CLIP_VISION.name}
# The further arguments that a variant or a flag requires.
REQUIRED_ARGUMENTS = {
    "i2v": ("-i", "IMAGE"),
    **dict.fromkeys(("inpaint", "fill"), ("-i", "IMAGE", "--mask", "MASK")),
    "pix2pix": ("-r", "IMAGE"),
    "control": ("--control-image", "IMAGE"),
    CONTROL_NET.flag: ("--control-image", "IMAGE"),
    IP_ADAPTER.flag: ("--ip-adapter-image", "IMAGE"),
    CLIP_VISION.flag: (IP_ADAPTER.flag, "IP_ADAPTER", "--ip-adapter-image", "IMAGE"),
}


class ValidationResult(NamedTuple):
    identity: CheckpointIdentity  # with the details that reading the network's config adds
    error: str | None = None  # why the file cannot be run


def inspect_model(options: ModelOptions, results: ResultPrinter) -> None:
    """Add the description of the one file that `options` names to `results`."""
    arguments = [value for name in INPUT_FIELDS if (value := getattr(options, name))]
    if len(arguments) != 1:
        raise InvalidRequestError("-M inspect takes one file or directory, as -m FILE")
    [argument] = arguments
    source = open_checkpoint("-m", argument)
    identity, error = _validate_file(identify_checkpoint(source), argument, source)
    unreadable_formats = {ref.format.name for ref in source.tensors.values() if not ref.format.is_readable}
    if unreadable_formats and not identity.unsupported_title:
        error = f"it is quantized as {min(unreadable_formats)}, which is not supported"

    components = {component: _measure_tensors(source, names) for component, names in identity.components.items()}
    command = _suggest_command(identity, argument)
    results.report |= {
        "file": argument,
        "kind": identity.kind,
        "family": identity.family,
        "families": identity.families,
        "variant": identity.variant,
        "missing": identity.missing,
        "components": components,
        "runnable": error is None,
        "obstacle": error,
        "command": command,
    }

    results.print_line(f"{escape_line(argument)} is {DESCRIPTIONS_BY_FLAG.get(identity.flag) or identity.description}")
    for name, sizes in components.items():
        counts = f"{sizes['tensors']:>5} tensors  {sizes['parameters'] / 1e6:>9,.1f} M parameters"
        results.print_line(f"  {name:<10} {counts}  {sizes['bytes'] / 2**20:>7,.0f} MiB")
    if identity.missing:
        results.print_line(f"It needs: {', '.join(identity.missing)}")
    if error:
        results.print_line(f"It will not run: {escape_line(error)}")
    if command:
        results.print_line(f"{'The command would be' if error else 'Run it with'}: {command}")


def _measure_tensors(source: Checkpoint, names: list[str]) -> dict[str, int]:
    refs = [source.tensors[name] for name in names]
    return {
        "tensors": len(refs),
        "parameters": sum(math.prod(ref.shape) for ref in refs),
        "bytes": sum(ref.format.count_bytes(ref.element_count) for ref in refs),
    }


def _validate_file(identity: CheckpointIdentity, argument: str, source: Checkpoint) -> ValidationResult:
    """Validate `source` as generation would, as far as the parts that it contains allow."""
    if identity.unsupported_title:
        return ValidationResult(identity, f"sdcli does not support {identity.description}")
    if identity.kind in ("controlnet", "upscaler", "vae", "other"):
        for role, kind in ADDON_KINDS.items():
            if contains_network(role, source):
                return _validate_addon(identity, role, kind, source)
    has_supported_family = not SUPPORTED_FAMILIES.isdisjoint(identity.families)
    is_complete = identity.kind == "checkpoint" and not identity.missing
    if is_complete and SUPPORTED_FAMILIES.issuperset(identity.families):
        return _validate_model(identity, argument)
    if identity.kind in ("checkpoint", "diffusion") and has_supported_family:
        return _validate_denoiser(identity, argument, source)
    if identity.kind == "lora" and not identity.families:  # a LoKr's shapes do not identify its family
        return ValidationResult(identity)
    if identity.flag not in FIELDS or identity.kind in ("controlnet", "upscaler") or not has_supported_family:
        return ValidationResult(identity, "sdcli does not support this kind of model")
    return ValidationResult(identity)


def _validate_model(identity: CheckpointIdentity, argument: str) -> ValidationResult:
    try:
        model = recognize_model(ModelOptions(model=argument))
    except SdcliError as error:
        return ValidationResult(identity, str(error))
    return ValidationResult(replace(identity, families=[model.family.name]), model.traits.unsupported_reason)


def _validate_denoiser(identity: CheckpointIdentity, argument: str, source: Checkpoint) -> ValidationResult:
    try:
        family, denoiser = find_family(source)
    except SdcliError as error:
        return ValidationResult(identity, str(error))
    # Detection counts only text encoders of a published size as present.
    present_flags = {role.flag for role in family.companion_roles if contains_network(role, source)}
    missing = [flag for flag in identity.missing if flag not in present_flags]
    missing += [role.flag for role in family.list_conditional_roles(denoiser) if role.flag not in present_flags]
    identity = replace(identity, families=[family.name], missing=missing)
    if identity.kind == "checkpoint" and not missing:
        return _validate_model(identity, argument)
    try:
        validate_part(denoiser)
    except SdcliError as error:
        return ValidationResult(identity, str(error))
    return ValidationResult(identity)


def _validate_addon(identity: CheckpointIdentity, role: NetworkRole, kind: str, source: Checkpoint) -> ValidationResult:
    if identity.flag is None:
        identity = replace(identity, kind=kind, variant=role.config_class.title, flag=role.flag)
    try:
        config = read_addon(role, source).config
    except SdcliError as error:
        return ValidationResult(identity, str(error))
    if isinstance(config, EsrganConfig):
        identity = replace(identity, variant=f"esrgan-x{config.scale}")
    elif isinstance(config, TinyVaeConfig):
        identity = replace(identity, families=list_vae_families(VaeFormat(config.latent_channels)))
    elif isinstance(config, IpAdapterConfig):
        family = FAMILIES_BY_EMBEDDING_DIM.get(config.cross_attention_dim)
        identity = replace(identity, families=[family] if family else [], missing=[CLIP_VISION.flag])
    elif isinstance(config, FluxControlNetConfig) and config.num_modes:
        identity = replace(identity, missing=["--control-mode"])
    return ValidationResult(identity)


def _suggest_command(identity: CheckpointIdentity, argument: str) -> str | None:
    """Return a command line that uses the file `argument`, with uppercase placeholders for other files."""
    if identity.flag is None or identity.kind in ("lora", "embedding"):
        return None
    if identity.kind == "upscaler":
        return format_shell_command(["sdcli", "-M", "upscale", identity.flag, argument, "-i", "IMAGE"])
    words = ["sdcli"]
    if identity.family in VIDEO_FAMILIES:
        words += ["-M", "vid_gen"]
    if identity.kind not in ("checkpoint", "diffusion"):
        words += ["-m", "MODEL"]
    words += ["-m" if identity.flag == "--model" else identity.flag, argument]
    for flag in identity.missing:
        words += [flag, flag.removeprefix("--").upper().replace("-", "_")]
    words += REQUIRED_ARGUMENTS.get(identity.flag) or REQUIRED_ARGUMENTS.get(identity.variant or "", ())
    prompt = "a red circle on a blue background" if argument == "demo" else "a cat"
    return format_shell_command([*words, "-p", prompt])

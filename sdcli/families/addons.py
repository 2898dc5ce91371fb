"""Networks that any compatible family accepts: ControlNets, IP-Adapters, tiny autoencoders and upscalers."""

import logging
import os
from dataclasses import replace
from pathlib import Path

from sdcli.checkpoints.sources import open_checkpoint
from sdcli.checkpoints.tensors import Checkpoint
from sdcli.errors import InvalidRequestError, ModelLoadError, SdcliError
from sdcli.families.latent_spaces import check_latent_space
from sdcli.families.parts import describe_checkpoint, read_part, validate_part
from sdcli.families.prefixes import contains_network
from sdcli.families.registry import find_preview_projection
from sdcli.families.roles import CLIP_VISION
from sdcli.networks.autoencoder_kl.config import VaeConfig
from sdcli.networks.clip_vision.config import ClipVisionConfig
from sdcli.networks.controlnet.config import ControlConfig, ControlNetConfig, FluxControlNetConfig
from sdcli.networks.esrgan.config import EsrganConfig
from sdcli.networks.ip_adapter.config import IpAdapterConfig
from sdcli.networks.taesd.config import TinyVaeConfig
from sdcli.options.models import ModelOptions
from sdcli.options.upscale import BUILT_IN_UPSCALERS, PreviewOptions, UpscaleOptions, find_upscaler_file
from sdcli.specs.family_spec import FamilySpec, Model
from sdcli.specs.model_part import ComponentName, ModelPart, NetworkRole, RoleName
from sdcli.specs.network_config import NetworkConfig
from sdcli.specs.variants import VariantError

log = logging.getLogger(__name__)

CONTROL_NET = NetworkRole(
    RoleName.CONTROL_NET, ComponentName.CONTROL_NET, ControlNetConfig, "controlnet", ("control_model.",)
)
FLUX_CONTROL_NET = replace(CONTROL_NET, config_class=FluxControlNetConfig, overflows_f16=True)
CONTROL_NETS = FLUX_CONTROL_NET, CONTROL_NET
IP_ADAPTER = NetworkRole(RoleName.IP_ADAPTER, ComponentName.DIFFUSION, IpAdapterConfig, "", ())
TAESD = NetworkRole(RoleName.TAESD, ComponentName.VAE, TinyVaeConfig, "vae", ("first_stage_model.",))
UPSCALER = NetworkRole(RoleName.UPSCALE_MODEL, ComponentName.UPSCALER, EsrganConfig, "", ())
HIRES_UPSCALER = replace(UPSCALER, name=RoleName.HIRES_UPSCALER)


def read_addon(role: NetworkRole, source: Checkpoint) -> ModelPart:
    """Return the validated network of `role` in `source`. Errors name the role's flag."""
    try:
        return validate_part(read_part(role, source))
    except SdcliError as error:
        # A known variant is rejected by name, even though it lacks this network's signature tensors.
        is_variant = isinstance(error, VariantError) or isinstance(error.__cause__, VariantError)
        if is_variant or contains_network(role, source):
            raise error.add_prefix(f"{role.flag}: ") from error
    raise ModelLoadError(
        f"{role.flag}: {source.path} is {describe_checkpoint(source)}, and no {role.config_class.title}"
    )


def open_addon(role: NetworkRole, argument: str) -> ModelPart:
    """Return the validated network of `role` in the file or repository that the flag's `argument` names."""
    return read_addon(role, open_checkpoint(role.flag, argument))


def read_tiny_vae(source: Checkpoint, family: FamilySpec, denoiser: ModelPart, flag: str = TAESD.flag) -> ModelPart:
    """Return the tiny autoencoder in `source`, after checking that it has the latent space of `denoiser`."""
    vae_role = next((role for role in family.companion_roles if role.config_class is VaeConfig), None)
    if vae_role is None:
        raise InvalidRequestError(f"--taesd: no tiny autoencoder for {family.title} is supported; remove it")
    part = read_addon(TAESD, source)
    # It must be compatible with the denoiser in the same way as the VAE that it approximates.
    equivalent_config = VaeConfig(part.get_config(TinyVaeConfig).latent_channels, (32,) * 4, 1, 32)
    if reason := family.find_mismatch(replace(part, role=vae_role, config=equivalent_config), denoiser, {}):
        raise ModelLoadError(f"--taesd: {source.path} is made for another model: {reason}")
    check_latent_space(flag, part, family, denoiser)
    return part


def get_circular_axes(options: ModelOptions) -> tuple[bool, bool]:
    """Return whether the image tiles vertically and horizontally."""
    return options.circular or options.circulary, options.circular or options.circularx


def attach_addons(model: Model, options: ModelOptions, upscale: UpscaleOptions, preview: PreviewOptions) -> Model:
    """Return `model` with the add-on networks, circular padding and tokenizer that the option groups select."""
    denoiser, title = model.parts[model.family.denoiser.name], model.family.title
    parts = _open_upscalers(upscale)
    if options.control_net:
        parts[CONTROL_NET.name] = _open_control_net(options.control_net, denoiser.config, title)
    if options.ip_adapter:
        parts |= _open_ip_adapter(options.ip_adapter, options.clip_vision, denoiser.config, title)
    elif options.clip_vision and CLIP_VISION.name not in model.parts:
        raise InvalidRequestError(f"{title} does not use --clip_vision without --ip-adapter; remove it")
    sources = {**model.sources, **{name: part.source for name, part in parts.items()}}
    for name in sources.keys() & {CONTROL_NET.name, CLIP_VISION.name, TAESD.name}:
        # The file in a diffusers directory has a generic name, so the directory names the model.
        if os.path.isdir(directory := getattr(options, name) or ""):
            sources[name] = replace(sources[name], path=Path(directory))

    circular_axes = get_circular_axes(options)
    if any(circular_axes) and not model.family.supports_circular_padding:
        raise InvalidRequestError(f"--circular is not supported for {title}; remove it")
    if decoder := _select_preview_decoder(model, options, preview.preview):
        parts[ComponentName.PREVIEW] = replace(decoder, role=replace(decoder.role, component=ComponentName.PREVIEW))
    return replace(
        model,
        parts={**model.parts, **parts},
        sources=sources,
        circular_padding=circular_axes,
        tokenizer_path=options.tokenizer,
    )


def _open_upscalers(options: UpscaleOptions) -> dict[str, ModelPart]:
    parts: dict[str, ModelPart] = {}
    if options.upscale_model:
        parts[UPSCALER.name] = open_addon(UPSCALER, options.upscale_model)
    if (name := options.hires_upscaler) not in BUILT_IN_UPSCALERS:
        if not (path := find_upscaler_file(name, options.hires_upscalers_dir)):
            raise ModelLoadError(
                f"--hires-upscaler {name}: no such model is in '{options.hires_upscalers_dir}'; set "
                f"--hires-upscalers-dir, or choose from {', '.join(BUILT_IN_UPSCALERS)}"
            )
        parts[HIRES_UPSCALER.name] = open_addon(HIRES_UPSCALER, str(path.absolute()))
    return parts


def _open_control_net(argument: str, denoiser: NetworkConfig, family_title: str) -> ModelPart:
    source = open_checkpoint(CONTROL_NET.flag, argument)
    part = read_addon(next((role for role in CONTROL_NETS if contains_network(role, source)), CONTROL_NET), source)
    assert isinstance(part.config, ControlConfig)
    if not part.config.is_compatible_with(denoiser):
        raise ModelLoadError(
            f"--control-net: {source.path} is {describe_checkpoint(source)}, and does not fit this {family_title} model"
        )
    return part


def _open_ip_adapter(
    argument: str, vision_argument: str | None, denoiser: NetworkConfig, family_title: str
) -> dict[str, ModelPart]:
    adapter = open_addon(IP_ADAPTER, argument)
    config = adapter.get_config(IpAdapterConfig)
    if not config.is_compatible_with(denoiser):
        raise ModelLoadError(f"--ip-adapter: {adapter.source.path} is made for another model than this {family_title}")
    if not vision_argument:
        raise InvalidRequestError("--ip-adapter encodes its image with CLIP; add --clip_vision")
    vision = open_addon(CLIP_VISION, vision_argument)
    if not config.accepts_vision_encoder(vision.get_config(ClipVisionConfig)):
        raise ModelLoadError(
            f"--clip_vision: {vision.source.path} does not give the {config.image_embed_dim} channels that this "
            "IP-Adapter reads; most take ViT-H, and ip-adapter_sdxl takes ViT-bigG"
        )
    return {IP_ADAPTER.name: adapter, CLIP_VISION.name: vision}


def _select_preview_decoder(model: Model, options: ModelOptions, method: str) -> ModelPart | None:
    """Return the network that decodes previews for the --preview `method`, or None if it needs none."""
    if options.taesd_preview_only and not options.taesd:
        raise InvalidRequestError("--taesd-preview-only requires --taesd")
    if options.taesd_preview_only and method != "tae":
        log.warning("--taesd-preview-only leaves --taesd unused without --preview tae")
    if method == "tae":
        if not options.taesd:
            raise InvalidRequestError("--preview tae requires --taesd")
        source = open_checkpoint(TAESD.flag, options.taesd)
        return read_tiny_vae(source, model.family, model.parts[RoleName.DIFFUSION_MODEL])
    vae = model.parts.get(RoleName.VAE)
    if method == "proj" and vae and not find_preview_projection(model.family.name, model.traits.latent.channels):
        raise InvalidRequestError(f"--preview proj has no color projection for {model.family.title}; use --preview vae")
    return vae if method == "vae" else None

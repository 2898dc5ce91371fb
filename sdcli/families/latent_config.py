"""The normalization of latents according to a model's VAE configuration."""

from sdcli.networks.autoencoder_kl.config import VaeConfig
from sdcli.networks.taesd.config import TinyVaeConfig
from sdcli.specs.config_section import ConfigSection
from sdcli.specs.family_spec import ModelParts
from sdcli.specs.latent_format import LatentFormat
from sdcli.specs.model_part import ModelPart, RoleName

SDXL_SCALING_FACTOR = 0.13025

ImageVaeConfig = VaeConfig | TinyVaeConfig


def get_image_vae_config(parts: ModelParts) -> ImageVaeConfig:
    """Return the config of the KL autoencoder in `parts`, or of the tiny autoencoder that replaces it."""
    part = parts[RoleName.VAE]
    return part.config if isinstance(part.config, TinyVaeConfig) else part.get_config(VaeConfig)


def apply_latent_statistics(defaults: LatentFormat, denoiser: ModelPart) -> LatentFormat:
    """Apply `latents_mean` and `latents_std`, which have one value for each channel."""
    config = ConfigSection(denoiser, "vae")
    mean = config.get_numbers("latents_mean", defaults.channels, defaults.mean)
    std = config.get_numbers("latents_std", defaults.channels, defaults.std)
    if min(std) <= 0:
        raise config.make_error("latents_std", "positive numbers")
    return defaults._replace(mean=mean, std=std)


def get_tiny_vae_latent(latent: LatentFormat) -> LatentFormat:
    """Return the normalization between a denoiser with `latent` and a tiny autoencoder, which is usually none.

    TAESDXL works on SDXL's scaled latents, from which Playground 2.5's per-channel statistics differ.
    """
    if latent.channels != 4 or len(latent.mean) == len(latent.std) == 1:
        return latent._replace(mean=(0,), std=(1,), samples_posterior=False)
    mean, std = (tuple(SDXL_SCALING_FACTOR * value for value in values) for values in (latent.mean, latent.std))
    return latent._replace(mean=mean, std=std, samples_posterior=False)


def read_scaled_latent(denoiser: ModelPart, channels: int, stride: int, scale: float, shift: float = 0) -> LatentFormat:
    """Return a KL autoencoder's format. `scale` and `shift` are the defaults of `scaling_factor` and `shift_factor`."""
    config = ConfigSection(denoiser, "vae")
    scale, shift = config.get_positive_number("scaling_factor", scale), config.get_number("shift_factor", shift)
    latent = apply_latent_statistics(LatentFormat(channels, stride, (shift,), (1,)), denoiser)
    return latent._replace(std=tuple(std / scale for std in latent.std))

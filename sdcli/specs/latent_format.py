"""The layout and normalization of a family's latents, and their linear projection to preview colors."""

from typing import NamedTuple

# Boundaries for `LatentSpace.name_pattern`. Unlike `\b`, they treat an underscore as a separator.
WORD_START, WORD_END = r"(?<![a-z])", r"(?![a-z0-9])"

Color = tuple[float, ...]


class LatentFormat(NamedTuple):
    """The denoiser works on `(encoded - mean) / std`. Both have one value, or one per packed channel."""

    channels: int
    stride: int  # image pixels per latent pixel, along each axis
    mean: tuple[float, ...]
    std: tuple[float, ...]
    patch: int = 1  # side of the patch of latent pixels that is packed into channels, for the statistics and for noise
    samples_posterior: bool = True  # an encoding is a sample of the VAE's posterior instead of its mean


class LatentSpace(NamedTuple):
    """Identifies the autoencoders of one latent space among others that have the same tensor shapes."""

    title: str
    channels: int
    scaling_factor: float
    name_pattern: str  # searched for in lowercase names
    vae_name: str
    tiny_vae_name: str
    shift_factor: float = 0


class PreviewProjection(NamedTuple):
    """Approximates the RGB color of a latent pixel, from -1 to 1, as `latent_pixel @ matrix + bias`."""

    matrix: tuple[Color, ...]  # one row per latent channel
    bias: Color


def parse_projection(text: str) -> PreviewProjection:
    """Parse whitespace-separated `R,G,B` triples in units of 1e-6. The last triple is the bias."""
    *rows, bias = (tuple(int(value) / 1e6 for value in color.split(",")) for color in text.split())
    return PreviewProjection(tuple(rows), bias)


def parse_statistics(text: str) -> tuple[float, ...]:
    """Parse whitespace-separated integers in units of 1e-4."""
    return tuple(int(value) / 10_000 for value in text.split())

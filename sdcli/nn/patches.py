"""Conversion between a latent, [frames, height, width, channels], and transformer tokens of 2x2 latent pixels.

With `channels_first`, a token is laid out as [channels, 2, 2]; otherwise as [2, 2, channels].
"""

from torch import Tensor


def patchify_latent(latent: Tensor, channels_first: bool = True) -> Tensor:
    """Return `latent` as [tokens, 4 * channels]."""
    patches = latent.unflatten(2, (-1, 2)).unflatten(1, (-1, 2))
    token_axes = (5, 2, 4) if channels_first else (2, 4, 5)
    return patches.permute(0, 1, 3, *token_axes).flatten(3).flatten(0, 2)


def unpatchify_tokens(tokens: Tensor, reference_latent: Tensor, channels_first: bool) -> Tensor:
    """Return `tokens` with the frame shape of `reference_latent`. A batch is concatenated along the frame axis."""
    _, height, width, channels = reference_latent.shape
    token_shape = (channels, 2, 2) if channels_first else (2, 2, channels)
    latent_axes = (0, 1, 4, 2, 5, 3) if channels_first else (0, 1, 3, 2, 4, 5)
    patches = tokens.view(-1, height // 2, width // 2, *token_shape)
    return patches.permute(latent_axes).reshape(-1, height, width, channels)

"""Converts between pixels and the denoiser's latents. Both are [frames, H, W, C], on the host."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image
from torch import Tensor

from sdcli.engine.resampling import interpolate_latent
from sdcli.engine.tiling import run_tiled
from sdcli.families.latent_config import get_tiny_vae_latent
from sdcli.kernels.reference import to_channels_first, to_channels_last
from sdcli.networks.taesd.config import TinyVaeConfig
from sdcli.networks.taesd.model import build_decoder, build_encoder
from sdcli.pipelines.base import PartLoader, Pipeline, copy_to_host
from sdcli.planning.memory_strategies import MemoryStrategy
from sdcli.runtime.tensor_reading import read_into
from sdcli.sampling.rng import Rng
from sdcli.specs.family_spec import Model
from sdcli.specs.latent_format import LatentFormat

BATCH_NORM_EPS = 1e-4
TensorFunction = Callable[[Tensor], Tensor]


def convert_to_pixels(image: Image.Image) -> Tensor:
    """Return `image` as one frame with values from -1 to 1."""
    return torch.from_numpy(np.array(image))[None].float().div_(127.5).sub_(1)


def convert_to_images(pixels: Tensor) -> list[Image.Image]:
    """Return an 8-bit image for each frame of `pixels`."""
    frames = ((frame + 1).div_(2).clamp_(0, 1).mul_(255).add_(0.5).to(torch.uint8) for frame in pixels)
    return [Image.fromarray(frame.numpy()) for frame in frames]


def sample_noise(rng: Rng, latent: LatentFormat, height: int, width: int, frame_count: int = 1) -> Tensor:
    """Return Gaussian noise of `height` x `width` latent pixels, sampled in sd-cli's element order."""
    shape = latent.channels * latent.patch**2, frame_count, height // latent.patch, width // latent.patch
    return to_channels_last(F.pixel_shuffle(rng.sample_normal(shape).transpose(0, 1), latent.patch))


class LatentCodec:
    def __init__(self, model: Model, pipeline: Pipeline, role: str = "vae") -> None:
        self.part, self.latent_format, self.pipeline = model.parts.get(role), model.traits.latent, pipeline
        self.circular_axes = model.circular_padding
        self.is_tiny = bool(self.part and isinstance(self.part.config, TinyVaeConfig))
        if self.is_tiny:
            self.latent_format = get_tiny_vae_latent(self.latent_format)
        mean, std = torch.tensor(self.latent_format.mean), torch.tensor(self.latent_format.std)
        if self.part and "bn.running_mean" in self.part.tensors and self.latent_format.patch > 1:
            tensors = self.part.tensors["bn.running_mean"], self.part.tensors["bn.running_var"]
            mean, variance = (read_into(torch.empty(tensor.shape), tensor) for tensor in tensors)
            std = (variance + BATCH_NORM_EPS).sqrt()
        self.latent_mean, self.latent_std = mean[:, None, None], std[:, None, None]

    def _transform_packed(self, latent: Tensor, transform: TensorFunction) -> Tensor:
        """Apply `transform` to `latent` in channels-first layout, with each patch packed into channels."""
        patch_size = self.latent_format.patch
        packed = F.pixel_unshuffle(to_channels_first(latent), patch_size)
        return to_channels_last(F.pixel_shuffle(transform(packed), patch_size))

    def normalize_latent(self, latent: Tensor) -> Tensor:
        return self._transform_packed(latent, lambda packed: (packed - self.latent_mean) / self.latent_std)

    def denormalize_latent(self, latent: Tensor) -> Tensor:
        return self._transform_packed(latent, lambda packed: packed * self.latent_std + self.latent_mean)

    def _load_network(self, load: PartLoader, strategy: MemoryStrategy, is_decoder: bool) -> TensorFunction:
        assert self.part
        scope, stride = load(self.part), self.latent_format.stride
        circular_axes = scope.circular_padding
        if strategy.tiles:  # a tile does not contain the opposite edge, so `run_tiled` pads the whole input instead
            scope = replace(scope, circular_padding=(False, False))
        if self.is_tiny:
            network: TensorFunction = (build_decoder if is_decoder else build_encoder)(scope)
        else:
            network = self.pipeline.load_autoencoder(scope, strategy.bands, is_decoder)

        def run_network(x: Tensor) -> Tensor:
            return copy_to_host(scope.kernels, network(scope.kernels.cast_to_device(x)), "vae")

        if not strategy.tiles:
            return run_network
        scales = (1, stride) if is_decoder else (stride, 1)
        return partial(run_tiled, run_network, tiling=strategy.tiles, scales=scales, circular_axes=circular_axes)

    def resize_latent(self, latent: Tensor, height: int, width: int, upscaler: str) -> Tensor:
        """Resize `latent` for an image of `height` x `width` pixels. As in sd-cli, its patches stay packed."""
        pixels_per_patch = self.latent_format.stride * self.latent_format.patch
        row_count, column_count = height // pixels_per_patch, width // pixels_per_patch

        def resize_packed(packed: Tensor) -> Tensor:
            resized = interpolate_latent(
                to_channels_last(packed), row_count, column_count, upscaler, self.circular_axes
            )
            return to_channels_first(resized)

        return self._transform_packed(latent, resize_packed)

    def load_encoder(self, load: PartLoader, strategy: MemoryStrategy) -> TensorFunction:
        """Return a function from pixels to moments: the unnormalized mean, followed by the log variance."""
        return self._load_network(load, strategy, is_decoder=False)

    def load_decoder(self, load: PartLoader, strategy: MemoryStrategy) -> TensorFunction:
        """Return a function from a normalized latent to pixels."""
        decode = self._load_network(load, strategy, is_decoder=True)
        return lambda latent: decode(self.denormalize_latent(latent))

    def sample_posterior(self, moments: Tensor, rng: Rng | None) -> Tensor:
        """Return a normalized latent. It is the mean if `rng` is None or the model does not sample its VAE."""
        mean, log_variance = moments.tensor_split([self.latent_format.channels], dim=-1)
        if rng and self.latent_format.samples_posterior:
            std = (log_variance.clamp(-30, 20) / 2).exp()
            mean = mean + std * sample_noise(rng, self.latent_format, *mean.shape[1:3])
        return self.normalize_latent(mean)

"""Writes preview images of a latent during sampling."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from sdcli.atomic_write import write_atomically
from sdcli.engine.executor import Stage
from sdcli.engine.latent_codec import TensorFunction, convert_to_images
from sdcli.families.registry import find_preview_projection
from sdcli.media.image_encoding import encode_image
from sdcli.media.video_io import encode_video, is_video_output
from sdcli.options.upscale import PreviewOptions
from sdcli.specs.family_spec import Model

PREVIEW_FPS = 4  # approximately the frame rate of a video latent


class PreviewWriter:
    def __init__(self, options: PreviewOptions, model: Model, decoder: Stage[TensorFunction]) -> None:
        self.options = options
        self.decode_latent: Callable[[Tensor], Tensor] = torch.clone
        if "preview" in model.parts:
            self.decode_latent = decoder.run_network
        elif rgb_projection := find_preview_projection(model.family.name, model.traits.latent.channels):
            weight, bias = torch.tensor(rgb_projection.matrix).T, torch.tensor(rgb_projection.bias)
            self.decode_latent = partial(torch.nn.functional.linear, weight=weight, bias=bias)

    def __call__(self, step_number: int, step_count: int, denoised: Tensor, noisy: Tensor) -> None:
        path = self.options.preview_path
        if step_number % self.options.preview_interval and step_number != step_count:
            return
        latent = noisy if self.options.preview_noisy else denoised
        is_video = is_video_output(path, len(latent))
        frames = convert_to_images(self.decode_latent(latent if is_video else latent[:1]))
        data = encode_video(frames, path, PREVIEW_FPS, None) if is_video else encode_image(frames[0], path, None)
        write_atomically(path, data, keep_existing=False)

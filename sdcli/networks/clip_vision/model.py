"""The CLIP vision encoder (Radford et al., 2021, arXiv:2103.00020)."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from sdcli.kernels.reference import to_channels_first
from sdcli.media.resize import Pixels, resize_nearest
from sdcli.networks.clip.model import EncoderLayer
from sdcli.networks.clip_vision.config import ClipVisionConfig
from sdcli.nn.layers import LayerNorm, Linear
from sdcli.nn.scope import Scope

IMAGE_MEAN, IMAGE_STD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


def normalize_pixels(pixels: Tensor) -> Tensor:
    """Normalize `pixels`, which are in [0, 1], by the mean and standard deviation of CLIP's training images."""
    return (pixels - torch.tensor(IMAGE_MEAN)) / torch.tensor(IMAGE_STD)


def preprocess_image(pixels: Pixels, image_size: int) -> Tensor:
    """Return the resized, center-cropped and normalized image as [1, image_size, image_size, 3].

    The resampling filter matches sd-cli; CLIP's reference preprocessing is bicubic.
    """
    sizes = np.array(pixels.shape[:2], np.float32)
    height, width = (max(int(size), image_size) for size in (image_size / sizes).max() * sizes)
    last_level, left = (height - image_size) // 2, (width - image_size) // 2
    crop = torch.tensor(
        resize_nearest(pixels, width, height)[None, last_level : last_level + image_size, left : left + image_size]
    )
    return normalize_pixels(crop / 255)


class VisionEncoderLayer(EncoderLayer):
    causal = False


class ClipVisionModel:
    """Returns projected embeddings [batch, projection_dim] if `pooled`, else the penultimate hidden states."""

    def __init__(self, scope: Scope, config: ClipVisionConfig, pooled: bool) -> None:
        self.kernels, self.patch_size = scope.kernels, config.patch_size
        self.class_embedding = scope.load_vector("embeddings.class_embedding")
        self.position_embedding = (scope / "embeddings.position_embedding").make_row_lookup()
        self.patch_embedding = Linear(scope / "embeddings.patch_embedding")
        self.pre_norm = LayerNorm(scope / "pre_layrnorm")
        num_layers = config.num_layers if pooled else config.num_layers - 1
        self.layers = [
            (scope / f"encoder.layers.{index}").build_block(VisionEncoderLayer, config) for index in range(num_layers)
        ]
        self.post_norm = LayerNorm(scope / "post_layernorm")
        self.visual_projection = Linear(scope / "visual_projection") if pooled else None

    def __call__(self, pixels: Tensor) -> Tensor:
        hidden_states = self.patch_embedding(
            F.pixel_unshuffle(to_channels_first(pixels), self.patch_size).flatten(2).mT
        )
        hidden_states = torch.cat([self.class_embedding.expand(len(hidden_states), 1, -1), hidden_states], dim=1)
        hidden_states = self.pre_norm(
            hidden_states + self.kernels.cast_to_device(self.position_embedding(torch.arange(hidden_states.shape[1])))
        )
        for layer in self.layers:
            hidden_states = layer(hidden_states)
        return self.visual_projection(self.post_norm(hidden_states[:, 0])) if self.visual_projection else hidden_states

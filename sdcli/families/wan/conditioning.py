"""Encodes the first frame, the last frame and the control frames of a Wan video."""

import math
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from sdcli.media.header import Size
from sdcli.options.video import VideoSettings
from sdcli.pipelines.base import EncodedInputs, FrameEncoder
from sdcli.specs.generation_config import GenerationSettings

EncodePixels = Callable[[Tensor], Tensor]  # returns a normalized latent


def encode_frame_inputs(settings: GenerationSettings, encoder: FrameEncoder) -> EncodedInputs:
    video, inputs, size = settings.video, settings.inputs, (settings.width, settings.height)
    assert video
    first_frame = encoder.load_image(inputs.init_image) if inputs.init_image else None
    last_frame = encoder.load_image(inputs.end_image) if inputs.end_image else None
    if video.conditioning_mode == "frames":
        channels = encode_keyframes(encoder.encode_pixels, video, size, first_frame, last_frame)
    elif video.conditioning_mode == "control":
        frames = [encoder.load_control_image(image) for image in inputs.control_frames[: video.frame_count]]
        references = [] if first_frame is None else [first_frame]
        channels = encode_vace_context(
            encoder.encode_pixels, video, size, torch.cat(frames) if frames else None, references
        )
    elif first_frame is None:
        return EncodedInputs()
    else:
        first_latent = encoder.encode_pixels(first_frame)
        return EncodedInputs(*build_initial_latent(first_latent, video), reference_latents=(first_latent,))
    return EncodedInputs(concat_pair=(channels, channels))


def encode_keyframes(
    encode: EncodePixels, video: VideoSettings, size: Size, first_frame: Tensor | None, last_frame: Tensor | None
) -> Tensor:
    """Return an image-to-video model's extra channels: a mask of the given frames, and a gray video with them."""
    pixels = torch.zeros(video.frame_count, size[1], size[0], 3)
    frame_mask = torch.zeros(video.latent_frames, video.frame_stride)
    if first_frame is not None:
        pixels[:1], frame_mask[0] = first_frame, 1
    if last_frame is not None:
        pixels[-1:], frame_mask[-1, -1] = last_frame, 1
    latent = encode(pixels)
    return torch.cat([frame_mask[:, None, None].expand(*latent.shape[:3], -1), latent], dim=-1)


def encode_vace_context(
    encode: EncodePixels, video: VideoSettings, size: Size, control_frames: Tensor | None, references: Sequence[Tensor]
) -> Tensor:
    """Return VACE's inactive latent (empty), its reactive latent and a mask of every pixel, concatenated.

    Gray frames pad `control_frames`. Each of `references` prepends a latent frame, which is dropped before decoding.
    """
    pixels = torch.zeros(video.frame_count, size[1], size[0], 3)
    inactive = reactive = encode(pixels)
    if control_frames is not None:
        pixels[: len(control_frames)] = control_frames[: video.frame_count]
        reactive = encode(pixels)
    mask = torch.ones(*inactive.shape[:3], math.prod(size) // inactive.shape[1:3].numel())
    reference_latents = [F.pad(encode(image), (0, inactive.shape[-1] + mask.shape[-1])) for image in references]
    return torch.cat([*reference_latents, torch.cat([inactive, reactive, mask], dim=-1)])


def build_initial_latent(first_latent: Tensor, video: VideoSettings) -> tuple[Tensor, Tensor]:
    """Return the latent that starts with `first_latent`, and the mask of the frames that sampling may change."""
    latent = F.pad(first_latent, (0,) * 7 + (video.latent_frames - 1,))
    mask = torch.ones(*latent.shape[:3], 1)
    mask[0] = 0
    return latent, mask

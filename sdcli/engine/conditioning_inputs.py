"""Encodes the input images of a request as latents, masks and CLIP embeddings."""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor

from sdcli.engine.latent_codec import LatentCodec, TensorFunction, convert_to_pixels
from sdcli.kernels.reference import to_channels_last
from sdcli.media.canny import detect_canny_edges
from sdcli.media.image_io import InputImage
from sdcli.media.mask import Overlay, load_overlay, load_sampling_mask, open_init_image
from sdcli.media.resize import fit_image
from sdcli.networks.clip_vision.config import ClipVisionConfig
from sdcli.networks.clip_vision.model import ClipVisionModel, preprocess_image
from sdcli.networks.ip_adapter.config import IpAdapterConfig
from sdcli.pipelines.base import EncodedInputs, FrameEncoder, ImageConditioning, PartLoader, copy_to_host
from sdcli.sampling.rng import RNG_CLASSES
from sdcli.specs.family_spec import Model
from sdcli.specs.generation_config import GenerationSettings, Reference


class ClipImageEncoder:
    """Embeds an IP-Adapter image, or the first and last frame of a video."""

    def __init__(self, load: PartLoader, model: Model) -> None:
        part, adapter = model.parts["clip_vision"], model.parts.get("ip_adapter")
        self.config = part.get_config(ClipVisionConfig)
        self.uses_pooled_output = bool(adapter and adapter.get_config(IpAdapterConfig).uses_pooled_embedding)
        self.network = ClipVisionModel(load(part), self.config, self.uses_pooled_output)

    def __call__(self, settings: GenerationSettings) -> Tensor | None:
        inputs = settings.inputs
        if not settings.video:
            return self._embed_image_prompt(inputs.ip_adapter_image.open()) if inputs.ip_adapter_image else None
        frames = (inputs.init_image, inputs.end_image)[: settings.video.clip_frame_count]
        return torch.cat([self._embed_frame(frame, settings) for frame in frames])

    def _embed_pixels(self, pixels: Tensor) -> Tensor:
        kernels = self.network.kernels
        return copy_to_host(kernels, self.network(kernels.cast_to_device(pixels)), "clipvision")

    def _embed_image_prompt(self, image: Image.Image) -> Tensor:
        """Return the embeddings for the prompt branch and for the other branches, as upstream IP-Adapter does."""
        width, height = (length * self.config.image_size // min(image.size) for length in image.size)
        pixels = preprocess_image(
            np.asarray(image.resize((width, height), Image.Resampling.BICUBIC)), self.config.image_size
        )
        embedding = self._embed_pixels(pixels)
        if self.uses_pooled_output:
            return torch.cat([embedding, torch.zeros_like(embedding)])
        return torch.cat([embedding, self._embed_pixels(torch.zeros_like(pixels))])

    def _embed_frame(self, frame: InputImage | None, settings: GenerationSettings) -> Tensor:
        if frame is None:
            return torch.zeros(1, self.config.grid_size**2 + 1, self.config.hidden_size)
        return self._embed_pixels(preprocess_image(np.asarray(_load_image(frame, settings)), self.config.image_size))


def _load_image(image: InputImage, settings: GenerationSettings, is_control: bool = False) -> Image.Image:
    """Return `image` cropped and resized to the output size."""
    requested_size = settings.inputs.requested_size
    decoded = image.limit_size(requested_size).open("black" if is_control else "white", is_data=is_control)
    return fit_image(decoded, requested_size, (settings.width, settings.height))


def _load_pixels(image: InputImage, settings: GenerationSettings, is_control: bool = False) -> Tensor:
    return convert_to_pixels(_load_image(image, settings, is_control))


def _load_init_pixels(settings: GenerationSettings) -> Tensor:
    requested_size = settings.inputs.requested_size
    image = open_init_image(settings.inputs, requested_size, "white")
    return convert_to_pixels(fit_image(image, requested_size, (settings.width, settings.height)))


def _load_control_pixels(image: InputImage, settings: GenerationSettings) -> Tensor:
    if not settings.inputs.canny:
        return _load_pixels(image, settings, is_control=True)
    requested_size = settings.inputs.requested_size
    edges = detect_canny_edges(fit_image(image.limit_size(requested_size).open(), requested_size, requested_size))
    return convert_to_pixels(fit_image(edges, requested_size, (settings.width, settings.height)))


def _load_reference_pixels(reference: Reference) -> Tensor:
    assert reference.size
    image, resampling = reference.sized_image.open(), Image.Resampling.LANCZOS
    if reference.should_crop:
        return convert_to_pixels(ImageOps.fit(image, reference.size, resampling))
    return convert_to_pixels(image.resize(reference.size, resampling))


def load_mask_overlay(settings: GenerationSettings) -> Overlay | None:
    """Return the overlay for --mask-composite, at the size of the result."""
    if not (settings.inputs.mask and settings.inputs.mask_composite):
        return None
    last_pass = settings.passes[-1]
    # The requested size, not the rounded one, at which no pixel of the input would stay exact.
    size = (last_pass.width, last_pass.height) if settings.hires else last_pass.inputs.requested_size
    return load_overlay(settings.inputs, last_pass.inputs.requested_size, size)


def make_frame_encoder(settings: GenerationSettings, codec: LatentCodec, encode: TensorFunction) -> FrameEncoder:
    return FrameEncoder(
        load_image=partial(_load_pixels, settings=settings),
        load_control_image=partial(_load_pixels, settings=settings, is_control=True),
        encode_pixels=lambda pixels: codec.sample_posterior(encode(pixels), None),
    )


def encode_image_inputs(
    settings: GenerationSettings, model: Model, codec: LatentCodec, encode: TensorFunction
) -> EncodedInputs:
    """Encode the inputs of one pass with the VAE encoder `encode`, in sd-cli's order because they share one RNG."""
    traits, inputs, size = model.traits, settings.inputs, (settings.width, settings.height)
    stride = traits.latent.stride
    rng = RNG_CLASSES[settings.rng](settings.seeds[0] if inputs.seed is None else inputs.seed)
    empty_latent = torch.zeros(1, size[1] // stride, size[0] // stride, traits.latent.channels)
    pixels = _load_init_pixels(settings) if inputs.init_image else None
    init_latent = None if pixels is None else codec.sample_posterior(encode(pixels), rng)

    control = _load_control_pixels(inputs.control_image, settings) if inputs.control_image else None
    if control is not None and inputs.encodes_control:
        control = codec.sample_posterior(encode(control), rng)
    image_conditioning, concat_pair = ImageConditioning(control), None
    if traits.capabilities.concat_conditioning == "control" and control is not None:
        image_conditioning, concat_pair = ImageConditioning(), (control * inputs.control_strength, empty_latent)

    reference_moments = [encode(_load_reference_pixels(reference)) for reference in inputs.references if reference.size]
    if traits.capabilities.concatenates_reference:
        source = reference_moments.pop()[..., : traits.latent.channels]
        if (
            codec.is_tiny and traits.capabilities.concat_conditioning == "pix2pix"
        ):  # it was trained on the full VAE's unnormalized latents
            source = source * traits.latent.std[0]
        concat_pair = (
            codec.normalize_latent(source) if traits.capabilities.concat_conditioning == "edit" else source,
            empty_latent,
        )
    reference_latents = tuple(codec.sample_posterior(moments, None) for moments in reference_moments)

    pixel_mask = torch.ones(1, 1, size[1], size[0])
    if inputs.mask:
        pixel_mask = torch.from_numpy(load_sampling_mask(inputs, size))[None, None].float()
    # A latent pixel is inpainted if any of its image pixels is.
    patch_mask = F.max_pool2d(pixel_mask, stride * traits.latent.patch)
    latent_mask = F.interpolate(patch_mask, scale_factor=traits.latent.patch)
    if traits.capabilities.concat_conditioning not in ("inpaint", "fill"):
        denoise_mask = to_channels_last(latent_mask) if inputs.mask else None
        return EncodedInputs(init_latent, denoise_mask, concat_pair, reference_latents, image_conditioning)

    masked_latent = empty_latent
    if pixels is not None:
        masked_latent = codec.sample_posterior(encode(pixels.mul_(1 - to_channels_last(pixel_mask))), rng)
    if traits.capabilities.concat_conditioning == "fill":
        packed_mask = to_channels_last(F.pixel_unshuffle(pixel_mask, stride))
        with_image, without_image = (torch.cat([latent, packed_mask], -1) for latent in (masked_latent, empty_latent))
        return EncodedInputs(init_latent, None, (with_image, without_image), (), image_conditioning)
    with_image, without_image = (
        torch.cat([to_channels_last(latent_mask), latent], -1) for latent in (masked_latent, empty_latent)
    )
    dilated_mask = to_channels_last(F.max_pool2d(latent_mask, 3, 1, 1))
    return EncodedInputs(init_latent, dilated_mask, (with_image, without_image), (), image_conditioning)

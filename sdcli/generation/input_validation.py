"""Validates the input images of a request, and derives the output size from them."""

import logging
import math
import os
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

from sdcli.errors import InvalidRequestError, ModelLoadError
from sdcli.families import reference_sizes
from sdcli.media.header import Size
from sdcli.media.image_io import InputImage, read_image
from sdcli.networks.autoencoder_kl.config import VaeConfig
from sdcli.networks.controlnet.config import ControlConfig
from sdcli.networks.taesd.config import TinyVaeConfig
from sdcli.options.groups import Request
from sdcli.options.inputs import InputOptions, ReferenceArgs
from sdcli.options.table import FLAGS
from sdcli.options.upscale import LATENT_UPSCALERS, MAX_SIDE
from sdcli.options.video import VideoSettings
from sdcli.planning.hardware_probe import CPU_TORCH_BYTES, probe_machine
from sdcli.specs.family_spec import Model
from sdcli.specs.generation_config import Inputs, Reference
from sdcli.specs.traits import ReferenceImageSpec

log = logging.getLogger(__name__)

MAX_REFERENCES = 16
FRAME_SUFFIXES = (".png", ".apng", ".jpg", ".jpeg", ".jpe", ".jfif", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".avif")
IMAGE_PROMPT_SIZE = (512, 512)  # at least the input size of every CLIP vision model


class InputImageCache:
    """Reads each file once, however many jobs name it."""

    def __init__(self) -> None:
        self.images_by_name: dict[str, InputImage] = {}
        self.decodable_keys: set[tuple[str, bool]] = set()  # digests, with the is_data of `InputImage.open`
        self.valid_masks: set[Inputs] = set()

    def get_image(self, flag: str, name: str | None) -> InputImage | None:
        if name is not None and name not in self.images_by_name:
            self.images_by_name[name] = read_image(flag, name)
        return None if name is None else self.images_by_name[name]

    @cached_property
    def free_bytes(self) -> int:
        return probe_machine().cpu.free_bytes

    def validate_inputs(self, inputs: Inputs, size: Size, max_ram: int) -> None:
        """Decode each image once, so that a corrupt file or an unusable mask fails before the model loads.

        Nothing is decoded if an image cannot fit beside torch: the plan then fails, and names a sufficient budget.
        """
        images = inputs.list_sized_images(inputs.requested_size)
        if not images or CPU_TORCH_BYTES + estimate_decoding_bytes(images) > min(max_ram or math.inf, self.free_bytes):
            return
        data_images = filter(
            None, (inputs.mask, None if inputs.canny else inputs.control_image, *inputs.control_frames)
        )
        data_digests = {image.digest for image in data_images if image != inputs.init_image}
        for image in images:
            if (key := (image.digest, image.digest in data_digests)) not in self.decodable_keys:
                image.open(is_data=image.digest in data_digests)
                self.decodable_keys.add(key)
        if inputs.mask and inputs not in self.valid_masks:
            from sdcli.media.mask import load_sampling_mask  # which loads numpy

            load_sampling_mask(inputs, size)
            self.valid_masks.add(inputs)


def estimate_decoding_bytes(images: Sequence[InputImage]) -> int:
    """Images are decoded one at a time, but the contents of a pipe stay in memory."""
    piped_bytes = {image.digest: len(image.piped_data) for image in images if image.piped_data}
    return sum(piped_bytes.values()) + max((image.peak_bytes for image in images), default=0)


def list_frame_files(directory: Path) -> list[Path]:
    """Return the non-hidden image files in `directory`, in natural order; none if it is not a directory."""

    def get_sort_key(path: Path) -> tuple[list[str | int], str]:
        parts = re.split(r"(\d+)", path.stem.casefold())
        return [int(part) if index % 2 else part for index, part in enumerate(parts)], path.name

    paths = (path for path in directory.glob("[!.]*") if path.suffix.lower() in FRAME_SUFFIXES)
    return sorted((path for path in paths if not os.path.isdir(path)), key=get_sort_key)


def resolve_inputs(request: Request, model: Model, images: InputImageCache) -> Inputs:
    inputs = _resolve_image_flags(request, model, images)
    images.validate_inputs(
        inputs, round_up_size(inputs.requested_size, model.traits.capabilities.size_multiple), request.placement.max_ram
    )
    return inputs


def _resolve_image_flags(request: Request, model: Model, images: InputImageCache) -> Inputs:
    options, traits = request.inputs, model.traits
    init_image, mask = images.get_image("--init-img", options.init_img), images.get_image("--mask", options.mask)
    for flag, value in (("--mask", mask), ("--strength", options.strength)):
        if value is not None and not init_image:
            raise InvalidRequestError(f"{flag} requires --init-img")
    if traits.capabilities.video:
        return _resolve_video_inputs(request, traits.capabilities.video, traits.defaults.size, init_image, images)
    if traits.capabilities.concat_conditioning == "fill" and not (init_image and mask):
        raise InvalidRequestError("this is an inpainting model; add --init-img and --mask")
    args = _resolve_reference_args(options)
    reference_images = [image for name in options.ref_image if (image := images.get_image("--ref-image", name))]
    if len(reference_images) > MAX_REFERENCES:
        raise InvalidRequestError(f"--ref-image: at most {MAX_REFERENCES} images")
    if traits.capabilities.concatenates_reference and len(reference_images) != 1:
        raise InvalidRequestError("this is a pix2pix model, which edits one image; give that with --ref-image")
    if reference_images and not traits.capabilities.reference_images and not traits.capabilities.concatenates_reference:
        raise InvalidRequestError(
            f"--ref-image: this {model.family.title} model takes no reference images; see --init-img"
        )

    reference_spec = traits.capabilities.reference_images
    references = (
        tuple(_resolve_reference(image, reference_spec, args) for image in reference_images) if reference_spec else ()
    )
    if any(reference.vision_sizes for reference in references) and "llm_vision" not in model.parts:
        raise InvalidRequestError(
            "--ref-image needs the vision tower that this --llm lacks; add its mmproj file as --llm_vision"
        )
    control_fields = _resolve_control_fields(options, model, images) | _resolve_ip_adapter_fields(
        options, model, images
    )
    has_pixel_space_hires = request.hires.hires and request.upscale.hires_upscaler not in (*LATENT_UPSCALERS, "None")
    vae = model.parts.get("vae")
    is_encoder_missing = vae and isinstance(vae.config, VaeConfig | TinyVaeConfig) and not vae.config.has_encoder
    if (
        vae
        and is_encoder_missing
        and (init_image or reference_images or has_pixel_space_hires or control_fields.get("encodes_control"))
    ):
        raise ModelLoadError(f"{vae.source.path} has a VAE without an encoder, which input images need; replace it")
    # The first of these that exists determines the default size.
    image_sizes = [(init_image.width, init_image.height)] if init_image else []
    image_sizes += [reference.size for reference in references if reference.size]
    image_sizes += [(image.width, image.height) for image in reference_images]
    size = resolve_output_size(request, traits.defaults.size, image_sizes[0] if image_sizes else None)
    is_size_deferred = traits.capabilities.predicts_size and not (
        init_image or request.image.width or request.image.height
    )
    size = traits.defaults.size if is_size_deferred else _snap_to_size_bucket(size, model)
    if traits.capabilities.concatenates_reference:
        references = (Reference(reference_images[0], round_up_size(size, traits.capabilities.size_multiple), True, ()),)
    return Inputs(
        requested_size=size,
        is_size_deferred=is_size_deferred,
        init_image=init_image,
        strength=(1 if traits.capabilities.concat_conditioning == "fill" or not init_image else 0.75)
        if options.strength is None
        else options.strength,
        mask=mask,
        mask_composite=options.mask_composite != "off",
        seed=options.encoding_seed,
        references=references,
        index_mode=args.ref_index_mode or (reference_spec.index_mode if reference_spec else "increase"),
        clean_references=_should_use_zero_timestep(reference_spec, args),
        **control_fields,
    )


def _resolve_control_fields(options: InputOptions, model: Model, images: InputImageCache) -> dict[str, Any]:
    """Return the fields of `Inputs` that describe the control image."""
    image, part = images.get_image("--control-image", options.control_image), model.parts.get("control_net")
    is_control_model = model.traits.capabilities.concat_conditioning == "control"
    if part and is_control_model:
        raise InvalidRequestError("this is a Control model, which reads --control-image itself; remove --control-net")
    if not image:
        if (
            part
            or is_control_model
            or options.canny
            or options.control_strength is not None
            or options.control_mode is not None
        ):
            raise InvalidRequestError("a ControlNet, a Control model, --canny and --control-* need --control-image")
        return {}
    if not part and not is_control_model:
        raise InvalidRequestError("--control-image requires --control-net, or with a Canny or Depth model")
    config = cast(ControlConfig, part.config) if part else None
    mode_count = config.num_modes if config else 0
    if options.control_mode not in (range(mode_count) or [None]):
        raise InvalidRequestError(
            f"this Union ControlNet needs --control-mode, from 0 to {mode_count - 1} (see docs/images.md)"
            if mode_count
            else "--control-mode requires a Union ControlNet"
        )
    return {
        "control_image": image,
        "canny": options.canny,
        "control_strength": (1 if is_control_model else 0.9)
        if options.control_strength is None
        else options.control_strength,
        "control_mode": options.control_mode or 0,
        "encodes_control": is_control_model or bool(config and config.takes_latent),
    }


def _resolve_ip_adapter_fields(options: InputOptions, model: Model, images: InputImageCache) -> dict[str, Any]:
    image, strength = images.get_image("--ip-adapter-image", options.ip_adapter_image), options.ip_adapter_strength
    if bool(image) != ("ip_adapter" in model.parts) or (strength is not None and not image):
        raise InvalidRequestError(
            "--ip-adapter and --ip-adapter-image go together, and --ip-adapter-strength with them"
        )
    return {
        "ip_adapter_image": image and image.limit_size(IMAGE_PROMPT_SIZE),
        "ip_adapter_strength": 1 if strength is None else strength,
    }


def _resolve_video_inputs(
    request: Request, video: VideoSettings, default_size: Size, init_image: InputImage | None, images: InputImageCache
) -> Inputs:
    for field in (key for key, value in vars(request.inputs).items() if value != getattr(InputOptions, key)):
        if field != "init_img":
            raise InvalidRequestError(
                f"{FLAGS[field].name} is for images; a video takes -i, --end-img or --control-video"
            )
    end_image, control_directory = images.get_image("--end-img", request.video.end_img), request.video.control_video
    for flag, value, kinds in (
        ("--init-img", init_image, ("frames", "start", "control")),
        ("--end-img", end_image, ("frames",)),
        ("--control-video", control_directory, ("control",)),
    ):
        if value and video.conditioning_mode not in kinds:
            raise InvalidRequestError(f"this video model takes no {flag}; docs/video.md says which do")
    if video.conditioning_mode == "frames" and not (init_image or end_image):
        raise InvalidRequestError("this is an image-to-video model; add --init-img")
    names = [str(path) for path in list_frame_files(control_directory)] if control_directory else []
    if control_directory and not names:
        raise InvalidRequestError(
            f"--control-video: {control_directory} is not a directory that contains {', '.join(FRAME_SUFFIXES)} files"
        )
    control_frames = [
        images.get_image("--control-video", name) for name in names[: request.video.video_frames or video.frame_count]
    ]
    image = init_image or end_image
    size = resolve_output_size(request, default_size, (image.width, image.height) if image else None)
    return Inputs(
        requested_size=size,
        init_image=init_image,
        end_image=end_image,
        control_frames=tuple(filter(None, control_frames)),
    )


def round_up_size(size: Size, multiple: int) -> Size:
    width, height = (math.ceil(side / multiple) * multiple for side in size)
    return width, height


def resolve_output_size(request: Request, default_size: Size, image_size: Size | None) -> Size:
    """Return the size from -W and -H. If only one is given, the other follows the aspect ratio of `image_size`."""
    width, height = request.image.width, request.image.height
    if not image_size:
        return width or default_size[0], height or default_size[1]
    scale = width / image_size[0] if width else height / image_size[1] if height else 1
    width, height = width or max(round(image_size[0] * scale), 1), height or max(round(image_size[1] * scale), 1)
    if max(width, height) > MAX_SIDE:
        raise InvalidRequestError(
            f"the input image makes the size {width}x{height}, above the limit of {MAX_SIDE}; set -W and -H"
        )
    return width, height


def _snap_to_size_bucket(size: Size, model: Model) -> Size:
    bucket_size = reference_sizes.find_nearest_aspect_ratio(model.traits.capabilities.size_buckets or [size], size)
    if bucket_size != size:
        log.warning(
            "%dx%d becomes %dx%d, the nearest in aspect ratio of %s's sizes", *size, *bucket_size, model.family.title
        )
    return bucket_size


def _resolve_reference_args(options: InputOptions) -> ReferenceArgs:
    args = options.ref_image_args or ReferenceArgs()
    args = replace(args, ref_index_mode="increase") if options.increase_ref_index else args
    args = replace(args, resize_before_vae=False) if options.disable_auto_resize_ref_image else args
    return args


def _should_use_zero_timestep(reference_spec: ReferenceImageSpec | None, args: ReferenceArgs) -> bool:
    is_requested = args.force_ref_timestep_zero
    if reference_spec and is_requested and reference_spec.uses_zero_timestep is None:
        raise InvalidRequestError("--ref-image-args: this model does not take force_ref_timestep_zero; remove it")
    return bool(reference_spec and (reference_spec.uses_zero_timestep if is_requested is None else is_requested))


def _resolve_reference(image: InputImage, reference_spec: ReferenceImageSpec, args: ReferenceArgs) -> Reference:
    if args.preset not in ("default", reference_spec.preset):
        raise InvalidRequestError(
            f"--ref-image-args: this model's preset is {reference_spec.preset}, not {args.preset}"
        )
    source_size = image.width, image.height
    size = reference_spec.get_vae_size(source_size, args.vae_input_max_pixels or reference_sizes.DEFAULT_AREA)
    size = size if args.resize_before_vae else reference_sizes.limit_to_area(source_size, math.prod(source_size))
    vision_sizes = (
        reference_spec.get_vision_sizes(source_size, size)
        if reference_spec.get_vision_sizes and args.pass_to_vlm
        else ()
    )
    min_size, max_size = args.vlm_size or args.vlm_min_size, args.vlm_size or args.vlm_max_size
    if vision_sizes and args.vlm_resize_mode == "none":
        vision_sizes = (source_size,)
    elif vision_sizes and (min_size or max_size):
        is_area_limit = args.vlm_resize_mode == "area"
        current_size = math.prod(source_size) if is_area_limit else max(source_size)
        scale = (min(max(current_size, min_size or 0), max_size or math.inf) / current_size) ** (
            0.5 if is_area_limit else 1
        )
        vision_sizes = ((max(round(source_size[0] * scale), 1), max(round(source_size[1] * scale), 1)),)
    if max(map(max, (size, *vision_sizes))) > MAX_SIDE:
        raise InvalidRequestError(
            f"--ref-image {image.name}: it would be used at more than {MAX_SIDE} pixels a side; crop it"
        )
    image = image.limit_size(size, *vision_sizes)
    return Reference(
        image, size if args.pass_to_dit else None, reference_spec.crops or not args.resize_before_vae, vision_sizes
    )

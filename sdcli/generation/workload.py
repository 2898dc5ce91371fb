"""Estimates the workload and the host memory of a set of jobs, and plans them."""

import logging
import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from heapq import nlargest
from itertools import zip_longest

from sdcli.errors import InvalidRequestError
from sdcli.generation.input_validation import estimate_decoding_bytes
from sdcli.generation.job_load import JobLoad
from sdcli.media.header import Size
from sdcli.media.image_io import InputImage
from sdcli.networks.esrgan.config import EsrganConfig
from sdcli.options.groups import Request
from sdcli.options.upscale import UpscaleOptions
from sdcli.planning.constraints import PlacementConstraints
from sdcli.planning.planner import JOB_BATCH_SIZE, Plan, ResourceRequirements, enable_interleaving, make_plan
from sdcli.specs.family_spec import Model
from sdcli.specs.model_part import ModelPart
from sdcli.specs.network_config import Workload

log = logging.getLogger(__name__)

MIN_F16_SCALE = 2**-12
HOST_BYTES_PER_PIXEL = 24  # an image in f32 and in bytes, and its encoder
UPSCALED_BYTES_PER_PIXEL = 12  # which is never in f32
OVERLAY_BYTES_PER_PIXEL = 5  # the input image and the mask, for --mask-composite
CANNY_BYTES_PER_PIXEL = 64
COMPARISON_BYTES_PER_PIXEL = 24  # for --expect: both images, a decoder's buffers and the difference
SAMPLER_LATENTS = 16  # its history, and each step's outputs and temporaries
MAX_UPSCALED_SIDE = 16383  # WebP's limit


def plan_generation(
    model: Model,
    load_counts: Mapping[JobLoad, int],
    request: Request,
    constraints: PlacementConstraints,
    reserved_bytes: int = 0,
) -> Plan:
    """Return the plan for `load_counts` jobs of each load, beside `reserved_bytes` of RAM for the job list."""
    loads = [load for load, count in load_counts.items() for _ in range(min(count, JOB_BATCH_SIZE))]
    pending_count = min(sum(load.image_count for load in loads), JOB_BATCH_SIZE)  # of images between two stages
    workload, host_bytes = _estimate_workload(model, loads, pending_count)
    host_bytes += reserved_bytes + _estimate_input_bytes(loads)
    largest_size = _get_bounding_size(size for load in loads for size in load.sizes)
    first_size, final_size = (_get_bounding_size(load.sizes[index] for load in loads) for index in (0, -1))
    tile_workload, pixel_count = estimate_upscaling(model.parts, final_size, request.upscale, first_size)
    if pixel_count or any(load.has_pixel_upscaling for load in loads):  # decoded images wait between stages
        frame_count = max(load.frame_count for load in loads)
        host_bytes += (UPSCALED_BYTES_PER_PIXEL + 4 * (frame_count - 1)) * pixel_count
        host_bytes += 4 * pending_count * frame_count * math.prod(largest_size)
    if any(load.has_comparison for load in loads):
        host_bytes += COMPARISON_BYTES_PER_PIXEL * max(pixel_count, math.prod(final_size))
    auxiliary_counts = [part.config.estimate_retained_count(workload) for part in model.parts.values()]
    if any(load.has_teacache for load in loads):
        # Three copies of each branch's tokens, where a block has twelve or more.
        auxiliary_counts.append(
            model.parts["diffusion_model"].config.estimate_activation_count(workload) * len(workload.prompt_tokens) // 4
        )
    component_workloads = {
        "diffusion": replace(
            workload, auxiliary_activation_count=sum(auxiliary_counts), allows_8bit_matmul=request.speed.fast
        ),
        "preview": replace(workload, encoded_sizes=()),
        "upscaler": tile_workload,
    }
    requirements = ResourceRequirements(model.family.name, model.parts, workload, host_bytes, component_workloads)
    plan = make_plan(requirements, constraints, request.precision.dtype, request.tiling)

    denoiser_dtype = plan.components["diffusion"].dtype
    if request.precision.dtype not in ("auto", denoiser_dtype):
        log.warning(
            "--dtype %s has no effect on the denoiser: %s overflows that type, and runs in %s",
            *(request.precision.dtype, model.family.title, denoiser_dtype),
        )
    scales = filter(None, (request.precision.linear_scale, request.precision.attn_scale))
    if min(scales, default=1) < MIN_F16_SCALE and any(
        placement.dtype == "f16" for placement in plan.components.values()
    ):
        log.warning("a scale below %g rounds small values to zero in f16, which degrades the image", MIN_F16_SCALE)
    return enable_interleaving(plan) if pending_count > 1 else plan


def _get_bounding_size(sizes: Iterable[Size]) -> Size:
    widths, heights = zip(*sizes, strict=True)
    return max(widths), max(heights)


def _estimate_input_bytes(loads: Sequence[JobLoad]) -> int:
    """Return the host memory for decoding and resizing input images, and for the overlays of one round."""
    overlay_area = sum(nlargest(JOB_BATCH_SIZE, (load.passes[-1].area for load in loads if load.has_mask_overlay)))
    canny_area = max(pass_load.area * pass_load.has_canny for load in loads for pass_load in load.passes)
    decoding_bytes = max(load.decoding_bytes for load in loads)
    return decoding_bytes + OVERLAY_BYTES_PER_PIXEL * overlay_area + CANNY_BYTES_PER_PIXEL * canny_area


def estimate_upscale_bytes(source: InputImage, size: Size, output_pixels: int, is_compared: bool) -> int:
    """Return the host memory of -M upscale, which resizes `source` to `size` first."""
    bytes_per_pixel = UPSCALED_BYTES_PER_PIXEL + COMPARISON_BYTES_PER_PIXEL * is_compared
    # Text hidden in the alpha channel is read at the full size.
    images = [source, replace(source, min_size=None)] if source.header.has_alpha else [source]
    return estimate_decoding_bytes(images) + bytes_per_pixel * (output_pixels + math.prod(size))


def estimate_upscaling(
    parts: Mapping[str, ModelPart], size: Size, options: UpscaleOptions, first_pass_size: Size = (0, 0)
) -> tuple[Workload, int]:
    """Return the workload of the upscalers' largest tile, and the pixel count of their largest output."""
    sides, output_pixel_count = [0, 0], 0
    settings_by_role = {
        "upscale_model": (size, options.upscale_repeats, options.upscale_tile_size),
        "hires_upscaler": (first_pass_size, 1, options.hires_upscale_tile_size),
    }
    for role in settings_by_role.keys() & parts.keys():
        config, (input_size, repeats, tile_size) = parts[role].get_config(EsrganConfig), settings_by_role[role]
        width, height = (side * config.scale**repeats for side in input_size)
        if role == "upscale_model" and max(width, height) > MAX_UPSCALED_SIDE:
            raise InvalidRequestError(
                f"--upscale-model would give {width}x{height}, more than {MAX_UPSCALED_SIDE} pixels a side"
            )
        tile_sides = (config.get_max_tile_length(side // config.scale, tile_size) for side in (height, width))
        sides, output_pixel_count = list(map(max, sides, tile_sides)), max(output_pixel_count, width * height)
    return Workload(sides[0], sides[1], ()), output_pixel_count


def _estimate_workload(model: Model, loads: Sequence[JobLoad], pending_count: int) -> tuple[Workload, int]:
    """Return the workload of the most pixels, widest rows and longest prompts, and the bytes that wait on the host."""
    traits, stride = model.traits, model.traits.latent.stride
    passes = [pass_load for load in loads for pass_load in load.passes]
    width, area = max(pass_load.width for pass_load in passes), max(pass_load.area for pass_load in passes)
    reference_area = max(pass_load.reference_area for pass_load in passes)
    encoded_sizes = {size for pass_load in passes for size in pass_load.encoded_sizes}
    workload = Workload(
        math.ceil(area / width / stride),
        width // stride,
        tuple(map(max, zip_longest(*(pass_load.prompt_tokens for pass_load in passes), fillvalue=0))),
        latent_frames=max(pass_load.latent_frame_count for pass_load in passes),
        reference_latent_pixels=reference_area // stride**2,
        encoded_sizes=tuple(sorted((height // stride, width // stride) for width, height in encoded_sizes)),
        vision_patches=max(pass_load.vision_patches for pass_load in passes),
        circular_padding=any(model.circular_padding),
    )
    # With an input image, a pass also stores its latent, its mask and two sets of conditioning channels.
    input_latent_count = 12 * bool(encoded_sizes) + math.ceil(reference_area / area)
    latent_count = pending_count + min(len(passes), JOB_BATCH_SIZE) * input_latent_count + SAMPLER_LATENTS
    value_count = latent_count * workload.latent_frames * area // stride**2 * traits.latent.channels
    value_count += traits.text.context_dim * sum(
        nlargest(JOB_BATCH_SIZE, (sum(pass_load.prompt_tokens) for pass_load in passes))
    )
    value_count += 3 * area * min(sum(pass_load.has_control_image for pass_load in passes), JOB_BATCH_SIZE)
    pixel_count = max([area * max(load.frame_count for load in loads), *map(math.prod, encoded_sizes)])
    return workload, HOST_BYTES_PER_PIXEL * pixel_count + 4 * value_count + traits.text.tokenizer_bytes

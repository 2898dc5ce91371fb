"""The quantities of one job that the planner needs. Equal loads are counted, so a long job file plans quickly."""

import math
from typing import NamedTuple

from sdcli.generation.input_validation import estimate_decoding_bytes
from sdcli.media.header import Size
from sdcli.networks.clip.config import CHUNK_TOKENS, CONTEXT_LENGTH
from sdcli.networks.llm.config import PATCH_SIZE, SPATIAL_MERGE_SIZE
from sdcli.options.prompt import Prompt
from sdcli.specs.family_spec import Model
from sdcli.specs.generation_config import GenerationSettings


class PassLoad(NamedTuple):
    """One run of the sampler: the first, or that of --hires."""

    width: int
    height: int
    latent_frame_count: int
    prompt_tokens: tuple[int, ...]  # for each guidance branch
    reference_area: int  # in pixels, of all reference images
    encoded_sizes: frozenset[Size]  # of the images that the VAE encodes
    vision_patches: int  # of the largest image for the vision encoder
    has_control_image: bool
    has_canny: bool

    @property
    def size(self) -> Size:
        return self.width, self.height

    @property
    def area(self) -> int:
        return self.width * self.height


class JobLoad(NamedTuple):
    passes: tuple[PassLoad, ...]
    image_count: int
    frame_count: int
    decoding_bytes: int  # for its largest input image
    has_mask_overlay: bool
    has_pixel_upscaling: bool  # between its passes
    has_comparison: bool  # with --expect
    has_teacache: bool

    @property
    def sizes(self) -> tuple[Size, ...]:
        return tuple(pass_load.size for pass_load in self.passes)


def estimate_job_load(model: Model, settings: GenerationSettings, has_comparison: bool) -> JobLoad:
    inputs = settings.inputs
    has_mask_overlay = bool(inputs.mask and inputs.mask_composite)
    images = [
        image
        for pass_settings in settings.passes
        for image in pass_settings.inputs.list_sized_images(pass_settings.inputs.requested_size)
    ]
    if has_mask_overlay:
        images += inputs.list_sized_images(settings.passes[-1].inputs.requested_size)
    return JobLoad(
        passes=tuple(_estimate_pass_load(model, pass_settings) for pass_settings in settings.passes),
        image_count=len(settings.seeds),
        frame_count=settings.frames,
        decoding_bytes=estimate_decoding_bytes(images),
        has_mask_overlay=has_mask_overlay,
        has_pixel_upscaling=bool(settings.hires and settings.hires.is_pixel_space),
        has_comparison=has_comparison,
        has_teacache=bool(settings.caching and settings.caching.mode == "teacache"),
    )


def _estimate_pass_load(model: Model, settings: GenerationSettings) -> PassLoad:
    traits, references = model.traits, settings.inputs.references
    patch_counts = [
        math.prod(side // PATCH_SIZE + SPATIAL_MERGE_SIZE for side in reference.vision_sizes[-1])
        for reference in references
        if reference.vision_sizes
    ]
    extra_tokens = sum(patch_counts) // SPATIAL_MERGE_SIZE**2 + CONTEXT_LENGTH * bool(traits.text.default_clip_skip)
    prompt_tokens = model.family.count_prompt_tokens(settings) or [
        traits.text.max_tokens + extra_tokens if traits.text.max_tokens else _count_clip_tokens(prompt)
        for prompt in settings.branch_prompts
    ]
    reference_sizes = [reference.size for reference in references if reference.size]
    encoded_sizes = set(reference_sizes)
    if settings.encodes_output_size:
        encoded_sizes.add((settings.width, settings.height))
    if settings.hires and settings.hires.is_pixel_space:
        encoded_sizes.add((settings.hires.settings.width, settings.hires.settings.height))
    return PassLoad(
        width=settings.width,
        height=settings.height,
        latent_frame_count=settings.latent_frames,
        prompt_tokens=tuple(prompt_tokens),
        reference_area=sum(map(math.prod, reference_sizes)),
        encoded_sizes=frozenset(encoded_sizes),
        vision_patches=max(patch_counts, default=0),
        has_control_image=bool(settings.inputs.control_image),
        has_canny=settings.inputs.canny,
    )


def _count_clip_tokens(prompt: Prompt) -> int:
    if len(prompt.sections) == 1 and len(prompt.text.encode()) <= CHUNK_TOKENS and not prompt.embeddings:
        return CONTEXT_LENGTH  # without loading the tokenizer
    from sdcli.tokenization.clip_chunks import build_clip_chunks

    return CONTEXT_LENGTH * len(build_clip_chunks(prompt).ids)

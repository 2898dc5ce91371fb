"""Validates a request and its output paths. Modules that need Pillow are imported on use, so --dry-run skips them."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from sdcli.adapters.lora_loader import attach_loras
from sdcli.errors import InvalidRequestError
from sdcli.generation import config_resolution
from sdcli.generation.input_validation import InputImageCache
from sdcli.generation.job_load import JobLoad, estimate_job_load
from sdcli.generation.path_guard import COMMAND_LINE, PathGuard
from sdcli.image_metadata.parameters import format_parameters
from sdcli.media.output_files import (
    DEFAULT_OUTPUT,
    IMAGE_FORMATS,
    build_output_paths,
    check_writable,
    get_difference_path,
    has_index_pattern,
)
from sdcli.options.groups import Request
from sdcli.specs.family_spec import Model
from sdcli.specs.generation_config import GenerationSettings


@dataclass(frozen=True, eq=False)
class ValidatedRequest:
    """A request whose settings have passed every check that needs no weights."""

    request: Request
    settings: GenerationSettings
    paths: Sequence[Path]  # one for each seed
    model: Model  # with its LoRAs
    has_random_seed: bool
    line_number: int = COMMAND_LINE

    def estimate_load(self) -> JobLoad:
        return estimate_job_load(self.model, self.settings, has_comparison=bool(self.request.output.expect))

    def list_files(self, index: int) -> list[Path]:
        """Return the files of image `index`: several for a video that is saved frame by frame."""
        path, frame_count = self.paths[index], self.settings.frames
        if frame_count == 1 or not has_index_pattern(str(path)):
            return [path]
        return build_output_paths(str(path), frame_count, self.request.output.output_begin_idx or 0)


def validate_request(request: Request) -> ValidatedRequest:
    """Run the checks that need no model first, because opening the model may be a download."""
    indices, prompts = range(request.image.batch_count), config_resolution.read_prompts(request)
    estimated_paths = list_output_paths(request, indices, len(indices), request.video.video_frames or 2)
    if not request.placement.dry_run:
        check_writable(estimated_paths[0])
    model = attach_loras(config_resolution.open_model(request), prompts[0].loras, request.adapters)
    settings = config_resolution.resolve_settings(request, model, prompts, InputImageCache())
    paths = list_output_paths(request, indices, len(indices), settings.frames)
    validated = ValidatedRequest(request, settings, paths, model, has_random_seed=request.image.seed < 0)
    if request.output.expect or not request.placement.dry_run:
        guard = PathGuard()
        guard.add_request_inputs(request)
        guard.add_model_inputs(model.files)
        check_request_outputs(validated, guard)
        check_preview_path(request, guard)
    return validated


def list_output_paths(request: Request, indices: range, total_count: int, frame_count: int = 1) -> list[Path]:
    """Return the paths of the images at `indices` among `total_count`. A video saved by frame keeps its pattern."""
    template = DEFAULT_OUTPUT if request.output.output is None else request.output.output
    first_index = (request.output.output_begin_idx or 0) + indices.start
    name_count = max(len(indices), min(total_count, 2))  # names are numbered only if there are several
    if request.run.mode != "vid_gen":
        return build_output_paths(template, name_count, first_index)[: len(indices)]
    from sdcli.media.video_io import build_video_paths

    return build_video_paths(template, frame_count, name_count, first_index)[: len(indices)]


def check_request_outputs(validated: ValidatedRequest, guard: PathGuard) -> None:
    """Raise unless every file of `validated` can be encoded and written. Its named inputs must be in `guard`."""
    from sdcli.media import image_encoding

    request, settings = validated.request, validated.settings
    if request.output.expect and settings.frames > 1:
        raise InvalidRequestError("--expect compares one image, not a video")
    if not request.output.disable_image_metadata and image_encoding.get_image_format(validated.paths[0]) == "JPEG":
        image_encoding.check_embeddable(validated.paths[0], format_parameters(settings, 0, {}, None, {}))
    prompts = settings.prompt, settings.negative_prompt
    guard.add_model_inputs(
        (embedding.file for prompt in prompts for embedding in prompt.embeddings), validated.line_number
    )
    paths = [path for index in range(len(validated.paths)) for path in validated.list_files(index)]
    check_outputs(request, paths, guard, validated.line_number)


def check_outputs(request: Request, paths: Sequence[Path], guard: PathGuard, line_number: int = COMMAND_LINE) -> None:
    """Add `paths`, and the difference image of `--expect`, to the outputs of `guard`."""
    from sdcli.media import compare, video_io

    options = request.output
    if options.overwrite_input and request.batch.resume:
        raise InvalidRequestError(
            "--resume cannot distinguish an input from its overwritten version; remove --overwrite-input"
        )
    if options.expect:
        if len(paths) > 1 or paths[0].suffix.lower() in video_io.CONTAINERS:
            raise InvalidRequestError("--expect compares one image; drop -b, or give each its own line with --jobs")
        compare.read_reference(options.expect)
        guard.add_output(get_difference_path(paths[0]), "the difference image", line_number)
    elif options.min_psnr is not None:
        raise InvalidRequestError("--min-psnr requires --expect")
    # Without -o, an existing file is renamed instead of replaced, but an --expect reference must keep its name.
    may_replace = options.overwrite_input or (options.output is None and not options.expect)
    for path in paths:
        guard.add_output(path, "-o", line_number, may_replace)
    video_io.check_encoder(paths[0])


def check_preview_path(request: Request, guard: PathGuard) -> None:
    """Add the preview, which all jobs share, to the outputs of `guard`."""
    if request.preview.preview == "none":
        return
    from sdcli.media import video_io

    path = request.preview.preview_path
    if path.suffix.lower() not in (*IMAGE_FORMATS, *video_io.CONTAINERS):
        raise InvalidRequestError(f"--preview-path {path}: end the name with .png, .jpg or .webp")
    guard.add_output(path, "--preview-path")
    video_io.check_encoder(path)

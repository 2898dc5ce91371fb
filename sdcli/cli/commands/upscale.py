"""-M upscale: upscales one image with an ESRGAN model."""

from dataclasses import replace
from pathlib import Path

from sdcli.cli.commands.generate import format_statistics
from sdcli.cli.result_printer import ResultPrinter
from sdcli.errors import InvalidMediaError, InvalidRequestError
from sdcli.families.addons import UPSCALER, get_circular_axes, open_addon
from sdcli.generation.inactive_flags import warn_about_inactive_flags
from sdcli.generation.input_validation import resolve_output_size
from sdcli.generation.output_writer import find_mismatch
from sdcli.generation.path_guard import PathGuard
from sdcli.generation.service import GenerationSession
from sdcli.generation.validated_request import check_outputs, list_output_paths
from sdcli.generation.workload import estimate_upscale_bytes, estimate_upscaling
from sdcli.image_metadata.parameters import format_fields
from sdcli.image_metadata.provenance import read_inherited_texts
from sdcli.media.image_encoding import Metadata, check_embeddable, get_image_format
from sdcli.media.image_io import InputImage, read_image
from sdcli.media.output_files import STDOUT
from sdcli.options.groups import Request
from sdcli.options.models import ModelOptions
from sdcli.planning.constraints import resolve_constraints
from sdcli.planning.planner import ResourceRequirements, make_plan


def run_upscale(request: Request, session: GenerationSession, printer: ResultPrinter) -> None:
    options = request.upscale
    if not options.upscale_model or not request.inputs.init_img:
        raise InvalidRequestError("-M upscale needs --upscale-model and --init-img")
    models = replace(request.models, circular=False, circularx=False, circulary=False)
    if models != ModelOptions() or request.batch.jobs or request.hires.hires:
        raise InvalidRequestError(
            "-M upscale takes one image and no diffusion model; to upscale generated images, drop -M upscale"
        )
    warn_about_inactive_flags(request)
    if request.output.output == STDOUT:
        printer.reserve_for_image()
    constraints, paths = (
        resolve_constraints(request.placement, session.machine),
        list_output_paths(request, range(1), 1),
    )
    source, part = read_image("--init-img", request.inputs.init_img), open_addon(UPSCALER, options.upscale_model)
    size = source.width, source.height
    if request.image.width or request.image.height:
        size = resolve_output_size(request, size, size)
    source, parts = source.limit_size(size), {UPSCALER.name.value: part}
    workload, output_pixel_count = estimate_upscaling(parts, size, options)
    host_bytes = estimate_upscale_bytes(source, size, output_pixel_count, bool(request.output.expect))
    requirements = ResourceRequirements("upscaler", parts, workload, host_bytes)
    plan = make_plan(requirements, constraints, request.precision.dtype, request.tiling)
    fields = [("Upscaler", part.source.name), ("Init image", Path(source.name).name), *request.metadata_fields]
    metadata: Metadata = format_fields(fields)
    if plan.fits:  # these decode the image
        _check_input(source, paths[0])
        if not request.output.disable_image_metadata:
            metadata = _inherit_metadata(source, format_fields(fields), paths[0])
    if request.placement.dry_run:
        return session.check_plan(plan, is_dry_run=True)
    guard = PathGuard()
    guard.add_request_inputs(request)
    guard.add_model_inputs(part.source.files)
    check_outputs(request, paths, guard)
    session.check_plan(plan, is_dry_run=False)

    with session.events.guard_torch_import():
        from sdcli.engine.upscaling import Upscaler
        from sdcli.media.resize import fit_image

    with session.open_executor(plan, request.precision, get_circular_axes(request.models)) as executor:
        stage = executor.create_stage(
            "upscaler", lambda load, _: Upscaler(load, parts, options, session.events.track_progress)
        )
        image = stage.call_network(lambda upscaler: upscaler.upscale_output(fit_image(source.open(None), size, size)))
    output = session.output_writer.save_image(image, paths[0], request.output, metadata, 0)
    statistics = session.collect_statistics()
    assert statistics
    printer.report |= {"outputs": [output]} | format_statistics(statistics, printer.warnings)
    printer.print_totals(1, 1)
    if error := find_mismatch([output]):
        raise error


def _check_input(source: InputImage, output_path: Path) -> None:
    """Fail before the model loads if `source` is corrupt, or if the output would lose frames or transparency."""
    if source.header.is_animated:
        raise InvalidMediaError(
            f"--init-img {source.name} has several frames; save each as an image, and upscale those"
        )
    if source.open(None).mode == "RGBA" and get_image_format(output_path) == "JPEG":
        raise InvalidRequestError(
            f"-o {output_path}: JPEG cannot store the transparency of {source.name}; end the name with .png or .webp"
        )


def _inherit_metadata(source: InputImage, upscale_record: str, output_path: Path) -> Metadata:
    """Return the generation metadata of `source`, with `upscale_record` under the name that A1111's upscaler uses."""
    with source.open_file() as file:
        texts = read_inherited_texts(file)
    metadata = texts | {"postprocessing": upscale_record} if texts else upscale_record
    check_embeddable(output_path, metadata)
    return metadata

"""The `-M convert` command. Every check that needs no tensor data runs before torch is imported."""

import logging
import math
import os
import time
from collections.abc import Sequence
from pathlib import Path

from sdcli.adapters.lora_loader import list_lora_files
from sdcli.atomic_write import get_free_disk_bytes, list_temporary_files, open_atomically
from sdcli.checkpoints.directories import get_sidecar_name
from sdcli.checkpoints.files import read_json
from sdcli.checkpoints.formats import FORMATS
from sdcli.checkpoints.settings import merge_settings, split_sections
from sdcli.cli.result_printer import ResultPrinter
from sdcli.cli.signal_handlers import guard_torch_import
from sdcli.conversion.containers import GGUF, SAFETENSORS, build_layout, can_store_format, resolve_formats
from sdcli.conversion.report import format_report_lines, summarize_conversion
from sdcli.conversion.sources import ConversionInputs, attach_input_loras, open_inputs
from sdcli.conversion.tensor_plan import plan_output_tensors
from sdcli.errors import InsufficientMemoryError, InvalidRequestError, OutputError
from sdcli.families.parts import summarize_names
from sdcli.families.registry import ROLES
from sdcli.generation.inactive_flags import warn_about_inactive_flags
from sdcli.generation.path_guard import PathGuard
from sdcli.options.flag import list_group_flags
from sdcli.options.groups import Request
from sdcli.options.placement import GIB
from sdcli.options.prompt import read_prompt
from sdcli.options.table import GROUPS
from sdcli.options.tags import LoraTag
from sdcli.options.weights import ModelArgs
from sdcli.planning.hardware_probe import MIB, probe_machine

log = logging.getLogger(__name__)

MAX_THREADS = 16  # additional threads only wait for the GIL and the disk
THREAD_BYTES, MARGIN_BYTES = 64 * MIB, 108 * MIB


def run_conversion(request: Request, results: ResultPrinter) -> None:
    start_time, path = time.perf_counter(), _resolve_output_path(request)
    _reject_generation_flags(request)
    warn_about_inactive_flags(request)
    prompt = read_prompt("--prompt", request.prompts.prompt, request.prompts.prompt_file)
    if prompt.literal_text.strip():
        log.warning("--prompt has no effect, apart from its LoRA tags: this is -M convert")
    inputs = attach_input_loras(open_inputs(request.models), prompt.loras, request.adapters)
    container = path.suffix.lower()
    output_tensors = resolve_formats(
        plan_output_tensors(inputs, request.models, request.convert.convert_name), container
    )
    if (requested_type := request.models.type) and not any(output.requested_format for output in output_tensors):
        raise InvalidRequestError(
            f"--type {requested_type}: it applies to none of these weights; see docs/quantization.md"
        )
    layout, dry_run = build_layout(output_tensors, inputs.metadata, container), request.placement.dry_run
    _check_output_path(request, path, inputs, prompt.loras, layout.nbytes)

    errors, max_threads = None, _get_max_threads(request.placement.max_ram)
    if not dry_run:
        with guard_torch_import():
            from sdcli.conversion.writer import write_file

        with open_atomically(path, keep_existing=request.output.output is None) as file:
            errors = write_file(file, output_tensors, layout, request.placement.threads, max_threads)
        non_finite_names = [
            output.name for output, error in zip(output_tensors, errors, strict=True) if not math.isfinite(error)
        ]
        if non_finite_names:
            log.warning("the model has non-finite values in %s; so does %s", summarize_names(non_finite_names), path)
    results.report |= {"output": str(path), "written": not dry_run, "file_bytes": layout.nbytes}
    results.report |= {"family": inputs.family and inputs.family.name, **summarize_conversion(output_tensors, errors)}
    results.report |= {"seconds": round(time.perf_counter() - start_time, 3), "warnings": results.warnings}
    results.print_line("\n".join(format_report_lines(results.report)))


def _get_max_threads(max_ram: int) -> int:
    """Return how many threads fit in `max_ram` bytes, which is 0 without a cap. Raises unless one does."""
    if not max_ram:
        return MAX_THREADS
    min_bytes = probe_machine().torch_bytes + THREAD_BYTES
    if max_ram < min_bytes:
        needed_gib = math.ceil(100 * min_bytes / GIB) / 100
        raise InsufficientMemoryError(
            f"--max-ram {max_ram / GIB:.3g} is too low for a conversion; pass --max-ram {needed_gib:g}"
        )
    return min(max((max_ram - min_bytes - MARGIN_BYTES) // THREAD_BYTES, 1), MAX_THREADS)


def _resolve_output_path(request: Request) -> Path:
    """Return the output path. Its extension selects the container, which must support every requested type."""
    options = request.models
    type_names = [name for name in (options.type, *(name for _, name in options.tensor_type_rules)) if name]

    def list_unsupported_types(container: str) -> list[str]:
        return [name for name in type_names if not can_store_format(container, FORMATS[name.upper()])]

    non_gguf_types, non_safetensors_types = map(list_unsupported_types, (GGUF, SAFETENSORS))
    if non_gguf_types and non_safetensors_types:
        raise InvalidRequestError(
            f"no container supports both {non_gguf_types[0]} and {non_safetensors_types[0]}; use only one of them"
        )
    default_container, name = SAFETENSORS if non_gguf_types else GGUF, request.output.output
    path = Path(f"output{default_container}" if name is None else name)
    if path.suffix.lower() not in (GGUF, SAFETENSORS) or (name and not os.path.basename(name)):
        raise InvalidRequestError(f"-o: '{name}' is not a model file name; end it with {GGUF} or {SAFETENSORS}")
    if unsupported_types := list_unsupported_types(path.suffix.lower()):
        raise InvalidRequestError(
            f"-o: a {path.suffix} file cannot store {unsupported_types[0]}; end the name with {default_container}"
        )
    return path


def _reject_generation_flags(request: Request) -> None:
    """Reject the flags whose values a converted file cannot store."""
    generation_flags = {
        "--prediction": request.models.prediction,
        "--model-args": request.models.model_args != ModelArgs(),
        "--tokenizer": request.models.tokenizer,
        "--embd-dir": request.adapters.embd_dir,
        "--jobs": request.batch.jobs,
        "--expect": request.output.expect,
    }
    for name, value in generation_flags.items():
        if value:
            raise InvalidRequestError(f"{name} is not stored with a model; pass it when generating")
    for name, group in GROUPS.items():
        for field, flag, _ in list_group_flags(group):
            if flag.metavar == "MODEL" and field not in ("model", *ROLES) and getattr(getattr(request, name), field):
                raise InvalidRequestError(
                    f"{flag.name} is not stored with a model; convert that file by itself, as -m FILE"
                )


def _check_output_path(
    request: Request, path: Path, inputs: ConversionInputs, lora_tags: Sequence[LoraTag], nbytes: int
) -> None:
    """Check that `path` replaces no input, has no conflicting sidecar, and has `nbytes` of free disk space."""
    guard, sources = PathGuard(), (*inputs.sources.values(), *inputs.loras)
    guard.add_request_inputs(request)
    guard.add_model_inputs({path for source in sources for path in source.files})
    guard.add_model_inputs(list_lora_files(lora_tags, request.adapters))
    guard.add_output(path, "-o", may_replace=request.output.overwrite_input)
    sidecar = path.with_name(get_sidecar_name(path.name))
    if sidecar.is_file() and merge_settings(inputs.settings, split_sections(read_json(sidecar))) != inputs.settings:
        raise InvalidRequestError(
            f"-o {path}: {sidecar} would override its configuration; remove that, or choose another name"
        )
    for temporary_path in list_temporary_files(path):
        log.warning("%s is another run's unfinished file; delete it if that run was killed", temporary_path)
    if nbytes > (available_bytes := get_free_disk_bytes(path)):
        message = (
            f"{path} needs {nbytes:,} bytes, and its disk has {available_bytes:,} free; "
            "delete some files, or choose another -o"
        )
        if not request.placement.dry_run:
            raise OutputError(message)
        log.warning("%s", message)

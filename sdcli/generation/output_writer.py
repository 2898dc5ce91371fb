"""Writes generated images and videos with their embedded parameters, and compares them for --expect."""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from sdcli.atomic_write import write_atomically
from sdcli.errors import MismatchError
from sdcli.generation.events import GenerationEvents, OutputRecord
from sdcli.generation.fingerprint import DIGESTS_LABEL, FINGERPRINT_LABEL, InputHashes, describe_numerics
from sdcli.generation.resume import store_resume_record
from sdcli.generation.validated_request import ValidatedRequest
from sdcli.image_metadata.parameters import format_parameters
from sdcli.media.output_files import STDOUT
from sdcli.options.output import OutputOptions
from sdcli.planning.planner import Plan

if TYPE_CHECKING:
    from PIL import Image

    from sdcli.engine.generation_engine import GenerationResult


def find_mismatch(outputs: Iterable[OutputRecord]) -> MismatchError | None:
    """Return the error for the first of `outputs` that failed its --expect comparison."""
    for output in outputs:
        if (comparison := output.get("comparison")) and not comparison["passed"]:
            error_message, difference_path = comparison["problem"], comparison["difference"]
            return MismatchError(f"{output['path']} {error_message}; the difference is in {difference_path}")
    return None


class OutputWriter:
    def __init__(self, events: GenerationEvents) -> None:
        self.events = events
        self.saved_file_count = 0
        self.hashes = InputHashes()

    def start_hashing(self, validated: ValidatedRequest) -> None:
        """Hash the files of `validated` before they are loaded, so that its images do not record a later change."""
        self.hashes.list_weight_files(validated.model, validated.settings)
        if not validated.request.output.disable_image_metadata:
            for _, _, file_hash in self.hashes.list_sharing_hashes(validated.model, validated.settings):
                file_hash.start_computing()

    def save_image(
        self, image: "Image.Image", path: Path, options: OutputOptions, metadata: str | Mapping[str, str], index: int
    ) -> OutputRecord:
        """Write `image` to `path`, and report it as file `index` of the request."""
        from sdcli.media import compare, image_encoding

        data = image_encoding.encode_image(image, path, None if options.disable_image_metadata else metadata)
        output: OutputRecord = {"path": str(path), "width": image.width, "height": image.height}
        try:
            if options.expect:  # before the write, which may replace the reference
                output["comparison"] = compare.compare_with_reference(data, path, options.expect, options.min_psnr)
        finally:
            if str(path) == STDOUT:
                self.events.write_image_bytes(data)
            else:
                write_atomically(path, data, keep_existing=options.output is None)
            self.events.on_image_saved(index, path)
        return output

    def save_result(
        self,
        validated: ValidatedRequest,
        index: int,
        result: "GenerationResult",
        initial_plan: Plan,
        executed_plan: Plan,
    ) -> OutputRecord:
        """Write image or video `index` of `validated`. The fingerprint uses `initial_plan`, as --resume does."""
        from sdcli.media import video_io

        request, settings, frames = validated.request, validated.settings, result.frames
        paths, seed, video = validated.list_files(index), settings.seeds[index], settings.video
        fingerprint = self.hashes.compute_fingerprint(validated.model, settings, seed, initial_plan)
        parameters = self._format_parameters(validated, seed, result, fingerprint, executed_plan)
        if video and len(paths) == 1 and video_io.is_video_output(paths[0], len(frames)):
            metadata = None if request.output.disable_image_metadata else parameters
            data = video_io.encode_video(frames, paths[0], video.fps, metadata)
            write_atomically(paths[0], data, keep_existing=request.output.output is None)
            self.events.on_video_saved(paths[0])
            outputs: list[OutputRecord] = [
                {"path": str(paths[0]), "width": frames[0].width, "height": frames[0].height}
            ]
        else:
            outputs = [
                self.save_image(frame, path, request.output, parameters, file_index)
                for file_index, (frame, path) in enumerate(zip(frames, paths, strict=True), self.saved_file_count)
            ]
        self.saved_file_count += len(outputs)
        is_resumable = request.batch.resume or request.batch.jobs or len(validated.paths) > 1
        if request.output.disable_image_metadata and is_resumable:
            store_resume_record(paths, seed, fingerprint)

        output = outputs[0] | {"seed": seed}
        if settings.caching:
            output["reused_steps"] = result.reused_steps
        if video:
            output |= {"frames": len(frames), "fps": video.fps, "files": list(map(str, paths))}
        return output

    def _format_parameters(
        self, validated: ValidatedRequest, seed: int, result: "GenerationResult", fingerprint: str, plan: Plan
    ) -> str:
        model, settings = validated.model, validated.settings
        model_hash, adapter_hashes = self.hashes.format_sharing_hashes(model, settings)
        fields = {
            **adapter_hashes,
            **describe_numerics(plan),
            DIGESTS_LABEL: self.hashes.format_digests(model, settings),
            FINGERPRINT_LABEL: fingerprint,
        }
        effective_settings = replace(settings.resolve_size(result.sampled_size), prediction=result.prediction)
        return format_parameters(effective_settings, seed, model.source_names, model_hash, fields)

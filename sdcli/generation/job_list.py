"""The jobs of a job file, validated. A job keeps only its line, from which its order is rebuilt when it runs."""

import os
import random
import sys
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from pathlib import Path

from sdcli.adapters.lora_loader import with_loras
from sdcli.errors import SdcliError
from sdcli.generation import config_resolution
from sdcli.generation.inactive_flags import JobFlagUsage
from sdcli.generation.input_validation import Images, list_frame_files
from sdcli.generation.job_file import Line
from sdcli.generation.path_guard import INPUT_FIELDS, PathGuard
from sdcli.generation.render_load import RenderLoad
from sdcli.generation.validated_request import ValidatedRequest, check_order, check_preview_path, list_output_paths
from sdcli.generation.workload import upscaling
from sdcli.media.output_files import STDOUT
from sdcli.options.groups import Request
from sdcli.options.prompt import Prompt, read_prompt
from sdcli.options.table import RawArguments, merge_arguments, override_request
from sdcli.options.tags import LORA_TAG, LoraTag
from sdcli.specs.family_spec import Model
from sdcli.specs.generation_config import RenderSettings

MAX_IMAGES = 1_000_000
MAX_CACHED_SETTINGS, MAX_CACHED_MODELS = 1024, 2
READ_FIELDS = INPUT_FIELDS | {"control_video"}
PER_IMAGE_FIELDS = ("prompt", "prompt_file", "negative_prompt", "negative_prompt_file", "seed", "output", "expect")
# Measured on 64-bit CPython: a job's records, an output's entry in the path guard, and an input image's record.
BYTES_PER_JOB, BYTES_PER_IMAGE, BYTES_PER_INPUT = 700, 250, 1200


@dataclass(eq=False, slots=True)
class Job:
    line: Line
    indices: range  # of its images, among those of the whole file
    error: SdcliError | None = None
    lora_tags: tuple[LoraTag, ...] = ()  # sorted
    load: RenderLoad | None = None
    skipped_indices: Sequence[int] = ()  # among its own images
    saved_count: int = 0

    @property
    def is_pending(self) -> bool:
        return self.error is None and len(self.skipped_indices) < len(self.indices)

    def set_error(self, error: SdcliError) -> None:
        """Keep the first error, without the traceback and cause that would retain frames and tensors."""
        self.error = self.error or type(error)(str(error))


class JobList:
    def __init__(
        self, lines: Sequence[Line], shared_flags: RawArguments, shared_request: Request, model: Model, random_seed: int
    ) -> None:
        """`shared_flags` are the defaults of every line, and `random_seed` replaces a negative `--seed` among them."""
        self.shared_flags, self.shared_request = shared_flags, shared_request
        self.model, self.random_seed, self.images = model, random_seed, Images()
        self.base_settings: dict[tuple[tuple[LoraTag, ...], str], RenderSettings] = {}
        self.apply_loras = lru_cache(MAX_CACHED_MODELS)(self._apply_loras)
        self.piped_prompts: dict[Path, Prompt] = {}
        self.frame_count = model.traits.video.given(self.shared_request.video).frames if model.traits.video else 1
        if self.shared_request.output.output == STDOUT:
            raise SdcliError("-o -: stdout takes one image; name files for --jobs")
        guard = PathGuard()
        guard.add_model_inputs(model.files)
        self.jobs: list[Job] = []
        for line in lines:
            self.jobs.append(self._read_job(line, guard))
        if self.image_count > MAX_IMAGES:
            raise SdcliError(f"--jobs: it asks for more than {MAX_IMAGES:,} images")
        list_output_paths(self.shared_request, range(1), self.image_count, self.frame_count)  # a bad -o fails them all
        check_preview_path(self.shared_request, guard)
        self._validate_jobs(guard)
        self.host_bytes = (
            sum(BYTES_PER_JOB * (1 + len(job.lora_tags)) + sys.getsizeof(job.line.text) for job in self.jobs)
            + BYTES_PER_IMAGE * len(guard.writers)
            + BYTES_PER_INPUT * len(guard.readers)
            + sum(len(image.piped or b"") for image in self.images.known.values())
        )

    @property
    def image_count(self) -> int:
        return self.jobs[-1].indices.stop if self.jobs else 0

    def build_order(self, job: Job, own_flags: RawArguments) -> ValidatedRequest:
        """Return the order of `job`, whose line has `own_flags`."""
        request = self._build_request(own_flags)
        if has_random_seed := request.image.seed < 0:
            # Derived from the shared seed, so that every call gives the same order.
            own_seed = random.Random(f"{self.random_seed} {job.line.number}").randrange(2**31)
            seed = own_seed if "seed" in own_flags else self.random_seed
            request = replace(request, image=replace(request.image, seed=seed))
        paths = self.list_paths(job, own_flags)
        prompts = config_resolution.read_prompts(request, self._read_prompt)
        job.lora_tags = tuple(sorted(prompts[0].loras))
        model = self.apply_loras(*job.lora_tags)
        base_settings = self._get_base_settings(request, model, job, own_flags)
        settings = config_resolution.apply_prompts_and_seed(base_settings, request, model, prompts)
        return ValidatedRequest(request, settings, paths, model, has_random_seed, job.line.number)

    def list_paths(self, job: Job, own_flags: RawArguments) -> list[Path]:
        """Return the output path of each image of `job`, whose line has `own_flags`."""
        if "output" not in own_flags:
            return list_output_paths(self.shared_request, job.indices, self.image_count, self.frame_count)
        request = self._build_request(own_flags)
        if request.output.output == STDOUT:
            raise SdcliError("a job cannot write to stdout")
        return list_output_paths(request, range(len(job.indices)), len(job.indices), self.frame_count)

    def _get_base_settings(self, request: Request, model: Model, job: Job, own_flags: RawArguments) -> RenderSettings:
        """Lines that differ only in prompts, seeds and outputs share these, which are most of the cost of a line."""
        key = job.lora_tags, repr([item for item in own_flags.items() if item[0] not in PER_IMAGE_FIELDS])
        if key not in self.base_settings:
            if len(self.base_settings) == MAX_CACHED_SETTINGS:
                self.base_settings.clear()
            self.base_settings[key] = config_resolution.resolve_base_settings(request, model, self.images)
        return self.base_settings[key]

    def _read_prompt(self, flag: str, text: str, path: Path | None) -> Prompt:
        """A pipe can be read only once, whereas each job reads its prompts several times."""
        if path is None or path.is_file():
            return read_prompt(flag, text, path)
        if path not in self.piped_prompts:
            self.piped_prompts[path] = read_prompt(flag, text, path)
        return self.piped_prompts[path]

    def _apply_loras(self, *tags: LoraTag) -> Model:
        return with_loras(self.model, tags, self.shared_request.adapters)

    def _build_request(self, own_flags: RawArguments) -> Request:
        if not own_flags:
            return self.shared_request
        return override_request(self.shared_request, merge_arguments(self.shared_flags, own_flags), own_flags)

    def _read_job(self, line: Line, guard: PathGuard) -> Job:
        """Parse `line` and add its inputs to `guard`. A bad line keeps its indices, so fixing it renames no output."""
        first_index, image_count = self.image_count, self.shared_request.image.batch_count
        try:
            own_flags = line.flags()
            if "batch_count" in own_flags:
                image_count = self._build_request({"batch_count": own_flags["batch_count"]}).image.batch_count
            input_flags = {field: texts for field, texts in own_flags.items() if field in READ_FIELDS}
            guard.add_request_inputs(self._build_request(input_flags), line.number)
        except SdcliError as error:
            guard.add_request_inputs(self.shared_request, line.number)
            for name in set(line.list_possible_inputs()):
                for path in list_frame_files(Path(name)) if os.path.isdir(name) else [Path(name)]:
                    guard.add_input(path, str(path), line.number)
            job = Job(line, range(first_index, first_index + image_count))
            job.set_error(error)
            return job
        return Job(line, range(first_index, first_index + image_count))

    def _validate_jobs(self, guard: PathGuard) -> None:
        unique_loads: dict[RenderLoad, RenderLoad] = {}
        flag_usage = JobFlagUsage(self.shared_request, config_resolution.list_capabilities(self.model))
        # Consecutive jobs with the same LoRAs share one model.
        for job in sorted(self.jobs, key=lambda job: " ".join(sorted(LORA_TAG.findall(job.line.text)))):
            if job.error:
                continue
            try:
                own_flags = job.line.flags()
                order = self.build_order(job, own_flags)
                guard.add_model_inputs(path for lora in order.model.loras for path in lora.files)
                last_pass = order.settings.passes[-1]
                upscaling(
                    self.model.parts, (last_pass.width, last_pass.height), order.request.upscale
                )  # may be too big
                load = order.estimate_load()
                check_order(order, guard)
                job.load = unique_loads.setdefault(load, load)
                flag_usage.add_job(order.request, own_flags.keys(), job.line.number)
            except SdcliError as error:
                job.set_error(error)
        flag_usage.log_warnings()

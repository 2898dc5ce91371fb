"""`--jobs`: runs many jobs on one load of the model. A failed job is reported, and the others continue."""

import logging
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass
from functools import lru_cache
from itertools import chain

from sdcli.cli.console_events import ConsoleEvents
from sdcli.cli.result_printer import ResultPrinter
from sdcli.errors import InsufficientMemoryError, MismatchError, SdcliError
from sdcli.generation import config_resolution, distributed
from sdcli.generation.events import OutputRecord
from sdcli.generation.from_image import SourceImage
from sdcli.generation.job_file import read_job_lines
from sdcli.generation.job_list import Job, JobList
from sdcli.generation.output_writer import find_mismatch
from sdcli.generation.resume import find_finished_images
from sdcli.generation.service import GenerationService, GenerationSession
from sdcli.generation.validated_request import ValidatedRequest
from sdcli.generation.workload import plan_generation
from sdcli.media.header import Size
from sdcli.options.groups import Request
from sdcli.options.table import RawArguments
from sdcli.options.tags import LoraTag
from sdcli.planning import report
from sdcli.planning.constraints import PlacementConstraints, resolve_constraints
from sdcli.planning.planner import Plan

log = logging.getLogger(__name__)

MAX_LISTED_LINES = 10


def run_jobs(
    arguments: RawArguments,
    request: Request,
    service: GenerationService,
    events: ConsoleEvents,
    source_image: SourceImage | None,
) -> None:
    assert request.batch.jobs is not None
    printer = events.printer
    printer.uses_json_lines = not request.placement.dry_run
    with service.open_session(events) as session, distributed.join_process_group(events) as process_group:
        machine, placement = process_group.partition_machine(session.machine, request.placement)
        constraints = resolve_constraints(placement, machine)
        # The first worker reads the file, which may be its stdin, and chooses the random seed.
        local_input = (
            None if process_group.rank else (read_job_lines(request.batch.jobs), config_resolution.resolve_seed(-1))
        )
        lines, random_seed = process_group.all_gather(local_input)[0] or ([], 0)
        job_list = JobList(lines, arguments, request, config_resolution.open_model(request), random_seed)
        batch = JobBatch(job_list, session, printer, constraints)
        if source_image:
            batch.verify_inputs(source_image)
        batch.plan_jobs()
        if request.batch.resume:
            # Hosts may not share their files, so an image that any worker has is finished.
            batch.skip_images(process_group.all_gather(batch.find_finished_images()))
        assigned_jobs = batch.select_jobs(process_group)
        try:
            batch.run_jobs(assigned_jobs)
        except SdcliError as error:  # if this worker exited now, torchrun would kill the others
            if process_group.size == 1:
                raise
            batch.fail_unreported_jobs(assigned_jobs, error)
        statuses = [(job.line.number, job.error.status) for job in assigned_jobs if job.error]
        outcomes = process_group.all_gather((sum(job.saved_count for job in assigned_jobs), statuses))
    if not process_group.rank and not request.placement.dry_run:
        _print_totals(job_list.jobs, sum(saved_count for saved_count, _ in outcomes), printer)
    _raise_failures(sorted(status for _, statuses in outcomes for status in statuses), len(job_list.jobs))


@dataclass(eq=False)
class JobGroup:
    """Jobs that share a plan. The plan refers to every tensor of the model, so it is made again when it is needed."""

    jobs: Sequence[Job]


class JobBatch:
    """Plans and runs the jobs of `job_list`."""

    def __init__(
        self, job_list: JobList, session: GenerationSession, printer: ResultPrinter, constraints: PlacementConstraints
    ) -> None:
        self.job_list, self.session, self.printer = job_list, session, printer
        self.hashes = session.output_writer.hashes
        self.request, self.constraints = job_list.shared_request, constraints
        self.groups: list[JobGroup] = []
        self.get_plan = lru_cache(2)(self._make_plan)
        self.logged_errors: set[SdcliError] = set()  # a plan that does not fit fails all of its jobs with one error
        self.valid_jobs = [job for job in job_list.jobs if not job.error]
        self.reported_jobs: set[Job] = set()

    def verify_inputs(self, source_image: SourceImage) -> None:
        for job, validated in self._validate_jobs(sorted(self.valid_jobs, key=lambda job: job.lora_tags)):
            try:
                source_image.verify_inputs(validated, self.hashes, job.line.parse_flags().keys())
            except SdcliError as error:
                job.set_error(error)

    def plan_jobs(self) -> None:
        """Put each valid job in a group whose plan fits, or give it an error. Each set of LoRAs needs its own load."""
        jobs_by_loras: dict[tuple[LoraTag, ...], list[Job]] = defaultdict(list)
        for job in self.valid_jobs:
            jobs_by_loras[job.lora_tags].append(job)
        for group in (group for jobs in jobs_by_loras.values() for group in self._split_jobs(jobs)):
            if (plan := self.get_plan(group)).fits:
                self.groups.append(group)
                continue
            list_mib = self.job_list.host_bytes >> 20
            error = InsufficientMemoryError(
                report.format_memory_error(plan) + (f"; the job list takes {list_mib} MiB" if list_mib else "")
            )
            for job in group.jobs:
                job.error = job.error or error

    def find_finished_images(self) -> dict[int, set[int]]:
        """Return the indices of each job's finished images, by line number."""
        return {
            job.line.number: indices
            for group in self.groups
            for job, validated in self._validate_jobs(group.jobs)
            if (indices := find_finished_images(validated, self.get_plan(group), self.hashes))
        }

    def skip_images(self, finished_by_worker: Sequence[dict[int, set[int]]]) -> None:
        for job in self.valid_jobs:
            indices = {index for finished in finished_by_worker for index in finished.get(job.line.number, ())}
            job.skipped_indices = tuple(sorted(indices))

    def select_jobs(self, process_group: distributed.ProcessGroup) -> list[Job]:
        """Return this worker's jobs. The first worker also reports the jobs that have nothing to generate."""
        jobs = self.job_list.jobs
        # A job that does not fit on this worker stays in the rotation, which must be the same on all of them.
        assignable = [job for job in jobs if job.load and len(job.skipped_indices) < len(job.indices)]
        remaining = [] if process_group.rank else sorted(set(jobs) - set(assignable), key=lambda job: job.line.number)
        return remaining + assignable[process_group.rank :: process_group.size]

    def run_jobs(self, jobs: Sequence[Job]) -> None:
        pending_jobs, plan_reports = {job for job in jobs if job.is_pending}, []
        for job in jobs:
            if job not in pending_jobs:
                self._report_job(job, [])
        for group in self.groups:
            if not (group_jobs := [job for job in group.jobs if job in pending_jobs]):
                continue
            plan = self.get_plan(group)
            self.session.check_plan(plan, self.request.placement.dry_run)
            if self.request.placement.dry_run:
                plan_reports.append({"lines": [job.line.number for job in group_jobs], **report.serialize_plan(plan)})
            else:
                self._generate_group(group_jobs, plan)
        if plan_reports:
            self.printer.report |= _summarize_plans(plan_reports)

    def fail_unreported_jobs(self, jobs: Sequence[Job], error: SdcliError) -> None:
        for job in jobs:
            if job not in self.reported_jobs:
                job.set_error(error)
                self._report_job(job, [])

    def _make_plan(self, group: JobGroup) -> Plan:
        model = self.job_list.apply_loras(*group.jobs[0].lora_tags)
        loads = Counter(job.load for job in group.jobs if job.load)
        return plan_generation(model, loads, self.request, self.constraints, self.job_list.host_bytes)

    def _split_jobs(self, jobs: Sequence[Job]) -> list[JobGroup]:
        """Return one group of all `jobs`, unless its plan would reject a job that fits alone or change its tiles."""
        jobs_by_size: dict[tuple[Size, ...], list[Job]] = defaultdict(list)
        for job in jobs:
            assert job.load
            jobs_by_size[job.load.sizes].append(job)
        common_plan = self.get_plan(common_group := JobGroup(jobs))
        if len(jobs_by_size) == 1 or (common_plan.fits and not common_plan.tiles):
            return [common_group]
        return list(map(JobGroup, jobs_by_size.values()))

    def _validate_jobs(self, jobs: Sequence[Job]) -> Iterator[tuple[Job, ValidatedRequest]]:
        """Yield each job without an error, validated again because a file that it names may have changed."""
        for job in jobs:
            try:
                if not job.error:
                    yield job, self.job_list.validate_job(job, job.line.parse_flags())
            except SdcliError as error:
                job.set_error(error)

    def _generate_group(self, jobs: Sequence[Job], plan: Plan) -> None:
        jobs_by_line = {job.line.number: job for job in jobs}
        tasks = (
            (validated, sorted(set(range(len(job.indices))).difference(job.skipped_indices)))
            for job, validated in self._validate_jobs(jobs)
        )
        image_count = sum(len(job.indices) - len(job.skipped_indices) for job in jobs)
        outputs: list[OutputRecord] = []
        result_count = 0
        with closing(self.session.generate_outputs(tasks, plan, image_count)) as outcomes:
            for validated, result in outcomes:
                job, result_count = jobs_by_line[validated.line_number], result_count + 1
                if isinstance(result, SdcliError):
                    job.set_error(result)
                else:
                    outputs.append(result)
                    job.saved_count += 1
                if result_count + len(job.skipped_indices) == len(job.indices):
                    if error := find_mismatch(outputs):
                        job.set_error(error)
                    self._report_job(job, outputs)
                    outputs, result_count = [], 0
        for job in jobs:
            if job not in self.reported_jobs:  # its second validation failed
                self._report_job(job, [])
        self.session.collect_statistics()

    def _report_job(self, job: Job, outputs: list[OutputRecord]) -> None:
        self.reported_jobs.add(job)
        if job.error and job.error not in self.logged_errors:
            self.logged_errors.add(job.error)
            log.error("line %d: %s", job.line.number, job.error)
        if not self.printer.as_json:
            return
        failure = {"error": {"message": str(job.error)}} if job.error else {}
        if self.printer.uses_json_lines:
            paths = self.job_list.list_paths(job, job.line.parse_flags()) if job.skipped_indices else []
            skipped = [str(paths[index]) for index in job.skipped_indices]
            self.printer.print_json({"line": job.line.number, "outputs": outputs, "skipped": skipped} | failure)
        elif failure:
            self.printer.report.setdefault("failed_jobs", []).append({"line": job.line.number} | failure)


def _summarize_plans(plans: Sequence[OutputRecord]) -> OutputRecord:
    """Return the most demanding of `plans` with the peaks of the whole run, and all of them under `plans`."""
    peaks = [plan["peak_bytes"] for plan in plans]
    largest_plan = max(plans, key=lambda plan: sum(plan["peak_bytes"].values()))
    return {key: value for key, value in largest_plan.items() if key != "lines"} | {
        "peak_bytes": {memory: max(peak.get(memory, 0) for peak in peaks) for memory in dict.fromkeys(chain(*peaks))},
        "plans": plans,
    }


def _print_totals(jobs: Sequence[Job], saved_count: int, printer: ResultPrinter) -> None:
    skipped_count = sum(len(job.skipped_indices) for job in jobs)
    expected_count = sum(len(job.indices) if job.load else 1 for job in jobs) - skipped_count
    printer.print_totals(saved_count, expected_count, skipped_count)


def _raise_failures(failures: Sequence[tuple[int, int]], job_count: int) -> None:
    """`failures` has the line number and exit status of each failed job."""
    if not failures:
        return
    error_type = MismatchError if {status for _, status in failures} == {MismatchError.status} else SdcliError
    line_numbers = ", ".join(str(line_number) for line_number, _ in failures[:MAX_LISTED_LINES])
    ellipsis = ", ..." if len(failures) > MAX_LISTED_LINES else ""
    raise error_type(f"{len(failures)} of {job_count} jobs failed (line {line_numbers}{ellipsis})")

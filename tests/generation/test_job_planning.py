"""The memory plans for a `--jobs` file, and the RAM usage of the job list."""

import json
import subprocess
import sys

import pytest
from PIL import Image

from tests.generation.common import DEMO_ARGUMENTS, write_demo_lora, write_jobs
from tests.images.test_large_inputs import MEASURING_SCRIPT, requires_linux


def test_dry_run_reports_the_plan_of_every_job(sdcli):
    write_demo_lora("ink.safetensors", 1)
    jobs = write_jobs("j.jsonl", {"width": 512, "height": 512}, {"steps": 0}, {"prompt": "<lora:ink:1>"}, {})
    outcome = sdcli(*DEMO_ARGUMENTS, "--jobs", jobs, "--dry-run", "--json")
    large_plan, small_plan = outcome.json["plans"]
    assert (large_plan["lines"], small_plan["lines"]) == ([1, 4], [3])
    assert outcome.json["peak_bytes"] == large_plan["peak_bytes"]
    assert large_plan["peak_bytes"]["ram"] > small_plan["peak_bytes"]["ram"]
    assert outcome.status == 1 and [job["line"] for job in outcome.json["failed_jobs"]] == [2]


@requires_linux
@pytest.mark.parametrize(("template", "job_count"), [("a circle {}", 30_000), ("<lora:ink:0.{:04}>", 300)])
def test_plan_reserves_the_memory_of_a_long_job_list(template, job_count):
    write_demo_lora("ink.safetensors", 1)

    def measure_peak_ram(job_count):
        """Return the planned and the measured peak RAM of a process that validates `job_count` jobs."""
        lines = ({"prompt": template.format(index + 1), "seed": index} for index in range(job_count))
        arguments = [*map(str, DEMO_ARGUMENTS), "--jobs", write_jobs("j.jsonl", *lines), "-o", "out/%06d.png"]
        command = [sys.executable, "-c", MEASURING_SCRIPT, *arguments, "--backend", "cpu", "--dry-run", "--json"]
        process = subprocess.run(command, capture_output=True, text=True, check=True)
        return json.loads(process.stdout)["peak_bytes"]["ram"], 1024 * int(process.stderr.split()[-1])

    (short_planned, short_measured), (long_planned, long_measured) = measure_peak_ram(100), measure_peak_ram(job_count)
    assert long_measured - short_measured < long_planned - short_planned + (4 << 20) < 40 << 20  # 4 MiB for --json


def test_job_list_that_exceeds_max_ram_is_rejected(sdcli):
    jobs = write_jobs("j.txt", "a circle", "a square")
    peak_bytes = sdcli.expect_success(*DEMO_ARGUMENTS, "--jobs", jobs, "--dry-run", "--json").json["peak_bytes"]["ram"]
    command = (*DEMO_ARGUMENTS, "--jobs", jobs, "--dry-run", "--max-ram", (peak_bytes + (1 << 20)) / (1 << 30))
    sdcli.expect_success(*command, "-b", 64)
    write_jobs(jobs, *["a circle"] * 30)
    outcome = sdcli(*command, "-b", 10_000)
    assert outcome.status == 1 and "--max-ram" in outcome.err
    assert len(outcome.err.splitlines()) == 2 and "the job list takes" in outcome.err


def test_prompt_from_stdin_applies_to_every_job():
    jobs = write_jobs("j.jsonl", {"seed": 1}, {"seed": 2})
    command = [sys.executable, "-m", "sdcli", *map(str, DEMO_ARGUMENTS), "--jobs", jobs, "--prompt-file", "-"]
    subprocess.run([*command, "-o", "%d.png"], input=b"a red circle", check=True)
    for name in ("0.png", "1.png"):
        with Image.open(name) as image:
            assert image.text["parameters"].startswith("a red circle\n")

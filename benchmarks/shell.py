"""Time the torch-free commands, and a job file against separate commands: `python -m benchmarks.shell`."""

import argparse
import json
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

JOB_COUNT, IMAGE_COUNT = 20, 1000
SDCLI = (sys.executable, "-m", "sdcli")


def measure_seconds(*command: object, run_count: int = 1) -> float:
    """Return the median wall time of `run_count` runs of `command`."""

    def time_one_run() -> float:
        start_time = time.perf_counter()
        subprocess.run([str(argument) for argument in command], check=True, capture_output=True)
        return time.perf_counter() - start_time

    return statistics.median(time_one_run() for _ in range(run_count))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.shell", description=__doc__)
    parser.add_argument("--model", default="demo", help="for inspecting and planning")
    parser.add_argument("--images", type=Path, help="a directory of images to repeat; by default, the renders")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        output_directory, image_directory, job_file = (
            Path(temporary_directory, name) for name in ("renders", "images", "jobs.jsonl")
        )
        jobs = [{"prompt": "a red circle on a blue background", "seed": seed} for seed in range(JOB_COUNT)]
        job_file.write_text("\n".join(map(json.dumps, jobs)))
        render_command = (*SDCLI, "-m", "demo", "-o", output_directory / "a.png")
        separate_seconds = sum(measure_seconds(*render_command, "-p", job["prompt"], "-s", job["seed"]) for job in jobs)
        batch_seconds = measure_seconds(*render_command, "--jobs", job_file)

        image_directory.mkdir()
        samples = sorted(
            path
            for path in (options.images or output_directory).iterdir()
            if path.suffix in (".png", ".jpg", ".jpeg", ".webp")
        )
        for index in range(IMAGE_COUNT):
            sample = samples[index % len(samples)]
            shutil.copy(sample, image_directory / f"{index}{sample.suffix}")
        commands = {
            "--help": ["--help"],
            "-M metadata, one image": ["-M", "metadata", "--image", samples[0]],
            f"-M metadata, {IMAGE_COUNT:,} images": ["-M", "metadata", "--image", image_directory],
            f"-M metadata --json, {IMAGE_COUNT:,} images": ["-M", "metadata", "--json", "--image", image_directory],
            "-M inspect": ["-M", "inspect", "-m", options.model],
            "--dry-run": ["--dry-run", "-m", options.model],
        }
        baseline_seconds = measure_seconds(sys.executable, "-c", "import typer", run_count=9)
        print(f"| Command | Time | Relative |\n|---|--:|--:|\n| `import typer` | {baseline_seconds:.3f} s | 1.0x |")
        for name, arguments in commands.items():
            elapsed_seconds = measure_seconds(*SDCLI, *arguments, run_count=9)
            print(f"| `{name}` | {elapsed_seconds:.3f} s | {elapsed_seconds / baseline_seconds:.1f}x |", flush=True)
        print(f"\n{JOB_COUNT} demo renders: {separate_seconds:.1f} s as commands, {batch_seconds:.1f} s as jobs")


if __name__ == "__main__":
    main()

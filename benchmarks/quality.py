"""Measure the quality loss of the lossy settings on trained weights: `python -m benchmarks.quality [--dit FILE]`.

The model is the demo, or a transformer from `python -m dev.train_demo --dit FILE`. The exit status is 1 if the
median PSNR of --fast is below `MIN_PSNR`, or is no better than that of using fewer steps.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

from dev import shapes
from dev.compare import compute_psnr
from dev.judge_demo import make_test_cases
from dev.train_demo import DIT_TEXT_LENGTH

MIN_PSNR, DEMO_STEPS, DIT_STEPS = 30, 20, 28
# The transformer has no guidance embedder, so it is detected as schnell, for which --fast enables no cache.
FAST, DIT_FAST = "--fast", "--fast --cache-mode forecast"
COMMON_SETTINGS = ("--fast --cache-mode none", "--cache-mode forecast", "--cache-mode spectrum")
UNET_SETTINGS = (FAST, *COMMON_SETTINGS, "--cache-mode ucache")
DIT_SETTINGS = (DIT_FAST, *COMMON_SETTINGS, "--cache-mode teacache", "--cache-mode easycache", "--cache-mode dbcache")


class BatchResult(NamedTuple):
    image_paths: list[Path]
    mean_reused_steps: float


def render_batch(arguments: list[str], seeds: range, directory: Path) -> BatchResult:
    job_file = directory / "jobs.jsonl"
    scenes = [scene for scene, _ in make_test_cases(seeds.stop)]
    lines = (json.dumps({"prompt": scenes[seed].prompt, "seed": seed}) for seed in seeds)
    job_file.write_text("\n".join(lines))
    output_pattern = Path(tempfile.mkdtemp(dir=directory), "%d.png")
    command = [
        sys.executable,
        "-m",
        "sdcli",
        *arguments,
        "--jobs",
        job_file,
        "-o",
        output_pattern,
        "--json",
        "--log-level",
        "error",
    ]
    stdout = subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout
    outputs = [output for line in stdout.splitlines() for output in json.loads(line).get("outputs", ())]
    mean_reused_steps = statistics.mean(output.get("reused_steps", 0) for output in outputs)
    return BatchResult([Path(output["path"]) for output in outputs], mean_reused_steps)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dit", metavar="FILE")
    parser.add_argument("--count", type=int, default=50, help="the number of seeds")
    parser.add_argument(
        "--first", type=int, default=1000, help="the first seed; lower ones were used to tune the caches"
    )
    parser.add_argument(
        "--setting", action="append", metavar="FLAGS", help="replaces the defaults; use --setting=FLAGS"
    )
    options, shared_arguments = parser.parse_known_args()  # unknown arguments are passed to sdcli
    model, steps, settings = ["-m", "demo"], DEMO_STEPS, UNET_SETTINGS
    if options.dit:
        model = ["-m", options.dit, "-W", str(shapes.SIZE), "-H", str(shapes.SIZE)]
        model, steps, settings = [*model, "--model-args", f"text_length={DIT_TEXT_LENGTH}"], DIT_STEPS, DIT_SETTINGS
    succeeded, seeds = True, range(options.first, options.first + options.count)
    with tempfile.TemporaryDirectory() as directory:

        @cache
        def get_batch(flags: str, steps: int) -> BatchResult:
            return render_batch(
                [*model, *shared_arguments, "--steps", str(steps), *flags.split()], seeds, Path(directory)
            )

        def compute_psnrs(result: BatchResult) -> list[float]:
            return [
                compute_psnr(*pair) for pair in zip(result.image_paths, get_batch("", steps).image_paths, strict=True)
            ]

        print(
            "| Setting | Steps reused | Median, dB | Lowest, dB | As many fewer steps, median dB |\n" + "|---" * 5 + "|"
        )
        for flags in options.setting or settings:
            lossy = get_batch(flags, steps)
            psnrs, computed_steps = compute_psnrs(lossy), steps - round(lossy.mean_reused_steps)
            median, reused_fraction = statistics.median(psnrs), lossy.mean_reused_steps / steps
            fewer_steps_median = statistics.median(compute_psnrs(get_batch("", computed_steps)))
            fewer_steps_cell = f"{fewer_steps_median:.1f} ({computed_steps} steps)" if computed_steps < steps else "-"
            print(
                f"| `{flags}` | {reused_fraction:.0%} | {median:.1f} | {min(psnrs):.1f} | {fewer_steps_cell} |",
                flush=True,
            )
            succeeded &= flags != settings[0] or (median >= MIN_PSNR and median > fewer_steps_median)
    return int(not succeeded)


if __name__ == "__main__":
    sys.exit(main())

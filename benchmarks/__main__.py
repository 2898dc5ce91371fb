"""Time complete renders against other programs: `python -m benchmarks`. Prints a Markdown table for each model."""

import argparse
import importlib.util
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from benchmarks.case import FRAME_COUNT, Case
from dev.compare import compute_psnr

CASES = {
    "sd1": Case("sd1", 512, 20),
    "sdxl": Case("sdxl", 1024, 2),
    "flux1": Case("flux1", 1024, 28),
    "klein": Case("klein", 256, 4),
    "wan": Case("wan", 256, 2),
    "lora": Case("sd1", 512, 20, feature="lora"),
    "img2img": Case("sd1", 512, 4, feature="img2img"),
    "controlnet": Case("sd1", 512, 2, feature="controlnet"),
    "upscale": Case("esrgan", 256, 1, feature="upscale"),
}
FAMILIES_BY_PEER = {"diffusers": ("sd1", "sdxl", "flux1", "wan"), "openvino": ("sd1", "sdxl")}
STAGES = ("encode", "sample", "decode")
SD_CLI_STAGES = dict(zip(STAGES, ("get_learned_condition", "sampling", "decode_first_stage"), strict=True))
# Transformers keep their stored type: klein benchmarks quantized weights, and Wan's encoder does not fit in f32.
SD_CLI_DEVICE_FLAGS = {"cpu": "--fa --diffusion-conv-direct --type f32", "cuda": "--fa"}
SD_CLI_FAMILY_FLAGS = {"klein": "--fa", "wan": "--fa", "esrgan": "--diffusion-conv-direct"}


class Program(NamedTuple):
    name: str
    case: Case
    command: list[str]
    model_format: str  # a key of benchmarks.prepare.MODEL_WRITERS


def build_module_command(name: str, *arguments: str) -> list[str]:
    return [sys.executable, "-m", name, *arguments]


def build_sdcli_command(case: Case, *extra_arguments: str) -> list[str]:
    return build_module_command(
        "sdcli", *case.build_arguments(), "--json", "--backend", case.device, "--dtype", case.dtype, *extra_arguments
    )


def iter_programs(base_case: Case, sd_cli: str | None, dtypes: list[str]) -> Iterator[Program]:
    def derive_case(name: str, dtype: str) -> Case:
        frame_pattern = "-%d" * (base_case.family == "wan")
        return base_case._replace(
            dtype=dtype, output_path=str(base_case.get_path(f"-{name}-{dtype}{frame_pattern}.png"))
        )

    for dtype in dtypes:
        case = derive_case("sdcli", dtype)
        yield Program("sdcli", case, build_sdcli_command(case), "checkpoint")
        for name, families in FAMILIES_BY_PEER.items():
            is_supported = (
                base_case.family in families
                and not base_case.feature
                and (base_case.device == "cpu" or name != "openvino")
            )
            if is_supported and importlib.util.find_spec(name):
                case = derive_case(name, dtype)
                yield Program(name, case, build_module_command(f"benchmarks.peers.run_{name}", json.dumps(case)), name)
    variants = {
        f"streaming from {device}": ("--params-backend", device)
        for device in ("cpu", "disk")
        if device != base_case.device
    }
    variants["--fast without a cache"] = ("--fast", "--cache-mode", "none")
    variants |= {
        weight_type: ("--type", weight_type) for weight_type in ("q8_0", "q4_K") if base_case.family == "flux1"
    }
    for index, (name, flags) in enumerate(() if base_case.feature else variants.items()):
        case = derive_case(f"sdcli{index}", dtypes[0])
        yield Program(f"sdcli, {name}", case, build_sdcli_command(case, *flags), "checkpoint")
    case = derive_case("sd-cli", "f32" if base_case.device == "cpu" else "f16")
    is_base_unet = base_case.family in FAMILIES_BY_PEER["openvino"] and not base_case.feature
    if sd_cli:
        tuned_flags = SD_CLI_FAMILY_FLAGS.get(base_case.family, SD_CLI_DEVICE_FLAGS[base_case.device])
        yield Program("sd-cli", case, [sd_cli, *case.build_arguments(), *tuned_flags.split()], "checkpoint")
    elif base_case.device == "cpu" and is_base_unet and importlib.util.find_spec("stable_diffusion_cpp"):
        yield Program(
            "sd-cli", case, build_module_command("benchmarks.peers.run_sd_cpp", json.dumps(case)), "checkpoint"
        )


def measure_command(command: list[str]) -> dict[str, float]:
    """Run `command`, and return its wall time, its peak resident bytes and the seconds that it logs per stage."""
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        start_time = time.perf_counter()
        _, status, usage = os.wait4(subprocess.Popen(command, stdout=output, stderr=output).pid, 0)
        measurements = {"total": time.perf_counter() - start_time}
        output.seek(0)
        log = output.read()
    if status:
        raise RuntimeError(log[-2000:] or f"status {status}")
    for stage, log_label in SD_CLI_STAGES.items():
        matches = re.findall(rf'(?:"{stage}":|{log_label} completed, taking) ([\d.]+)', log)
        measurements[stage] = float(matches[-1]) if matches else 0
    return measurements | {"peak": usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)}


def run_benchmark(programs: list[Program], run_count: int) -> bool:
    """Print a table row for each of `programs`, relative to the first, and return whether all succeeded."""
    first_case = programs[0].case
    succeeded, baseline = True, None
    title = first_case.feature or first_case.family
    print(f"\n{title}, {first_case.size} px, {first_case.steps} steps, on {first_case.device}\n")
    print("| Program | Type | Whole command | Relative | Encode | Step | Decode | Peak RAM | PSNR |")
    print("|---|---|--:|--:|--:|--:|--:|--:|--:|", flush=True)
    for name, case, command, model_format in programs:
        try:
            # In a subprocess, because a child inherits its parent's peak resident set size.
            subprocess.run(
                build_module_command("benchmarks.prepare", json.dumps(case), model_format),
                check=True,
                stdout=sys.stderr,
            )
            results = [measure_command(command) for _ in range(run_count)]
        except (RuntimeError, subprocess.CalledProcessError) as error:
            print(f"{name} failed: {error}", file=sys.stderr)
            print(f"| {name} | {case.dtype} | failed |", flush=True)
            succeeded = False
            continue
        median = {key: statistics.median(result[key] for result in results) for key in results[0]}
        image_path = Path(case.output_path.replace("%d", str(FRAME_COUNT - 1)))
        baseline = baseline or (median["total"], image_path)
        baseline_seconds, baseline_path = baseline
        relative_time = median["total"] / baseline_seconds
        similarity = "" if baseline_path == image_path else f"{compute_psnr(baseline_path, image_path):.0f} dB"
        similarity = similarity.replace("inf dB", "identical")
        print(
            f"| {name} | {case.dtype} | {median['total']:.1f} s | {relative_time:.2f}x "
            f"| {median['encode']:.2f} s | {median['sample'] / case.steps:.3g} s | {median['decode']:.3g} s "
            f"| {median['peak'] / 2**30:.1f} GiB | {similarity} |",
            flush=True,
        )
    return succeeded


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--models", nargs="+", choices=CASES, default=["sd1", "sdxl"])
    parser.add_argument("--only", default="", help="a pattern for the programs to run, such as 'sdcli|diffusers'")
    parser.add_argument("--device", choices=SD_CLI_DEVICE_FLAGS, default="cpu")
    parser.add_argument("--types", nargs="+", choices=("f32", "f16", "bf16"), help="default: f32, or f16 on a GPU")
    parser.add_argument("--size", type=int)
    parser.add_argument("--steps", type=int)
    parser.add_argument("--runs", type=int, default=1, help="the median is shown")
    parser.add_argument("--sd-cli", help="a binary to run in place of stable-diffusion-cpp-python")
    parser.add_argument("--work", type=Path, help="keep the synthetic models here for later runs")
    options = parser.parse_args()
    succeeded = True
    for case in map(CASES.__getitem__, options.models):
        dtypes = options.types or [
            "f32" if options.device == "cpu" else "f16" if case.family in FAMILIES_BY_PEER["openvino"] else "bf16"
        ]
        with tempfile.TemporaryDirectory() as temporary_directory:
            size, steps = options.size or case.size, options.steps or case.steps
            case = case._replace(
                size=size, steps=steps, model_directory=str(options.work or temporary_directory), device=options.device
            )
            programs = iter_programs(case, options.sd_cli, dtypes)
            succeeded &= run_benchmark(
                [program for program in programs if re.search(options.only, program.name)], options.runs
            )
    return int(not succeeded)


if __name__ == "__main__":
    sys.exit(main())

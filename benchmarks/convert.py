"""Time conversions of SDXL against sd-cli, or measure each type's errors: `python -m benchmarks.convert`."""

import argparse
import io
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import redirect_stdout
from pathlib import Path

from benchmarks.shell import SDCLI
from sdcli.checkpoints.formats import FORMATS
from sdcli.conversion.containers import GGUF, SAFETENSORS, can_store_format
from sdcli.options.weights import WEIGHT_TYPES

WRITE_SDXL_SCRIPT = "import sys; from dev import synth; synth.write_checkpoint(synth.FULL_SIZE['sdxl'], sys.argv[1])"
TRAINED_MODEL = "hf://google/flan-t5-base/model.safetensors"
DEMO_ARGUMENTS = ("-m", "demo", "-p", "a red circle on a blue background", "-b", 3, "--steps", 8)


def get_extension(weight_type: str) -> str:
    return GGUF if can_store_format(GGUF, FORMATS[weight_type.upper()]) else SAFETENSORS


def measure_command(*command: object) -> tuple[float, int]:
    """Run `command`, and return its wall time in seconds and its peak resident bytes."""
    os.sync()  # exclude the pending writes of earlier commands
    start_time = time.perf_counter()
    with tempfile.TemporaryFile() as log:
        process = subprocess.Popen([str(argument) for argument in command], stdout=log, stderr=log)
        _, status, usage = os.wait4(process.pid, 0)
        if status:
            log.seek(0)
            sys.exit(f"{command} failed:\n{log.read().decode(errors='replace')[-2000:]}")
    return time.perf_counter() - start_time, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def benchmark_speed(options: argparse.Namespace, temporary_directory: Path) -> None:
    model = options.model or temporary_directory / "sdxl.safetensors"
    if not options.model:  # in a subprocess, because children inherit the peak resident set size
        subprocess.run([sys.executable, "-c", WRITE_SDXL_SCRIPT, model], check=True)
    print("| Type | Program | Time | Peak memory | File |\n|---|---|--:|--:|--:|")
    for weight_type in options.types or ("q8_0", "q4_K", "orbit_w3a4"):
        output = temporary_directory / f"converted{get_extension(weight_type)}"
        peers = {"sd-cli": (options.sd_cli,)} if options.sd_cli and output.suffix == GGUF else {}
        for name, program in {"sdcli": SDCLI, **peers}.items():
            runs = []
            for _ in range(options.runs):
                flags = "-m", model, "--type", weight_type, "-o", output, "-t", options.threads
                runs.append(measure_command(*program, "-M", "convert", *flags))
                size = output.stat().st_size
                output.unlink()
            seconds, peak = statistics.median(run[0] for run in runs), max(run[1] for run in runs)
            print(
                f"| {weight_type} | {name} | {seconds:.1f} s | {peak / 1e9:.2f} GB | {size / 1e9:.2f} GB |", flush=True
            )


def benchmark_quality(options: argparse.Namespace, temporary_directory: Path) -> None:
    from dev.compare import compute_psnr
    from sdcli.cli.main import run_command

    def run_with_json(*flags: object) -> dict:
        with redirect_stdout(io.StringIO()) as stdout:
            if status := run_command(["--json", "--log-level", "error", *map(str, flags)]):
                sys.exit(status)
        return json.loads(stdout.getvalue())

    def render_demo(name: str, *flags: object) -> list[Path]:
        outputs = run_with_json(*DEMO_ARGUMENTS, *flags, "-o", temporary_directory / f"{name}.png")["outputs"]
        return [Path(output["path"]) for output in outputs]

    reference_paths = render_demo("exact")
    print("| Type | Bits | Median error | Worst error | Demo PSNR |\n|---|--:|--:|--:|--:|")
    for weight_type in options.types or WEIGHT_TYPES:
        flags = (
            "-M",
            "convert",
            "--t5xxl",
            TRAINED_MODEL,
            "--type",
            weight_type,
            "-o",
            temporary_directory / f"converted{get_extension(weight_type)}",
        )
        layers = [layer for name, layer in run_with_json(*flags)["tensors"].items() if ".encoder.block." in name]
        layers = [
            layer
            for layer in layers
            if layer["type"] == weight_type.upper() and min(layer["shape"]) > 32 and layer["shape"][1:]
        ]
        value_count = sum(layer["shape"][0] * layer["shape"][1] for layer in layers)
        bits = 8 * sum(layer["bytes"] for layer in layers) / value_count
        errors = [layer["error"] for layer in layers]
        row = f"| {weight_type} | {bits:.2f} | {statistics.median(errors):.2%} | {max(errors):.2%} |"
        if weight_type.endswith("K"):  # the demo's rows are shorter than a K-quant block
            print(f"{row} |", flush=True)
        else:
            median_psnr = statistics.median(
                map(compute_psnr, render_demo(weight_type, "--type", weight_type), reference_paths)
            )
            print(f"{row} {median_psnr:.1f} dB |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.convert", description=__doc__)
    parser.add_argument("--sd-cli", type=Path, help="the path of an sd-cli binary")
    parser.add_argument("--model", type=Path, help="by default, SDXL with random weights (7 GB of RAM, 12 GB of disk)")
    parser.add_argument("--types", nargs="+", choices=WEIGHT_TYPES, metavar="TYPE")
    parser.add_argument("--runs", type=int, default=1)
    parser.add_argument("--threads", type=int, default=os.cpu_count())
    parser.add_argument("--quality", action="store_true", help=f"errors on {TRAINED_MODEL}, and the demo's images")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as temporary_directory:
        (benchmark_quality if options.quality else benchmark_speed)(options, Path(temporary_directory))


if __name__ == "__main__":
    main()

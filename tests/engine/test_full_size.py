"""Tests of planned against measured peak memory, in subprocesses with full-size weights."""

import json
import math
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from dev import synth
from dev.compare import compute_psnr, load_pixels
from sdcli.checkpoints.files import read_weights
from tests import published
from tests.tiny import GIB

pytestmark = pytest.mark.full_size
NO_GPU = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
# These tensors stay holes in the sparse files. An all-zero block is the identity, at the normal compute cost.
INNER_BLOCKS = re.compile(r"double_blocks\.(?!0\.)|single_blocks\.(?!37\.)|encoder\.(block\.(?!(0|23)\.)|embed_tokens)")


@pytest.fixture(scope="module")
def models_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("full-size")
    for family, parts in synth.FULL_SIZE.items():
        synth.write_checkpoint(parts, directory / family)
    yield directory
    for path in directory.iterdir():
        path.unlink()


def render_and_check_peak(model, size, *flags):
    arguments = ["-m", model, "-p", "a cat", "-W", size, "-H", size, "--steps", 2, "--json", *flags]
    output = Path(f"{len(flags)}.png")
    command = [sys.executable, "-m", "sdcli", *map(str, arguments), "-o", output]
    report = json.loads(subprocess.run(command, capture_output=True, check=True, env=NO_GPU).stdout)
    measured, planned = report["peak_bytes"]["ram"], report["plan"]["peak_bytes"]["ram"]
    print(f"{model.name} {size} {flags}: {planned >> 20} MiB planned, {measured >> 20} measured, {report['seconds']}")
    assert measured <= planned <= max(1.2 * measured, measured + (300 << 20))
    return output, measured


@pytest.mark.parametrize(("family", "size", "max_ram_gib"), [("sd1", 512, 1), ("sdxl", 256, 2), ("sdxl", 1024, 4)])
def test_max_ram_limits_the_peak_and_preserves_the_image(models_directory, family, size, max_ram_gib):
    limited, peak = render_and_check_peak(models_directory / family, size, "--backend", "cpu", "--max-ram", max_ram_gib)
    unlimited, _ = render_and_check_peak(models_directory / family, size, "--backend", "cpu")
    assert peak <= max_ram_gib * GIB
    psnr = compute_psnr(limited, unlimited)
    assert psnr > 50 if family == "sd1" else psnr == float("inf")  # only sd1 needs bands


@pytest.fixture
def flux1(tmp_path):
    """FLUX.1 dev as sparse files of 34 GB, of which 2.5 GB are allocated."""
    files = published.write_flux1(tmp_path, "BF16")
    for path in files.values():
        with path.open("r+b") as file:
            for name, ref in read_weights(path).tensors.items():
                if INNER_BLOCKS.match(name):
                    continue
                values, fan_in = torch.empty(ref.shape).uniform_(-1, 1), math.prod(ref.shape[1:])
                values = values * math.sqrt(3 / fan_in) if values.ndim > 1 else 0.1 * values + ("bias" not in name)
                file.seek(ref.offset)
                file.write(values.bfloat16().view(torch.uint8).numpy())
    yield files
    for path in files.values():
        path.unlink()


def test_flux1_dev_renders_with_and_without_max_ram(flux1):
    parts = [argument for flag in ("--clip_l", "--t5xxl", "--vae") for argument in (flag, flux1[flag])]
    unlimited, _ = render_and_check_peak(flux1["--diffusion-model"], 256, *parts)
    limited, peak = render_and_check_peak(flux1["--diffusion-model"], 256, *parts, "--max-ram", 4)
    assert peak <= 4 * GIB
    assert load_pixels(unlimited).std() > 10 and compute_psnr(limited, unlimited) > 50

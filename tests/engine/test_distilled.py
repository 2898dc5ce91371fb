"""Tiny-SD, BK-SDM and SDXS (one UNet block per level and no mid block), as directories and single files."""

import re
from pathlib import Path

import pytest
from safetensors.torch import save_file

from dev.compare import compute_psnr
from dev.pipelines import CROSS_DOWN, CROSS_UP
from sdcli.checkpoints.keymap import KeyMap
from sdcli.networks.unet.config import DIFFUSERS_LAYER_RULES
from tests import oracles, tiny
from tests.engine.test_against_diffusers import FLAGS, MIN_PSNR, render_reference
from tests.images.conftest import build_tiny_vae


def build_distilled_pipeline(is_sdxs):
    pipeline = oracles.build_pipeline("sd1")
    down = "DownBlock2D" if is_sdxs else CROSS_DOWN, CROSS_DOWN, CROSS_DOWN
    up = CROSS_UP, CROSS_UP, "UpBlock2D" if is_sdxs else CROSS_UP
    blocks = {"down_block_types": down, "up_block_types": up, "mid_block_type": None, "layers_per_block": 1}
    pipeline.unet = oracles.build_unet(16, **blocks)
    pipeline.vae = build_tiny_vae(4) if is_sdxs else pipeline.vae
    return pipeline


def convert_tensor_name(name):
    """Return `name` as diffusers' script converts it: with SD 1.5's indices, skipping the first up attention."""
    if not (match := re.match(r"(down|up)_blocks\.(\d)\.(\w+)\.(\d)\.(conv\.)?", name)):
        return KeyMap(DIFFUSERS_LAYER_RULES).map_name(name).name
    direction, level, kind, layer = match[1], int(match[2]), match[3], int(match[4])
    stem = f"input_blocks.{3 * level + layer + 1}" if direction == "down" else f"output_blocks.{3 * level + layer}"
    stem = {
        "resnets": f"{stem}.0.",
        "attentions": match[0] if (direction, level) == ("up", 0) else f"{stem}.1.",
        "downsamplers": f"input_blocks.{3 * level + 3}.0.op.",
        "upsamplers": f"output_blocks.{3 * level + 2}.{2 if level else 1}.conv.",
    }[kind]
    return stem + KeyMap(DIFFUSERS_LAYER_RULES).map_name(name).name.removeprefix(match[0])


def write_single_file(pipeline):
    tensors = {
        f"model.diffusion_model.{convert_tensor_name(name)}": tensor
        for name, tensor in pipeline.unet.state_dict().items()
    }
    for prefix, part in (("first_stage_model", pipeline.vae), ("cond_stage_model.transformer", pipeline.text_encoder)):
        tensors |= {f"{prefix}.{name}": tensor for name, tensor in part.state_dict().items()}
    save_file(tensors, path := Path("single.safetensors"))
    settings = (f'"{key}": {Path("model", key, "config.json").read_text()}' for key in ("unet", "vae", "text_encoder"))
    tiny.get_sidecar_path(path).write_text(f"{{{', '.join(settings)}}}")
    return path


@pytest.mark.parametrize("is_sdxs", [False, True])
def test_distilled_unet_image_matches_diffusers(sdcli, is_sdxs):
    pipeline = build_distilled_pipeline(is_sdxs)
    pipeline.save_pretrained("model")
    expected = render_reference(pipeline)
    for model in ("model", write_single_file(pipeline)):
        assert sdcli.expect_success("-m", model, *tiny.QUICK_ARGUMENTS, *FLAGS, "--json").json["warnings"] == []
        assert compute_psnr(Path("output.png"), expected) > MIN_PSNR
        sdcli.expect_success("--from-image", "output.png", "-m", model, "--expect", "output.png", "-o", "again.png")
        sdcli.expect_success("-M", "convert", "-m", model, "-o", "whole.gguf")
        sdcli.expect_success(
            "-m", "whole.gguf", *tiny.QUICK_ARGUMENTS, *FLAGS, "--expect", "output.png", "-o", "again.png"
        )
        assert sdcli.expect_success("-M", "inspect", "-m", model, "--json").json["runnable"]

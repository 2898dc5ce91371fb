"""LoRAs that change Wan's modulation tables, which are parameters without a module."""

import numpy as np
import pytest
import torch
from safetensors.torch import save_file

from tests.families.wan.common import PROMPT, compute_rms_error
from tests.families.wan.oracles import BOUNDARY
from tests.families.wan.test_files import SCHEDULE_FLAGS, load_upstream_tensors, save_parts


@pytest.mark.parametrize(
    "keys",
    [
        ("diffusion_model.blocks.0.diff_m", "diffusion_model.head.diff_m"),
        ("lora_unet_blocks_0.diff_m", "lora_unet__head.diff_m"),
        ("diffusion_model.blocks.0.modulation.diff", "transformer.scale_shift_table.diff"),
    ],
)
def test_modulation_delta_renders_like_merged_weights(wan, video, keys):
    directory = wan("t2v-a14b")[1]
    files, deltas = load_upstream_tensors(directory), {}
    weights = files["--diffusion-model"][1]
    for key, name in zip(keys, ("blocks.0.modulation", "head.modulation"), strict=True):
        deltas[key] = torch.randn(1, *weights[name].shape[-2:])
        weights[name] = weights[name] + 0.5 * deltas[key].view(weights[name].shape)
    save_file(deltas, "distill.safetensors")
    actual = video("-m", directory, "-p", f"{PROMPT}<lora:distill:0.5>")
    assert np.abs(actual - video(*save_parts(files), *SCHEDULE_FLAGS, "--moe-boundary", BOUNDARY)).max() <= 1
    assert compute_rms_error(actual, video("-m", directory)) > 1

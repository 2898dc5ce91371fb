"""Corrupt sizes, layer indices and settings are rejected without enumerating the tensors that they imply."""

import json
import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from sdcli.families.detection import identify_tensors
from tests import tiny
from tests.families.hunyuan_image import files


@pytest.mark.parametrize(
    "corrupt_shapes",
    [
        {"model.layers.999999999.input_layernorm.weight": (64,), "model.layers.0.mlp.gate.wg.weight": (8, 64)},
        {"model.layers.0.mlp.gate.wg.weight": (10**9, 0), "lm_head.weight": (10**12, 0)},
    ],
)
def test_a_config_that_implies_too_many_tensors_is_rejected(sdcli, corrupt_shapes):
    tensors = files.build_upstream_tensors(files.MOE, files.VAE, files.VISION, files.make_meta_tensors)
    tiny.write_sparse("model.safetensors", {name: tensor.shape for name, tensor in tensors.items()} | corrupt_shapes)
    assert "far more tensors" in sdcli.expect_failure("-m", "model.safetensors", "--dry-run")


def test_a_non_numeric_addition_time_embed_dim_is_rejected(sdcli, sdxl):
    settings = tiny.SETTINGS | {"unet": tiny.SETTINGS["unet"] | {"addition_time_embed_dim": "8"}}
    tiny.get_sidecar_path(Path(shutil.copy(sdxl, "xl.safetensors"))).write_text(json.dumps(settings))
    assert "addition_time_embed_dim" in sdcli.expect_failure("-m", "xl.safetensors", "--dry-run")


def test_detection_tolerates_line_breaks_and_huge_indices_in_names():
    assert identify_tensors({"a\ntoken_embedding.weight": (3, 3)}).kind == "text_encoder"
    assert identify_tensors({f"joint_blocks.{'9' * 5000}.weight": (3, 3)}).family == "sd3"


def test_a_clip_g_with_another_projection_size_is_rejected(sdcli, sdxl, flow):
    def truncate_projection(tensors):
        [name] = (name for name in tensors if "text_projection" in name)
        tensors[name] = (tensors[name][:3] if name.endswith("weight") else tensors[name][:, :3]).contiguous()

    assert "projects to 3" in sdcli.expect_failure(
        "-m", tiny.write_modified_copy(sdxl, Path("xl.safetensors"), truncate_projection), "--dry-run"
    )
    encoder = shutil.copytree(flow("sd3")[1] / "text_encoder_2", Path("clip_g")) / "model.safetensors"
    truncate_projection(tensors := load_file(encoder))
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, encoder)
    assert "projects to 3" in sdcli.expect_failure("-m", flow("sd3")[1], "--clip_g", "clip_g", "--dry-run")

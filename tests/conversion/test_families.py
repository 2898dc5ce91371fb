"""Conversion of families whose networks share one file, or that have two denoisers."""

import math
from pathlib import Path

import pytest

from dev.compare import compute_psnr
from sdcli.families.model_loader import recognize_model
from sdcli.options.models import ModelOptions


def write_sensenova(directory):
    from tests.families.sensenova import oracle

    return oracle.save_shards(oracle.build_pipeline().dit.state_dict(), directory), ()


def write_hunyuan(directory):
    from tests.families.hunyuan_image import files

    files.write_model(directory, files.build_upstream_tensors(files.MOE, files.VAE, files.VISION), files.INSTRUCT)
    return directory, ("--tokenizer", directory / "tokenizer.json")


@pytest.mark.parametrize("write_model", [write_sensenova, write_hunyuan])
def test_networks_that_share_a_file_are_converted_together(sdcli, convert, write_model):
    directory, flags = write_model(Path("model").resolve())
    expected = sdcli.render_image("-m", directory)
    convert("a.gguf", "-m", directory)
    assert compute_psnr(sdcli.render_image("-m", "a.gguf", *flags), expected) == math.inf
    convert("a.safetensors", "-m", directory, "--type", "orbit_w8a16")
    assert 30 < compute_psnr(sdcli.render_image("-m", "a.safetensors", *flags), expected) < math.inf


def test_both_of_wans_experts_are_converted(convert):
    from tests.families.wan.oracles import PIPELINES

    PIPELINES["t2v-a14b"]().save_pretrained("model")
    components = convert("a.safetensors", "-m", "model", "--type", "orbit_w4a4")["components"]
    assert components["high_noise"]["quantized_tensors"] == components["diffusion"]["quantized_tensors"] > 0
    source_model, converted_model = (recognize_model(ModelOptions(model=name)) for name in ("model", "a.safetensors"))
    assert source_model.traits == converted_model.traits
    assert [part.config for part in source_model.parts.values()] == [
        part.config for part in converted_model.parts.values()
    ]

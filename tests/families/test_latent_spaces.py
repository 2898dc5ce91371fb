"""An autoencoder of another latent space is an error wherever its name, metadata or configuration shows it."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from sdcli.errors import SdcliError
from sdcli.families.model_loader import recognize_model
from sdcli.networks.taesd.config import TinyVaeConfig
from sdcli.options.models import ModelOptions
from tests import layouts, tiny
from tests.published import read_manifest


@pytest.fixture
def load_with_autoencoder(sd1, sdxl, flow):
    """A function that copies the model's autoencoder to `name`, and loads the model with that file."""

    def load_model(family, name, config=None, metadata=None):
        path = Path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        if family in ("sd1", "sdxl"):
            model, prefix = {"sd1": sd1, "sdxl": sdxl}[family], "first_stage_model."
            tensors = {key.removeprefix(prefix): value for key, value in load_file(model).items() if prefix in key}
            settings = tiny.SETTINGS["vae"]
        else:
            model = flow(family)[1]
            vae = layouts.write_split_files(model, Path("parts"))["--vae"]
            tensors, settings = load_file(vae), json.loads(tiny.get_sidecar_path(vae).read_text())["vae"]
        role = "taesd" if "tae" in name else "vae"
        if role == "taesd":
            settings, channel_count = {}, tensors["decoder.conv_in.weight"].shape[1]
            tensors = {key: torch.zeros(shape) for key, shape in TinyVaeConfig(channel_count, 4).iter_tensor_shapes()}
        save_file(tensors, path, metadata)
        tiny.get_sidecar_path(path).write_text(json.dumps({"vae": settings | (config or {})}))
        return recognize_model(ModelOptions(model=str(model), **{role: name})).parts["vae"].source.path

    return load_model


@pytest.mark.parametrize(
    ("family", "name", "evidence", "expected"),
    [
        ("sd1", "taesdxl_decoder.safetensors", {}, "SDXL, according to its name"),
        ("sd1", "sdxl-vae-fp16-fix/diffusion_pytorch_model.safetensors", {}, "SDXL, according to its name"),
        ("sd1", "vae.safetensors", {"config": {"scaling_factor": 0.13025}}, "SDXL, according to its scaling_factor"),
        ("sd1", "vae.safetensors", {"config": {"_name_or_path": "a/sdxl/vae"}}, "SDXL, according to its _name_or"),
        ("sd1", "a.safetensors", {"metadata": {"modelspec.architecture": "stable-diffusion-xl-v1"}}, "SDXL"),
        ("sdxl", "taesd.safetensors", {}, "SD 1.x and 2.x"),
        ("sdxl", "vae-ft-mse-840000-ema-pruned.safetensors", {}, "SD 1.x and 2.x"),
        ("sdxl", "vae.safetensors", {"config": {"scaling_factor": 0.18215}}, "SD 1.x and 2.x"),
        ("sd3", "taef1.safetensors", {}, "FLUX.1"),
        ("sd3", "ae.safetensors", {}, "FLUX.1"),
        ("flux1-dev", "taesd3.safetensors", {}, "SD3"),
        ("flux1-dev", "sd3.5_vae.safetensors", {}, "SD3"),
        ("qwen-image", "vae.safetensors", {"config": {"latents_mean": [9] * 16}}, "latents_mean"),
    ],
)
def test_another_latent_space_is_rejected(load_with_autoencoder, family, name, evidence, expected):
    flag = "--taesd" if "tae" in name else "--vae"
    with pytest.raises(SdcliError, match=rf"^{flag}: {name} .*{expected}.*; pass "):
        load_with_autoencoder(family, name, **evidence)


@pytest.mark.parametrize(
    ("family", "name", "config"),
    [
        ("sd1", "taesd.safetensors", {}),
        ("sd1", "sdxl/pixel_vae.safetensors", {}),
        ("sd1", "sd15_and_sdxl.safetensors", {}),
        ("sdxl", "taesd_xl.safetensors", {}),
        ("sdxl", "taesd/taesdxl_decoder.safetensors", {}),
        ("sdxl", "ssd1b_vae_v1-5.safetensors", {}),
        ("sdxl", "sdxl_vae.safetensors", {"scaling_factor": 0.18215}),
        ("sd3", "influx.safetensors", {}),
        ("flux1-dev", "ssd3_backup.safetensors", {}),
        ("qwen-image", "wan_2.1_vae.safetensors", {}),
    ],
)
def test_ordinary_names_are_accepted(load_with_autoencoder, family, name, config):
    assert load_with_autoencoder(family, name, config) == Path(name)


def test_the_vae_of_another_familys_checkpoint_is_rejected(sdcli, shared):
    model = tiny.write_sparse("a.safetensors", read_manifest(shared, "sdxl-base-single-file"))
    other = tiny.write_sparse("b.safetensors", read_manifest(shared, "sd1-single-file"))
    error = sdcli.expect_failure("-m", model, "--vae", other, "--dry-run")
    for path in (model, other):
        Path(path).unlink()
    assert "SD 1.x and 2.x, according to its denoiser" in error

"""A converted file keeps what affects the image, and no path or user name."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from sdcli.checkpoints.sources import open_checkpoint
from sdcli.conversion.privacy import sanitize_text
from sdcli.runtime.tensor_reading import read_tensor
from tests import tiny

FUNCTIONAL_METADATA = {
    "modelspec.prediction_type": "v",
    "modelspec.resolution": "768x768",
    "modelspec.architecture": "stable-diffusion-v1",
    "ss_zero_terminal_snr": "True",
}
PRIVATE_METADATA = {
    "modelspec.title": r"turbo by alice from C:\Users\Robert Smith\models\base.ckpt",
    "modelspec.author": "carol",
    "modelspec.merged_from": "/mnt/client/a.safetensors",
    "modelspec.description": "/mnt/client",
    "ss_output_dir": "/home/alice/client",
    "sd_merge_recipe": '{"primary": "/mnt/client/b"}',
}
SCHEDULER = {"beta_schedule": "scaled_linear", "timestep_spacing": "trailing", "beta_start": 0.00085}
MARKERS = {
    "v_pred": torch.empty(0, dtype=torch.bool),
    "ztsnr": torch.empty(0),
    "edm_mean": torch.tensor([-1.6574, 1.886, -1.383, 2.5155]).view(1, 4, 1, 1),
    "edm_std": torch.tensor([8.4927, 5.9022, 6.5498, 5.2299]).view(1, 4, 1, 1),
    "edm_vpred.sigma_max": torch.tensor(120.5, dtype=torch.float64),
}


@pytest.mark.parametrize("output", ["output.gguf", "output.safetensors"])
def test_functional_metadata_is_preserved_and_private_values_are_removed(convert, sd1, output):
    source = Path("carol-mix.safetensors")
    save_file(load_file(sd1) | MARKERS, source, FUNCTIONAL_METADATA | PRIVATE_METADATA)
    private_settings = {
        "_name_or_path": "/home/alice/client",
        "trained_by": "dave",
        "training": {"inputs": ["/mnt/client/a"], "/mnt/client": 1, "note": "for client X"},
    }
    settings = {name: section | private_settings for name, section in tiny.SETTINGS.items()}
    tiny.get_sidecar_path(source).write_text(json.dumps(settings | {"scheduler": SCHEDULER}))
    convert(output, "-m", source.absolute(), "--type", "f16")

    content = Path(output).read_bytes()
    for private in ("alice", "Robert", "Smith", "carol", "dave", "client", "/mnt", "/home", str(Path.cwd())):
        assert private.encode() not in content
    converted = open_checkpoint("-m", output)
    assert FUNCTIONAL_METADATA.items() <= converted.metadata.items()
    assert "turbo" in converted.metadata["general.name"]
    assert SCHEDULER.items() <= converted.settings["scheduler"].items()
    assert tiny.SETTINGS["unet"].items() <= converted.settings["unet"].items()
    assert MARKERS.keys() <= converted.tensors.keys()
    for name in ("edm_mean", "edm_std", "edm_vpred.sigma_max"):
        assert (
            read_tensor(converted.tensors[name], torch.device("cpu")).flatten().tolist()
            == MARKERS[name].flatten().tolist()
        )


def test_a_lora_keeps_its_scale(convert):
    header = {"alpha": "8", "lora_adapter_metadata": json.dumps({"unet.r": 4, "base_model_name_or_path": "/mnt/a"})}
    save_file({"a.lora_A.weight": torch.ones(4, 8)}, "lora.safetensors", header)
    convert("output.gguf", "-m", "lora.safetensors")
    assert open_checkpoint("-m", "output.gguf").metadata.items() >= {
        ("alpha", "8"),
        ("lora_adapter_metadata", '{"unet.r": 4}'),
    }


def test_a_short_user_name_is_removed_only_as_a_whole_word():
    assert sanitize_text("ed_qwen-image-edit", {"ed"}) == "_qwen-image-edit"

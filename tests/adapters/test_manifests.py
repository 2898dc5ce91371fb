"""Matches the tensor lists of published LoRAs against those of published models. Every tensor must be used."""

from functools import cache
from pathlib import Path

import pytest

from sdcli.adapters.lora_loader import attach_loras
from sdcli.checkpoints.formats import FORMATS
from sdcli.checkpoints.tensors import FusedTensor, TensorRef
from sdcli.errors import SdcliError
from sdcli.families.model_loader import recognize_model
from sdcli.families.wan import spec as wan_family
from sdcli.families.wan.config import WanConfig
from sdcli.options.adapters import AdapterOptions
from sdcli.options.models import ModelOptions
from sdcli.options.tags import LoraTag
from sdcli.specs.family_spec import Model
from sdcli.specs.model_part import ModelPart
from tests.conftest import SHARED
from tests.published import read_manifest
from tests.tiny import write_sparse

FLUX = {"clip_l": "sdxl-diffusers-clip-l", "t5xxl": "flux1-dev-diffusers-t5xxl", "vae": "flux1-dev-diffusers-vae"}
KLEIN = {"vae": "flux2-klein-4b-diffusers-vae"}
MODELS = {
    "sd1": {"model": "sd1-single-file"},
    "sdxl": {"model": "sdxl-base-single-file"},
    "flux1": FLUX | {"diffusion_model": "flux1-dev-single-file"},
    "flux1 by diffusers": FLUX | {"diffusion_model": "flux1-dev-diffusers-dit"},
    "klein-4b": KLEIN | {"diffusion_model": "flux2-klein-4b-diffusers-dit", "llm": "flux2-klein-4b-diffusers-qwen3"},
    "klein-9b": KLEIN | {"diffusion_model": "flux2-klein-9b-single-file", "llm": "flux2-klein-9b-diffusers-qwen3"},
    "qwen": {
        "diffusion_model": "qwen-image-diffusers-dit",
        "llm": "qwen-image-diffusers-qwen25vl",
        "vae": "qwen-image-diffusers-vae",
    },
}
FLUX_LORAS = ("kohya", "kohya-te", "diffusers", "diffusers-b", "onetrainer-dora", "control-bfl", "peft-base-model")
CASES = [
    *(("sd1", f"sd1-{name}") for name in ("kohya", "kohya-rank128")),
    *(("sdxl", f"sdxl-{name}") for name in ("kohya-te", "loha", "kohya-diffusers-names")),
    *((model, f"flux1-{name}") for model in ("flux1", "flux1 by diffusers") for name in FLUX_LORAS),
    ("klein-4b", "flux2-klein-4b-kohya"),
    ("klein-9b", "flux2-klein-9b-peft"),
    ("qwen", "qwen-image-lightning"),
]


@cache
def load_manifest_model(name):
    files = {flag: write_sparse(file, read_manifest(SHARED, file)) for flag, file in MODELS[name].items()}
    return recognize_model(ModelOptions(**files))


@pytest.fixture
def apply_loras(shared, tmp_path):
    def attach_manifest_loras(model, *loras):
        tags = [LoraTag(write_sparse(lora, read_manifest(shared, f"lora-{lora}")), 1) for lora in loras]
        return attach_loras(load_manifest_model(model), tags, AdapterOptions())

    yield attach_manifest_loras
    for path in (tmp_path / "here").iterdir():
        path.unlink()


@pytest.mark.parametrize(("model", "lora"), CASES)
def test_every_lora_tensor_is_used(apply_loras, model, lora):
    patched_model, used_offsets = apply_loras(model, lora), set()
    for tensor in (tensor for part in patched_model.parts.values() for tensor in part.tensors.values()):
        rows = [row for patch in tensor.patches for row in patch.rows]
        assert len(rows) == len(set(rows))  # no row is patched twice
        for delta in (patch.delta for patch in tensor.patches):
            refs = (delta.alpha, delta.magnitude, *(ref for matrix in delta.matrices for ref in matrix))
            used_offsets |= {ref.offset for ref in refs if ref}
    assert used_offsets == {ref.offset for ref in patched_model.loras[0].tensors.values()}


@pytest.mark.parametrize(
    ("lora", "config"),
    [
        ("lora-wan22-5b-peft", WanConfig(3072, 14336, 30)),
        ("lora-wan21-i2v-kohya", WanConfig(5120, 13824, 40, image_dim=1280)),
    ],
)
@pytest.mark.parametrize("high_noise", [False, True])
def test_lora_patches_only_the_selected_wan_expert(shared, lora, config, high_noise):
    tensors = {
        name: FusedTensor((TensorRef(Path(), 0, shape, FORMATS["F16"]),)) for name, shape in config.iter_tensor_shapes()
    }
    parts = {
        role.name: ModelPart(role, config, tensors, {}, None) for role in (wan_family.DENOISER, wan_family.HIGH_NOISE)
    }
    shapes, model = read_manifest(shared, lora), Model(wan_family.WanTwoDirectorySpec(), parts, None, {})
    model = attach_loras(model, [LoraTag(write_sparse(lora, shapes), 1, high_noise)], AdapterOptions())
    Path(lora).unlink()
    patch_counts = [sum(len(tensor.patches) for tensor in part.tensors.values()) for part in model.parts.values()]
    assert patch_counts[high_noise] == len({name.split(".lora_")[0] for name in shapes if ".lora_" in name})
    assert patch_counts[not high_noise] == 0


def test_control_lora_selects_control_variant(apply_loras):
    model = apply_loras("flux1", "flux1-control-bfl", "flux1-peft-base-model")
    assert (model.traits.capabilities.concat_conditioning, model.parts["diffusion_model"].config.in_dim) == (
        "control",
        128,
    )


@pytest.mark.parametrize(
    ("model", "lora", "title"),
    [
        ("sdxl", "sd1-kohya", "SD 1.x"),
        ("sd1", "sdxl-loha", "SDXL"),
        ("sd1", "flux1-kohya", "FLUX.1"),
        ("qwen", "flux1-diffusers", "FLUX.1"),
        ("flux1", "flux2-klein-4b-kohya", "FLUX.2"),
        ("flux1", "qwen-image-lightning", "Qwen-Image"),
    ],
)
def test_lora_for_another_family_is_rejected(apply_loras, model, lora, title):
    with pytest.raises(SdcliError, match=f"appears to be trained for {title}"):
        apply_loras(model, lora)

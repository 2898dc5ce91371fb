"""Published checkpoints' tensor lists, as sparse files: each is recognized, and every tensor is used."""

from pathlib import Path

import pytest

from dev import synth
from sdcli.families.model_loader import recognize_model
from sdcli.options.models import ModelOptions
from tests.published import read_manifest
from tests.tiny import write_sparse


@pytest.fixture
def published(shared):
    def write_checkpoint(name, shapes_from=None):
        shapes = read_manifest(shared, name)
        if shapes_from:  # this manifest has names only
            known_shapes = read_manifest(shared, shapes_from)
            shapes = {
                key: known_shapes.get(key) or known_shapes.get(key.removesuffix(".weight"), [1]) for key in shapes
            }
        return write_sparse("vae.safetensors" if name == VAE else f"{name}.safetensors", shapes)

    yield write_checkpoint
    for path in Path().iterdir():
        path.unlink()


VAE = "sdxl-diffusers-vae"
SDXL_COMPANIONS = {"clip_l": "sdxl-diffusers-clip-l", "clip_g": "sdxl-diffusers-clip-g", "vae": VAE}
CASES = [
    ("sd1", {"model": "sd1-single-file"}),
    ("sd1", {"model": "sd1-inpaint-single-file"}),
    ("sd1", {"model": "sd1-pix2pix-single-file"}),
    ("sd1", {"model": "sd1-single-file", "clip_l": "clip-l-full-with-vision"}),
    ("sd1", {"diffusion_model": "sd15-diffusers-unet", "clip_l": "sd15-diffusers-clip-l", "vae": VAE}),
    ("sd2", {"model": "sd2-single-file"}),
    ("sd2", {"model": "sd2-inpaint-single-file"}),
    ("sd2", {"diffusion_model": "sd2-turbo-diffusers-unet", "clip_l": "sd2-turbo-diffusers-clip-h", "vae": VAE}),
    ("sdxl", {"model": "sdxl-base-single-file"}),
    ("sdxl", {"model": "sdxl-refiner-single-file"}),
    ("sdxl", SDXL_COMPANIONS | {"diffusion_model": "sdxl-diffusers-unet"}),
    (
        "sdxl",
        SDXL_COMPANIONS | {"diffusion_model": "sdxl-inpaint-diffusers-unet", "clip_g": "sdxl-inpaint-diffusers-clip-g"},
    ),
]


@pytest.mark.parametrize(("family", "files"), CASES, ids=["+".join(files.values()) for _, files in CASES])
def test_published_model_is_recognized_and_every_tensor_is_used(published, caplog, family, files):
    model = recognize_model(ModelOptions(**{flag: published(name) for flag, name in files.items()}))
    assert model.family.name == family
    assert not caplog.records  # a tensor that no network uses would be a warning
    for part in model.parts.values():
        assert part.tensors.keys() == dict(part.config.iter_tensor_shapes()).keys()


def test_an_adjacent_config_is_not_applied_to_a_complete_checkpoint(published):
    path = Path(published("sd1-single-file")).rename("model.safetensors")
    Path("config.json").write_text('{"num_attention_heads": 16}')
    assert recognize_model(ModelOptions(model=str(path))).parts["clip_l"].config.num_heads == 12


def test_schedule_buffers_are_ignored_without_a_warning(published, caplog):
    model = recognize_model(ModelOptions(model=published("sd1-single-file-names", "sd1-single-file")))
    assert model.family.name == "sd1" and not caplog.records


def test_a_pruned_sdxl_has_no_attention_in_its_mid_block(published, caplog):
    model = recognize_model(ModelOptions(model=published("sdxl-ssd1b-single-file-names", "sdxl-base-single-file")))
    assert [layer.kind for layer in model.parts["diffusion_model"].config.mid_block] == ["residual"]
    assert not caplog.records


@pytest.mark.parametrize(("family", "name"), [("sd1", "sd1-single-file"), ("sdxl", "sdxl-base-single-file")])
def test_benchmark_configs_equal_the_published_configs(published, family, name):
    parts = recognize_model(ModelOptions(model=published(name))).parts
    assert {part.config for part in parts.values()} == set(synth.FULL_SIZE[family].values())


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("lora-sd1-kohya", "a LoRA"),
        ("controlnet-sd1-original", "a ControlNet"),
        ("flux1-dev-single-file", "add --clip_l and --t5xxl and --vae"),
        ("sdxl-diffusers-vae", "a VAE"),
        ("sd15-diffusers-clip-l", "a text encoder"),
        ("esrgan-x2plus", "an upscaler"),
        ("sdxl-diffusers-unet", "add --clip_l and --clip_g and --vae"),
    ],
)
def test_error_identifies_a_file_that_is_not_a_complete_model(sdcli, published, name, expected):
    assert expected in sdcli.expect_failure("-m", published(name), "--dry-run")


def test_error_describes_an_incompatible_part(sdcli, published):
    model = published("sd1-single-file")
    assert "16 latent channels" in sdcli.expect_failure("-m", model, "--vae", published("flux1-dev-diffusers-vae"))
    assert "1280 wide" in sdcli.expect_failure("-m", model, "--clip_l", published("sdxl-diffusers-clip-g"))
    assert "does not use --clip_g" in sdcli.expect_failure("-m", model, "--clip_g", "sdxl-diffusers-clip-g.safetensors")

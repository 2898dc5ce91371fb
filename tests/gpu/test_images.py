from pathlib import Path

import pytest
from PIL import Image

from dev import judge_demo, shapes, synth
from dev.compare import compute_psnr, load_pixels
from tests import tiny

IDENTICAL_PSNR = float("inf")


@pytest.fixture(params=["sd1", "sdxl"])
def model(request):
    return request.getfixturevalue(request.param)


def require_two_gpus(machine):
    if len(machine.gpus) < 2:
        pytest.skip("requires two GPUs")


@pytest.mark.parametrize(("dtype", "min_psnr"), [("f32", 50), ("auto", 40)])
def test_gpu_image_matches_cpu_image(sdcli, machine, model, dtype, min_psnr):
    on_gpu = sdcli.render_image("-m", model, "--backend", "gpu", "--dtype", dtype, machine=machine)
    assert compute_psnr(on_gpu, sdcli.render_image("-m", model)) > min_psnr


def test_the_demo_runs_on_the_gpu_by_default(sdcli, machine):
    [(scene, arguments)] = judge_demo.make_test_cases(1)
    plan = sdcli.expect_success(*arguments, "--steps", 8, "--json", machine=machine).json["plan"]
    assert all(component["compute"] != "cpu" for component in plan["components"].values())
    with Image.open("output.png") as image:
        assert shapes.classify_image(image) == scene


@pytest.mark.parametrize("prefetch", [(), ("--disable-prefetch",)], ids=["prefetch", "no prefetch"])
@pytest.mark.parametrize("params_backend", ["cpu", "disk", "cuda1"])
def test_params_backend_does_not_change_pixels(sdcli, machine, model, params_backend, prefetch):
    if params_backend == "cuda1":
        require_two_gpus(machine)
    flags = ("-m", model, "--backend", "gpu", "-n", "red " * 80)
    report = sdcli.expect_success(
        *tiny.QUICK_ARGUMENTS, *flags, "--params-backend", params_backend, *prefetch, "--json", machine=machine
    ).json
    assert {component["params"] for component in report["plan"]["components"].values()} == {params_backend}
    assert compute_psnr(Path("output.png"), sdcli.render_image(*flags, machine=machine)) == IDENTICAL_PSNR


def test_the_cpu_can_compute_with_weights_on_a_gpu(sdcli, machine, sd1):
    flags = ("-m", sd1, "--backend", "cpu")
    assert (
        compute_psnr(sdcli.render_image(*flags, "--params-backend", "gpu", machine=machine), sdcli.render_image(*flags))
        == IDENTICAL_PSNR
    )


@pytest.mark.parametrize("offload_flags", [(), ("--offload-to-cpu",), ("--params-backend", "disk")], ids=str)
@pytest.mark.parametrize("mode", ["layer", "row"])
@pytest.mark.parametrize("devices", ["cuda0&cuda1", "gpu&cpu", "cpu&gpu"])
def test_split_across_devices_matches_cpu_image(sdcli, machine, sdxl, devices, mode, offload_flags):
    if "cuda1" in devices:
        require_two_gpus(machine)
    flags = ("-m", sdxl, "--dtype", "f32", "--backend", devices, "--split-mode", mode, "--max-vram", 1, "--max-ram", 3)
    assert (
        compute_psnr(sdcli.render_image(*flags, *offload_flags, machine=machine), sdcli.render_image("-m", sdxl)) > 50
    )


def make_overflow_modifier(*names):
    """Return a function that scales the layers in `names` until their outputs exceed the f16 maximum of 65,504.

    A normalization follows each of these layers, so the image remains valid.
    """

    def scale_tensors(tensors):
        for name in names:
            tensors[f"{name}.weight"] *= 3e4
            tensors[f"{name}.bias"] += 6e4

    return scale_tensors


def test_sdxl_vae_never_runs_in_f16(sdcli, machine, sdxl):
    model = tiny.write_modified_copy(
        sdxl, Path("large.safetensors"), make_overflow_modifier(f"{synth.VAE}decoder.up.1.block.0.conv1")
    )
    report = sdcli.expect_success(*tiny.QUICK_ARGUMENTS, "-m", model, "--json", machine=machine).json
    assert report["warnings"] == [] and report["plan"]["components"]["vae"]["dtype"] != "f16"
    assert compute_psnr(Path("output.png"), sdcli.render_image("-m", model)) > 35


@pytest.mark.parametrize(
    ("component", "layer", "expected_warning"),
    [
        ("te", f"{synth.CLIP}encoder.layers.2.mlp.fc2", "text encoder"),
        ("diffusion", f"{synth.UNET}middle_block.0.in_layers.2", "diffusion model gave NaN or infinity at step 1"),
        ("vae", f"{synth.VAE}decoder.up.1.block.0.conv1", "VAE"),
    ],
)
def test_f16_overflow_is_retried_in_a_dtype_with_more_range(sdcli, machine, sd1, component, layer, expected_warning):
    model = tiny.write_modified_copy(sd1, Path("large.safetensors"), make_overflow_modifier(layer))
    report = sdcli.expect_success(*tiny.QUICK_ARGUMENTS, "-m", model, "--json", machine=machine).json
    [warning] = report["warnings"]
    assert expected_warning in warning
    assert [name for name, entry in report["plan"]["components"].items() if entry["dtype"] != "f16"] == [component]
    assert load_pixels(Path("output.png")).std() > 10
    assert compute_psnr(Path("output.png"), sdcli.render_image("-m", model)) > 30


@pytest.mark.parametrize("placement", ["", "--params-backend cpu", "--params-backend disk", "--preview vae"])
def test_batch_with_denoiser_and_vae_loaded_together_equals_single_commands(sdcli, machine, model, placement):
    flags = ("-m", model, "--backend", "gpu", "--steps", 4, *placement.split())
    sdcli.expect_success(*tiny.QUICK_ARGUMENTS, *flags, "-b", 3, "-o", "batch/%d.png", machine=machine)
    for index in range(3):
        assert (
            compute_psnr(Path(f"batch/{index}.png"), sdcli.render_image(*flags, "-s", 42 + index, machine=machine))
            == IDENTICAL_PSNR
        )

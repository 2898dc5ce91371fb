from pathlib import Path

import pytest
import torch
from PIL import Image

from dev import judge_demo, shapes, synth
from dev.compare import compute_psnr
from sdcli.networks.unet.model import UNet
from tests import tiny

IDENTICAL = float("inf")


def test_demo_images_match_their_prompts(sdcli):
    correct_count = 0
    for scene, arguments in judge_demo.make_test_cases(50):
        sdcli.expect_success(*arguments, "-o", "a.png")
        with Image.open("a.png") as image:
            correct_count += shapes.classify_image(image) == scene
    assert correct_count >= 45


def test_batch_items_equal_single_runs(sdcli, sd1):
    report = sdcli.expect_success("-m", sd1, *tiny.QUICK_ARGUMENTS, "-s", 10, "-b", 3, "-o", "a.png", "--json").json
    assert [(output["path"], output["seed"]) for output in report["outputs"]] == [
        (f"a_{index}.png", 10 + index) for index in range(3)
    ]
    for index in range(3):
        assert compute_psnr(Path(f"a_{index}.png"), sdcli.render_image("-m", sd1, "-s", 10 + index)) == IDENTICAL
    assert compute_psnr(Path("a_0.png"), Path("a_1.png")) < 30


def test_random_seed_is_reported_and_reproduces_the_image(sdcli, sd1):
    [output] = sdcli.expect_success("-m", sd1, *tiny.QUICK_ARGUMENTS, "-s", -1, "--json").json["outputs"]
    assert compute_psnr(Path("output.png"), sdcli.render_image("-m", sd1, "-s", output["seed"])) == IDENTICAL


def test_euler_a_without_noise_is_euler(sdcli, sd1):
    assert (
        compute_psnr(
            sdcli.render_image("-m", sd1, "--eta", 0), sdcli.render_image("-m", sd1, "--sampling-method", "euler")
        )
        == IDENTICAL
    )


def test_last_word_of_a_long_prompt_changes_the_image(sdcli, sd1):
    first, second = (sdcli.render_image("-m", sd1, "-p", "red " * 200 + word, "-n", "a b c") for word in ("cat", "dog"))
    assert compute_psnr(first, second) < IDENTICAL


def test_marker_tensors_set_the_prediction_unless_the_flag_overrides_it(sdcli, sdxl):
    marked = tiny.write_modified_copy(
        sdxl, Path("v.safetensors"), lambda tensors: tensors.update(v_pred=torch.zeros(0))
    )
    zero_snr = tiny.write_modified_copy(
        marked, Path("z.safetensors"), lambda tensors: tensors.update(ztsnr=torch.zeros(0))
    )
    eps, v = sdcli.render_image("-m", sdxl), sdcli.render_image("-m", sdxl, "--prediction", "v")
    assert compute_psnr(eps, v) < 30
    assert compute_psnr(sdcli.render_image("-m", marked), v) == IDENTICAL
    assert compute_psnr(sdcli.render_image("-m", marked, "--prediction", "eps"), eps) == IDENTICAL
    assert compute_psnr(sdcli.render_image("-m", zero_snr), v) < IDENTICAL


def test_sizes_round_up_with_a_warning(sdcli, sd1):
    report = sdcli.expect_success("-m", sd1, *tiny.QUICK_ARGUMENTS, "-W", 70, "--json").json
    assert "rounded up to 128x64" in report["warnings"][0]
    with Image.open("output.png") as image:
        assert image.size == (128, 64) and "Size: 128x64" in image.text["parameters"]


@pytest.mark.parametrize(
    ("tensor", "expected_message"),
    [
        (f"{synth.CLIP}final_layer_norm.bias", "text encoder"),
        (f"{synth.UNET}out.2.bias", "diffusion model gave NaN or infinity at step 1"),
        (f"{synth.VAE}decoder.conv_out.bias", "VAE"),
    ],
)
@pytest.mark.parametrize("value", [float("nan"), float("inf")])
def test_a_non_finite_value_is_never_saved(sdcli, sd1, tensor, expected_message, value):
    broken = tiny.write_modified_copy(sd1, Path("broken.safetensors"), lambda tensors: tensors[tensor].fill_(value))
    assert expected_message in sdcli.expect_failure("-m", broken, *tiny.QUICK_ARGUMENTS)


def test_out_of_memory_is_reported_in_one_line(sdcli, sd1, monkeypatch):
    monkeypatch.setattr(UNet, "__call__", lambda *_: torch.empty(1 << 60, dtype=torch.uint8))
    assert "diffusion ran out of memory" in sdcli.expect_failure("-m", sd1, *tiny.QUICK_ARGUMENTS)


def test_interrupting_exits_130_and_writes_nothing(sdcli, sd1, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    monkeypatch.setattr(UNet, "__call__", interrupt)
    assert sdcli("-m", sd1, *tiny.QUICK_ARGUMENTS).status == 130
    assert not list(Path().iterdir())

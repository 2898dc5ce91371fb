"""Errors and warnings for the files of a model directory and for flags."""

import json
import random
import shutil
from pathlib import Path

import pytest
from safetensors.torch import save_file
from transformers.models.siglip2.image_processing_pil_siglip2 import get_image_size_for_max_num_patches

from dev.compare import compute_psnr
from tests.families.hunyuan_image import files
from tests.families.hunyuan_image.test_images import FLAGS, IDENTICAL, generate_image
from tests.input_images import write_test_image

EXPERT = "model.layers.1.mlp.experts.4.gate_and_up_proj.weight"


@pytest.fixture
def model(model_directories):
    return shutil.copytree(model_directories["instruct"], Path("model"))


@pytest.mark.parametrize("name", ["model-0002-of-0002.safetensors", "tokenizer.json", "system_prompt.py"])
def test_missing_or_corrupt_file_is_named(sdcli, model, name):
    (model / name).write_text("{'truncated': 'unterminated")
    assert name in sdcli.expect_failure("-m", model, *FLAGS)
    (model / name).unlink()
    line = sdcli.expect_failure("-m", model, *FLAGS)
    assert name in line and "download" in line


@pytest.mark.parametrize(
    ("dropped", "expected_message"),
    [(EXPERT, EXPERT), ("model.layers.1.", "model.layers.1."), ("vae.", "--vae"), ("vision_", "--llm_vision")],
)
def test_missing_tensors_are_named(sdcli, undistilled_weights, dropped, expected_message):
    remaining = {name: tensor for name, tensor in undistilled_weights.items() if not name.startswith(dropped)}
    assert expected_message in sdcli.expect_failure(
        "-m", files.write_model(Path("model"), remaining, files.INSTRUCT), *FLAGS
    )


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("config", "moe_topk", [2, 3]),
        ("config", "moe_topk", 7),
        ("config", "patch_size", 2),
        ("config", "image_base_size", 100),
        ("generation_config", "use_system_prompt", "dynamic"),
        ("generation_config", "diff_infer_steps", "many"),
    ],
)
def test_unsupported_settings_are_rejected(sdcli, model, name, key, value):
    path = model / f"{name}.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {key: value}))
    assert key in sdcli.expect_failure("-m", model, *FLAGS)


@pytest.mark.parametrize(
    ("variant", "flags", "expected_message"),
    [
        ("base", ("-r", "a.png"), "takes no reference images"),
        ("base", ("--model-args", "hunyuan_stages=think"), "needs an Instruct model"),
        ("instruct", ("--model-args", "hunyuan_stages=dream"), "think, recaption, ratio"),
        ("instruct", ("--model-args", "chroma_t5_mask_pad=1"), "does not use chroma_t5_mask_pad"),
        ("instruct", ("--prediction", "v"), "is not supported by"),
        (
            "instruct",
            ("--tokenizer", "other.json"),
            "other.json is not this model's tokenizer: it has no token <img_size",
        ),
        ("instruct", ("-r", "a.png", "--ref-image-args", "pass_to_vlm=false", "--dry-run"), "pass_to_vlm"),
    ],
)
def test_unsupported_flags_are_rejected(sdcli, model_directories, variant, flags, expected_message):
    write_test_image("a.png", 150, 100)
    files.build_tokenizer(base_size=512).save("other.json")
    assert expected_message in sdcli.expect_failure("-m", model_directories[variant], *FLAGS, *flags)


def test_single_file_with_separate_tokenizer_gives_the_same_image(sdcli, model_directories, undistilled_weights):
    save_file(undistilled_weights, "whole.safetensors")
    Path("whole.config.json").write_text(json.dumps({"": files.build_config_json()}))
    flags = (*FLAGS, "--steps", 1)
    actual = generate_image(
        sdcli, "whole.safetensors", *flags, "--tokenizer", model_directories["instruct"] / "tokenizer.json"
    )
    assert compute_psnr(actual, generate_image(sdcli, model_directories["instruct"], *flags)) == IDENTICAL


def test_long_prompt_and_prompt_weights_log_warnings(sdcli, model_directories):
    flags = ("-p", "(a cat:1.2) in a tall hat", "--model-args", "text_length=16", "--steps", 1)
    warnings = sdcli.expect_success("-m", model_directories["distil"], *flags, "--json").json["warnings"]
    assert len(warnings) == 2 and "no weights" in warnings[0] and "its last 9 tokens" in warnings[1]


def test_vision_patch_grid_matches_transformers():
    vision, rng = files.FULL_SIZE[2], random.Random(0)
    for size in [(1024, 1024), (4000, 30), *((rng.randint(16, 5000), rng.randint(16, 5000)) for _ in range(100))]:
        height, width = get_image_size_for_max_num_patches(size[1], size[0], 16, 1024, eps=1e-9)
        assert (
            vision.compute_patch_grid(size) == vision.compute_patch_grid((width, height)) == (width // 16, height // 16)
        )

"""The trained sizes, and the stage that chooses one."""

import json
from pathlib import Path

import pytest

from dev.compare import compute_psnr
from sdcli.families.hunyuan_image.spec import list_size_buckets
from tests.families.hunyuan_image import files
from tests.families.hunyuan_image.oracle import Oracle
from tests.families.hunyuan_image.test_images import (
    ASSISTANT_PREFIX,
    FLAGS_WITHOUT_SIZE,
    IDENTICAL,
    MIN_PSNR,
    PROMPT,
    UNCONDITIONAL_PROMPT,
    USER_PREFIX,
    generate_image,
)

RATIO_FLAGS = ("--model-args", "hunyuan_stages=ratio")


def test_size_is_rounded_to_the_bucket_with_the_nearest_aspect_ratio(sdcli, model_directories):
    log = sdcli.expect_success(
        "-m", model_directories["base"], *FLAGS_WITHOUT_SIZE, "-W", 300, "-H", 200, "--dry-run"
    ).err
    assert "300x200 becomes 152x104" in log and "HunyuanImage-3: 152x104" in log


@pytest.mark.parametrize("stages", ["ratio", "recaption+ratio"])
def test_ratio_stage_matches_reference_and_is_replayed(sdcli, model_directories, weights, stages):
    oracle, prefix = Oracle(weights), USER_PREFIX + PROMPT + ASSISTANT_PREFIX
    caption = oracle.generate_text([f"{prefix}<recaption>"], "</recaption>", 2)
    answer_template = "<recaption>{}</recaption>" * ("recaption" in stages) + "<answer><boi><img_size_128>"
    first_ratio_id = oracle.tokenizer.token_to_id("<img_ratio_0>")
    ratio_index = int(
        oracle.compute_logits([prefix + answer_template.format(caption)])[first_ratio_id : first_ratio_id + 33].argmax()
    )
    size, texts = (
        list_size_buckets(files.BASE_SIZE)[ratio_index],
        ((PROMPT, caption), (UNCONDITIONAL_PROMPT, "<cfg>" * 2)),
    )
    assert size[0] != size[1]
    sequences = [
        [f"{USER_PREFIX}{prompt}{ASSISTANT_PREFIX}{answer_template.format(text)}<img_ratio_{ratio_index}>"]
        for prompt, text in texts
    ]

    flags = ("--steps", 1, "--model-args", f"hunyuan_stages={stages},hunyuan_stage_tokens=2")
    actual = generate_image(sdcli, model_directories["instruct"], *FLAGS_WITHOUT_SIZE, *flags)
    assert compute_psnr(actual, oracle.generate_image(sequences, (2.5, -1.5), size, steps=1)) > MIN_PSNR
    assert "Size: {}x{}".format(*size).encode() in actual.read_bytes()
    assert (
        compute_psnr(generate_image(sdcli, model_directories["instruct"], "--from-image", actual), actual) == IDENTICAL
    )


def test_explicit_size_overrides_the_ratio_stage(sdcli, model_directories):
    flags = (model_directories["base"], *FLAGS_WITHOUT_SIZE, "--steps", 1, "-W", 128, "-H", 128)
    assert compute_psnr(generate_image(sdcli, *flags, *RATIO_FLAGS), generate_image(sdcli, *flags)) == IDENTICAL


def test_resume_skips_an_image_whose_size_the_ratio_stage_chose(sdcli, model_directories):
    Path("jobs.jsonl").write_text(json.dumps({"prompt": PROMPT, "output": "a.png"}))
    command = ("-m", model_directories["base"], "--steps", 1, *RATIO_FLAGS, "--jobs", "jobs.jsonl", "--resume")
    assert "ratio: " in sdcli.expect_success(*command).err
    assert "ratio: " not in sdcli.expect_success(*command).err


def test_hires_needs_a_known_size(sdcli, model_directories):
    assert "set -W and -H" in sdcli.expect_failure(
        "-m", model_directories["base"], *FLAGS_WITHOUT_SIZE, *RATIO_FLAGS, "--hires"
    )

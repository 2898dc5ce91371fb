"""End-to-end tests of Wan against diffusers pipelines."""

import numpy as np
import pytest
import torch
from diffusers.pipelines.wan import pipeline_wan_i2v, pipeline_wan_vace

from sdcli.families.wan import model as wan_model
from tests.families.wan.common import CFG, FRAME_COUNT, NEGATIVE_PROMPT, PROMPT, SEED, SIZE, STEPS, make_noise_image

FIRST_FRAME, FIRST_AND_LAST_FRAMES = (
    {"image": make_noise_image(1)},
    {"image": make_noise_image(1), "last_image": make_noise_image(2)},
)
VACE_INPUTS = {
    "video": list(map(make_noise_image, range(FRAME_COUNT))),
    "reference_images": [make_noise_image(1)],
    "conditioning_scale": 0.7,
}
CASES = {
    "t2v": ("t2v", "", {}),
    "two experts": ("t2v-a14b", "--high-noise-cfg-scale 4", {"guidance_scale": 4, "guidance_scale_2": CFG}),
    "the high-noise expert inherits --cfg-scale": ("t2v-a14b", "", {}),
    "neither expert is guided": ("t2v-a14b", "--cfg-scale 1 --negative-prompt=", {"guidance_scale": 1}),
    "only the high-noise expert is guided": (
        "t2v-a14b",
        f"--high-noise-cfg-scale {CFG} --cfg-scale 1",
        {"guidance_scale_2": 1},
    ),
    "explicit --high-noise-steps": ("t2v-a14b", f"--high-noise-cfg-scale {CFG} --high-noise-steps 2 --steps 1", {}),
    "i2v": ("i2v", "-i guide/1.png", FIRST_FRAME),
    "flf2v": ("flf2v", "-i guide/1.png --end-img guide/2.png", FIRST_AND_LAST_FRAMES),
    "first and last, two experts": (
        "i2v-a14b",
        f"-i guide/1.png --end-img guide/2.png --high-noise-cfg-scale {CFG}",
        FIRST_AND_LAST_FRAMES,
    ),
    "ti2v": ("ti2v", "", {}),
    "ti2v from an image": ("ti2v-image", "-i guide/1.png", FIRST_FRAME),
    "vace": ("vace", "", {}),
    "vace guided": ("vace", "--control-video guide -i guide/1.png --vace-strength 0.7", VACE_INPUTS),
}


def assert_matches_pipeline(frames, pipeline, **options):
    default_options = {
        "prompt": PROMPT,
        "negative_prompt": NEGATIVE_PROMPT,
        "width": SIZE[0],
        "height": SIZE[1],
        "num_frames": FRAME_COUNT,
    }
    default_options |= {
        "num_inference_steps": STEPS,
        "guidance_scale": CFG,
        "generator": torch.Generator().manual_seed(SEED),
    }
    expected = 255 * pipeline(**default_options | options).frames[0]
    assert expected.std() > 25
    np.testing.assert_allclose(frames, expected, atol=0.53, rtol=0)


@pytest.mark.parametrize(("name", "flags", "options"), CASES.values(), ids=CASES)
def test_video_matches_diffusers(wan, video, monkeypatch, name, flags, options):
    for module in (pipeline_wan_i2v, pipeline_wan_vace):
        monkeypatch.setattr(module, "basic_clean", str.strip)  # which needs ftfy, and changes nothing here
    monkeypatch.setattr(wan_model, "CHUNK_TOKENS", 5)
    pipeline, directory = wan(name)
    if getattr(pipeline, "image_encoder", None):
        encode_image = pipeline.encode_image

        def crop_and_encode(images, device):
            images = images if isinstance(images, list) else [images]
            return encode_image([np.asarray(image)[::2, 16:48:2] for image in images], device)

        monkeypatch.setattr(pipeline, "encode_image", crop_and_encode)
    for seed in range(FRAME_COUNT):
        make_noise_image(seed, f"guide/{seed}.png")
    frames = video("-m", directory, *flags.split())
    assert video.outcome.json["warnings"] == []
    assert_matches_pipeline(frames, pipeline, **options)


@pytest.mark.parametrize(("flags", "boundary"), [("--moe-boundary 0.9", 0.9), ("--moe-boundary 0", 0)])
def test_moe_boundary_matches_diffusers(wan, video, monkeypatch, flags, boundary):
    pipeline, directory = wan("t2v-a14b")
    monkeypatch.setattr(pipeline, "_internal_dict", type(pipeline.config)(pipeline.config, boundary_ratio=boundary))
    assert_matches_pipeline(video("-m", directory, "--high-noise-cfg-scale", CFG, *flags.split()), pipeline)

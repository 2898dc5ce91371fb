"""Outputs, previews, caches, batches and errors of -M vid_gen."""

import json
import re
import sys
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image

from dev.compare import load_pixels
from sdcli.engine.generation_engine import GenerationEngine
from tests import tiny
from tests.families.wan.common import (
    FRAME_COUNT,
    PROMPT,
    SIZE,
    VIDEO_ARGUMENTS,
    compute_rms_error,
    load_frames,
    make_noise_image,
)


def compute_luma(frames):
    """Return the luma of `frames`, which lossy codecs preserve, unlike the chroma of noise."""
    return np.asarray(frames) @ [0.299, 0.587, 0.114]


@pytest.mark.parametrize(("name", "expected_name"), [("a.mp4",) * 2, ("a.webm",) * 2, ("a.png", "a.avi")])
def test_container_stores_frames_timestamps_and_prompt(sdcli, wan, video, name, expected_name):
    model = ("-m", wan("t2v")[1])
    assert (
        f"save result video to '{expected_name}'"
        in sdcli.expect_success(*VIDEO_ARGUMENTS, *model, "--fps", 10, "-o", name).out
    )
    with av.open(expected_name) as container:
        frames = list(container.decode(video=0))
        assert PROMPT in "".join(container.metadata.values())
    assert [frame.time for frame in frames] == pytest.approx(np.arange(FRAME_COUNT) / 10)
    assert (
        compute_rms_error(
            compute_luma([load_pixels(frame.to_image()) for frame in frames]), compute_luma(video(*model))
        )
        < 12
    )


def test_without_pyav_only_containers_fail_and_before_rendering(sdcli, wan, monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    flags = (*VIDEO_ARGUMENTS, "-m", wan("t2v")[1])
    outputs = sdcli.expect_success(*flags, "-b", 2, "-o", "a.webp", "--json").json["outputs"]
    assert [(output["path"], output["seed"], output["frames"]) for output in outputs] == [
        ("a_0.webp", 5, 9),
        ("a_1.webp", 6, 9),
    ]
    assert Image.open("a_1.webp").n_frames == FRAME_COUNT
    monkeypatch.delattr(GenerationEngine, "generate_images")
    for extra_flags in ((), ("-o", "a.mp4"), ("-o", "a.webp", "--preview", "proj", "--preview-path", "p.webm")):
        assert "pip install av" in sdcli.expect_failure(*flags, *extra_flags)


def test_single_frame_is_saved_as_an_image(sdcli, wan):
    sdcli.expect_success(*VIDEO_ARGUMENTS, "-m", wan("t2v")[1], "--video-frames", 1, "-o", "a.png")
    assert Image.open("a.png").size == SIZE


def test_frame_count_and_size_are_rounded_with_a_warning(wan, video):
    assert video("-m", wan("ti2v")[1], "--video-frames", 8, "-W", 40).shape == (5, 32, 64, 3)
    warnings = " ".join(video.outcome.json["warnings"])
    assert "8 is rounded down to 5" in warnings and "64x32" in warnings


@pytest.mark.parametrize(
    ("name", "flags", "expected_message"),
    [
        ("t2v", "--video-frames 0", "--video-frames"),
        ("t2v", "--video-frames 99999", "--video-frames"),
        ("t2v", "--video-frames 4093 -W 8192 -H 8192", "does not fit"),
        ("t2v", "-M img_gen", "add -M vid_gen"),
        ("t2v", "-i a.png", "takes no --init-img"),
        ("t2v", "--high-noise-steps 2", "--high-noise-diffusion-model"),
        ("t2v", "--vace-strength 1", "VACE"),
        ("t2v", "--hires", "--hires is for images"),
        ("t2v", "-o a_%d.png -b 2", "one video"),
        ("t2v-a14b", "--sigmas 1,0.5,0 --steps 2 --high-noise-steps 2", "--high-noise-steps"),
        ("i2v", "", "add --init-img"),
        ("i2v", "-i a.png --strength 0.5", "--strength"),
        ("ti2v", "--end-img a.png", "takes no --end-img"),
        ("vace", "--control-video nowhere", "nowhere"),
    ],
)
def test_invalid_flags_are_rejected(sdcli, wan, name, flags, expected_message):
    make_noise_image(1, "a.png")
    assert expected_message in sdcli.expect_failure(*VIDEO_ARGUMENTS, "-m", wan(name)[1], *flags.split())


def test_image_model_rejects_vid_gen(sdcli):
    assert "not videos" in sdcli.expect_failure("-m", "demo", "-M", "vid_gen", *tiny.QUICK_ARGUMENTS)


@pytest.mark.parametrize(
    "flags",
    [
        "sampling-method heun",
        "sampling-method euler_a",
        "slg-scale 2 --high-noise-skip-layers [1] --high-noise-skip-layer-end 1 --high-noise-skip-layer-start 0",
    ],
)
def test_high_noise_flags_act_on_that_experts_steps_alone(wan, video, flags):
    model, flags = ("-m", wan("t2v-a14b")[1]), f"--high-noise-{flags}".split()
    assert compute_rms_error(video(*model, *flags), video(*model)) > 1
    low_noise_only = ("--sigmas", "0.7,0.4,0", "--steps", 2)
    assert np.array_equal(video(*model, *low_noise_only, *flags), video(*model, *low_noise_only))


@pytest.mark.parametrize("name", ["t2v-a14b", "vace"])
def test_teacache_is_fitted_and_then_reuses_steps(wan, video, name):
    flags = ("-m", wan(name)[1], "--steps", 14, "--video-frames", 5)
    exact, cache = video(*flags), ("--cache-mode", "teacache", "--cache-option")
    assert np.array_equal(video(*flags, *cache, "fit=1"), exact)
    fitted = re.findall(r"coefficients=\S+", video.outcome.err)[-1]
    assert 0 < compute_rms_error(video(*flags, *cache, f"{fitted},threshold=0.5"), exact) < exact.std() / 2
    assert re.search(r"teacache reused [1-9]", video.outcome.err)


@pytest.mark.parametrize("name", ["t2v-a14b", "vace", "ti2v"])
def test_previews_are_written_without_changing_the_video(wan, video, name):
    make_noise_image(1, "a.png")
    flags = ("-m", wan(name)[1], *("-i", "a.png") * (name != "t2v-a14b"))
    expected = video(*flags)
    assert np.array_equal(video(*flags, "--preview", "vae", "--preview-path", "p.png"), expected)
    assert np.abs(load_pixels(Path("p.png")) - expected[0]).max() <= 1
    for method, frames in (("vae", FRAME_COUNT), ("proj", 3)):
        assert np.array_equal(video(*flags, "--preview", method, "--preview-path", "p.webp"), expected)
        assert Image.open("p.webp").n_frames == frames


@pytest.mark.parametrize(
    ("name", "inputs", "flags"),
    [
        ("i2v-a14b", "-i guide/1.png --end-img guide/2.png", "--high-noise-steps 1 --high-noise-cfg-scale 2 --fps 8"),
        ("vace", "--control-video guide", "--vace-strength 0.5"),
    ],
)
def test_from_image_on_a_frame_reproduces_the_video(sdcli, wan, video, name, inputs, flags):
    make_noise_image(1, "guide/1.png")
    make_noise_image(2, "guide/2.png")
    input_flags = ("-m", wan(name)[1], *inputs.split())
    expected = video(*input_flags, *flags.split())
    frame = video.outcome.json["outputs"][0]["files"][3]
    assert (
        sdcli.expect_success("--from-image", frame, *input_flags, "-o", "again/%d.png", "--json").json["warnings"] == []
    )
    assert np.array_equal(load_frames("again"), expected)


def test_jobs_give_the_videos_of_single_commands(sdcli, wan, video):
    make_noise_image(1, "a.png")
    make_noise_image(2, "b.png")
    jobs = [{"init-img": "a.png"}, {"init-img": "b.png", "end-img": "a.png", "steps": 4, "seed": 7}]
    lines = [json.dumps(job | {"output": f"job{index}/%d.png"}) for index, job in enumerate(jobs)]
    Path("j.jsonl").write_text("\n".join(lines))
    model = ("-m", wan("i2v-a14b")[1])
    sdcli.expect_success(*VIDEO_ARGUMENTS, *model, "--jobs", "j.jsonl")
    for index, job in enumerate(jobs):
        expected = video(*model, *(argument for key, value in job.items() for argument in (f"--{key}", value)))
        assert np.array_equal(load_frames(f"job{index}"), expected)
    Path("j.jsonl").write_text('{"seed": 1}\n{"seed": 2}')
    sdcli.expect_success(*VIDEO_ARGUMENTS, *model, "-i", "a.png", "--jobs", "j.jsonl", "-o", "clip.webp")
    assert [Image.open(path).n_frames for path in Path().glob("clip*.webp")] == [FRAME_COUNT] * 2


@pytest.mark.parametrize("extension", [".mp4", ".webm", ".avi", ".webp"])
def test_resume_skips_only_videos_that_match_their_jobs(sdcli, wan, extension):
    def run_jobs_and_list_skipped(*prompts):
        Path("jobs.txt").write_text("\n".join(prompts))
        flags = ("-m", wan("t2v")[1], "--jobs", "jobs.txt", "-o", f"clip{extension}", "--resume", "--json")
        lines = sorted(
            map(json.loads, sdcli.expect_success(*VIDEO_ARGUMENTS, *flags).out.splitlines()),
            key=lambda line: line["line"],
        )
        return [bool(line["skipped"]) for line in lines]

    assert run_jobs_and_list_skipped("a cat", "a dog") == [False, False]
    assert run_jobs_and_list_skipped("a cat", "a fox") == [True, False]

import io
import sys
from pathlib import Path

import av
import numpy as np
import pytest
from PIL import Image, ImageSequence

from sdcli.errors import SdcliError
from sdcli.media.video_io import build_video_paths, check_encoder, encode_video
from sdcli.options.flag import list_group_flags
from sdcli.options.video import VideoOptions, VideoSettings

COLORS = [(200, 30, 30), (30, 200, 30), (30, 30, 200), (250, 250, 250), (10, 10, 10)]
FRAMES = [Image.new("RGB", (64, 32), color) for color in COLORS]
TEXT = "a kite over 海\nSteps: 2"


def assert_frames_match(images):
    assert len(images) == len(FRAMES)
    for actual, expected in zip(images, FRAMES, strict=True):
        assert np.abs(np.asarray(actual, int) - np.asarray(expected)).max() <= 4


@pytest.mark.parametrize("name", ["a.avi", "a.MP4", "a.webm"])
def test_container_round_trips_frames_timestamps_and_comment(name):
    check_encoder(Path(name))
    with av.open(io.BytesIO(encode_video(FRAMES, Path(name), 24, TEXT))) as container:
        frames = list(container.decode(video=0))
        assert_frames_match([frame.to_image() for frame in frames])
        assert [frame.time for frame in frames] == pytest.approx([n / 24 for n in range(5)], abs=1e-3)
        assert {key.lower(): text for key, text in container.metadata.items()}["comment"] == TEXT


def test_webp_needs_no_pyav(monkeypatch):
    monkeypatch.setitem(sys.modules, "av", None)
    check_encoder(Path("a.webp"))
    image = Image.open(io.BytesIO(encode_video(FRAMES, Path("a.webp"), 16, TEXT)))
    frames = [frame.convert("RGB") for frame in ImageSequence.Iterator(image)]
    assert_frames_match(frames)
    assert sum(frame.info["duration"] for frame in frames) == 312
    assert TEXT.encode() in image.info["xmp"]
    with pytest.raises(SdcliError, match=r"a\.mp4 needs PyAV; run pip install av, or end -o with \.webp"):
        check_encoder(Path("a.mp4"))


@pytest.mark.parametrize(
    ("template", "frames", "names"),
    [
        ("a.png", 5, ["a.avi"]),
        ("a", 5, ["a.avi"]),
        ("a.webp", 5, ["a.webp"]),
        ("a.mp4", 1, ["a.mp4"]),
        ("a.png", 1, ["a.png"]),
        ("a_%03d.png", 5, ["a_%03d.png"]),
        ("a_%03d.png", 1, ["a_007.png"]),
        ("a.webp", 5, ["a_7.webp", "a_8.webp"]),
    ],
)
def test_video_paths_follow_the_template(template, frames, names):
    assert build_video_paths(template, frames, len(names), 7) == list(map(Path, names))


@pytest.mark.parametrize("template", ["-", "a.gif", "a_%d.mp4", ".mp4", "directory/", "."])
def test_invalid_output_templates_are_rejected(template):
    with pytest.raises(SdcliError, match=r"^-o"):
        build_video_paths(template, 5, 1, 0)


def test_frame_count_is_rounded_down_with_a_warning(caplog):
    assert VideoSettings().apply_options(VideoOptions()) == VideoSettings() and not caplog.records
    video = VideoSettings().apply_options(VideoOptions(video_frames=12, vace_strength=0, moe_boundary=0))
    assert (video.frame_count, video.latent_frames, video.control_strength, video.boundary) == (9, 3, 0, 0)
    assert "12 is rounded down to 9" in caplog.text


def test_high_noise_flags_map_to_sampling_overrides():
    options = VideoOptions(high_noise_steps=2, high_noise_cfg_scale=0, high_noise_sampling_method="heun")
    assert options.high_noise_overrides == {"cfg_scale": 0, "sampling_method": "heun"}
    assert all(flag.name == f"--{field.replace('_', '-')}" for field, flag, _ in list_group_flags(VideoOptions))

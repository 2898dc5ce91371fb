"""Video containers, written by sdcli and by FFmpeg."""

import io
import json
import random
import struct
import subprocess
import sys
from pathlib import Path

import av
import pytest
from PIL import Image

from sdcli.image_metadata import reader
from sdcli.image_metadata.containers import list_entries
from sdcli.image_metadata.generator_formats import read_generation
from sdcli.image_metadata.replay import build_replay_settings
from sdcli.media.video_io import encode_video
from tests.image_metadata.test_comfyui import build_graph
from tests.image_metadata.test_reading import EXPECTED, TEXT, read_report, write_png

FRAMES = [Image.new("RGB", (32, 32), color) for color in ("red", "green", "blue")]
CONTAINERS = {
    "a.avi": ("AVI", "chunk", "ICMT"),
    "a.webm": ("WEBM", "tag", "COMMENT"),
    "a.mkv": ("MATROSKA", "tag", "COMMENT"),
    "a.mp4": ("MP4", "tag", "©cmt"),
    "a.mov": ("MP4", "tag", "©cmt"),
}
KEYED_TAGS = {"movflags": "use_metadata_tags+faststart"}


def write_video(name, tags, options=None):
    with av.open(name, "w", options=options) as container:
        container.metadata.update(tags)
        stream = container.add_stream("libvpx-vp9" if name.endswith(".webm") else "mpeg4", rate=16, width=32, height=32)
        for frame in FRAMES:
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())
    return Path(name)


def parse_video(data):
    listing = list_entries(file := io.BytesIO(data), include_previews=True)
    return listing, read_generation(listing, file)


@pytest.mark.parametrize("name", CONTAINERS)
def test_comment_tag_is_reported_in_sd_cli_layout(sdcli, name):
    report = read_report(sdcli, write_video(name, {"comment": TEXT}))
    format_name, entry_type, tag_name = CONTAINERS[name]
    [entry] = (entry for entry in report["entries"] if entry["name"] == tag_name)
    assert (report["format"], entry["entry_type"], entry["data"]) == (format_name, entry_type, {"text": TEXT})
    assert report["generation"].items() >= EXPECTED.items()
    assert f"{entry_type.title()}: {tag_name}\n" in sdcli.expect_success("-M", "metadata", "--image", name).out


def test_directory_report_lists_structural_entries(sdcli):
    for name in CONTAINERS:
        write_video(name, {"comment": TEXT})
    write_png("b.png")
    reports = read_report(sdcli, ".", "--metadata-all")
    assert [report["format"] for report in reports] == ["AVI", "MATROSKA", "MP4", "MP4", "WEBM", "PNG"]
    assert {"list_type": "movi"} in [entry.get("data") for entry in reports[0]["entries"]]
    assert [entry["name"] for entry in reports[1]["entries"][:2]] == ["0x1A45DFA3", "0x18538067"]
    boxes = [entry["name"] for entry in reports[3]["entries"] if entry["entry_type"] == "box"]
    assert boxes == ["ftyp", "free", "mdat", "moov"]


@pytest.mark.parametrize("name", ["a.avi", "a.webm", "a.mp4", "a.webp"])
def test_sdcli_videos_replay_and_every_truncation_is_detected(name):
    data = encode_video(FRAMES, Path(name), 8, f"{TEXT}, Video frames: 3, FPS: 8, Version: sdcli 1")
    listing, generation = parse_video(data)
    assert listing.parse_error is None
    expected = {"--prompt": EXPECTED["prompt"], "--mode": "vid_gen", "--video-frames": "3", "--fps": "8"}
    assert build_replay_settings(generation).flags.items() >= expected.items()
    # RIFF pads to an even length; the file is complete without the last padding byte.
    end = len(data) - (name == "a.webp" and data.endswith(b"\0"))
    assert [length for length in range(12, end) if not list_entries(io.BytesIO(data[:length])).parse_error] == []
    assert list_entries(io.BytesIO(data[:40].ljust(len(data), b"\0"))).parse_error


@pytest.mark.parametrize(("name", "options"), [("a.avi", None), ("a.mkv", None), ("a.mp4", KEYED_TAGS)])
def test_truncated_video_reports_its_tags_and_fails(sdcli, name, options):
    path = write_video(name, {"comment": TEXT}, options)
    path.write_bytes(path.read_bytes()[:-30])
    result = sdcli("-M", "metadata", "--json", "--image", path)
    assert (result.status, result.json["generation"]["seed"]) == (1, 9)
    assert "truncated" in result.json["error"]["message"]


@pytest.mark.parametrize("name", CONTAINERS)
def test_long_comment_is_read_in_full(name):
    _, generation = parse_video(write_video(name, {"comment": "x" * 70_000 + TEXT}).read_bytes())
    assert (len(generation.prompt), generation.seed) == (70_000 + len(EXPECTED["prompt"]), 9)


@pytest.mark.parametrize(
    ("name", "options"), [("a.webm", {"live": "1"}), ("a.mp4", {"movflags": "frag_keyframe+empty_moov"})]
)
def test_streamed_videos_are_parsed(name, options):
    listing, generation = parse_video(write_video(name, {"comment": TEXT}, options).read_bytes())
    assert (listing.parse_error, generation.seed) == (None, 9)


def test_tags_are_read_after_cluster_of_unknown_size():
    def build_element(hex_id, payload):
        return bytes.fromhex(hex_id) + (0x4000 | len(payload)).to_bytes(2) + payload

    tag = build_element("67c8", build_element("45a3", b"COMMENT") + build_element("4487", TEXT.encode()))
    header = build_element("1a45dfa3", build_element("4282", b"webm"))
    segment_and_cluster = bytes.fromhex("18538067 ff 1f43b675 ff") + build_element("a3", bytes(9))
    listing, generation = parse_video(
        header + segment_and_cluster + build_element("1254c367", build_element("7373", tag))
    )
    assert (listing.format, listing.parse_error, generation.seed) == ("WEBM", None, 9)


@pytest.mark.parametrize(("name", "options"), [("a.mp4", KEYED_TAGS), ("a.mov", KEYED_TAGS), ("a.webm", None)])
@pytest.mark.parametrize(
    "tags",
    [
        {"prompt": json.dumps(build_graph()), "workflow": '{"nodes": []}'},
        {"prompt": json.dumps(json.dumps(build_graph()))},
        {"comment": json.dumps({"prompt": build_graph()})},
        {"comment": json.dumps({"prompt": json.dumps(build_graph()), "workflow": {"nodes": []}})},
    ],
    ids=["SaveVideo", "encoded twice", "VideoHelperSuite", "VideoHelperSuite with a string"],
)
def test_comfyui_graph_is_read_from_video_tags(name, options, tags):
    _, generation = parse_video(write_video(name, tags, options).read_bytes())
    assert (generation.writer, generation.prompt, generation.seed) == ("ComfyUI", "a cat", 7)


def test_comfyui_graph_is_read_from_animated_images(sdcli):
    exif = Image.Exif()
    exif[0x110] = f"prompt:{json.dumps(build_graph())}"
    FRAMES[0].save("a.webp", save_all=True, append_images=FRAMES[1:], exif=exif)
    write_png("a.png", comf=f"prompt\0{json.dumps(build_graph())}".encode())
    assert [report["generation"]["prompt"] for report in read_report(sdcli, ".")] == ["a cat", "a cat"]


@pytest.mark.parametrize(("name", "options", "tag_name"), [("a.mp4", KEYED_TAGS, "dgl"), ("a.webm", None, "DGL")])
def test_dgl_program_is_listed_but_is_not_settings(name, options, tag_name):
    listing, generation = parse_video(write_video(name, {"dgl": TEXT}, options).read_bytes())
    assert generation is None and {"entry_type": "tag", "name": tag_name, "data": {"text": TEXT}} in listing.metadata


def test_from_image_reads_a_video(sdcli):
    write_video("a.mp4", {"comment": TEXT.replace("Steps: 12", "Steps: 1")})
    sdcli.expect_success("--from-image", "a.mp4", "-m", "demo", "-o", "b.png")
    assert read_report(sdcli, "b.png")["generation"].items() >= (EXPECTED | {"steps": 1}).items()


def test_frame_data_is_not_read():
    class CountingFile(io.BytesIO):
        bytes_read = 0

        def read(self, size=-1):
            self.bytes_read += len(data := super().read(size))
            return data

    frame_data = struct.pack(">I4sQ", 1, b"mdat", 16 + (8 << 20)) + bytes(8 << 20)
    file = CountingFile(write_video("a.mp4", {"comment": TEXT}).read_bytes() + frame_data)
    listing = list_entries(file, include_previews=True)
    assert (listing.parse_error, read_generation(listing, file).seed) == (None, 9)
    assert file.bytes_read < 4096


def test_reading_a_video_imports_no_large_library():
    write_video("a.mp4", {"comment": TEXT})
    command = [sys.executable, "-X", "importtime", "-m", "sdcli", "-M", "metadata", "--image", "a.mp4"]
    result = subprocess.run(command, capture_output=True, text=True, check=True)
    modules = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert "sdcli.image_metadata.mp4" in modules and not modules & {"torch", "av", "numpy", "PIL.Image"}


@pytest.mark.parametrize("name", CONTAINERS)
def test_corruption_raises_no_exception_and_headers_are_limited(name, monkeypatch):
    data, rng = write_video(name, {"comment": TEXT}).read_bytes(), random.Random(0)
    offsets = [offset for offset in range(12, len(data)) if any(data[offset : offset + 4])]
    for _ in range(300):
        corrupted = bytearray(data)
        for offset in rng.sample(offsets, 8):
            corrupted[offset] = rng.choice([0, 1, 255, rng.randrange(256)])
        assert parse_video(corrupted)[0].format in ("AVI", "WEBM", "MATROSKA", "MP4")
    monkeypatch.setattr(reader, "MAX_HEADERS", 3)
    assert "more than 3 chunks" in parse_video(data)[0].parse_error

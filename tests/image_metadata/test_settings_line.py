"""The A1111 text layout: field order, shared lines, sd-cli's labels, and the EXIF tags that may contain the text."""

import itertools
import shlex
import struct

import pytest
from PIL import Image

from sdcli.image_metadata import a1111
from sdcli.image_metadata.generator_formats import parse_generation_texts
from sdcli.image_metadata.replay import build_replay_settings
from tests.image_metadata.test_reading import EXPECTED, TEXT, read_report, write_png

FIELDS = ("CFG scale: 6.5", "Seed: 1234", "Steps: 4", "Sampler: Euler a", "Size: 128x64", "Model: m.safetensors")
SD_CLI_TEXT = (
    "a red circle\nNegative prompt: blur\nCFG scale: 6.5, Eta: 1.0, Seed: 1234, Steps: 4, Sampler: Euler a, "
    "Schedule type: Normal, Size: 128x64, Model: m.safetensors, VAE: m.safetensors, Version: stable-diffusion.cpp"
)
DGL_PROGRAM = 'fn main() {\n    let prompt = "a dog\nSteps: 9, Seed: 1";\n}\n'


@pytest.mark.parametrize(
    "layout",
    [
        "a (red:1.2) circle\nNegative prompt: blur, (text:1.1)\n{}",
        "a (red:1.2) circle\nNegative prompt: blur, (text:1.1), {}",
        "a (red:1.2) circle\nNegative prompt: blur, (text:1.1) {}",
        "a (red:1.2) circle Negative prompt: blur, (text:1.1) {}",
        "a (red:1.2) circle\n{}\nNegative prompt: blur, (text:1.1)",
        "a (red:1.2) circle\n{}, Negative prompt: blur, (text:1.1)",
        "a (red:1.2) circle\nNegative prompt: blur, (text:1.1)\n{}\nTemplate: x, Steps: 1, Seed: 2, CFG scale: 3",
    ],
)
def test_settings_are_parsed_in_any_order_and_layout(layout):
    for fields in itertools.permutations(FIELDS):
        generation = a1111.parse_parameters(layout.format(", ".join(fields)))
        assert (generation.prompt, generation.negative_prompt) == ("a (red:1.2) circle", "blur, (text:1.1)"), fields
        assert (generation.cfg_scale, generation.seed, generation.steps, generation.width) == (6.5, 1234, 4, 128), (
            fields
        )
        assert (generation.sampler, generation.model, generation.other) == ("Euler a", "m.safetensors", {}), fields


def test_settings_may_start_with_an_unknown_label():
    generation = a1111.parse_parameters('a cat\nADetailer prompt: "x, Seed: 1", Seed: 3, Steps: 2')
    assert (generation.prompt, generation.seed, generation.other) == ("a cat", 3, {"ADetailer prompt": "x, Seed: 1"})


@pytest.mark.parametrize(
    "negative", ["Seed: 1, blurry", "Model: ugly, bad hands", "Size: huge", "style: anime", "blur, Steps: 9"]
)
@pytest.mark.parametrize("separator", ["\n", ", "])
def test_labels_in_a_negative_prompt_are_not_settings(negative, separator):
    generation = a1111.parse_parameters(
        f"Steps: 7, Seed: 7\nNegative prompt: {negative}{separator}CFG scale: 2, Seed: 3, Steps: 4"
    )
    assert (generation.prompt, generation.negative_prompt, generation.seed, generation.steps) == (
        "Steps: 7, Seed: 7",
        negative,
        3,
        4,
    )


@pytest.mark.parametrize(
    "text", ["Model: Canon, Size: 10x10", "Steps: 3 eggs and flour", "a sign, Seed: 5", "Title: stairs, Steps: 12"]
)
def test_a_caption_is_not_settings(text):
    assert a1111.parse_parameters(text) is None
    generation = a1111.parse_parameters(f"{text}\nNegative prompt: blur")
    assert (generation.prompt, generation.negative_prompt, generation.steps, generation.seed) == (
        text,
        "blur",
        None,
        None,
    )


def test_dgl_program_in_sd_cli_image_is_not_parsed_as_settings(sdcli):
    write_png("a.png", tEXt=f"dgl\0{DGL_PROGRAM}".encode(), iTXt=f"parameters\0\0\0\0\0{SD_CLI_TEXT}".encode())
    Image.new("RGB", (2, 2)).save(
        "a.webp", xmp=f"<x><sdcpp:dgl>{DGL_PROGRAM}</sdcpp:dgl><sdcpp:parameters>{SD_CLI_TEXT}<".encode()
    )
    Image.new("RGB", (2, 2)).save("a.jpg", comment=f"dgl\0{DGL_PROGRAM}\0".encode())
    report = read_report(sdcli, "a.jpg")
    assert (report["generation"], report["entries"][-1]["data"]["label"]) == (None, "dgl")
    Image.new("RGB", (2, 2)).save("a.jpg", comment=f"parameters\0{SD_CLI_TEXT}\0".encode())
    for name in ("a.png", "a.jpg", "a.webp"):
        result = sdcli.expect_success("-M", "metadata", "--metadata-format", "command", "--image", name)
        assert (result.err, shlex.split(result.out)) == (
            "",
            shlex.split(
                "sdcli --model m.safetensors --prompt 'a red circle' --negative-prompt blur --seed 1234 --steps 4 "
                "--cfg-scale 6.5 --width 128 --height 64 --sampling-method euler_a --scheduler discrete"
            ),
        )
    assert parse_generation_texts({"comment": DGL_PROGRAM}) is None


def test_sdcpp_sampler_labels_map_to_flags():
    text = "a\nCFG scale: 1.0, Eta: 0.5, SDCPP Sampler: er_sde, SDCPP Schedule: flux, Size: 64x64, Model: m, VAE: v"
    settings = build_replay_settings(a1111.parse_parameters(f"{text}, Version: stable-diffusion.cpp"))
    assert settings.flags.items() >= {"--sampling-method": "er_sde", "--scheduler": "flux", "--eta": "0.5"}.items()
    assert (settings.files, settings.dropped) == ([("--model", "m"), ("--vae", "v")], [])


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("sdxl-no-negative", ("a lighthouse", None, 3, 4, 7.0, "Euler a", "Normal")),
        ("steps-img2img", ("a lovely cat", "blurry", 42, 10, 7.0, "Euler", "Normal")),
        ("qwen-image-21", ("a lovely cat", None, 42, 2, 1.0, "Euler", "flux")),
    ],
)
def test_sd_cli_images_parse_to_expected_settings(sdcli, shared, name, expected):
    generation = read_report(sdcli, shared / f"goldens-next/{name}.png")["generation"]
    keys = ("prompt", "negative_prompt", "seed", "steps", "cfg_scale", "sampler", "scheduler")
    assert tuple(generation[key] for key in keys) == expected


def build_exif(location, tag, type_code, payload):
    """Return EXIF data with `tag` at `location`: IFD0, IFD1 or a pointer tag. IFD0 also has a camera's comment."""

    def build_ifd(entries, next_offset=0):
        packed_entries = b"".join(struct.pack("<HHII", *entry) for entry in entries)
        return (struct.pack("<H", len(entries)) + packed_entries + struct.pack("<I", next_offset)).ljust(32, b"\0")

    entry = (tag, type_code, len(payload) // (2 if type_code == 3 else 1), 72)
    first_entries = [(0x9286, 2, 4, int.from_bytes(b"cam\0", "little"))]
    if location != "IFD1":
        first_entries.append(entry if location == "IFD0" else (location, 4, 1, 40))
    first_ifd = build_ifd(first_entries, 40 if location == "IFD1" else 0)
    return b"Exif\0\0II*\0\x08\0\0\0" + first_ifd + build_ifd([entry]) + payload


@pytest.mark.parametrize("location", ["IFD0", "IFD1", 0x8769, 0x8825, 0xA005, 0x14A])
@pytest.mark.parametrize(
    ("tag", "type_code", "payload"),
    [
        *((0x9286, code, b"UNICODE\0" + TEXT.encode("utf-16-be")) for code in (1, 2, 3, 6, 7)),
        (0x9286, 2, TEXT.encode() + b"\0"),
        (0x9286, 1, TEXT.encode("utf-16")),
        (0x9286, 7, TEXT.encode("utf-16-le")),
        (0x9C9C, 1, TEXT.encode("utf-16-le") + b"\0\0"),
        (0x10E, 1, TEXT.encode()),
        (0x10E, 2, TEXT.encode()),
    ],
    ids=lambda value: value if isinstance(value, int) else "",
)
def test_exif_comment_is_read_from_any_ifd_and_type(sdcli, location, tag, type_code, payload):
    Image.new("RGB", (2, 2)).save("a.jpg", exif=build_exif(location, tag, type_code, payload))
    assert read_report(sdcli, "a.jpg")["generation"].items() >= EXPECTED.items()

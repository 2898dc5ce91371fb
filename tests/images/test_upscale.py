"""`-M upscale` keeps transparency and generation metadata."""

import json
from itertools import product
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image, PngImagePlugin

from sdcli.image_metadata.containers import list_entries
from sdcli.image_metadata.generator_formats import read_generation
from sdcli.image_metadata.redaction import redact_text
from tests import tiny

A1111 = "a café 猫\nNegative prompt: blurry\nSteps: 20, Sampler: Euler a, CFG scale: 7, Seed: 5, Size: 16x16, Model: sd"
GRAPH = {
    "1": {"class_type": "KSampler", "inputs": {"seed": 5, "steps": 9, "positive": ["2", 0], "negative": ["2", 0]}},
    "2": {"class_type": "CLIPTextEncode", "inputs": {"text": "a fox"}},
}
METADATA_BY_WRITER = {
    "A1111": {"parameters": A1111},
    "ComfyUI": {"prompt": json.dumps(GRAPH), "workflow": json.dumps({"nodes": [{"id": 1}]})},
    "InvokeAI": {"invokeai_metadata": json.dumps({"positive_prompt": "a fox", "seed": 5})},
    "NovelAI": {
        "Software": "NovelAI",
        "Source": "Stable Diffusion 1D44365E",
        "Description": "a fox",
        "Comment": json.dumps({"uc": "blurry", "scale": 5, "seed": 5}),
    },
}


def save_png(texts, name="small.png"):
    chunks = PngImagePlugin.PngInfo()
    for keyword, text in texts.items():
        chunks.add_text(keyword, text)
    Image.new("RGB", (16, 16), "red").save(name, pnginfo=chunks)
    return name


def load_generation(path):
    with open(path, "rb") as file:
        return read_generation(list_entries(file), file)


def make_cutout(hidden_color=(0, 0, 0)):
    image = Image.new("RGBA", (16, 16), (*hidden_color, 0))
    image.paste((255, 0, 0, 255), (4, 4, 12, 12))
    return image


@pytest.fixture
def upscale_arguments(model_zoo):
    return model_zoo("-M", "upscale", "--upscale-model", "x2.pth")


@pytest.fixture
def upscale_file(sdcli, upscale_arguments):
    def run_upscale(source, output="large.png", *flags):
        sdcli.expect_success(*upscale_arguments, "-i", source, "-o", output, *flags)
        return Path(output)

    return run_upscale


@pytest.mark.parametrize("output", ["large.png", "large.webp"])
@pytest.mark.parametrize(("mode", "name"), [("RGBA", "a.png"), ("LA", "a.png"), ("P", "a.png"), ("RGBA", "a.webp")])
def test_alpha_is_upscaled(upscale_file, mode, name, output):
    make_cutout().convert(mode).save(name)
    alpha = np.asarray(Image.open(upscale_file(name, output)).getchannel("A"))
    assert alpha.shape == (32, 32) and not alpha[:7].any() and (alpha[9:23, 9:23] == 255).all()
    assert alpha.mean() == pytest.approx(255 / 4, rel=0.03)


def test_uniform_alpha_is_preserved_by_resizing_and_repeats(upscale_file):
    Image.new("RGBA", (16, 16), (9, 9, 9, 77)).save("a.png")
    image = Image.open(upscale_file("a.png", "large.png", "-W", 10, "--upscale-repeats", 2))
    assert image.getchannel("A").getcolors() == [(40 * 40, 77)]


def test_the_color_of_transparent_pixels_does_not_reach_the_output(upscale_file):
    make_cutout().save("a.png")
    make_cutout((0, 255, 0)).save("b.png")
    assert np.array_equal(Image.open(upscale_file("a.png", "1.png")), Image.open(upscale_file("b.png", "2.png")))


def test_jpeg_output_needs_an_opaque_input(sdcli, upscale_arguments, upscale_file):
    make_cutout().save("a.png")
    assert "-o a.jpg: JPEG cannot store the transparency" in sdcli.expect_failure(
        *upscale_arguments, "-i", "a.png", "-o", "a.jpg"
    )
    Image.new("RGBA", (16, 16), "red").save("opaque.png")
    assert Image.open(upscale_file("opaque.png", "a.jpg")).size == (32, 32)


@pytest.mark.parametrize("name", ["a.gif", "a.webp", "a.png", "a.tiff"])
def test_an_animation_is_rejected(sdcli, upscale_arguments, name):
    first, second = (Image.new("RGB", (8, 8), color) for color in ("red", "blue"))
    first.save(name, save_all=True, append_images=[second])
    assert f"{name} has several frames" in sdcli.expect_failure(*upscale_arguments, "-i", name)


@pytest.mark.parametrize("writer", METADATA_BY_WRITER)
def test_generation_metadata_is_preserved_across_formats(upscale_file, writer):
    path = save_png(METADATA_BY_WRITER[writer])
    expected = load_generation(path)
    assert (expected.writer, expected.seed) == (writer, 5)
    for output in ("1.png", "2.jpg", "3.webp", "4.png"):
        path = upscale_file(path, output, "-W", 16)
        assert load_generation(path) == expected, output


@pytest.mark.parametrize("writer", METADATA_BY_WRITER)
def test_png_chunks_are_copied_verbatim(upscale_file, writer):
    texts = Image.open(upscale_file(save_png(METADATA_BY_WRITER[writer] | {"Author": "alice"}))).text
    assert texts.pop("postprocessing").startswith("Upscaler: x2.pth, Init image: small.png")
    assert texts == METADATA_BY_WRITER[writer]


def test_workflow_round_trips_through_webp(upscale_file):
    texts = Image.open(upscale_file(upscale_file(save_png(METADATA_BY_WRITER["ComfyUI"]), "a.webp"))).text
    assert METADATA_BY_WRITER["ComfyUI"].items() <= texts.items()


@pytest.mark.parametrize("output", ["large.png", "large.jpg", "large.webp"])
def test_an_exif_comment_is_kept_without_camera_tags(upscale_file, output):
    exif, tags = Image.Exif(), ExifTags.Base
    exif.update({tags.Make: "private make", tags.Artist: "private name", tags.Software: "private firmware"})
    exif.get_ifd(ExifTags.IFD.GPSInfo)[ExifTags.GPS.GPSAreaInformation] = b"private location"
    exif.get_ifd(ExifTags.IFD.Exif)[tags.UserComment] = b"UNICODE\0" + A1111.encode("utf-16-be")
    Image.new("RGB", (16, 16)).save("a.jpg", exif=exif)
    path = upscale_file("a.jpg", output)
    assert load_generation(path) == load_generation(save_png(METADATA_BY_WRITER["A1111"]))
    assert b"private" not in path.read_bytes()


def test_a_generation_in_a_second_comment_or_in_xpcomment_is_kept(upscale_file):
    exif, comment = Image.Exif(), A1111.encode()
    exif[ExifTags.Base.XPComment] = f"{A1111}\0".encode("utf-16-le")
    Image.new("RGB", (16, 16)).save("a.jpg", exif=exif)
    segment = b"\xff\xfe" + (len(comment) + 2).to_bytes(2) + comment
    Image.new("RGB", (16, 16)).save("b.jpg", comment="Created with GIMP")
    head, marker, tail = Path("b.jpg").read_bytes().partition(b"\xff\xdb")
    Path("b.jpg").write_bytes(head + segment + marker + tail)
    expected = load_generation(save_png(METADATA_BY_WRITER["A1111"]))
    for name, output in product(("a.jpg", "b.jpg"), ("large.png", "large.webp")):
        assert load_generation(upscale_file(name, output)) == expected


def test_text_hidden_in_alpha_is_kept(upscale_file):
    payload = b"stealth_pnginfo" + (8 * len(A1111.encode())).to_bytes(4) + A1111.encode()
    alpha = 254 + np.resize(np.unpackbits(np.frombuffer(payload, np.uint8)), (48, 48)).T
    Image.fromarray(np.dstack([np.zeros((48, 48, 3), np.uint8), alpha])).save("a.png")
    assert Image.open(upscale_file("a.png")).text["parameters"] == A1111


def test_disable_image_metadata_writes_none(upscale_file):
    assert (
        Image.open(upscale_file(save_png(METADATA_BY_WRITER["ComfyUI"]), "a.png", "--disable-image-metadata")).text
        == {}
    )


def test_metadata_that_exceeds_a_jpeg_segment_fails_before_loading(sdcli, upscale_arguments):
    name = save_png({"workflow": json.dumps({"nodes": ["x" * 70_000]})})
    assert "too long to embed in a JPEG" in sdcli.expect_failure(
        *upscale_arguments, "-i", name, "-o", "a.jpg", "--dry-run"
    )


def test_from_image_reproduces_the_original_generation(sdcli, sd1, upscale_file):
    original = sdcli.render_image("-m", sd1)
    sdcli.expect_success("--from-image", upscale_file(original), "-m", sd1, "-o", "again.png")
    assert Path("again.png").read_bytes() == original.read_bytes()
    assert tiny.QUICK_ARGUMENTS[1] in sdcli.expect_success("-M", "metadata", "--image", "large.png").out


def test_paths_and_user_names_are_removed_except_from_the_prompt(upscale_file):
    loader = {"class_type": "CheckpointLoaderSimple", "inputs": {"ckpt_name": "C:\\Users\\alice b\\sd.ckpt"}}
    texts = {
        "parameters": "a sign, /usr/bin/ls <lora:/home/alice/ink:1>\nSteps: 2, Model: /home/alice/sd, User: alice",
        "prompt": json.dumps(GRAPH | {"3": loader}),
        "dgl": 'var {\n  model_path = "C:\\\\Users\\\\alice\\\\sd.ckpt"\n}',
    }
    path = upscale_file(save_png(texts))
    copied = Image.open(path).text
    assert b"alice" not in path.read_bytes()
    assert copied["parameters"] == "a sign, /usr/bin/ls <lora:ink:1>\nSteps: 2, Model: sd"
    assert json.loads(copied["prompt"])["3"]["inputs"] == {"ckpt_name": "sd.ckpt"}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Model: /a/b c/d.ckpt, VAE: ~alice/v.pt, TE: ../../alice/t", "Model: d.ckpt, VAE: v.pt, TE: t"),
        ("Dir: /home/alice, Seed: 1", "Dir: , Seed: 1"),
        ("\\\\server\\alice\\x.pt file:///home/alice/y.pt", "x.pt y.pt"),
        ('{"a": "{\\"b\\": \\"D:/alice/x\\"}", "created_by": "alice"}', '{"a": "{\\"b\\": \\"x\\"}"}'),
        ('{"/home/alice/x": [1, "/mnt/a,b/y"]}', '{"x": [1, "y"]}'),
    ],
)
def test_redaction_removes_directories(text, expected):
    assert redact_text(text, []) == expected


@pytest.mark.parametrize("text", ["https://example.com/a/b", "and/or 1/2, a / b", "SDXL/model.ckpt", r"\(a\) <b></b>"])
def test_redaction_keeps_text_that_is_not_an_absolute_path(text):
    assert redact_text(text, []) == text

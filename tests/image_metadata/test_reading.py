import gzip
import io
import json
import random
import struct
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image, PngImagePlugin

from sdcli.image_metadata import a1111, comfyui, payloads
from sdcli.image_metadata.generator_formats import parse_generation_texts

TEXT = "café, 猫 🐈\nNegative prompt: blurry\nSteps: 12, Sampler: Euler a, CFG scale: 6.5, Seed: 9, Size: 64x128"
EXPECTED = {
    "prompt": "café, 猫 🐈",
    "negative_prompt": "blurry",
    "steps": 12,
    "cfg_scale": 6.5,
    "seed": 9,
    "height": 128,
}


def write_png(name="a.png", image=None, **chunks):
    info = PngImagePlugin.PngInfo()
    for chunk_type, payload in chunks.items():
        info.add(chunk_type.encode(), payload)
    (image or Image.new("RGB", (2, 2))).save(name, pnginfo=info)
    return name


def build_tiff(byte_order, comment):
    """Return TIFF data whose first IFD points to an Exif IFD with the UserComment `comment`."""
    header = (b"II" if byte_order == "<" else b"MM") + struct.pack(f"{byte_order}HI", 42, 8)
    first_ifd = struct.pack(f"{byte_order}HHHIII", 1, 0x8769, 4, 1, 26, 0)
    return header + first_ifd + struct.pack(f"{byte_order}HHHIII", 1, 0x9286, 7, len(comment), 44, 0) + comment


def read_report(sdcli, name, *flags):
    return sdcli.expect_success("-M", "metadata", "--image", name, "--metadata-format", "json", *flags).json


def test_sample_images_parse_to_expected_settings(sdcli, shared):
    expected = json.loads((shared / "images/expected.json").read_text("utf-8"))
    reports = {
        Path(report["file"]).name: report["generation"] or {} for report in read_report(sdcli, shared / "images")
    }
    assert reports.keys() == expected.keys()
    for name, values in expected.items():
        del values["source"]
        assert {key: reports[name].get(key) for key in values} == values, name


@pytest.mark.parametrize(
    "chunk",
    [
        {"tEXt": b"parameters\0" + TEXT.encode()},
        {"tEXt": b"parameters\0" + TEXT.replace("\n", "\r\n").encode()},
        {"zTXt": b"parameters\0\0" + zlib.compress(TEXT.encode())},
        {"iTXt": b"parameters\0\0\0en\0\0" + TEXT.encode()},
        {"iTXt": b"parameters\0\1\0\0\0" + zlib.compress(TEXT.encode())},
    ],
)
def test_parameters_are_read_from_every_text_chunk_type(sdcli, chunk):
    assert read_report(sdcli, write_png(**chunk))["generation"].items() >= EXPECTED.items()


@pytest.mark.parametrize("name", ["a.jpg", "a.webp", "a.png"])
@pytest.mark.parametrize("byte_order", "<>")
@pytest.mark.parametrize(
    ("byte_order_mark", "encoding"),
    [(byte_order_mark, code) for byte_order_mark in ("", "\ufeff") for code in ("utf-16-be", "utf-16-le", "utf-8")],
)
def test_user_comment_is_decoded_in_every_encoding(sdcli, name, byte_order, byte_order_mark, encoding):
    Image.new("RGB", (2, 2)).save(
        name, exif=b"Exif\0\0" + build_tiff(byte_order, b"UNICODE\0" + (byte_order_mark + TEXT).encode(encoding))
    )
    assert read_report(sdcli, name)["generation"].items() >= EXPECTED.items()


def test_invalid_fields_and_unknown_layouts_parse_to_null(sdcli):
    def parse_text(text):
        report = read_report(sdcli, write_png(tEXt=b"parameters\0" + text.encode()))
        assert report["entries"][0]["data"]["text"] == text
        return report["generation"]

    swarm = parse_text(
        '{"sui_image_params": {"prompt": "a", "negativeprompt": "b", "seed": 3, "steps": "x", "cfgscale": 2}}'
    )
    assert [swarm[key] for key in ("prompt", "negative_prompt", "seed", "steps", "cfg_scale")] == ["a", "b", 3, None, 2]
    assert parse_text("a cat\nSteps: 4, CFG scale: nan")["steps"] == 4
    for unknown_text in (
        "just a caption",
        '{"a": [1, 2',
        '{"prompt":' * 5000 + "1" + "}" * 5000,
        '{"a":' * 99 + "1" + "}" * 99,
    ):
        assert parse_text(unknown_text) is None


def test_sd_cli_jpeg_comment_and_webp_xmp_are_parsed(sdcli):
    Image.new("RGB", (2, 2)).save("a.jpg", comment=b"parameters\0" + TEXT.encode() + b"\0")
    assert read_report(sdcli, "a.jpg")["entries"][-1]["data"] == {"label": "parameters", "text": TEXT}
    Image.new("RGB", (2, 2)).save("a.webp", xmp=f"<x><sdcpp:parameters>{TEXT}&#13;</sdcpp:parameters></x>".encode())
    for name in ("a.jpg", "a.webp"):
        assert read_report(sdcli, name)["generation"].items() >= EXPECTED.items()


@pytest.mark.parametrize("name", ["a.png", "a.webp"])
def test_novelai_settings_are_read_from_alpha_channel(sdcli, name):
    comment = json.dumps({"uc": "blurry", "scale": 5, "seed": 4, "steps": 28})
    data = gzip.compress(json.dumps({"Software": "NovelAI", "Description": "a cat", "Comment": comment}).encode())
    bits = np.unpackbits(np.frombuffer(b"stealth_pngcomp" + (8 * len(data)).to_bytes(4) + data, np.uint8))
    alpha = np.full(48 * 64, 254, np.uint8)
    alpha[: len(bits)] |= bits
    image = Image.new("RGB", (48, 64))
    image.putalpha(Image.fromarray(alpha.reshape(48, 64).T.copy()))
    image.save(name, lossless=True)
    generation = read_report(sdcli, name)["generation"]
    assert (generation["writer"], generation["prompt"], generation["negative_prompt"], generation["seed"]) == (
        "NovelAI",
        "a cat",
        "blurry",
        4,
    )


def test_a1111_parses_values_with_commas_and_prompts_with_labels():
    generation = a1111.parse_parameters(
        'Steps: 1, a list\nSteps: 5, Lora hashes: "a: 1, b: 2", Skip layers: [7, 8, ], Model: x, y, Seed: 3\nA: z'
    )
    assert (generation.prompt, generation.steps, generation.seed, generation.model) == (
        "Steps: 1, a list",
        5,
        3,
        "x, y",
    )
    assert generation.other == {"Lora hashes": "a: 1, b: 2", "Skip layers": "[7, 8, ]"}


@pytest.mark.parametrize(
    ("texts", "writer"),
    [
        (
            {"parameters": '{"Prompt": "a cat", "Negative": "dog", "seed": 5, "software": "RuinedFooocus"}'},
            "RuinedFooocus",
        ),
        ({"comment": '{"prompt": "a cat", "negative_prompt": "dog", "seed": 5, "sharpness": 2}'}, "Fooocus"),
        (
            {"parameters": "long\nSteps: 1, Seed: 5, Raw prompt: a cat, Raw negative prompt: dog, Version: Fooocus v2"},
            "Fooocus",
        ),
        ({"dream": '"a cat [dog]" -s 30 -S 5 -A k_euler'}, "InvokeAI"),
        (
            {"usercomment": json.dumps({"extraMetadata": '{"prompt": "a cat", "negativePrompt": "dog", "seed": 5}'})},
            "Civitai",
        ),
    ],
)
def test_other_generators_are_detected_and_parsed(texts, writer):
    generation = parse_generation_texts(texts)
    assert (generation.writer, generation.prompt, generation.negative_prompt, generation.seed) == (
        writer,
        "a cat",
        "dog",
        5,
    )


def build_node(class_type, **inputs):
    return {"class_type": class_type, "inputs": inputs}


def test_comfyui_reads_first_sampler_and_resolves_linked_values():
    graph = {
        "0": build_node("KSampler", seed=99, steps=1, positive=["8", 0], negative=["8", 0]),  # leads to no saved image
        "1": build_node("SaveImage", images=["2", 0]),
        "2": build_node("KSampler", seed=98, steps=2, positive=["8", 0], negative=["8", 0], latent_image=["3", 0]),
        "3": build_node("SamplerCustomAdvanced", noise=["4", 0], guider=["5", 0], sigmas=["6", 0]),
        "4": build_node("RandomNoise", noise_seed=["11", 0]),
        "5": build_node("CFGGuider", cfg=3.5, positive=["7", 0], negative=["12", 0]),
        "6": build_node("BasicScheduler", steps=25, scheduler="simple"),
        "7": build_node("ConditioningCombine", conditioning_1=["8", 0], conditioning_2=["9", 0]),
        "8": build_node("CLIPTextEncode", text="a cat"),
        "9": build_node("CLIPTextEncode", text=["10", 0]),
        "10": build_node("PrimitiveString", value="a hat"),
        "11": build_node("Seed", seed=7),
        "12": build_node("ConditioningZeroOut", conditioning=["8", 0]),
    }
    generation = comfyui.parse_api_graph(graph)
    assert (generation.prompt, generation.negative_prompt, generation.seed, generation.steps, generation.cfg_scale) == (
        "a cat\na hat",
        None,
        7,
        25,
        3.5,
    )
    graph |= {
        "10": build_node("Loop", value=["10", 0]),
        "11": build_node("Loop", seed=["4", 0]),
        "4": build_node("Noise", noise_seed=["11", 0]),
    }
    assert comfyui.parse_api_graph(graph).seed is None


def test_text_report_matches_sd_cli_layout(sdcli):
    payload = b"note\0a kite"
    report = sdcli.expect_success("-M", "metadata", "--image", write_png(tEXt=payload)).out
    fields = f"  crc: {zlib.crc32(b'tEXt' + payload)}\n  critical: false\n"
    fields += "  data:\n    keyword: note\n    text: a kite\n  length: 11\n"
    assert report == f"File: a.png\nFormat: PNG\n\nChunk: tEXt\n{fields}\n"
    assert sdcli.expect_success("-M", "metadata", "--image", write_png()).out.endswith(
        "PNG\n\nNo metadata entries found.\n"
    )
    assert (
        f"text: {'猫' * 80}...\n"
        in sdcli.expect_success(
            "-M", "metadata", "--metadata-brief", "--image", write_png(tEXt=("k\0" + "猫" * 99).encode())
        ).out
    )
    entries = read_report(sdcli, write_png(prVt=bytes(70)), "--metadata-all", "--metadata-raw")["entries"]
    assert [entry["name"] for entry in entries] == ["IHDR", "prVt", "IDAT", "IEND"]
    assert entries[1]["raw_hex_preview"] == "00 " * 64 + "..."


@pytest.mark.parametrize("output_format", ["text", "json", "command"])
def test_control_characters_are_escaped(sdcli, output_format):
    name = write_png(
        "\x1b[31m.png", tEXt="parameters\0[bold]\x1b]0;x\x07\x9b\u202e\r!\nSteps: 1, \x1b[2J: \x1b".encode()
    )
    result = sdcli.expect_success("-M", "metadata", "--image", name, "--metadata-format", output_format)
    assert "[bold]" in result.out and (result.out + result.err).replace("\n", "").isprintable()


def test_oversized_payload_and_recursive_ifd_are_reported(sdcli):
    oversized_payload = zlib.compress(bytes(payloads.MAX_PAYLOAD_BYTES + 1))
    assert (
        "exceeds 32 MiB"
        in read_report(sdcli, write_png(zTXt=b"k\0\0" + oversized_payload))["entries"][0]["data"]["decompression_error"]
    )
    recursive_exif = b"II" + struct.pack("<HIHHHIII", 42, 8, 1, 0x8769, 4, 1, 8, 8)
    Image.new("RGB", (2, 2)).save("a.png", exif=recursive_exif)
    assert "recursive" in read_report(sdcli, "a.png")["entries"][0]["data"]["warning"]


def test_truncated_file_reports_parsed_entries_and_fails(sdcli):
    path = Path(write_png(tEXt=b"parameters\0" + TEXT.encode()))
    path.write_bytes(path.read_bytes()[:-20])
    result = sdcli("-M", "metadata", "--image", path, "--json")
    assert (
        result.status == 1 and result.json["generation"]["seed"] == 9 and "truncated" in result.json["error"]["message"]
    )


def test_batch_continues_after_invalid_file(sdcli):
    Path("b.png").write_text("not an image")
    result = sdcli("-M", "metadata", "--json", "--image", write_png("a.png"), "b.png", write_png("c.png"))
    assert result.status == 1 and ["error" in report for report in result.json] == [False, True, False]
    assert "not a PNG" in sdcli.expect_failure("-M", "metadata", "--image", "b.png")
    assert "No such file" in sdcli.expect_failure("-M", "metadata", "--image", "absent.png")
    assert "--image" in sdcli.expect_failure("-M", "metadata")


@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "WEBP"])
def test_random_corruption_raises_no_unexpected_error(sdcli, image_format):
    buffer, rng = io.BytesIO(), random.Random(0)
    Image.new("RGB" if image_format == "JPEG" else "RGBA", (8, 8)).save(
        buffer, image_format, exif=b"Exif\0\0" + build_tiff("<", b"UNICODE\0" + TEXT.encode())
    )
    for _ in range(100):
        corrupted = bytearray(buffer.getvalue())
        for _ in range(3):
            corrupted[rng.randrange(min(len(corrupted), 300))] = rng.choice([0, 1, 255, rng.randrange(256)])
        Path("a").write_bytes(corrupted)
        result = sdcli("-M", "metadata", "--image", "a", "--metadata-raw", "--metadata-all")
        assert result.status in (0, 1) and "unexpected" not in result.err


@pytest.mark.parametrize("filler", [" ", ",", ", ", "\n", '"', "a:", "a: ["])
def test_a1111_parses_long_repeated_input(filler):
    assert a1111.parse_parameters("x\nSteps: 1, " + filler * 200_000 + "x").prompt == "x"


def test_truncation_and_checksum_errors_are_detected(sdcli):
    png_data = Path(write_png(tEXt=b"parameters\0" + TEXT.encode())).read_bytes()
    Path("a.png").write_bytes(png_data[: png_data.index(b"Size")])
    assert sdcli("-M", "metadata", "--json", "--image", "a.png").json["generation"]["seed"] == 9
    Path("a.png").write_bytes(png_data.replace(b"Seed: 9", b"Seed: 8"))
    assert "checksum" in read_report(sdcli, "a.png")["entries"][0]["error"]
    Image.new("RGB", (64, 64)).save("a.jpg")
    Path("b.jpg").write_bytes(Path("a.jpg").read_bytes() + b"a trailer")
    Path("c.jpg").write_bytes(Path("a.jpg").read_bytes()[:-9])
    assert [sdcli("-M", "metadata", "--image", name).status for name in ("b.jpg", "c.jpg")] == [0, 1]


def test_comfyui_joins_prompts_and_reports_untraceable_ones():
    graph = {
        "1": build_node("KSampler", steps=1, positive=["2", 0], negative=["9", 0]),
        "2": build_node("CLIPTextEncode", text=["3", 0]),
        "3": build_node("StringConcatenate", string_a="a cat", string_b=["4", 0], delimiter=", "),
        "4": build_node("PrimitiveString", value="a hat"),
    }
    assert comfyui.parse_api_graph(graph).prompt == "a cat, a hat"
    assert "untraced prompt" in comfyui.parse_api_graph(graph | {"3": build_node("AskALanguageModel")}).other

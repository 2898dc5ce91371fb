"""Conformance to the PNG, EXIF and XMP specifications in reading and writing, and the size limits."""

import io
import json
import struct
import zlib
from pathlib import Path
from xml.etree import ElementTree

import pytest
from PIL import Image

from sdcli.errors import InvalidMediaError, OutputError
from sdcli.image_metadata import comfyui, containers, exif, image_formats
from sdcli.image_metadata.containers import list_entries
from sdcli.image_metadata.generator_formats import parse_generation_texts
from sdcli.image_metadata.payloads import BoundedDecompressor
from sdcli.image_metadata.replay import build_replay_settings
from sdcli.image_metadata.texts import extract_texts
from sdcli.media.image_encoding import JPEG_TEXT_BYTES, check_embeddable, encode_image
from sdcli.media.image_io import read_image
from sdcli.options.prompt import parse_prompt
from tests.image_metadata.test_reading import build_node, build_tiff, read_report, write_png


def round_trip_metadata(name, text):
    return list_entries(io.BytesIO(encode_image(Image.new("RGB", (8, 8)), Path(name), text))).metadata


def build_ifd(*tags, trailing_data=b""):
    return (
        b"II*\0\x08\0\0\0"
        + struct.pack("<H", len(tags))
        + b"".join(struct.pack("<HHII", *tag) for tag in tags)
        + trailing_data
    )


def parse_exif(payload):
    return exif.ExifReader(include_previews=False).parse_payload(payload)


@pytest.mark.parametrize(
    ("text", "chunk"), [("café\nb", "tEXt"), ("Ã©", "iTXt"), ("a\tb", "iTXt"), ("\x85", "iTXt"), ("猫", "iTXt")]
)
def test_png_chunk_type_matches_text_character_set(text, chunk):
    [entry] = round_trip_metadata("a.png", text)
    assert (entry["name"], entry["data"]["text"]) == (chunk, text)


@pytest.mark.parametrize("name", ["a.jpg", "a.webp"])
def test_written_exif_uses_standard_types(name):
    [[first_ifd]] = (entry["data"]["ifds"] for entry in round_trip_metadata(name, "a 🐈") if "ifds" in entry["data"])
    version, comment = first_ifd["children"][0]["tags"]
    assert (version["name"], version["type"], version["value"]) == ("ExifVersion", "UNDEFINED", "0232")
    assert (comment["name"], comment["type"], comment["text"]) == ("UserComment", "UNDEFINED", "a 🐈")


def test_written_xmp_is_valid_xml():
    [[description]] = ElementTree.fromstring(round_trip_metadata("a.webp", "<a> & \x1b\r\n")[-1]["data"]["xml"])
    assert (list(description.attrib.values()), description[0].text) == ([""], "<a> & \ufffd\r\n")


def test_jpeg_embeds_text_up_to_size_limit():
    check_embeddable(Path("a.jpg"), text := "a" * (JPEG_TEXT_BYTES // 2))
    assert extract_texts(round_trip_metadata("a.jpg", text))["usercomment"] == text
    with pytest.raises(OutputError, match="too long to embed"):
        check_embeddable(Path("a.jpg"), text + "a")


@pytest.mark.parametrize(
    ("byte_order", "comment"),
    [
        (">", b"UNICODE\0" + "猫と犬".encode("utf-16-be")),
        ("<", b"UNICODE\0" + "猫と犬".encode("utf-16-le")),
        ("<", b"UNICODE\0" + "猫と犬".encode()),
        ("<", b"JIS\0\0\0\0\0" + "猫と犬".encode("iso2022_jp")),
    ],
)
def test_comment_without_ascii_is_decoded(byte_order, comment):
    assert extract_texts([parse_exif(build_tiff(byte_order, comment))]) == {"usercomment": "猫と犬"}


def test_utf_8_tag_is_read_from_ifd_without_next_offset():
    assert extract_texts([parse_exif(build_ifd((0x10E, 129, 4, int.from_bytes("猫".encode(), "little"))))]) == {
        "imagedescription": "猫"
    }


def test_overlapping_exif_values_produce_bounded_output(monkeypatch):
    payload = build_ifd(*[(1, 1, 1000, 8)] * 100, trailing_data=bytes(4))
    assert len(json.dumps(parse_exif(payload))) < 20 * len(payload)
    monkeypatch.setattr(exif, "MAX_LISTED_BYTES", 1500)
    reader = exif.ExifReader(include_previews=False)
    assert reader.parse_payload(payload)["data"]["ifds"][0]["tags"][0]["error"] == "too many numbers to list"
    assert reader.parse_payload(payload)["data"]["warning"] == "too many tags to list"


@pytest.mark.parametrize(
    ("xml", "text"),
    [
        ('<rdf:Description sdcpp:parameters="a &quot;cat&quot;&#10;b"/>', 'a "cat"\nb'),
        ("<rdf:Description sdcpp:parameters='a \"cat\"'/>", 'a "cat"'),
        (f"<sdcpp:parameters>&#{'1' * 5000};</sdcpp:parameters>", f"&#{'1' * 5000};"),
    ],
    ids=["attribute", "single quotes", "no such character"],
)
def test_xmp_attributes_and_character_references_are_decoded(xml, text):
    assert extract_texts([{"data": {"xml": xml}}]) == {"parameters": text}


@pytest.mark.parametrize("name", ["a.png", "a.webp"])
def test_zero_padded_file_reports_invalid_chunk(name):
    data = encode_image(Image.new("RGB", (8, 8)), Path(name), "a")
    parse_error = list_entries(io.BytesIO(data[:12].ljust(len(data) + 16, b"\0"))).parse_error
    assert "chunk header" in parse_error and "is invalid" in parse_error


def test_jpeg_end_marker_is_found_across_read_boundary(monkeypatch):
    data = encode_image(Image.new("RGB", (8, 8)), Path("a.jpg"), None)
    for size in range(4):
        monkeypatch.setattr(image_formats, "SEARCH_BYTES", size)
        assert [list_entries(io.BytesIO(content)).parse_error for content in (data, data[:-1])] == [
            None,
            "the file is truncated",
        ]


def test_entry_count_and_metadata_size_are_limited(sdcli, monkeypatch):
    name = write_png(tEXt=b"k\0" + b"a" * (32 << 20))
    assert "more than 32 MiB" in sdcli("-M", "metadata", "--image", name).err
    monkeypatch.setattr(containers, "MAX_ENTRIES", 2)
    assert "entries" in sdcli("-M", "metadata", "--image", write_png()).err


def test_failed_decompression_counts_toward_limit():
    decompressor, corrupt_data = BoundedDecompressor(), zlib.compress(bytes(20 << 20))[:-4] + b"oops"
    for message in ("incorrect data check", "exceeds 32 MiB"):
        with pytest.raises(ValueError, match=message):
            decompressor.decompress(corrupt_data)


def test_input_image_with_large_workflow_is_accepted():
    assert read_image("-i", write_png(zTXt=b"workflow\0\0" + zlib.compress(b" " * (2 << 20)))).width == 2


def test_input_image_above_side_limit_is_rejected():
    with pytest.raises(InvalidMediaError, match="a side longer than 65535"):
        read_image("-i", write_png(image=Image.new("1", (1, 65536))))


def test_graph_prompt_length_is_bounded():
    graph = {
        "1": build_node("KSampler", steps=1, positive=["2", 1.0], negative=["2", 0]),
        "2": build_node("Combine", **{f"c{index}": [str(index), index] for index in range(4, 100)}),
        "3": build_node("Join", text_a="a" * 60_000, text_b="a" * 60_000),
    } | {str(index): build_node("Encode", text=["3", 0]) for index in range(4, 100)}
    generation = comfyui.parse_api_graph(graph)
    assert generation.prompt is None and len(generation.negative_prompt) <= comfyui.MAX_TEXT


@pytest.mark.parametrize("filler", ["a", "1", "<lora:"])
def test_long_repeated_values_are_parsed(filler):
    repeated_text = filler * 200_000
    assert (
        build_replay_settings(
            parse_generation_texts({"parameters": f"<lora:a:{repeated_text}x>\nSteps: 1, TI hashes: {repeated_text}"})
        ).flags["--steps"]
        == "1"
    )
    assert (
        parse_generation_texts({"parameters": json.dumps({"prompt": "a", "version": repeated_text})}).writer
        == "unknown"
    )


@pytest.mark.parametrize("prompt", ["<lo<lora:x>ra:/elsewhere:1>", "<lora:../a<lora:x>:1>", "a <lora:unclosed"])
def test_removing_a_tag_does_not_create_another(prompt):
    settings = build_replay_settings(
        parse_generation_texts({"parameters": f"{prompt}\nNegative prompt: {prompt}\nSteps: 1"})
    )
    tags = parse_prompt(settings.flags["--prompt"]).loras + parse_prompt(settings.flags["--negative-prompt"]).loras
    assert {tag.name for tag in tags} <= {"x"}
    assert "inside another tag" in settings.dropped_message or "<lora:unclosed" in settings.dropped_message


def test_overlong_prompt_is_rejected_unless_overridden(sdcli):
    name = write_png(tEXt=b"parameters\0" + b"<lora:a:1>" * 2001 + b"\nSteps: 1")
    assert "more than 20,000 characters" in sdcli.expect_failure("-m", "demo", "--from-image", name)
    sdcli.expect_success("-m", "demo", "--from-image", name, "-p", "a cat", "--dry-run")


def test_whitespace_around_prompt_is_replayed(sdcli, sd1):
    name = sdcli.render_image("-m", sd1, "-p", "a cat\n", "-n", " ")
    generation = parse_generation_texts(extract_texts(read_report(sdcli, name)["entries"]))
    assert (generation.prompt, generation.negative_prompt) == ("a cat", None)
    settings = build_replay_settings(generation)
    assert (settings.flags["--prompt"], settings.flags["--negative-prompt"], settings.dropped) == ("a cat\n", " ", [])


def test_apple_double_files_are_skipped(sdcli):
    write_png("a.png")
    Path("._a.png").write_bytes(b"\0\5\x16\7")
    assert len(read_report(sdcli, ".")) == 1

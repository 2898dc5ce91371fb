"""Seeded fuzzing of every parser. An input may be accepted or rejected, but never causes an unexpected error."""

import json
import pickletools
import random
import shutil
import zipfile
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import pytest
import torch

from sdcli.checkpoints.files import read_weights
from sdcli.errors import SdcliError
from sdcli.options.prompt import parse_prompt
from sdcli.options.table import FLAGS
from tests import mutations, tiny
from tests.image_metadata.test_reading import build_node, write_png

TOKENS = (
    *'()[]<>:=,;&x-.\\| \n{}"',
    *("0", "1", "-1", "0.5", "1e999", "nan", "inf", "9" * 400, "\u0661", "\u00e9", "BREAK", "<lora:", "|high_noise|"),
    *("cuda0", "cpu", "ram", "te", "disk", "q8_0", "threshold", "coefficients", "guidance_schedule", "text_length"),
)


def generate_random_texts(count):
    rng = random.Random(0)
    return ["".join(rng.choices(TOKENS, k=rng.randrange(7))) for _ in range(count)]


def corrupt_bytes(data, rng, span):
    """Return `data` with up to three of its first `span` bytes overwritten, and sometimes truncated."""
    data = bytearray(data)
    for _ in range(rng.randint(1, 3)):
        offset = rng.randrange(min(span, len(data)))
        data[offset] = rng.choice((0, 255, rng.randrange(256), *b'0123456789-"[{,'))
    return data[: rng.randrange(len(data))] if rng.random() < 0.1 else data


def assert_no_unexpected_error(result):
    assert result.status in (0, 1) and "unexpected" not in result.err.replace("unexpected end", ""), result.err


def test_flag_and_prompt_parsers_raise_only_value_error():
    parsers = [parse_prompt, *(flag.parse_value for flag in FLAGS.values() if flag.parser is not str)]
    for text in generate_random_texts(1500):
        for parse in parsers:
            with suppress(ValueError):
                parse(text)
    assert len(parsers) > 50


@pytest.mark.parametrize("name", ["model.safetensors", "model.gguf", "model.ckpt"])
def test_corrupt_model_headers_are_handled(sdcli, sd1, name):
    if name.endswith("ckpt"):
        tiny.write_modified_copy(sd1, Path(name), lambda _: None, torch.save)
    else:
        sdcli.expect_success("-M", "convert", "-m", sd1, "--type", "q8_0" if "gguf" in name else "f8_e4m3", "-o", name)
    rng, original = random.Random(0), Path(name).read_bytes()
    for _ in range(25):
        Path(name).write_bytes(corrupt_bytes(original, rng, rng.choice((64, 2000, 40_000))))
        assert_no_unexpected_error(sdcli("-m", name, "--dry-run"))
        assert_no_unexpected_error(sdcli("-M", "inspect", "-m", name))


def test_corrupt_config_files_are_handled(sdcli, sd1):
    rng, original = random.Random(0), tiny.get_sidecar_path(sd1).read_bytes()
    shutil.copy(sd1, "model.safetensors")
    for _ in range(30):
        Path("model.config.json").write_bytes(corrupt_bytes(original, rng, len(original)))
        assert_no_unexpected_error(sdcli("-m", "model.safetensors", "--dry-run"))


@pytest.mark.parametrize("extension", ["png", "jpg", "webp"])
def test_corrupt_images_are_handled(sdcli, sd1, extension):
    sdcli.expect_success(
        "-m", sd1, *tiny.QUICK_ARGUMENTS, "--hires", "--hires-steps", 1, "-o", name := f"a.{extension}"
    )
    rng, original = random.Random(0), Path(name).read_bytes()
    for _ in range(30):
        Path(name).write_bytes(corrupt_bytes(original, rng, rng.choice((700, len(original)))))
        assert_no_unexpected_error(sdcli("-M", "metadata", "--metadata-all", "--image", name))
        assert_no_unexpected_error(sdcli("-m", sd1, "--dry-run", rng.choice(("--from-image", "-i")), name))


def test_corrupt_job_lines_fail_as_jobs(sdcli, sd1):
    line = b'{"prompt": "a (cat:1.2)", "seed": 7, "width": 64, "sigmas": "9,1,0", "hires": true, "hires-scale": 1.5}'
    rng = random.Random(0)
    Path("jobs.jsonl").write_bytes(
        b"\n".join(bytes(b & 127 or 32 for b in corrupt_bytes(line, rng, len(line))) for _ in range(200))
    )
    assert_no_unexpected_error(result := sdcli("-m", sd1, "--dry-run", "--jobs", "jobs.jsonl"))
    assert "jobs failed" in result.err


def test_job_count_and_nesting_limits_are_enforced(sdcli):
    Path("jobs.txt").write_text("a\n" * 100_001)
    assert "more than 100,000 jobs" in sdcli.expect_failure("-m", "demo", "--jobs", "jobs.txt")
    Path("jobs.jsonl").write_text('{"prompt": ' + "[" * 100_000)
    assert "levels of nesting" in sdcli("-m", "demo", "--jobs", "jobs.jsonl", "--dry-run").err


def test_edge_case_values_in_jobs_and_presets_are_handled(sdcli, sd1):
    rng, flags = random.Random(0), {"prompt": "a", "seed": 7, "width": 64, "sigmas": "9,1,0", "hires-scale": 1.5}
    Path("jobs.jsonl").write_text("\n".join(json.dumps(mutations.mutate_json(flags, rng)) for _ in range(200)))
    assert_no_unexpected_error(sdcli("-m", sd1, "--dry-run", "--jobs", "jobs.jsonl"))
    for _ in range(30):
        lines = (f"{key} = {json.dumps(value).lower()}" for key, value in mutations.mutate_json(flags, rng).items())
        Path("preset.toml").write_text("\n".join(lines))
        assert_no_unexpected_error(sdcli("-m", sd1, "--dry-run", "--preset", "preset.toml"))


def test_edge_case_values_in_config_files_are_handled(sdcli, sd1):
    rng, schedule = random.Random(0), {"beta_start": 0.001, "beta_end": 0.012, "prediction_type": "epsilon"}
    shutil.copy(sd1, "model.safetensors")
    for _ in range(30):
        Path("model.config.json").write_text(
            json.dumps(mutations.mutate_json(tiny.SETTINGS | {"scheduler": schedule}, rng))
        )
        assert_no_unexpected_error(sdcli("-m", "model.safetensors", "--dry-run"))


def test_mutated_tensors_in_a_valid_file_are_handled(sdcli, sd1):
    rng, header, path = random.Random(0), mutations.read_safetensors_header(sd1), Path("model.safetensors")
    shutil.copy(tiny.get_sidecar_path(sd1), tiny.get_sidecar_path(path))
    for _ in range(25):
        mutations.write_mutated_safetensors(path, header, rng)
        assert_no_unexpected_error(sdcli("-m", path, "--dry-run"))
        assert_no_unexpected_error(sdcli("-M", "inspect", "-m", path))


def test_mutated_pickle_opcodes_load_or_raise_sdcli_error():
    rng, path, tensor_counts = random.Random(0), Path("a.pt"), set()
    torch.save({"state_dict": torch.nn.Linear(2, 2).state_dict(), "epoch": [1, Path()]}, path)
    with zipfile.ZipFile(path) as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    pickle_bytes = members["a/data.pkl"]
    instructions = [
        pickle_bytes[i:j] for i, j in pairwise([*(offset for _, _, offset in pickletools.genops(pickle_bytes)), None])
    ]
    for _ in range(300):
        with zipfile.ZipFile(path, "w") as archive:
            for name, data in (
                members | {"a/data.pkl": b"".join(mutations.mutate_sequence(instructions, rng))}
            ).items():
                archive.writestr(name, data)
        try:
            tensor_counts.add(len(read_weights(path).tensors))
        except SdcliError:
            tensor_counts.add(None)
    assert {None, 2} <= tensor_counts <= {None, 0, 1, 2}


RECORDS = {
    "ComfyUI": {
        "1": build_node("KSampler", seed=["4", 0], steps=2, positive=["2", 0], negative=["2", 1], model=["5", 0]),
        "2": build_node("ControlNetApplyAdvanced", positive=["3", 0], negative=["3", 0]),
        "3": build_node("CLIPTextEncode", text=["4", 0], clip=["5", 1]),
        "4": build_node("StringConcatenate", string_a="a", string_b="<lora:b:1>", delimiter=" "),
        "5": build_node("Loader", ckpt_name="a.safetensors", lora_name="b", stop_at_clip_layer=-2),
    },
    "InvokeAI": {"app_id": "a", "image": {"prompt": [{"prompt": "a [b]"}], "seed": 1}, "model": {"name": "a"}},
    "Fooocus": {"prompt": "a", "resolution": "(64, 64)", "sampler": "euler", "version": "Fooocus v2", "RNG": "cpu"},
}


@pytest.mark.parametrize("writer", RECORDS)
def test_edge_case_values_in_image_metadata_are_handled(sdcli, writer):
    rng = random.Random(0)
    for index in range(150):
        write_png(
            f"{index}.png", tEXt=b"prompt\0" + json.dumps(mutations.mutate_json(RECORDS[writer], rng, 4)).encode()
        )
    for output_format in ("text", "command", "json"):
        assert_no_unexpected_error(
            result := sdcli("-M", "metadata", "--image", ".", "--metadata-format", output_format)
        )
    assert len(result.json) == 150 and writer in result.out

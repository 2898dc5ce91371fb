"""Values as users type them: other letter cases, other programs' names, `~`, and several presets."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
from PIL import Image

from dev.compare import compute_psnr
from sdcli.options.table import FLAGS, convert_mapping, parse_request
from tests import tiny
from tests.generation.common import DEMO_ARGUMENTS, parse_records, write_demo_lora, write_jobs
from tests.input_images import write_test_image


@pytest.mark.parametrize("field", [field for field, flag in FLAGS.items() if flag.choices])
def test_choices_are_case_insensitive(field):
    flag = FLAGS[field]
    for choice in flag.choices:
        assert flag.parse_value(choice.upper()) == flag.parse_value(choice.lower()) == flag.parse_value(choice)


@pytest.mark.parametrize(
    ("arguments", "expected_sampler", "expected_scheduler"),
    [
        (["--sampling-method", "Euler"], "euler", None),
        (["--sampling-method", "Euler a"], "euler_a", None),
        (["--sampling-method", "dpmpp_2m"], "dpm++2m", None),
        (["--sampling-method", "euler_ancestral", "--scheduler", "SGM Uniform"], "euler_a", "sgm_uniform"),
        (["--sampling-method", "DPM++ 2M Karras"], "dpm++2m", "karras"),
        (["--scheduler", "beta", "--sampling-method", "DPM++ 2M Karras"], "dpm++2m", "beta"),
        (["--sampling-method", "auto", "--scheduler", "Automatic"], None, None),
    ],
)
def test_sampler_names_of_other_programs_are_accepted(arguments, expected_sampler, expected_scheduler):
    from_job = parse_request(convert_mapping(dict(zip(arguments[::2], arguments[1::2], strict=True))))
    for request in (tiny.build_request(arguments), from_job):
        assert (request.sampling.sampling_method, request.sampling.scheduler) == (expected_sampler, expected_scheduler)


def test_other_spellings_render_and_replay_the_same_image(sdcli):
    write_demo_lora("ink.safetensors", 1)
    canonical_flags = (
        "--type",
        "q8_0",
        "--sampling-method",
        "dpm++2m",
        "--scheduler",
        "karras",
        "-p",
        "a <lora:ink:1>",
    )
    sdcli.expect_success(*DEMO_ARGUMENTS, *canonical_flags, "--steps", 3, "-o", "expected.png")
    alias_flags = ("--type", "Q8_0", "--sampling-method", "DPM++ 2M Karras", "-p", "a <lora:ink>")
    sdcli.expect_success(*DEMO_ARGUMENTS, *alias_flags, "--steps", 3, "-o", "a.png")
    sdcli.expect_success("--from-image", "a.png", "-o", "b.png")
    assert (
        compute_psnr(Path("a.png"), Path("expected.png"))
        == compute_psnr(Path("b.png"), Path("expected.png"))
        == float("inf")
    )
    assert tiny.build_request(["--type", "q4_k"]).models.type == "q4_K"
    assert "dpm++2m" in sdcli.expect_failure(*DEMO_ARGUMENTS, "--sampling-method", "uni_pc")


def test_tilde_is_the_home_directory_in_flags_presets_and_jobs(sdcli, tmp_path, monkeypatch):
    (home := tmp_path / "home").mkdir()
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(home))
    write_test_image(home / "in.png", 64, 64)
    (home / "preset.toml").write_text('init-img = "~/in.png"\noutput = "~/preset.png"')
    write_jobs(home / "jobs.jsonl", {"init-img": "~/in.png", "output": "~/job.png"})
    for arguments in ("--output=~/flag.png", "--preset=~/preset.toml", "--jobs=~/jobs.jsonl"):
        sdcli.expect_success(*DEMO_ARGUMENTS, arguments)
    assert {path.name for path in home.glob("*.png")} == {"in.png", "flag.png", "preset.png", "job.png"}
    assert not list(Path().iterdir())


def test_presets_apply_in_order_below_the_command_line(sdcli):
    Path("first.toml").write_text('model = "demo"\nwidth = 128\nheight = 128\nseed = 1\nsteps = 1')
    Path("second.toml").write_text("height = 64\nseed = 2")
    [output] = sdcli.expect_success("-s", 3, "--preset", "first.toml", "--preset", "second.toml", "--json").json[
        "outputs"
    ]
    assert (output["width"], output["height"], output["seed"]) == (128, 64, 3)


def test_json_lines_on_stdin_are_jobs():
    lines = ['{ "prompt": "a circle", "seed": 7 }', "{red|blue} square", '{"prompt": "a", "seed": }', "a triangle"]
    command = [sys.executable, "-m", "sdcli", *map(str, DEMO_ARGUMENTS), "--jobs", "-", "-o", "%d.png", "--json"]
    process = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True)
    records = sorted(map(json.loads, process.stdout.splitlines()), key=lambda record: record["line"])
    assert process.returncode == 1 and ["error" in record for record in records] == [False, False, True, False]
    assert records[0]["outputs"][0]["seed"] == 7
    for name, expected_prompt in (("0.png", "a circle"), ("1.png", lines[1]), ("3.png", "a triangle")):
        with Image.open(name) as image:
            assert image.text["parameters"].partition("\n")[0] == expected_prompt


@pytest.mark.parametrize("line", ['{ "prompt": "a" }', "{'prompt': 'a'}", '[{"prompt": "a"}]', "{}"])
def test_json_in_a_text_file_is_never_a_prompt(sdcli, line):
    result = sdcli(*DEMO_ARGUMENTS, "--jobs", write_jobs("jobs.txt", "a circle", line), "--json")
    assert ".jsonl" in parse_records(result)[1]["error"]["message"]


@pytest.mark.parametrize("arguments", ["-M metadata --image a.png", "-M inspect -m demo"])
def test_output_flag_is_an_error_in_modes_that_print(sdcli, arguments):
    write_test_image("a.png", 8, 8)
    assert "redirect stdout" in sdcli.expect_failure(*arguments.split(), "-o", "report.txt")

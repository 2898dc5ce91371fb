import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

from dev.compare import compute_psnr
from sdcli.engine.executor import Stage
from sdcli.networks.clip.model import ClipTextModel
from sdcli.networks.unet.model import UNet
from tests import tiny
from tests.generation.common import parse_records, write_jobs

IDENTICAL_PSNR = float("inf")
JOBS = [
    {"prompt": "a cat"},
    {"prompt": "a dog", "negative-prompt": "blurry", "seed": 7, "width": 128, "clip_skip": 3},
    {"--prompt": "a cat", "cfg-scale": 1, "batch-count": 2, "sampling-method": "euler"},
    {"prompt": "a cat", "steps": 3, "output": "own/name.png"},
]


def record_calls(monkeypatch, owner, name):
    original, calls = getattr(owner, name), []
    monkeypatch.setattr(
        owner, name, lambda self, *arguments, **options: calls.append(self) or original(self, *arguments, **options)
    )
    return calls


@pytest.mark.parametrize(
    "flags", [(), ("--params-backend", "disk"), ("--vae-tiling", "--vae-relative-tile-size", 0.5)], ids=str
)
def test_jobs_match_the_pixels_of_single_commands(sdcli, sdxl, flags):
    shared = ("-m", sdxl, *flags)
    outcome = sdcli.expect_success(
        *shared, *tiny.QUICK_ARGUMENTS, "--jobs", write_jobs("j.jsonl", *JOBS), "-o", "%02d.png", "--json"
    )
    outputs = [record["outputs"] for record in parse_records(outcome)]
    assert [[output["path"] for output in job] for job in outputs] == [
        ["00.png"],
        ["01.png"],
        ["02.png", "03.png"],
        ["own/name.png"],
    ]
    for job, job_outputs in zip(JOBS, outputs, strict=True):
        job_arguments = [
            argument for key, value in job.items() for argument in ("--" + key.lstrip("-").replace("_", "-"), value)
        ]
        for output in job_outputs:
            assert (
                compute_psnr(
                    Path(output["path"]), sdcli.render_image(*shared, *job_arguments, "-b", 1, "-s", output["seed"])
                )
                == IDENTICAL_PSNR
            )


def test_jobs_load_each_stage_once_and_encode_each_prompt_once(sdcli, sd1, monkeypatch):
    loads, encodings = (
        record_calls(monkeypatch, Stage, "_load_network"),
        record_calls(monkeypatch, ClipTextModel, "__call__"),
    )
    outcome = sdcli.expect_success(
        "-m", sd1, *tiny.QUICK_ARGUMENTS, "--jobs", write_jobs("j.txt", *["a cat", "a dog"] * 3), "-o", "a.png"
    )
    assert [stage.name for stage in loads] == ["te", "diffusion", "vae"] and len(encodings) == 3
    assert outcome.out.endswith("6/6 images saved\n") and Path("a_5.png").exists()


def test_job_file_ignores_bom_crlf_and_blank_lines(sdcli, sd1):
    Path("messy.txt").write_bytes(b"\xef\xbb\xbfa cat\r\n\r\n  \r\na dog")
    for name in ("messy.txt", write_jobs("clean.txt", "a cat", "a dog")):
        sdcli.expect_success("-m", sd1, *tiny.QUICK_ARGUMENTS, "--jobs", name, "-o", f"{name}.png")
    assert all(
        Path(f"messy.txt_{index}.png").read_bytes() == Path(f"clean.txt_{index}.png").read_bytes() for index in range(2)
    )


def test_failed_jobs_are_reported_by_line_and_others_continue(sdcli, sd1, monkeypatch):
    forward = UNet.__call__
    monkeypatch.setattr(
        UNet,
        "__call__",
        lambda self, x, *arguments, **options: forward(
            self, x * (float("nan") if x.shape[2] == 24 else 1), *arguments, **options
        ),
    )
    invalid_jobs = {
        "not JSON": "{oops",
        "an object": "[1]",
        "did you mean 'prompt'": {"promt": "a"},
        "--steps": {"steps": 0},
        "shared by all jobs": {"model": "demo"},
        "already the output of line 1": {"output": "a_0.png"},
        "NUL": {"output": "q\0.png"},
        "an input of line 1": {"output": "j.png"},
        "true or false": {"disable-image-metadata": "no"},
        "does not fit": {"width": 8192, "height": 8192},
        "NaN": {"width": 192},
    }
    name = write_jobs(
        "j.jsonl", {"prompt-file": write_jobs("j.png", "a cat"), "seed": 7.0}, "", *invalid_jobs.values(), {}
    )
    outcome = sdcli("-m", sd1, *tiny.QUICK_ARGUMENTS, "--jobs", name, "-o", "a.png", "--json", "--max-ram", 1)
    first, *failures, last = parse_records(outcome)
    assert outcome.status == 1 and first["outputs"] and last["outputs"][0]["path"] == "a_12.png"
    for line, (expected_message, record) in enumerate(zip(invalid_jobs, failures, strict=True), start=3):
        assert expected_message in record["error"]["message"] and f"line {line}: " in outcome.err
    assert sorted(os.listdir()) == ["a_0.png", "a_12.png", "j.jsonl", "j.png"]


def test_interruption_keeps_finished_images_and_resume_generates_the_rest(sdcli, sd1, monkeypatch):
    command = ("-m", sd1, *tiny.QUICK_ARGUMENTS, "--jobs", write_jobs("j.txt", *"abcde"), "-o", "a.png", "--json")
    with monkeypatch.context() as patch:
        forward, calls = UNet.__call__, iter(range(6))
        patch.setattr(
            UNet,
            "__call__",
            lambda *arguments, **options: forward(*arguments, **options) if next(calls, -1) >= 0 else raise_interrupt(),
        )
        assert sdcli(*command).status == 130
    assert len(list(Path().glob("*.png"))) == 3
    Path("a_1.png").write_bytes(Path("a_1.png").read_bytes()[:-30])
    write_jobs("j.txt", "a", "b", "changed", "d", "e")
    assert [bool(record["skipped"]) for record in parse_records(sdcli.expect_success(*command, "--resume"))] == [
        True
    ] + [False] * 4
    assert all(record["skipped"] for record in parse_records(sdcli.expect_success(*command, "--resume")))


def test_resume_ignores_the_trailing_newline_of_a_prompt_file(sdcli, sd1):
    command = (
        "-m",
        sd1,
        *tiny.QUICK_ARGUMENTS,
        "--jobs",
        write_jobs("j.txt", "a cat"),
        "-o",
        "a.png",
        "--resume",
        "--json",
    )
    sdcli.expect_success(*command, "-n", "blurry")
    Path("negative.txt").write_text("blurry\n")
    [record] = parse_records(sdcli.expect_success(*command, "--negative-prompt-file", "negative.txt"))
    assert record["skipped"]


def test_resume_regenerates_the_output_of_different_flags(sdcli, sd1, sdxl):
    def is_skipped(*flags):
        [record] = parse_records(
            sdcli.expect_success(
                "-m", sd1, *tiny.QUICK_ARGUMENTS, "--jobs", "j.jsonl", "-o", "a.jpg", "--resume", "--json", *flags
            )
        )
        return bool(record["skipped"])

    write_jobs("j.jsonl", {})
    for flags in [
        (),
        ("-m", sdxl),
        ("--rng", "cpu"),
        ("--eta", 0.5),
        ("--prediction", "v"),
        ("--disable-image-metadata",),
        (),
    ]:
        assert not is_skipped(*flags) and is_skipped(*flags)
    assert is_skipped("-s", -1)
    write_jobs("j.jsonl", {"seed": 5})
    assert not is_skipped("-s", -1)


def raise_interrupt():
    raise KeyboardInterrupt


def test_invalid_job_files_are_rejected(sdcli):
    assert "no jobs" in sdcli.expect_failure("-m", "demo", "--jobs", write_jobs("j.txt", " "))
    assert ".jsonl" in sdcli.expect_failure("-m", "demo", "--jobs", write_jobs("j.txt", {"prompt": "a"}))
    assert "more than once" in sdcli.expect_failure("-m", "demo", "--jobs", "j.txt", "--jobs", "j.txt")
    assert "torchrun" in sdcli.expect_failure("--rpc-servers", "a:1")


def test_jobs_are_read_from_stdin():
    command = [sys.executable, "-m", "sdcli", "-m", "demo", "--steps", "1", "--jobs", "-", "-o", "a.png"]
    assert subprocess.run(command, input=b"a circle\na square\n").returncode == 0
    assert sorted(os.listdir()) == ["a_0.png", "a_1.png"]


def test_resume_completes_a_distributed_run_after_a_worker_is_killed(sdcli):
    arguments = [
        "-m",
        "demo",
        "--backend",
        "cpu",
        "--jobs",
        write_jobs("j.jsonl", *({"prompt": "a circle", "seed": index} for index in range(12))),
    ]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*torchrun, f"--master-port={find_free_port()}", "-m", "sdcli", *arguments, "-o", "two/%d.png"]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as launcher:
        while not Path("two/1.png").exists():
            assert launcher.poll() is None
            time.sleep(0.02)
        psutil.Process(launcher.pid).children()[-1].kill()
    assert launcher.returncode != 0 and len(list(Path("two").glob("*.png"))) < 12
    process = subprocess.run([*command, "--resume"], capture_output=True, text=True)
    assert process.returncode == 0 and "already there" in process.stdout, process.stderr
    sdcli.expect_success(*arguments, "-o", "one/%d.png")
    assert sorted(path.name for path in Path("two").glob("[!.]*")) == sorted(os.listdir("one"))
    assert all(compute_psnr(path, "two" / Path(path.name)) == IDENTICAL_PSNR for path in Path("one").iterdir())


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def test_job_cannot_overwrite_the_input_image_of_another(sdcli, sd1):
    original_bytes = (photo := sdcli.render_image("-m", sd1)).read_bytes()
    Path("jobs.jsonl").write_text(f'{{"output": "{photo}", "seed": 9}}\n{{"init-img": "{photo}"}}')
    outcome = sdcli("-m", sd1, *tiny.QUICK_ARGUMENTS, "--jobs", "jobs.jsonl")
    assert outcome.status == 1 and "an input of line 2" in outcome.err and photo.read_bytes() == original_bytes

"""`--resume` and `--from-image` trust an output only while everything that determined it is unchanged."""

import json
import re
from pathlib import Path

import pytest
from PIL import Image, PngImagePlugin
from safetensors.torch import save_file

from dev import synth
from dev.compare import compute_psnr
from sdcli.checkpoints import hashes
from sdcli.networks.esrgan.config import EsrganConfig
from tests.families.wan.common import VIDEO_ARGUMENTS
from tests.families.wan.conftest import wan  # noqa: F401
from tests.generation.common import (
    DEMO_ARGUMENTS,
    parse_records,
    write_demo_copy,
    write_demo_embedding,
    write_demo_lora,
    write_jobs,
)
from tests.input_images import write_test_image

IDENTICAL_PSNR = float("inf")
ALL_FILES = (
    *(*DEMO_ARGUMENTS, "-m", "model.safetensors", "--vae", "vae.safetensors", "--embd-dir", "."),
    *("-p", "a red circle, pet <lora:ink:1>", "-i", "photo.png"),
)


def change_configuration():
    settings = json.loads(Path("model.config.json").read_text())
    settings.setdefault("vae", {})["scaling_factor"] = 0.5
    Path("model.config.json").write_text(json.dumps(settings))


# By file name: how to change it, and the flags that choose it explicitly.
CHANGES = {
    "model.safetensors": (lambda: write_demo_copy("model.safetensors", 0.5), ("-m", "model.safetensors")),
    "model.config.json": (change_configuration, ("-m", "model.safetensors")),
    "vae.safetensors": (lambda: write_demo_copy("vae.safetensors", 0.5), ("--vae", "vae.safetensors")),
    "ink.safetensors": (lambda: write_demo_lora("ink.safetensors", 2), ("-p", "a red circle, pet <lora:ink:1>")),
    "pet.safetensors": (lambda: write_demo_embedding("pet.safetensors", 2), ("-p", "a red circle, pet <lora:ink:1>")),
    "photo.png": (lambda: Image.new("RGB", (64, 64), "red").save("photo.png"), ("-i", "photo.png")),
}


@pytest.fixture
def input_files():
    write_demo_copy("model.safetensors")
    write_demo_copy("vae.safetensors")
    write_demo_lora("ink.safetensors", 1)
    write_demo_embedding("pet.safetensors", 1)
    write_test_image("photo.png", 64, 64)


@pytest.fixture(params=["small", "large"])
def file_size(request, monkeypatch):
    """A large file's full hash may not be ready when the image is written."""
    if request.param == "large":
        monkeypatch.setattr(hashes, "MAX_SYNCHRONOUS_BYTES", 0)
        monkeypatch.setattr(hashes.FileHash, "_compute_in_background", lambda self: None)


def is_skipped(sdcli, *arguments):
    jobs = write_jobs("j.jsonl", {})
    [record] = parse_records(sdcli.expect_success(*arguments, "--jobs", jobs, "--resume", "--json"))
    assert bool(record["skipped"]) != bool(record["outputs"])
    return bool(record["skipped"])


def remove_fingerprint(path):
    """Rewrite the parameters of `path` as version 0.1.0 wrote them."""
    with Image.open(path) as image:
        text = re.sub(r"File hashes: .*", "Version: sdcli 0.1.0", image.text["parameters"])
        chunks = PngImagePlugin.PngInfo()
        chunks.add_text("parameters", text.replace("Mask composite: off, ", ""))
        image.save(path, pnginfo=chunks)


@pytest.mark.usefixtures("input_files", "file_size")
@pytest.mark.parametrize("metadata_flags", [(), ("--disable-image-metadata",)], ids=["metadata", "no metadata"])
def test_resume_regenerates_after_any_file_changes_under_its_name(sdcli, metadata_flags):
    command = (*ALL_FILES, *metadata_flags, "-o", "a.png")
    assert not is_skipped(sdcli, *command)
    for name, (change_file, _) in CHANGES.items():
        assert is_skipped(sdcli, *command)
        change_file()
        assert not is_skipped(sdcli, *command), name


@pytest.mark.parametrize("metadata_flags", [(), ("--disable-image-metadata",)], ids=["metadata", "no metadata"])
def test_resume_regenerates_after_a_setting_changes(sdcli, metadata_flags):
    write_demo_embedding("first/pet.safetensors", 1)
    write_demo_embedding("second/pet.safetensors", 2)
    command = (*DEMO_ARGUMENTS, "-p", "a pet", *metadata_flags, "-o", "a.png")
    for flags in (
        "",
        "--dtype bf16",
        "--dtype f16",
        "",
        "--vae-tiling --vae-relative-tile-size 0.5",
        "--vae-tiling --vae-relative-tile-size 0.5 --vae-tile-overlap 0.25",
        "--embd-dir first",
        "--embd-dir second",
        "",
        "-p other",
    ):
        assert not is_skipped(sdcli, *command, *flags.split()), flags
        assert is_skipped(sdcli, *command, *flags.split()), flags
    assert is_skipped(sdcli, *command, "-p", "other", "--params-backend", "disk", "--dtype", "f32", "--threads", 1)


def test_resume_without_metadata_regenerates_over_a_foreign_file(sdcli):
    command = (*DEMO_ARGUMENTS, "--disable-image-metadata", "-o", "a.png")
    assert not is_skipped(sdcli, *command)
    write_test_image("a.png", 64, 64)
    assert not is_skipped(sdcli, *command)


def test_resume_completes_a_batch_with_the_images_of_an_uninterrupted_one(sdcli):
    command = (*DEMO_ARGUMENTS, "-i", "photo.png", "-b", 4, "-o", "%d.png")
    write_test_image("photo.png", 64, 64)
    sdcli.expect_success(*command)
    expected = {name: Path(name).read_bytes() for name in ("1.png", "3.png")}
    Path("1.png").unlink()
    Path("3.png").write_bytes(expected["3.png"][:-20])
    report = sdcli.expect_success(*command, "--resume", "--json").json
    assert report["skipped"] == ["0.png", "2.png"]
    assert {output["path"]: Path(output["path"]).read_bytes() for output in report["outputs"]} == expected
    assert sdcli.expect_success(*command, "--resume").out == "0/0 images saved, 4 already there\n"


def test_resume_accepts_the_random_seed_of_an_earlier_run(sdcli):
    command = (*DEMO_ARGUMENTS, "-s", -1, "-b", 2, "-o", "%d.png", "--resume", "--json")
    sdcli.expect_success(*command)
    assert sdcli.expect_success(*command).json["skipped"] == ["0.png", "1.png"]


@pytest.mark.parametrize("output", ["frames/%d.png", "a.mp4", "a.webp"])
def test_resume_regenerates_a_video_unless_every_frame_exists(sdcli, wan, output):  # noqa: F811
    command = (*VIDEO_ARGUMENTS, "-m", wan("t2v")[1], "-o", output)
    assert not is_skipped(sdcli, *command) and is_skipped(sdcli, *command)
    path = Path(output.replace("%d", "3"))
    path.write_bytes(path.read_bytes()[:-200])
    assert not is_skipped(sdcli, *command)
    path.unlink()
    assert not is_skipped(sdcli, *command) and path.exists()


@pytest.mark.usefixtures("input_files")
def test_resume_keeps_an_image_of_version_0_1_while_its_model_is_unchanged(sdcli):
    command = (*DEMO_ARGUMENTS, "-m", "model.safetensors", "-p", "a circle", "-o", "a.png")
    sdcli.expect_success(*command)
    remove_fingerprint("a.png")
    assert is_skipped(sdcli, *command)
    assert not is_skipped(sdcli, *command, "--dtype", "bf16")
    sdcli.expect_success(*command)
    remove_fingerprint("a.png")
    write_demo_copy("model.safetensors", 0.5)
    assert not is_skipped(sdcli, *command)


@pytest.mark.usefixtures("input_files", "file_size")
@pytest.mark.parametrize("name", CHANGES)
def test_from_image_rejects_a_changed_file_unless_its_flag_is_given(sdcli, name):
    sdcli.expect_success(*ALL_FILES, "-o", "a.png")
    assert sdcli.expect_success("--from-image", "a.png", "-o", "b.png", "--json").json["warnings"] == []
    assert Path("b.png").read_bytes() == Path("a.png").read_bytes()
    change_file, explicit_flags = CHANGES[name]
    change_file()
    line = sdcli.expect_failure("--from-image", "a.png", "-o", "b.png")
    assert Path(name).name.partition(".")[0] in line and "hash differs" in line
    sdcli.expect_success("--from-image", "a.png", *explicit_flags, "-o", "b.png")
    sdcli.expect_success(*ALL_FILES, "-o", "expected.png")
    assert compute_psnr(Path("b.png"), Path("expected.png")) == IDENTICAL_PSNR


@pytest.mark.usefixtures("input_files")
@pytest.mark.parametrize("name", ["model.safetensors", "ink.safetensors", "pet.safetensors", "photo.png"])
def test_from_image_checks_the_hashes_of_version_0_1(sdcli, name):
    sdcli.expect_success(*ALL_FILES, "-o", "a.png")
    remove_fingerprint("a.png")
    sdcli.expect_success("--from-image", "a.png", "-o", "b.png")
    assert compute_psnr(Path("a.png"), Path("b.png")) == IDENTICAL_PSNR
    CHANGES[name][0]()
    assert name in sdcli.expect_failure("--from-image", "a.png", "-o", "b.png")


@pytest.mark.usefixtures("input_files")
@pytest.mark.parametrize(
    ("name", "expected"), [("vae.safetensors", "--vae"), ("ink.safetensors", "ink"), ("pet.safetensors", "--embd-dir")]
)
def test_from_image_rejects_a_missing_file(sdcli, name, expected):
    sdcli.expect_success(*ALL_FILES, "-o", "a.png")
    Path(name).unlink()
    assert expected in sdcli.expect_failure("--from-image", "a.png", "-o", "b.png")


def test_from_image_does_not_take_a_result_as_its_own_input(sdcli):
    sdcli.expect_success(*DEMO_ARGUMENTS, "-p", "a")
    sdcli.expect_success(*DEMO_ARGUMENTS, "-p", "b", "-i", "output.png")
    assert "--init-img" in sdcli.expect_failure("--from-image", "output.png")
    sdcli.expect_success("--from-image", "output.png", "-i", "output.1.png", "-o", "again.png")
    assert compute_psnr(Path("again.png"), Path("output.png")) == IDENTICAL_PSNR


@pytest.mark.usefixtures("input_files")
def test_from_image_checks_the_files_of_each_job(sdcli):
    sdcli.expect_success(*ALL_FILES, "-o", "a.png")
    CHANGES["photo.png"][0]()
    jobs = write_jobs("j.jsonl", {"seed": 1}, {"init-img": "photo.png"})
    first, second = parse_records(sdcli("--from-image", "a.png", "--jobs", jobs, "--json"))
    assert "hash differs" in first["error"]["message"] and second["outputs"]


def test_from_image_replays_a_mask_of_version_0_1_without_compositing(sdcli):
    write_test_image("photo.png", 64, 64).point(lambda level: 255 * (level > 128)).convert("L").save("mask.png")
    sdcli.expect_success(
        *DEMO_ARGUMENTS, "-i", "photo.png", "--mask", "mask.png", "--mask-composite", "off", "-o", "a.png"
    )
    remove_fingerprint("a.png")
    sdcli.expect_success("--from-image", "a.png", "-o", "b.png")
    assert compute_psnr(Path("a.png"), Path("b.png")) == IDENTICAL_PSNR


def test_each_lora_digest_belongs_to_its_tag(sdcli):
    for seed, name in enumerate(("first/w.safetensors", "second/w.safetensors")):
        write_demo_lora(name, seed)
    first, second = (Path(name, "w").absolute() for name in ("first", "second"))
    command = (*DEMO_ARGUMENTS, "-o", "a.png", "-p")
    sdcli.expect_success(*command, f"<lora:{first}:1> <lora:{second}:0.3>")
    assert "hash differs" in sdcli.expect_failure("--from-image", "a.png", "--lora-model-dir", "first")
    assert not is_skipped(sdcli, *command, f"<lora:{second}:1> <lora:{first}:0.3>")


def test_replacing_one_prompt_does_not_exempt_the_embeddings_of_the_other(sdcli):
    write_demo_embedding("embeddings/pet.safetensors", 1)
    sdcli.expect_success(*DEMO_ARGUMENTS, "-p", "x", "-n", "pet", "--embd-dir", "embeddings", "-o", "a.png")
    for flags in (("-p", "x"), ("--cfg-scale", 7)):
        assert "--embd-dir" in sdcli.expect_failure("--from-image", "a.png", *flags)
    sdcli.expect_success("--from-image", "a.png", "--cfg-scale", 1, "--dry-run")
    write_demo_embedding("embeddings/pet.safetensors", 2)
    assert "hash differs" in sdcli.expect_failure("--from-image", "a.png", "-p", "x", "--embd-dir", "embeddings")


def test_from_image_recognizes_a_renamed_model(sdcli):
    write_demo_copy("model.safetensors")
    sdcli.expect_success(*DEMO_ARGUMENTS, "-m", "model.safetensors", "--prediction", "v", "-o", "a.png")
    write_demo_copy("renamed.safetensors")
    sdcli.expect_success("--from-image", "a.png", "-m", "renamed.safetensors", "-o", "b.png")
    assert compute_psnr(Path("a.png"), Path("b.png")) == IDENTICAL_PSNR


def test_resume_keeps_a_version_0_1_image_with_a_random_seed_and_a_lora(sdcli):
    write_demo_lora("ink.safetensors", 1)
    command = (*DEMO_ARGUMENTS, "-s", -1, "-p", "<lora:ink:1>", "-o", "a.png")
    sdcli.expect_success(*command)
    remove_fingerprint("a.png")
    assert is_skipped(sdcli, *command)
    write_demo_lora("ink.safetensors", 2)
    assert not is_skipped(sdcli, *command)


def test_resume_rejects_overwrite_input_and_an_upscaled_output(sdcli):
    assert "--overwrite-input" in sdcli.expect_failure(*DEMO_ARGUMENTS, "--resume", "--overwrite-input")
    save_file(synth.make_random_weights(EsrganConfig(1, 8, 4)), "x4.safetensors")
    sdcli.expect_success(*DEMO_ARGUMENTS, "-o", "small.png")
    sdcli.expect_success("-M", "upscale", "--upscale-model", "x4.safetensors", "-i", "small.png", "-o", "a.png")
    assert not is_skipped(sdcli, *DEMO_ARGUMENTS, "-o", "a.png")

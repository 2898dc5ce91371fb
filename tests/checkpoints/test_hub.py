"""`hf://` arguments, with a fake Hub client that serves a local directory."""

import shutil
import socket
from functools import partial
from pathlib import Path

import huggingface_hub
import pytest

from dev.compare import compute_psnr
from sdcli.checkpoints.hub import download_model
from tests import oracles, tiny
from tests.families.hunyuan_image import files


@pytest.fixture
def hub(monkeypatch, tmp_path):
    remote_directory, local_directory, downloaded_names = tmp_path / "remote", tmp_path / "snapshot", []
    remote_directory.mkdir()

    def download_file(repo, name):
        downloaded_names.append(name)
        (local_directory / name).parent.mkdir(parents=True, exist_ok=True)
        return shutil.copy(remote_directory / name, local_directory / name)

    def get_model_info(repo):
        names = (
            path.relative_to(remote_directory).as_posix() for path in remote_directory.rglob("*") if path.is_file()
        )
        return huggingface_hub.ModelInfo(id=repo, siblings=[{"rfilename": name} for name in names])

    monkeypatch.setattr(huggingface_hub, "model_info", get_model_info)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
    return remote_directory, downloaded_names


def test_pipeline_downloads_one_variant_of_each_network(sdcli, hub):
    remote_directory, downloaded_names = hub
    pipeline = oracles.build_pipeline("sd1")
    pipeline.save_pretrained(remote_directory)
    pipeline.save_pretrained(remote_directory, variant="fp16")
    (remote_directory / "everything.ckpt").touch()
    assert compute_psnr(
        sdcli.render_image("-m", "hf://owner/repo"), sdcli.render_image("-m", remote_directory)
    ) == float("inf")
    assert sorted(name for name in downloaded_names if not name.endswith(".json")) == [
        "text_encoder/model.fp16.safetensors",
        "unet/diffusion_pytorch_model.fp16.safetensors",
        "vae/diffusion_pytorch_model.fp16.safetensors",
    ]
    downloaded_names.clear()
    sdcli.render_image("-m", "hf://owner/repo", "--vae", remote_directory / "vae")
    assert "vae/diffusion_pytorch_model.fp16.safetensors" not in downloaded_names


def test_part_flag_downloads_only_that_part_and_cached_files_do_not_change_image(sdcli, hub, sd1):
    remote_directory, downloaded_names = hub
    oracles.build_pipeline("sd1").save_pretrained(remote_directory)
    override_flags = ("-m", "hf://owner/repo", "--vae", remote_directory / "vae")
    expected = sdcli.render_image(*override_flags)
    downloaded_names.clear()
    sdcli.render_image("-m", sd1, "--vae", "hf://owner/repo")
    assert [name for name in downloaded_names if name.endswith(".safetensors")] == [
        "vae/diffusion_pytorch_model.safetensors"
    ]
    assert compute_psnr(expected, sdcli.render_image(*override_flags)) == float("inf")


def test_overridden_text_encoder_is_not_downloaded(sdcli, hub, flow):
    """SD3 stores T5 in text_encoder_3."""
    (remote_directory, downloaded_names), directory = hub, flow("sd3")[1]
    shutil.copytree(directory, remote_directory, dirs_exist_ok=True)
    sdcli.expect_success(
        "-m", "hf://owner/repo", "--t5xxl", directory / "text_encoder_3", "-W", 64, "-H", 64, "--dry-run"
    )
    downloaded_directories = {name.partition("/")[0] for name in downloaded_names if name.endswith(".safetensors")}
    assert downloaded_directories == {"transformer", "vae", "text_encoder", "text_encoder_2"}


def test_local_model_needs_no_network_or_home_directory(sdcli, flow, monkeypatch, tmp_path):
    directory, socket_calls = flow("chroma")[1], []
    monkeypatch.setenv("HOME", str(tmp_path / "empty"))
    for name in ("socket", "getaddrinfo"):
        monkeypatch.setattr(socket, name, lambda *arguments, **_: socket_calls.append(arguments))
    assert sdcli.render_image("-m", directory).exists()
    assert "owner/repo was not found" in sdcli.expect_failure("-m", "owner/repo")
    assert not socket_calls


def test_model_downloads_its_companion_files(sdcli, hub):
    remote_directory, downloaded_names = hub
    weights = files.build_upstream_tensors(files.MOE, files.VAE, files.VISION)
    shutil.copytree(files.write_model(Path("model"), weights, files.INSTRUCT), remote_directory, dirs_exist_ok=True)
    (remote_directory / "modeling.py").touch()
    assert "HunyuanImage-3 Instruct" in sdcli.expect_success("-m", "hf://owner/repo", "--dry-run").err
    assert {path.name for path in remote_directory.iterdir()} - {*downloaded_names} == {"modeling.py"}


def test_file_address_downloads_only_that_file_and_invalid_addresses_fail(sdcli, hub, sd1):
    remote_directory, downloaded_names = hub
    for path in (sd1, tiny.get_sidecar_path(sd1)):
        shutil.copy(path, remote_directory)
    (remote_directory / "other.safetensors").touch()
    assert compute_psnr(
        sdcli.render_image("-m", "hf://owner/repo/sd1.safetensors"), sdcli.render_image("-m", sd1)
    ) == float("inf")
    assert downloaded_names == ["sd1.config.json", "sd1.safetensors"]
    assert "contains several models" in sdcli.expect_failure("-m", "hf://owner/repo")
    assert "has no file or directory named absent" in sdcli.expect_failure("-m", "hf://owner/repo/absent")
    for address in ("hf://owner", "hf://owner/repo/a\\..\\b"):
        assert "not of the form" in sdcli.expect_failure("-m", address)


def test_split_gguf_downloads_all_shards(hub):
    remote_directory, downloaded_names = hub
    for name in (names := ["a-00001-of-00002.gguf", "a-00002-of-00002.gguf"]):
        (remote_directory / name).touch()
    assert (
        download_model(f"hf://owner/repo/{names[0]}", None).name == names[0] and sorted(set(downloaded_names)) == names
    )


def test_cached_model_loads_offline(sdcli, sd1, monkeypatch, tmp_path):
    repo, commit = tmp_path / "hub/models--owner--repo", "a" * 40
    for directory in (f"snapshots/{commit}", "refs"):
        (repo / directory).mkdir(parents=True)
    (repo / "refs/main").write_text(commit)
    for path in (sd1, tiny.get_sidecar_path(sd1)):
        shutil.copy(path, repo / "snapshots" / commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(repo.parent))
    monkeypatch.setattr(huggingface_hub, "scan_cache_dir", partial(huggingface_hub.scan_cache_dir, repo.parent))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert compute_psnr(sdcli.render_image("-m", "hf://owner/repo"), sdcli.render_image("-m", sd1)) == float("inf")
    assert "cannot download" in sdcli.expect_failure("-m", "hf://owner/another")
    assert not Path("output.png").exists()

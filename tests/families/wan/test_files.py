"""Upstream and quantized file formats, LoRAs, and errors for missing files."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from dev.wan import get_original_shapes
from sdcli.families.model_loader import recognize_model
from sdcli.options.models import ModelOptions
from tests import stored
from tests.families.wan.common import PROMPT, VIDEO_ARGUMENTS, compute_rms_error, make_noise_image
from tests.families.wan.oracles import BOUNDARY, SHIFT

SCHEDULE_FLAGS = ("--flow-shift", SHIFT)


def load_upstream_tensors(directory):
    """Return each part's role name and upstream-named tensors by flag, and write its sidecar config."""
    files = {}
    for part in recognize_model(ModelOptions(model=str(directory))).parts.values():
        weights_path = next(iter(part.tensors.values())).pieces[0].file
        tensors = load_file(weights_path)
        if part.role.name != "clip_vision":
            shapes = get_original_shapes(part.config)
            diffusers_map, upstream_map = part.config.get_key_map(tensors), part.config.get_key_map(shapes)
            mapped_tensors = {diffusers_map.map_name(name): tensor for name, tensor in tensors.items()}
            tensors = {name: mapped_tensors[upstream_map.map_name(name)].view(shape) for name, shape in shapes.items()}
        settings = json.loads(weights_path.with_name("config.json").read_text())
        settings = {key: value for key, value in settings.items() if "head" in key or key == "hidden_act"}
        Path(f"{part.role.name}.config.json").write_text(
            json.dumps(dict.fromkeys((part.role.subdirectory, "high_noise_model"), settings))
        )
        files[part.role.flag] = (part.role.name, tensors)
    return files


def save_parts(files, save=lambda path, tensors: save_file(tensors, path), extension="safetensors"):
    for name, tensors in files.values():
        save(f"{name}.{extension}", tensors)
    return [argument for flag, (name, _) in files.items() for argument in (flag, f"{name}.{extension}")]


@pytest.mark.parametrize(
    ("name", "inputs", "boundary_flags"),
    [
        ("t2v", "", ""),
        ("flf2v", "-i a.png --end-img a.png", ""),
        ("i2v-a14b", "-i a.png", f"--moe-boundary {BOUNDARY}"),
        ("ti2v", "-i a.png", ""),
        ("vace", "-i a.png", ""),
    ],
)
def test_upstream_files_give_the_same_video_as_the_diffusers_directory(wan, video, name, inputs, boundary_flags):
    directory = wan(name)[1]
    make_noise_image(1, "a.png")
    files = load_upstream_tensors(directory)
    if name == "vace":  # the published models space their blocks evenly
        settings = {"transformer": {"attention_head_dim": 16, "vace_layers": [0, 2]}}
        Path("diffusion_model.config.json").write_text(json.dumps(settings))
    actual = video(*save_parts(files), *SCHEDULE_FLAGS, *inputs.split(), *boundary_flags.split())
    assert video.outcome.json["warnings"] == []
    assert np.array_equal(actual, video("-m", directory, *inputs.split()))


def test_upstream_pickle_files_give_the_same_video(wan, video):
    directory = wan("t2v")[1]
    files = save_parts(load_upstream_tensors(directory), lambda path, tensors: torch.save(tensors, path), "pth")
    assert np.array_equal(video(*files, *SCHEDULE_FLAGS), video("-m", directory))


def write_city96_gguf(path, tensors):
    """Write a GGUF file like city96's, whose patch embedding has five dimensions."""
    return stored.write_gguf(
        path, tensors, lambda tensor: "Q8_0" if tensor.ndim == 2 and tensor.shape[1] % 32 == 0 else "F32", "wan"
    )


@pytest.mark.parametrize("write", [write_city96_gguf, stored.write_sd_cli_gguf, stored.write_legacy_scaled_fp8])
def test_quantized_files_match_dequantized_weights(wan, video, write):
    pipeline, directory = wan("i2v-a14b")
    make_noise_image(1, "a.png")
    files, flags = load_upstream_tensors(directory), ("-i", "a.png", *SCHEDULE_FLAGS)
    files["--t5xxl"] = "t5xxl", load_file(directory / "text_encoder/model.safetensors")
    quantized_flags, values = [], {}
    for flag, (name, tensors) in files.items():
        quantized_flags += [flag, path := f"{name}.packed"]
        if flag == "--t5xxl" and write is write_city96_gguf:
            values[flag] = name, stored.write_llama_cpp_gguf(path, tensors, "t5encoder", pipeline.text_encoder.config)
        else:
            values[flag] = name, {key: tensor.contiguous() for key, tensor in write(path, tensors).items()}
    actual = video(*quantized_flags, *flags)
    assert video.outcome.json["warnings"] == []
    assert np.abs(actual - video(*save_parts(values), *flags)).max() <= 1


def test_experts_of_a_directory_can_be_replaced(sdcli, wan, video):
    directory = wan("t2v-a14b")[1]
    files, expected = load_upstream_tensors(directory), video("-m", directory)
    low_noise, high_noise = (
        save_parts({flag: files[flag]}) for flag in ("--diffusion-model", "--high-noise-diffusion-model")
    )
    assert np.array_equal(video("-m", directory, *high_noise), expected)
    assert np.array_equal(video("-m", directory, *high_noise, *low_noise), expected)
    assert "both --diffusion-model and --high-noise" in sdcli.expect_failure(
        *VIDEO_ARGUMENTS, "-m", directory, *low_noise
    )


def write_lora(tensors, path, key_convention):
    """Write a random LoRA to `path`, and return `tensors` with it merged at multiplier 0.5."""
    layers = [
        name.removesuffix(".weight")
        for name, tensor in tensors.items()
        if name.startswith("blocks") and tensor.ndim == 2
    ]
    lora, merged = {}, dict(tensors)
    for layer in layers:
        out_features, in_features = tensors[f"{layer}.weight"].shape
        down, up = 0.2 * torch.randn(2, in_features), 0.2 * torch.randn(out_features, 2)
        merged[f"{layer}.weight"] = tensors[f"{layer}.weight"] + 0.5 * up @ down
        if key_convention == "peft":
            lora |= {f"diffusion_model.{layer}.lora_A.weight": down, f"diffusion_model.{layer}.lora_B.weight": up}
            continue
        stem = f"lora_unet_{layer.replace('.', '_')}" if key_convention == "kohya" else f"diffusion_model.{layer}"
        lora |= {f"{stem}.lora_down.weight": down, f"{stem}.lora_up.weight": up}
    if key_convention == "lightx2v":  # full weight deltas for biases, norms and the patch embedding
        for name in ("blocks.0.ffn.0.bias", "blocks.1.self_attn.norm_q.weight", "patch_embedding.weight"):
            delta, (layer, leaf) = 0.1 * torch.randn_like(tensors[name]), name.rsplit(".", 1)
            lora[f"diffusion_model.{layer}.{'diff_b' if leaf == 'bias' else 'diff'}"] = delta
            merged[name] = tensors[name] + 0.5 * delta
    save_file(lora, path)
    return merged


@pytest.mark.parametrize("key_convention", ["peft", "kohya", "lightx2v"])
def test_each_lora_is_applied_to_its_expert(wan, video, key_convention):
    directory = wan("t2v-a14b")[1]
    files = load_upstream_tensors(directory)
    for flag, lora in (("--diffusion-model", "low_noise"), ("--high-noise-diffusion-model", "high_noise")):
        files[flag] = files[flag][0], write_lora(files[flag][1], f"{lora}.safetensors", key_convention)
    actual = video(
        "-m", directory, "-p", f"{PROMPT}<lora:low_noise:0.5><lora:|high_noise|high_noise:0.5>", "--lora-model-dir", "."
    )
    assert video.outcome.json["warnings"] == []
    assert np.abs(actual - video(*save_parts(files), *SCHEDULE_FLAGS, "--moe-boundary", BOUNDARY)).max() <= 1
    assert compute_rms_error(actual, video("-m", directory)) > 5


def test_missing_files_and_parts_are_named(sdcli, wan):
    pipeline, complete_directory = wan("t2v-a14b")
    directory, flags = shutil.copytree(complete_directory, Path("wan")), (*VIDEO_ARGUMENTS, "-o", "a.webp")
    shutil.rmtree(directory / "transformer_2")
    pipeline.transformer_2.save_pretrained(directory / "transformer_2", max_shard_size="100KB")
    sdcli.expect_success("-m", directory, *flags, "--dry-run")
    (shard := sorted((directory / "transformer_2").glob("*.safetensors"))[1]).unlink()
    assert shard.name in sdcli.expect_failure("-m", directory, *flags)
    shutil.rmtree(directory / "transformer_2")
    assert "transformer_2" in sdcli.expect_failure("-m", directory, *flags)
    assert "gone.gguf" in sdcli.expect_failure(
        "-m", complete_directory, "--high-noise-diffusion-model", "gone.gguf", *flags
    )
    files = load_upstream_tensors(wan("i2v")[1])
    for flag in ("--t5xxl", "--vae", "--clip_vision"):
        assert f"add {flag}" in sdcli.expect_failure(
            *save_parts({key: files[key] for key in files.keys() - {flag}}), *flags
        )


def test_a_converted_expert_serves_as_the_high_noise_model(sdcli, wan, video):
    directory, flag = wan("t2v-a14b")[1], "--high-noise-diffusion-model"
    _, high_noise = save_parts({flag: load_upstream_tensors(directory)[flag]})
    sdcli.expect_success("-M", "convert", "--diffusion-model", high_noise, "-o", "high.gguf")
    assert np.array_equal(video("-m", directory, flag, "high.gguf"), video("-m", directory))

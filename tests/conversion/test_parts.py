"""Conversion preserves a model: from directories, from separate parts, with renamed tensors and with LoRAs."""

import math
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file

from dev.compare import compute_psnr
from tests import layouts, tiny

SHORT_TEXT_FLAGS = ("--model-args", "text_length=16")
ATTENTION = "middle_block.1.transformer_blocks.0.attn1"


def test_the_demo_keeps_its_configuration(sdcli):
    lines = sdcli.expect_success("-M", "convert", "-m", "demo", "--type", "q8_0").out.splitlines()
    assert lines[-1] == f"output.gguf: {Path('output.gguf').stat().st_size:,} bytes" and "The largest errors:" in lines
    assert list(Path().iterdir()) == [Path("output.gguf")]
    prompt = "-p", "a red circle on a blue background"
    assert (
        compute_psnr(sdcli.render_image("-m", "output.gguf", *prompt), sdcli.render_image("-m", "demo", *prompt)) > 35
    )


@pytest.mark.parametrize("flags", [(), ("--convert-name",)])
@pytest.mark.parametrize("name", ["flux1-dev", "sd3", "z-image-turbo", "qwen-image"])
def test_diffusers_directory_converts_to_one_file(sdcli, convert, flow, name, flags):
    directory = flow(name)[1]
    convert("a.gguf", "-m", directory, *flags)
    assert (
        compute_psnr(
            sdcli.render_image("-m", "a.gguf", *SHORT_TEXT_FLAGS),
            sdcli.render_image("-m", directory, *SHORT_TEXT_FLAGS),
        )
        == math.inf
    )


@pytest.mark.parametrize("name", ["flux1-dev", "sd3"])
def test_convert_name_writes_upstream_names(convert, flow, name):
    directory = flow(name)[1]
    upstream_tensors = load_file(layouts.write_all_in_one(directory, Path()))
    convert("a.safetensors", "-m", directory, "--convert-name")
    written = load_file("a.safetensors")
    for key in (key for key in upstream_tensors if not key.startswith("text_encoders")):
        assert torch.equal(written[key].flatten(), upstream_tensors[key].flatten())


def test_convert_name_maps_open_clip_to_transformers_names(sdcli, convert, sdxl):
    convert("a.safetensors", "-m", sdxl, "--convert-name")
    source, written = load_file(sdxl), load_file("a.safetensors")
    source_prefix, output_prefix = "conditioner.embedders.1.model.", "conditioner.embedders.1.transformer."
    keys = source[f"{source_prefix}transformer.resblocks.0.attn.in_proj_weight"].chunk(3)[1]
    assert torch.equal(written[f"{output_prefix}text_model.encoder.layers.0.self_attn.k_proj.weight"], keys)
    assert torch.equal(written[f"{output_prefix}text_projection.weight"], source[f"{source_prefix}text_projection"].T)
    assert compute_psnr(sdcli.render_image("-m", "a.safetensors"), sdcli.render_image("-m", sdxl)) == math.inf


@pytest.mark.parametrize("name", ["flux1-dev", "sd3", "qwen-image"])
def test_parts_convert_alone_or_together(sdcli, convert, flow, name):
    def build_arguments(files):
        return [word for pair in files.items() for word in pair]

    files = layouts.write_split_files(flow(name)[1], Path("parts"))
    expected = sdcli.render_image(*build_arguments(files), *SHORT_TEXT_FLAGS)
    converted_files = {flag: Path(f"{flag[2:]}.gguf") for flag in files}
    prefixes = {"--diffusion-model": "model.diffusion_model.", "--vae": "vae.", "--llm": "text_encoders.llm."}
    for flag, path in files.items():
        prefix = prefixes.get(flag, f"text_encoders.{flag[2:]}.transformer.")
        assert convert(converted_files[flag], flag, path)["tensors"].keys() == {prefix + key for key in load_file(path)}
    assert compute_psnr(sdcli.render_image(*build_arguments(converted_files), *SHORT_TEXT_FLAGS), expected) == math.inf
    assert list(convert("all.safetensors", *build_arguments(files))["components"]) == ["diffusion", "te", "vae"]
    assert compute_psnr(sdcli.render_image("-m", "all.safetensors", *SHORT_TEXT_FLAGS), expected) == math.inf


def test_overridden_part_is_omitted_and_marker_tensor_is_preserved(sdcli, convert, sd1):
    model = tiny.write_modified_copy(
        sd1, Path("v.safetensors"), lambda tensor: tensor.update(v_pred=torch.zeros(0), betas=torch.ones(9))
    )
    vae_tensors = {
        name.removeprefix("first_stage_model."): -tensor
        for name, tensor in load_file(sd1).items()
        if name.startswith("first_")
    }
    save_file(vae_tensors, "vae.safetensors")
    Path("vae.config.json").write_text(tiny.get_sidecar_path(sd1).read_text())
    names = convert("a.gguf", "-m", model, "--vae", "vae.safetensors")["tensors"]
    assert {name.split(".")[0] for name in names} == {"model", "cond_stage_model", "vae", "v_pred"}
    assert (
        compute_psnr(sdcli.render_image("-m", "a.gguf"), sdcli.render_image("-m", model, "--vae", "vae.safetensors"))
        == math.inf
    )


def test_a_lora_is_merged(convert, sd1):
    up, down, stem = torch.randn(32, 2), torch.randn(2, 32), f"lora_unet_{ATTENTION.replace('.', '_')}_to_k"
    save_file({f"{stem}.lora_up.weight": up, f"{stem}.lora_down.weight": down}, "style.safetensors")
    convert("a.safetensors", "-m", sd1, "--type", "f32", "-p", "<lora:style:0.5>")
    written, expected = load_file("a.safetensors"), {name: tensor.float() for name, tensor in load_file(sd1).items()}
    expected[f"model.diffusion_model.{ATTENTION}.to_k.weight"] += 0.5 * up @ down
    torch.testing.assert_close(written, expected, check_dtype=False)


def test_lora_merges_into_standalone_denoiser_with_swapped_halves(convert, flow):
    directory = flow("flux1-dev")[1] / "transformer"
    expected = load_file(next(directory.glob("*.safetensors")))
    row_count, column_count = expected["norm_out.linear.weight"].shape
    up, down, stem = torch.randn(row_count, 2), torch.randn(2, column_count), "transformer.norm_out.linear"
    save_file({f"{stem}.lora_B.weight": up, f"{stem}.lora_A.weight": down}, "style.safetensors")
    convert("a.safetensors", "--diffusion-model", directory, "-p", "<lora:style:1>")
    expected["norm_out.linear.weight"] += up @ down
    written = {
        name.removeprefix("model.diffusion_model."): tensor for name, tensor in load_file("a.safetensors").items()
    }
    torch.testing.assert_close(written, expected)


def test_a_lora_that_adds_inputs_is_merged_into_a_whole_model_only(sdcli, convert, flow):
    directory = flow("flux1-dev")[1]
    row_count, column_count = load_file(next(directory.glob("transformer/*.safetensors")))["x_embedder.weight"].shape
    up, down, stem = torch.randn(row_count, 2), torch.randn(2, 2 * column_count), "transformer.x_embedder"
    save_file({f"{stem}.lora_B.weight": up, f"{stem}.lora_A.weight": down}, "depth.safetensors")
    lora = "-p", "<lora:depth:1>"
    message = sdcli.expect_failure("-M", "convert", "--diffusion-model", directory / "transformer", *lora)
    assert "only into a whole model; add --clip_l and --t5xxl and --vae" in message
    convert("a.safetensors", "-m", directory, *lora)
    written = load_file("a.safetensors")["model.diffusion_model.x_embedder.weight"]
    torch.testing.assert_close(written[:, column_count:], up @ down[:, column_count:])

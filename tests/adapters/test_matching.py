"""The tensor that each name maps to, and the layers that are skipped: duplicate, incomplete, or never run."""

import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from dev.compare import compute_psnr
from sdcli.adapters.unused_layers import is_unused_layer
from sdcli.errors import SdcliError
from sdcli.families.stable_diffusion.spec import CLIP_H
from tests import tiny
from tests.adapters.files import (
    KOHYA_SUFFIXES,
    PEFT_SUFFIXES,
    assert_close,
    compute_delta,
    create_lora_layer,
    open_model,
    prefix_keys,
    read_values,
    sample_noise,
    save_adapter,
)

ORIGINAL, DIFFUSERS = "lora_unet_time_embed_0", "unet.time_embedding.linear_1"
WEIGHT, CLIP_LAYER = "time_embed.0.weight", "encoder.layers.0.mlp.fc1"
PARTIAL = {"lora_partial": True}


@pytest.fixture
def get_model_path(request):
    return lambda name: (
        request.getfixturevalue(name) if name in ("sd1", "sdxl") else request.getfixturevalue("flow")(name)[1]
    )


def get_shape(path, role, name):
    return open_model(model=path).parts[role].tensors[name].shape


def list_patched_tensors(model):
    return [name for part in model.parts.values() for name, tensor in part.tensors.items() if tensor.patches]


@pytest.mark.parametrize(
    ("family", "role", "layer", "modules"),
    [
        (
            "flux1-dev",
            "diffusion_model",
            "double_blocks.0.txt_attn.proj",
            [
                *(f"{prefix}transformer_blocks_0_attn_to_add_out" for prefix in ("lycoris__", "lycoris_", "lora_")),
                *(f"{prefix}transformer_blocks.0.attn.to_add_out" for prefix in ("lycoris.", "lora.transformer.", "")),
                *(f"{prefix}double_blocks_0_txt_attn_proj" for prefix in ("lora_unet__", "lycoris_unet_")),
                "lora_unet_double_blocks.0.txt_attn.proj",
            ],
        ),
        (
            "flux1-dev",
            "t5xxl",
            "encoder.block.0.layer.0.SelfAttention.o",
            [f"{prefix}.encoder.block.0.layer.0.SelfAttention.o" for prefix in ("te3", "text_encoders.transformer")],
        ),
        (
            "z-image-turbo",
            "diffusion_model",
            "layers.0.attention.out",
            [f"diffusion_model.layers.0.attention.{leaf}" for leaf in ("to_out", "to.out.0", "out")],
        ),
        (
            "z-image-turbo",
            "llm",
            "layers.0.mlp.down_proj",
            ["lora_te_layers_0_mlp_down_proj", "text_encoders.transformer.model.layers.0.mlp.down_proj"],
        ),
        (
            "sdxl",
            "clip_g",
            CLIP_LAYER,
            [
                f"{prefix}.text_model.{CLIP_LAYER}"
                for prefix in ("clip_g", "te.1", "te.2", "te2", "text_encoder.2", "cond_stage_model.1.transformer")
            ],
        ),
        (
            "sd1",
            "clip_l",
            CLIP_LAYER,
            [f"{prefix}.text_model.{CLIP_LAYER}" for prefix in ("clip_l", "te", "text_encoders.clip_h.transformer")],
        ),
        (
            "sd1",
            "vae",
            "decoder.up.3.block.0.conv1",
            ["lora_vae_decoder_up_blocks_0_resnets_0_conv1", "first_stage_model.decoder.up.3.block.0.conv1"],
        ),
    ],
)
def test_every_prefix_maps_to_its_layer(get_model_path, family, role, layer, modules):
    path = get_model_path(family)
    shape = get_shape(path, role, f"{layer}.weight")
    for index, module in enumerate(modules):
        tensors, delta = create_lora_layer(module, shape)
        save_adapter(index, tensors)
        assert_close(compute_delta(f"<lora:{index}>", f"{layer}.weight", role, model=path), delta)


def test_sd_cli_suffixes_for_core_and_alpha_are_recognized(sd1):
    down, core, up = sample_noise(2, 4, 1, 1), sample_noise(2, 2, 3, 3), sample_noise(16, 2, 1, 1)
    factors = {
        "lora.down.weight": down,
        "lora.mid.weight": core,
        "lora.up.weight": up,
        "lora_linear": torch.tensor(1.0),
    }
    save_adapter("ink", prefix_keys("unet.conv_in", factors))
    expected = torch.einsum("om,mnyx,ni->oiyx", up[:, :, 0, 0], core, down[:, :, 0, 0]) / 2
    assert_close(compute_delta("<lora:ink>", "input_blocks.0.0.weight", model=sd1), expected)


def test_comfyui_names_for_qkv_rows_parameters_and_resized_weights_are_recognized(flow):
    directory, block = flow("flux1-dev")[1], "single_blocks.0"
    before = open_model(model=directory).parts["diffusion_model"].tensors
    (row_count, hidden_size), input_count = before[f"{block}.linear1.weight"].shape, before["img_in.weight"].shape[1]
    attention, attention_delta = create_lora_layer(
        f"diffusion_model.{block}.linear1_qkv", (3 * hidden_size, hidden_size)
    )
    input_projection, input_projection_delta = create_lora_layer(
        "diffusion_model.img_in", (hidden_size, 2 * input_count)
    )
    norm_delta, bias = sample_noise(*before[f"{block}.norm.key_norm.weight"].shape), sample_noise(hidden_size)
    dense = {
        f"{block}.norm.key_norm.scale.diff": norm_delta,
        "txt_in.bias.set_weight": bias,
        "img_in.reshape_weight": torch.tensor([hidden_size, 2 * input_count]),
        f"{block}.comfy_attention.config": torch.zeros(9, dtype=torch.uint8),
    }
    save_adapter("depth", attention | input_projection | prefix_keys("diffusion_model", dense))
    after = open_model("<lora:depth>", model=directory).parts["diffusion_model"].tensors
    for name, delta in (
        (
            f"{block}.linear1.weight",
            torch.cat([attention_delta, torch.zeros(row_count - 3 * hidden_size, hidden_size)]),
        ),
        (f"{block}.norm.key_norm.weight", norm_delta),
    ):
        assert_close(read_values(after[name]), read_values(before[name]) + delta)
    assert_close(read_values(after["txt_in.bias"]), bias)
    assert_close(read_values(after["img_in.weight"])[:, input_count:], input_projection_delta[:, input_count:])


def test_tag_weights_the_encoders_and_the_denoiser_separately(sd1):
    denoiser, denoiser_delta = create_lora_layer(ORIGINAL, (64, 16))
    encoder, encoder_delta = create_lora_layer(f"text_encoder.text_model.{CLIP_LAYER}", (32, 16))
    save_adapter("ink", denoiser | encoder)
    assert_close(compute_delta("<lora:ink:0.25:2>", WEIGHT, model=sd1), 2 * denoiser_delta)
    assert_close(compute_delta("<lora:ink:0.25:2>", f"{CLIP_LAYER}.weight", "clip_l", model=sd1), encoder_delta / 4)
    assert list_patched_tensors(open_model("<lora:ink:te=0:unet=0.7>", model=sd1)) == [WEIGHT]


@pytest.mark.parametrize(
    ("module", "suffixes"), [(DIFFUSERS, PEFT_SUFFIXES), (ORIGINAL, PEFT_SUFFIXES), ("time_embed.0", KOHYA_SUFFIXES)]
)
def test_layer_stored_twice_is_applied_once(sd1, module, suffixes):
    tensors, delta = create_lora_layer(ORIGINAL, (64, 16))
    save_adapter(
        "ink", tensors | {module + suffix: tensor for suffix, tensor in zip(suffixes, tensors.values(), strict=True)}
    )
    assert_close(compute_delta("<lora:ink>", WEIGHT, model=sd1), delta)


def test_fused_and_separate_projections_are_applied_once(flow):
    directory, name = flow("z-image-turbo")[1], "layers.0.attention.qkv"
    tensors, delta = create_lora_layer(name, get_shape(directory, "diffusion_model", f"{name}.weight"))
    down, up = tensors.values()
    for letter, rows in zip("qkv", up.chunk(3), strict=True):
        tensors |= prefix_keys(f"layers.0.attention.to.{letter}", {"lora.down.weight": down, "lora.up.weight": rows})
        save_adapter(letter, tensors)
        assert_close(compute_delta(f"<lora:{letter}>", f"{name}.weight", model=directory), delta)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        (f"{ORIGINAL}.unknown", (64,)),
        (f"{ORIGINAL}.gate.weight", (64, 16)),
        (f"{ORIGINAL}.diff_b", (63,)),
        (f"{ORIGINAL}.bias_indices", (2, 5)),
        (f"{ORIGINAL}.lora_A.second.weight", (3, 16)),
        (f"{ORIGINAL}.lora_A.weight", (3, 16)),
        (f"{DIFFUSERS}.alpha", ()),
        (f"{DIFFUSERS}.dora_scale", (64, 1)),
        (f"{DIFFUSERS}.diff_b", (63,)),
    ],
)
def test_partial_lora_skips_a_layer_with_an_unusable_tensor(sd1, name, shape):
    save_adapter(
        "ink",
        create_lora_layer(ORIGINAL, (64, 16))[0]
        | create_lora_layer("time_embed.2", (64, 64))[0]
        | {name: sample_noise(*shape)},
    )
    with pytest.raises(SdcliError, match="1 of 2 layers"):
        open_model("<lora:ink>", model=sd1)
    assert list_patched_tensors(open_model("<lora:ink>", PARTIAL, model=sd1)) == ["time_embed.2.weight"]


@pytest.mark.parametrize(
    ("family", "layer", "unused_modules", "unknown_module"),
    [
        (
            "flux1-dev",
            "txt_in",
            ["lora_te1_text_projection", "lora_te2_decoder_block_0_layer_0_SelfAttention_q", "text_encoder_2.lm_head"],
            "lora_te1_text_model_encoder_layers_50_mlp_fc1",
        ),
        (
            "z-image-turbo",
            "cap_embedder.1",
            ["text_encoder.lm_head", "lora_te_model_layers_90_mlp_up_proj", "lora_te_model_visual_blocks_0_attn_qkv"],
            "text_encoder.model.layers.0.mlp.unknown",
        ),
        ("qwen-image", "txt_in", ["lora_te_lm_head"], "text_encoder.model.layers.90.mlp.up_proj"),
    ],
)
def test_layers_that_never_run_are_skipped(flow, family, layer, unused_modules, unknown_module):
    directory, tensors = flow(family)[1], {}
    for module in unused_modules:
        tensors |= create_lora_layer(module, (8, 8))[0]
    save_adapter("unused", tensors)
    tensors |= create_lora_layer(layer, get_shape(directory, "diffusion_model", f"{layer}.weight"))[0]
    save_adapter("ink", tensors)
    save_adapter("unknown", tensors | create_lora_layer(unknown_module, (8, 8))[0])
    assert list_patched_tensors(open_model("<lora:ink>", model=directory)) == [f"{layer}.weight"]
    with pytest.raises(SdcliError, match=f"1 of 2 layers.*{unknown_module} is not in this model"):
        open_model("<lora:unknown>", model=directory)
    with pytest.raises(SdcliError, match=r"only layers that this .* does not run"):
        open_model("<lora:unused>", model=directory)


def test_layers_of_an_omitted_encoder_are_skipped(flow):
    directory = shutil.copytree(flow("sd3")[1], Path("sd3"), ignore=shutil.ignore_patterns("text_encoder_3"))
    tensors = create_lora_layer(
        "transformer.context_embedder", get_shape(directory, "diffusion_model", "txt_in.weight")
    )[0]
    tensors |= create_lora_layer("lora_te3_encoder_block_0_layer_0_SelfAttention_q", (8, 8))[0]
    save_adapter("ink", tensors | {"text_encoders.t5xxl.transformer.encoder.final_layer_norm.diff": sample_noise(8)})
    assert list_patched_tensors(open_model("<lora:ink>", model=directory)) == ["txt_in.weight"]


def test_autoencoder_lora_renders_like_merged_weights(sdcli, sd1):
    name = "first_stage_model.decoder.conv_in.weight"
    tensors, delta = create_lora_layer("vae.decoder.conv_in", load_file(sd1)[name].shape)
    save_adapter("ink", tensors)
    merged = tiny.write_modified_copy(
        sd1, Path("merged.safetensors"), lambda weights: weights.update({name: weights[name] + delta})
    )
    expected = sdcli.render_image("-m", merged)
    assert (
        compute_psnr(sdcli.render_image("-m", sd1, "-p", "a cat<lora:ink>"), expected)
        > 55
        > compute_psnr(sdcli.render_image("-m", sd1), expected)
    )


def test_home_directory_is_expanded_and_never_embedded(sdcli, sd1, monkeypatch):
    (home := Path("annika").absolute()).mkdir()
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(home))
    save_adapter(home / "ink", create_lora_layer(ORIGINAL, (64, 16))[0])
    save_adapter(home / "pet", {"emb_params": sample_noise(2, 16)})
    tags = f"<lora:~/ink><lora:{home}/ink><lyco:../annika/ink><embedding:~/pet>"
    actual = sdcli.render_image("-m", sd1, "--lora-model-dir", "~", "-p", tags, "-n", f"<embedding:{home}/pet>")
    assert (
        b"annika" not in actual.read_bytes() and b"<lora:ink><lora:ink><lyco:ink><embedding:pet>" in actual.read_bytes()
    )
    flags = ("--lora-model-dir", home, "--embd-dir", home, "-p", "<lora:ink:3>pet", "-n", "pet")
    assert compute_psnr(actual, sdcli.render_image("-m", sd1, *flags)) == float("inf")


def test_sd2_skips_the_last_clip_layer_that_its_checkpoint_omits(sd1):
    part = open_model(model=sd1).parts["clip_l"]
    last_module, out_of_range_module = (f"text_model_encoder_layers_{index}_mlp_fc1" for index in (3, 4))
    assert part.config.num_layers == 3 and not is_unused_layer(part, last_module)
    part = replace(part, role=CLIP_H)
    assert is_unused_layer(part, last_module) and not is_unused_layer(part, out_of_range_module)

"""Tensor layouts that sd-cli or ComfyUI loads give the same image as the upstream layout."""

import json
import re
from pathlib import Path

import diffusers
import pytest
import torch
from safetensors.torch import load_file, save_file

from sdcli.families.model_loader import recognize_model
from sdcli.networks.autoencoder_kl import model as vae
from sdcli.networks.autoencoder_kl.config import VaeConfig
from sdcli.networks.llm.config import VisionConfig
from sdcli.options.models import ModelOptions
from sdcli.runtime.tensor_reading import read_into
from sdcli.specs.network_config import Workload
from tests import layouts, stored, tiny
from tests.networks import loading


def rename_tensors(source, substitutions, path="renamed.safetensors"):
    def apply_substitutions(tensors):
        original_names = set(tensors)
        for pattern, replacement in substitutions:
            for name in list(tensors):
                tensors[re.sub(pattern, replacement, name)] = tensors.pop(name)
        assert set(tensors) != original_names

    return str(tiny.write_modified_copy(source, Path(path), apply_substitutions))


def assert_same_weights(actual_options, expected_options):
    actual, expected = (
        recognize_model(ModelOptions(**options)).parts for options in (actual_options, expected_options)
    )
    assert actual.keys() == expected.keys()
    for role, part in expected.items():
        for name, tensor in part.tensors.items():
            values = [
                read_into(torch.empty(tensor.shape), fused_tensor)
                for fused_tensor in (actual[role].tensors[name], tensor)
            ]
            assert torch.equal(*values), name


CLIP_L, CLIP_G = r"^conditioner\.embedders\.0\.transformer\.", r"^conditioner\.embedders\.1\.model\."
SD_CLI_OPEN_CLIP = [
    (CLIP_G + r"transformer\.resblocks\.", "cond_stage_model.1.transformer.text_model.encoder.layers."),
    (CLIP_G, "cond_stage_model.1.transformer.text_model."),
    (r"\.attn\.in_proj_", ".self_attn.in_proj."),
]


@pytest.mark.parametrize(
    "substitutions",
    [
        [(r"^model\.diffusion_model\.", "transformer.")],
        [(r"^model\.diffusion_model\.", "model.")],
        [(CLIP_L, "te."), (CLIP_G, "te.1.")],
        [(CLIP_L, "clip_l."), (CLIP_G, "clip_g.")],
        [(CLIP_L, "cond_stage_model.transformer."), *SD_CLI_OPEN_CLIP],
        [(r"\.to_out\.0\.", ".to_out.")],
        [(r"label_emb\.0\.0", "add_embedding.linear_1"), (r"label_emb\.0\.2", "add_embedding.linear_2")],
        [(r"\.quant_conv", ".encoder.quant_conv"), (r"\.post_quant_conv", ".decoder.post_quant_conv")],
    ],
)
def test_alternative_sdxl_layouts_load_the_same_weights(sdxl, caplog, substitutions):
    assert_same_weights({"model": rename_tensors(sdxl, substitutions)}, {"model": str(sdxl)})
    assert not caplog.records


@pytest.mark.parametrize(
    ("name", "fused_layer"), [("flux1-dev", "qkv|linear1"), ("sd3", "qkv"), ("z-image-turbo", "qkv")]
)
def test_fused_layers_split_by_sd_cli_load_the_same_weights(flow, name, fused_layer):
    """sd-cli numbers the pieces of a fused layer, and keeps the order of the modulations that diffusers swaps."""
    directory = flow(name)[1]
    path = layouts.write_split_files(directory, Path("parts"))["--diffusion-model"]
    tensors, renamed = load_file(path), {}
    for key, tensor in tensors.items():
        is_last_text_modulation = (
            "context_block.adaLN" in key and len(tensor) == len(tensors["context_embedder.bias"]) * 2
        )
        if name != "z-image-turbo" and (key.startswith("final_layer.adaLN") or is_last_text_modulation):
            tensor = tensor.roll(len(tensor) // 2, 0)
        is_fused = re.search(rf"\.({fused_layer})\.", key)
        for index, piece in enumerate(tensor.chunk(4 if "linear1" in key else 3) if is_fused else [tensor]):
            renamed[key + (f".{index}" if index else "")] = piece.clone()
    save_file(renamed, path)
    assert_same_weights({"model": str(directory), "diffusion_model": str(path)}, {"model": str(directory)})


def test_a_vision_encoder_merged_with_its_llm_loads_the_same_weights(flow):
    directory = flow("qwen-image-edit")[1]
    path = layouts.write_split_files(directory, Path("parts"))["--llm"]
    tensors = {re.sub(r"^model\.visual", "visual", name): tensor for name, tensor in load_file(path).items()}
    for name in [name for name in tensors if ".attn.qkv." in name]:
        pieces = zip("qkv", tensors.pop(name).chunk(3), strict=True)
        tensors |= {name.replace("qkv", f"{letter}_proj"): piece.clone() for letter, piece in pieces}
    save_file({f"text_encoders.llm.{name}": tensor for name, tensor in tensors.items()}, path)
    assert_same_weights({"model": str(directory), "llm": str(path)}, {"model": str(directory)})


def test_a_vae_with_fewer_decoder_channels_matches_diffusers():
    sizes = {"block_out_channels": (16, 16, 32, 32), "decoder_block_out_channels": (8, 8, 24, 24)}
    reference = diffusers.AutoencoderKLFlux2(**sizes, layers_per_block=1, latent_channels=4, norm_num_groups=4).eval()
    scope, config = loading.load_network(VaeConfig, reference.state_dict(), settings={"norm_num_groups": 4})
    image, latent = torch.randn(1, 3, 32, 32), torch.randn(1, 4, 4, 4)
    with torch.inference_mode():
        moments = vae.build_encoder(scope, config)(image.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        pixels = vae.build_decoder(scope, config)(latent.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)
        torch.testing.assert_close(moments, reference.encode(image).latent_dist.parameters, **loading.TOLERANCE)
        torch.testing.assert_close(pixels, reference.decode(latent).sample, **loading.TOLERANCE)
    encoding = Workload(8, 8, (1,), encoded_sizes=((8, 8),))
    assert config.estimate_activation_count(encoding) == VaeConfig(
        4, sizes["block_out_channels"], 1, 4
    ).estimate_activation_count(encoding)


@pytest.mark.parametrize(
    ("name", "flag", "settings", "key"),
    [
        ("z-image-turbo", "--llm", {"rope_scaling": {"type": "yarn", "factor": 4}}, "type"),
        ("z-image-turbo", "--llm", {"partial_rotary_factor": 0.5}, "partial_rotary_factor"),
        ("z-image-turbo", "--llm", {"use_sliding_window": True, "sliding_window": 64}, "sliding_window"),
        ("z-image-turbo", "--llm", {"num_key_value_heads": 7}, "num_key_value_heads"),
        ("z-image-turbo", "--diffusion-model", {"n_heads": 7}, "n_heads"),
        ("flux1-dev", "--diffusion-model", {"eps": 1e-3}, "eps"),
        ("flux1-dev", "--diffusion-model", {"num_layers": 7}, "num_layers"),
        ("flux1-dev", "--t5xxl", {"dense_act_fn": "relu"}, "dense_act_fn"),
    ],
)
def test_settings_in_a_header_config_that_change_the_network_are_rejected(sdcli, flow, name, flag, settings, key):
    directory = flow(name)[1]
    path = layouts.write_split_files(directory, Path("parts"))[flag]
    [(section, original_settings)] = json.loads(tiny.get_sidecar_path(path).read_text()).items()
    tiny.get_sidecar_path(path).unlink()
    save_file(load_file(path), path, {"config": json.dumps({section: original_settings | settings})})
    assert f"sets {key} to" in sdcli.expect_failure("-m", directory, flag, path, "--dry-run")


def test_an_unknown_quant_method_is_rejected_only_for_quantized_weights(sdcli, flow):
    directory = flow("flux1-dev")[1]
    path = layouts.write_split_files(directory, Path("parts"))["--diffusion-model"]
    settings = json.loads(tiny.get_sidecar_path(path).read_text())["transformer"]
    tiny.get_sidecar_path(path).write_text(json.dumps(settings | {"quantization_config": {"quant_method": "sdnq"}}))
    sdcli.expect_success("-m", directory, "--diffusion-model", path, "-p", "a cat", "--dry-run")
    stored.write_unscaled_fp8(path, load_file(path))
    assert "quant_method to 'sdnq'" in sdcli.expect_failure("-m", directory, "--diffusion-model", path, "--dry-run")


def test_gguf_metadata_is_honored_or_rejected(sdcli, flow):
    pipeline, directory = flow("z-image-turbo")
    tensors = load_file(layouts.write_split_files(directory, Path("parts"))["--llm"])
    tensors = {f"model.{name.removeprefix('model.')}": tensor for name, tensor in tensors.items()}
    config, keys = (
        pipeline.text_encoder.config,
        {"qwen3.rope.freq_base": 5e6, "qwen3.attention.layer_norm_rms_epsilon": 1e-5},
    )
    stored.write_llama_cpp_gguf("a.gguf", tensors, "qwen3", config, keys)
    llm = recognize_model(ModelOptions(model=str(directory), llm="a.gguf")).parts["llm"].config
    assert (llm.rope_theta, llm.eps) == (5e6, 1e-5)
    stored.write_llama_cpp_gguf("b.gguf", tensors, "qwen3", config, {"qwen3.rope.scaling.type": "yarn"})
    assert "rope_type to 'yarn'" in sdcli.expect_failure("-m", directory, "--llm", "b.gguf", "--dry-run")
    stored.write_llama_cpp_gguf("c.gguf", tensors, "qwen3vl", config)
    assert "(Qwen3-VL)" in sdcli.expect_failure("-m", directory, "--llm", "c.gguf", "--dry-run")


@pytest.mark.parametrize(
    "frame_names",
    [("v.patch_embd.weight", "v.patch_embd.weight.1"), ("patch_embed.proj.0.weight", "patch_embed.proj.1.weight")],
)
def test_converted_mmproj_patch_weights_map_to_one_fused_tensor(frame_names):
    names = [f"visual.{name}" for name in frame_names]
    targets = [VisionConfig.get_key_map(names).map_name(name) for name in names]
    assert [(target.name, target.piece) for target in targets] == [
        ("patch_embed.proj.weight", 0),
        ("patch_embed.proj.weight", 1),
    ]

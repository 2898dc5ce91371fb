"""Patched weights, compared with weights that PEFT or the test merges separately."""

import copy
import json
import re
import shutil
from dataclasses import replace
from pathlib import Path

import peft
import pytest
import torch
from safetensors.torch import load_file

from sdcli.adapters.lora_loader import attach_loras
from sdcli.checkpoints.formats import FORMATS
from sdcli.checkpoints.tensors import FusedTensor, TensorRef
from sdcli.kernels.reference import Kernels
from sdcli.options.adapters import AdapterOptions
from sdcli.options.tags import LoraTag
from sdcli.planning.weight_layout import make_weight_entry
from sdcli.quantization.quantize import quantize_blocks
from sdcli.runtime import lora_merge, tensor_reading
from sdcli.runtime.packed_weights import PackedWeight, view_as_tensor
from tests.adapters.files import (
    KOHYA_SUFFIXES,
    PEFT_SUFFIXES,
    assert_close,
    assert_same_weights,
    compute_delta,
    create_lora_layer,
    open_model,
    read_values,
    sample_noise,
    save_adapter,
)

CONFIGS = {
    "lora": lambda layers: peft.LoraConfig(r=3, lora_alpha=5, target_modules=layers),
    "dora": lambda layers: peft.LoraConfig(r=3, lora_alpha=5, target_modules=layers, use_dora=True),
    "loha": lambda layers: peft.LoHaConfig(r=3, alpha=5, target_modules=layers),
    "tucker loha": lambda layers: peft.LoHaConfig(r=3, alpha=5, target_modules=layers, use_effective_conv2d=True),
    "lokr": lambda layers: peft.LoKrConfig(r=1, alpha=5, target_modules=layers, decompose_both=True),
    "tucker lokr": lambda layers: peft.LoKrConfig(r=1, alpha=5, target_modules=layers, use_effective_conv2d=True),
}
CONV, UNET = "input_blocks.1.0.in_layers.2", "model.diffusion_model."


def create_peft_adapter(network, algorithm):
    """Return the tensors of a random adapter on every layer of `network`, and a copy of `network` with it merged."""
    layers = [name for name, layer in network.named_modules() if type(layer) in (torch.nn.Linear, torch.nn.Conv2d)]
    wrapped = peft.get_peft_model(copy.deepcopy(network), CONFIGS[algorithm]("|".join(map(re.escape, layers))))
    for parameter in wrapped.parameters():
        if parameter.requires_grad:
            parameter.data = sample_noise(*parameter.shape)
    state = peft.get_peft_model_state_dict(wrapped, save_embedding_layers=False)
    tensors = {name.removeprefix("base_model.model."): tensor.clone() for name, tensor in state.items()}
    return tensors | {f"{name}.alpha": torch.tensor(5) for name in layers}, wrapped.merge_and_unload()


def flatten_module_names(prefix, tensors):
    parts = {name: re.split(r"(?=\.(?:lora_|hada_|lokr_|alpha))", name, maxsplit=1) for name in tensors}
    return {prefix + module.replace(".", "_") + suffix: tensors[name] for name, (module, suffix) in parts.items()}


@pytest.fixture(scope="module")
def unet():
    from diffusers import UNet2DConditionModel

    torch.manual_seed(0)
    return UNet2DConditionModel(
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        block_out_channels=(16, 32),
        layers_per_block=1,
        cross_attention_dim=16,
        attention_head_dim=2,
        norm_num_groups=4,
    )


@pytest.mark.parametrize("algorithm", CONFIGS)
def test_every_algorithm_matches_peft_on_every_unet_layer(sd1, unet, algorithm):
    tensors, merged = create_peft_adapter(unet, algorithm)
    save_adapter("adapter", flatten_module_names("lora_unet_", tensors))
    unet.save_pretrained("base")
    merged.save_pretrained("merged")
    actual = open_model("<lora:adapter:1>", model=sd1, diffusion_model="base")
    assert_same_weights(actual, open_model(model=sd1, diffusion_model="merged"))


@pytest.mark.parametrize("name", ["flux1-dev", "chroma", "flux2-dev", "sd3.5", "z-image-turbo", "qwen-image"])
def test_lora_matches_peft_on_every_transformer_and_encoder_layer(flow, name):
    pipeline, directory = flow(name)
    shutil.copytree(directory, name)
    dotted, flat = {}, {}
    for key, prefix in (
        ("transformer", "lora_transformer_"),
        ("text_encoder", "lora_te1_"),
        ("text_encoder_2", "lora_te2_"),
    ):
        network = getattr(pipeline, key, None)
        if network is None or (key != "transformer" and name in ("flux2-dev", "qwen-image")):
            continue
        tensors, merged = create_peft_adapter(network, "dora" if name == "sd3.5" else "lora")
        merged.save_pretrained(Path(name, key))
        dotted |= {f"{key}.{tensor_name}": tensor for tensor_name, tensor in tensors.items()}
        flat |= flatten_module_names(prefix, tensors)
    save_adapter("dotted", dotted)
    save_adapter("flat", flat)
    expected = open_model(model=name)
    roles = [role for role, part in expected.parts.items() if part.role.component != "vae"]
    assert_same_weights(open_model("<lora:dotted:0.25><lora:flat:0.75>", model=directory), expected, roles)


@pytest.mark.parametrize("fused", [False, True])
def test_every_naming_convention_gives_the_same_delta(flow, fused):
    directory = flow("flux1-dev")[1]
    files, tensors = {"model": directory}, open_model(model=directory).parts["diffusion_model"].tensors
    if fused:
        save_adapter("whole", {name: read_values(tensor) for name, tensor in tensors.items()})
        shutil.copy(directory / "transformer/config.json", "config.json")
        files["diffusion_model"] = Path("whole.safetensors").rename("diffusion_pytorch_model.safetensors")
    name = "double_blocks.0.img_attn.qkv"
    hidden_size = tensors[f"{name}.weight"].shape[1]
    down, up = sample_noise(4, hidden_size), sample_noise(3 * hidden_size, 4)
    separate_projections = {}
    for letter, rows in zip("qkv", up.chunk(3), strict=True):
        separate_projections |= {
            f"transformer.transformer_blocks.0.attn.to_{letter}{suffix}": tensor
            for suffix, tensor in zip(PEFT_SUFFIXES, (down, rows), strict=True)
        }
    flat = "lora_unet_double_blocks_0_img_attn_qkv"
    for index, lora_tensors in enumerate(
        (
            separate_projections,
            {f"diffusion_model.{name}{KOHYA_SUFFIXES[0]}": down, f"diffusion_model.{name}{KOHYA_SUFFIXES[1]}": up},
            {flat + KOHYA_SUFFIXES[0]: down, flat + KOHYA_SUFFIXES[1]: 2 * up, f"{flat}.alpha": torch.tensor(2.0)},
            {
                f"double_blocks.0.processor.qkv_lora1.{side}.weight": tensor
                for side, tensor in (("down", down), ("up", up))
            },
        )
    ):
        save_adapter(index, lora_tensors)
        assert_close(compute_delta(f"<lora:{index}:0.7>", f"{name}.weight", **files), 0.7 * up @ down)

    row_count = tensors["single_blocks.0.linear1.weight"].shape[0]
    expected, lora_tensors = torch.zeros(row_count, hidden_size), {}
    for module, rows, suffixes in (
        ("single_transformer_blocks.0.attn.to_v", slice(2 * hidden_size, 3 * hidden_size), PEFT_SUFFIXES),
        ("single_transformer_blocks.0.proj_mlp", slice(3 * hidden_size, row_count), PEFT_SUFFIXES),
        ("single_blocks.0.processor.qkv_lora", slice(3 * hidden_size), (".down.weight", ".up.weight")),
    ):
        layer_tensors, delta = create_lora_layer(module, expected[rows].shape, suffixes)
        lora_tensors |= layer_tensors
        expected[rows] = torch.where(expected[rows] == 0, delta, expected[rows])  # to_v wins over the fused qkv
    save_adapter("single", lora_tensors)
    assert_close(compute_delta("<lora:single:1>", "single_blocks.0.linear1.weight", **files), expected)


@pytest.mark.parametrize("module", ["lora_unet_joint_blocks_0_x_block_mlp_fc1", "joint_blocks.0.x_block.mlp.fc1"])
def test_sd3_upstream_names_are_recognized(flow, module):
    directory, name = flow("sd3")[1], "double_blocks.0.img_mlp.0.weight"
    tensors, delta = create_lora_layer(module, open_model(model=directory).parts["diffusion_model"].tensors[name].shape)
    save_adapter("adapter", tensors)
    assert_close(compute_delta("<lora:adapter:1>", name, model=directory), delta)


def test_dense_kronecker_factors_ignore_alpha(flow):
    pipeline, directory = flow("qwen-image")
    hidden_size, module = pipeline.transformer.inner_dim, "lora_unet_transformer_blocks_0_attn_add_k_proj"
    outer, inner, alpha = (
        sample_noise(4, 4),
        sample_noise(hidden_size // 4, hidden_size // 4),
        torch.tensor(1e10, dtype=torch.bfloat16),
    )
    save_adapter("adapter", {f"{module}.lokr_w1": outer, f"{module}.lokr_w2": inner, f"{module}.alpha": alpha})
    actual = compute_delta("<lora:adapter:1>", "double_blocks.0.txt_attn.qkv.weight", model=directory)
    assert_close(actual, torch.kron(torch.tensor([[0.0], [1], [0]]), torch.kron(outer, inner)))


def test_encoder_prefix_selects_the_encoder(sdxl):
    clip_l_tensors, clip_l_delta = create_lora_layer(
        "lora_te1_text_model_encoder_layers_0_mlp_fc1", (32, 16), alpha=2.0
    )
    suffixes = (".lora_linear_layer.down.weight", ".lora_linear_layer.up.weight")
    clip_g_tensors, clip_g_delta = create_lora_layer(
        "text_encoder_2.text_model.encoder.layers.0.self_attn.q_proj", (24, 24), suffixes
    )
    save_adapter("adapter", clip_l_tensors | clip_g_tensors)
    mlp_name, attention_name = "encoder.layers.0.mlp.fc1.weight", "encoder.layers.0.self_attn.qkv_proj.weight"
    assert_close(compute_delta("<lora:adapter:1>", mlp_name, "clip_l", model=sdxl), clip_l_delta)
    assert_close(
        compute_delta("<lora:adapter:1>", attention_name, "clip_g", model=sdxl),
        torch.cat([clip_g_delta, torch.zeros(48, 24)]),
    )
    assert not compute_delta("<lora:adapter:1>", mlp_name, "clip_g", model=sdxl).any()


def test_legacy_diffusers_attention_processor_names_are_recognized(sd1):
    module = "unet.mid_block.attentions.0.transformer_blocks.0.attn2.processor.to_out_lora"
    tensors, delta = create_lora_layer(module, (32, 32), (".down.weight", ".up.weight"))
    save_adapter("adapter", tensors)
    name = "middle_block.1.transformer_blocks.0.attn2.to_out.0.weight"
    assert_close(compute_delta("<lora:adapter:1>", name, model=sd1), delta)


def test_diffusers_header_alpha_is_applied(sd1):
    tensors, delta = create_lora_layer("unet.time_embedding.linear_1", (64, 16), PEFT_SUFFIXES, rank=4)
    save_adapter("adapter", tensors, lora_adapter_metadata=json.dumps({"unet.r": 4, "unet.lora_alpha": 1}))
    assert_close(compute_delta("<lora:adapter:1>", "time_embed.0.weight", model=sd1), delta / 4)


def test_tucker_locon_with_input_dora_combines_with_dense_differences(sd1):
    base, module = load_file(sd1)[f"{UNET}{CONV}.weight"].float(), f"diffusion_model.{CONV}"
    down, core, up = sample_noise(3, 16, 1, 1), sample_noise(3, 3, 3, 3), sample_noise(16, 3, 1, 1)
    magnitudes, difference, bias = sample_noise(1, 16, 1, 1), sample_noise(16, 16, 3, 3), sample_noise(16)
    factors = {"lora_down.weight": down, "lora_mid.weight": core, "lora_up.weight": up, "dora_scale": magnitudes}
    save_adapter("dora", {f"{module}.{name}": tensor for name, tensor in factors.items()})
    save_adapter("diff", {f"{module}.diff": difference, f"{module}.diff_b": bias})
    adapted_weight = base + torch.einsum("om,mnyx,ni->oiyx", up[:, :, 0, 0], core, down[:, :, 0, 0])
    adapted_weight *= magnitudes / adapted_weight.square().sum((0, 2, 3), keepdim=True).sqrt()
    tags = "<lora:diff:-1><lora:dora:0.5><lora:diff.safetensors:3>"
    assert_close(compute_delta(tags, f"{CONV}.weight", model=sd1), 0.5 * (adapted_weight - base) + 2 * difference)
    assert_close(compute_delta(tags, f"{CONV}.bias", model=sd1), 2 * bias)


def test_control_lora_adds_input_columns_and_replaces_norms(flow):
    directory = flow("flux1-dev")[1]
    before, norm = open_model(model=directory).parts["diffusion_model"].tensors, "single_blocks.0.norm.key_norm"
    (hidden_size, input_count), gains = before["img_in.weight"].shape, sample_noise(*before[f"{norm}.weight"].shape)
    (control_tensors, control_delta), (plain_tensors, plain_delta) = (
        create_lora_layer("img_in", (hidden_size, multiple * input_count), PEFT_SUFFIXES) for multiple in (2, 1)
    )
    save_adapter(
        "depth", control_tensors | {"img_in.lora_B.bias": (bias := sample_noise(hidden_size)), f"{norm}.scale": gains}
    )
    save_adapter("another", plain_tensors)
    model = open_model("<lora:depth:1><lora:another:1>", model=directory)
    after = model.parts["diffusion_model"].tensors
    control_delta[:, :input_count] += read_values(before["img_in.weight"]) + plain_delta
    assert_close(read_layer_weight(after["img_in.weight"]), control_delta)
    assert_close(read_values(after["img_in.bias"]), read_values(before["img_in.bias"]) + bias)
    assert_close(read_values(after[f"{norm}.weight"]), gains)
    assert (model.traits.capabilities.concat_conditioning, model.traits.defaults.sampling.guidance) == ("control", 10)


def read_layer_weight(tensor):
    """Return `tensor` as a layer receives it. It is read twice, to check that a read does not modify the buffer."""
    layout_entry = make_weight_entry("adapter", tensor, FORMATS["F32"])
    buffer = tensor_reading.read_entry(torch.empty(layout_entry.nbytes, dtype=torch.uint8), layout_entry)
    if layout_entry.is_dense:
        return view_as_tensor(buffer, layout_entry).float()
    weight = PackedWeight(layout_entry, lambda: buffer, Kernels(torch.float32))
    weight.to_dense(torch.float32)
    return torch.cat([weight.get_rows(rows, torch.float32) for rows in (slice(0, 5), slice(5, tensor.shape[0]))])


@pytest.mark.parametrize("algorithm", ["lora", "dora", "loha", "lokr"])
@pytest.mark.parametrize("format_name", ["Q8_0", "Q5_0", "F8_E4M3", "BF16"])
def test_delta_smaller_than_one_quantization_step_is_preserved(sd1, monkeypatch, algorithm, format_name):
    monkeypatch.setattr(lora_merge, "CHUNK_ELEMENTS", 200)
    monkeypatch.setattr(tensor_reading, "READ_CHUNK_BYTES", 2000)
    model, layer, storage_format = (
        open_model(model=sd1),
        "middle_block.1.transformer_blocks.0.attn1",
        FORMATS[format_name],
    )
    part, name = model.parts["diffusion_model"], f"{layer}.to_qkv.weight"
    original_weight = read_values(part.tensors[name])
    data = (
        quantize_blocks(storage_format, original_weight.flatten())
        if storage_format.is_packed
        else original_weight.to(tensor_reading.get_torch_dtype(storage_format)).view(torch.uint8)
    )
    Path("coarse").write_bytes(data.numpy().tobytes())
    quantized_tensor = FusedTensor((TensorRef(Path("coarse"), 0, (96, 32), storage_format),))
    model = replace(model, parts={"diffusion_model": replace(part, tensors={**part.tensors, name: quantized_tensor})})

    expected, (up_1, up_2), (down_1, down_2) = (
        read_values(quantized_tensor),
        sample_noise(2, 32, 3),
        sample_noise(2, 3, 32),
    )
    outer, inner, magnitudes, base = sample_noise(4, 4), sample_noise(8, 8), 1 + sample_noise(32, 1), expected[32:64]
    pair = {"lora_up.weight": up_1, "lora_down.weight": down_1}
    factors, delta = {
        "lora": (pair, up_1 @ down_1),
        "dora": (
            pair | {"dora_scale": magnitudes},
            magnitudes * torch.nn.functional.normalize(base + up_1 @ down_1) - base,
        ),
        "loha": (
            {"hada_w1_a": up_1, "hada_w1_b": down_1, "hada_w2_a": up_2, "hada_w2_b": down_2},
            (up_1 @ down_1) * (up_2 @ down_2),
        ),
        "lokr": ({"lokr_w1": outer, "lokr_w2": inner}, torch.kron(outer, inner)),
    }[algorithm]
    save_adapter("adapter", {f"{layer}.to_k.{suffix}": tensor for suffix, tensor in factors.items()})
    expected[32:64] += 1e-3 * delta
    tensor = attach_loras(model, [LoraTag("adapter", 1e-3)], AdapterOptions()).parts["diffusion_model"].tensors[name]
    for read_weight in (read_layer_weight, read_values):
        actual = torch.cat([read_weight(tensor.slice_rows(0, 41)), read_weight(tensor.slice_rows(41, 96))])
        torch.testing.assert_close(actual, expected, atol=1e-7, rtol=0)

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

from sdcli.checkpoints.files import read_weights
from sdcli.runtime.tensor_reading import read_tensor
from tests.stored import encode_description

INT8 = {"format": "int8_tensorwise"}
ROTATION = {"convrot": True, "convrot_groupsize": 4}
HADAMARD = (torch.ones(4, 4) - 2 * torch.eye(4).flip(0)) / 2
CODES = torch.arange(-16, 16, dtype=torch.int8).view(4, 8)
SCALE = torch.tensor([[0.5], [1.0], [2.0], [4.0]])
UNROTATED = ((CODES * SCALE).view(4, 2, 4) @ HADAMARD).view(4, 8)


def describe_in_header(layers):
    return {"_quantization_metadata": json.dumps({"layers": layers})}


def read_layer(description=None, header=None, layer="blocks.0.q", **overrides):
    tensors = {"weight": CODES, "weight_scale": SCALE, "comfy_quant": description and encode_description(**description)}
    tensors = {f"{layer}.{suffix}": tensor for suffix, tensor in (tensors | overrides).items() if tensor is not None}
    save_file(tensors, "model.safetensors", header and describe_in_header(header))
    return read_weights(Path("model.safetensors")).tensors[f"{layer}.weight"]


def dequantize_weight(ref):
    assert ref.format.is_readable, ref.format.name
    return read_tensor(ref, torch.device("cpu"))


@pytest.mark.parametrize(
    "arguments",
    [
        {"description": INT8 | {"params": ROTATION}},
        {"description": INT8 | {"convrot": True, "params": {"convrot": False, "convrot_groupsize": "4"}}},
        {"description": INT8 | ROTATION | {"orig_dtype": "torch.bfloat16", "orig_shape": [4, 8], "permute": False}},
        {"header": {"blocks.0.q": INT8 | {"params": ROTATION}}},
        {"header": {"blocks.0.q": INT8 | ROTATION}, "description": INT8},
        {"header": {"blocks.0.q": INT8 | ROTATION}, "layer": "text_encoders.llm.blocks.0.q"},
        {"header": {"model.diffusion_model.blocks.0.q": INT8 | ROTATION}},
    ],
)
def test_rotation_is_applied_wherever_it_is_declared(arguments):
    torch.testing.assert_close(dequantize_weight(read_layer(**arguments)), UNROTATED)


def test_a_top_level_key_overrides_params():
    ref = read_layer(INT8 | {"convrot": False, "params": ROTATION})
    torch.testing.assert_close(dequantize_weight(ref), CODES * SCALE)


def test_every_shard_contributes_its_descriptions():
    for name in "ab":
        tensors = {f"{name}.weight": CODES, f"{name}.weight_scale": SCALE}
        save_file(tensors, f"{name}.safetensors", describe_in_header({name: INT8 | ROTATION}))
    Path("index.json").write_text(json.dumps({"weight_map": {name: f"{name}.safetensors" for name in "ab"}}))
    tensors = read_weights(Path("index.json")).tensors
    for name in "ab":
        torch.testing.assert_close(dequantize_weight(tensors[f"{name}.weight"]), UNROTATED)


FP8 = CODES.to(torch.float8_e4m3fn)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({"description": INT8 | {"zero_point": 3}}, "unknown key zero_point"),
        ({"description": INT8 | {"params": {"transposed": True}}}, "unknown key transposed"),
        ({"description": INT8 | {"orig_shape": [8, 4]}}, "orig_shape"),
        ({"description": {"format": "convrot_w4a4"}}, "convrot_w4a4"),
        ({"description": INT8, "weight": FP8}, "stored as F8_E4M3"),
        ({"description": INT8 | ROTATION, "header": {"blocks.0.q": {"convrot": False}}}, "convrot=False"),
        ({"header": {"blocks.0.q": "mxfp8"}, "weight": FP8, "weight_scale": None}, "mxfp8"),
        ({"weight": FP8, "weight_scale": None, "scale": SCALE}, "with scale"),
        ({"comfy_quant": torch.zeros(8, dtype=torch.uint8)}, "not a JSON object"),
        ({"svd_up": torch.ones(4, 1)}, "svd_up"),
        ({"weight_format": torch.tensor(2, dtype=torch.uint8)}, "weight_format"),
    ],
)
def test_unknown_quantization_is_rejected_by_name(arguments, expected):
    stored_format = read_layer(**arguments).format
    assert not stored_format.is_readable and expected in stored_format.name


def test_a_dequantized_weight_ignores_a_stale_header():
    ref = read_layer(header={"blocks.0.q": "nvfp4"}, weight=UNROTATED, weight_scale=None)
    torch.testing.assert_close(dequantize_weight(ref), UNROTATED)

"""Writers of common quantized formats. Each returns the values that the format's reference library reads back."""

import json
import math
import re

import gguf
import numpy as np
import torch
from bitsandbytes import functional as bnb
from safetensors.torch import save_file

from sdcli.checkpoints.formats import FORMATS
from sdcli.quantization.quantize import quantize_blocks


def _quantize_gguf(tensor, ggml_type, use_sdcli_encoder=False):
    """Return the encoded array and its dequantized values. The gguf package reads K-quants, but cannot write them."""
    ggml_type = gguf.GGMLQuantizationType[ggml_type]
    if use_sdcli_encoder or ggml_type.name.endswith("_K"):
        data = quantize_blocks(FORMATS[ggml_type.name], tensor.flatten()).view(*tensor.shape[:-1], -1).numpy()
    else:
        data = gguf.quants.quantize(tensor.contiguous().numpy(), ggml_type)
    return data, torch.from_numpy(gguf.quants.dequantize(data, ggml_type).copy())


def round_trip_gguf(tensor, ggml_type):
    """Return `tensor` after quantization. It uses sdcli's choice of scales, which tests/quantization tests."""
    return _quantize_gguf(tensor, ggml_type, use_sdcli_encoder=ggml_type.startswith("Q"))[1]


def write_gguf(path, tensors, select_type, architecture=None, keys=None):
    writer, values = gguf.GGUFWriter(path, architecture or ""), {}
    if not architecture:
        writer.kv_data[0].clear()
    for key, value in (keys or {}).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, tensor in tensors.items():
        data, values[name] = _quantize_gguf(tensor, ggml_type := select_type(tensor))
        writer.add_tensor(name, data, raw_dtype=gguf.GGMLQuantizationType[ggml_type])
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return values


def write_city96_gguf(path, tensors):
    """Write city96's layout: tensors are reshaped to K-quant rows of 256, with their shapes in the header."""
    reshaped_names = {
        name
        for name, tensor in tensors.items()
        if tensor.ndim > 1 and tensor.numel() % 256 == 0 and tensor.shape[-1] % 256
    }
    keys = {f"comfy.gguf.orig_shape.{name}": list(tensors[name].shape) for name in sorted(reshaped_names)}
    stored_tensors = {
        name: tensor.reshape(-1, 256) if name in reshaped_names else tensor for name, tensor in tensors.items()
    }

    def select_type(tensor):
        return "F32" if tensor.ndim == 1 else "BF16" if tensor.shape[-1] % 256 else ("Q4_K", "Q6_K")[len(tensor) % 2]

    values = write_gguf(path, stored_tensors, select_type, "flux", keys)
    return {name: values[name].view(tensor.shape) for name, tensor in tensors.items()}


def write_sd_cli_gguf(path, tensors, prefix=""):
    """Write sd-cli's layout: no metadata, at most four dimensions, no leading 1, and quantized norms."""

    def reduce_shape(sizes):
        sizes = (sizes[0] * sizes[1], *sizes[2:]) if len(sizes) == 5 else sizes
        return sizes[next((axis for axis, size in enumerate(sizes) if size > 1), -1) :]

    stored_tensors = {prefix + name: tensor.reshape(reduce_shape(tensor.shape)) for name, tensor in tensors.items()}
    values = write_gguf(path, stored_tensors, lambda tensor: "F16" if tensor.shape[-1] % 32 else "Q8_0")
    return {name: values[prefix + name].view(tensor.shape) for name, tensor in tensors.items()}


def _select_mixed_type(tensor):
    """Mix types among the pieces of one fused weight, as llama.cpp's presets do."""
    return "F32" if tensor.ndim != 2 or tensor.shape[-1] % 32 else "Q5_1" if len(tensor) == 16 else "Q8_0"


def write_llama_cpp_gguf(path, tensors, architecture, config, extra_keys=None):
    """Write llama.cpp's layout with the gguf package's names. Tensors without such a name are returned unchanged."""
    architecture_id = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    name_map = gguf.get_tensor_name_map(architecture_id, 64)
    gguf_names = {
        name: re.sub(r"language_model\.(model\.)?", "model.", name).replace("model.model.", "model.")
        for name in tensors
    }
    gguf_names = {name: name_map.get_name(gguf_name, (".weight", ".bias")) for name, gguf_name in gguf_names.items()}
    gguf_names = {name: gguf_name for name, gguf_name in gguf_names.items() if gguf_name}

    def permute_rope_rows(name, tensor, inverse=False):
        if architecture not in ("llama", "mistral3") or not re.search(r"[qk]_proj", name):
            return tensor
        return (
            tensor.unflatten(0, (-1, config.head_dim // 2, 2) if inverse else (-1, 2, config.head_dim // 2))
            .transpose(1, 2)
            .flatten(0, 2)
        )

    keys = {f"{architecture}.attention.head_count": config.num_attention_heads} | (extra_keys or {})
    keys |= {"tokenizer.ggml.tokens": list("abcdefghijkl"), "tokenizer.ggml.token_type": [1] * 12}
    if sections := getattr(config, "rope_parameters", {}).get("mrope_section"):
        keys[f"{architecture}.rope.dimension_sections"] = [*sections, 0]
    stored_tensors = {gguf_name: permute_rope_rows(name, tensors[name]) for name, gguf_name in gguf_names.items()}
    values = write_gguf(path, stored_tensors, _select_mixed_type, architecture, keys)
    return tensors | {
        name: permute_rope_rows(name, values[gguf_name], inverse=True) for name, gguf_name in gguf_names.items()
    }


def write_mmproj_gguf(path, tensors, config):
    names, pieces, stored_tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, config.depth), {}, {}
    for name, tensor in tensors.items():
        if "visual." not in name:
            continue
        if "patch_embed" in name:
            pieces[name] = ["v.patch_embd.weight", "v.patch_embd.weight.1"]
            stored_tensors |= zip(pieces[name], tensor.unbind(2), strict=True)
        else:
            split_names = [name.replace("qkv", letter) for letter in "qkv"] if "qkv" in name else [name]
            pieces[name] = [
                names.get_name(split_name.removeprefix("model."), (".weight", ".bias")) for split_name in split_names
            ]
            stored_tensors |= zip(pieces[name], tensor.chunk(len(split_names)), strict=True)
    keys = {"clip.vision.attention.head_count": config.num_heads}
    keys["clip.vision.n_wa_pattern"] = config.fullatt_block_indexes[0] + 1
    values = write_gguf(path, stored_tensors, _select_mixed_type, "clip", keys)
    piece_values = {name: [values[piece_name] for piece_name in piece_names] for name, piece_names in pieces.items()}
    return {
        name: torch.stack(chunks, 2) if "patch_embed" in name else torch.cat(chunks)
        for name, chunks in piece_values.items()
    }


def encode_description(**description):
    return torch.from_numpy(np.frombuffer(json.dumps(description).encode(), np.uint8).copy())


def _write_quantized_layers(path, tensors, quantize_layer, extra=None, header=None):
    """`quantize_layer` returns a linear layer's tensors, keyed by suffix, and its dequantized weight."""
    stored_tensors, values, layers = dict(tensors), dict(tensors), []
    for name, tensor in tensors.items():
        if tensor.ndim == 2 and name.endswith(".weight") and not re.search("embed_tokens|shared|attention_bias", name):
            layers.append(name.removesuffix(".weight"))
            layer_tensors, values[name] = quantize_layer(tensor)
            stored_tensors |= {f"{layers[-1]}.{suffix}": value for suffix, value in layer_tensors.items()}
    metadata = {"_quantization_metadata": json.dumps({"layers": dict.fromkeys(layers, header)})} if header else None
    save_file(stored_tensors | (extra or {}), path, metadata)
    return values


def _quantize_scaled(tensor, dtype, per_row):
    max_value = 127 if dtype == torch.int8 else 448
    scale = (tensor.abs().amax(1, keepdim=True) if per_row else tensor.abs().max()) / max_value
    codes = ((tensor / scale).round() if dtype == torch.int8 else tensor / scale).to(dtype)
    return codes, scale, codes.float() * scale


def write_unscaled_fp8(path, tensors):
    """Write every tensor as unscaled fp8, including biases and norms."""
    stored_tensors = {name: tensor.to(torch.float8_e4m3fn) for name, tensor in tensors.items()}
    save_file(stored_tensors, path)
    return {name: tensor.float() for name, tensor in stored_tensors.items()}


def write_legacy_scaled_fp8(path, tensors):
    def quantize_layer(tensor):
        codes, scale, values = _quantize_scaled(tensor, torch.float8_e4m3fn, False)
        return {"weight": codes, "scale_weight": scale, "scale_input": torch.tensor(3.0)}, values

    return _write_quantized_layers(
        path, tensors, quantize_layer, {"scaled_fp8": torch.empty(0, dtype=torch.float8_e4m3fn)}
    )


def write_comfy_quant_fp8(path, tensors):
    def quantize_layer(tensor):
        codes, scale, values = _quantize_scaled(tensor, torch.float8_e5m2, True)
        return {
            "weight": codes,
            "weight_scale": scale[:, 0],
            "comfy_quant": encode_description(format="float8_e5m2"),
        }, values

    return _write_quantized_layers(path, tensors, quantize_layer)


def write_header_described_fp8(path, tensors):
    def quantize_layer(tensor):
        codes, scale, values = _quantize_scaled(tensor, torch.float8_e4m3fn, False)
        return {"weight": codes, "weight_scale": scale, "input_scale": torch.tensor(3.0)}, values

    return _write_quantized_layers(path, tensors, quantize_layer, header={"format": "float8_e4m3fn"})


def write_int8(path, tensors):
    def quantize_layer(tensor):
        codes, scale, values = _quantize_scaled(tensor, torch.int8, True)
        return {
            "weight": codes,
            "weight_scale": scale,
            "comfy_quant": encode_description(format="int8_tensorwise"),
        }, values

    return _write_quantized_layers(path, tensors, quantize_layer)


def write_rotated_int8(path, tensors):
    """ComfyUI's convrot: each group of a row is rotated by a regular Hadamard matrix, which is its own inverse."""
    hadamard_4 = torch.ones(4, 4) - 2 * torch.eye(4).flip(0)
    rotation = torch.kron(hadamard_4, hadamard_4) / math.sqrt(16)

    def rotate_rows(rows):
        return (rows.unflatten(1, (-1, 16)) @ rotation).flatten(1)

    def quantize_layer(tensor):
        codes, scale, values = _quantize_scaled(rotate_rows(tensor), torch.int8, True)
        marker = encode_description(format="int8_tensorwise", convrot=True, convrot_groupsize=16)
        return {"weight": codes, "weight_scale": scale, "comfy_quant": marker}, rotate_rows(values)

    return _write_quantized_layers(path, tensors, quantize_layer)


def write_bnb_int8(path, tensors):
    def quantize_layer(tensor):
        codes, row_absmax, _ = bnb.int8_vectorwise_quant(tensor.half())
        layer_tensors = {
            "weight": codes,
            "SCB": row_absmax.float(),
            "weight_format": torch.tensor(0, dtype=torch.uint8),
        }
        return layer_tensors, bnb.int8_vectorwise_dequant(codes, row_absmax.float())

    return _write_quantized_layers(path, tensors, quantize_layer)


def write_nf4(path, tensors, nested=False, quant_type="nf4"):
    def quantize_layer(tensor):
        codes, state = bnb.quantize_4bit(tensor, blocksize=64, compress_statistics=nested, quant_type=quant_type)
        layer_tensors = {f"weight.{key}": value.clone() for key, value in state.as_dict(packed=True).items()}
        return layer_tensors | {"weight": codes}, bnb.dequantize_4bit(codes, state)

    return _write_quantized_layers(path, tensors, quantize_layer)

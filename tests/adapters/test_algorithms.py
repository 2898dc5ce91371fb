"""Adapters that transform the model's own weight, against the same transforms as dense matrices."""

import pytest
import torch

from sdcli.runtime import lora_merge, tensor_reading
from tests.adapters.files import (
    assert_close,
    compute_delta,
    open_model,
    prefix_keys,
    read_values,
    sample_noise,
    save_adapter,
)
from tests.adapters.test_weights import read_layer_weight

ATTENTION = "middle_block.1.transformer_blocks.0.attn1"
# The adapter's module, the model's tensor, and the module's rows in it.
LAYERS = {
    "linear": ("time_embed.0", "time_embed.0.weight", slice(64)),
    "fused": (f"{ATTENTION}.to_k", f"{ATTENTION}.to_qkv.weight", slice(32, 64)),
    "convolution": ("input_blocks.1.0.in_layers.2", "input_blocks.1.0.in_layers.2.weight", slice(16)),
}


def compute_cayley_blocks(blocks, limit):
    skew, identity = blocks - blocks.mT, torch.eye(blocks.shape[-1])
    skew = skew * min(1, limit / skew.norm()) if limit else skew
    return (identity + skew) @ (identity - skew).inverse()


def create_oft(weight, constraint=0.0):
    blocks = sample_noise(len(weight) // 4, 4, 4)
    rotation = torch.block_diag(*compute_cayley_blocks(blocks, constraint * len(weight)))
    return {"oft_blocks": blocks, "alpha": torch.tensor(constraint)}, rotation.T @ weight.flatten(1)


def create_boft(weight):
    blocks, gains, merged = sample_noise(3, len(weight) // 4, 4, 4), 1 + sample_noise(len(weight), 1), weight.flatten(1)
    for stage, rotations in enumerate(compute_cayley_blocks(blocks, 0)):
        half_size = 2 * 2**stage
        order = [
            start + offset + side
            for start in range(0, len(weight), 2 * half_size)
            for offset in range(half_size)
            for side in (0, half_size)
        ]
        permutation = torch.eye(len(weight))[order]
        merged = permutation.T @ torch.block_diag(*rotations) @ permutation @ merged
    return {"oft_blocks": blocks, "rescale": gains, "alpha": torch.tensor(0)}, gains * merged


def create_glora(weight, suffixes=("a1", "a2", "b1", "b2")):
    (outputs, inputs, *kernel), ones = weight.shape, [1] * (weight.ndim - 2)
    factors = (
        sample_noise(inputs, 3, *ones),
        sample_noise(3, inputs, *ones),
        sample_noise(outputs, 3, *ones),
        sample_noise(3, inputs, *kernel),
    )
    a_up, a_down, b_up, b_down = (factor.flatten(1) for factor in factors)
    delta = b_up @ b_down + (weight.movedim(1, -1) @ a_up @ a_down).movedim(-1, 1).flatten(1)
    tensors = {f"{suffix}.weight": factor for suffix, factor in zip(suffixes, factors, strict=True)}
    return tensors | {"alpha": torch.tensor(1.5)}, weight.flatten(1) + delta / 2


def create_ia3(weight, axis):
    gains = sample_noise(weight.shape[axis])
    merged = (weight.movedim(axis, -1) * (1 + gains)).movedim(-1, axis)
    return {"weight": gains.view(1, -1, 1, 1) if weight.ndim > 2 else gains, "on_input": torch.tensor(axis)}, merged


def create_decomposed_glora(weight):
    (tensors, merged), magnitudes = create_glora(weight), 1 + sample_noise(len(weight), 1)
    return tensors | {"dora_scale": magnitudes}, magnitudes * torch.nn.functional.normalize(merged)


def create_replacement(weight):
    return {"set_weight": (merged := sample_noise(*weight.shape))}, merged


ALGORITHMS = {
    "oft": create_oft,
    "constrained oft": lambda weight: create_oft(weight, 0.01),
    "boft": create_boft,
    "glora": create_glora,
    "early glora": lambda weight: create_glora(weight, ("a2", "a1", "b2", "b1")),
    "decomposed glora": create_decomposed_glora,
    "ia3 on outputs": lambda weight: create_ia3(weight, 0),
    "ia3 on inputs": lambda weight: create_ia3(weight, 1),
    "set_weight": create_replacement,
}


@pytest.mark.parametrize("layer", LAYERS)
@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_merged_and_unmerged_weights_equal_the_dense_transform(sd1, monkeypatch, algorithm, layer):
    monkeypatch.setattr(lora_merge, "CHUNK_ELEMENTS", 200)
    monkeypatch.setattr(tensor_reading, "READ_CHUNK_BYTES", 2000)
    module, name, rows = LAYERS[layer]
    expected = read_values(open_model(model=sd1).parts["diffusion_model"].tensors[name])
    tensors, merged = ALGORITHMS[algorithm](expected[rows])
    save_adapter("ink", prefix_keys(f"diffusion_model.{module}", tensors))
    expected[rows] = expected[rows].lerp(merged.reshape(expected[rows].shape), 0.75)
    split_row = rows.stop - 7  # inside a block of the rotations
    for mode in ("merge", "forward"):
        model = open_model("<lora:ink:0.75>", {"lora_apply_mode": mode}, model=sd1)
        tensor = model.parts["diffusion_model"].tensors[name]
        read_weight = read_values if mode == "merge" else read_layer_weight
        assert_close(
            torch.cat(
                [read_weight(tensor.slice_rows(0, split_row)), read_weight(tensor.slice_rows(split_row, len(expected)))]
            ),
            expected,
        )


def test_lora_on_a_lookup_table(sd1):
    module, down, up = "text_encoder.text_model.embeddings.position_embedding", sample_noise(2, 77), sample_noise(16, 2)
    save_adapter("ink", prefix_keys(module, {"lora_embedding_A": down, "lora_embedding_B": up}))
    assert_close(
        compute_delta("<lora:ink>", "embeddings.position_embedding.weight", "clip_l", model=sd1), (up @ down).T
    )

"""Tests of the key maps against diffusers' checkpoint converters, on tensors whose values are unique row indices."""

from dataclasses import replace
from pathlib import Path

import pytest
import torch
from diffusers.loaders import single_file_utils as converters
from safetensors.torch import save_file

from dev.pipelines import VAE_BLOCKS
from sdcli.checkpoints.files import read_weights
from sdcli.runtime.tensor_reading import read_into
from tests import published

REDUCED_DEPTH = {"num_double_blocks": 2, "num_single_blocks": 2}
CASES = {
    "flux1": (replace(published.FLUX1, **REDUCED_DEPTH), converters.convert_flux_transformer_checkpoint_to_diffusers),
    "chroma": (
        replace(published.CHROMA, **REDUCED_DEPTH),
        converters.convert_chroma_transformer_checkpoint_to_diffusers,
    ),
    "flux2": (
        replace(published.KLEIN_4B, has_guidance=True, **REDUCED_DEPTH),
        converters.convert_flux2_transformer_checkpoint_to_diffusers,
    ),
    "sd3": (replace(published.SD3, num_double_blocks=3), converters.convert_sd3_transformer_checkpoint_to_diffusers),
    "sd3.5": (
        replace(published.SD35_MEDIUM, num_double_blocks=3, dual_attention_layers=(0, 1)),
        converters.convert_sd3_transformer_checkpoint_to_diffusers,
    ),
    "z-image": (
        replace(published.Z_IMAGE, num_layers=2),
        converters.convert_z_image_transformer_checkpoint_to_diffusers,
    ),
    "wan-vae": (published.WAN_VAE, converters.convert_wan_vae_to_diffusers),
    "ae": (published.AE, lambda tensors: converters.convert_ldm_vae_checkpoint(tensors, VAE_BLOCKS)),
}


def load_through_key_map(config, tensors):
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, "a.safetensors")
    index = read_weights(Path("a.safetensors")).tensors
    fused = config.get_key_map(index).apply(index)
    return {name: read_into(torch.empty(tensor.shape), tensor).flatten() for name, tensor in fused.items()}


@pytest.mark.parametrize("name", CASES)
def test_original_and_diffusers_layouts_load_identical_rows(name):
    (config, convert), tensors, row_count = CASES[name], {}, 0
    for key, (rows, *rest) in published.build_original_shapes(config).items():
        tensors[key] = torch.arange(row_count, row_count := row_count + rows).float().view(rows, *[1] * len(rest))
    expected = load_through_key_map(config, tensors)
    assert expected.keys() == dict(config.iter_tensor_shapes()).keys()
    converted = convert(dict(tensors))
    assert converted.keys() != tensors.keys()
    torch.testing.assert_close(load_through_key_map(config, converted), expected, atol=0, rtol=0)

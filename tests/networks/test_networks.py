"""Tests of the Stable Diffusion networks against diffusers and transformers, on files that those libraries write."""

import pytest
import torch
from torch.testing import assert_close

from sdcli.families.model_loader import recognize_model
from sdcli.kernels.cpu.backend import CpuKernels
from sdcli.kernels.reference import Kernels, to_channels_first, to_channels_last
from sdcli.networks.autoencoder_kl import model as vae
from sdcli.networks.clip.model import ClipTextModel
from sdcli.networks.unet.model import Context, UNet
from sdcli.nn.layers import get_sinusoidal_embedding
from sdcli.nn.scope import Scope, TensorSource
from sdcli.options.models import ModelOptions
from sdcli.runtime.tensor_reading import read_into
from tests import oracles

TOLERANCE = {"atol": 1e-4, "rtol": 1e-4}


@pytest.fixture(scope="module", params=["sd1", "sd2", "sdxl"])
def saved_pipeline(request, tmp_path_factory):
    torch.manual_seed(0)
    pipeline, directory = oracles.build_pipeline(request.param), tmp_path_factory.mktemp(request.param)
    pipeline.save_pretrained(directory)
    return pipeline, recognize_model(ModelOptions(model=str(directory))).parts


@pytest.fixture(params=[Kernels, CpuKernels])
def make_scope(request):
    def load_scope(part):
        tensors = {name: read_into(torch.empty(tensor.shape), tensor) for name, tensor in part.tensors.items()}
        return Scope(TensorSource(tensors), request.param(torch.float32))

    return load_scope


@pytest.mark.parametrize("lengths", [(77, 77), (154, 77)])
def test_unet_matches_diffusers(saved_pipeline, make_scope, lengths):
    pipeline, parts = saved_pipeline
    part = parts["diffusion_model"]
    x, timestep = torch.randn(1, 4, 16, 24), torch.tensor([612.37])
    texts = [torch.randn(1, length, part.config.cross_attention_dim) for length in lengths]
    pooled, sizes = torch.randn(2, 24), torch.rand(2, 6) * 1024
    expected = [
        pipeline.unet(
            x, timestep, text, added_cond_kwargs={"text_embeds": branch_pooled[None], "time_ids": branch_sizes[None]}
        ).sample
        for text, branch_pooled, branch_sizes in zip(texts, pooled, sizes, strict=True)
    ]
    vector = (
        torch.cat([pooled, get_sinusoidal_embedding(sizes, 8).flatten(1)], dim=1) if part.config.vector_dim else None
    )
    context = Context([torch.cat(texts)] if lengths[0] == lengths[1] else texts, vector)
    unet = UNet(make_scope(part), part.config)
    actual = unet(to_channels_last(x), unet.encode_timestep(timestep), context)
    assert_close(to_channels_first(actual), torch.cat(expected), **TOLERANCE)


def test_vae_matches_diffusers(saved_pipeline, make_scope):
    pipeline, parts = saved_pipeline
    part, latent, image = parts["vae"], torch.randn(1, 4, 9, 12), torch.rand(1, 3, 72, 96) * 2 - 1
    decoded = vae.build_decoder(make_scope(part), part.config)(to_channels_last(latent))
    assert_close(to_channels_first(decoded), pipeline.vae.decode(latent).sample, **TOLERANCE)
    moments = vae.build_encoder(make_scope(part), part.config)(to_channels_last(image))
    assert_close(to_channels_first(moments), pipeline.vae.encode(image).latent_dist.parameters, **TOLERANCE)


def test_clip_matches_transformers(saved_pipeline, make_scope):
    pipeline, parts = saved_pipeline
    ids = torch.tensor([[49406, 320, 2368, 49407] + [0] * 73])
    for role, reference in (("clip_l", pipeline.text_encoder), ("clip_g", getattr(pipeline, "text_encoder_2", None))):
        if reference is None:
            continue
        part, expected = parts[role], reference(ids, output_hidden_states=True)
        clip = ClipTextModel(make_scope(part), part.config, part.config.num_layers, with_projection=role == "clip_g")
        assert_close(clip.final_norm(clip(ids)), expected.last_hidden_state, **TOLERANCE)
        num_layers = part.config.num_layers - 1
        assert_close(clip(ids, num_layers), expected.hidden_states[-2], **TOLERANCE)
        if role == "clip_g":
            assert_close(
                clip.compute_pooled_output(clip(ids, num_layers)[0], num_layers, 3),
                expected.text_embeds[0],
                **TOLERANCE,
            )

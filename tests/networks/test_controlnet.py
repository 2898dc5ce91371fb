"""Tests of the ControlNets and their denoisers against diffusers."""

from dataclasses import replace

import diffusers
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from dev import synth
from sdcli.kernels.reference import to_channels_first, to_channels_last
from sdcli.networks.controlnet.config import ControlNetConfig, FluxControlNetConfig
from sdcli.networks.controlnet.model import ControlNet, FluxControlNet
from sdcli.networks.ip_adapter.config import list_attention_blocks
from sdcli.networks.mmdit.config import TIME_EMBED_DIM, MMDiTConfig
from sdcli.networks.mmdit.model import BranchInputs, MMDiT
from sdcli.networks.unet.config import UNetConfig
from sdcli.networks.unet.model import Context, UNet
from sdcli.nn.layers import get_sinusoidal_embedding
from sdcli.nn.rope import compute_axial_rope, make_position_grid
from sdcli.specs.network_config import Workload
from tests import oracles
from tests.families.test_workspace import measure_peak_activations
from tests.flow_oracles import randomize_weights
from tests.networks.loading import TOLERANCE, get_load_error, load_network, on_both_kernels, read_published_config

UNETS = {
    "sd1": lambda: oracles.build_unet(16),
    "sd2": lambda: oracles.build_unet(16, use_linear_projection=True, attention_head_dim=(1, 2, 4)),
    "sdxl": lambda: oracles.build_xl_unet(16, 6),
}
SD1, SDXL = (synth.FULL_SIZE[family][synth.UNET] for family in ("sd1", "sdxl"))
FLUX = MMDiTConfig(3072, 128, 12288, 19, 38, 64, 64, 4096, 768)


@on_both_kernels
@pytest.mark.parametrize(
    ("family", "lengths"), [("sd1", (7, 7)), ("sd2", (14, 7)), ("sdxl", (7, 7)), ("sdxl without attention", (7, 7))]
)
def test_unet_controlnet_matches_diffusers(family, lengths, kernels):
    reference = UNETS[family.split()[0]]()
    options = {"conditioning_embedding_out_channels": (4, 8, 12, 16)}
    reference_controlnet = diffusers.ControlNetModel.from_unet(reference, load_weights_from_unet=False, **options)
    if "without" in family:
        no_attention = {"down_block_types": ("DownBlock2D",) * 3, "mid_block_type": "UNetMidBlock2D"}
        reference_controlnet = diffusers.ControlNetModel.from_config(dict(reference_controlnet.config) | no_attention)
    randomize_weights(reference_controlnet)
    x, timestep, control_image = torch.randn(1, 4, 16, 20), torch.tensor([612.37]), torch.rand(1, 3, 128, 160)
    texts, pooled, sizes = [torch.randn(1, size, 16) for size in lengths], torch.randn(2, 24), torch.rand(2, 6) * 1024
    expected = []
    for text, branch_pooled, branch_sizes in zip(texts, pooled, sizes, strict=True):
        added_kwargs = {"added_cond_kwargs": {"text_embeds": branch_pooled[None], "time_ids": branch_sizes[None]}}
        down_residuals, mid_residual = reference_controlnet(
            x, timestep, text, control_image, 0.8, return_dict=False, **added_kwargs
        )
        residuals = {"down_block_additional_residuals": down_residuals, "mid_block_additional_residual": mid_residual}
        expected.append(reference(x, timestep, text, **residuals, **added_kwargs).sample)

    scope, config = load_network(
        ControlNetConfig, reference_controlnet.state_dict(), kernels, reference_controlnet.config
    )
    unet_scope, unet_config = load_network(UNetConfig, reference.state_dict(), kernels, reference.config)
    controlnet, unet = ControlNet(scope, config), UNet(unet_scope, unet_config)
    vector = torch.cat([pooled, get_sinusoidal_embedding(sizes, 8).flatten(1)], dim=1) if config.vector_dim else None
    context = Context([torch.cat(texts)] if lengths[0] == lengths[1] else texts, vector)
    inputs = to_channels_last(x), unet.encode_timestep(timestep), context
    # IP-Adapter keys and values must affect only the UNet, although the ControlNet's blocks have the same names.
    ip_adapter_context = replace(
        context,
        ip_adapter_kv={name: torch.randn(2, 4, 2 * size) for name, size in list_attention_blocks(config).items()},
    )
    residuals = controlnet(*inputs[:2], ip_adapter_context, controlnet.embed_hint(to_channels_last(control_image)), 0.8)
    assert_close(to_channels_first(unet(*inputs, residuals)), torch.cat(expected), **TOLERANCE)
    assert config.is_compatible_with(unet_config) and len(residuals[0]) == 1


def patchify_latent(latent):
    return F.pixel_unshuffle(latent, 2).flatten(2).mT


@on_both_kernels
@pytest.mark.parametrize(
    "options",
    [{"num_single_layers": 2, "num_mode": 4}, {"guidance_embeds": False}, {"conditioning_embedding_channels": 16}],
    ids=["union", "doubles only", "pixel hint"],
)
def test_flux_controlnet_matches_diffusers(options, kernels):
    common = {"attention_head_dim": 16, "num_attention_heads": 2, "axes_dims_rope": (4, 6, 6), "guidance_embeds": True}
    common |= {"joint_attention_dim": 24, "pooled_projection_dim": 16, "patch_size": 1}
    reference = randomize_weights(diffusers.FluxTransformer2DModel(num_layers=5, num_single_layers=3, **common))
    reference_controlnet = randomize_weights(
        diffusers.FluxControlNetModel(**common | {"num_layers": 2, "num_single_layers": 0} | options)
    )
    has_pixel_hint = reference_controlnet.input_hint_block is not None
    reference_controlnet.register_to_config(patch_size=2)  # read only when patchifying a pixel hint
    hint = torch.rand(1, 3, 64, 96) * 2 - 1 if has_pixel_hint else torch.randn(1, 16, 8, 12)
    x, guidance, expected, branches = torch.randn(1, 24, 64), torch.tensor([3.5]), [], []
    for length in (9, 5):
        text, pooled = torch.randn(1, length, 24), torch.randn(1, 16)
        shared_inputs = {"encoder_hidden_states": text, "pooled_projections": pooled, "timestep": torch.tensor([0.625])}
        shared_inputs |= {
            "img_ids": make_position_grid(0, 4, 6).float(),
            "txt_ids": torch.zeros(length, 3),
            "return_dict": False,
        }
        double_residuals, single_residuals = reference_controlnet(
            x,
            hint if has_pixel_hint else patchify_latent(hint),
            torch.tensor([[2]]),
            0.7,
            guidance=guidance if reference_controlnet.config.guidance_embeds else None,
            **shared_inputs,
        )
        samples = {"controlnet_block_samples": double_residuals, "controlnet_single_block_samples": single_residuals}
        expected += reference(x, guidance=guidance, controlnet_blocks_repeat=has_pixel_hint, **samples, **shared_inputs)
        rope_cos_sin = compute_axial_rope(
            torch.cat([shared_inputs["txt_ids"], shared_inputs["img_ids"]]), (4, 6, 6), 10000
        )
        branches.append(
            BranchInputs(text[0], rope_cos_sin, pooled, get_sinusoidal_embedding(guidance * 1000, TIME_EMBED_DIM))
        )

    scope, config = load_network(
        FluxControlNetConfig, reference_controlnet.state_dict(), kernels, reference_controlnet.config
    )
    mmdit_scope, mmdit_config = load_network(MMDiTConfig, reference.state_dict(), kernels, reference.config)
    controlnet, mmdit = FluxControlNet(scope, config, mmdit_config), MMDiT(mmdit_scope, mmdit_config)
    inputs = x[0], mmdit.encode_timestep(625), branches
    residuals = controlnet(*inputs, controlnet.embed_hint(to_channels_last(hint), mode=2), 0.7)
    assert_close(mmdit(*inputs, residuals), torch.cat(expected), **TOLERANCE)
    assert config.is_compatible_with(mmdit_config) and scope.source.is_fetch_order_valid()


def test_published_sd1_controlnet_is_compatible_only_with_sd1(shared):
    config, diffusers_config = (
        read_published_config(shared, ControlNetConfig, f"controlnet-sd1-{layout}")
        for layout in ("original", "diffusers")
    )
    assert (
        config == diffusers_config
        and config.is_compatible_with(SD1)
        and config.is_compatible_with(replace(SD1, in_channels=9))
    )
    assert not any(map(config.is_compatible_with, (SDXL, replace(SD1, cross_attention_dim=1024), FLUX)))


@pytest.mark.parametrize(("name", "sizes"), [("instantx-union", (5, 10, 10, False)), ("xlabs", (2, 0, 0, True))])
def test_published_flux_controlnet_is_compatible_only_with_flux(shared, name, sizes):
    config = read_published_config(shared, FluxControlNetConfig, f"controlnet-flux1-{name}")
    assert (config.num_double_blocks, config.num_single_blocks, config.num_modes, bool(config.hint_channels)) == sizes
    assert (
        config.is_compatible_with(FLUX)
        and not config.is_compatible_with(SD1)
        and not config.is_compatible_with(replace(FLUX, vector_dim=0))
    )


@pytest.mark.parametrize(
    ("name", "variant"),
    [("task_embedding", "Union"), ("lora_controlnet", "Control-LoRA"), ("adapter.body.0.in_conv.weight", "T2I")],
)
def test_unsupported_controlnet_variant_is_named_in_error(name, variant):
    assert variant in get_load_error(ControlNetConfig, {name: [1], "zero_convs.0.0.weight": [8, 8, 1, 1]})


@pytest.mark.parametrize(("unet", "side", "branches"), [(SD1, 64, 2), (SDXL, 128, 1)])
def test_unet_controlnet_activation_estimate_bounds_peak(unet, side, branches):
    config = ControlNetConfig(**vars(unet) | {"up_blocks": (), "hint_channels": (16, 16, 32, 32, 96, 96, 256, 320)})

    def run_network(scope, allocate):
        controlnet = ControlNet(scope, config)
        hint = controlnet.embed_hint(allocate(1, 8 * side, 8 * side, 3))
        context = Context([allocate(branches, 77, config.cross_attention_dim)], allocate(branches, config.vector_dim))
        controlnet(allocate(1, side, side, 4), allocate(1, config.model_channels), context, hint, 1)

    assert (
        1
        <= config.estimate_activation_count(Workload(side, side, (77,) * branches))
        / measure_peak_activations(config, run_network)
        < 1.25
    )


@pytest.mark.parametrize(("num_single_blocks", "hint_channels"), [(3, ()), (0, (16,) * 8)])
def test_flux_controlnet_activation_estimate_bounds_peak(num_single_blocks, hint_channels):
    config = FluxControlNetConfig(3072, 128, 12288, 2, num_single_blocks, 64, 0, 4096, hint_channels=hint_channels)

    def run_network(scope, allocate):
        controlnet = FluxControlNet(scope, config, FLUX)
        hint = controlnet.embed_hint(allocate(1, 1024, 1024, 3) if hint_channels else allocate(1, 128, 128, 16))
        branch = BranchInputs(allocate(512, 4096), allocate(4608, 64, 2).float())
        controlnet(allocate(4096, 64), allocate(2, TIME_EMBED_DIM), [branch], hint, 1)

    assert (
        1
        <= config.estimate_activation_count(Workload(128, 128, (512,))) / measure_peak_activations(config, run_network)
        < 1.25
    )

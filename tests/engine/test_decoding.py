from pathlib import Path

import pytest
import torch
from torch.testing import assert_close

from dev import synth
from dev.compare import compute_psnr
from sdcli.engine.tiling import list_tile_spans, run_tiled
from sdcli.kernels.cpu.backend import CpuKernels
from sdcli.kernels.reference import Kernels
from sdcli.networks.autoencoder_kl import model as vae
from sdcli.networks.autoencoder_kl.config import VaeConfig
from sdcli.nn.scope import Scope, TensorSource
from sdcli.planning.memory_strategies import TileLayout
from sdcli.specs.network_config import Workload


@pytest.mark.parametrize(
    ("kernels_class", "dtype", "tolerance"), [(Kernels, torch.float64, 1e-5), (CpuKernels, torch.float32, 1e-4)]
)
@pytest.mark.parametrize("groups", [4, 0], ids=["KL", "Wan"])
@pytest.mark.parametrize(
    ("build_network", "shape"), [(vae.build_decoder, (27, 3, 4)), (vae.build_encoder, (216, 24, 3))]
)
def test_banded_vae_matches_unbanded_vae(kernels_class, dtype, tolerance, groups, build_network, shape):
    config = VaeConfig(4, (8, 8, 16, 16), layers_per_block=2, norm_num_groups=groups)
    scope = Scope(TensorSource(synth.make_random_weights(config)), kernels_class(dtype))
    x = torch.randn(1, *shape) * torch.linspace(0, 3, shape[0])[:, None, None]  # bands differ in statistics
    expected = build_network(scope, config)(x.to(dtype))
    band_layouts = list(config.iter_band_options(Workload(27, 3, (77,))))
    assert {bands.level for bands in band_layouts} == {1, 2, 3}
    for bands in band_layouts:
        assert_close(build_network(scope, config, bands)(x.to(dtype)), expected, atol=tolerance, rtol=0)


@pytest.mark.parametrize("overlap", [0, 0.1, 0.25, 0.5])
def test_tiles_cover_every_pixel_exactly_once(overlap):
    def upsample(x):
        return x.repeat_interleave(2, 1).repeat_interleave(2, 2)

    for length in range(8, 140, 8):
        latent = torch.randn(1, 8, length, 3)
        for tile in (size for size in (4, 5, 7, 16, 21, 32, 50, 64) if size <= length):
            assert_close(run_tiled(upsample, latent, TileLayout(tile, 8, overlap), (1, 2)), upsample(latent))
            assert_close(
                run_tiled(lambda x: x[:, ::2, ::2], upsample(latent), TileLayout(tile, 8, overlap), (2, 1)), latent
            )


def test_default_tile_spans_match_sd_cli():
    assert [span.start for span, _, _ in list_tile_spans(64, 32, 0.5, 8)] == [0, 16, 32]


def test_tile_flags_set_the_tile_size_and_overlap(sdcli):
    def render_image(*flags):
        return sdcli.render_image("-m", "demo", "-W", 192, "-H", 128, *flags)

    tiled = render_image("--vae-tiling", "--vae-tile-size", "12x8")
    assert compute_psnr(tiled, render_image()) < 50
    assert compute_psnr(tiled, render_image("--vae-tiling", "--vae-relative-tile-size", "0.5x3")) == float("inf")
    assert compute_psnr(tiled, render_image("--vae-tiling", "--vae-tile-size", "12x8", "--vae-tile-overlap", 0)) < 50
    assert compute_psnr(render_image("--vae-tiling", "--vae-tile-size", 3), render_image()) == float(
        "inf"
    )  # which means 32
    assert "no effect" in sdcli.expect_success("-m", "demo", "--vae-tile-size", 8, "--dry-run").err
    assert not Path("output.png").exists()

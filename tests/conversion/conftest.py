from dataclasses import replace

import pytest

from dev import synth
from tests import tiny


@pytest.fixture(scope="session")
def wide_sdxl(tmp_path_factory):
    """SDXL, with some layers wide enough for every block type."""
    unet = synth.make_unet_config((32, 64), (0, 1), (2, 2), 256 + 32, 32 + 6 * 8, blocks=1, groups=4)
    clips = {
        synth.XL_CLIP_L: replace(tiny.CLIP, hidden_size=256, num_layers=2),
        synth.XL_CLIP_G: replace(tiny.SDXL[synth.XL_CLIP_G], hidden_size=32, projection_dim=32),
    }
    return tiny.write_checkpoint(
        {**tiny.SDXL, synth.UNET: unet, **clips}, tmp_path_factory.mktemp("models") / "wide.safetensors"
    )


@pytest.fixture
def convert(sdcli):
    """Return a function that runs `-M convert` and returns its JSON report."""
    return lambda output, *arguments: sdcli.expect_success("-M", "convert", "--json", "-o", output, *arguments).json

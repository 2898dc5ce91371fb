"""The configurations of Wan's published files."""

from dataclasses import replace

from dev.wan import VAE21
from sdcli.families.wan.config import WanConfig

LARGE = WanConfig(5120, 13824, 40)
TI2V = WanConfig(3072, 14336, 30, in_channels=48, out_channels=48)
FLF2V = replace(LARGE, in_channels=36, image_dim=1280, num_image_positions=514)
VACE = replace(LARGE, vace_in_channels=96, vace_layers=tuple(range(0, 40, 5)))
VAE22 = replace(
    VAE21,
    latent_channels=48,
    block_out_channels=(256, 512, 1024, 1024),
    encoder_channels=(160, 320, 640, 640),
    patch_size=2,
)

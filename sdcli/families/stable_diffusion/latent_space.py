"""The latent spaces of SD 1.x, SD 2.x and SDXL.

The preview coefficients are stable-diffusion.cpp's, under the MIT license.
"""

from sdcli.families.latent_config import SDXL_SCALING_FACTOR
from sdcli.specs.latent_format import WORD_END, WORD_START, LatentSpace, parse_projection

SD1_LATENT_SPACE = LatentSpace(
    title="SD 1.x and 2.x",
    channels=4,
    scaling_factor=0.18215,
    name_pattern=(
        rf"taesd{WORD_END}(?![-_ ]3{WORD_END})(?!.*xl)|vae.ft.(mse|ema)|{WORD_START}kl.f8"
        rf"|({WORD_START}sd|stable.diffusion)[-_ ]?v?(1[-_.]?[45]|2[-_.]?[01]){WORD_END}"
        rf"|({WORD_START}sd[-_ ]?v?|stable.diffusion.v?)[12]{WORD_END}"
    ),
    vae_name="vae-ft-mse-840000",
    tiny_vae_name="taesd",
)
SDXL_LATENT_SPACE = LatentSpace(
    title="SDXL",
    channels=4,
    scaling_factor=SDXL_SCALING_FACTOR,
    name_pattern=r"sd[-_ ]?xl|stable.diffusion.xl|(?<!x)xl[-_ .]?vae|vae[-_ .]xl(?![a-z])",
    vae_name="sdxl_vae",
    tiny_vae_name="taesdxl",
)
SD1_PROJECTION = parse_projection("""
    337366,216344,257386 165636,386828,46994 -267803,237036,223517 -178022,-200862,-678514 -17478,-55834,-105825
""")
SDXL_PROJECTION = parse_projection("""
    258303,277640,329699 -299701,105446,14194 50522,186163,-143257 -211938,-149892,-80036 144381,-33313,7061
""")

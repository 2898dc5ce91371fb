"""The latent space of SD3.

The preview coefficients are Stability AI's, by way of stable-diffusion.cpp, under the MIT license.
"""

from sdcli.specs.latent_format import WORD_START, LatentSpace, parse_projection

SD3_LATENT_SPACE = LatentSpace(
    title="SD3",
    channels=16,
    scaling_factor=1.5305,
    shift_factor=0.0609,
    name_pattern=rf"({WORD_START}sd|taesd|stable.diffusion)[-_ ]?v?35?(?!\d)",
    vae_name="SD3's VAE",
    tiny_vae_name="taesd3",
)
SD3_PROJECTION = parse_projection("""
    -64500,17700,105200 2800,31200,65000 184800,76200,36000 94400,36000,88900 89700,50600,-36400 -2000,120300,28400
    85500,11800,28300 -53900,65800,104700 -5700,11600,70000 -41200,28100,-3900 110600,117100,122000 -24800,68200,-48100
    81500,84600,120700 -12000,-5500,-86700 -74900,-63400,-45600 -141800,-145700,-125900 0,0,0
""")

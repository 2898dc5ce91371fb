"""The latent space of FLUX.1, which Chroma, Z-Image and LongCat-Image share.

The preview coefficients are stable-diffusion.cpp's, under the MIT license.
"""

from sdcli.specs.latent_format import WORD_START, LatentSpace, parse_projection

FLUX1_LATENT_SPACE = LatentSpace(
    title="FLUX.1",
    channels=16,
    scaling_factor=0.3611,
    shift_factor=0.1159,
    name_pattern=rf"taef1|{WORD_START}flux(1|vae|(?![a-z]))|{WORD_START}z[-_]?image|\"ae\.(safetensors|sft|gguf)\"",
    vae_name="FLUX.1's ae.safetensors",
    tiny_vae_name="taef1",
)
FLUX1_PROJECTION = parse_projection("""
    -41168,19917,97253 28096,26730,129576 65618,-67950,-14651 -12998,-14762,81251 78567,59296,-24687 -15987,-3697,5012
    33605,138999,68517 -24450,-63567,-30101 -40194,-16710,127185 112681,88764,-41940 -23498,93664,25543 82899,48320,7491
    75712,74139,81965 -143501,18263,-136138 -25767,-82035,-40023 -111849,-55589,-32361 24600,-6937,-8089
""")

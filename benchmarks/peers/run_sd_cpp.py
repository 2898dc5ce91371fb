"""Run sd-cli's engine through its Python package. The stage timings are parsed from its log."""

import psutil
from stable_diffusion_cpp import StableDiffusion

from benchmarks.case import CFG_SCALE, NEGATIVE_PROMPT, PROMPT, SEED, Case

case = Case.parse_command_line()
model = StableDiffusion(
    model_path=str(case.get_path(".safetensors")),
    vae_decode_only=True,
    n_threads=psutil.cpu_count(logical=False),  # as sd-cli does; the package defaults to half
    rng_type="cpu",
    wtype="f32",
    flash_attn=True,
    diffusion_conv_direct=True,
)
options = {"sample_steps": case.steps, "cfg_scale": CFG_SCALE, "height": case.size, "width": case.size}
[image] = model.generate_image(PROMPT, NEGATIVE_PROMPT, seed=SEED, sample_method="euler", **options)
image.save(case.output_path)

import time
from functools import partial

import torch
from diffusers import DiffusionPipeline, FlowMatchEulerDiscreteScheduler

from benchmarks.case import CFG_SCALE, FRAME_COUNT, NEGATIVE_PROMPT, PROMPT, SEED, Case, print_timings

case = Case.parse_command_line()
dtype = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}[case.dtype]
if case.family == "wan":
    # Its encoder does not fit in f32, so each layer is upcast while it runs.
    pipeline = DiffusionPipeline.from_pretrained(
        case.get_path("/diffusers"), dtype={"text_encoder": torch.bfloat16, "default": dtype}
    )
    encoder = pipeline.text_encoder.encoder
    encoder.embed_tokens.register_forward_hook(lambda *call: call[-1].to(dtype))
    for layer in (*encoder.block, encoder.final_layer_norm):
        layer.register_forward_pre_hook(lambda layer, _: (layer.to(dtype), None)[1])
        layer.register_forward_hook(lambda layer, *_: (layer.to(torch.bfloat16), None)[1])
    pipeline.scheduler = FlowMatchEulerDiscreteScheduler(shift=1)
    pipeline.scheduler.set_timesteps = partial(pipeline.scheduler.set_timesteps, sigmas=case.sigmas[:-1])
else:
    pipeline = DiffusionPipeline.from_pretrained(case.get_path("-diffusers"), dtype=dtype)
denoiser = getattr(pipeline.to(case.device), "unet", None) or pipeline.transformer
for network in () if case.family == "wan" else (denoiser, pipeline.vae):
    network.to(memory_format=torch.channels_last)
call_times, return_times = [], []


def record_time(times: list[float]) -> None:
    if case.device == "cuda" and len(return_times) in (0, case.steps - 1):
        torch.cuda.synchronize()
    times.append(time.perf_counter())


denoiser.register_forward_pre_hook(lambda *_: record_time(call_times))
denoiser.register_forward_hook(lambda *_: record_time(return_times))
if case.family == "flux1":
    # diffusers rounds the timestep and guidance to bf16, which changes the image with random weights.
    denoiser.time_text_embed.register_forward_pre_hook(
        lambda _, inputs: (
            pipeline.scheduler.timesteps[len(return_times)][None],
            inputs[1].new_tensor([3500], dtype=torch.float32),
            inputs[2],
        )
    )
options = {"num_inference_steps": case.steps, "height": case.size, "width": case.size}
generator = torch.Generator().manual_seed(SEED)
channels = (16, 1 + FRAME_COUNT // 4) if case.family == "wan" else (pipeline.vae.config.latent_channels,)
noise = torch.randn(1, *channels, case.size // 8, case.size // 8, generator=generator)
if case.is_guided:
    options |= {"guidance_scale": CFG_SCALE, "negative_prompt": NEGATIVE_PROMPT}
else:
    noise = pipeline._pack_latents(noise, *noise.shape)
start_time = time.perf_counter()
if case.family == "wan":
    [images] = pipeline(PROMPT, latents=noise, num_frames=FRAME_COUNT, output_type="pil", **options).frames
else:
    images = pipeline(PROMPT, latents=noise.to(dtype), **options).images
print_timings(
    encode=call_times[0] - start_time,
    sample=return_times[-1] - call_times[0],
    decode=time.perf_counter() - return_times[-1],
)
for index, image in enumerate(images):
    image.save(case.output_path.replace("%d", str(index)))

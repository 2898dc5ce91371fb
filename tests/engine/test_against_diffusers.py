"""End-to-end tests of the UNet families against diffusers pipelines."""

import diffusers
import pytest
import torch

from dev.compare import compute_psnr, load_pixels
from tests import oracles

PROMPT, NEGATIVE_PROMPT = "a lighthouse at dusk, oil painting", "blurry"
# Four steps fall on integer timesteps, where the two ways of interpolating sigma agree.
PIPELINE_OPTIONS = {"num_inference_steps": 4, "height": 64, "width": 128}
FLAGS = (
    "-p",
    PROMPT,
    "-n",
    NEGATIVE_PROMPT,
    "--steps",
    4,
    "-W",
    128,
    "-s",
    5,
    "--rng",
    "cpu",
    "--sampling-method",
    "euler",
)
MIN_PSNR = 60


def render_reference(pipeline, **options):
    pipeline.set_progress_bar_config(disable=True)
    options = {"guidance_scale": 7, "generator": torch.Generator().manual_seed(5)} | PIPELINE_OPTIONS | options
    image = pipeline(PROMPT, negative_prompt=NEGATIVE_PROMPT, **options).images[0]
    assert load_pixels(image).std() > 10
    return image


@pytest.mark.parametrize("family", ["sd1", "sd2", "sdxl"])
@pytest.mark.parametrize(
    ("sampler", "scheduler"),
    [("euler", diffusers.EulerDiscreteScheduler), ("euler_a", diffusers.EulerAncestralDiscreteScheduler)],
)
def test_image_matches_diffusers(sdcli, family, sampler, scheduler):
    pipeline = oracles.build_pipeline(family, scheduler)
    pipeline.save_pretrained("model")
    assert (
        compute_psnr(
            sdcli.render_image("-m", "model", *FLAGS, "--sampling-method", sampler), render_reference(pipeline)
        )
        > MIN_PSNR
    )


def test_refiner_matches_diffusers(sdcli):
    pipeline = oracles.build_pipeline("refiner")
    pipeline.save_pretrained("model")
    expected = render_reference(pipeline, image=torch.zeros(1, 4, 8, 16), strength=1.0)
    assert compute_psnr(sdcli.render_image("-m", "model", *FLAGS), expected) > MIN_PSNR


def test_unguided_image_matches_diffusers(sdcli):
    pipeline = oracles.build_pipeline("sdxl")
    pipeline.save_pretrained("model")
    actual = sdcli.render_image("-m", "model", *FLAGS, "--cfg-scale", 1)
    assert compute_psnr(actual, render_reference(pipeline, guidance_scale=1)) > MIN_PSNR
    assert compute_psnr(actual, render_reference(pipeline)) < 40  # so the prompts affect the image


def test_clip_skip_matches_diffusers(sdcli):
    pipeline = oracles.build_pipeline("sdxl")
    pipeline.save_pretrained("model")
    # Diffusers skips layers for the prompt only, so both are encoded as prompts.
    (text, _, pooled, _), (negative_text, _, negative_pooled, _) = (
        pipeline.encode_prompt(prompt, clip_skip=1) for prompt in (PROMPT, NEGATIVE_PROMPT)
    )
    expected = pipeline(
        prompt_embeds=text,
        pooled_prompt_embeds=pooled,
        negative_prompt_embeds=negative_text,
        negative_pooled_prompt_embeds=negative_pooled,
        guidance_scale=7,
        generator=torch.Generator().manual_seed(5),
        **PIPELINE_OPTIONS,
    ).images[0]
    assert compute_psnr(sdcli.render_image("-m", "model", *FLAGS, "--clip-skip", 3), expected) > MIN_PSNR


@pytest.mark.parametrize(
    "options", [{"max_shard_size": "1MB"}, {"variant": "fp16"}, {"variant": "fp16", "max_shard_size": "1MB"}], ids=str
)
def test_sharded_and_fp16_variant_directories_give_the_same_image(sdcli, options):
    pipeline = oracles.build_pipeline("sd1")
    pipeline.save_pretrained("plain")
    pipeline.save_pretrained("other", **options)
    assert compute_psnr(sdcli.render_image("-m", "plain"), sdcli.render_image("-m", "other")) == float("inf")


def test_parts_from_separate_files_give_the_same_image(sdcli):
    pipeline = oracles.build_pipeline("sdxl")
    pipeline.vae.register_to_config(scaling_factor=0.13025)  # the default for a standalone SDXL denoiser
    pipeline.save_pretrained("model")
    parts = ("--diffusion-model", "model/unet", "--vae", "model/vae/diffusion_pytorch_model.safetensors")
    encoders = ("--clip_l", "model/text_encoder", "--clip_g", "model/text_encoder_2/model.safetensors")
    flags = ("--prediction", "eps")
    assert compute_psnr(
        sdcli.render_image("-m", "model", *flags), sdcli.render_image(*parts, *encoders, *flags)
    ) == float("inf")


def test_a_replaced_denoiser_keeps_the_models_schedule_and_scale(sdcli):
    oracles.build_pipeline("sd2").save_pretrained("model")
    replaced = sdcli.render_image("-m", "model", "--diffusion-model", "model/unet")
    assert compute_psnr(replaced, sdcli.render_image("-m", "model")) == float("inf")

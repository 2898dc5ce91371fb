"""Tests of img2img, inpainting, auxiliary networks and `--hires` against diffusers' pipelines."""

import copy
import inspect
import sys
from pathlib import Path

import diffusers
import pytest
import torch
import torch.nn.functional as F
import transformers
from PIL import Image
from safetensors.torch import save_file
from skimage import data

from dev.compare import compute_psnr, load_pixels
from sdcli.engine.resampling import resize_image
from sdcli.media.canny import detect_canny_edges
from sdcli.networks.esrgan.config import EsrganConfig
from tests.networks.test_esrgan import run_reference_esrgan

# Four steps fall on whole timesteps, where the two ways of interpolating sigma agree.
FLAGS = ("-p", "a cat", "--steps", 4, "-W", 128, "-s", 5, "--rng", "cpu", "--sampling-method", "euler")
SD = (*FLAGS, "-n", "blurry", "--cfg-scale", 3)
FLUX = (*FLAGS, "--guidance", 3, "--model-args", "text_length=16")
# At equal strength sd-cli runs one step more than diffusers, so with four steps --strength 0.5 equals their 0.75.
IMG2IMG, DIFFUSERS_STRENGTH = ("-i", "in.png", "--strength", 0.5), 0.75
HIRES = ("--hires", "--hires-steps", 2, "--hires-denoising-strength", 0.5)
MASK = ("--mask", "mask.png", "--mask-composite", "off")  # diffusers decodes the unmasked pixels too
MIN_PSNR = 55


def make_generator():
    return torch.Generator().manual_seed(5)


def run_diffusers(pipeline_name, base_pipeline, components=(), reseed=True, prepare=None, **options):
    """Return the output of diffusers' `pipeline_name`, built from `base_pipeline` with `components` overridden.

    With `reseed`, as in sd-cli, VAE encodings share a separate generator, and sampling restarts from the seed.
    `prepare` is called with the pipeline before it runs.
    """
    components = copy.deepcopy(
        {key: component for key, component in base_pipeline.components.items() if "tokenizer" not in key}
        | dict(components)
    )
    pipeline_class = getattr(diffusers, f"{pipeline_name}Pipeline")
    components = base_pipeline.components | components | {"requires_safety_checker": False}
    parameters = inspect.signature(pipeline_class).parameters
    pipeline = pipeline_class(**{key: component for key, component in components.items() if key in parameters})
    pipeline.set_progress_bar_config(disable=True)
    encode, encoding_generator = pipeline.vae.encode, make_generator()

    def encode_with_separate_generator(x):
        encoded = encode(x)
        sample = encoded.latent_dist.sample
        encoded.latent_dist.sample = lambda _=None, **__: sample(encoding_generator)
        return encoded

    if reseed and isinstance(pipeline.vae, diffusers.AutoencoderKL):
        pipeline.vae.encode = encode_with_separate_generator
    if prepare:
        prepare(pipeline)
    defaults = {
        "num_inference_steps": 4,
        "guidance_scale": 3,
        "generator": make_generator(),
        "height": 64,
        "width": 128,
    }
    defaults |= {"max_sequence_length": 16} if "transformer" in components else {"negative_prompt": "blurry"}
    images = pipeline(prompt="a cat", **defaults | options).images
    assert torch.is_tensor(images) or load_pixels(images[0]).std() > 10
    return images if torch.is_tensor(images) else images[0]


def downscale_by_half(image):
    return image.resize((128, 64), Image.Resampling.NEAREST)


@pytest.mark.parametrize(
    ("model", "pipeline_name", "flags"),
    [("sd1", "StableDiffusion", SD), ("sdxl", "StableDiffusionXL", SD), ("flux", "Flux", FLUX)],
)
def test_img2img_and_inpainting_match_diffusers(sdcli, model_zoo, inputs, model, pipeline_name, flags):
    (image, mask, _), base_pipeline, flags = (
        inputs,
        model_zoo.get_network(model),
        model_zoo("-m", model, *flags, *IMG2IMG),
    )
    options = {"image": image, "strength": DIFFUSERS_STRENGTH}
    assert (
        compute_psnr(sdcli.render_image(*flags), run_diffusers(f"{pipeline_name}Img2Img", base_pipeline, **options))
        > MIN_PSNR
    )
    expected = run_diffusers(f"{pipeline_name}Inpaint", base_pipeline, mask_image=mask, **options)
    assert compute_psnr(sdcli.render_image(*flags, *MASK), expected) > MIN_PSNR


def test_init_image_from_stdin_equals_init_image_from_file(sdcli, model_zoo, monkeypatch):
    flags = model_zoo("-m", "sd1", *SD)
    with open("in.png") as stdin:
        monkeypatch.setattr(sys, "stdin", stdin)
        actual = sdcli.render_image(*flags, "-i", "-")
    assert compute_psnr(actual, sdcli.render_image(*flags, "-i", "in.png")) == float("inf")


def test_inpainting_checkpoint_matches_diffusers(sdcli, model_zoo, inputs):
    (image, mask, _), base_pipeline = inputs, model_zoo.get_network("inpaint")
    init_latent = (
        base_pipeline.vae.encode(base_pipeline.image_processor.preprocess(image)).latent_dist.sample(make_generator())
        * 4
    )
    noise, latent_mask = torch.randn(init_latent.shape, generator=make_generator()), torch.zeros(8, 16)
    latent_mask[1:7, 3:11] = 1

    def restore_unmasked_latent(pipeline, step, _, tensors):
        """sd-cli restores latent pixels more than one pixel outside the mask; diffusers relies on the model."""
        return {
            "latents": torch.lerp(
                init_latent + noise * pipeline.scheduler.sigmas[step + 2], tensors["latents"], latent_mask
            )
        }

    options = {
        "image": image,
        "mask_image": mask,
        "strength": DIFFUSERS_STRENGTH,
        "callback_on_step_end": restore_unmasked_latent,
    }
    actual = sdcli.render_image(*model_zoo("-m", "inpaint", *SD, *IMG2IMG, *MASK))
    assert compute_psnr(actual, run_diffusers("StableDiffusionInpaint", base_pipeline, **options)) > MIN_PSNR


@pytest.mark.parametrize("use_tiny_vae", [False, True])
def test_pix2pix_matches_diffusers(sdcli, model_zoo, inputs, use_tiny_vae):
    """The model expects latents without `scaling_factor`, which a tiny autoencoder has already applied."""
    image, components, flags = inputs[0], {}, ("-m", "pix2pix", *SD, "-r", "in.png", "--img-cfg-scale", 1.5)
    if use_tiny_vae:
        components, flags = {"vae": model_zoo.get_network("taesd")}, (*flags, "--taesd", "taesd")
        image = components["vae"].encode(model_zoo.get_network("pix2pix").image_processor.preprocess(image)).latents / 4
    base_pipeline = model_zoo.get_network("pix2pix")
    expected = run_diffusers(
        "StableDiffusionInstructPix2Pix", base_pipeline, components, image=image, image_guidance_scale=1.5
    )
    assert compute_psnr(sdcli.render_image(*model_zoo(*flags)), expected) > MIN_PSNR


@pytest.mark.parametrize(("model", "pipeline_name"), [("sd1", "StableDiffusion"), ("sdxl", "StableDiffusionXL")])
def test_controlnet_matches_diffusers(sdcli, model_zoo, inputs, model, pipeline_name):
    flags = model_zoo("-m", model, *SD, "--control-net", f"{model}-net", "--control-image", "hint.png")
    pipeline_arguments = (
        f"{pipeline_name}ControlNet",
        model_zoo.get_network(model),
        {"controlnet": model_zoo.get_network(f"{model}-net")},
    )
    expected = run_diffusers(*pipeline_arguments, image=downscale_by_half(inputs[2]), controlnet_conditioning_scale=0.9)
    assert compute_psnr(sdcli.render_image(*flags), expected) > MIN_PSNR
    edges = run_diffusers(
        *pipeline_arguments, image=detect_canny_edges(downscale_by_half(inputs[2])), controlnet_conditioning_scale=0.9
    )
    assert compute_psnr(sdcli.render_image(*flags, "--canny"), edges) > MIN_PSNR and compute_psnr(edges, expected) < 45


@pytest.mark.parametrize(("network", "mode"), [("flux-net", None), ("union-net", 2)])
def test_flux_controlnet_matches_diffusers(sdcli, model_zoo, inputs, network, mode):
    options = {
        "control_image": downscale_by_half(inputs[2]),
        "control_mode": mode,
        "controlnet_conditioning_scale": 0.9,
    }
    expected = run_diffusers(
        "FluxControlNet", model_zoo.get_network("flux"), {"controlnet": model_zoo.get_network(network)}, **options
    )
    flags = ("--control-net", network, "--control-image", "hint.png", *(("--control-mode", mode) if mode else ()))
    assert compute_psnr(sdcli.render_image(*model_zoo("-m", "flux", *FLUX, *flags)), expected) > MIN_PSNR


def test_flux_control_model_matches_diffusers(sdcli, model_zoo, inputs):
    expected = run_diffusers(
        "FluxControl", model_zoo.get_network("flux-control"), control_image=downscale_by_half(inputs[2])
    )
    assert (
        compute_psnr(
            sdcli.render_image(*model_zoo("-m", "flux-control", *FLUX, "--control-image", "hint.png")), expected
        )
        > MIN_PSNR
    )


def test_flux_control_lora_matches_diffusers(sdcli, model_zoo, inputs):
    base_pipeline, down, up = model_zoo.get_network("flux"), 0.1 * torch.randn(4, 128), torch.randn(32, 4)
    save_file({"img_in.lora_A.weight": down, "img_in.lora_B.weight": up}, "depth.safetensors")
    merged = type(base_pipeline.transformer).from_config(base_pipeline.transformer.config, in_channels=128)
    weights = base_pipeline.transformer.state_dict()
    merged.load_state_dict(weights | {"x_embedder.weight": F.pad(weights["x_embedder.weight"], (0, 64)) + up @ down})
    expected = run_diffusers(
        "FluxControl", base_pipeline, {"transformer": merged}, control_image=downscale_by_half(inputs[2])
    )
    flags = model_zoo("-m", "flux", *FLUX, "-p", "a cat<lora:depth:1>", "--control-image", "hint.png")
    assert compute_psnr(sdcli.render_image(*flags), expected) > MIN_PSNR


@pytest.mark.parametrize(("model", "pipeline_name"), [("sd1", "StableDiffusion"), ("sdxl", "StableDiffusionXL")])
def test_ip_adapter_matches_diffusers(sdcli, model_zoo, inputs, model, pipeline_name):
    processor = transformers.CLIPImageProcessor(size={"shortest_edge": 42}, crop_size=42)
    components = {"image_encoder": model_zoo.get_network("image-encoder"), "feature_extractor": processor}
    (image := Image.fromarray(data.astronaut()[:301])).save("style.png")

    def load_ip_adapter(pipeline):
        pipeline.unet._load_ip_adapter_weights([model_zoo.get_network(f"{model}-ip.bin")], low_cpu_mem_usage=False)
        pipeline.set_ip_adapter_scale(0.7)

    expected = run_diffusers(
        pipeline_name, model_zoo.get_network(model), components, prepare=load_ip_adapter, ip_adapter_image=image
    )
    flags = ("--ip-adapter", f"{model}-ip.bin", "--clip_vision", "image-encoder", "--ip-adapter-image", "style.png")
    assert (
        compute_psnr(sdcli.render_image(*model_zoo("-m", model, *SD, *flags, "--ip-adapter-strength", 0.7)), expected)
        > MIN_PSNR
    )
    assert compute_psnr(sdcli.render_image(*model_zoo("-m", model, *SD)), expected) < 45


@pytest.mark.parametrize(
    ("model", "tiny_vae", "pipeline_name", "flags"),
    [("sd1", "taesd", "StableDiffusion", SD), ("flux", "taef1", "Flux", FLUX)],
)
def test_tiny_autoencoder_matches_diffusers(sdcli, model_zoo, inputs, model, tiny_vae, pipeline_name, flags):
    components = {"vae": model_zoo.get_network(tiny_vae)}
    expected = run_diffusers(
        f"{pipeline_name}Img2Img",
        model_zoo.get_network(model),
        components,
        image=inputs[0],
        strength=DIFFUSERS_STRENGTH,
    )
    assert (
        compute_psnr(sdcli.render_image(*model_zoo("-m", model, *flags, *IMG2IMG, "--taesd", tiny_vae)), expected)
        > MIN_PSNR
    )


@pytest.mark.parametrize(
    ("flag", "circular_y", "circular_x"), [("--circular", 1, 1), ("--circularx", 0, 1), ("--circulary", 1, 0)]
)
def test_circular_padding_matches_patched_diffusers(sdcli, model_zoo, inputs, flag, circular_y, circular_x):
    def pad_input(x, leading_padding):
        x = F.pad(x, (leading_padding, 1, 0, 0), "circular" if circular_x else "constant")
        return F.pad(x, (0, 0, leading_padding, 1), "circular" if circular_y else "constant")

    def enable_circular_padding(pipeline):
        for layer in (*pipeline.unet.modules(), *pipeline.vae.modules()):
            if isinstance(layer, torch.nn.Conv2d) and layer.kernel_size == (3, 3):
                # The input of the encoder's downsamplers is already padded with a row and a column of zeros.
                crop = slice(None, None if layer.padding[0] else -1)
                leading_padding, layer.padding = layer.padding[0], (0, 0)
                layer.register_forward_pre_hook(
                    lambda _, x, n=leading_padding, crop=crop: pad_input(x[0][..., crop, crop], n)
                )

    options = {"prepare": enable_circular_padding, "image": inputs[0], "strength": DIFFUSERS_STRENGTH}
    expected = run_diffusers("StableDiffusionImg2Img", model_zoo.get_network("sd1"), **options)
    assert compute_psnr(sdcli.render_image(*model_zoo("-m", "sd1", *SD, *IMG2IMG, flag)), expected) > MIN_PSNR


def test_hires_with_latent_upscaler_matches_diffusers(sdcli, model_zoo):
    base_pipeline = model_zoo.get_network("sd1")
    latent = F.interpolate(
        run_diffusers("StableDiffusion", base_pipeline, output_type="latent"), scale_factor=2, mode="bilinear"
    )
    expected = run_diffusers("StableDiffusionImg2Img", base_pipeline, image=latent, strength=DIFFUSERS_STRENGTH)
    assert compute_psnr(sdcli.render_image(*model_zoo("-m", "sd1", *SD, *HIRES)), expected) > MIN_PSNR
    scheduler = copy.deepcopy(base_pipeline.scheduler)
    scheduler.set_timesteps(4)
    sigmas_text = ",".join(map(str, scheduler.sigmas[1:].tolist()))
    assert (
        compute_psnr(
            sdcli.render_image(*model_zoo("-m", "sd1", *SD, "--hires", "--hires-sigmas", sigmas_text)), expected
        )
        > MIN_PSNR
    )


def run_reference_upscaler(weights, num_upsamples, image):
    x = run_reference_esrgan(
        weights,
        EsrganConfig(1, 8, 4, num_upsamples),
        torch.tensor(load_pixels(image) / 255).float().movedim(2, 0)[None],
    )
    return Image.fromarray((x[0].clamp(0, 1) * 255).round().byte().movedim(0, 2).numpy())


@pytest.mark.parametrize("upscaler", ["Lanczos", "Nearest", "x2"])
def test_hires_with_pixel_upscaler_matches_diffusers(sdcli, model_zoo, upscaler):
    """Both start from sdcli's first pass, because rounding to uint8 would make two first passes diverge."""
    flags = model_zoo("-m", "sd1", *SD)
    with Image.open(sdcli.render_image(*flags)) as first_pass:
        model_output = run_reference_upscaler(model_zoo.get_network("x2.pth"), 1, first_pass)
        upscaled = model_output if upscaler == "x2" else resize_image(first_pass, 256, 128, upscaler)
    options = {"reseed": False, "image": upscaled, "strength": DIFFUSERS_STRENGTH}
    actual = sdcli.render_image(
        *flags, *HIRES, "--hires-upscaler", upscaler, "--hires-upscalers-dir", model_zoo.directory
    )
    assert (
        compute_psnr(actual, run_diffusers("StableDiffusionImg2Img", model_zoo.get_network("sd1"), **options))
        > MIN_PSNR
    )


def test_hires_with_mask_and_controlnet_matches_diffusers(sdcli, model_zoo, inputs):
    image, mask, control_image = inputs
    pipeline_arguments = (
        "StableDiffusionControlNetInpaint",
        model_zoo.get_network("sd1"),
        {"controlnet": model_zoo.get_network("sd1-net")},
    )
    options = {"mask_image": mask, "strength": DIFFUSERS_STRENGTH, "controlnet_conditioning_scale": 1.5}
    latent = run_diffusers(
        *pipeline_arguments,
        image=image,
        control_image=downscale_by_half(control_image),
        output_type="latent",
        **options,
    )
    latent, options["mask_image"] = F.interpolate(latent, scale_factor=2), mask.resize((256, 128), 0)
    options |= {
        "width": 256,
        "height": 128,
        "prepare": lambda pipeline: setattr(pipeline, "_encode_vae_image", lambda *_, **__: latent),
    }
    expected = run_diffusers(
        *pipeline_arguments, image=image.resize((256, 128)), control_image=control_image, **options
    )
    flags = (*MASK, "--control-net", "sd1-net", "--control-image", "hint.png", *IMG2IMG, *HIRES)
    flags += ("--control-strength", 1.5)
    assert (
        compute_psnr(
            sdcli.render_image(*model_zoo("-m", "sd1", *SD, *flags, "--hires-upscaler", "Latent (nearest)")), expected
        )
        > MIN_PSNR
    )


def test_upscale_model_matches_reference_esrgan(sdcli, model_zoo, inputs):
    upscaled_twice = run_reference_upscaler(
        model_zoo.get_network("x2.pth"), 1, run_reference_upscaler(model_zoo.get_network("x2.pth"), 1, inputs[0])
    )
    flags = model_zoo("--upscale-model", "x2.pth", "--upscale-tile-size", 48)
    for placement_flags in ((), ("--params-backend", "disk")):
        sdcli.expect_success(
            "-M", "upscale", "-i", "in.png", *flags, "--upscale-repeats", 2, *placement_flags, "-o", "a.png"
        )
        assert compute_psnr(Path("a.png"), upscaled_twice) > MIN_PSNR
    expected = run_reference_upscaler(model_zoo.get_network("x2.pth"), 1, sdcli.render_image(*model_zoo("-m", "sd1")))
    assert compute_psnr(sdcli.render_image(*model_zoo("-m", "sd1"), *flags), expected) > MIN_PSNR

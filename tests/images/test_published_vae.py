"""img2img and inpainting of a photograph with the published SD VAE and a small random UNet, against diffusers."""

import shutil
from functools import cache

import diffusers
import gguf
import huggingface_hub
import numpy as np
import pytest
import torch
from diffusers.models.autoencoders.vae import DiagonalGaussianDistribution
from diffusers.models.modeling_outputs import AutoencoderKLOutput
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError
from PIL import Image
from safetensors.torch import save_file
from skimage import data

from dev.compare import compute_psnr, load_pixels
from sdcli.cli.main import run_command
from tests import tiny
from tests.images.test_against_diffusers import MIN_PSNR, SD, run_diffusers

REPOSITORY, WEIGHTS_NAME = "stabilityai/sd-vae-ft-mse", "diffusion_pytorch_model.safetensors"
SIDE, MASK_BOX = 512, (160, 48, 304, 208)
# 28 steps fall on whole timesteps. Both programs run the last two, so the result stays close to the photograph.
STEP_COUNT, STRENGTH, DIFFUSERS_STRENGTH = 28, 0.05, 0.08
MIN_PSNR_TO_UNQUANTIZED = 50
PHOTO = Image.fromarray(data.astronaut())  # by NASA, in the public domain
MASK = Image.new("L", PHOTO.size)
MASK.paste(255, MASK_BOX)


@pytest.fixture(scope="module")
def vae_directory():
    """The VAE in the user's Hub cache, whose location huggingface_hub fixes at import, so it is downloaded once."""
    try:
        huggingface_hub.hf_hub_download(REPOSITORY, "config.json")
        return huggingface_hub.hf_hub_download(REPOSITORY, WEIGHTS_NAME).removesuffix(WEIGHTS_NAME)
    except (LocalEntryNotFoundError, HfHubHTTPError) as error:
        pytest.skip(f"{REPOSITORY} is not cached and cannot be downloaded: {type(error).__name__}")


@pytest.fixture(scope="module")
def model_directory(model_zoo, tmp_path_factory):
    """The small model without its VAE, whose configuration sets another scaling factor."""
    directory = tmp_path_factory.mktemp("without_vae") / "sd1"
    return shutil.copytree(*model_zoo("sd1"), directory, ignore=shutil.ignore_patterns("vae"))


@pytest.fixture(scope="module")
def q8_0_path(vae_directory, tmp_path_factory):
    path = tmp_path_factory.mktemp("converted") / "vae.gguf"
    assert (
        run_command(["-M", "convert", "--vae", vae_directory, "--type", "q8_0", "-o", str(path)], tiny.make_machine())
        == 0
    )
    return path


@pytest.fixture(scope="module")
def render_expected(model_zoo, vae_directory, q8_0_path, tmp_path_factory):
    """Diffusers' image by task and weight type. Each VAE encodes the photograph once."""

    @cache
    def load_vae(weight_type):
        directory = vae_directory
        if weight_type == "q8_0":
            directory = tmp_path_factory.mktemp("dequantized")
            weights = {
                tensor.name.removeprefix("vae."): torch.tensor(gguf.dequantize(tensor.data, tensor.tensor_type))
                for tensor in gguf.GGUFReader(q8_0_path).tensors
            }
            save_file(weights, directory / WEIGHTS_NAME)
            load_vae("f32")[0].save_config(directory)
        vae = diffusers.AutoencoderKL.from_pretrained(directory).to(memory_format=torch.channels_last)
        with torch.no_grad():
            return vae, vae.encode(
                model_zoo.get_network("sd1").image_processor.preprocess(PHOTO)
            ).latent_dist.parameters

    @cache
    def render_image(task, weight_type):
        vae, moments = load_vae(weight_type)

        def use_encoded_photo(pipeline):
            # sd-cli samples the encoding's noise from a separate generator with the same seed.
            distribution = DiagonalGaussianDistribution(moments)
            latent = distribution.sample(torch.Generator().manual_seed(5))
            distribution.sample = lambda *_, **__: latent
            pipeline.vae.encode = lambda _: AutoencoderKLOutput(distribution)

        options = {"image": PHOTO, "strength": DIFFUSERS_STRENGTH, "width": SIDE, "height": SIDE}
        options["num_inference_steps"] = STEP_COUNT
        options |= {"mask_image": MASK} if task == "Inpaint" else {}
        return run_diffusers(
            f"StableDiffusion{task}", model_zoo.get_network("sd1"), {"vae": vae}, prepare=use_encoded_photo, **options
        )

    return render_image


def find_banded_budget(sdcli, flags):
    """Return the largest --max-ram, in steps of 0.1 GiB, under which the plan runs the VAE in bands."""
    for tenths in range(30, 0, -1):
        plan = sdcli.expect_success(*flags, "--max-ram", tenths / 10, "--dry-run", "--json").json
        if plan["components"]["vae"]["method"] == "bands":
            return tenths / 10
    raise AssertionError("no budget selects bands")


@pytest.mark.parametrize(
    ("task", "weight_type", "method"),
    [
        ("Img2Img", "f32", "whole"),
        ("Inpaint", "f32", "bands"),
        ("Inpaint", "q8_0", "whole"),
        # The remaining combinations would double the running time.
        pytest.param("Img2Img", "q8_0", "whole", marks=pytest.mark.full_size),
        pytest.param("Inpaint", "f32", "whole", marks=pytest.mark.full_size),
        pytest.param("Img2Img", "f32", "bands", marks=pytest.mark.full_size),
    ],
)
def test_a_photograph_matches_diffusers(sdcli, model_directory, q8_0_path, render_expected, task, weight_type, method):
    PHOTO.save("photo.png")
    MASK.save("mask.png")
    vae = q8_0_path if weight_type == "q8_0" else f"hf://{REPOSITORY}"
    flags = ["-m", model_directory, "--vae", vae, *SD, "--steps", STEP_COUNT, "-W", SIDE]
    flags += ["-i", "photo.png", "--strength", STRENGTH]
    flags += ["--mask", "mask.png"] if task == "Inpaint" else []
    flags += ["--max-ram", find_banded_budget(sdcli, flags)] if method == "bands" else []
    placement = sdcli.expect_success(*flags, "-o", "result.png", "--json").json["plan"]["components"]["vae"]
    assert (placement["method"], placement["dtype"]) == (method, "f32")

    result, box = Image.open("result.png"), MASK_BOX if task == "Inpaint" else None
    if task == "Inpaint":
        assert np.array_equal(*(load_pixels(image)[np.asarray(MASK) == 0] for image in (result, PHOTO)))
    psnr_to_expected, psnr_to_unquantized = (
        compute_psnr(result.crop(box), render_expected(task, reference_type).crop(box))
        for reference_type in (weight_type, "f32")
    )
    psnr_to_photo = compute_psnr(result.crop(box), PHOTO.crop(box))
    assert psnr_to_expected > MIN_PSNR and psnr_to_unquantized > MIN_PSNR_TO_UNQUANTIZED
    assert 15 < psnr_to_photo < 40  # it is recognizable, and was not copied


def test_the_conversion_quantizes_the_attention_matrices(q8_0_path):
    """Convolutions, which are the rest of a VAE's weights, cannot be stored in q8_0."""
    tensors = gguf.GGUFReader(q8_0_path).tensors
    quantized = [tensor.name for tensor in tensors if tensor.tensor_type == gguf.GGMLQuantizationType.Q8_0]
    assert len(quantized) == 8 and all(".attentions." in name for name in quantized)

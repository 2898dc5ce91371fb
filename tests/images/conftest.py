import json
from functools import cache

import diffusers
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import save_file

from dev import synth
from dev.pipelines import CROSS_DOWN, CROSS_UP
from sdcli.networks.esrgan.config import EsrganConfig
from sdcli.networks.ip_adapter.config import IpAdapterConfig, ResamplerConfig
from tests import oracles
from tests.flow_oracles import FLUX, build_flux1_pipeline, randomize_weights
from tests.input_images import write_test_image
from tests.networks.test_ip_adapter import make_adapter_state_dict

UNET_OPTIONS = {"block_out_channels": (16, 32), "layers_per_block": 1}
UNET_OPTIONS |= {"down_block_types": (CROSS_DOWN, "DownBlock2D"), "up_block_types": ("UpBlock2D", CROSS_UP)}
SDXL_OPTIONS = {
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 8,
    "projection_class_embeddings_input_dim": 72,
}
ATTENTION_CHANNELS = 16, 16, 16, 32


def build_stable_diffusion(family, channels=4):
    pipeline = oracles.build_pipeline(family)
    cross_attention_dim, family_options = (16, {}) if family == "sd1" else (40, SDXL_OPTIONS)
    pipeline.unet = oracles.build_unet(cross_attention_dim, in_channels=channels, **UNET_OPTIONS, **family_options)
    pipeline.vae = randomize_weights(
        type(pipeline.vae).from_config(pipeline.vae.config, block_out_channels=(8, 8, 16, 16))
    )
    pipeline.vae.register_to_config(scaling_factor=4.0)
    return pipeline


def build_controlnet(family):
    options = {"load_weights_from_unet": False, "conditioning_embedding_out_channels": (4, 8, 12, 16)}
    network = randomize_weights(diffusers.ControlNetModel.from_unet(build_stable_diffusion(family).unet, **options))
    for layer in network.controlnet_cond_embedding.blocks:
        layer.weight *= 2.5  # otherwise the control signal vanishes across the layers
    return network


def build_flux_controlnet(**options):
    return randomize_weights(
        diffusers.FluxControlNetModel(**FLUX | options, pooled_projection_dim=16, guidance_embeds=True)
    )


def build_tiny_vae(channels):
    channel_options = {f"{side}_block_out_channels": (16,) * 4 for side in ("encoder", "decoder")}
    network = randomize_weights(diffusers.AutoencoderTiny(latent_channels=channels, **channel_options))
    network.decoder.layers[-1].weight *= 0.3
    network.decoder.layers[-1].bias += 0.5
    return network


def build_image_encoder():
    sizes = {"hidden_size": 20, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 2}
    config = transformers.CLIPVisionConfig(**sizes, image_size=42, patch_size=14, projection_dim=20)
    return randomize_weights(transformers.CLIPVisionModelWithProjection(config))


def make_upscaler_weights(**options):
    weights = synth.make_random_weights(EsrganConfig(1, 8, 4, **options))
    weights["conv_last.weight"] *= 0.3
    weights["conv_last.bias"] += 0.5
    return weights


BUILDERS = {
    "sd1": lambda: build_stable_diffusion("sd1"),
    "sdxl": lambda: build_stable_diffusion("sdxl"),
    "inpaint": lambda: build_stable_diffusion("sd1", 9),
    "pix2pix": lambda: build_stable_diffusion("sd1", 8),
    "flux": build_flux1_pipeline,
    "flux-control": lambda: build_flux1_pipeline(diffusers.FluxControlPipeline, channels=128),
    "sd1-net": lambda: build_controlnet("sd1"),
    "sdxl-net": lambda: build_controlnet("sdxl"),
    "flux-net": lambda: build_flux_controlnet(num_single_layers=0),
    "union-net": lambda: build_flux_controlnet(num_mode=3),
    "taesd": lambda: build_tiny_vae(4),
    "taesdxl": lambda: build_tiny_vae(4),
    "taef1": lambda: build_tiny_vae(16),
    "image-encoder": build_image_encoder,
    "sd1-ip.bin": lambda: make_adapter_state_dict(IpAdapterConfig(20, 16, 4, ATTENTION_CHANNELS)),
    "sdxl-ip.bin": lambda: make_adapter_state_dict(
        IpAdapterConfig(20, 40, 6, ATTENTION_CHANNELS, ResamplerConfig(4, 32, 128, 128))
    ),
    "x2.pth": lambda: make_upscaler_weights(num_upsamples=1),
    "x4.safetensors": make_upscaler_weights,
}


class ModelZoo:
    """Small networks that are built and saved on first use. They are shared, so tests must not modify them."""

    def __init__(self, directory):
        self.directory, self.get_network = directory, cache(self._build_and_save)

    def _build_and_save(self, name):
        torch.manual_seed(0)
        network, path = BUILDERS[name](), self.directory / name
        if isinstance(network, dict):
            (save_file if path.suffix == ".safetensors" else torch.save)(network, path)
        elif isinstance(network, diffusers.DiffusionPipeline):
            for key, component in network.components.items():
                if component is not None and "tokenizer" not in key:
                    component.save_pretrained(path / key)
            (path / "model_index.json").write_text(json.dumps({}))
        else:
            network.save_pretrained(path)
        return network

    def get_path(self, name):
        self.get_network(name)
        return self.directory / name

    def __call__(self, *arguments):
        """Return `arguments` with each network name replaced by the path of its saved weights."""
        return [self.get_path(argument) if argument in BUILDERS else argument for argument in arguments]


@pytest.fixture(scope="session")
def model_zoo(tmp_path_factory):
    return ModelZoo(tmp_path_factory.mktemp("model_zoo"))


@pytest.fixture(autouse=True)
def inputs(isolated):
    """Write and return in.png, mask.png and hint.png. The mask's edges are aligned to latent pixels."""
    mask = Image.new("L", (128, 64))
    mask.paste(255, (32, 16, 80, 48))
    mask.save("mask.png")
    control_image = (
        write_test_image("hint.png", 256, 128).resize((128, 64)).resize((256, 128), Image.Resampling.NEAREST)
    )
    control_image.save("hint.png")
    return write_test_image("in.png", 128, 64), mask, control_image

"""Small diffusers pipelines with random weights: the reference implementation for the UNet families."""

import diffusers
import torch
import transformers

from dev.pipelines import BETAS, CROSS_DOWN, CROSS_UP, NO_SAFETY_CHECKER, VAE_BLOCKS, XL_BLOCKS, build_clip_tokenizer


def perturb_norms_and_biases(network):
    """Add noise to the zero biases and unit norm weights of `network`, which would hide a swapped tensor."""
    for parameter in network.requires_grad_(False).parameters():
        if parameter.ndim == 1:
            parameter += 0.1 * torch.randn_like(parameter)
    return network.eval()


def build_clip(hidden_size, activation, projected=False):
    config = transformers.CLIPTextConfig(
        hidden_size=hidden_size,
        intermediate_size=2 * hidden_size,
        num_hidden_layers=4,
        num_attention_heads=2,
        hidden_act=activation,
        projection_dim=hidden_size,
        initializer_factor=2.0,
    )
    return perturb_norms_and_biases(
        (transformers.CLIPTextModelWithProjection if projected else transformers.CLIPTextModel)(config)
    )


def build_unet(cross_attention_dim, **options):
    settings = {
        "block_out_channels": (64, 64, 96),
        "down_block_types": (CROSS_DOWN, CROSS_DOWN, "DownBlock2D"),
        "up_block_types": ("UpBlock2D", CROSS_UP, CROSS_UP),
        "attention_head_dim": 2,
        "norm_num_groups": 8,
        "sample_size": 8,
    }
    return perturb_norms_and_biases(
        diffusers.UNet2DConditionModel(cross_attention_dim=cross_attention_dim, **settings | options)
    )


def build_xl_unet(cross_attention_dim, num_time_ids):
    return build_unet(
        cross_attention_dim,
        **XL_BLOCKS,
        attention_head_dim=(1, 2, 4),
        transformer_layers_per_block=(1, 2, 3),
        addition_time_embed_dim=8,
        projection_class_embeddings_input_dim=24 + 8 * num_time_ids,
    )


def build_vae():
    # The large scale brings a random UNet's latents to the size that a decoder expects.
    return perturb_norms_and_biases(
        diffusers.AutoencoderKL(
            block_out_channels=(8, 16, 64, 64), norm_num_groups=4, scaling_factor=10.0, **VAE_BLOCKS
        )
    )


def build_pipeline(name, scheduler=diffusers.EulerDiscreteScheduler):
    prediction = "v_prediction" if name == "sd2" else "epsilon"
    common_components = {
        "vae": build_vae(),
        "scheduler": scheduler(**BETAS, prediction_type=prediction, timestep_spacing="linspace"),
    }
    second_encoder = {
        "text_encoder_2": build_clip(24, "gelu", projected=True),
        "tokenizer_2": build_clip_tokenizer("!"),
    }
    if name == "sd1":
        first_encoder = {"text_encoder": build_clip(16, "quick_gelu"), "tokenizer": build_clip_tokenizer()}
        return diffusers.StableDiffusionPipeline(
            unet=build_unet(16), **first_encoder, **common_components, **NO_SAFETY_CHECKER
        )
    if name == "sd2":
        first_encoder = {"text_encoder": build_clip(16, "gelu"), "tokenizer": build_clip_tokenizer("!")}
        denoiser = build_unet(16, use_linear_projection=True, attention_head_dim=(1, 2, 4))
        return diffusers.StableDiffusionPipeline(
            unet=denoiser, **first_encoder, **common_components, **NO_SAFETY_CHECKER
        )
    if name == "sdxl":
        first_encoder = {"text_encoder": build_clip(16, "quick_gelu"), "tokenizer": build_clip_tokenizer()}
        return diffusers.StableDiffusionXLPipeline(
            unet=build_xl_unet(40, 6), **first_encoder, **second_encoder, **common_components
        )
    return diffusers.StableDiffusionXLImg2ImgPipeline(
        unet=build_xl_unet(24, 5),
        text_encoder=None,
        tokenizer=None,
        requires_aesthetics_score=True,
        **second_encoder,
        **common_components,
    )

"""Small diffusers pipelines of Wan, with random weights."""

from functools import partial

import diffusers
import torch
import transformers

from dev.wan import build_umt5_tokenizer
from sdcli.families.wan.latent_space import WAN22_MEAN, WAN22_STD
from tests.flow_oracles import TEXT_HIDDEN_SIZE, randomize_weights

SIZES = {
    "num_attention_heads": 2,
    "attention_head_dim": 16,
    "num_layers": 3,
    "text_dim": TEXT_HIDDEN_SIZE,
    "ffn_dim": 64,
}
IMAGE_HIDDEN_SIZE, IMAGE_TOKEN_COUNT = 24, 17
SHIFT, BOUNDARY = 3.0, 0.8


def build_umt5():
    sizes = {"d_model": TEXT_HIDDEN_SIZE, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4}
    return randomize_weights(transformers.UMT5EncoderModel(transformers.UMT5Config(vocab_size=256384, **sizes)))


def build_vae21(base_dim=8):
    return randomize_weights(diffusers.AutoencoderKLWan(base_dim=base_dim))


def build_vae22(base_dim=8, decoder_base_dim=12):
    sizes = {
        "base_dim": base_dim,
        "decoder_base_dim": decoder_base_dim,
        "z_dim": 48,
        "in_channels": 12,
        "out_channels": 12,
    }
    statistics = {"latents_mean": list(WAN22_MEAN), "latents_std": list(WAN22_STD)}
    options = {"is_residual": True, "patch_size": 2, "scale_factor_spatial": 16}
    return randomize_weights(diffusers.AutoencoderKLWan(**sizes, **statistics, **options))


def build_transformer(model_class=diffusers.WanTransformer3DModel, **options):
    network = randomize_weights(model_class(**SIZES | options))
    for name, parameter in network.named_parameters():
        if name.endswith(("scale_shift_table", "pos_embed")):
            parameter.normal_(std=0.5)
    return network


def build_clip_vision():
    sizes = {
        "hidden_size": IMAGE_HIDDEN_SIZE,
        "intermediate_size": 32,
        "num_hidden_layers": 3,
        "num_attention_heads": 2,
    }
    config = transformers.CLIPVisionConfig(image_size=16, patch_size=4, hidden_act="gelu", **sizes)
    return randomize_weights(transformers.CLIPVisionModelWithProjection(config))


def build_pipeline(pipeline_class, build_network, has_experts=False, vae=build_vae21, **components):
    """Return a `pipeline_class` instance whose sigmas equal those of `--scheduler publisher`."""
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=SHIFT)
    set_timesteps = scheduler.set_timesteps
    scheduler.set_timesteps = lambda steps, device: set_timesteps(sigmas=torch.linspace(1, 1 / steps, steps).tolist())
    components |= {"transformer_2": build_network(), "boundary_ratio": BOUNDARY} if has_experts else {}
    text = {"tokenizer": build_umt5_tokenizer(), "text_encoder": build_umt5()}
    return pipeline_class(transformer=build_network(), vae=vae(), scheduler=scheduler, **text, **components)


def build_clip_i2v_pipeline(num_positions=None):
    options = {"image_dim": IMAGE_HIDDEN_SIZE, "added_kv_proj_dim": 32, "pos_embed_seq_len": num_positions}
    processor = transformers.CLIPImageProcessorPil(size={"height": 16, "width": 16}, do_center_crop=False)
    build_network = partial(build_transformer, in_channels=36, **options)
    return build_pipeline(
        diffusers.WanImageToVideoPipeline, build_network, image_encoder=build_clip_vision(), image_processor=processor
    )


def build_ti2v_pipeline(pipeline_class):
    return build_pipeline(
        pipeline_class,
        partial(build_transformer, in_channels=48, out_channels=48),
        vae=build_vae22,
        expand_timesteps=True,
    )


PIPELINES = {
    "t2v": partial(build_pipeline, diffusers.WanPipeline, build_transformer),
    "t2v-a14b": partial(build_pipeline, diffusers.WanPipeline, build_transformer, has_experts=True),
    "i2v": build_clip_i2v_pipeline,
    "flf2v": partial(build_clip_i2v_pipeline, 2 * IMAGE_TOKEN_COUNT),
    "i2v-a14b": partial(
        build_pipeline, diffusers.WanImageToVideoPipeline, partial(build_transformer, in_channels=36), True
    ),
    "ti2v": partial(build_ti2v_pipeline, diffusers.WanPipeline),
    "ti2v-image": partial(build_ti2v_pipeline, diffusers.WanImageToVideoPipeline),
    "vace": partial(
        build_pipeline,
        diffusers.WanVACEPipeline,
        partial(build_transformer, diffusers.WanVACETransformer3DModel, vace_layers=[0, 2]),
    ),
}

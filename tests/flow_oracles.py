"""Small diffusers pipelines of the transformer families, with random weights."""

import math
from functools import partial

import diffusers
import torch
import transformers

from dev.pipelines import FLUX_SCHEDULE, VAE_BLOCKS, build_clip_tokenizer, build_subword_tokenizer
from tests.oracles import build_clip, perturb_norms_and_biases

TEXT_HIDDEN_SIZE = 32  # a multiple of GGUF's smallest block size
TRANSFORMER_SIZES = {"num_attention_heads": 2, "attention_head_dim": 16, "num_layers": 2}
FLUX = TRANSFORMER_SIZES | {
    "num_single_layers": 2,
    "axes_dims_rope": (4, 6, 6),
    "joint_attention_dim": TEXT_HIDDEN_SIZE,
}
LLM_SIZES = {
    "hidden_size": TEXT_HIDDEN_SIZE,
    "intermediate_size": 64,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
Scheduler = diffusers.FlowMatchEulerDiscreteScheduler


def randomize_weights(network):
    """Reinitialize `network` with weights large enough for a wrong position or mask to change the image."""
    for name, parameter in network.requires_grad_(False).named_parameters():
        if parameter.ndim > 1 and "gamma" not in name:
            fan_in = 1 if "embed_tokens" in name or "shared" in name or "pad_token" in name else parameter[0].numel()
            parameter.normal_(std=(0.3 if "SelfAttention.q" in name else 1) / math.sqrt(fan_in))
        elif "gamma" in name:
            parameter += 0.1 * torch.randn_like(parameter)
    return perturb_norms_and_biases(network)


def build_kl_vae(vae_class=diffusers.AutoencoderKL, **options):
    return perturb_norms_and_biases(
        vae_class(block_out_channels=(8, 16, 32, 32), norm_num_groups=4, **VAE_BLOCKS, **options)
    )


def build_16_channel_vae(scale=0.3611, shift=0.1159):
    options = {"use_quant_conv": False, "use_post_quant_conv": False}
    return build_kl_vae(latent_channels=16, scaling_factor=scale, shift_factor=shift, **options)


def build_flux2_vae():
    vae = build_kl_vae(diffusers.AutoencoderKLFlux2)
    vae.bn.running_mean.normal_(std=0.3)
    vae.bn.running_var.uniform_(1, 4)
    return vae


def build_wan_vae():
    vae = randomize_weights(diffusers.AutoencoderKLQwenImage(base_dim=8))
    vae.decoder.conv_out.weight *= 1.5
    return vae


def build_t5():
    sizes = {"d_model": TEXT_HIDDEN_SIZE, "d_kv": 8, "d_ff": 64, "num_layers": 2, "num_heads": 4}
    return randomize_weights(
        transformers.T5EncoderModel(transformers.T5Config(feed_forward_proj="gated-gelu", **sizes))
    )


def build_qwen3(num_layers):
    rope = {"rope_type": "default", "rope_theta": 1e6}
    config = transformers.Qwen3Config(
        num_hidden_layers=num_layers, head_dim=16, rope_parameters=rope, tie_word_embeddings=True, **LLM_SIZES
    )
    return randomize_weights(transformers.Qwen3ForCausalLM(config))


def build_mistral():
    rope = {"rope_type": "default", "rope_theta": 1e9}
    text = transformers.MistralConfig(
        vocab_size=131072,
        num_hidden_layers=31,
        head_dim=16,
        rms_norm_eps=1e-5,
        sliding_window=None,
        rope_parameters=rope,
        **LLM_SIZES,
    )
    vision = transformers.PixtralVisionConfig(
        hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1
    )
    config = transformers.Mistral3Config(text_config=text, vision_config=vision)
    return randomize_weights(transformers.Mistral3ForConditionalGeneration(config))


def build_qwen_vl():
    rope = {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [1, 1, 2]}
    vision = {
        "depth": 3,
        "hidden_size": 32,
        "intermediate_size": 48,
        "num_heads": 2,
        "out_hidden_size": TEXT_HIDDEN_SIZE,
    }
    config = transformers.Qwen2_5_VLConfig(
        text_config=LLM_SIZES | {"num_hidden_layers": 2, "rms_norm_eps": 1e-6, "rope_parameters": rope},
        vision_config=vision | {"fullatt_block_indexes": [1]},
        tie_word_embeddings=True,
    )
    network = randomize_weights(transformers.Qwen2_5_VLForConditionalGeneration(config))

    def add_token_type_ids(_, arguments, options):
        """Pass `mm_token_type_ids`, which diffusers omits and transformers 5 needs for image positions."""
        if options.get("pixel_values") is not None:
            options["mm_token_type_ids"] = (options["input_ids"] == config.image_token_id).int()

    network.register_forward_pre_hook(add_token_type_ids, with_kwargs=True)
    return network


class Processor(transformers.Qwen2_5_VLProcessor):
    """A Qwen2.5-VL processor without video support, which needs torchvision."""

    @classmethod
    def get_attributes(cls):
        return ["image_processor", "tokenizer"]

    def __init__(self):
        self.image_processor = transformers.Qwen2VLImageProcessorPil(min_pixels=56 * 56, max_pixels=12845056)
        self.tokenizer = build_subword_tokenizer("Qwen2.5")

    def __call__(self, text, images, **options):
        image_inputs = self.image_processor(images=images, return_tensors="pt")
        first, *rest = text[0].split("<|image_pad|>")
        expanded_segments = (
            "<|image_pad|>" * (grid.prod() // 4) + suffix
            for grid, suffix in zip(image_inputs.image_grid_thw, rest, strict=True)
        )
        return transformers.BatchFeature(
            {**self.tokenizer([first + "".join(expanded_segments)], **options), **image_inputs}
        )

    def save_pretrained(self, *_, **__):
        pass


def build_flux1_pipeline(pipeline_class=diffusers.FluxPipeline, guided=True, channels=64):
    options = {"pooled_projection_dim": 16, "guidance_embeds": guided, "in_channels": channels, "out_channels": 64}
    return pipeline_class(
        transformer=randomize_weights(diffusers.FluxTransformer2DModel(**FLUX, **options)),
        scheduler=Scheduler(**FLUX_SCHEDULE) if guided else Scheduler(),
        vae=build_16_channel_vae(),
        text_encoder=build_clip(16, "quick_gelu"),
        tokenizer=build_clip_tokenizer(),
        text_encoder_2=build_t5(),
        tokenizer_2=build_subword_tokenizer("T5"),
    )


def build_chroma_pipeline():
    network = diffusers.ChromaTransformer2DModel(**FLUX, approximator_hidden_dim=32, approximator_layers=2)
    pipeline = diffusers.ChromaPipeline(
        Scheduler(**FLUX_SCHEDULE),
        build_16_channel_vae(),
        build_t5(),
        build_subword_tokenizer("T5"),
        randomize_weights(network),
    )
    # Diffusers passes a float attention mask, which adds 1 to the logits of real tokens and masks nothing.
    prepare_mask = pipeline._prepare_attention_mask
    pipeline._prepare_attention_mask = lambda **options: prepare_mask(**options).bool()
    return pipeline


def build_flux2_pipeline(is_dev):
    options = FLUX | {
        "axes_dims_rope": (4, 4, 4, 4),
        "joint_attention_dim": 3 * TEXT_HIDDEN_SIZE,
        "guidance_embeds": is_dev,
    }
    components = {
        "transformer": randomize_weights(diffusers.Flux2Transformer2DModel(**options)),
        "vae": build_flux2_vae(),
    }
    components["scheduler"] = Scheduler(**FLUX_SCHEDULE)
    if is_dev:
        return diffusers.Flux2Pipeline(
            text_encoder=build_mistral(), tokenizer=build_subword_tokenizer("Mistral"), **components
        )
    return diffusers.Flux2KleinPipeline(
        text_encoder=build_qwen3(28), tokenizer=build_subword_tokenizer("Qwen3"), **components
    )


def build_sd3_pipeline(**options):
    sizes = {"joint_attention_dim": TEXT_HIDDEN_SIZE, "caption_projection_dim": 32, "pooled_projection_dim": 24}
    network = diffusers.SD3Transformer2DModel(
        **TRANSFORMER_SIZES | {"num_layers": 3}, pos_embed_max_size=13, **sizes, **options
    )
    clips = {"text_encoder": build_clip(8, "quick_gelu", True), "text_encoder_2": build_clip(16, "gelu", True)}
    # Diffusers applies CLIP-L's projection. Stability's reference code does not, which equals the identity.
    torch.nn.init.eye_(clips["text_encoder"].text_projection.weight)
    return diffusers.StableDiffusion3Pipeline(
        transformer=randomize_weights(network),
        scheduler=Scheduler(shift=3.0),
        vae=build_16_channel_vae(1.5305, 0.0609),
        text_encoder_3=build_t5(),
        tokenizer=build_clip_tokenizer(),
        tokenizer_2=build_clip_tokenizer("!"),
        tokenizer_3=build_subword_tokenizer("T5"),
        **clips,
    )


def build_z_image_pipeline():
    sizes = {
        "dim": 48,
        "n_layers": 2,
        "n_heads": 3,
        "n_kv_heads": 3,
        "cap_feat_dim": TEXT_HIDDEN_SIZE,
        "axes_dims": [4, 6, 6],
    }
    network = randomize_weights(diffusers.ZImageTransformer2DModel(**sizes))
    return diffusers.ZImagePipeline(
        Scheduler(shift=3.0), build_16_channel_vae(), build_qwen3(4).model, build_subword_tokenizer("Qwen3"), network
    )


def build_qwen_image_pipeline(pipeline_class=diffusers.QwenImagePipeline, **options):
    network = diffusers.QwenImageTransformer2DModel(
        **TRANSFORMER_SIZES, axes_dims_rope=(4, 6, 6), joint_attention_dim=TEXT_HIDDEN_SIZE, **options
    )
    scheduler = Scheduler(use_dynamic_shifting=True, max_image_seq_len=8192, max_shift=0.9, shift_terminal=0.02)
    components = {
        "text_encoder": build_qwen_vl(),
        "tokenizer": build_subword_tokenizer("Qwen2.5"),
        "transformer": randomize_weights(network),
    }
    components |= {} if pipeline_class is diffusers.QwenImagePipeline else {"processor": Processor()}
    return pipeline_class(scheduler=scheduler, vae=build_wan_vae(), **components)


def build_longcat_pipeline(pipeline_class=diffusers.LongCatImagePipeline):
    network = randomize_weights(diffusers.LongCatImageTransformer2DModel(**FLUX))
    return pipeline_class(
        Scheduler(**FLUX_SCHEDULE),
        build_16_channel_vae(),
        build_qwen_vl(),
        build_subword_tokenizer("Qwen2.5"),
        Processor(),
        network,
    )


PIPELINES = {
    "flux1-dev": build_flux1_pipeline,
    "flux1-schnell": partial(build_flux1_pipeline, guided=False),
    "flux1-kontext": partial(build_flux1_pipeline, diffusers.FluxKontextPipeline),
    "flux1-fill": partial(build_flux1_pipeline, diffusers.FluxFillPipeline, channels=384),
    "chroma": build_chroma_pipeline,
    "flux2-dev": partial(build_flux2_pipeline, True),
    "flux2-klein": partial(build_flux2_pipeline, False),
    "sd3": build_sd3_pipeline,
    "sd3.5": partial(build_sd3_pipeline, qk_norm="rms_norm", dual_attention_layers=(0, 1)),
    "z-image-turbo": build_z_image_pipeline,
    "qwen-image": build_qwen_image_pipeline,
    "qwen-image-edit": partial(build_qwen_image_pipeline, diffusers.QwenImageEditPipeline),
    "qwen-image-edit-2511": partial(build_qwen_image_pipeline, diffusers.QwenImageEditPlusPipeline, zero_cond_t=True),
    "longcat": build_longcat_pipeline,
    "longcat-edit": partial(build_longcat_pipeline, diffusers.LongCatImageEditPipeline),
}

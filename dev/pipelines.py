"""diffusers pipelines and tokenizers, built without a download."""

import gzip
import lzma
from functools import cache
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from tokenizers import Tokenizer
from tokenizers.pre_tokenizers import ByteLevel
from tokenizers.processors import TemplateProcessing

from dev.large import write_random
from sdcli.tokenization.clip import MERGES_PATH
from sdcli.tokenization.subword import QWEN3_ADDED_TOKENS, VOCABULARY_DIRECTORY, VOCABULARY_FILE_STEMS

BETAS = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}
CROSS_DOWN, CROSS_UP = "CrossAttnDownBlock2D", "CrossAttnUpBlock2D"
XL_BLOCKS = {
    "down_block_types": ("DownBlock2D", CROSS_DOWN, CROSS_DOWN),
    "up_block_types": (CROSS_UP, CROSS_UP, "UpBlock2D"),
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
}
VAE_BLOCKS = {"down_block_types": ("DownEncoderBlock2D",) * 4, "up_block_types": ("UpDecoderBlock2D",) * 4}
NO_SAFETY_CHECKER = {"safety_checker": None, "feature_extractor": None, "requires_safety_checker": False}


@cache
def build_clip_tokenizer(pad_token: str = "<|endoftext|>") -> Any:
    merges = [tuple(line.split()) for line in gzip.decompress(MERGES_PATH.read_bytes()).decode().split("\n")]
    alphabet = sorted(ByteLevel.alphabet())
    tokens = [
        *alphabet,
        *(f"{character}</w>" for character in alphabet),
        *map("".join, merges),
        "<|startoftext|>",
        "<|endoftext|>",
    ]
    vocabulary = {token: token_id for token_id, token in enumerate(tokens)}
    return transformers.CLIPTokenizer(vocab=vocabulary, merges=merges, pad_token=pad_token, model_max_length=77)


def build_meta_pipeline(family: str) -> Any:
    """Return the full-size pipeline of `family` ("sd1" or "sdxl") on the meta device."""

    def make_clip_config(hidden_size: int, num_layers: int, activation: str) -> Any:
        sizes = {"hidden_size": hidden_size, "intermediate_size": 4 * hidden_size, "projection_dim": hidden_size}
        return transformers.CLIPTextConfig(
            num_hidden_layers=num_layers, num_attention_heads=hidden_size // 64, hidden_act=activation, **sizes
        )

    scaling_factor = 0.18215 if family == "sd1" else 0.13025
    components = {"scheduler": diffusers.EulerDiscreteScheduler(**BETAS), "tokenizer": build_clip_tokenizer()}
    with torch.device("meta"):
        components["text_encoder"] = transformers.CLIPTextModel(make_clip_config(768, 12, "quick_gelu"))
        components["vae"] = diffusers.AutoencoderKL(
            block_out_channels=(128, 256, 512, 512), layers_per_block=2, scaling_factor=scaling_factor, **VAE_BLOCKS
        )
        if family == "sd1":
            unet = diffusers.UNet2DConditionModel(sample_size=64, cross_attention_dim=768)
            return diffusers.StableDiffusionPipeline(unet=unet, **components, **NO_SAFETY_CHECKER)
        unet = diffusers.UNet2DConditionModel(
            sample_size=128,
            block_out_channels=(320, 640, 1280),
            attention_head_dim=(5, 10, 20),
            transformer_layers_per_block=(1, 2, 10),
            cross_attention_dim=2048,
            addition_time_embed_dim=256,
            projection_class_embeddings_input_dim=2816,
            **XL_BLOCKS,
        )
        clip_g = transformers.CLIPTextModelWithProjection(make_clip_config(1280, 32, "gelu"))
    return diffusers.StableDiffusionXLPipeline(
        unet=unet, text_encoder_2=clip_g, tokenizer_2=build_clip_tokenizer("!"), **components
    )


# The upstream chat templates, reduced to a single user message.
QWEN3_TEMPLATE = (
    "{{ '<|im_start|>user\n' + messages[0].content + '<|im_end|>\n<|im_start|>assistant\n' }}"
    "{{ '' if enable_thinking else '<think>\n\n</think>\n\n' }}"
)
MISTRAL_TEMPLATE = (
    "<s>[SYSTEM_PROMPT]{{ messages[0].content[0].text }}[/SYSTEM_PROMPT][INST]{{ messages[1].content[0].text }}[/INST]"
)
FLUX_SCHEDULE = {"use_dynamic_shifting": True, "shift": 3.0}


@cache
def build_subword_tokenizer(tokenizer_name: str) -> Any:
    backend_tokenizer = Tokenizer.from_buffer(
        lzma.decompress((VOCABULARY_DIRECTORY / f"{VOCABULARY_FILE_STEMS[tokenizer_name]}.json.xz").read_bytes())
    )
    if tokenizer_name == "T5":
        backend_tokenizer.post_processor = TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    backend_tokenizer.add_tokens(QWEN3_ADDED_TOKENS * (tokenizer_name == "Qwen3"))
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend_tokenizer,
        pad_token="<|endoftext|>" if tokenizer_name.startswith("Qwen") else "<pad>",
        padding_side="left" if tokenizer_name == "Mistral" else "right",
        chat_template=MISTRAL_TEMPLATE if tokenizer_name == "Mistral" else QWEN3_TEMPLATE,
        model_input_names=["input_ids", "attention_mask"],
    )


def build_meta_flux1() -> Any:
    """Return the full-size FLUX.1-dev pipeline on the meta device."""
    sizes = {"d_model": 4096, "d_ff": 10240, "num_layers": 24, "num_heads": 64, "feed_forward_proj": "gated-gelu"}
    latent_options = {"latent_channels": 16, "scaling_factor": 0.3611, "shift_factor": 0.1159}
    vae_options = {"use_quant_conv": False, "use_post_quant_conv": False, "layers_per_block": 2}
    scheduler, text_encoder = (
        diffusers.FlowMatchEulerDiscreteScheduler(**FLUX_SCHEDULE),
        build_meta_pipeline("sd1").text_encoder,
    )
    with torch.device("meta"):
        vae = diffusers.AutoencoderKL(
            block_out_channels=(128, 256, 512, 512), **latent_options, **vae_options, **VAE_BLOCKS
        )
        t5 = transformers.T5EncoderModel(transformers.T5Config(**sizes))
        transformer = diffusers.FluxTransformer2DModel(guidance_embeds=True)
    return diffusers.FluxPipeline(
        scheduler, vae, text_encoder, build_clip_tokenizer(), t5, build_subword_tokenizer("T5"), transformer
    )


def save_configs(pipeline: Any, directory: Path) -> None:
    pipeline.save_config(directory)
    for name, component in pipeline.components.items():
        if hasattr(component, "save_config"):
            component.save_config(directory / name)
        elif component is not None:
            getattr(component, "config", component).save_pretrained(directory / name)


def save_with_random_weights(pipeline: Any, directory: Path, dtype: torch.dtype) -> None:
    """Save the meta-device `pipeline` with random weights, without loading them all into memory."""
    save_configs(pipeline, directory)
    for name, component in pipeline.components.items():
        if isinstance(component, torch.nn.Module):
            stem = "diffusion_pytorch_model" if isinstance(component, diffusers.ModelMixin) else "model"
            shapes = {key: tuple(parameter.shape) for key, parameter in component.named_parameters()}
            write_random(directory / name / f"{stem}.safetensors", shapes, dtype)

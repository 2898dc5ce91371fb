"""Tensor shapes of published checkpoints, rebuilt from configurations and verified by fingerprint tests."""

import gzip
import hashlib
import json
from dataclasses import replace

import torch

from dev import large, synth
from sdcli.families.z_image.config import ZImageConfig
from sdcli.networks.autoencoder_kl.config import VaeConfig
from sdcli.networks.llm.config import LlmConfig, VisionConfig
from sdcli.networks.mmdit.config import MMDiTConfig
from sdcli.networks.t5.config import T5Config

FLUX1 = MMDiTConfig(3072, 128, 12288, 19, 38, 64, 64, 4096, 768, has_guidance=True)
CHROMA = replace(FLUX1, vector_dim=0, has_guidance=False, approximator_sizes=(64, 5120, 5))
KLEIN_4B = MMDiTConfig(
    3072, 128, 9216, 5, 20, 128, 128, 7680, rope_axes_dims=(32,) * 4, rope_theta=2000.0, is_flux2=True
)
SD3 = MMDiTConfig(1536, 64, 6144, 24, 0, 64, 64, 4096, 2048, has_qk_norm=False, rope_axes_dims=(), pos_embed_size=192)
SD35_LARGE = replace(SD3, hidden_size=2432, intermediate_size=9728, num_double_blocks=38, has_qk_norm=True)
SD35_MEDIUM = replace(SD3, has_qk_norm=True, pos_embed_size=384, dual_attention_layers=tuple(range(13)))
QWEN_IMAGE = MMDiTConfig(3072, 128, 12288, 60, 0, 64, 64, 3584, has_text_norm=True)
LONGCAT = MMDiTConfig(3072, 128, 12288, 10, 20, 64, 64, 3584)
Z_IMAGE = ZImageConfig(3840, 128, 10240, 30, 2, 64, 2560)
AE = replace(synth.KL_VAE, latent_channels=16, has_quant_conv=False)
WAN_VAE = VaeConfig(16, (96, 192, 384, 384), layers_per_block=2, norm_num_groups=0, temporal_levels=(2, 3))
T5_XXL = T5Config(4096, 24, 64, 4096, 10240)
QWEN3_4B = LlmConfig("Qwen3", 2560, 36, 32, 8, 128, 9728, 151936)
QWEN25_7B = LlmConfig("Qwen2.5", 3584, 28, 28, 4, 128, 18944, 152064, rope_axes_dims=(16, 24, 24))
MISTRAL = LlmConfig("Mistral", 5120, 40, 32, 8, 128, 32768, 131072, rope_theta=1e9, eps=1e-5)
VISION = VisionConfig(1280, 32, 16, 3420, 3584)


def read_manifest(shared, name):
    """Return the shape of each tensor in the manifest `name`, or None where it lists only the tensor's name."""
    tensors = json.loads(gzip.decompress((shared / "manifests" / f"{name}.json.gz").read_bytes()))["tensors"]
    return {key: entry.get("shape") for key, entry in tensors.items()}


def compute_fingerprint(shapes):
    entries = [entry for name, shape in shapes.items() for entry in (name, f"{name}:{'_'.join(map(str, shape))}")]
    return hashlib.md5(",".join(sorted(entries)).encode()).hexdigest()


def get_shapes(tensors, prefix=""):
    return {prefix + name: list(tensor.shape) for name, tensor in tensors.items()}


def _make_meta_tensors(config):
    return {name: torch.empty(shape, device="meta") for name, shape in config.iter_tensor_shapes()}


def build_original_shapes(config, prefix=""):
    """Return the tensor shapes of a denoiser or VAE `config` in its original single-file layout."""
    return get_shapes(synth.convert_to_upstream(config, _make_meta_tensors(config)), prefix)


def build_clip_shapes(config, prefix=""):
    shapes = get_shapes(synth.convert_to_original_layout({"text_model.": _make_meta_tensors(config)}), prefix)
    return {name.replace("text_model.text_projection", "text_projection"): shape for name, shape in shapes.items()}


def build_module_shapes(module_class, *arguments, **options):
    with torch.device("meta"):
        return get_shapes(module_class(*arguments, **options).state_dict())


def build_t5_xxl_shapes(prefix=""):
    import transformers

    sizes = {"d_model": 4096, "d_kv": 64, "d_ff": 10240, "num_layers": 24, "num_heads": 64}
    shapes = build_module_shapes(
        transformers.T5EncoderModel, transformers.T5Config(feed_forward_proj="gated-gelu", **sizes)
    )
    return {prefix + name: shape for name, shape in shapes.items()}


def build_mistral_small_shapes():
    """Return Mistral Small's shapes under the legacy names that transformers saves, not its runtime names."""
    import transformers

    legacy_prefixes = {
        "model.language_model.": "language_model.model.",
        "lm_head.": "language_model.lm_head.",
        "model.": "",
    }
    config = transformers.Mistral3Config(tie_word_embeddings=False)
    return {
        next(old + name.removeprefix(new) for new, old in legacy_prefixes.items() if name.startswith(new)): shape
        for name, shape in build_module_shapes(transformers.Mistral3ForConditionalGeneration, config).items()
    }


def write_typed(path, shapes, dtype):
    large.write_sparse(path, shapes, dtype)
    return path


def write_flux1(directory, dtype):
    """Write FLUX.1-dev and its components as sparse files in `directory`, and return their paths by flag."""
    shapes_by_flag = {
        "--diffusion-model": build_original_shapes(FLUX1),
        "--t5xxl": build_t5_xxl_shapes(),
        "--clip_l": build_clip_shapes(synth.CLIP_L),
        "--vae": build_original_shapes(AE),
    }
    return {
        flag: write_typed(directory / f"{flag[2:]}.safetensors", shapes, dtype)
        for flag, shapes in shapes_by_flag.items()
    }

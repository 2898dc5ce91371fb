"""Wan's upstream tensor names and shapes, verified against real files' fingerprints, and a random benchmark model."""

import lzma
from dataclasses import replace
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from diffusers.loaders.single_file_utils import convert_wan_transformer_to_diffusers, convert_wan_vae_to_diffusers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing

from dev.large import write_random
from dev.pipelines import save_configs
from dev.synth import convert_wan_vae_entry, reverse_renames
from sdcli.checkpoints.tensors import Shape
from sdcli.families.wan.config import UMT5_LAYER_NAMES, UMT5_PREFIXES, Umt5Config, WanConfig
from sdcli.networks.wan_vae.config import WanVaeConfig
from sdcli.specs.network_config import ShapeEntries
from sdcli.tokenization.subword import VOCABULARY_DIRECTORY

SMALL_CONFIG = WanConfig(1536, 8960, 30)
VAE21 = WanVaeConfig(16, (96, 192, 384, 384), 2, 0, temporal_levels=(2, 3))
UMT5 = Umt5Config(4096, 24, 64, 4096, 10240, 256384)


def _convert_transformer_entry(name: str, shape: Shape) -> ShapeEntries:
    if name.endswith("patch_embedding.weight"):
        shape = shape[0], shape[1] // 4, 1, 2, 2
    yield name, (1, *shape) if name.endswith(("modulation", "emb_pos")) else shape


def _convert_umt5_entry(name: str, shape: Shape) -> ShapeEntries:
    unfused_names = {".qkv.": (".q.", ".k.", ".v."), ".wi.": (".wi_0.", ".wi_1.")}
    fused_name = next((key for key in unfused_names if key in name), "")
    names = unfused_names.get(fused_name, ("",))
    pairs = sorted((UMT5_LAYER_NAMES | UMT5_PREFIXES).items(), key=lambda pair: -len(pair[1]))
    for unfused_name in names:
        yield reverse_renames(name.replace(fused_name, unfused_name), pairs), (shape[0] // len(names), *shape[1:])


def get_original_shapes(config: WanConfig | Umt5Config | WanVaeConfig) -> dict[str, Shape]:
    if isinstance(config, WanVaeConfig):
        return dict(convert_wan_vae_entry(config, *entry) for entry in config.iter_tensor_shapes())
    convert_entry = _convert_transformer_entry if isinstance(config, WanConfig) else _convert_umt5_entry
    return dict(entry for name, shape in config.iter_tensor_shapes() for entry in convert_entry(name, shape))


def build_meta_wan(layers: int | None = None) -> Any:
    """Return diffusers' Wan 2.1 T2V 1.3B on the meta device, with the Euler scheduler that the other programs use."""
    text_options: Any = {"d_model": 4096, "d_ff": 10240, "num_heads": 64, "num_layers": layers or UMT5.num_layers}
    with torch.device("meta"):
        encoder = transformers.UMT5EncoderModel(transformers.UMT5Config(vocab_size=UMT5.vocab_size, **text_options))
        vae = diffusers.AutoencoderKLWan()
        transformer = diffusers.WanTransformer3DModel(
            num_attention_heads=SMALL_CONFIG.num_heads,
            ffn_dim=SMALL_CONFIG.intermediate_size,
            num_layers=layers or SMALL_CONFIG.num_layers,
        )
    scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=5.0)
    return diffusers.WanPipeline(build_umt5_tokenizer(), encoder, vae, scheduler, transformer)


def build_umt5_tokenizer() -> Any:
    backend_tokenizer = Tokenizer.from_buffer(lzma.decompress((VOCABULARY_DIRECTORY / "umt5.json.xz").read_bytes()))
    backend_tokenizer.post_processor = TemplateProcessing("$A </s>", special_tokens=[("</s>", 1)])
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend_tokenizer, pad_token="<pad>")


def write_wan(directory: Path, layers: int | None = None) -> dict[str, Path]:
    """Write a random Wan 2.1 T2V 1.3B in bf16 as single files, and return their paths by flag.

    `directory / "diffusers"` gets the same weights. The text encoder is identical in both layouts, and is hard-linked.
    """
    pipeline, diffusers_directory = build_meta_wan(layers), directory / "diffusers"
    save_configs(pipeline, diffusers_directory)
    stems = {"--diffusion-model": "wan2.1_t2v_1.3B", "--vae": "wan_2.1_vae", "--t5xxl": "umt5_xxl"}
    files = {flag: directory / f"{stem}.safetensors" for flag, stem in stems.items()}
    for flag, name, config, convert in (
        (
            "--diffusion-model",
            "transformer",
            replace(SMALL_CONFIG, num_layers=layers or SMALL_CONFIG.num_layers),
            convert_wan_transformer_to_diffusers,
        ),
        ("--vae", "vae", VAE21, convert_wan_vae_to_diffusers),
    ):
        write_random(files[flag], get_original_shapes(config), torch.bfloat16)
        save_file(convert(load_file(files[flag])), diffusers_directory / name / "diffusion_pytorch_model.safetensors")
    shapes = {name: tuple(parameter.shape) for name, parameter in pipeline.text_encoder.named_parameters()}
    write_random(files["--t5xxl"], shapes, torch.bfloat16)
    (link := diffusers_directory / "text_encoder/model.safetensors").unlink(missing_ok=True)
    link.hardlink_to(files["--t5xxl"])
    return files

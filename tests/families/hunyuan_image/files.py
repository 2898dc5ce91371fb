"""HunyuanImage-3 directories in the upstream layout: small with random weights, or full-size and sparse."""

import json
import re
import string

import torch
from safetensors.torch import save_file
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers

from dev import synth
from sdcli.families.hunyuan_image.config import MoeConfig
from sdcli.families.hunyuan_image.vae_config import HunyuanVaeConfig
from sdcli.networks.siglip.config import SiglipConfig
from tests import tiny

BASE_SIZE, LATENT_SCALE, SYSTEM_PROMPT = 128, 0.7, "Draw what is asked."
MOE = MoeConfig(64, 2, 4, 2, 16, 6, 2, 24, 48, 8300, 8, 32)  # large enough for an lm_head of two pieces
VAE = HunyuanVaeConfig(8, (32, 32, 64, 64), (4, 4, 2, 1), layers_per_block=1)
VISION = SiglipConfig(32, 2, 2, 48, 64, patch_size=4, grid_size=4, num_tokens=30)
FULL_SIZE = (
    MoeConfig(4096, 32, 32, 8, 128, 64, 8, 3072, 3072, 133120, 32, 1024),
    HunyuanVaeConfig(32, (128, 256, 512, 1024, 1024), (4, 4, 4, 2, 1), layers_per_block=2),
    SiglipConfig(1152, 27, 16, 4304, 4096),
)
INSTRUCT = {"sequence_template": "instruct", "use_system_prompt": "en_unified", "diff_guidance_scale": 2.5}
CONTROL_TOKENS = "|startoftext| |endoftext| pad boi eoi img cfg timestep joint_img_sep"
TAG_TOKENS = "think /think recaption /recaption answer /answer"


def build_tokenizer(base_size=BASE_SIZE, ratio_count=33):
    """Return a tokenizer with one token per character, so that generated text encodes to the same tokens."""
    names = [
        *CONTROL_TOKENS.split(),
        *TAG_TOKENS.split(),
        f"img_size_{base_size}",
        *(f"img_ratio_{n}" for n in range(ratio_count)),
    ]
    characters = [*string.printable, *map(chr, range(0x4E00, 0x4E00 + MOE.vocab_size))][: MOE.vocab_size - len(names)]
    character_tokenizer = Tokenizer(
        models.WordLevel({character: index for index, character in enumerate(characters)}, "?")
    )
    character_tokenizer.pre_tokenizer, character_tokenizer.decoder = (
        pre_tokenizers.Split(Regex(r"[\s\S]"), "isolated"),
        decoders.Fuse(),
    )
    character_tokenizer.add_special_tokens([f"<{name}>" for name in names])
    return character_tokenizer


def build_config_json(moe=MOE, vae=VAE, vision=VISION, base_size=BASE_SIZE):
    """Return the contents of config.json."""
    return {
        "model_type": "hunyuan_image_3_moe",
        **{"hidden_size": moe.hidden_size, "num_hidden_layers": moe.num_layers, "vocab_size": moe.vocab_size},
        **{"num_attention_heads": moe.num_heads, "num_key_value_heads": moe.num_kv_heads},
        **{"attention_head_dim": moe.head_dim, "use_qk_norm": True, "rope_theta": moe.rope_theta},
        **{"num_experts": moe.num_experts, "moe_topk": [moe.top_k] * moe.num_layers, "use_mixed_mlp_moe": True},
        **{
            "moe_intermediate_size": moe.moe_intermediate_size,
            "num_shared_expert": moe.shared_intermediate_size // moe.moe_intermediate_size,
        },
        **{"image_base_size": base_size, "patch_embed_hidden_dim": moe.patch_embed_dim},
        "vae_downsample_factor": [vae.stride] * 2,
        "vae": {
            **{
                "in_channels": 3,
                "out_channels": 3,
                "latent_channels": vae.latent_channels,
                "scaling_factor": LATENT_SCALE,
            },
            **{
                "block_out_channels": vae.block_out_channels,
                "layers_per_block": vae.layers_per_block,
                "sample_size": 384,
            },
            **{"ffactor_spatial": vae.stride, "ffactor_temporal": vae.frame_counts[0], "sample_tsize": 96},
        },
        "vit": {
            **{
                "hidden_size": vision.hidden_size,
                "intermediate_size": vision.intermediate_size,
                "num_hidden_layers": vision.num_layers,
            },
            **{
                "num_attention_heads": vision.num_heads,
                "num_patches": vision.grid_size**2,
                "patch_size": vision.patch_size,
            },
            **{"hidden_act": "gelu_pytorch_tanh", "layer_norm_eps": 1e-6, "num_channels": 3, "attention_dropout": 0.0},
        },
        "vit_processor": {"max_num_patches": vision.num_tokens, "patch_size": vision.patch_size},
        "vit_aligner": {
            "projector_type": "mlp_gelu",
            "input_dim": vision.hidden_size,
            "n_embed": moe.hidden_size,
            "depth": 2,
        },
    }


def build_upstream_tensors(moe, vae, vision, make_tensors=synth.make_random_weights):
    """Return the tensors of the three networks with their upstream names and shapes."""
    moe_tensors = make_tensors(moe)
    tensors = {name: tensor for name, tensor in moe_tensors.items() if not name.startswith("lm_head")}
    tensors["lm_head.weight"] = torch.cat([moe_tensors[name] for name in moe_tensors if name.startswith("lm_head")])
    tensors |= {f"vae.{name}": tensor for name, tensor in make_tensors(vae).items()}
    tensors |= {
        name if "aligner" in name else f"vision_model.{name}": tensor for name, tensor in make_tensors(vision).items()
    }
    result = {}
    for name, tensor in tensors.items():
        if tensor.ndim == 2 and re.search("skip_connection|attn_1", name):
            tensor = tensor.view(*tensor.shape, *[1] * (3 if "attn_1" in name else 2))
        pieces = zip("qkv", tensor.chunk(3), strict=True) if re.match("v.*qkv", name) else [("qkv", tensor)]
        result |= {name.replace("qkv", letter): piece.clone() for letter, piece in pieces}
    return result


def _write_directory(directory, tensors, save_shard, config, generation_config, ratio_count=33):
    directory.mkdir(parents=True)
    shards = {name: f"model-000{1 + name.startswith('v')}-of-0002.safetensors" for name in tensors}
    for shard in set(shards.values()):
        save_shard({name: tensor for name, tensor in tensors.items() if shards[name] == shard}, directory / shard)
    documents = {
        "model.safetensors.index": {"weight_map": shards},
        "config": config,
        "generation_config": generation_config,
    }
    for name, content in documents.items():
        (directory / f"{name}.json").write_text(json.dumps(content))
    (directory / "system_prompt.py").write_text(
        f"raise SystemExit\nunified_system_prompt_en = '''\n{SYSTEM_PROMPT}\n'''\n"
    )
    build_tokenizer(config["image_base_size"], ratio_count).save(str(directory / "tokenizer.json"))
    return directory


def write_model(directory, tensors, generation_config):
    return _write_directory(directory, tensors, save_file, build_config_json(), generation_config)


def make_meta_tensors(config):
    return {name: torch.empty(shape, device="meta") for name, shape in config.iter_tensor_shapes()}


def write_sparse(directory, networks=FULL_SIZE, base_size=1024):
    def save_shard(tensors, path):
        tiny.write_sparse(path, {name: tensor.shape for name, tensor in tensors.items()})

    return _write_directory(
        directory,
        build_upstream_tensors(*networks, make_meta_tensors),
        save_shard,
        build_config_json(*networks, base_size),
        INSTRUCT,
        ratio_count=37,
    )

"""HunyuanImage-3 built from transformers and diffusers modules, without a KV cache."""

import re
from functools import partial

import torch
import torch.nn.functional as F
from diffusers import FlowMatchEulerDiscreteScheduler
from diffusers.image_processor import VaeImageProcessor
from diffusers.models.autoencoders import autoencoder_kl_hunyuanimage_refiner as refiner
from diffusers.models.embeddings import get_timestep_embedding
from diffusers.models.resnet import ResnetBlock2D
from transformers import HunYuanMoEV1Config, HunYuanMoEV1Model, Siglip2VisionConfig, Siglip2VisionModel
from transformers.models.siglip2.image_processing_pil_siglip2 import Siglip2ImageProcessorPil

from tests.families.hunyuan_image import files
from tests.families.hunyuan_image.files import MOE, VAE

RESIDUAL_NAMES = {
    **{r"in_layers\.0": "norm1", r"in_layers\.2": "conv1", r"emb_layers\.1": "time_emb_proj"},
    **{r"out_layers\.0": "norm2", r"out_layers\.3": "conv2", "skip_connection": "conv_shortcut"},
}
VAE_NAMES = {
    **{r"(up|down)\.(\d)\.block": r"\1_blocks.\2.resnets", r"(up|down)\.(\d)\.\w+sample": r"\1_blocks.\2.\1samplers.0"},
    **{r"mid\.block_1": "mid_block.resnets.0", r"mid\.block_2": "mid_block.resnets.1"},
    **{r"attn_1\.([qkv])\.": r"attn_1.to_\1.", r"mid\.attn_1": "mid_block.attentions.0"},
}


def select_tensors(prefix, weights, names=None):
    selected = {name.removeprefix(prefix): tensor for name, tensor in weights.items() if name.startswith(prefix)}
    for old, new in (names or {}).items():
        selected = {re.sub(old, new, name): tensor for name, tensor in selected.items()}
    return selected


def load_weights(module, weights):
    module.load_state_dict(weights)
    return module.eval().requires_grad_(False)


def build_language_model(weights):
    config = HunYuanMoEV1Config(
        **{"vocab_size": MOE.vocab_size, "hidden_size": MOE.hidden_size, "num_hidden_layers": MOE.num_layers},
        **{"num_attention_heads": MOE.num_heads, "num_key_value_heads": MOE.num_kv_heads, "head_dim": MOE.head_dim},
        **{"num_experts": MOE.num_experts, "moe_topk": MOE.top_k, "intermediate_size": MOE.moe_intermediate_size},
        rope_parameters={"rope_type": "default", "rope_theta": MOE.rope_theta},
        attn_implementation="sdpa",
    )
    model, state = (
        HunYuanMoEV1Model(config),
        select_tensors("model.", weights, {"^wte": "embed_tokens", "^ln_f": "norm"}),
    )
    for index, layer in enumerate(model.layers):
        config.intermediate_size, name = MOE.shared_intermediate_size, f"layers.{index}"
        layer.mlp.shared_mlp = type(layer.mlp.shared_mlp)(config)
        heads = state.pop(f"{name}.self_attn.qkv_proj.weight").view(MOE.num_kv_heads, -1, MOE.head_dim, MOE.hidden_size)
        for letter, part in zip("qkv", heads.split([MOE.num_heads // MOE.num_kv_heads, 1, 1], dim=1), strict=True):
            state[f"{name}.self_attn.{letter}_proj.weight"] = part.flatten(0, 2)
        up, gate = state.pop(f"{name}.mlp.shared_mlp.gate_and_up_proj.weight").chunk(2)
        state |= {f"{name}.mlp.shared_mlp.up_proj.weight": up, f"{name}.mlp.shared_mlp.gate_proj.weight": gate}
        up_proj, down_proj = (
            torch.stack([state.pop(f"{name}.mlp.experts.{n}.{kind}.weight") for n in range(MOE.num_experts)])
            for kind in ("gate_and_up_proj", "down_proj")
        )
        state[f"{name}.mlp.experts.gate_up_proj"] = up_proj.roll(MOE.moe_intermediate_size, dims=1)
        state[f"{name}.mlp.experts.down_proj"] = down_proj
    return load_weights(model, state)


def _resample_frames(module, x):
    """Always merge or split frames, unlike the refiner's modules, which pass a single frame through."""
    if isinstance(module, refiner.HunyuanImageRefinerUpsampleDCAE):
        summed = module.conv(x) + x.repeat_interleave(module.repeats, dim=1)
        return module._dcae_upsample_rearrange(summed, r1=2)
    packed, skipped = (module._dcae_downsample_rearrange(tensor, r1=2) for tensor in (module.conv(x), x))
    return packed + skipped.unflatten(1, (-1, module.group_size)).mean(2)


def build_autoencoder(weights, side):
    """Adapt HunyuanImage 2.1's refiner VAE, which differs only in its causal convolutions and norms."""
    sizes = {
        "layers_per_block": VAE.layers_per_block,
        "spatial_compression_ratio": VAE.stride,
        "temporal_compression_ratio": 4,
    }
    if side == "encoder":
        network = refiner.HunyuanImageRefinerEncoder3D(3, 2 * VAE.latent_channels, VAE.block_out_channels, **sizes)
    else:
        network = refiner.HunyuanImageRefinerDecoder3D(VAE.latent_channels, 3, VAE.block_out_channels[::-1], **sizes)
    for name, module in list(network.named_modules()):
        if isinstance(module, refiner.HunyuanImageRefinerCausalConv3d):
            network.set_submodule(name, torch.nn.Conv3d(module.conv.in_channels, module.conv.out_channels, 3, 1, 1))
        elif isinstance(module, refiner.HunyuanImageRefinerRMS_norm):
            network.set_submodule(name, torch.nn.GroupNorm(32, len(module.gamma), 1e-6))
        elif any(value for key, value in vars(module).items() if key.startswith("add_temporal")):
            module.forward = partial(_resample_frames, module)
    return load_weights(network, select_tensors(f"vae.{side}.", weights, VAE_NAMES))


class Oracle:
    """A sequence is a list of strings, embeddings, and lists of embeddings with bidirectional attention."""

    def __init__(self, weights):
        self.weights, self.tokenizer, self.model = weights, files.build_tokenizer(), build_language_model(weights)
        self.encoder, self.decoder = (build_autoencoder(weights, side) for side in ("encoder", "decoder"))
        vision_encoder = Siglip2VisionModel(
            Siglip2VisionConfig(**files.build_config_json()["vit"], vision_use_head=False)
        )
        self.vision_encoder = load_weights(vision_encoder, select_tensors("vision_model.", weights))

    def apply_layer(self, function, name, x, **options):
        return function(x, self.weights[f"{name}.weight"], self.weights[f"{name}.bias"], **options)

    def apply_mlp(self, name, x):
        return self.apply_layer(F.linear, f"{name}.2", F.gelu(self.apply_layer(F.linear, f"{name}.0", x)))

    def embed_timestep(self, name, value):
        return self.apply_mlp(f"{name}.mlp", get_timestep_embedding(torch.tensor([value]), 256, True, 0))

    def apply_residual_block(self, name, x, time_embedding, out_channels):
        sizes = {"in_channels": x.shape[1], "out_channels": out_channels, "temb_channels": MOE.hidden_size}
        block = ResnetBlock2D(**sizes, eps=1e-5, time_embedding_norm="scale_shift")
        return load_weights(block, select_tensors(f"{name}.", self.weights, RESIDUAL_NAMES))(x, time_embedding)

    def embed_latent(self, latent, timestep):
        x = self.apply_layer(F.conv2d, "patch_embed.model.0", latent, padding=1)
        time_embedding = self.embed_timestep("time_embed", timestep)
        x = self.apply_residual_block("patch_embed.model.1", x, time_embedding, MOE.hidden_size)
        return x[0].permute(1, 2, 0)

    def embed_text(self, text):
        return self.model.embed_tokens(torch.tensor(self.tokenizer.encode(text).ids, dtype=torch.long))

    def encode_reference_image(self, image, size, ratio):
        pixels = VaeImageProcessor().preprocess(image, size[1], size[0])
        moments = self.encoder(pixels[:, :, None].expand(-1, -1, 4, -1, -1))
        latent = moments[:, : VAE.latent_channels, 0] * files.LATENT_SCALE
        inputs = Siglip2ImageProcessorPil(**files.build_config_json()["vit_processor"])(image, return_tensors="pt")
        vision_embeddings = self.apply_mlp("vision_aligner.layers", self.vision_encoder(**inputs).last_hidden_state[0])
        rows, columns = inputs["spatial_shapes"][0].tolist()
        padding = vision_embeddings[rows * columns :]
        vision_embeddings = vision_embeddings[: rows * columns].view(rows, columns, -1)
        joint = [self.embed_latent(latent, 0), self.embed_text("<joint_img_sep>"), vision_embeddings, padding]
        return [
            f"<boi><img_size_{files.BASE_SIZE}><img_ratio_{ratio}>",
            self.embed_timestep("timestep_emb", 0),
            joint,
            "<eoi>",
        ]

    def compute_hidden_states(self, sequence):
        tokens, positions, blocks = [], [], []
        for item in sequence:
            start = len(positions)
            for piece in item if isinstance(item, list) else [self.embed_text(item) if isinstance(item, str) else item]:
                offset, count = len(positions), piece.shape[:-1].numel()
                if piece.ndim == 2:
                    positions += [(position, position) for position in range(offset, offset + count)]
                else:
                    top, left = (offset + (count - side) / 2 for side in piece.shape[:2])
                    positions += [
                        (int(top + y), int(left + x)) for y in range(len(piece)) for x in range(piece.shape[1])
                    ]
                tokens.append(piece.flatten(0, -2))
            blocks += [slice(start, len(positions))] * isinstance(item, list)
        x, mask = torch.cat(tokens)[None], torch.ones(len(positions), len(positions), dtype=torch.bool).tril()
        for block in blocks:
            mask[block, block] = True
        by_row = torch.arange(MOE.head_dim) % 2 == 0
        rope_cos_sin = [
            torch.where(by_row, *axis_tables)[None]
            for axis_tables in self.model.rotary_emb(x, torch.tensor(positions).T)
        ]
        for layer in self.model.layers:
            x = layer(x, position_embeddings=rope_cos_sin, attention_mask=mask[None, None])
        return x[0]

    def compute_logits(self, sequence):
        return self.weights["lm_head.weight"] @ self.model.norm(self.compute_hidden_states(sequence)[-1])

    def generate_text(self, sequence, stop, max_tokens):
        text = ""
        for _ in range(max_tokens):
            if (token := self.tokenizer.id_to_token(int(self.compute_logits([*sequence, text]).argmax()))) == stop:
                break
            text += token
        return text

    def predict_velocity(self, sequence, latent, timestep, extra_timesteps):
        timesteps = {"timestep_emb": timestep, **extra_timesteps}
        time_tokens = [self.embed_timestep(name, value) for name, value in timesteps.items()]
        hidden_states = self.compute_hidden_states([*sequence, *time_tokens, [self.embed_latent(latent, timestep)]])
        image_token_count = latent.shape[2:].numel()
        x = hidden_states[-image_token_count:].T.reshape(1, -1, *latent.shape[2:])
        time_embedding = self.embed_timestep("time_embed_2", timestep)
        x = self.apply_residual_block("final_layer.model.0", x, time_embedding, MOE.patch_embed_dim)
        x = F.silu(F.group_norm(x, 32, **select_tensors("final_layer.model.1.0.", self.weights)))
        return self.apply_layer(F.conv2d, "final_layer.model.1.2", x, padding=1)

    def generate_image(self, sequences, branch_weights, size, steps=3, seed=5, guidance=None):
        """Return the image whose velocity is the sum over `sequences`, weighted by `branch_weights`."""
        scheduler = FlowMatchEulerDiscreteScheduler(shift=3)
        scheduler.set_timesteps(sigmas=[1 - step / steps for step in range(steps)])
        shape = 1, VAE.latent_channels, size[1] // VAE.stride, size[0] // VAE.stride
        x = torch.randn(shape, generator=torch.Generator().manual_seed(seed))
        for timestep, sigma in zip(scheduler.timesteps, scheduler.sigmas[1:], strict=True):
            extra_timesteps = {"guidance_emb": guidance, "timestep_r_emb": 1000 * float(sigma)} if guidance else {}
            predictions = (
                self.predict_velocity(sequence, x, float(timestep), extra_timesteps) for sequence in sequences
            )
            velocity = sum(weight * output for weight, output in zip(branch_weights, predictions, strict=True))
            x = scheduler.step(velocity, timestep, x).prev_sample
        return VaeImageProcessor().postprocess(self.decoder(x[:, :, None] / files.LATENT_SCALE)[:, :, -1])[0]

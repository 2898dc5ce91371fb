"""Z-Image's diffusion transformer (arXiv:2511.22699): text and image are refined separately, then concatenated."""

from collections.abc import Sequence
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from sdcli.families.z_image.config import TOKEN_MULTIPLE, ZImageConfig
from sdcli.networks.mmdit.config import TIME_EMBED_DIM
from sdcli.networks.mmdit.model import BranchInputs
from sdcli.nn.block_cache import run_cached_blocks
from sdcli.nn.layers import Linear, MlpEmbedder, QKNormRope, RmsNorm, get_sinusoidal_embedding
from sdcli.nn.scope import Scope

EPS = 1e-5


def get_padded_length(num_tokens: int, config: ZImageConfig) -> int:
    return num_tokens + -num_tokens % TOKEN_MULTIPLE * config.has_pad_tokens


class Block:
    def __init__(self, scope: Scope, config: ZImageConfig) -> None:
        self.kernels, self.num_heads = scope.kernels, config.hidden_size // config.head_dim
        self.modulation = Linear(scope / "adaLN_modulation.0") if "adaLN_modulation.0.weight" in scope else None
        self.norms = [RmsNorm(scope / f"{kind}_norm{index}", EPS) for kind in ("attention", "ffn") for index in (1, 2)]
        self.qkv_proj, self.out_proj = Linear(scope / "attention.qkv"), Linear(scope / "attention.out")
        self.qk_norm_rope = QKNormRope(scope / "attention", config.head_dim, ("q_norm", "k_norm"), EPS)
        self.up_proj, self.down_proj = Linear(scope / "feed_forward.w13"), Linear(scope / "feed_forward.w2")

    def __call__(
        self, x: Tensor, time_embedding: Tensor | None, rope_cos_sin: Tensor, return_probe: bool = False
    ) -> Tensor:
        # The attention and the MLP each have a scale after their input norm and a gate after their output norm.
        factors: Sequence[Tensor | None] = [None] * 4
        if self.modulation and time_embedding is not None:
            factors = [
                parameter.tanh() if index % 2 else parameter + 1
                for index, parameter in enumerate(self.modulation(time_embedding).view(4, -1))
            ]
        if return_probe:
            return self.norms[0](x, factors[0])
        x = self.norms[1](self.compute_attention(self.norms[0](x, factors[0]), rope_cos_sin), factors[1]).add_(x)
        intermediate = self.kernels.apply_activation(self.up_proj(self.norms[2](x, factors[2])), gated=True)
        return self.norms[3](self.down_proj(intermediate), factors[3]).add_(x)

    def compute_attention(self, x: Tensor, rope_cos_sin: Tensor) -> Tensor:
        q, k, v = self.qkv_proj(x).chunk(3, dim=-1)
        self.qk_norm_rope(q, k, rope_cos_sin)
        return self.out_proj(self.kernels.attention(q[None], k[None], v[None], self.num_heads)[0])


class ZImage:
    def __init__(self, scope: Scope, config: ZImageConfig) -> None:
        self.kernels = scope.kernels

        def build_blocks(prefix: str, num_blocks: int) -> list[Block]:
            return [(scope / f"{prefix}.{index}").build_block(Block, config) for index in range(num_blocks)]

        self.config, self.pad_tokens = config, {}
        for name in ("cap", "x") if config.has_pad_tokens else ():
            self.pad_tokens[name] = scope.kernels.cast_to_device(
                scope.make_row_lookup(f"{name}_pad_token")(torch.arange(1))
            )
        self.text_norm, self.text_in = RmsNorm(scope / "cap_embedder.0", EPS), Linear(scope / "cap_embedder.1")
        self.text_refiner = build_blocks("context_refiner", config.num_refiner_layers)
        self.time_in, self.image_in = MlpEmbedder(scope / "t_embedder.mlp", ("0", "2")), Linear(scope / "x_embedder")
        self.image_refiner = build_blocks("noise_refiner", config.num_refiner_layers)
        self.layers = build_blocks("layers", config.num_layers)
        self.final_modulation = Linear(scope / "final_layer.adaLN_modulation.1")
        self.proj_out = Linear(scope / "final_layer.linear")

    def encode_timestep(self, timestep: float) -> Tensor:
        """Return the sinusoidal embedding of `timestep`. Z-Image reverses time, so its output is also negated."""
        return get_sinusoidal_embedding(torch.tensor([1000 - timestep]), TIME_EMBED_DIM)

    def _pad_tokens(self, x: Tensor, name: str) -> Tensor:
        pad_count = get_padded_length(len(x), self.config) - len(x)
        return torch.cat([x, self.pad_tokens[name].expand(pad_count, -1)]) if pad_count else x

    def __call__(self, x: Tensor, time_embedding: Tensor, branches: Sequence[BranchInputs]) -> Tensor:
        texts = [self._pad_tokens(self.text_in(self.text_norm(branch.text)), "cap") for branch in branches]
        branch_ropes = [branch.rope_cos_sin for branch in branches if branch.rope_cos_sin is not None]
        text_lengths = [len(text) for text in texts]
        for block in self.text_refiner:
            texts = [block(text, None, rope[: len(text)]) for text, rope in zip(texts, branch_ropes, strict=True)]
        time_embedding = self.time_in(time_embedding)
        hidden_states = [self._pad_tokens(self.image_in(x), "x")] * len(branches)
        for block in self.image_refiner:
            for branch_index, rope in enumerate(branch_ropes):
                hidden_states[branch_index] = block(
                    hidden_states[branch_index], time_embedding, rope[text_lengths[branch_index] :]
                )
        hidden_states = [torch.cat(pair) for pair in zip(texts, hidden_states, strict=True)]

        def get_image_states(branch_index: int) -> Tensor:
            return hidden_states[branch_index][text_lengths[branch_index] :][: len(x)]

        def run_blocks(branch_indices: Sequence[int]) -> list[Tensor]:
            for block, branch_index in product(self.layers, branch_indices):
                hidden_states[branch_index] = block(
                    hidden_states[branch_index], time_embedding, branch_ropes[branch_index]
                )
            return list(map(get_image_states, branch_indices))

        def compute_probe(branch_index: int) -> Tensor:
            return self.layers[0](hidden_states[branch_index], time_embedding, branch_ropes[branch_index], True)

        image_outputs = run_cached_blocks(
            self, [branch.block_cache for branch in branches], get_image_states, compute_probe, run_blocks
        )
        [scale] = self.final_modulation(F.silu(time_embedding))
        return -torch.stack(
            [self.proj_out(self.kernels.apply_adaptive_norm(tokens, None, scale)) for tokens in image_outputs]
        )

"""The multimodal diffusion transformer, MMDiT (Esser et al., 2024, arXiv:2403.03206).

Used by FLUX.1, Chroma, FLUX.2, LongCat-Image, SD3 and Qwen-Image. Hidden states are [tokens, hidden_size]. All guidance
branches run through a block before the next block starts, so a streamed block is transferred once per call.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import product

import torch
import torch.nn.functional as F
from torch import Tensor

from sdcli.networks.mmdit.config import TIME_EMBED_DIM, MMDiTConfig
from sdcli.nn.block_cache import BlockCache, run_cached_blocks
from sdcli.nn.layers import Linear, MlpEmbedder, QKNormRope, RmsNorm, get_sinusoidal_embedding
from sdcli.nn.scope import Scope

QK_NORM_NAMES = ("norm.query_norm", "norm.key_norm")


@dataclass(frozen=True)
class BranchInputs:
    """The conditioning of one guidance branch, on the device, which is constant across sampling steps."""

    text: Tensor
    rope_cos_sin: Tensor | None = None  # for the text, the image and the references, in that order
    vector: Tensor | None = None
    guidance: Tensor | None = None  # the sinusoidal embedding of the guidance scale
    concat_conditioning: Tensor | None = None  # extra channels of each image token
    references: Tensor | None = None
    position_embedding: Tensor | None = None  # added to the image's tokens
    has_zero_timestep_references: bool = False  # the references are modulated with timestep 0
    skipped_layers: frozenset[int] = frozenset()
    block_cache: BlockCache | None = None


class Modulation:
    """Returns a block's shifts, scales and gates. Without weights (shared modulation), it only reshapes its input."""

    def __init__(self, scope: Scope, hidden_size: int) -> None:
        self.linear = Linear(scope) if "weight" in scope else None
        self.hidden_size = hidden_size

    def __call__(self, modulation_input: Tensor) -> Tensor:
        return (self.linear(modulation_input) if self.linear else modulation_input).view(-1, self.hidden_size)


def add_conditioning_embeddings(
    embedding: Tensor, branch: BranchInputs, guidance_in: MlpEmbedder | None, vector_in: MlpEmbedder | None
) -> Tensor:
    """Return the time `embedding` plus the guidance and pooled text embeddings of `branch`, where it has them."""
    for embedder, conditioning in ((guidance_in, branch.guidance), (vector_in, branch.vector)):
        if embedder and conditioning is not None:
            embedding = embedding + embedder(conditioning)
    return embedding


class Attention:
    def __init__(self, scope: Scope, config: MMDiTConfig) -> None:
        self.qkv_proj, self.qk_norm_rope = Linear(scope / "qkv"), QKNormRope(scope, config.head_dim, QK_NORM_NAMES)
        self.out_proj = Linear(scope / "proj") if "proj.weight" in scope else None

    def compute_qkv(self, x: Tensor, rope_cos_sin: Tensor | None) -> Tensor:
        qkv = self.qkv_proj(x)
        q, k, _ = qkv.chunk(3, dim=-1)
        self.qk_norm_rope(q, k, rope_cos_sin)
        return qkv


class StreamBlock:
    """The weights of one stream, text or image, of a double-stream block."""

    def __init__(self, scope: Scope, name: str, config: MMDiTConfig) -> None:
        self.kernels, self.config = scope.kernels, config
        self.modulation = Modulation(scope / f"{name}_mod.lin", config.hidden_size)
        self.attention = Attention(scope / f"{name}_attn", config)
        self.dual_attention = (
            Attention(scope / f"{name}_attn2", config) if f"{name}_attn2.qkv.weight" in scope else None
        )
        if self.attention.out_proj:
            self.up_proj, self.down_proj = Linear(scope / f"{name}_mlp.0"), Linear(scope / f"{name}_mlp.2")

    def compute_attention(self, qkv: Tensor) -> Tensor:
        q, k, v = qkv[None].chunk(3, dim=-1)
        return self.kernels.attention(q, k, v, self.config.num_heads)[0]

    def compute_output(self, x: Tensor, attention_output: Tensor, modulation: Tensor) -> Tensor:
        """Apply the attention's output projection and the MLP to `x`, with gated residual connections.

        `modulation` has a shift, a scale and a gate for the attention, the MLP and any dual attention, in that order.
        """
        if self.attention.out_proj is None:
            return x
        output = torch.addcmul(x, self.attention.out_proj(attention_output), modulation[2])
        if self.dual_attention and self.dual_attention.out_proj:
            attention_output = self.compute_attention(
                self.dual_attention.compute_qkv(self.kernels.apply_adaptive_norm(x, modulation[6], modulation[7]), None)
            )
            output.addcmul_(self.dual_attention.out_proj(attention_output), modulation[8])
        intermediate = self.kernels.apply_activation(
            self.up_proj(self.kernels.apply_adaptive_norm(output, modulation[3], modulation[4])), self.config.is_flux2
        )
        return output.addcmul_(self.down_proj(intermediate), modulation[5])


class DoubleStreamBlock:
    def __init__(self, scope: Scope, config: MMDiTConfig) -> None:
        self.kernels = scope.kernels
        text, image = StreamBlock(scope, "txt", config), StreamBlock(scope, "img", config)
        self.stream_blocks = text, image, image  # references with timestep 0 are a third stream

    def __call__(
        self,
        streams: Sequence[Tensor],
        modulation_inputs: Sequence[Tensor],
        rope_cos_sin: Tensor | None,
        return_probe: bool = False,
    ) -> list[Tensor]:
        """Return the updated `streams`, or only the modulated image input if `return_probe` is set."""
        if return_probe:
            return [
                self.kernels.apply_adaptive_norm(
                    streams[1], *self.stream_blocks[1].modulation(modulation_inputs[1])[:2]
                )
            ]
        lengths, modulations, stream_qkvs = [len(x) for x in streams], [], []
        stream_ropes = [None] * len(streams) if rope_cos_sin is None else rope_cos_sin.split(lengths)
        for block, x, modulation_input, rope in zip(
            self.stream_blocks, streams, modulation_inputs, stream_ropes, strict=False
        ):
            modulations.append(block.modulation(modulation_input))
            stream_qkvs.append(
                block.attention.compute_qkv(
                    self.kernels.apply_adaptive_norm(x, modulations[-1][0], modulations[-1][1]), rope
                )
            )
        qkv = torch.cat(stream_qkvs)
        del stream_qkvs
        attention_outputs = self.stream_blocks[0].compute_attention(qkv).split(lengths)
        del qkv
        return [
            block.compute_output(*arguments)
            for block, *arguments in zip(self.stream_blocks, streams, attention_outputs, modulations, strict=False)
        ]


class SingleStreamBlock:
    def __init__(self, scope: Scope, config: MMDiTConfig) -> None:
        self.kernels, self.config = scope.kernels, config
        self.modulation = Modulation(scope / "modulation.lin", config.hidden_size)
        self.linear1, self.linear2 = Linear(scope / "linear1"), Linear(scope / "linear2")
        self.qk_norm_rope = QKNormRope(scope, config.head_dim, QK_NORM_NAMES)

    def __call__(
        self, x: Tensor, modulation_input: Tensor, rope_cos_sin: Tensor | None, output_tokens: slice
    ) -> Tensor:
        """Return the updated hidden states of the `output_tokens` of `x`."""
        config = self.config
        shift, scale, gate = self.modulation(modulation_input)
        split_sizes = [*[config.hidden_size] * 3, config.mlp_up_dim]
        q, k, v, intermediate = self.linear1(self.kernels.apply_adaptive_norm(x, shift, scale)).split(split_sizes, -1)
        self.qk_norm_rope(q, k, rope_cos_sin)
        x = x[output_tokens]
        concatenated = x.new_empty(len(x), config.hidden_size + config.intermediate_size)
        concatenated[:, : config.hidden_size] = self.kernels.attention(
            q[None, output_tokens], k[None], v[None], config.num_heads
        )[0]
        self.kernels.apply_activation(
            intermediate[output_tokens], config.is_flux2, concatenated[:, config.hidden_size :]
        )
        del q, k, v, intermediate
        return torch.addcmul(x, self.linear2(concatenated), gate)


class Approximator:
    """Chroma's MLP that computes every modulation vector, one per row."""

    def __init__(self, scope: Scope, num_layers: int) -> None:
        self.proj_in = Linear(scope / "in_proj")
        self.layers = [
            (RmsNorm(scope / f"norms.{index}"), MlpEmbedder(scope / f"layers.{index}")) for index in range(num_layers)
        ]
        self.proj_out = Linear(scope / "out_proj")

    def __call__(self, x: Tensor) -> Tensor:
        x = self.proj_in(x)
        for norm, layer in self.layers:
            x = x + layer(norm(x))
        return self.proj_out(x)


class MMDiT:
    def __init__(self, scope: Scope, config: MMDiTConfig) -> None:
        self.kernels = scope.kernels
        self.config = config
        self.text_norm = RmsNorm(scope / "txt_norm") if config.has_text_norm else None
        self.text_in, self.image_in = Linear(scope / "txt_in"), Linear(scope / "img_in")
        self.time_in = (
            Approximator(scope / "distilled_guidance_layer", config.approximator_sizes[-1])
            if config.approximator_sizes
            else MlpEmbedder(scope / "time_in")
        )
        self.guidance_in = MlpEmbedder(scope / "guidance_in") if config.has_guidance else None
        self.vector_in = MlpEmbedder(scope / "vector_in") if config.vector_dim else None
        shared_names = ("double_stream_modulation_txt", "double_stream_modulation_img", "single_stream_modulation")
        self.shared_modulations = [Modulation(scope / f"{name}.lin", config.hidden_size) for name in shared_names]
        self.double_blocks = [
            (scope / f"double_blocks.{index}").build_block(DoubleStreamBlock, config)
            for index in range(config.num_double_blocks)
        ]
        self.single_blocks = [
            (scope / f"single_blocks.{index}").build_block(SingleStreamBlock, config)
            for index in range(config.num_single_blocks)
        ]
        self.final_modulation = Modulation(scope / "final_layer.adaLN_modulation.1", config.hidden_size)
        self.proj_out = Linear(scope / "final_layer.linear")

    def encode_timestep(self, timestep: float) -> Tensor:
        """Return the sinusoids of `timestep` and 0, on the host: the `time_embedding` argument of a call."""
        config = self.config
        if not config.approximator_sizes:
            return get_sinusoidal_embedding(torch.tensor([timestep, 0]), TIME_EMBED_DIM)
        num_modulations = 3 * config.num_single_blocks + 12 * config.num_double_blocks + 2
        in_dim = config.approximator_sizes[0]
        time_embeddings = (
            get_sinusoidal_embedding(torch.tensor([timestep, 0]), in_dim // 4).flatten().expand(num_modulations, -1)
        )
        return torch.cat(
            [time_embeddings, get_sinusoidal_embedding(torch.arange(num_modulations) * 1000, in_dim // 2)], dim=1
        )

    def __call__(
        self,
        x: Tensor,
        time_embedding: Tensor,
        branches: Sequence[BranchInputs],
        residuals: Sequence[Mapping[int, Tensor]] = (),
    ) -> Tensor:
        """Return the prediction for the image tokens `x` under each of `branches`.

        `residuals` maps, for each branch, a block index to the ControlNet residual added to the image after that block.
        """
        branch_streams = [self._embed_inputs(x, branch) for branch in branches]
        modulation_inputs = [self._compute_modulation_inputs(time_embedding, branch) for branch in branches]

        def run_blocks(branch_indices: Sequence[int]) -> list[Tensor]:
            num_blocks = len(self.double_blocks) + len(self.single_blocks)
            for block_index, branch_index in product(range(num_blocks), branch_indices):
                branch, block_modulation = branches[branch_index], modulation_inputs[branch_index][block_index]
                streams = self._run_block(block_index, branch_streams[branch_index], block_modulation, branch, len(x))
                branch_streams[branch_index] = streams
                if residuals and block_index in residuals[branch_index]:
                    image_states = streams[1] if len(streams) > 1 else streams[0][len(branch.text) :]
                    image_states[: len(x)] += residuals[branch_index][block_index]
                    del image_states
                del streams
            return list(map(get_image_states, branch_indices))

        def get_image_states(branch_index: int) -> Tensor:
            return branch_streams[branch_index][1][: len(x)]

        def compute_probe(branch_index: int) -> Tensor:
            streams, block_modulation = branch_streams[branch_index], modulation_inputs[branch_index][0]
            return self.double_blocks[0](streams, block_modulation, None, True)[0]

        image_outputs = run_cached_blocks(
            self, [branch.block_cache for branch in branches], get_image_states, compute_probe, run_blocks
        )
        outputs = []
        for tokens, modulation_input in zip(image_outputs, modulation_inputs, strict=True):
            outputs.append(
                self.proj_out(self.kernels.apply_adaptive_norm(tokens, *self.final_modulation(modulation_input[-1][0])))
            )
        return torch.stack(outputs)

    def _embed_inputs(self, x: Tensor, branch: BranchInputs) -> list[Tensor]:
        text = self.text_in(self.text_norm(branch.text) if self.text_norm else branch.text)
        tokens = x if branch.concat_conditioning is None else torch.cat([x, branch.concat_conditioning], dim=1)
        image = self.image_in(tokens if branch.references is None else torch.cat([tokens, branch.references]))
        image = image if branch.position_embedding is None else image + branch.position_embedding
        has_reference_stream = branch.has_zero_timestep_references and branch.references is not None
        return [text, *(image.tensor_split([len(x)]) if has_reference_stream else [image])]

    def _compute_modulation_inputs(self, time_embedding: Tensor, branch: BranchInputs) -> list[Sequence[Tensor]]:
        """Return the modulation input of each stream, for each block and then for the final layer."""
        double_block_count, single_block_count = len(self.double_blocks), len(self.single_blocks)
        embedding = self.time_in(time_embedding)
        if self.config.approximator_sizes:
            row_counts = [3 * single_block_count, 6 * double_block_count, 6 * double_block_count, 2]
            single_rows, image_rows, text_rows, final_rows = embedding.split(row_counts)
            pairs = zip(text_rows.chunk(double_block_count), image_rows.chunk(double_block_count), strict=True)
            return [*pairs, *zip(single_rows.chunk(single_block_count), strict=True), [final_rows]]
        embedding = add_conditioning_embeddings(embedding, branch, self.guidance_in, self.vector_in)
        current_embedding, zero_embedding = F.silu(embedding).chunk(2)
        text, image, single = (modulation(current_embedding) for modulation in self.shared_modulations)
        reference = [self.shared_modulations[1](zero_embedding)] if branch.has_zero_timestep_references else []
        return [
            *[[text, image, *reference]] * double_block_count,
            *[[single]] * single_block_count,
            [current_embedding],
        ]

    def _run_block(
        self,
        block_index: int,
        streams: list[Tensor],
        modulation_inputs: Sequence[Tensor],
        branch: BranchInputs,
        num_image_tokens: int,
    ) -> list[Tensor]:
        if block_index < len(self.double_blocks):
            if block_index in branch.skipped_layers:
                return streams
            return self.double_blocks[block_index](streams, modulation_inputs, branch.rope_cos_sin)
        x = streams[0] if len(streams) == 1 else torch.cat(streams)
        text_length = len(branch.text)
        streams.clear()
        # The last block's outputs for the text and the references are unused.
        is_last = block_index == len(self.double_blocks) + len(self.single_blocks) - 1
        output_tokens = slice(text_length, text_length + num_image_tokens) if is_last else slice(None)
        block = self.single_blocks[block_index - len(self.double_blocks)]
        x = (
            x[output_tokens]
            if block_index in branch.skipped_layers
            else block(x, modulation_inputs[0], branch.rope_cos_sin, output_tokens)
        )
        return [branch.text, x] if is_last else [x]

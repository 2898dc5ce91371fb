"""ControlNet (Zhang et al., 2023, arXiv:2302.05543).

`embed_hint` runs once per generation. Each call then returns the residuals for one denoiser call.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from sdcli.networks.controlnet.config import HINT_LAYERS, HINT_STRIDES, ControlNetConfig, FluxControlNetConfig
from sdcli.networks.mmdit.config import MMDiTConfig
from sdcli.networks.mmdit.model import BranchInputs, DoubleStreamBlock, SingleStreamBlock, add_conditioning_embeddings
from sdcli.networks.unet.model import Context, UNetEncoder
from sdcli.nn.layers import Conv, Linear, MlpEmbedder
from sdcli.nn.patches import patchify_latent
from sdcli.nn.scope import Scope


class HintEncoder:
    """Downsamples a control image to the latent's size."""

    def __init__(self, scope: Scope) -> None:
        self.convs = [Conv(scope / name, stride=stride) for name, stride in zip(HINT_LAYERS, HINT_STRIDES, strict=True)]

    def __call__(self, x: Tensor) -> Tensor:
        for conv in self.convs[:-1]:
            x = F.silu(conv(x), inplace=True)
        return self.convs[-1](x)


class ControlNet(UNetEncoder):
    def __init__(self, scope: Scope, config: ControlNetConfig) -> None:
        self.embed_hint = HintEncoder(scope)  # takes pixels in [0, 1]
        super().__init__(scope, config)
        self.output_layers = [Linear(scope / name) for name in config.output_layer_names]

    def __call__(
        self, x: Tensor, time_embedding: Tensor, context: Context, hint: Tensor, conditioning_scale: float
    ) -> list[Tensor]:
        """Return a residual for each skip connection and for the mid block.

        `time_embedding` and `context` are the UNet's inputs. `x` is the latent without an inpainting model's channels.
        """
        time_embedding = self.embed_time(time_embedding, context)
        block_outputs = self.run_down_blocks(
            self.conv_in(x, residual=hint), time_embedding, replace(context, ip_adapter_kv={})
        )
        return [layer(block_outputs.pop(0)).mul_(conditioning_scale) for layer in self.output_layers]


class Hint(NamedTuple):
    tokens: Tensor
    mode_token: Tensor | None  # Union models only; prepended to the text tokens


class FluxControlNet:
    def __init__(self, scope: Scope, config: FluxControlNetConfig, denoiser: MMDiTConfig) -> None:
        self.kernels = scope.kernels
        self.residual_sources = config.map_residual_sources(denoiser.num_double_blocks, denoiser.num_single_blocks)
        self.hint_encoder = HintEncoder(scope) if config.hint_channels else None
        self.mode_embedding = (scope / "controlnet_mode_embedder").make_row_lookup() if config.num_modes else None
        self.hint_in, self.text_in, self.image_in = (
            Linear(scope / name) for name in ("pos_embed_input", "txt_in", "img_in")
        )
        self.time_in = MlpEmbedder(scope / "time_in")
        self.guidance_in = MlpEmbedder(scope / "guidance_in") if config.has_guidance else None
        self.vector_in = MlpEmbedder(scope / "vector_in") if config.vector_dim else None
        self.double_blocks = [
            (scope / f"double_blocks.{index}").build_block(DoubleStreamBlock, config)
            for index in range(config.num_double_blocks)
        ]
        self.single_blocks = [
            (scope / f"single_blocks.{index}").build_block(SingleStreamBlock, config)
            for index in range(config.num_single_blocks)
        ]
        self.output_layers = [Linear(scope / name) for name in config.output_layer_names]

    def embed_hint(self, image: Tensor, mode: int = 0) -> Hint:
        """Embed `image`: pixels in [-1, 1] if the network has a hint encoder, otherwise a normalized latent."""
        features = self.hint_encoder(image) if self.hint_encoder else image
        tokens = patchify_latent(features)
        hint_tokens = self.hint_in(tokens)
        mode_token = (
            self.kernels.cast_to_device(self.mode_embedding(torch.tensor([mode]))) if self.mode_embedding else None
        )
        return Hint(hint_tokens, mode_token)

    def __call__(
        self, x: Tensor, time_embedding: Tensor, branches: Sequence[BranchInputs], hint: Hint, conditioning_scale: float
    ) -> list[Mapping[int, Tensor]]:
        """Return each branch's residuals by denoiser block index.

        `x`, `time_embedding` and `branches` are the denoiser's inputs. Reference images are ignored.
        """
        streams = [[self._embed_text(branch, hint), self.image_in(x, residual=hint.tokens)] for branch in branches]
        modulation_inputs = [self._compute_modulation_input(time_embedding[:1], branch) for branch in branches]
        rope_cos_sin = [self._select_rope_cos_sin(branch, hint, len(x)) for branch in branches]
        block_outputs = []
        for double_block in self.double_blocks:
            streams = [
                double_block(pair, [modulation_input] * 2, rope)
                for pair, modulation_input, rope in zip(streams, modulation_inputs, rope_cos_sin, strict=True)
            ]
            block_outputs.append([pair[1] for pair in streams])
        joint_states = list(map(torch.cat, streams)) if self.single_blocks else []
        del streams
        for single_block in self.single_blocks:
            joint_states = [
                single_block(*inputs, slice(None))
                for inputs in zip(joint_states, modulation_inputs, rope_cos_sin, strict=True)
            ]
            block_outputs.append([hidden_states[-len(x) :].clone() for hidden_states in joint_states])
        residuals = [
            [layer(hidden_states).mul_(conditioning_scale) for hidden_states in block_outputs.pop(0)]
            for layer in self.output_layers
        ]
        return [
            {index: branch_residuals[source] for index, source in self.residual_sources.items()}
            for branch_residuals in zip(*residuals, strict=True)
        ]

    def _embed_text(self, branch: BranchInputs, hint: Hint) -> Tensor:
        text = self.text_in(branch.text)
        return text if hint.mode_token is None else torch.cat([hint.mode_token, text])

    def _compute_modulation_input(self, time_embedding: Tensor, branch: BranchInputs) -> Tensor:
        embedding = self.time_in(time_embedding)
        return F.silu(add_conditioning_embeddings(embedding, branch, self.guidance_in, self.vector_in))

    def _select_rope_cos_sin(self, branch: BranchInputs, hint: Hint, num_image_tokens: int) -> Tensor:
        assert branch.rope_cos_sin is not None
        rope_cos_sin = branch.rope_cos_sin[: len(branch.text) + num_image_tokens]
        return rope_cos_sin if hint.mode_token is None else torch.cat([rope_cos_sin[:1], rope_cos_sin])

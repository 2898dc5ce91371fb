"""The FLUX.1 pipeline: T5's hidden states and CLIP's pooled output."""

from collections.abc import Sequence

import torch
from torch import Tensor

from sdcli.networks.clip.config import ClipConfig
from sdcli.networks.clip.model import ClipTextModel
from sdcli.nn.rope import make_position_grid
from sdcli.options.prompt import Prompt
from sdcli.pipelines.base import Condition, PartLoader, TextEncoder, copy_to_host, make_text_encoder
from sdcli.pipelines.diffusion_transformer import (
    GridSize,
    TransformerPipeline,
    iter_reference_placements,
)
from sdcli.pipelines.text_encoding import (
    encode_padded_t5_prompt,
    load_t5,
)
from sdcli.specs.generation_config import GenerationSettings
from sdcli.specs.model_part import RoleName
from sdcli.tokenization.clip import END_TOKEN_ID
from sdcli.tokenization.clip_chunks import build_clip_chunks


class Flux1Pipeline(TransformerPipeline):
    reference_index_stride = 1

    def compute_positions(
        self, text_length: int, image_size: GridSize, reference_sizes: Sequence[GridSize], index_mode: str
    ) -> Tensor:
        positions = [torch.zeros(text_length, 3, dtype=torch.long), make_position_grid(0, *image_size)]
        for index, size, top, left in iter_reference_placements(reference_sizes, index_mode):
            positions.append(make_position_grid(index * self.reference_index_stride, *size, top, left))
        return torch.cat(positions)

    def load_text_encoder(self, load_part: PartLoader, jobs: Sequence[GenerationSettings]) -> TextEncoder:
        clip_part = self.parts[RoleName.CLIP_L]
        config = clip_part.get_config(ClipConfig)
        clip = ClipTextModel(load_part(clip_part), config, config.num_layers)
        t5, max_tokens = load_t5(load_part, self.parts[RoleName.T5XXL]), self.traits.text.require_max_tokens()

        def encode_prompt(prompt: Prompt) -> Condition:
            token_ids = build_clip_chunks(prompt).ids[0]
            pooled = clip.compute_pooled_output(clip(torch.tensor([token_ids]), 0)[0], 0, token_ids.index(END_TOKEN_ID))
            return Condition(encode_padded_t5_prompt(t5, prompt, max_tokens), copy_to_host(clip.kernels, pooled))

        return make_text_encoder(encode_prompt)

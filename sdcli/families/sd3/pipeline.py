"""The SD3 and SD 3.5 pipeline: two CLIP encoders, an optional T5, and learned positions."""

import logging
from collections.abc import Sequence
from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

from sdcli.networks.clip.config import CHUNK_TOKENS, CONTEXT_LENGTH, ClipConfig
from sdcli.networks.clip.model import ClipTextModel
from sdcli.networks.mmdit.config import MMDiTConfig
from sdcli.nn.rope import make_position_grid
from sdcli.options.prompt import Prompt
from sdcli.pipelines.base import Condition, PartLoader, TextEncoder, apply_token_weights, copy_to_host
from sdcli.pipelines.diffusion_transformer import (
    GridSize,
    TransformerPipeline,
)
from sdcli.pipelines.text_encoding import (
    encode_padded_t5_prompt,
    load_t5,
)
from sdcli.specs.generation_config import GenerationSettings
from sdcli.specs.model_part import RoleName
from sdcli.tokenization.clip import END_TOKEN_ID
from sdcli.tokenization.clip_chunks import build_clip_chunks, zero_pad_after_end_token

log = logging.getLogger(__name__)


class Sd3Pipeline(TransformerPipeline):
    is_output_channels_first = False

    def compute_positions(
        self, text_length: int, image_size: GridSize, reference_sizes: Sequence[GridSize], index_mode: str
    ) -> Tensor:
        """Return the row indices of a centered crop of the position embedding table."""
        table_side = self.parts[RoleName.DIFFUSION_MODEL].get_config(MMDiTConfig).pos_embed_size
        coordinates = make_position_grid(0, *image_size, *((table_side - length) // 2 for length in image_size))
        return coordinates[:, 1] * table_side + coordinates[:, 2]

    def load_text_encoder(self, load_part: PartLoader, jobs: Sequence[GenerationSettings]) -> TextEncoder:
        clips, context_dim, t5_length = [], self.traits.text.context_dim, self.traits.text.require_max_tokens()
        for part in (self.parts[RoleName.CLIP_L], self.parts[RoleName.CLIP_G]):
            config = part.get_config(ClipConfig)
            # Stability's reference code takes CLIP-L's pooled output before its text_projection.
            is_projected = part.role.name == RoleName.CLIP_G and bool(config.projection_dim)
            clips.append(ClipTextModel(load_part(part), config, config.num_layers, with_projection=is_projected))
        t5 = load_t5(load_part, self.parts[RoleName.T5XXL]) if RoleName.T5XXL in self.parts else None
        if not t5:
            log.warning("SD3 follows prompts less closely without --t5xxl")
        # Without T5, further CLIP chunks replace its rows of zeros.
        max_chunks = 1 if t5 else 1 + t5_length // CONTEXT_LENGTH

        @cache
        def encode_prompt(prompt: Prompt, clip_skip: int) -> Condition:
            chunks, weights = build_clip_chunks(prompt)
            if len(chunks) > max_chunks:
                remedy = "T5 reads the rest" if t5 else "raise --model-args text_length to read the rest"
                level = logging.INFO if t5 else logging.WARNING
                log.log(level, "SD3's CLIP encoders read the first %d tokens; %s", max_chunks * CHUNK_TOKENS, remedy)
                chunks, weights = chunks[:max_chunks], weights[:max_chunks]
            hidden_states, pooled_outputs = [], []
            for clip, token_ids in zip(clips, (chunks, list(map(zero_pad_after_end_token, chunks))), strict=True):
                depth = len(clip.layers) + 1 - clip_skip
                states = clip(torch.tensor(token_ids), depth)
                hidden_states.append(apply_token_weights(clip.kernels, states, weights))
                pooled_outputs.append(
                    copy_to_host(
                        clip.kernels, clip.compute_pooled_output(states[0], depth, chunks[0].index(END_TOKEN_ID))
                    )
                )
            clip_states = torch.cat(hidden_states, dim=1)
            clip_states = F.pad(clip_states, (0, context_dim - clip_states.shape[1]))
            if t5:
                t5_states = encode_padded_t5_prompt(t5, prompt, t5_length)
            else:
                t5_states = torch.zeros(CONTEXT_LENGTH + t5_length - len(clip_states), context_dim)
            return Condition(torch.cat([clip_states, t5_states]), torch.cat(pooled_outputs))

        return lambda settings: [encode_prompt(prompt, settings.clip_skip) for prompt in settings.branch_prompts]

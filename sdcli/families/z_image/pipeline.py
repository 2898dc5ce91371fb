"""The Z-Image pipeline."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from sdcli.families.z_image.config import ZImageConfig
from sdcli.families.z_image.model import ZImage, get_padded_length
from sdcli.nn.rope import make_position_grid
from sdcli.nn.scope import Scope
from sdcli.options.prompt import Prompt
from sdcli.pipelines.base import Condition, PartLoader, TextEncoder, make_text_encoder
from sdcli.pipelines.diffusion_transformer import (
    DiffusionTransformer,
    GridSize,
    TransformerPipeline,
)
from sdcli.pipelines.text_encoding import (
    ASSISTANT_PREFIX,
    USER_PREFIX,
    encode_llm_tokens,
    load_llm,
)
from sdcli.specs.generation_config import GenerationSettings
from sdcli.specs.model_part import RoleName
from sdcli.tokenization.subword import flatten_prompt, tokenize_text


class ZImagePipeline(TransformerPipeline):
    is_input_channels_first = False
    is_output_channels_first = False

    def build_transformer(self, scope: Scope) -> DiffusionTransformer:
        return ZImage(scope, self.parts[RoleName.DIFFUSION_MODEL].get_config(ZImageConfig))

    def get_rope_settings(self) -> tuple[tuple[int, ...], float]:
        config = self.parts[RoleName.DIFFUSION_MODEL].get_config(ZImageConfig)
        return config.rope_axes_dims, config.rope_theta

    def compute_positions(
        self, text_length: int, image_size: GridSize, reference_sizes: Sequence[GridSize], index_mode: str
    ) -> Tensor:
        config = self.parts[RoleName.DIFFUSION_MODEL].get_config(ZImageConfig)
        text_length = get_padded_length(text_length, config)
        text_positions = F.pad(torch.arange(1, text_length + 1)[:, None], (0, 2))
        image_positions = make_position_grid(text_length + 1, *image_size)
        padding_length = get_padded_length(len(image_positions), config) - len(image_positions)
        return torch.cat([text_positions, F.pad(image_positions, (0, 0, 0, padding_length))])

    def load_text_encoder(self, load_part: PartLoader, jobs: Sequence[GenerationSettings]) -> TextEncoder:
        llm, max_tokens = load_llm(load_part, self.parts[RoleName.LLM]), self.traits.text.require_max_tokens()

        def encode_prompt(prompt: Prompt) -> Condition:
            tokens = tokenize_text(flatten_prompt(prompt).add_affixes(USER_PREFIX, ASSISTANT_PREFIX), "Qwen3")
            return Condition(encode_llm_tokens(llm, tokens.truncate_tokens(max_tokens)))

        return make_text_encoder(encode_prompt)

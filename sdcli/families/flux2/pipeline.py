"""The FLUX.2 pipelines: klein encodes prompts with Qwen3, and dev with Mistral Small."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from sdcli.families.flux1.pipeline import Flux1Pipeline
from sdcli.options.prompt import Prompt
from sdcli.pipelines.base import Condition, PartLoader, TextEncoder, make_text_encoder
from sdcli.pipelines.diffusion_transformer import (
    GridSize,
)
from sdcli.pipelines.text_encoding import (
    ASSISTANT_PREFIX,
    USER_PREFIX,
    encode_llm_tokens,
    load_llm,
)
from sdcli.specs.generation_config import GenerationSettings
from sdcli.specs.model_part import RoleName
from sdcli.tokenization.subword import flatten_prompt, make_unweighted_tokens, pad_tokens, tokenize_text

MISTRAL_PROMPT_PREFIX = (
    "<s>[SYSTEM_PROMPT]You are an AI that reasons about image descriptions. You give structured responses focusing on "
    "object relationships, object\nattribution and actions without speculation.[/SYSTEM_PROMPT][INST]"
)


class Flux2KleinPipeline(Flux1Pipeline):
    reference_index_stride = 10

    def compute_positions(
        self, text_length: int, image_size: GridSize, reference_sizes: Sequence[GridSize], index_mode: str
    ) -> Tensor:
        """Return FLUX.1's positions with a fourth axis, which indexes the text tokens."""
        positions = F.pad(super().compute_positions(text_length, image_size, reference_sizes, index_mode), (0, 1))
        positions[:text_length, 3] = torch.arange(text_length)
        return positions

    def load_text_encoder(self, load_part: PartLoader, jobs: Sequence[GenerationSettings]) -> TextEncoder:
        llm, max_tokens = load_llm(load_part, self.parts[RoleName.LLM]), self.traits.text.require_max_tokens()

        def encode_prompt(prompt: Prompt) -> Condition:
            text = flatten_prompt(prompt).add_affixes(USER_PREFIX, f"{ASSISTANT_PREFIX}<think>\n\n</think>\n\n")
            tokens = tokenize_text(text, "Qwen3").truncate_tokens(max_tokens)
            return Condition(encode_llm_tokens(llm, pad_tokens(tokens, max_tokens, "Qwen3"), slice(0, len(tokens.ids))))

        return make_text_encoder(encode_prompt)


class Flux2DevPipeline(Flux2KleinPipeline):
    def load_text_encoder(self, load_part: PartLoader, jobs: Sequence[GenerationSettings]) -> TextEncoder:
        llm, max_tokens = load_llm(load_part, self.parts[RoleName.LLM]), self.traits.text.require_max_tokens()

        def encode_prompt(prompt: Prompt) -> Condition:
            # The padding is on the left and attends to nothing, so one padding token is computed and then repeated.
            tokens = tokenize_text(
                flatten_prompt(prompt).add_affixes(MISTRAL_PROMPT_PREFIX, "[/INST]"), "Mistral"
            ).truncate_tokens(max_tokens)
            states = encode_llm_tokens(
                llm, pad_tokens(make_unweighted_tokens([]), 1, "Mistral").concat_tokens(tokens), slice(1, None)
            )
            return Condition(torch.cat([states[:1].expand(max_tokens - len(tokens.ids), -1), states[1:]]))

        return make_text_encoder(encode_prompt)

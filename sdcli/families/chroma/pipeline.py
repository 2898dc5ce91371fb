"""The Chroma pipeline: FLUX.1's positions, and T5 with its padding masked."""

from collections.abc import Sequence

from sdcli.families.flux1.pipeline import Flux1Pipeline
from sdcli.options.prompt import Prompt
from sdcli.pipelines.base import Condition, PartLoader, TextEncoder, make_text_encoder
from sdcli.pipelines.text_encoding import (
    encode_t5_tokens,
    load_t5,
)
from sdcli.specs.generation_config import GenerationSettings
from sdcli.specs.model_part import RoleName
from sdcli.tokenization.subword import pad_tokens, tokenize_t5_prompt


class ChromaPipeline(Flux1Pipeline):
    def load_text_encoder(self, load_part: PartLoader, jobs: Sequence[GenerationSettings]) -> TextEncoder:
        t5, max_tokens = load_t5(load_part, self.parts[RoleName.T5XXL]), self.traits.text.require_max_tokens()
        model_args = self.traits.model_args
        use_t5_mask = model_args.chroma_use_t5_mask is not False
        use_dit_mask = model_args.chroma_use_dit_mask is not False
        unmasked_padding = 1 if model_args.chroma_t5_mask_pad is None else model_args.chroma_t5_mask_pad

        def encode_prompt(prompt: Prompt) -> Condition:
            # Tokens that both networks mask are not computed.
            tokens = tokenize_t5_prompt(prompt, max_tokens)
            output_length = min(len(tokens.ids) + unmasked_padding, max_tokens) if use_dit_mask else max_tokens
            padded_tokens = pad_tokens(tokens, output_length if use_t5_mask else max_tokens, "T5")
            states = encode_t5_tokens(t5, padded_tokens, len(tokens.ids) if use_t5_mask else None)
            return Condition(states[:output_length])

        return make_text_encoder(encode_prompt)

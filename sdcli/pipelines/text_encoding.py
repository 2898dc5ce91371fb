"""Encodes tokens into weighted hidden states, with the text encoders that several families share."""

import torch
from torch import Tensor

from sdcli.networks.llm.config import LlmConfig
from sdcli.networks.llm.model import LlmTextEncoder
from sdcli.networks.t5.config import T5Config
from sdcli.networks.t5.model import T5Encoder
from sdcli.options.prompt import Prompt
from sdcli.pipelines.base import PartLoader, apply_token_weights
from sdcli.specs.model_part import ModelPart
from sdcli.tokenization.subword import WeightedTokens, pad_tokens, tokenize_t5_prompt

# Qwen's chat template, around the user's message.
USER_PREFIX = "<|im_start|>user\n"
ASSISTANT_PREFIX = "<|im_end|>\n<|im_start|>assistant\n"


def load_t5(load_part: PartLoader, part: ModelPart) -> T5Encoder:
    return T5Encoder(load_part(part), part.get_config(T5Config))


def encode_t5_tokens(t5: T5Encoder, tokens: WeightedTokens, unmasked_length: int | None = None) -> Tensor:
    """Return the weighted hidden states of `tokens`. Tokens after `unmasked_length` are not attended to."""
    return apply_token_weights(t5.kernels, t5(torch.tensor(tokens.ids), unmasked_length)[None], [tokens.weights])


def encode_padded_t5_prompt(t5: T5Encoder, prompt: Prompt, length: int) -> Tensor:
    """Return the weighted hidden states of `prompt`, padded to `length` tokens without an attention mask."""
    return encode_t5_tokens(t5, pad_tokens(tokenize_t5_prompt(prompt, length), length, "T5"))


def load_llm(load_part: PartLoader, part: ModelPart) -> LlmTextEncoder:
    return LlmTextEncoder(load_part(part), part.get_config(LlmConfig))


def encode_llm_tokens(llm: LlmTextEncoder, tokens: WeightedTokens, unmasked: slice | None = None) -> Tensor:
    """Return the weighted hidden states of `tokens`. Those outside `unmasked` are padding."""
    states = llm(llm.embed_tokens(torch.tensor(tokens.ids)), unmasked or slice(0, len(tokens.ids)))
    return apply_token_weights(llm.kernels, states[None], [tokens.weights])

"""Tokenizes prompts for T5 and the language models, with the bundled vocabularies."""

import logging
import lzma
from functools import cache
from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer

from sdcli.options.prompt import Prompt

log = logging.getLogger(__name__)

VOCABULARY_DIRECTORY = Path(__file__).with_name("vocabularies")
VOCABULARY_FILE_STEMS = {"T5": "t5", "UMT5": "umt5", "Qwen2.5": "qwen", "Qwen3": "qwen", "Mistral": "tekken"}
QWEN3_ADDED_TOKENS = ["<tool_response>", "</tool_response>", "<think>", "</think>"]
PAD_TOKEN_IDS = {"T5": 0, "Qwen2.5": 151643, "Qwen3": 151643, "Mistral": 11}
T5_END_TOKEN_ID = 1


class WeightedText(NamedTuple):
    characters: str
    weights: list[float]  # one per character

    def add_affixes(self, prefix: str, suffix: str) -> "WeightedText":
        """Return this text between `prefix` and `suffix`, whose characters have weight 1."""
        weights = [1.0] * len(prefix) + self.weights + [1.0] * len(suffix)
        return WeightedText(prefix + self.characters + suffix, weights)


class WeightedTokens(NamedTuple):
    ids: list[int]
    weights: list[float]  # one per token

    def concat_tokens(self, *suffixes: "WeightedTokens") -> "WeightedTokens":
        """Return these tokens followed by those of `suffixes`."""
        sequences = (self, *suffixes)
        return WeightedTokens(
            [token_id for sequence in sequences for token_id in sequence.ids],
            [weight for sequence in sequences for weight in sequence.weights],
        )

    def truncate_tokens(self, max_length: int) -> "WeightedTokens":
        """Return the first `max_length` tokens, and log a warning if there are more."""
        if (excess_count := len(self.ids) - max_length) > 0:
            log.warning("a prompt is too long for this model, which ignores its last %d tokens", excess_count)
        return WeightedTokens(self.ids[:max_length], self.weights[:max_length])


def make_unweighted_tokens(ids: list[int]) -> WeightedTokens:
    return WeightedTokens(ids, [1.0] * len(ids))


@cache
def _load_tokenizer(tokenizer_name: str) -> Tokenizer:
    path = VOCABULARY_DIRECTORY / f"{VOCABULARY_FILE_STEMS[tokenizer_name]}.json.xz"
    tokenizer = Tokenizer.from_buffer(lzma.decompress(path.read_bytes()))
    if tokenizer_name == "Qwen3":
        tokenizer.add_tokens(QWEN3_ADDED_TOKENS)
    return tokenizer


def flatten_prompt(prompt: Prompt) -> WeightedText:
    """Join the sections of `prompt`. These encoders do not use chunks, so BREAK becomes a space."""
    weighted_characters: list[tuple[str, float]] = []
    for section_index, section in enumerate(prompt.sections):
        section_characters = [(character, span.weight) for span in section for character in span.text]
        if section_index:
            while weighted_characters and weighted_characters[-1][0] == " ":
                weighted_characters.pop()
            if not section_characters or section_characters[0][0] != " ":
                weighted_characters.append((" ", 1.0))
        weighted_characters += section_characters
    characters = "".join(character for character, _ in weighted_characters)
    return WeightedText(characters, [weight for _, weight in weighted_characters])


def tokenize_text(text: WeightedText | str, tokenizer_name: str) -> WeightedTokens:
    """Tokenize `text` as a whole, so that weights do not affect the ids. A token has its last character's weight."""
    characters, weights = WeightedText(text, [1.0] * len(text)) if isinstance(text, str) else text
    encoding = _load_tokenizer(tokenizer_name).encode(characters)
    return WeightedTokens(list(encoding.ids), [weights[max(end - 1, 0)] for _, end in encoding.offsets])


def pad_tokens(tokens: WeightedTokens, length: int, tokenizer_name: str) -> WeightedTokens:
    """Return `tokens`, padded on the right to at least `length`."""
    padding = [PAD_TOKEN_IDS[tokenizer_name]] * (length - len(tokens.ids))
    return tokens.concat_tokens(make_unweighted_tokens(padding))


def tokenize_t5_prompt(prompt: Prompt, max_length: int) -> WeightedTokens:
    """Return at most `max_length` tokens, of which the last is the end token."""
    tokens = tokenize_text(flatten_prompt(prompt), "T5").truncate_tokens(max_length - 1)
    return tokens.concat_tokens(make_unweighted_tokens([T5_END_TOKEN_ID]))

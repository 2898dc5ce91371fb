"""The LongCat-Image pipeline."""

import re
from collections.abc import Sequence

import torch
from torch import Tensor

from sdcli.nn.rope import make_position_grid
from sdcli.options.prompt import Prompt
from sdcli.pipelines.diffusion_transformer import (
    GridSize,
    ImagePlacement,
    iter_reference_placements,
)
from sdcli.pipelines.vision_language import (
    IMAGE_PLACEHOLDER,
    TOKENIZER_NAME,
    ChatInput,
    VisionLanguagePipeline,
    format_system_message,
)
from sdcli.tokenization.subword import WeightedText, WeightedTokens, flatten_prompt, pad_tokens, tokenize_text

GENERATION_SYSTEM_PROMPT = (
    "As an image captioning expert, generate a descriptive text prompt based on an image content, suitable for input "
    "to a text-to-image model."
)
EDIT_SYSTEM_PROMPT = (
    "As an image editing expert, first analyze the content and attributes of the input image(s). Then, based on the "
    "user's editing instructions, clearly and precisely determine how to modify the given image(s), ensuring that only "
    "the specified parts are altered and all other aspects remain consistent with the original(s)."
)
QUOTED_TEXT = re.compile("('[^']*'|\"[^\"]*\"|\u2018[^\u2018\u2019]*\u2019|\u201c[^\u201c\u201d]*\u201d)")
WORD_WITH_APOSTROPHE = re.compile("[a-zA-Z]+'[a-zA-Z]+")


def _tokenize_prompt(prompt: Prompt) -> WeightedTokens:
    """Tokenize `prompt`. Quoted text is to appear in the image, so each of its characters is tokenized separately."""
    characters, weights = flatten_prompt(prompt)
    without_apostrophes = WORD_WITH_APOSTROPHE.sub(lambda word: word[0].replace("'", "_"), characters)
    tokens, start = WeightedTokens([], []), 0
    for index, segment in enumerate(QUOTED_TEXT.split(without_apostrophes)):
        is_quoted = index % 2 == 1
        for length in [1] * len(segment) if is_quoted else [len(segment)]:
            end = start + length
            tokens = tokens.concat_tokens(
                tokenize_text(WeightedText(characters[start:end], weights[start:end]), TOKENIZER_NAME)
            )
            start = end
    return tokens


class LongCatPipeline(VisionLanguagePipeline):
    def compute_positions(
        self, text_length: int, image_size: GridSize, reference_sizes: Sequence[GridSize], index_mode: str
    ) -> Tensor:
        positions = [torch.arange(text_length)[:, None] * torch.tensor([0, 1, 1])]
        placements = ImagePlacement(0, image_size), *iter_reference_placements(reference_sizes, index_mode)
        for index, size, top, left in placements:
            positions.append(make_position_grid(index + 1, *size, text_length + top, text_length + left))
        return torch.cat(positions)

    def build_chat(self, prompt: Prompt, image_count: int) -> ChatInput:
        """The template's suffix is omitted: attention is causal, and the denoiser does not receive its states."""
        max_tokens = self.traits.text.require_max_tokens()
        prompt_tokens = _tokenize_prompt(prompt).truncate_tokens(max_tokens)
        system_message = format_system_message(EDIT_SYSTEM_PROMPT if image_count else GENERATION_SYSTEM_PROMPT)
        system_length = len(tokenize_text(system_message, TOKENIZER_NAME).ids)
        prefix_tokens = tokenize_text(system_message + IMAGE_PLACEHOLDER * image_count, TOKENIZER_NAME)
        tokens = prefix_tokens.concat_tokens(pad_tokens(prompt_tokens, max_tokens, TOKENIZER_NAME))
        return ChatInput(tokens, max_tokens - len(prompt_tokens.ids), slice(system_length, None))

"""The Qwen-Image and Qwen-Image-Edit pipeline."""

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
from sdcli.pipelines.text_encoding import (
    ASSISTANT_PREFIX,
)
from sdcli.pipelines.vision_language import (
    IMAGE_PLACEHOLDER,
    TOKENIZER_NAME,
    ChatInput,
    VisionLanguagePipeline,
    format_system_message,
)
from sdcli.tokenization.subword import flatten_prompt, tokenize_text

GENERATION_SYSTEM_PROMPT = (
    "Describe the image by detailing the color, shape, size, texture, quantity, text, spatial relationships of the "
    "objects and background:"
)
EDIT_SYSTEM_PROMPT = (
    "Describe the key features of the input image (color, shape, size, texture, objects, background), then explain "
    "how the user's text instruction should alter or modify the image. Generate a new image that meets the user's "
    "requirements while maintaining consistency with the original input where appropriate."
)


class QwenImagePipeline(VisionLanguagePipeline):
    def compute_positions(
        self, text_length: int, image_size: GridSize, reference_sizes: Sequence[GridSize], index_mode: str
    ) -> Tensor:
        """Return positions that center each image on 0, with the text on the diagonal beyond the largest image."""
        text_start = max(max(size) for size in (image_size, *reference_sizes)) // 2
        positions = [torch.arange(text_start, text_start + text_length)[:, None].expand(-1, 3)]
        placements = ImagePlacement(0, image_size), *iter_reference_placements(reference_sizes, index_mode)
        for index, size, top, left in placements:
            if index == 0 or index_mode != "fixed":
                top, left = (length // 2 - length for length in size)
            positions.append(make_position_grid(index, *size, top, left))
        return torch.cat(positions)

    def build_chat(self, prompt: Prompt, image_count: int) -> ChatInput:
        system_message = format_system_message(EDIT_SYSTEM_PROMPT if image_count else GENERATION_SYSTEM_PROMPT)
        if image_count == 1 and self.traits.variant == "Edit":
            prefix = system_message + IMAGE_PLACEHOLDER
        else:
            prefix = system_message + "".join(
                f"Picture {index + 1}: {IMAGE_PLACEHOLDER}" for index in range(image_count)
            )
        system_length, prefix_length = (
            len(tokenize_text(text, TOKENIZER_NAME).ids) for text in (system_message, prefix)
        )
        tokens = tokenize_text(flatten_prompt(prompt).add_affixes(prefix, ASSISTANT_PREFIX), TOKENIZER_NAME)
        max_length = prefix_length + self.traits.text.require_max_tokens()
        return ChatInput(tokens.truncate_tokens(max_length), 0, slice(system_length, None))

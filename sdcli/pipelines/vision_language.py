"""The base pipeline of families whose text encoder is Qwen2.5-VL, which also encodes the reference images."""

import math
from abc import abstractmethod
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from sdcli.networks.llm.config import PATCH_SIZE, SPATIAL_MERGE_SIZE, VisionConfig
from sdcli.networks.llm.model import LlmTextEncoder, QwenVisionModel
from sdcli.nn.rope import make_position_grid
from sdcli.options.prompt import Prompt
from sdcli.pipelines.base import Condition, PartLoader, TextEncoder, apply_token_weights, copy_to_host
from sdcli.pipelines.diffusion_transformer import TransformerPipeline
from sdcli.pipelines.text_encoding import USER_PREFIX, load_llm
from sdcli.specs.generation_config import GenerationSettings, Reference
from sdcli.specs.model_part import RoleName
from sdcli.tokenization.subword import WeightedTokens

TOKENIZER_NAME = "Qwen2.5"
TOKEN_SIDE = PATCH_SIZE * SPATIAL_MERGE_SIZE  # in pixels
MIN_IMAGE_AREA = 56 * 56
IMAGE_PLACEHOLDER = "<|vision_start|><|image_pad|><|vision_end|>"
IMAGE_TOKEN_ID = 151655


class ChatInput(NamedTuple):
    """The input of the language model, with one placeholder token for each image."""

    tokens: WeightedTokens
    padding_length: int  # at the end
    output_slice: slice  # the hidden states that the denoiser receives, indexed after the images are expanded


def format_system_message(system_prompt: str) -> str:
    """Return the chat template up to the start of the user's message."""
    return f"<|im_start|>system\n{system_prompt}<|im_end|>\n{USER_PREFIX}"


def preprocess_reference(reference: Reference) -> Tensor:
    """Return the vision encoder's input: pixels from 0 to 1, with sides that are multiples of `TOKEN_SIDE`."""
    image = reference.image.open()
    for size in reference.vision_sizes:
        image = image.resize(size, Image.Resampling.LANCZOS)
    token_counts = [max(round(side / TOKEN_SIDE), 1) for side in image.size]
    if math.prod(token_counts) * TOKEN_SIDE**2 < MIN_IMAGE_AREA:
        scale = math.sqrt(MIN_IMAGE_AREA / math.prod(image.size))
        token_counts = [math.ceil(side * scale / TOKEN_SIDE) for side in image.size]
    image = image.resize((token_counts[0] * TOKEN_SIDE, token_counts[1] * TOKEN_SIDE), Image.Resampling.BICUBIC)
    return torch.from_numpy(np.array(image)) / 255


def encode_chat(llm: LlmTextEncoder, chat: ChatInput, image_embeddings: Sequence[Tensor]) -> Tensor:
    """Return the weighted hidden states of `chat`, with `image_embeddings` in place of its placeholders.

    An image's tokens have a row and a column, and the positions of the following text start after the largest of them.
    """
    token_ids, pending_images = chat.tokens.ids, list(image_embeddings)
    text_embeddings = llm.embed_tokens(torch.tensor(token_ids))
    embeddings, positions, weights, next_position = [], [], [], 0
    for index, (token_id, weight) in enumerate(zip(token_ids, chat.tokens.weights, strict=True)):
        is_image = token_id == IMAGE_TOKEN_ID and pending_images
        token_grid = pending_images.pop(0) if is_image else text_embeddings[index].view(1, 1, -1)
        embeddings.append(token_grid.flatten(0, 1))
        is_unmasked = index < len(token_ids) - chat.padding_length
        positions.append((make_position_grid(0, *token_grid.shape[:2]) + next_position) * is_unmasked)
        weights += [weight] * len(embeddings[-1])
        next_position += max(token_grid.shape[:2])
    unmasked = slice(0, len(weights) - chat.padding_length)
    states = llm(torch.cat(embeddings), unmasked, torch.cat(positions) if image_embeddings else None)
    return apply_token_weights(llm.kernels, states[None], [weights])[chat.output_slice]


def _list_vision_references(settings: GenerationSettings) -> tuple[Reference, ...]:
    return tuple(reference for reference in settings.inputs.references if reference.vision_sizes)


class VisionLanguagePipeline(TransformerPipeline):
    @abstractmethod
    def build_chat(self, prompt: Prompt, image_count: int) -> ChatInput:
        """Return `prompt` in the family's chat template, with `image_count` placeholders."""

    def load_text_encoder(self, load_part: PartLoader, jobs: Sequence[GenerationSettings]) -> TextEncoder:
        if any(map(_list_vision_references, jobs)):
            vision_part = self.parts[RoleName.LLM_VISION]
            vision = QwenVisionModel(load_part(vision_part), vision_part.get_config(VisionConfig))
        llm = load_llm(load_part, self.parts[RoleName.LLM])

        @cache
        def encode_reference(reference: Reference) -> Tensor:
            return copy_to_host(vision.kernels, vision(preprocess_reference(reference)))

        @cache
        def encode_prompt(prompt: Prompt, references: tuple[Reference, ...]) -> Condition:
            chat = self.build_chat(prompt, len(references))
            return Condition(encode_chat(llm, chat, list(map(encode_reference, references))))

        return lambda settings: [
            encode_prompt(prompt, () if kind == "imageless" else _list_vision_references(settings))
            for prompt, kind in zip(settings.branch_prompts, settings.sampling.branches, strict=True)
        ]

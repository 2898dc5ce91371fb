"""SenseNova's prompt templates. The model was trained on these exact words, and takes a prompt literally."""

import logging
import re
from functools import lru_cache

from sdcli.errors import InvalidRequestError
from sdcli.families.sensenova.config import IMAGE_TOKENS
from sdcli.specs.generation_config import GenerationSettings
from sdcli.tokenization.subword import tokenize_text

log = logging.getLogger(__name__)

MAX_TOKENS = 12288
SYSTEM_PROMPT = (
    "You are an image generation and editing assistant that accurately understands and executes user intent.\n\n"
    "You support two modes:\n\n"
    "1. Think Mode:\n"
    "If the task requires reasoning, you MUST start with a <think></think> block. Put all reasoning inside the block "
    "using plain text. DO NOT include any image tags. Keep it reasonable and directly useful for producing the final "
    "image.\n\n"
    "2. Non-Think Mode:\n"
    "If no reasoning is needed, directly produce the final image.\n\n"
    "Task Types:\n\n"
    "A. Text-to-Image Generation:\n"
    "- Generate a high-quality image based on the user's description.\n"
    "- Ensure visual clarity, semantic consistency, and completeness.\n"
    "- DO NOT introduce elements that contradict or override the user's intent.\n\n"
    "B. Image Editing:\n"
    "- Use the provided image(s) as input or reference for modification or transformation.\n"
    "- The result can be an edited image or a new image based on the reference(s).\n"
    "- Preserve all unspecified attributes unless explicitly changed.\n\n"
    "General Rules:\n"
    "- For any visible text in the image, follow the language specified for the rendered text in the user's "
    "description, not the language of the prompt. If no language is specified, use the user's input language."
)
CHAT_TURN = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
TEMPLATES_BY_FLAG = {
    "--prompt": f"<|im_start|>system\n{SYSTEM_PROMPT}<|im_end|>\n{CHAT_TURN}<think>\n\n</think>\n\n<img>",
    "--negative-prompt": f"{CHAT_TURN}<img>",
}


@lru_cache(1024)
def _tokenize_template(flag: str, text: str) -> tuple[int, ...]:
    segments = re.split(f"({'|'.join(IMAGE_TOKENS)})", TEMPLATES_BY_FLAG[flag].format(text))
    segment_ids = (
        [IMAGE_TOKENS[segment]] if segment in IMAGE_TOKENS else tokenize_text(segment, "Qwen3").ids
        for segment in segments
    )
    ids = tuple(token for token_ids in segment_ids for token in token_ids)
    if len(ids) > MAX_TOKENS:
        raise InvalidRequestError(
            f"{flag}: with its template it has {len(ids)} tokens, and {MAX_TOKENS} fit; shorten it"
        )
    return ids


def _tokenize_prompt(flag: str, text: str) -> tuple[int, ...]:
    ids = _tokenize_template(flag, text)
    # Outside the cached function, so that every request gets the warning.
    if re.search(r"\([^()]*:\d*\.\d+\)", text):
        log.warning("%s: this model reads weights such as (word:1.3) as plain text", flag)
    return ids


def tokenize_branches(settings: GenerationSettings) -> tuple[tuple[int, ...], ...]:
    """Return the token IDs that precede the image in each guidance branch."""
    flags = ("--prompt" if kind == "prompt" else "--negative-prompt" for kind in settings.sampling.branches)
    return tuple(
        _tokenize_prompt(flag, prompt.literal_text) for flag, prompt in zip(flags, settings.branch_prompts, strict=True)
    )

"""Splits a prompt into CLIP's chunks of 75 tokens, each between a start token and an end token."""

from itertools import count, islice
from typing import NamedTuple

from sdcli.networks.clip.config import CHUNK_TOKENS
from sdcli.options.prompt import EmbeddingSpan, Prompt
from sdcli.tokenization.clip import END_TOKEN_ID, START_TOKEN_ID, tokenize_clip_text


class ClipChunks(NamedTuple):
    ids: list[list[int]]
    weights: list[list[float]]


def build_clip_chunks(prompt: Prompt, pad_token_id: int = END_TOKEN_ID) -> ClipChunks:
    """Return the chunks of `prompt`. The vectors of `prompt.embeddings`, in order, have the ids -1, -2 and so on."""
    negative_ids = count(-1, -1)
    embedding_ids = {
        embedding.name: list(islice(negative_ids, embedding.vector_count)) for embedding in prompt.embeddings
    }
    ids: list[int] = []
    weights: list[float] = []
    for section in prompt.sections:
        pad_count = -len(ids) % CHUNK_TOKENS  # BREAK fills the chunk with end tokens, regardless of `pad_token_id`
        ids += [END_TOKEN_ID] * pad_count
        weights += [1.0] * pad_count
        for span in section:
            span_ids = embedding_ids[span.text] if isinstance(span, EmbeddingSpan) else tokenize_clip_text(span.text)
            ids += span_ids
            weights += [span.weight] * len(span_ids)
    chunks = ClipChunks([], [])
    for start in range(0, max(len(ids), 1), CHUNK_TOKENS):
        chunk_slice = slice(start, start + CHUNK_TOKENS)
        pad_count = CHUNK_TOKENS - len(ids[chunk_slice])
        chunks.ids.append([START_TOKEN_ID, *ids[chunk_slice], END_TOKEN_ID, *[pad_token_id] * pad_count])
        chunks.weights.append([1.0, *weights[chunk_slice], *[1.0] * (pad_count + 1)])
    return chunks


def zero_pad_after_end_token(ids: list[int]) -> list[int]:
    """Return `ids` with zeros after the first end token, which is OpenCLIP-G's padding."""
    length = ids.index(END_TOKEN_ID) + 1
    return ids[:length] + [0] * (len(ids) - length)

"""The prompt parser: `(more)`, `[less]`, `(exact:1.3)`, escapes, `BREAK` and tags."""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from sdcli.errors import InvalidRequestError
from sdcli.options.files import read_text
from sdcli.options.tags import (
    LORA_TAG_START,
    MAX_WEIGHT,
    UNCLOSED_LORA_TAG,
    EmbeddingTag,
    LoraTag,
    reduce_tag_paths,
    split_tags,
)

if TYPE_CHECKING:
    from sdcli.checkpoints.tensors import TensorRef

MAX_CHARACTERS = 20_000
MAX_OPEN_BRACKETS = 100
EMPHASIS_FACTOR = 1.1
LEXEME = re.compile(
    r"\\(?P<escaped>[()\[\]\\])|:(?P<weight>[+-]?[.0-9]+)\)|(?P<chunk_break>\bBREAK\b)|\w+|.", re.DOTALL | re.ASCII
)


class Span(NamedTuple):
    text: str
    weight: float


class EmbeddingSpan(Span):
    """A span that is encoded as the vectors of the embedding whose `name` is its `text`."""


class Embedding(NamedTuple):
    name: str  # the `text` of its spans
    file: Path
    vectors: tuple[tuple[str, "TensorRef"], ...]  # (role, vectors) for each text encoder
    is_bundled: bool = False  # `file` is a LoRA

    @property
    def vector_count(self) -> int:
        return self.vectors[0][1].shape[0]


@dataclass(frozen=True)
class Prompt:
    text: str  # as it was typed, but with the paths in its tags reduced by `reduce_tag_paths`: safe to publish
    sections: tuple[tuple[Span, ...], ...]  # BREAK starts a new one
    loras: tuple[LoraTag, ...] = ()
    embeddings: tuple[Embedding, ...] = ()  # resolved after the model is identified

    @property
    def literal_text(self) -> str:
        """The text without tags, for encoders that do not interpret brackets or BREAK."""
        return "".join(segment for segment in split_tags(self.text) if isinstance(segment, str))


def read_prompt(flag: str, text: str, file: Path | None) -> Prompt:
    """Parse the contents of `file` if it is given, otherwise `text`. Error messages name `flag`."""
    if file is not None:
        flag = f"{flag}-file {file}"
        text = _strip_final_newlines(read_text(flag, file, MAX_CHARACTERS))
    try:
        return parse_prompt(text)
    except ValueError as error:
        raise InvalidRequestError(f"{flag}: {error}") from error


def _strip_final_newlines(text: str) -> str:
    """Remove the line terminator after the last non-blank line, and the blank lines that follow."""
    line_end = text.find("\n", len(text.rstrip()))
    return text if line_end < 0 else text[:line_end]


def _scan_lexemes(segments: Iterable[str | LoraTag | EmbeddingTag]) -> Iterator[re.Match[str] | EmbeddingTag]:
    """Yield the matches of `LEXEME` and the embedding tags. The text on both sides of a LoRA tag is joined."""
    remaining_segments = (segment for segment in segments if not isinstance(segment, LoraTag))
    for is_text, group in groupby(remaining_segments, lambda segment: isinstance(segment, str)):
        if not is_text:
            yield from (segment for segment in group if isinstance(segment, EmbeddingTag))
            continue
        text = "".join(map(str, group))
        if LORA_TAG_START.search(text):
            raise ValueError(UNCLOSED_LORA_TAG)
        yield from LEXEME.finditer(text)


def parse_prompt(text: str) -> Prompt:
    if len(text) > MAX_CHARACTERS:
        raise ValueError(f"a prompt may have at most {MAX_CHARACTERS:,} characters")
    if re.search("[\0\ud800-\udfff]", text):
        raise ValueError("the prompt is not UTF-8 text")
    segments = list(split_tags(text))

    lexemes: list[str | EmbeddingTag | None] = []  # None is a BREAK
    brackets: list[tuple[int, int, float]] = []  # the start and stop index in `lexemes`, and the weight factor
    open_brackets: dict[str, list[int]] = {"(": [], "[": []}
    for match in _scan_lexemes(segments):
        if isinstance(match, EmbeddingTag):
            lexemes.append(match)
            continue
        lexeme = match[0]
        if lexeme in open_brackets:
            open_brackets[lexeme].append(len(lexemes))
            if sum(map(len, open_brackets.values())) > MAX_OPEN_BRACKETS:
                raise ValueError(f"more than {MAX_OPEN_BRACKETS} brackets are open; close them, or write \\{lexeme}")
        elif open_brackets["("] and (lexeme == ")" or match["weight"]):
            brackets.append((open_brackets["("].pop(), len(lexemes), _parse_weight(match["weight"])))
        elif open_brackets["["] and lexeme == "]":
            brackets.append((open_brackets["["].pop(), len(lexemes), 1 / EMPHASIS_FACTOR))
        else:
            lexemes.append(None if match["chunk_break"] else match["escaped"] or lexeme)
    brackets += [(start, len(lexemes), EMPHASIS_FACTOR) for start in open_brackets["("]]
    brackets += [(start, len(lexemes), 1 / EMPHASIS_FACTOR) for start in open_brackets["["]]

    weights = [1.0] * len(lexemes)
    for start, stop, factor in brackets:
        weights[start:stop] = [weight * factor for weight in weights[start:stop]]
        if any(abs(weight) > MAX_WEIGHT for weight in weights[start:stop]):
            raise ValueError(f"a combined weight exceeds the maximum of {MAX_WEIGHT:.0f}")

    loras = tuple(segment for segment in segments if isinstance(segment, LoraTag))
    return Prompt(reduce_tag_paths(text), _build_sections(zip(lexemes, weights, strict=True)), loras)


def _build_sections(
    weighted_lexemes: Iterable[tuple[str | EmbeddingTag | None, float]],
) -> tuple[tuple[Span, ...], ...]:
    sections: list[list[Span]] = [[]]
    for (lexeme_type, weight), group in groupby(weighted_lexemes, lambda pair: (type(pair[0]), pair[1])):
        lexemes = [lexeme for lexeme, _ in group]
        if lexeme_type is str:
            sections[-1].append(Span("".join(map(str, lexemes)), weight))
        elif lexeme_type is EmbeddingTag:
            sections[-1] += [EmbeddingSpan(tag.path, weight) for tag in lexemes if isinstance(tag, EmbeddingTag)]
        else:
            sections.append([])
    return tuple(map(tuple, sections))


def _parse_weight(text: str | None) -> float:
    try:
        return EMPHASIS_FACTOR if text is None else float(text)
    except ValueError:
        raise ValueError(f"the weight '{text}' is not a number") from None

"""Prompt tags: `<lora:NAME:WEIGHT>`, `<embedding:PATH>`, and the tags of other programs that are rejected."""

import re
from collections.abc import Iterator
from typing import NamedTuple

MAX_WEIGHT = 1e4
LORA_KEYWORDS = "(?ai:lora|lyco)"
LORA_TAG_START = re.compile(f"<{LORA_KEYWORDS}:")
LORA_TAG = re.compile(f"{LORA_TAG_START.pattern}[^<>]*>")
# An odd number of backslashes escapes a tag. Group 1 is the preceding, even, number of them.
EMBEDDING_TAG = re.compile(r"(?<!\\)((?:\\\\)*)<(?ai:embedding):(?P<path>[^<>]+)>")
ANY_TAG = re.compile(
    rf"(?<!\\)(?P<backslashes>\\*)(?P<tag><(?P<keyword>{LORA_KEYWORDS}|(?ai:embedding|image|hypernet)):"
    r"(?P<content>[^<>]*)(?P<end>>)?)"
)
LORA_FIELDS = re.compile(
    LORA_TAG_START.pattern
    + r"(?P<high_noise>(?ai:\|high_noise\|))?(?P<name>(?:(?:\\\\[?.]\\)?[A-Za-z]:[/\\])?[^:]+)(?::(?P<fields>.*))?>",
    re.DOTALL,
)
NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?")
STRENGTH_FIELDS = ("te", "unet")  # in A1111's positional order
PATH_SEPARATOR = re.compile(r"[/\\:]")
HOME_PREFIX = re.compile(r"~[^/\\]*[/\\]")
UNSUPPORTED_TAGS = {
    "image": "an image inside a prompt is not supported; remove the tag and pass the file with -r",
    "hypernet": "hypernetworks are not supported; remove the tag, or use a LoRA with <lora:NAME:WEIGHT>",
}
UNCLOSED_LORA_TAG = "a <lora: tag is not closed; write <lora:NAME:WEIGHT>"


class LoraTag(NamedTuple):
    name: str
    strength: float  # for every network but the text encoders
    high_noise: bool = False
    encoder_offset: float = 0  # `encoder_strength` minus `strength`: a number, so that tags stay sortable

    @property
    def encoder_strength(self) -> float:
        return self.strength + self.encoder_offset


class EmbeddingTag(NamedTuple):
    path: str


def parse_tag(tag: str) -> LoraTag:
    """Parse one match of `LORA_TAG`. Raises ValueError."""
    if not (match := LORA_FIELDS.fullmatch(tag)):
        raise ValueError(f"{tag} needs a name, as in <lora:NAME:0.8>")
    strengths, positional_keys = {}, iter(STRENGTH_FIELDS)
    for field in () if match["fields"] is None else match["fields"].split(":"):
        key, separator, value = (part.strip() for part in field.rpartition("="))
        key = key.lower() if separator else next(positional_keys, "")
        if key not in STRENGTH_FIELDS:
            usage = "<lora:NAME:WEIGHT> or <lora:NAME:te=WEIGHT:unet=WEIGHT>"
            raise ValueError(f"{tag}: the field '{field}' is not supported; write {usage}")
        if not NUMBER.fullmatch(value) or abs(float(value)) > MAX_WEIGHT:
            raise ValueError(f"{tag}: '{value}' is not a weight within ±{MAX_WEIGHT:.0f}; write <lora:NAME:0.8>")
        strengths[key] = float(value)
    encoder_strength = strengths.get("te", 1.0)
    strength = strengths.get("unet", encoder_strength)
    return LoraTag(match["name"], strength, bool(match["high_noise"]), encoder_strength - strength)


def split_tags(text: str) -> Iterator[str | LoraTag | EmbeddingTag]:
    """Yield the tags of `text` and the text between them. Raises ValueError for a malformed or unsupported tag."""
    offset = 0
    for match in ANY_TAG.finditer(text):
        tag, keyword = match["tag"], match["keyword"].lower()
        preceding_text, offset = text[offset : match.start("tag")], match.end()
        if LORA_TAG_START.match(tag):  # as in sd-cli, a backslash does not escape it
            if not match["end"]:
                raise ValueError(UNCLOSED_LORA_TAG)
            yield from (preceding_text, parse_tag(tag))
        elif len(match["backslashes"]) % 2:
            yield preceding_text[:-1] + tag
        elif keyword in UNSUPPORTED_TAGS:
            raise ValueError(f"{tag[:80]}: {UNSUPPORTED_TAGS[keyword]}; \\<{keyword}: is literal text")
        elif not (match["content"] and match["end"]):
            raise ValueError(f"{tag[:80]} is empty or not closed; write <embedding:PATH>, or \\<embedding: for text")
        else:
            yield from (preceding_text, EmbeddingTag(match["content"]))
    yield text[offset:]


def reduce_path(path: str) -> str:
    """Return the base name of a path that is absolute or has `~` or `..`, on any operating system; otherwise `path`."""
    components = PATH_SEPARATOR.split(path.strip())
    # Windows ignores trailing spaces and dots in a component.
    has_root_or_parent = any(component != "." and not component.strip(". ") for component in components)
    is_external = has_root_or_parent or ":" in path or HOME_PREFIX.match(path.strip())
    return components[-1] if is_external else path


def reduce_tag_paths(text: str) -> str:
    """Apply `reduce_path` to every LoRA and embedding tag, so that none refers outside its search directory."""

    def reduce_group(match: re.Match[str], group: str) -> str:
        start, end = match.span(group)
        return match.string[match.start() : start] + reduce_path(match[group]) + match.string[end : match.end()]

    def reduce_lora_tag(tag: re.Match[str]) -> str:
        fields = LORA_FIELDS.fullmatch(tag[0])
        return reduce_group(fields, "name") if fields else tag[0]

    return EMBEDDING_TAG.sub(lambda tag: reduce_group(tag, "path"), LORA_TAG.sub(reduce_lora_tag, text))

"""The generation metadata that an image derived from another one inherits."""

import re
from typing import BinaryIO

from sdcli.errors import SdcliError
from sdcli.image_metadata.containers import list_entries
from sdcli.image_metadata.generator_formats import parse_generation_texts
from sdcli.image_metadata.redaction import redact_text
from sdcli.image_metadata.texts import Texts, extract_texts, read_alpha_channel_text

GENERATOR_KEY = re.compile(
    r"parameters|prompt|workflow|usercomment|xpcomment|dgl|dream|sd-metadata|invokeai_\w+|fooocus_scheme|postprocessing"
)
INDEX_SUFFIX = re.compile(r" \d+$")
# Cameras and editors write these too, so they are inherited only if they define the generation or name its writer.
SHARED_KEYS = ("comment", "description", "imagedescription", "makernote", "software", "source")


def read_inherited_texts(file: BinaryIO) -> Texts:
    """Return the generation texts of `file` by lower-case name, without absolute paths or user names."""
    try:
        listing = list_entries(file)
    except SdcliError:  # a format in which no generator stores its settings
        return {}
    texts = _drop_duplicate_names(extract_texts(listing.metadata))
    if not parse_generation_texts(texts) and listing.has_alpha and (alpha_text := read_alpha_channel_text(file)):
        texts["parameters"] = alpha_text  # resampling destroys the copy in the alpha channel
    generation = parse_generation_texts(texts)
    texts = {key: text for key, text in texts.items() if GENERATOR_KEY.fullmatch(key) or key in SHARED_KEYS}
    for key in [key for key in SHARED_KEYS if key in texts]:
        other_texts = {name: text for name, text in texts.items() if name != key}
        if parse_generation_texts(other_texts) == generation and not (generation and texts[key] == generation.writer):
            texts = other_texts
    if "usercomment" in texts and texts["usercomment"] == texts.get("parameters"):  # one text, stored twice
        del texts["usercomment"]
    prompts = [prompt for prompt in (generation.prompt, generation.negative_prompt) if prompt] if generation else []
    return {key: redact_text(text, prompts) for key, text in texts.items()}


def _drop_duplicate_names(texts: Texts) -> Texts:
    """Of the texts that share a name, such as `comment` and `comment 2`, keep the first that is a generation."""
    unique: Texts = {}
    for key, text in texts.items():
        name = INDEX_SUFFIX.sub("", key)
        if name not in unique or (
            parse_generation_texts({name: text}) and not parse_generation_texts({name: unique[name]})
        ):
            unique[name] = text
    return unique

"""Makes an untrusted prompt safe to replay: its tags may name files only inside the user's directories."""

import re

from sdcli.options.tags import ANY_TAG, LORA_TAG, LORA_TAG_START, reduce_tag_paths, split_tags

# The start of a keyword, or a tag's content, that is interrupted by another tag.
NESTED_TAG = re.compile(r"<[A-Za-z]*(:[^<>]*)?<(?ai:lora|lyco|embedding|image|hypernet):")


def confine_prompt_tags(prompt: str, dropped: list[str]) -> str:
    """Reduce the paths in the tags of `prompt`. A malformed or unsupported tag is moved to `dropped`."""

    def drop_if_invalid(tag: re.Match[str]) -> str:
        try:
            list(split_tags(tag[0]))
        except ValueError:
            dropped.append(tag["tag"][:80])
            return tag["backslashes"] + ("" if tag["end"] else tag["tag"][1:])
        return tag[0]

    prompt = ANY_TAG.sub(drop_if_invalid, _disable_nested_tags(prompt.replace("\0", ""), dropped))
    return reduce_tag_paths(prompt)


def escape_non_lora_tags(prompt: str, is_clip: bool) -> str:
    """Return a prompt that means what `prompt` meant to version 0.1, which read these tags and references as text.

    Where there is no escape, a space is inserted, which does not change CLIP's tokens.
    """
    prompt = re.sub(r"<(?!lora:)(?=(?i:lora|lyco):)", "< ", prompt)
    if is_clip:
        prompt = re.sub(r"(?i)(?<![\w<])(embedding):", r"\1 :", prompt)
    return ANY_TAG.sub(
        lambda tag: tag[0] if tag["backslashes"] or LORA_TAG_START.match(tag[0]) else f"\\{tag[0]}", prompt
    )


def _disable_nested_tags(prompt: str, dropped: list[str]) -> str:
    """If removing tags could join the text around them into a new tag, remove every `<` that starts no LoRA tag."""
    if not NESTED_TAG.search(prompt):
        return prompt
    dropped.append("a tag inside another tag")
    return re.sub(f"({LORA_TAG.pattern})|<", r"\1", prompt)

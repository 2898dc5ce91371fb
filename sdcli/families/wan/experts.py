"""Checks that Wan 2.2's two experts, which have identical shapes, were given to the right flags."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from sdcli.specs.model_part import ModelPart

METADATA_KEYS = ("modelspec.title", "modelspec.architecture", "general.name", "general.basename", "general.finetune")
WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")


class NoiseLabel(NamedTuple):
    level: str  # high or low
    is_explicit: bool  # false for a bare `high` or `low`, which may describe something else


def find_expert_mismatch(low_noise: ModelPart, high_noise: ModelPart) -> str | None:
    """Return why `high_noise` cannot be the high-noise expert for `low_noise`, or None."""
    name = min(low_noise.tensors.keys() & high_noise.tensors.keys())
    low_ref, high_ref = (part.tensors[name].pieces[0] for part in (low_noise, high_noise))
    if low_ref.file.samefile(high_ref.file):
        is_duplicate = low_ref.offset == high_ref.offset
        return "it is also the low-noise expert; give each expert's own file" if is_duplicate else None
    low_path, high_path = (Path(os.path.abspath(ref.file)) for ref in (low_ref, high_ref))
    low_label, high_label = _read_label(low_noise, low_path, high_path), _read_label(high_noise, high_path, low_path)
    is_low_mislabeled = low_label is not None and low_label.level == "high"
    is_high_mislabeled = high_label is not None and high_label.level == "low"
    if is_low_mislabeled and is_high_mislabeled:
        return f"it is labeled as the low-noise expert and {low_noise.source.path} as the high-noise one; swap the two"
    if high_label == NoiseLabel("low", is_explicit=True):
        return "it is labeled as the low-noise expert; give that to --diffusion-model, and the high-noise one here"
    if low_label == NoiseLabel("high", is_explicit=True):
        return f"{low_noise.source.path} is labeled as the high-noise expert; give --diffusion-model the low-noise one"
    return None


def _read_label(part: ModelPart, path: Path, other_path: Path) -> NoiseLabel | None:
    """An explicit label precedes a bare one. Among equals the order is metadata, file name, directory name."""
    texts = [*(part.source.metadata.get(key, "") for key in METADATA_KEYS), path.name]
    if path.parent != other_path.parent:
        texts.append(path.parent.name)
    labels = [label for text in texts for label in _parse_label(text)]
    # A diffusers directory has the high-noise expert in transformer/, where single-expert models have theirs too.
    if path.parent.name in ("transformer", "transformer_2"):
        is_second = path.parent.name == "transformer_2"
        labels.append(NoiseLabel("low" if is_second else "high", is_explicit=is_second))
    return max(labels, key=lambda label: label.is_explicit, default=None)


def _parse_label(text: str) -> Iterator[NoiseLabel]:
    """Yield nothing for a text that names both levels."""
    words = " ".join(WORD.findall(text)).lower()
    for pattern, is_explicit in ((r"\b(high|low) ?noise", True), (r"\b(high|low)\b", False)):
        if len(levels := set(re.findall(pattern, words))) == 1:
            yield NoiseLabel(levels.pop(), is_explicit)

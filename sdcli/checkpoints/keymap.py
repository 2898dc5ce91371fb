"""Maps a file's tensor names to the names that a network uses."""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

from sdcli.checkpoints.tensors import FusedTensor, TensorIndex, TensorRef
from sdcli.errors import ModelLoadError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Rule:
    pattern: str
    replacement: str
    piece: int = 0  # the index among the tensors that are fused under the new name
    transpose: bool = False
    swap_halves: bool = False


class MappedName(NamedTuple):
    name: str
    piece: int = 0
    transpose: bool = False
    swap_halves: bool = False


def make_fusion_rules(pattern: str, choices: Sequence[str], replacement: str) -> list[Rule]:
    """Return rules that concatenate the tensors matching `pattern`, with each of `choices` substituted for `{}`."""
    return [Rule(pattern.format(choice), replacement, piece) for piece, choice in enumerate(choices)]


# sd-cli's `--convert-name` stores the pieces of a fused tensor as `weight`, `weight.1`, `weight.2` and `weight.3`.
NUMBERED_PIECE_RULES = tuple(Rule(rf"\.(weight|bias)\.{piece}$", r".\1", piece) for piece in (1, 2, 3))


def has_numbered_pieces(names: Iterable[str]) -> bool:
    return any(name.endswith(".weight.1") for name in names)


def make_rename_rules(names: Mapping[str, str], before: str = r"(?<![^.])") -> Iterator[Rule]:
    """Return rules that rename whole dot-separated components. `before="^"` anchors them at the start of the name."""
    return (Rule(rf"{before}{re.escape(old_name)}\.", f"{new_name}.") for old_name, new_name in names.items())


@dataclass(frozen=True)
class KeyMap:
    """Applies each of `rules` in order to the result of the previous one. `ignored` matches the final name."""

    rules: Iterable[Rule]
    ignored: str | None = None

    @cached_property
    def _compiled_rules(self) -> list[tuple[re.Pattern[str], Rule]]:
        return [(re.compile(rule.pattern), rule) for rule in self.rules]

    def map_name(self, name: str) -> MappedName:
        piece, transpose, swap_halves = 0, False, False
        for pattern, rule in self._compiled_rules:
            if pattern.search(name):
                name = pattern.sub(rule.replacement, name, count=1)
                piece += rule.piece
                transpose |= rule.transpose
                swap_halves |= rule.swap_halves
        return MappedName(name, piece, transpose, swap_halves)

    def apply(self, index: TensorIndex) -> dict[str, FusedTensor]:
        """Return the network's tensors: those of `index`, renamed, transformed and fused."""
        pieces_by_name: dict[str, dict[int, tuple[TensorRef, ...]]] = {}
        duplicate = None
        # The longer of two names takes precedence, because a tool that adds a prefix may keep the stale original.
        for source_name, ref in sorted(index.items(), key=lambda item: len(item[0])):
            name, piece, transpose, swap_halves = self.map_name(source_name)
            if self.ignored and re.search(self.ignored, name):
                continue
            ref = replace(ref.transpose() if transpose else ref, name=source_name)
            pieces = pieces_by_name.setdefault(name, {})
            if piece in pieces:
                duplicate = ref.file, name
            if any(other[0].shape[1:] != ref.shape[1:] for other in pieces.values()):
                reason = f"{source_name} differs in shape from the tensors it is fused with"
                raise ModelLoadError(f"{ref.file} is damaged, or a variant that is not supported: {reason}")
            if swap_halves and ref.shape and (middle := ref.shape[0] // 2):
                pieces[piece] = ref.slice_rows(middle, ref.shape[0]), ref.slice_rows(0, middle)
            else:
                pieces[piece] = (ref,)
        if duplicate:
            log.warning("%s stores %s under two names; using the longer", *duplicate)
        return {
            name: FusedTensor(tuple(ref for piece in sorted(pieces) for ref in pieces[piece]))
            for name, pieces in pieces_by_name.items()
        }

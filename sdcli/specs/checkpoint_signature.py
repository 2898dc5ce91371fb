"""Queries over a checkpoint's tensor names and shapes, by which families recognize their files."""

import re
from collections.abc import Collection

from sdcli.checkpoints.tensors import Settings, Shape
from sdcli.specs.network_config import Shapes


class CheckpointSignature:
    """The `shapes` and `settings` of a denoiser, a LoRA or a ControlNet, in a file that also has other `file_names`.

    Patterns are regular expressions over names with underscores instead of dots, as LoRA trainers write them.
    """

    def __init__(
        self, shapes: Shapes, settings: Settings | None = None, file_names: Collection[str] | None = None
    ) -> None:
        self.settings = settings or {}
        self._file_names = shapes.keys() if file_names is None else file_names
        self._shapes = {name.replace(".", "_").replace("\n", " "): shape for name, shape in shapes.items()}
        self._text = "\n".join(self._shapes)
        self._search_results: dict[str, bool] = {}

    def has_file_tensor(self, name: str) -> bool:
        """Return whether the whole file has a tensor with the unmodified `name`."""
        return name in self._file_names

    def has_file_prefix(self, prefix: str) -> bool:
        """Return whether any unmodified name in the whole file starts with `prefix`."""
        return any(name.startswith(prefix) for name in self._file_names)

    def has_tensor(self, pattern: str) -> bool:
        if pattern not in self._search_results:
            self._search_results[pattern] = bool(re.search(pattern, self._text, re.MULTILINE))
        return self._search_results[pattern]

    def find_shapes(self, pattern: str) -> list[Shape]:
        """Return the shapes of the tensors that match `pattern`, which must end with `$`."""
        shapes = []
        for match in re.finditer(pattern, self._text, re.MULTILINE):
            name_start = self._text.rfind("\n", 0, match.end()) + 1
            shapes.append(self._shapes[self._text[name_start : match.end()]])
        return shapes

    def get_dimension(self, suffix_pattern: str, axis: int) -> int | None:
        """Return the size along `axis` of the first tensor whose name ends with `suffix_pattern`."""
        return next((shape[axis] for shape in self.find_shapes(f"(?:{suffix_pattern})$") if len(shape) > axis), None)

    def get_in_features(self, layer_pattern: str) -> int | None:
        """Return the input size of a layer, from its weight or from an adapter for it."""
        suffixes = r"(weight|lora_(down|A)\w*|lora_linear_layer_down_weight|hada_w1_b)"
        return self.get_dimension(f"{layer_pattern}_{suffixes}", 1)

    def get_out_features(self, layer_pattern: str) -> int | None:
        """Return the output size of a layer, from its weight or from an adapter for it."""
        return self.get_dimension(rf"{layer_pattern}_(weight|lora_(up|B)\w*|hada_w1_a)", 0)

    def count_blocks(self, stem_pattern: str) -> int:
        """Return one more than the highest index that follows `stem_pattern` in a name."""
        return max((int(index) + 1 for index in re.findall(rf"{stem_pattern}_(\d{{1,9}})_", self._text)), default=0)

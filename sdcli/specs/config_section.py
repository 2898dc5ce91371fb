"""Validated access to one section of a denoiser's configuration."""

import math
from collections.abc import Sequence
from typing import Any

from sdcli.errors import ModelLoadError
from sdcli.specs.model_part import ModelPart

MAX_QUOTED_CHARACTERS = 60


class ConfigSection:
    """The section `name` of the configuration of `denoiser`. A key whose value is null is treated as missing."""

    def __init__(self, denoiser: ModelPart, name: str) -> None:
        self.path, self.name = denoiser.source.path, name
        self.values = {key: value for key, value in denoiser.source.settings.get(name, {}).items() if value is not None}

    def describe_key(self, key: str) -> str:
        value = repr(self.values.get(key))[:MAX_QUOTED_CHARACTERS]
        return f"{self.path}: its {self.name} configuration sets {key} to {value}"

    def make_error(self, key: str, expected: str) -> ModelLoadError:
        return ModelLoadError(f"{self.describe_key(key)}; expected {expected}")

    def get_boolean(self, key: str, default: bool = False) -> bool:
        if (value := self.values.get(key, default)) not in (True, False):
            raise self.make_error(key, "true or false")
        return bool(value)

    def get_choice(self, key: str, choices: Sequence[Any]) -> Any:
        """Return the value of `key`, which must be one of `choices`. The first choice is the default."""
        if (value := self.values.get(key, choices[0])) not in choices:
            raise self.make_error(key, " or ".join(map(str, choices)))
        return value

    def get_number(self, key: str, default: float, minimum: float = -1e6, maximum: float = 1e6) -> float:
        if key not in self.values:
            return default
        if type(value := self.values[key]) not in (int, float) or not minimum <= value <= maximum:
            raise self.make_error(key, f"a number from {minimum:g} to {maximum:g}")
        return value

    def get_positive_number(self, key: str, default: float) -> float:
        return self.get_number(key, default, minimum=1e-6)

    def get_integer(self, key: str, default: int, minimum: int, maximum: int) -> int:
        if (value := self.get_number(key, default, minimum, maximum)) != int(value):
            raise self.make_error(key, "an integer")
        return int(value)

    def get_numbers(self, key: str, count: int, default: tuple[float, ...]) -> tuple[float, ...]:
        if key not in self.values:
            return default
        values = self.values[key]
        is_list = isinstance(values, list) and len(values) == count
        if not is_list or not all(type(value) in (int, float) and math.isfinite(value) for value in values):
            raise self.make_error(key, f"a list of {count} numbers")
        return tuple(values)

"""Rejects a known variant of a network by name, instead of failing on an obscure missing tensor."""

import re
from collections.abc import Collection, Mapping

from sdcli.errors import ModelLoadError


class VariantError(ModelLoadError):
    """The file is a known but unsupported variant of the requested network."""


def reject_variants(names: Collection[str], variants: Mapping[str, str], alternative: str) -> None:
    """Raise VariantError, which recommends `alternative`, if one of `names` identifies an unsupported variant.

    `variants` maps each variant's title to a pattern for the start of a tensor name that only it has.
    """
    for variant, pattern in variants.items():
        if any(map(re.compile(pattern).match, names)):
            raise VariantError(f"it is {variant}, which is not supported; use {alternative}")

"""Running convolutions on horizontal bands of an image, with the same result as on the whole image.

A band with a large enough halo is exact, except that a group norm needs the statistics of the whole image. Each norm
therefore gets a separate pass over the bands, which stops at that norm. No full-size activation is ever allocated, at
the cost of recomputing the layers before each norm.
"""

from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from sdcli.chunking import iter_slices
from sdcli.kernels.reference import FoldedGroupNorm, GroupNorm, Kernels, Moments, Norm
from sdcli.nn.scope import NormResolver
from sdcli.specs.network_config import Bands


class _StopPassError(Exception):
    """Ends a band's pass at the first norm whose statistics are not yet known."""


class BandedRunner:
    """Runs layers on `bands`. With `circular_padding`, halos wrap around the top and bottom edges."""

    def __init__(self, bands: Bands, circular_padding: bool) -> None:
        self.bands, self.circular_padding = bands, circular_padding
        self.norms: list[tuple[GroupNorm, Kernels]] = []  # in execution order
        self.folded_norms: list[FoldedGroupNorm] = []
        self.pending_moments: list[Moments] = []  # of the first norm that is not yet folded
        self.interior_rows = slice(0, 0)  # of the current band, excluding the halo
        self.band_height = 1  # of the current band, including the halo

    def register_norm(self, norm: GroupNorm, kernels: Kernels) -> NormResolver:
        """Return a resolver that collects the statistics of `norm` across bands. For `Scope.make_norm_resolver`."""
        norm_index = len(self.norms)
        self.norms.append((norm, kernels))

        def resolve_norm(x: Tensor) -> Norm:
            if norm_index < len(self.folded_norms):
                return self.folded_norms[norm_index]
            self.pending_moments += kernels.compute_moments(self._crop_halo(x))
            raise _StopPassError

        return resolve_norm

    def run_layers(self, layers: Callable[[Tensor], Tensor], x: Tensor, scale_factor: int = 1) -> Tensor:
        """Return `layers(x)`, computed band by band. `layers` must have been built with `register_norm`.

        `x` has `scale_factor` rows for each row at the bands' resolution level.
        """
        band_rows = list(iter_slices(x.shape[1] // scale_factor, self.bands.rows))
        self.folded_norms = []
        for norm, kernels in self.norms:
            self.pending_moments = []
            for rows in band_rows:
                with suppress(_StopPassError):
                    layers(self._extract_band(x, rows, scale_factor))
            self.folded_norms.append(kernels.fold_group_norm(norm, self.pending_moments))
        outputs = [self._crop_halo(layers(self._extract_band(x, rows, scale_factor))).clone() for rows in band_rows]
        return torch.cat(outputs, dim=1)

    def _extract_band(self, x: Tensor, rows: slice, scale_factor: int) -> Tensor:
        """Return `rows` of `x` with their halo, and make them the current band."""
        top, bottom = rows.start - self.bands.halo, rows.stop + self.bands.halo
        if self.circular_padding:
            starts = (row * scale_factor % x.shape[1] for row in range(top, bottom))
            band = torch.cat([x[:, start : start + scale_factor] for start in starts], dim=1)
        else:
            top = max(top, 0)
            band = x[:, top * scale_factor : bottom * scale_factor]
        self.interior_rows, self.band_height = slice(rows.start - top, rows.stop - top), band.shape[1] // scale_factor
        return band

    def _crop_halo(self, x: Tensor) -> Tensor:
        scale_factor = x.shape[1] // self.band_height
        return x[:, self.interior_rows.start * scale_factor : self.interior_rows.stop * scale_factor]

"""The rules by which several families resize reference images."""

import math
from collections.abc import Sequence

from sdcli.media.header import Size

DEFAULT_AREA = 1024**2


def compute_scaled_sides(size: Size, area: int) -> tuple[float, float]:
    """Return the unrounded width and height that have `area` and the aspect ratio of `size`."""
    aspect_ratio = size[0] / size[1]
    width = math.sqrt(area * aspect_ratio)
    return width, width / aspect_ratio


def scale_to_area(size: Size, area: int, multiple: int = 32) -> Size:
    """Return `size` scaled to `area`, with each side rounded to the nearest `multiple`."""
    width, height = (max(round(side / multiple), 1) * multiple for side in compute_scaled_sides(size, area))
    return width, height


def find_nearest_aspect_ratio(candidates: Sequence[Size], size: Size) -> Size:
    """Return the one of `candidates` whose ratio of height to width is nearest to that of `size`."""
    return min(candidates, key=lambda candidate: abs(candidate[1] / candidate[0] - size[1] / size[0]))


def limit_to_area(size: Size, max_area: int) -> Size:
    """Return `size` scaled down to at most `max_area`, with each side rounded down to a multiple of 16."""
    scale = min(math.sqrt(max_area / (size[0] * size[1])), 1)
    width, height = (max(int(side * scale) // 16, 1) * 16 for side in size)
    return width, height

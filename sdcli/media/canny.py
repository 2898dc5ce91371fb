"""The edge detector of `--canny`: Canny, "A Computational Approach to Edge Detection" (1986)."""

import numpy as np
from numpy.typing import NDArray
from PIL import Image

Plane = NDArray[np.float32]
Mask = NDArray[np.bool_]

SIGMA, BLUR_RADIUS = 1.4, 6
HIGH_THRESHOLD, LOW_THRESHOLD = 0.08, 0.04  # fractions of the largest gradient magnitude
LUMA_WEIGHTS = np.array([0.299, 0.587, 0.114], np.float32)
SOBEL_DIFFERENCE, SOBEL_SMOOTHING = np.array([-1, 0, 1], np.float32), np.array([1, 2, 1], np.float32)


def detect_canny_edges(image: Image.Image) -> Image.Image:
    """Return an RGB image with the edges of `image` in white, one pixel wide, on black."""
    weights = np.exp(-(np.arange(-BLUR_RADIUS, BLUR_RADIUS + 1) ** 2) / (2 * SIGMA**2))
    gaussian = (weights / weights.sum()).astype(np.float32)
    luma = (np.asarray(image.convert("RGB")) * LUMA_WEIGHTS).sum(-1)
    blurred = _apply_separable_filter(luma, gaussian, gaussian)
    dx = _apply_separable_filter(blurred, SOBEL_SMOOTHING, SOBEL_DIFFERENCE)
    dy = _apply_separable_filter(blurred.T, SOBEL_SMOOTHING, SOBEL_DIFFERENCE).T
    magnitude = np.hypot(dx, dy)
    is_maximum = _find_local_maxima(magnitude, dx, dy) | _find_local_maxima(magnitude.T, dy.T, dx.T).T
    is_strong, is_weak = (
        is_maximum & (magnitude >= threshold * magnitude.max()) for threshold in (HIGH_THRESHOLD, LOW_THRESHOLD)
    )
    return Image.fromarray(_trace_edges(is_strong, is_weak)).convert("RGB")


def _apply_separable_filter(plane: Plane, vertical: Plane, horizontal: Plane) -> Plane:
    """Correlate `plane` with the kernels `vertical` and `horizontal`. Replicate padding avoids edges at the border."""
    for kernel in (vertical, horizontal):
        padded, total = np.pad(plane, ((len(kernel) // 2,) * 2, (0, 0)), "edge"), np.zeros_like(plane)
        for offset, weight in enumerate(kernel):
            total += weight * padded[offset : offset + len(plane)]
        plane = total.T
    return plane


def _find_local_maxima(magnitude: Plane, dx: Plane, dy: Plane) -> Mask:
    """Apply non-maximum suppression to the interior pixels whose gradient is within 45 degrees of the x axis.

    `magnitude` is interpolated where the gradient's line crosses the column on each side.
    """
    is_maximum = np.zeros(magnitude.shape, bool)
    for y in range(1, len(magnitude) - 1):
        x = 1 + np.flatnonzero((np.abs(dx[y]) >= np.abs(dy[y]))[1:-1] & (dx[y, 1:-1] != 0))
        slope = dy[y, x] / dx[y, x]
        step, weight = np.sign(slope).astype(int), np.abs(slope)
        left = (1 - weight) * magnitude[y, x - 1] + weight * magnitude[y - step, x - 1]
        right = (1 - weight) * magnitude[y, x + 1] + weight * magnitude[y + step, x + 1]
        is_maximum[y, x] = (magnitude[y, x] > left) & (magnitude[y, x] >= right)  # of two equal pixels, one remains
    return is_maximum


def _trace_edges(is_strong: Mask, is_weak: Mask) -> Mask:
    """Apply hysteresis: search breadth first from the strong pixels through 8-connected weak ones, all interior."""
    width = is_strong.shape[1]
    offsets = np.add.outer([-width, 0, width], [-1, 0, 1]).ravel()
    is_unvisited, frontier = (is_weak & ~is_strong).flatten(), np.flatnonzero(is_strong)
    while frontier.size:
        frontier = np.unique(np.concatenate([frontier[is_unvisited[frontier + offset]] + offset for offset in offsets]))
        is_unvisited[frontier] = False
    return is_weak & ~is_unvisited.reshape(is_weak.shape)

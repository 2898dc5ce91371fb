"""Image similarity metrics."""

from pathlib import Path

import numpy as np
from PIL import Image


def load_pixels(image: Path | Image.Image) -> np.ndarray:
    """Return the RGB values of `image` as floats from 0 to 255, with shape (height, width, 3)."""
    if isinstance(image, Image.Image):
        return np.asarray(image.convert("RGB"), float)
    with Image.open(image) as opened_image:
        return load_pixels(opened_image)


def compute_psnr(first: Path | Image.Image, second: Path | Image.Image) -> float:
    """Return the peak signal-to-noise ratio in decibels; infinity if the images are identical."""
    mean_squared_error = np.square(load_pixels(first) - load_pixels(second)).mean()
    return float(10 * np.log10(255**2 / mean_squared_error)) if mean_squared_error else float("inf")

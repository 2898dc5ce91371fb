"""Smooth, deterministic input images for tests."""

import numpy as np
from PIL import Image


def write_test_image(name, width, height):
    coarse = np.random.default_rng(width).integers(0, 256, (5, 5, 3), dtype=np.uint8)
    image = Image.fromarray(coarse).resize((width, height), Image.Resampling.BICUBIC)
    image.save(name)
    return image

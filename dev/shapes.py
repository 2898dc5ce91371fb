"""The demo model's dataset: drawing of its training images, and classification of generated ones."""

import math
import random
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw

SIZE = 128
COLORS = {
    "red": (220, 40, 40),
    "green": (40, 170, 60),
    "blue": (40, 80, 220),
    "yellow": (245, 220, 50),
    "white": (245, 245, 245),
    "black": (15, 15, 15),
}
SHAPES = ("circle", "square", "triangle")
SUPERSAMPLING = 4
MIN_IOU = 0.85


class Scene(NamedTuple):
    color: str
    shape: str
    background: str

    @property
    def prompt(self) -> str:
        return f"a {self.color} {self.shape} on a {self.background} background"


def sample_scene(rng: random.Random) -> Scene:
    color, background = rng.sample(list(COLORS), 2)
    return Scene(color, rng.choice(SHAPES), background)


def draw_mask(shape: str, x: float, y: float, area: float, size: tuple[int, int]) -> Image.Image:
    """Return an antialiased mask of `size` pixels that shows `shape` with centroid (`x`, `y`) and the given `area`."""
    mask = Image.new("L", (size[0] * SUPERSAMPLING, size[1] * SUPERSAMPLING))
    canvas = ImageDraw.Draw(mask)
    x, y, side = x * SUPERSAMPLING, y * SUPERSAMPLING, math.sqrt(area) * SUPERSAMPLING
    if shape == "circle":
        canvas.circle((x, y), side / math.sqrt(math.pi), fill=255)
    elif shape == "square":
        canvas.rectangle((x - side / 2, y - side / 2, x + side / 2, y + side / 2), fill=255)
    else:
        canvas.regular_polygon((x, y, side * 2 / 27**0.25), 3, fill=255)
    return mask.reduce(SUPERSAMPLING)


def draw_scene(scene: Scene, rng: random.Random, size: int = SIZE) -> Image.Image:
    side = size * rng.uniform(0.36, 0.5)
    x, y = (size * rng.uniform(0.4, 0.6) for _ in range(2))
    if scene.shape == "triangle":
        y += side / 5  # its centroid is below the center of its bounding box
    image = Image.new("RGB", (size, size), COLORS[scene.background])
    image.paste(COLORS[scene.color], mask=draw_mask(scene.shape, x, y, side**2, image.size))
    return image


def classify_image(image: Image.Image) -> Scene | None:
    """Return the scene in `image`, or None unless it is a single regular shape on a uniform background."""
    pixels = np.asarray(image.convert("RGB"), float)
    palette = np.array(list(COLORS.values()))
    color_indices = np.square(pixels[:, :, None] - palette).sum(-1).argmin(-1)
    border = np.concatenate([color_indices[0], color_indices[-1], color_indices[:, 0], color_indices[:, -1]])
    background = np.bincount(border).argmax()
    foreground = color_indices != background
    if foreground.mean() < 0.03:
        return None
    color = np.bincount(color_indices[foreground]).argmax()
    mask = color_indices == color
    rows, columns = np.nonzero(mask)

    def compute_iou(shape: str) -> float:
        ideal_mask = np.asarray(draw_mask(shape, columns.mean() + 0.5, rows.mean() + 0.5, mask.sum(), image.size)) > 127
        return float((ideal_mask & mask).sum() / (ideal_mask | mask).sum())

    shape = max(SHAPES, key=compute_iou)
    if compute_iou(shape) < MIN_IOU or (foreground & ~mask).mean() > 0.03:
        return None
    return Scene(list(COLORS)[color], shape, list(COLORS)[background])

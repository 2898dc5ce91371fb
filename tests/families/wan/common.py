from pathlib import Path

import numpy as np
from PIL import Image

from dev.compare import load_pixels

SIZE, FRAME_COUNT, STEPS, CFG, SEED = (64, 32), 9, 3, 2.5, 5
PROMPT, NEGATIVE_PROMPT = "a red kite over 海", "blurry"
VIDEO_ARGUMENTS = (
    "-M",
    "vid_gen",
    "-p",
    PROMPT,
    "-n",
    NEGATIVE_PROMPT,
    "-W",
    SIZE[0],
    "-H",
    SIZE[1],
    "--video-frames",
    FRAME_COUNT,
)
VIDEO_ARGUMENTS += ("--steps", STEPS, "--cfg-scale", CFG, "-s", SEED, "--rng", "cpu")


def load_frames(directory):
    return np.stack([load_pixels(path) for path in sorted(Path(directory).iterdir())])


def make_noise_image(seed, name=None):
    image = Image.fromarray(np.random.default_rng(seed).integers(0, 256, (SIZE[1], SIZE[0], 3), np.uint8))
    if name:
        Path(name).parent.mkdir(exist_ok=True)
        image.save(name)
    return image


def compute_rms_error(first, second):
    """Return the root mean square difference, in 8-bit pixel values."""
    return np.sqrt(np.square(first - second).mean())

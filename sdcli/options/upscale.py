"""The flags that enlarge a picture, and those that show it before it is finished."""

import math
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar

from sdcli.options.flag import Flag, number, path, positive_or_unset
from sdcli.options.sampling import MAX_STEPS, sigma_list
from sdcli.options.scopes import (
    GENERATION,
    IMAGE_OUTPUT,
    FlagScope,
    require_flags,
)

MAX_SIDE = 8192
# torch's mode, and whether to antialias.
LATENT_UPSCALERS = {
    "Latent": ("bilinear", False),
    "Latent (nearest)": ("nearest", False),
    "Latent (nearest-exact)": ("nearest-exact", False),
    "Latent (antialiased)": ("bilinear", True),
    "Latent (bicubic)": ("bicubic", False),
    "Latent (bicubic antialiased)": ("bicubic", True),
}
BUILT_IN_UPSCALERS = ("None", *LATENT_UPSCALERS, "Lanczos", "Nearest")
_side, _tile = positive_or_unset(MAX_SIDE), number(int, 1, MAX_SIDE)


def upscaler_file(name: str, folder: Path) -> Path | None:
    """A bare name, since it may come from an image."""
    paths = (folder / (name + ending) for ending in ("", ".gguf", ".safetensors", ".pt", ".pth"))
    return None if set(name) & set("/\\:") else next(filter(os.path.isfile, paths), None)


@dataclass(frozen=True)
class UpscaleOptions:
    """Upscaling"""

    SCOPE: ClassVar[FlagScope] = IMAGE_OUTPUT._replace(required_flags=("--upscale-model",))

    upscale_model: Annotated[
        str | None, Flag("--upscale-model", "An ESRGAN model, for every result or for -M upscale.", "MODEL")
    ] = None
    upscale_repeats: Annotated[
        int, Flag("--upscale-repeats", "How often it runs.", "N", number(int, 1, 8), label="Upscale repeats")
    ] = 1
    upscale_tile_size: Annotated[
        int, Flag("--upscale-tile-size", "Without the tiles' margins.", "PIXELS", _tile, label="Upscale tile size")
    ] = 128
    hires_upscaler: Annotated[
        str,
        Flag(
            "--hires-upscaler",
            "Latent, Lanczos, Nearest and others, or a model's name.",
            "UPSCALER",
            scope=require_flags("--hires"),
        ),
    ] = "Latent"
    hires_upscalers_dir: Annotated[
        Path,
        Flag(
            "--hires-upscalers-dir",
            "Where that model is looked for.",
            "DIR",
            path,
            scope=require_flags("--hires-upscaler"),
        ),
    ] = Path()
    hires_upscale_tile_size: Annotated[
        int,
        Flag(
            "--hires-upscale-tile-size",
            "For that model.",
            "PIXELS",
            _tile,
            label="Hires tile size",
            scope=require_flags("--hires-upscaler"),
        ),
    ] = 128


@dataclass(frozen=True)
class HiresOptions:
    """Second pass"""

    SCOPE: ClassVar[FlagScope] = require_flags("--hires")

    hires: Annotated[bool, Flag("--hires", "Enlarge the picture, and sample it again.")] = False
    hires_scale: Annotated[
        float,
        Flag(
            "--hires-scale",
            "By how much.",
            "X",
            number(float, 0.01, 128),
            scope=SCOPE._replace(overriding_flags=("--hires-width", "--hires-height")),
        ),
    ] = 2
    hires_width: Annotated[int | None, Flag("--hires-width", "Or to which size.", "PIXELS", _side)] = None
    hires_height: Annotated[int | None, Flag("--hires-height", "A lone side keeps the shape.", "PIXELS", _side)] = None
    hires_steps: Annotated[
        int | None, Flag("--hires-steps", "Default: as many as the first pass.", "N", positive_or_unset(MAX_STEPS))
    ] = None
    hires_denoising_strength: Annotated[
        float, Flag("--hires-denoising-strength", "How much is redrawn.", "X", number(float, 0.01, 1))
    ] = 0.7
    hires_sigmas: Annotated[
        tuple[float, ...],
        Flag("--hires-sigmas", "Its own schedule.", "LIST", sigma_list, repeats=True, label="Hires custom sigmas"),
    ] = ()


@dataclass(frozen=True)
class PreviewOptions:
    """Previews"""

    SCOPE: ClassVar[FlagScope] = require_flags("--preview")

    preview: Annotated[
        str,
        Flag(
            "--preview",
            "How to draw the picture as it forms.",
            choices=("none", "proj", "tae", "vae"),
            scope=GENERATION,
        ),
    ] = "none"
    preview_path: Annotated[Path, Flag("--preview-path", "Rewritten each time.", "IMAGE", path)] = Path("preview.png")
    preview_interval: Annotated[int, Flag("--preview-interval", "In steps.", "N", number(int, 1, math.inf))] = 1
    preview_noisy: Annotated[bool, Flag("--preview-noisy", "Show the denoiser's input, not its estimate.")] = False

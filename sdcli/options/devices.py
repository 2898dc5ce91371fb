"""The flags for devices, memory limits, numeric precision and VAE tiling."""

import math
from dataclasses import dataclass
from typing import Annotated, ClassVar

from sdcli.options.flag import (
    Flag,
    make_number_parser,
    make_optional_int_parser,
    make_pair_parser,
)
from sdcli.options.placement import (
    MemorySizes,
    ModuleSettings,
    parse_assumed_memory,
    parse_gib,
    parse_module_settings,
    parse_split_modes,
    parse_vram_budgets,
)
from sdcli.options.scopes import (
    ALL_MODES,
    FILE_OUTPUT,
    GENERATION,
    IMAGE_OUTPUT,
    Capability,
    FlagScope,
    require_capability,
    require_flags,
)
from sdcli.options.upscale import MAX_SIDE


def parse_overflow_scale(text: str) -> float:
    """Parse a scale. As in sd-cli, the scale and its inverse must both be finite in f32."""
    value = make_number_parser(float, 0, 3.4e38)(text)
    if 0 < value < 1 / 3.4e38:
        raise ValueError("the scale is too small: its inverse overflows f32")
    return value


@dataclass(frozen=True)
class PlacementOptions:
    """Devices and memory"""

    SCOPE: ClassVar[FlagScope] = IMAGE_OUTPUT

    backend: Annotated[
        ModuleSettings,
        Flag(
            "--backend",
            "Compute devices: cuda0, te=cpu or diffusion=cuda0&cuda1.",
            "DEVICES",
            parse_module_settings,
            joins_values=True,
        ),
    ] = ()
    params_backend: Annotated[
        ModuleSettings,
        Flag(
            "--params-backend",
            "Weight storage: a device or disk. Disables auto-fit.",
            "STORAGE",
            parse_module_settings,
            joins_values=True,
        ),
    ] = ()
    split_mode: Annotated[
        ModuleSettings,
        Flag(
            "--split-mode",
            "Split over a&b by layer (the default) or row.",
            "MODES",
            parse_split_modes,
            joins_values=True,
        ),
    ] = ()
    auto_fit: Annotated[str, Flag("--auto-fit", "Assign weights to devices by free memory.", choices=("on", "off"))] = (
        "on"
    )
    max_vram: Annotated[
        MemorySizes,
        Flag("--max-vram", "A VRAM limit, such as 6 or cuda0=6; -N leaves N GiB free.", "GIB", parse_vram_budgets),
    ] = ()
    max_ram: Annotated[
        int, Flag("--max-ram", "A limit on the process's peak resident memory.", "GIB", parse_gib, scope=FILE_OUTPUT)
    ] = 0
    offload_to_cpu: Annotated[bool, Flag("--offload-to-cpu", "Short for --params-backend cpu.")] = False
    clip_on_cpu: Annotated[
        bool, Flag("--clip-on-cpu", "Short for --backend te=cpu.", scope=require_capability(Capability.TEXT_ENCODER))
    ] = False
    vae_on_cpu: Annotated[
        bool, Flag("--vae-on-cpu", "Short for --backend vae=cpu.", scope=require_capability(Capability.VAE))
    ] = False
    control_net_cpu: Annotated[
        bool, Flag("--control-net-cpu", "Short for --backend controlnet=cpu.", scope=require_flags("--control-net"))
    ] = False
    disable_prefetch: Annotated[bool, Flag("--disable-prefetch", "Fetch streamed weights only when needed.")] = False
    disable_segmented_compute: Annotated[
        bool, Flag("--disable-segmented-compute", "Never stream: load each component entirely, or fail.")
    ] = False
    threads: Annotated[
        int | None,
        Flag(
            "--threads -t",
            "CPU threads. Default: one per core, within a container's quota.",
            "N",
            make_optional_int_parser(1024),
            scope=FILE_OUTPUT,
        ),
    ] = None
    dry_run: Annotated[
        bool, Flag("--dry-run", "Print the plan, reading only the model's headers.", scope=FILE_OUTPUT)
    ] = False
    assume_memory: Annotated[
        MemorySizes,
        Flag("--assume-memory", "With --dry-run: free GiB, such as cuda0=8,ram=32.", "LIST", parse_assumed_memory),
    ] = ()
    list_devices: Annotated[
        bool, Flag("--list-devices", "Print the names that --backend accepts.", scope=ALL_MODES)
    ] = False


@dataclass(frozen=True)
class PrecisionOptions:
    """Precision"""

    SCOPE: ClassVar[FlagScope] = IMAGE_OUTPUT

    dtype: Annotated[
        str,
        Flag("--dtype", "The compute type: auto is f32 on a CPU, else half.", choices=("auto", "f32", "f16", "bf16")),
    ] = "auto"
    linear_scale: Annotated[
        float,
        Flag(
            "--linear-scale",
            "Scale linear layers' inputs to prevent overflow; 0 is off.",
            "X",
            parse_overflow_scale,
            scope=GENERATION,
        ),
    ] = 0
    attn_scale: Annotated[
        float,
        Flag(
            "--attn-scale", "Scale attention's keys and values likewise.", "X", parse_overflow_scale, scope=GENERATION
        ),
    ] = 0


@dataclass(frozen=True)
class TilingOptions:
    """VAE tiling"""

    SCOPE: ClassVar[FlagScope] = require_flags("--vae-tiling", capability=Capability.VAE)

    vae_tiling: Annotated[bool, Flag("--vae-tiling", "Decode in blended tiles, which changes the image.")] = False
    vae_tile_size: Annotated[
        tuple[int, int] | None,
        Flag(
            "--vae-tile-size",
            "In latent pixels. Default: 32.",
            "N|XxY",
            make_pair_parser(make_number_parser(int, -math.inf, MAX_SIDE)),
            scope=SCOPE._replace(overriding_flags=("--vae-relative-tile-size",)),
        ),
    ] = None
    vae_relative_tile_size: Annotated[
        tuple[float, float] | None,
        Flag(
            "--vae-relative-tile-size",
            "Up to 1, a fraction of the side; above 1, a number of tiles.",
            "F|XxY",
            make_pair_parser(make_number_parser(float, 0, MAX_SIDE)),
        ),
    ] = None
    vae_tile_overlap: Annotated[
        float,
        Flag(
            "--vae-tile-overlap",
            "A fraction of the tile, clamped to [0, 0.5].",
            "X",
            make_number_parser(float, -math.inf, 1000),
        ),
    ] = 0.5

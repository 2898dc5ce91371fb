"""A request: every flag, once, in groups. The groups of a larger feature have a file of their own.

A group's docstring is its heading in the help. `None` means that the model's default applies.
"""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import Annotated, ClassVar

from sdcli.options.adapters import AdapterOptions
from sdcli.options.flag import Flag, across_and_down, factor, number, path, positive_or_unset
from sdcli.options.inputs import MAX_SEED, InputOptions
from sdcli.options.placement import Amounts, Items, assumed_memory, by_module, gib, split_modes, vram_budgets
from sdcli.options.sampling import SamplingOptions
from sdcli.options.scopes import (
    ALL_MODES,
    FILE_OUTPUT,
    GENERATION,
    IMAGE_OUTPUT,
    METADATA,
    MODEL_ADDON,
    MODEL_PART,
    MODES,
    WEIGHTS,
    Capability,
    FlagScope,
    require_capability,
    require_flags,
)
from sdcli.options.speed import SpeedOptions
from sdcli.options.upscale import MAX_SIDE, HiresOptions, PreviewOptions, UpscaleOptions
from sdcli.options.video import VideoOptions
from sdcli.options.weights import TYPES, ModelArgs, TypeRules, read_model_args, type_rules

PREDICTIONS = ("eps", "v", "x0", "edm", "edm_v", "sd3_flow", "flux_flow", "sensenova_u1_flow")
RNGS = ("cuda", "cpu")


def overflow_scale(text: str) -> float:
    """As in sd-cli, the scale and its inverse must both be finite in f32."""
    value = number(float, 0, 3.4e38)(text)
    if 0 < value < 1 / 3.4e38:
        raise ValueError("it is too small to undo")
    return value


@dataclass(frozen=True)
class ModelOptions:
    """Model"""

    SCOPE: ClassVar[FlagScope] = GENERATION

    model: Annotated[
        str | None,
        Flag(
            "--model -m",
            "A checkpoint, shard index, diffusers folder, hf://OWNER/REPO[/FILE], or demo.",
            "MODEL",
            scope=MODEL_PART,
        ),
    ] = None
    diffusion_model: Annotated[
        str | None, Flag("--diffusion-model", "The denoiser on its own.", "MODEL", scope=MODEL_PART)
    ] = None
    high_noise_diffusion_model: Annotated[
        str | None,
        Flag("--high-noise-diffusion-model", "Of two experts, the one for the first steps.", "MODEL", scope=MODEL_PART),
    ] = None
    clip_l: Annotated[str | None, Flag("--clip_l", "CLIP-L, or SD 2.x's OpenCLIP-H.", "MODEL", scope=MODEL_PART)] = None
    clip_g: Annotated[
        str | None, Flag("--clip_g", "OpenCLIP-G, SDXL's second text encoder.", "MODEL", scope=MODEL_PART)
    ] = None
    t5xxl: Annotated[str | None, Flag("--t5xxl", "The T5-XXL text encoder.", "MODEL", scope=MODEL_PART)] = None
    llm: Annotated[
        str | None, Flag("--llm --qwen2vl", "A language model as the text encoder.", "MODEL", scope=MODEL_PART)
    ] = None
    llm_vision: Annotated[
        str | None,
        Flag(
            "--llm_vision --qwen2vl_vision", "Its vision tower, where that is a file apart.", "MODEL", scope=MODEL_PART
        ),
    ] = None
    vae: Annotated[
        str | None, Flag("--vae", "The VAE, or one to replace the model's own.", "MODEL", scope=MODEL_PART)
    ] = None
    taesd: Annotated[
        str | None, Flag("--taesd --tae", "A tiny autoencoder, in place of the VAE.", "MODEL", scope=MODEL_ADDON)
    ] = None
    taesd_preview_only: Annotated[bool, Flag("--taesd-preview-only", "Keep the VAE for the results.")] = False
    control_net: Annotated[
        str | None, Flag("--control-net", "A ControlNet, for --control-image.", "MODEL", scope=MODEL_ADDON)
    ] = None
    ip_adapter: Annotated[
        str | None, Flag("--ip-adapter", "An IP-Adapter, for --ip-adapter-image.", "MODEL", scope=MODEL_ADDON)
    ] = None
    clip_vision: Annotated[str | None, Flag("--clip_vision", "CLIP's image tower.", "MODEL", scope=MODEL_PART)] = None
    circular: Annotated[bool, Flag("--circular", "Make the picture tile.", label="Circular", scope=IMAGE_OUTPUT)] = (
        False
    )
    circularx: Annotated[
        bool, Flag("--circularx", "Only from left to right.", label="Circular x", scope=IMAGE_OUTPUT)
    ] = False
    circulary: Annotated[
        bool, Flag("--circulary", "Only from top to bottom.", label="Circular y", scope=IMAGE_OUTPUT)
    ] = False
    tokenizer: Annotated[
        Path | None, Flag("--tokenizer", "A tokenizer.json, for a model whose vocabulary is not bundled.", "JSON", path)
    ] = None
    prediction: Annotated[
        str | None, Flag("--prediction", "What the denoiser predicts. Default: detected.", choices=PREDICTIONS)
    ] = None
    model_args: Annotated[
        ModelArgs,
        Flag("--model-args", "Settings of one family.", "KEY=VALUE", read_model_args, repeats=True, label="Model args"),
    ] = ModelArgs()  # noqa: RUF009 (it is frozen)
    type: Annotated[
        str | None,
        Flag(
            "--type",
            "Hold or write weights as f16, q8_0, q4_K, orbit_w4a4 and so on.",
            "TYPE",
            choices=TYPES,
            label="Weight type",
            scope=WEIGHTS,
        ),
    ] = None
    tensor_type_rules: Annotated[
        TypeRules,
        Flag(
            "--tensor-type-rules",
            "Types by name; the first match wins.",
            "REGEX=TYPE",
            type_rules,
            repeats=True,
            label="Weight type rules",
            scope=WEIGHTS,
        ),
    ] = ()


@dataclass(frozen=True)
class PromptOptions:
    """Prompt"""

    SCOPE: ClassVar[FlagScope] = GENERATION

    prompt: Annotated[
        str, Flag("--prompt -p", "What to draw. Takes (weights:1.3) and BREAK.", "TEXT", scope=WEIGHTS)
    ] = ""
    negative_prompt: Annotated[
        str | None, Flag("--negative-prompt -n", "What to steer away from. Default: the model's.", "TEXT")
    ] = None
    prompt_file: Annotated[
        Path | None, Flag("--prompt-file", "Read the prompt from a UTF-8 file.", "TXT", path, scope=WEIGHTS)
    ] = None
    negative_prompt_file: Annotated[
        Path | None, Flag("--negative-prompt-file", "Read the negative prompt from a UTF-8 file.", "TXT", path)
    ] = None
    clip_skip: Annotated[
        int | None,
        Flag(
            "--clip-skip",
            "Use CLIP's Nth layer from the end. Default: 1 (SD 1.x) or 2.",
            "N",
            positive_or_unset(99),
            scope=require_capability(Capability.CLIP_SKIP),
        ),
    ] = None


@dataclass(frozen=True)
class ImageOptions:
    """Image"""

    SCOPE: ClassVar[FlagScope] = GENERATION

    width: Annotated[
        int | None,
        Flag(
            "--width -W", "Default: the model's native size.", "PIXELS", positive_or_unset(MAX_SIDE), scope=IMAGE_OUTPUT
        ),
    ] = None
    height: Annotated[
        int | None,
        Flag(
            "--height -H",
            "Default: the model's native size.",
            "PIXELS",
            positive_or_unset(MAX_SIDE),
            scope=IMAGE_OUTPUT,
        ),
    ] = None
    batch_count: Annotated[
        int, Flag("--batch-count -b", "Images to make, with consecutive seeds.", "N", number(int, 1, 10_000))
    ] = 1
    seed: Annotated[
        int, Flag("--seed -s", "A negative seed picks one at random.", "N", number(int, -MAX_SEED - 1, MAX_SEED))
    ] = 42
    rng: Annotated[str, Flag("--rng", "The noise generator; the same on every device.", choices=RNGS)] = "cuda"
    sampler_rng: Annotated[
        str | None, Flag("--sampler-rng", "The generator of noise added between steps. Default: --rng.", choices=RNGS)
    ] = None


@dataclass(frozen=True)
class OutputOptions:
    """Output"""

    SCOPE: ClassVar[FlagScope] = IMAGE_OUTPUT

    output: Annotated[
        str | None,
        Flag(
            "--output -o",
            "An image, video or model file, or - (stdout); %03d is the index. Default: output.png.",
            "IMAGE",
            scope=FILE_OUTPUT,
        ),
    ] = None
    output_begin_idx: Annotated[
        int | None, Flag("--output-begin-idx", "The first index in numbered names.", "N", positive_or_unset(2**31))
    ] = None
    overwrite_input: Annotated[
        bool, Flag("--overwrite-input", "Allow -o to replace a file that the command reads.", scope=FILE_OUTPUT)
    ] = False
    disable_image_metadata: Annotated[bool, Flag("--disable-image-metadata", "Do not embed the parameters.")] = False
    expect: Annotated[Path | None, Flag("--expect", "Exit 3 unless the render matches this image.", "IMAGE", path)] = (
        None
    )
    min_psnr: Annotated[
        float | None, Flag("--min-psnr", "How closely --expect must match. Default: 40.", "DB", number(float, 0, 200))
    ] = None


@dataclass(frozen=True)
class BatchOptions:
    """Many renders"""

    SCOPE: ClassVar[FlagScope] = GENERATION

    jobs: Annotated[
        Path | None,
        Flag("--jobs", "A prompt per line (.txt, or - for stdin), or flags per line (.jsonl).", "JOBS", path),
    ] = None
    resume: Annotated[bool, Flag("--resume", "Skip the images that an identical job has written.")] = False


@dataclass(frozen=True)
class MetadataOptions:
    """Metadata"""

    SCOPE: ClassVar[FlagScope] = METADATA

    image: Annotated[
        tuple[str, ...], Flag("--image", "For -M metadata: files, folders, or - for stdin.", "IMAGE", collects=True)
    ] = ()
    metadata_format: Annotated[
        str,
        Flag("--metadata-format", "A report, or a command that renders it again.", choices=("text", "json", "command")),
    ] = "text"
    metadata_raw: Annotated[bool, Flag("--metadata-raw", "Add hex previews of what is not decoded.")] = False
    metadata_brief: Annotated[bool, Flag("--metadata-brief", "Cut long strings in the text report.")] = False
    metadata_all: Annotated[bool, Flag("--metadata-all", "List structural chunks too.")] = False
    from_image: Annotated[
        str | None, Flag("--from-image", "Take the settings embedded in an image.", "IMAGE", scope=GENERATION)
    ] = None
    model_dir: Annotated[
        Path,
        Flag(
            "--model-dir",
            "Where --from-image looks for the models it names.",
            "DIR",
            path,
            scope=require_flags("--from-image"),
        ),
    ] = Path()


@dataclass(frozen=True)
class PlacementOptions:
    """Devices and memory"""

    SCOPE: ClassVar[FlagScope] = IMAGE_OUTPUT

    backend: Annotated[
        Items,
        Flag(
            "--backend", "Where to compute: cuda0, te=cpu or diffusion=cuda0&cuda1.", "DEVICES", by_module, repeats=True
        ),
    ] = ()
    params_backend: Annotated[
        Items,
        Flag(
            "--params-backend",
            "Where weights live: a device or disk. Ends auto-fit.",
            "PLACES",
            by_module,
            repeats=True,
        ),
    ] = ()
    split_mode: Annotated[
        Items, Flag("--split-mode", "Split over a&b by layer (the default) or row.", "MODES", split_modes, repeats=True)
    ] = ()
    auto_fit: Annotated[str, Flag("--auto-fit", "Place weights by free memory.", choices=("on", "off"))] = "on"
    max_vram: Annotated[
        Amounts, Flag("--max-vram", "A cap, as 6 or cuda0=6; a negative one keeps that much free.", "GIB", vram_budgets)
    ] = ()
    max_ram: Annotated[
        int, Flag("--max-ram", "A cap on the process's peak resident memory.", "GIB", gib, scope=FILE_OUTPUT)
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
        bool, Flag("--disable-segmented-compute", "Never stream: load each component whole, or refuse.")
    ] = False
    threads: Annotated[
        int | None,
        Flag(
            "--threads -t",
            "CPU threads. Default: one per core, within a container's quota.",
            "N",
            positive_or_unset(1024),
            scope=FILE_OUTPUT,
        ),
    ] = None
    dry_run: Annotated[
        bool, Flag("--dry-run", "Print the plan, from the model's headers alone.", scope=FILE_OUTPUT)
    ] = False
    assume_memory: Annotated[
        Amounts, Flag("--assume-memory", "With --dry-run: free GiB, as cuda0=8,ram=32.", "LIST", assumed_memory)
    ] = ()
    list_devices: Annotated[bool, Flag("--list-devices", "Print the names that --backend takes.", scope=ALL_MODES)] = (
        False
    )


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
            "Scale linear layers' inputs against overflow; 0 is off.",
            "X",
            overflow_scale,
            scope=GENERATION,
        ),
    ] = 0
    attn_scale: Annotated[
        float, Flag("--attn-scale", "The same for attention's keys and values.", "X", overflow_scale, scope=GENERATION)
    ] = 0


@dataclass(frozen=True)
class TilingOptions:
    """VAE tiles"""

    SCOPE: ClassVar[FlagScope] = require_flags("--vae-tiling", capability=Capability.VAE)

    vae_tiling: Annotated[bool, Flag("--vae-tiling", "Decode in blended tiles, which changes the picture.")] = False
    vae_tile_size: Annotated[
        tuple[int, int] | None,
        Flag(
            "--vae-tile-size",
            "In latent cells. Default: 32.",
            "N|XxY",
            across_and_down(number(int, -math.inf, MAX_SIDE)),
            scope=SCOPE._replace(overriding_flags=("--vae-relative-tile-size",)),
        ),
    ] = None
    vae_relative_tile_size: Annotated[
        tuple[float, float] | None,
        Flag(
            "--vae-relative-tile-size",
            "Up to 1, a share of the side; above 1, a number of tiles.",
            "F|XxY",
            across_and_down(number(float, 0, MAX_SIDE)),
        ),
    ] = None
    vae_tile_overlap: Annotated[
        float, Flag("--vae-tile-overlap", "A share of the tile, held to 0 to 0.5.", "X", number(float, -math.inf, 1000))
    ] = 0.5


@dataclass(frozen=True)
class ConvertOptions:
    """Conversion"""

    SCOPE: ClassVar[FlagScope] = FlagScope(("convert",))

    convert_name: Annotated[bool, Flag("--convert-name", "Write sd-cli's own tensor names.")] = False


@dataclass(frozen=True)
class RunOptions:
    """General"""

    SCOPE: ClassVar[FlagScope] = ALL_MODES

    mode: Annotated[
        str,
        Flag("--mode -M", "The job to run.", choices=MODES),
    ] = "img_gen"
    preset: Annotated[
        tuple[Path, ...],
        Flag("--preset", "Flags from a TOML file; later files and the command line win.", "TOML", path, collects=True),
    ] = ()
    json: Annotated[bool, Flag("--json", "Write the result, or the error, to stdout as one JSON document.")] = False
    verbose: Annotated[bool, Flag("--verbose -v", "Log details, and show tracebacks.")] = False
    log_level: Annotated[
        str, Flag("--log-level", "The lowest level logged.", choices=("debug", "verbose", "info", "warn", "error"))
    ] = "info"
    color: Annotated[bool, Flag("--color", "Colour the logs even when they do not go to a terminal.")] = False
    completions: Annotated[
        str | None, Flag("--completions", "Print a completion script.", choices=("bash", "zsh", "fish"))
    ] = None
    version: Annotated[bool, Flag("--version", "Print the version.")] = False


@dataclass(frozen=True)
class InertOptions:
    """Accepted for sd-cli scripts, with nothing to do"""

    SCOPE: ClassVar[FlagScope] = ALL_MODES

    fa: Annotated[bool, Flag("--fa", "Attention is always fused.")] = False
    diffusion_fa: Annotated[bool, Flag("--diffusion-fa", "Attention is always fused.")] = False
    diffusion_conv_direct: Annotated[bool, Flag("--diffusion-conv-direct", "Kernels are chosen per layer.")] = False
    vae_conv_direct: Annotated[bool, Flag("--vae-conv-direct", "Kernels are chosen per layer.")] = False
    mmap: Annotated[bool, Flag("--mmap", "Each stage reads the weights that it needs.")] = False
    eager_load: Annotated[bool, Flag("--eager-load", "Each stage reads the weights that it needs.")] = False
    stream_layers: Annotated[bool, Flag("--stream-layers", "Weights that do not fit are always streamed.")] = False
    temporal_tiling: Annotated[bool, Flag("--temporal-tiling", "Videos are always decoded in exact chunks.")] = False
    high_noise_guidance: Annotated[
        float, Flag("--high-noise-guidance", "No model with two experts has this input.", "X", factor)
    ] = 0
    high_noise_img_cfg_scale: Annotated[
        float, Flag("--high-noise-img-cfg-scale", "Nor is one guided by an image.", "X", factor)
    ] = 1
    force_sdxl_vae_conv_scale: Annotated[
        bool, Flag("--force-sdxl-vae-conv-scale", "SDXL's VAE runs in a type that does not overflow.")
    ] = False


@dataclass(frozen=True)
class Request:
    models: ModelOptions = field(default_factory=ModelOptions)
    prompts: PromptOptions = field(default_factory=PromptOptions)
    adapters: AdapterOptions = field(default_factory=AdapterOptions)
    image: ImageOptions = field(default_factory=ImageOptions)
    inputs: InputOptions = field(default_factory=InputOptions)
    sampling: SamplingOptions = field(default_factory=SamplingOptions)
    hires: HiresOptions = field(default_factory=HiresOptions)
    upscale: UpscaleOptions = field(default_factory=UpscaleOptions)
    video: VideoOptions = field(default_factory=VideoOptions)
    speed: SpeedOptions = field(default_factory=SpeedOptions)
    preview: PreviewOptions = field(default_factory=PreviewOptions)
    output: OutputOptions = field(default_factory=OutputOptions)
    batch: BatchOptions = field(default_factory=BatchOptions)
    metadata: MetadataOptions = field(default_factory=MetadataOptions)
    placement: PlacementOptions = field(default_factory=PlacementOptions)
    precision: PrecisionOptions = field(default_factory=PrecisionOptions)
    tiling: TilingOptions = field(default_factory=TilingOptions)
    convert: ConvertOptions = field(default_factory=ConvertOptions)
    run: RunOptions = field(default_factory=RunOptions)
    inert: InertOptions = field(default_factory=InertOptions)
    recorded: tuple[tuple[str, str], ...] = ()  # the labels and texts of the labelled flags that were given
    given_fields: frozenset[str] = frozenset()  # of the flags that were given, apart from switches set to false
    replayed_fields: frozenset[str] = frozenset()  # those of `given_fields` that come from --from-image

"""The flags that name a model's files and describe its weights."""

from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, ClassVar

from sdcli.options.flag import Flag, parse_path
from sdcli.options.scopes import (
    GENERATION,
    IMAGE_OUTPUT,
    MODEL_ADDON,
    MODEL_PART,
    WEIGHTS,
    FlagScope,
)
from sdcli.options.weights import WEIGHT_TYPES, ModelArgs, TypeRules, parse_model_args, parse_type_rules

PREDICTIONS = ("eps", "v", "x0", "edm", "edm_v", "sd3_flow", "flux_flow", "sensenova_u1_flow")


@dataclass(frozen=True)
class ModelOptions:
    """Model"""

    SCOPE: ClassVar[FlagScope] = GENERATION

    model: Annotated[
        str | None,
        Flag(
            "--model -m",
            "A checkpoint, shard index, diffusers directory, hf://OWNER/REPO[/FILE], or demo.",
            "MODEL",
            scope=MODEL_PART,
        ),
    ] = None
    diffusion_model: Annotated[
        str | None, Flag("--diffusion-model", "A standalone denoiser.", "MODEL", scope=MODEL_PART)
    ] = None
    high_noise_diffusion_model: Annotated[
        str | None,
        Flag(
            "--high-noise-diffusion-model",
            "The high-noise expert, which runs the first steps.",
            "MODEL",
            scope=MODEL_PART,
        ),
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
            "--llm_vision --qwen2vl_vision",
            "The vision tower of --llm, if it is a separate file.",
            "MODEL",
            scope=MODEL_PART,
        ),
    ] = None
    vae: Annotated[
        str | None, Flag("--vae", "A VAE; it overrides the one in the model.", "MODEL", scope=MODEL_PART)
    ] = None
    taesd: Annotated[
        str | None, Flag("--taesd --tae", "A tiny autoencoder that replaces the VAE.", "MODEL", scope=MODEL_ADDON)
    ] = None
    taesd_preview_only: Annotated[bool, Flag("--taesd-preview-only", "Use --taesd only for previews.")] = False
    control_net: Annotated[
        str | None, Flag("--control-net", "A ControlNet, for --control-image.", "MODEL", scope=MODEL_ADDON)
    ] = None
    ip_adapter: Annotated[
        str | None, Flag("--ip-adapter", "An IP-Adapter, for --ip-adapter-image.", "MODEL", scope=MODEL_ADDON)
    ] = None
    clip_vision: Annotated[str | None, Flag("--clip_vision", "The CLIP image encoder.", "MODEL", scope=MODEL_PART)] = (
        None
    )
    circular: Annotated[bool, Flag("--circular", "Make the image tileable.", label="Circular", scope=IMAGE_OUTPUT)] = (
        False
    )
    circularx: Annotated[
        bool, Flag("--circularx", "Make it tileable horizontally only.", label="Circular x", scope=IMAGE_OUTPUT)
    ] = False
    circulary: Annotated[
        bool, Flag("--circulary", "Make it tileable vertically only.", label="Circular y", scope=IMAGE_OUTPUT)
    ] = False
    tokenizer: Annotated[
        Path | None,
        Flag("--tokenizer", "A tokenizer.json, for a model whose vocabulary is not bundled.", "JSON", parse_path),
    ] = None
    prediction: Annotated[
        str | None, Flag("--prediction", "What the denoiser predicts. Default: detected.", choices=PREDICTIONS)
    ] = None
    model_args: Annotated[
        ModelArgs,
        Flag(
            "--model-args",
            "Family-specific settings.",
            "KEY=VALUE",
            parse_model_args,
            joins_values=True,
            label="Model args",
        ),
    ] = ModelArgs()  # noqa: RUF009 (it is frozen)
    type: Annotated[
        str | None,
        Flag(
            "--type",
            "Load or write weights as f16, q8_0, q4_K, orbit_w4a4 and so on.",
            "TYPE",
            choices=WEIGHT_TYPES,
            label="Weight type",
            scope=WEIGHTS,
        ),
    ] = None
    tensor_type_rules: Annotated[
        TypeRules,
        Flag(
            "--tensor-type-rules",
            "Types by tensor name; the first match applies.",
            "REGEX=TYPE",
            parse_type_rules,
            joins_values=True,
            label="Weight type rules",
            scope=WEIGHTS,
        ),
    ] = ()

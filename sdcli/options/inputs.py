"""The flags for input images: initial, mask, reference, control and IP-Adapter images."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

from sdcli.options.flag import (
    Flag,
    make_choice_parser,
    make_key_value_parser,
    make_number_parser,
    parse_bool,
    parse_fraction,
)
from sdcli.options.scopes import (
    GENERATION,
    IMAGE_OUTPUT,
    Capability,
    FlagScope,
    require_capability,
    require_flags,
)
from sdcli.options.upscale import MAX_SIDE

MAX_AREA, MAX_SEED = MAX_SIDE**2, 2**63 - 1
_parse_strength = make_number_parser(float, -100, 100)


@dataclass(frozen=True)
class ReferenceArgs:
    """The keys of --ref-image-args. None selects the family's default."""

    preset: str = "default"
    pass_to_vlm: bool = True
    pass_to_dit: bool = True
    ref_index_mode: str | None = None
    force_ref_timestep_zero: bool | None = None
    resize_before_vae: bool = True
    vae_input_max_pixels: int | None = None
    vlm_resize_mode: str = "area"
    vlm_min_size: int | None = None
    vlm_max_size: int | None = None
    vlm_size: int | None = None


parse_reference_args = make_key_value_parser(
    ReferenceArgs,
    preset=make_choice_parser("default", "flux_kontext", "flux2", "qwen", "longcat", "hunyuan"),
    pass_to_vlm=parse_bool,
    pass_to_dit=parse_bool,
    ref_index_mode=make_choice_parser("fixed", "increase", "decrease"),
    force_ref_timestep_zero=parse_bool,
    resize_before_vae=parse_bool,
    vae_input_max_pixels=make_number_parser(int, 1024, MAX_AREA),
    vlm_resize_mode=make_choice_parser("area", "longest_side", "none"),
    **dict.fromkeys(("vlm_min_size", "vlm_max_size", "vlm_size"), make_number_parser(int, 28, MAX_AREA)),
)


@dataclass(frozen=True)
class InputOptions:
    """Input images"""

    SCOPE: ClassVar[FlagScope] = GENERATION

    init_img: Annotated[
        str | None, Flag("--init-img -i", "Start from this image; - is stdin.", "IMAGE", scope=IMAGE_OUTPUT)
    ] = None
    strength: Annotated[
        float | None,
        Flag("--strength", "The denoising strength for -i. Default: 0.75.", "X", parse_fraction),
    ] = None
    mask: Annotated[str | None, Flag("--mask", "Inpaint -i where this image is white or transparent.", "IMAGE")] = None
    mask_composite: Annotated[
        str | None,
        Flag(
            "--mask-composite",
            "Keep the pixels of -i outside --mask. Default: on.",
            choices=("on", "off"),
            scope=require_flags("--mask"),
        ),
    ] = None
    encoding_seed: Annotated[
        int | None,
        Flag(
            "--encoding-seed",
            "The seed for the VAE encoding of -i. Default: --seed.",
            "N",
            make_number_parser(int, 0, MAX_SEED),
            scope=require_flags("--init-img", "--control-image", capability=Capability.SAMPLED_ENCODING),
        ),
    ] = None
    ref_image: Annotated[
        tuple[str, ...],
        Flag(
            "--ref-image -r",
            "A reference image, or one to edit; repeatable.",
            "IMAGE",
            collects_values=True,
            scope=require_capability(Capability.REFERENCE_IMAGES),
        ),
    ] = ()
    ref_image_args: Annotated[
        ReferenceArgs | None,
        Flag(
            "--ref-image-args",
            "Settings for -r.",
            "KEY=VALUE",
            parse_reference_args,
            joins_values=True,
            label="Reference args",
            scope=require_flags("--ref-image"),
        ),
    ] = None
    increase_ref_index: Annotated[
        bool,
        Flag(
            "--increase-ref-index",
            "Short for ref_index_mode=increase.",
            label="Increase reference index",
            scope=require_flags("--ref-image"),
        ),
    ] = False
    disable_auto_resize_ref_image: Annotated[
        bool,
        Flag(
            "--disable-auto-resize-ref-image",
            "Short for resize_before_vae=0.",
            label="Keep reference size",
            scope=require_flags("--ref-image"),
        ),
    ] = False
    control_image: Annotated[
        str | None, Flag("--control-image", "The hint for --control-net or a FLUX.1 Control model.", "IMAGE")
    ] = None
    control_strength: Annotated[
        float | None, Flag("--control-strength", "Default: 0.9.", "X", _parse_strength, label="Control strength")
    ] = None
    control_mode: Annotated[
        int | None,
        Flag(
            "--control-mode",
            "The hint type, for a Union ControlNet.",
            "N",
            make_number_parser(int, 0, 99),
            label="Control mode",
        ),
    ] = None
    canny: Annotated[bool, Flag("--canny", "Use the edges of --control-image.", label="Canny")] = False
    ip_adapter_image: Annotated[
        str | None, Flag("--ip-adapter-image", "The image prompt for --ip-adapter.", "IMAGE")
    ] = None
    ip_adapter_strength: Annotated[
        float | None, Flag("--ip-adapter-strength", "Default: 1.", "X", _parse_strength, label="IP-Adapter strength")
    ] = None

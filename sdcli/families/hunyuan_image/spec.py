"""HunyuanImage-3: one checkpoint that contains a mixture of experts, a vision encoder and a VAE."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from sdcli.checkpoints.files import read_json
from sdcli.errors import InvalidRequestError, ModelLoadError, SdcliError
from sdcli.families import reference_sizes
from sdcli.families.flow_schedule import apply_flow_config
from sdcli.families.flow_spec import FLOW_PREDICTIONS, make_constant_shift, make_euler_sampling
from sdcli.families.hunyuan_image.config import MoeConfig
from sdcli.families.hunyuan_image.vae_config import HunyuanVaeConfig
from sdcli.media.header import Size
from sdcli.networks.siglip.config import SiglipConfig
from sdcli.options.models import ModelOptions
from sdcli.options.sampling_settings import SamplingSettings
from sdcli.options.speed import TeaCachePolynomial
from sdcli.specs.checkpoint_signature import CheckpointSignature
from sdcli.specs.family_spec import FamilySpec, ModelParts
from sdcli.specs.generation_config import GenerationSettings
from sdcli.specs.latent_format import LatentFormat
from sdcli.specs.model_part import DENOISER_PREFIXES, ComponentName, ModelPart, NetworkRole, RoleName
from sdcli.specs.network_config import get_positive_setting, require_settings
from sdcli.specs.traits import Capabilities, GenerationDefaults, ModelTraits, ReferenceImageSpec, TextEncoding

if TYPE_CHECKING:
    from sdcli.families.hunyuan_image.prompt_template import ChatTemplate

DEFAULT_BASE_SIZE = 1024
DEFAULT_SCALING_FACTOR = 0.562679178327931
INSTRUCT_SIZES = ((768, 1024), (720, 1280), (1024, 768), (1280, 720))
DEFAULT_MAX_PROMPT_TOKENS = 1024
DEFAULT_MAX_STAGE_TOKENS = 1024
MAX_SPECIAL_TOKENS = 32

MOE = NetworkRole(
    RoleName.DIFFUSION_MODEL, ComponentName.DIFFUSION, MoeConfig, "transformer", DENOISER_PREFIXES, overflows_f16=True
)
VISION = NetworkRole(
    RoleName.LLM_VISION,
    ComponentName.TEXT_ENCODER,
    SiglipConfig,
    "text_encoder",
    DENOISER_PREFIXES,
    overflows_f16=True,
    shares_file_with=RoleName.DIFFUSION_MODEL,
)
VAE = NetworkRole(RoleName.VAE, ComponentName.VAE, HunyuanVaeConfig, "vae", ("first_stage_model.",))


def list_size_buckets(base_size: int) -> tuple[Size, ...]:
    """Return the training sizes from the widest to the tallest, which is the order of their ratio tokens."""
    min_side = base_size // 2
    offsets = (step * base_size // 16 for step in range(-16, 17))
    return tuple((max(base_size - offset, min_side), max(base_size + offset, min_side)) for offset in offsets)


@dataclass(frozen=True, kw_only=True)
class HunyuanImageTraits(ModelTraits):
    chat_template: "ChatTemplate"
    max_prompt_tokens: int
    text_stages: tuple[str, ...]
    max_stage_tokens: int


class HunyuanImageSpec(FamilySpec):
    name = "hunyuan-image3"
    title = "HunyuanImage-3"
    pipeline_path = "hunyuan_image:HunyuanImagePipeline"
    denoiser = MOE
    companion_roles = (VISION, VAE)
    predictions = FLOW_PREDICTIONS
    accepts_tokenizer = True
    model_arg_keys = ("text_length", "hunyuan_stages", "hunyuan_stage_tokens")
    # TeaCache's published fit, as collected by vLLM-Omni.
    teacache_polynomial = TeaCachePolynomial((104.117826, -126.848482, 56.8168652, -10.418257, 0.678098549))

    def match_checkpoint(self, signature: CheckpointSignature) -> bool:
        return signature.has_tensor(r"experts_\d+_gate_and_up_proj")

    def find_mismatch(self, part: ModelPart, denoiser: ModelPart, accepted_parts: ModelParts) -> str | None:
        transformer = denoiser.get_config(MoeConfig)
        if isinstance(part.config, SiglipConfig):
            actual, expected, unit = part.config.out_dim, transformer.hidden_size, "output channels"
        else:
            actual, expected = part.get_config(HunyuanVaeConfig).latent_channels, transformer.latent_channels
            unit = "latent channels"
        return None if actual == expected else f"it has {actual} {unit}, and {self.title} needs {expected}"

    def count_prompt_tokens(self, settings: GenerationSettings) -> list[int]:
        if not all(reference.vision_sizes and reference.size for reference in settings.inputs.references):
            raise InvalidRequestError(f"--ref-image-args: {self.title} needs both pass_to_vlm and pass_to_dit")
        return []

    def infer_traits(self, parts: ModelParts, options: ModelOptions) -> ModelTraits:
        denoiser, model_args = parts[RoleName.DIFFUSION_MODEL], options.model_args
        transformer, vision = denoiser.get_config(MoeConfig), parts[RoleName.LLM_VISION].get_config(SiglipConfig)
        stride = parts[RoleName.VAE].get_config(HunyuanVaeConfig).stride
        base_size, scaling_factor = _read_image_settings(denoiser, stride)
        template, size_buckets, sampling = _read_auxiliary_files(denoiser, options.tokenizer, base_size)
        sampling = apply_flow_config(sampling, denoiser, options.prediction, can_invert=False)

        requested_stages = model_args.hunyuan_stages or ()
        text_stages = tuple(stage for stage in requested_stages if stage != "ratio")
        if text_stages and not template.is_instruct:
            raise InvalidRequestError(
                f"--model-args: the {text_stages[0]} stage needs an Instruct model, and this is the base one"
            )

        def get_vae_size(size: Size, area: int) -> Size:
            if area == reference_sizes.DEFAULT_AREA:
                return reference_sizes.find_nearest_aspect_ratio(size_buckets, size)
            return reference_sizes.scale_to_area(size, area)

        def get_vision_sizes(size: Size, vae_size: Size) -> tuple[Size, ...]:
            columns, rows = vision.compute_patch_grid(size)
            return ((columns * vision.patch_size, rows * vision.patch_size),)

        reference_images = ReferenceImageSpec(
            "hunyuan", "increase", get_vae_size, sampling, get_vision_sizes=get_vision_sizes
        )
        max_prompt_tokens = model_args.text_length or DEFAULT_MAX_PROMPT_TOKENS
        max_stage_tokens = model_args.hunyuan_stage_tokens or DEFAULT_MAX_STAGE_TOKENS
        template_tokens = len(template.system_prefix) + MAX_SPECIAL_TOKENS
        return HunyuanImageTraits(
            defaults=GenerationDefaults(size=(base_size, base_size), sampling=sampling),
            capabilities=Capabilities(
                size_multiple=stride,
                size_buckets=size_buckets,
                predicts_size="ratio" in requested_stages,
                reference_images=reference_images if template.is_instruct else None,
                teacache_polynomial=self.teacache_polynomial,
            ),
            latent=LatentFormat(transformer.latent_channels, stride, (0,), (1 / scaling_factor,)),
            text=TextEncoding(
                context_dim=transformer.hidden_size,
                max_tokens=template_tokens + max_prompt_tokens + len(text_stages) * max_stage_tokens,
            ),
            prediction="flow",
            variant="Instruct Distil" if transformer.has_guidance else "Instruct" if template.is_instruct else "",
            model_args=model_args,
            chat_template=template,
            max_prompt_tokens=max_prompt_tokens,
            text_stages=text_stages,
            max_stage_tokens=max_stage_tokens,
        )


def _read_image_settings(denoiser: ModelPart, stride: int) -> tuple[int, float]:
    """Return `image_base_size` and the VAE's `scaling_factor` from the configuration of `denoiser`."""
    try:
        base_size = get_positive_setting(denoiser.settings, "image_base_size", DEFAULT_BASE_SIZE)
        vae_settings = dict(denoiser.settings.get("vae") or {})
        scaling_factor = get_positive_setting(vae_settings, "scaling_factor", DEFAULT_SCALING_FACTOR)
        if base_size % (16 * stride):
            raise ModelLoadError(f"its image_base_size is not a multiple of {16 * stride}")
    except (SdcliError, TypeError, ValueError) as error:
        raise ModelLoadError(f"{denoiser.source.path}: {error}") from error
    return base_size, scaling_factor


def _read_auxiliary_files(
    denoiser: ModelPart, tokenizer_option: Path | None, base_size: int
) -> tuple["ChatTemplate", tuple[Size, ...], SamplingSettings]:
    """Return the chat template, size buckets and sampling defaults that the model's auxiliary files define.

    Each file is in the directory of the weights, or else in that of `tokenizer_option`.
    """
    from sdcli.families.hunyuan_image import prompt_template  # imports the tokenizers library

    transformer, model_directory = denoiser.get_config(MoeConfig), denoiser.source.path.parent

    def find_file(name: str) -> Path:
        path = model_directory / name
        return tokenizer_option.parent / name if tokenizer_option and not path.exists() else path

    tokenizer_path = tokenizer_option or model_directory / "tokenizer.json"
    tokenizer = prompt_template.read_tokenizer(tokenizer_path)
    settings_path = find_file("generation_config.json")
    settings = read_json(settings_path) if settings_path.is_file() else {}
    size_buckets = list_size_buckets(base_size)
    has_instruct_sizes = tokenizer.token_to_id(f"<img_ratio_{len(size_buckets)}>") is not None
    if has_instruct_sizes and base_size == DEFAULT_BASE_SIZE:
        size_buckets += INSTRUCT_SIZES
    is_instruct = settings.get("sequence_template", "instruct" if has_instruct_sizes else "") == "instruct"
    try:
        supported_settings: dict[str, tuple[object, ...]] = {
            "sequence_template": ("instruct", "pretrain"),
            "drop_think": (False,),
            "use_system_prompt": (None, "None", *prompt_template.SYSTEM_PROMPT_VARIABLES),
        }
        require_settings(settings, supported_settings)
        steps = get_positive_setting(settings, "diff_infer_steps", 8 if transformer.has_guidance else 50)
        guidance_scale = get_positive_setting(settings, "diff_guidance_scale", 2.5 if is_instruct else 5.0)
        flow = make_constant_shift(get_positive_setting(settings, "flow_shift", 3.0))
    except SdcliError as error:
        raise error.add_prefix(f"{settings_path}: ") from error

    system_prompt = ""
    prompt_name = settings.get("use_system_prompt", "en_unified" if is_instruct else None)
    if prompt_name in prompt_template.SYSTEM_PROMPT_VARIABLES:
        system_prompt = prompt_template.read_system_prompt(find_file("system_prompt.py"), prompt_name)
    template = prompt_template.ChatTemplate(tokenizer, is_instruct, system_prompt, base_size)
    try:
        template.validate_vocabulary(len(size_buckets), transformer.vocab_size)
    except SdcliError as error:
        raise ModelLoadError(f"{tokenizer_path} is not this model's tokenizer: {error}; see --tokenizer") from error

    if transformer.has_guidance:
        return template, size_buckets, make_euler_sampling(steps, 1, flow, guidance=guidance_scale)
    return template, size_buckets, make_euler_sampling(steps, guidance_scale, flow)

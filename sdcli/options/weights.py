"""The parsers of --model-args, --type and --tensor-type-rules. Invalid text raises ValueError."""

import re
from dataclasses import dataclass

from sdcli.checkpoints.formats import ORBIT_FORMATS
from sdcli.options.flag import make_choice_parser, make_key_value_parser, make_number_parser, parse_bool

WEIGHT_TYPES = (
    *("f32", "f16", "bf16", "f8_e4m3", "q8_0", "q5_0", "q5_1", "q4_0", "q4_1", "q2_K", "q3_K", "q4_K", "q5_K", "q6_K"),
    *(orbit_format.name.lower() for orbit_format in ORBIT_FORMATS),
)
MAX_TEXT_TOKENS = 4096
HUNYUAN_STAGES = ("think", "recaption", "ratio")

TypeRules = tuple[tuple[re.Pattern[str], str], ...]


@dataclass(frozen=True)
class ModelArgs:
    """The values of --model-args. None selects the family's default."""

    text_length: int | None = None
    chroma_use_dit_mask: bool | None = None
    chroma_use_t5_mask: bool | None = None
    chroma_t5_mask_pad: int | None = None
    qwen_image_zero_cond_t: bool | None = None
    hunyuan_stages: tuple[str, ...] | None = None
    hunyuan_stage_tokens: int | None = None


def parse_hunyuan_stages(text: str) -> tuple[str, ...]:
    """Parse stage names joined by `+`, and return them in execution order."""
    requested = {make_choice_parser(*HUNYUAN_STAGES)(name.strip()) for name in text.split("+")}
    return tuple(name for name in HUNYUAN_STAGES if name in requested)


parse_model_args = make_key_value_parser(
    ModelArgs,
    text_length=make_number_parser(int, 16, MAX_TEXT_TOKENS),
    chroma_use_dit_mask=parse_bool,
    chroma_use_t5_mask=parse_bool,
    chroma_t5_mask_pad=make_number_parser(int, 0, MAX_TEXT_TOKENS),
    qwen_image_zero_cond_t=parse_bool,
    hunyuan_stages=parse_hunyuan_stages,
    hunyuan_stage_tokens=make_number_parser(int, 1, MAX_TEXT_TOKENS),
)


def parse_type_rules(text: str) -> TypeRules:
    """Parse comma-separated `PATTERN=TYPE` items into pairs of a compiled pattern and a type name."""
    rules = []
    for item in filter(str.strip, text.split(",")):
        pattern, separator, name = item.partition("=")
        if not separator:
            raise ValueError(f"'{item}' is not of the form PATTERN=TYPE")
        try:
            rules.append((re.compile(pattern.strip()), make_choice_parser(*WEIGHT_TYPES)(name.strip())))
        except (re.error, RecursionError, OverflowError) as error:
            raise ValueError(f"'{pattern}' is not a regular expression: {error}") from error
    return tuple(rules)

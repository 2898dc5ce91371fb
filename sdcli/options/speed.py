"""The flags for lossy acceleration, and the step cache settings that they resolve to."""

import math
import re
from dataclasses import dataclass, fields, replace
from typing import Annotated, ClassVar, NamedTuple

from sdcli.errors import InvalidRequestError
from sdcli.options.flag import Flag, make_key_value_parser, make_number_parser, parse_bool, parse_fraction
from sdcli.options.scopes import (
    GENERATION,
    FlagScope,
    require_flags,
)

_INPUT_CHANGE_KEYS = "threshold start end warmup Fn Bn"
# The keys of --cache-option that each mode reads.
CACHE_MODE_KEYS = {
    "none": "",
    "forecast": "threshold warmup run",
    "teacache": "threshold coefficients fit",
    "easycache": "threshold start end",
    "ucache": "threshold start end decay relative reset",
    "dbcache": _INPUT_CHANGE_KEYS,
    "taylorseer": f"{_INPUT_CHANGE_KEYS} order",
    "cache-dit": f"{_INPUT_CHANGE_KEYS} order",
    "spectrum": "w m lam window flex warmup stop",
    "disabled": "",
}


@dataclass(frozen=True)
class CacheArgs:
    """The keys of --cache-option."""

    threshold: float | None = None
    start: float = 0.15
    end: float = 0.95
    decay: float = 1
    relative: bool = True
    reset: bool = True
    Fn: int = 8
    Bn: int = 0
    warmup: int | None = None
    run: int = 2  # the maximum number of consecutive forecast steps
    order: int = 0
    w: float = 0.4
    m: int = 3
    lam: float = 1
    window: int = 2
    flex: float = 0.5
    stop: float = 0.9
    coefficients: tuple[float, ...] = ()  # from the highest power down
    fit: bool = False


def _parse_coefficients(text: str) -> tuple[float, ...]:
    return tuple(map(make_number_parser(float, -math.inf, 1e12), text.split(":")))


_parse_cache_keys = make_key_value_parser(
    CacheArgs,
    **dict.fromkeys(("threshold", "lam", "flex"), make_number_parser(float, 0, 1e6)),
    **dict.fromkeys(("start", "end", "decay", "w", "stop"), parse_fraction),
    **dict.fromkeys(("relative", "reset", "fit"), parse_bool),
    **dict.fromkeys(("Fn", "Bn", "warmup"), make_number_parser(int, 0, 10_000)),
    **dict.fromkeys(("window", "run"), make_number_parser(int, 1, 10_000)),
    order=make_number_parser(int, 0, 3),
    m=make_number_parser(int, 0, 16),
    coefficients=_parse_coefficients,
)


def parse_cache_args(text: str) -> CacheArgs:
    args = _parse_cache_keys(re.sub(r"\b[fb]n\b", lambda key: key[0].title(), text))
    if args.start >= args.end:
        raise ValueError(f"start={args.start:g} must be less than end={args.end:g}")
    return args


def parse_step_mask(text: str) -> tuple[bool, ...]:
    return tuple(parse_bool(item.strip()) for item in text.split(","))


@dataclass(frozen=True)
class SpeedOptions:
    """Lossy acceleration"""

    SCOPE: ClassVar[FlagScope] = GENERATION

    fast: Annotated[bool, Flag("--fast", "8-bit matmuls and the forecast cache.", label="Fast")] = False
    cache_mode: Annotated[
        str | None, Flag("--cache-mode", "Reuse or forecast some steps.", choices=tuple(CACHE_MODE_KEYS), label="Cache")
    ] = None
    cache_option: Annotated[
        CacheArgs | None,
        Flag(
            "--cache-option",
            "Settings for --cache-mode.",
            "KEY=VALUE",
            parse_cache_args,
            label="Cache options",
            scope=require_flags("--cache-mode"),
        ),
    ] = None
    scm_mask: Annotated[
        tuple[bool, ...],
        Flag(
            "--scm-mask",
            "For each step, 1 if it must be computed.",
            "LIST",
            parse_step_mask,
            label="SCM",
            scope=require_flags("--cache-mode"),
        ),
    ] = ()
    scm_policy: Annotated[
        str,
        Flag(
            "--scm-policy",
            "static reuses every step marked 0.",
            choices=("dynamic", "static"),
            label="SCM policy",
            scope=require_flags("--cache-mode"),
        ),
    ] = "dynamic"


class CacheSettings(NamedTuple):
    mode: str
    args: CacheArgs = CacheArgs()
    mask: tuple[bool, ...] = ()
    is_static: bool = False


MIN_FAST_CACHE_STEPS = 12  # with fewer steps, --fast enables no cache
FAST_CACHE = CacheSettings("forecast")


class TeaCachePolynomial(NamedTuple):
    """TeaCache's map from the change in a network's input to the change in its output."""

    coefficients: tuple[float, ...] = ()
    fitted_family: str = ""  # the family that it was fitted to, if that is a different one


def resolve_cache_settings(
    options: SpeedOptions, fast_cache: CacheSettings | None, polynomial: TeaCachePolynomial | None
) -> CacheSettings | None:
    """Return the cache that `options` select, or None. `fast_cache` is the one that --fast enables for this model.

    `polynomial` is None for a network that does not support TeaCache.
    """
    if options.cache_mode:
        selected: CacheSettings | None = CacheSettings(options.cache_mode)
    else:
        selected = fast_cache if options.fast else None
    if not selected or not CACHE_MODE_KEYS[selected.mode]:
        if not options.cache_mode and (options.cache_option or options.scm_mask or options.scm_policy == "static"):
            raise InvalidRequestError("--cache-option, --scm-mask and --scm-policy require --cache-mode")
        return None
    args, keys = options.cache_option or selected.args, CACHE_MODE_KEYS[selected.mode].split()
    for field in fields(args):
        if field.name not in keys and getattr(args, field.name) != field.default:
            raise InvalidRequestError(
                f"--cache-option: {selected.mode} has no key '{field.name}'; its keys are {', '.join(keys)}"
            )
    if options.scm_policy == "static" and not options.scm_mask:
        raise InvalidRequestError("--scm-policy static requires --scm-mask")
    if selected.mode == "teacache":
        if polynomial is None:
            raise InvalidRequestError(
                "--cache-mode teacache does not support this model; try --fast or --cache-mode spectrum"
            )
        args = replace(args, coefficients=args.coefficients or polynomial.coefficients)
        if not args.coefficients and not args.fit:
            raise InvalidRequestError("TeaCache has no polynomial for this model; --cache-option fit=1 fits one")
    return CacheSettings(selected.mode, args, options.scm_mask, options.scm_policy == "static")

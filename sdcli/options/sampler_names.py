"""Maps sampler and scheduler names, in any letter case and as other programs spell them, to sdcli's names."""

import re
from functools import cache

AUTO = "auto"  # selects the model's default; the caller treats the flag as unset

# Aliases for the same algorithm that `_normalize_name` does not already map to an sdcli name.
SAMPLER_ALIASES = {
    "euler_ancestral": "euler_a",
    "euler_ancestral_cfg_pp": "euler_a_cfg_pp",
    "dpmpp_2s_ancestral": "dpm++2s_a",
    "dpmpp_2m_sde_gpu": "dpm++2m_sde",
    "kdpm_2": "dpm2",
    "ddim": "ddim_trailing",
    "gradient_estimation": "euler_ge",
}
SCHEDULER_ALIASES = {
    "normal": "discrete",
    "uniform": "discrete",
    "native": "discrete",
    "align_your_steps": "ays",
    "align_your_steps_gits": "gits",
    "beta_sampling": "beta",
    "automatic": AUTO,
}
# Valid only after a sampler's name: InvokeAI's `euler_k`, A1111's `k_lms_ka` and Draw Things' `Euler A Trailing`.
SCHEDULER_SUFFIXES = {"k": "karras", "ka": "karras", "exp": "exponential", "trailing": "simple"}
K_DIFFUSION_PREFIX = re.compile(r"^(k|sample)_", re.IGNORECASE)


def parse_sampler_name(text: str) -> tuple[str, str | None]:
    """Return the sampler, or AUTO, and the scheduler that a name such as `DPM++ 2M Karras` implies.

    Raises ValueError for a sampler that sdcli does not implement.
    """
    samplers, schedulers = _build_name_tables()
    name = _normalize_name(K_DIFFUSION_PREFIX.sub("", text.strip()))
    if name in samplers:
        return samplers[name], None
    for suffix, scheduler in (schedulers | SCHEDULER_SUFFIXES).items():
        if scheduler != AUTO and (sampler := samplers.get(name.removesuffix(suffix), AUTO)) != AUTO:
            return sampler, scheduler
    raise ValueError(_describe_supported_values(samplers))


def parse_scheduler_name(text: str) -> str:
    """Return the scheduler, or AUTO. Raises ValueError for a scheduler that sdcli does not implement."""
    _, schedulers = _build_name_tables()
    if (name := _normalize_name(text)) not in schedulers:
        raise ValueError(_describe_supported_values(schedulers))
    return schedulers[name]


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_-]", "", name.lower().replace("+", "p"))


@cache
def _build_name_tables() -> tuple[dict[str, str], dict[str, str]]:
    """Return the samplers and the schedulers, keyed by normalized name."""
    from sdcli.options.sampling import SAMPLERS, SCHEDULERS  # deferred: that module imports this one

    def build_table(names: tuple[str, ...], aliases: dict[str, str]) -> dict[str, str]:
        spellings = {name: name for name in (AUTO, *names)} | aliases
        return {_normalize_name(spelling): name for spelling, name in spellings.items()}

    return build_table(SAMPLERS, SAMPLER_ALIASES), build_table(SCHEDULERS, SCHEDULER_ALIASES)


def _describe_supported_values(table: dict[str, str]) -> str:
    return f"supported values are {', '.join(dict.fromkeys(table.values()))}"

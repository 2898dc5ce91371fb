"""Creates the step cache for a sampler run, and logs its results."""

import logging
from collections.abc import Sequence

from sdcli.options.speed import CacheSettings
from sdcli.sampling.caches.cache import StepCache
from sdcli.sampling.caches.forecast import ForecastCache
from sdcli.sampling.caches.residual import EasyCache, InputChangeCache, UCache
from sdcli.sampling.caches.spectrum import SpectrumCache
from sdcli.sampling.caches.teacache import POLYNOMIAL_DEGREE, ChangePair, TeaCache, fit_polynomial
from sdcli.sampling.parameterizations import Parameterization

log = logging.getLogger(__name__)

CACHE_CLASSES: dict[str, type[StepCache]] = {
    "none": StepCache,
    "forecast": ForecastCache,
    "teacache": TeaCache,
    "easycache": EasyCache,
    "ucache": UCache,
    "spectrum": SpectrumCache,
    **dict.fromkeys(("dbcache", "taylorseer", "cache-dit"), InputChangeCache),
}


def create_step_cache(
    settings: CacheSettings | None, parameterization: Parameterization, sigmas: Sequence[float]
) -> StepCache:
    settings = settings or CacheSettings("none")
    return CACHE_CLASSES[settings.mode](settings, parameterization, sigmas)


def log_cache_summary(cache: StepCache, change_pairs: list[ChangePair]) -> None:
    """Log the number of steps that `cache` reused or, with `fit=1`, TeaCache's fitted polynomial.

    The measurements of `cache` are appended to `change_pairs`, so that each fit covers all of a network's runs.
    """
    if isinstance(cache, TeaCache) and cache.args.fit:
        change_pairs += cache.change_pairs
        pair_count, required_count = len(change_pairs), POLYNOMIAL_DEGREE + 1
        if pair_count < required_count:
            log.warning("TeaCache needs %d pairs for a fit and has %d; raise --steps or -b", required_count, pair_count)
            return
        coefficients = ":".join(f"{coefficient:.9g}" for coefficient in fit_polynomial(change_pairs))
        log.info("TeaCache fitted to %d pairs: --cache-option coefficients=%s", pair_count, coefficients)
    elif cache.settings.mode != "none":
        log.info("%s reused %d/%d steps", cache.settings.mode, cache.reused_step_count, cache.step_count)

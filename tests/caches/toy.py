"""Helpers that run a step cache from flags, with the analytic denoisers of the sampling tests."""

from typing import NamedTuple

from torch import Tensor

from sdcli.options.speed import TeaCachePolynomial, resolve_cache_settings
from sdcli.sampling.caches.cache import StepCache
from sdcli.sampling.caches.factory import create_step_cache
from sdcli.sampling.loop import build_sigma_schedule, run_sampler
from tests import tiny
from tests.sampling.toy import make_seeded_inputs, make_sine_network, resolve_settings


class CachedRun(NamedTuple):
    computed: str  # a character for each of the sampler's calls: 1 if the network ran, otherwise 0
    x: Tensor
    cache: StepCache


def run_with_cache(line, flags="", make_network=make_sine_network, inputs=None):
    parameterization, settings = resolve_settings(line)
    sigmas, options = (
        build_sigma_schedule(parameterization, settings, 1024),
        tiny.build_request(["-m", "any", *flags.split()]).speed,
    )
    cache, computed_flags = (
        create_step_cache(resolve_cache_settings(options, None, TeaCachePolynomial()), parameterization, sigmas),
        [],
    )

    def get_prediction(*arguments):
        computed_flags.append("0")
        return type(cache).get_prediction(cache, *arguments)

    def predict(*arguments):
        computed_flags[-1] = "1"
        return make_network(settings)(*arguments)

    cache.get_prediction = get_prediction
    *_, last = run_sampler(predict, parameterization, sigmas, inputs or make_seeded_inputs(), settings, cache)
    return CachedRun("".join(computed_flags), last.x, cache)
